"""Beam search for a decoder, by the search that translation uses."""

import os
from typing import Any

from torch import Tensor

from megalm.config import Search
from megalm.inference.beam import Rules, beam_search
from megalm.inference.language_model import LanguageModel
from megalm.inference.translator import make_search
from megalm.runtime.errors import UserError

# The keys of a generation config that steer the search, beside its lengths.
BEAM_KEYS = ("num_beams", "length_penalty", "repetition_penalty", "no_repeat_ngram_size", "early_stopping")


def continue_by_beams(model: LanguageModel, prompt: str, max_new_tokens: int, **settings: Any) -> str:
    """The text that transformers' beam search writes after `prompt`. `settings` are some of `BEAM_KEYS`."""
    generation, tokenizer = model.usage.generation, model.tokenizer
    stated_end = generation.get("eos_token_id")
    end_ids = (
        stated_end
        if isinstance(stated_end, list)
        else [tokenizer.eod_id if stated_end is None else stated_end]
    )
    if len(set(end_ids)) != 1:
        raise UserError(f"Beam search needs one end token, and this model has {end_ids}. Set num_beams=1.")

    (ids,) = model.check_prompts([prompt])
    published = {key: generation[key] for key in BEAM_KEYS if key in generation}
    # The search counts its lengths from the prompt's second token.
    lengths = {"min_length": 0, "max_length": -(len(ids) - 1 + max_new_tokens)}
    search: Search = make_search(lengths, {"early_stopping": False, **published, **settings})
    rules = Rules(
        model.config.layers,
        ids,
        end_ids[0],
        positions=model.window,
        banned=range(tokenizer.vocab_size, model.config.vocab_size or 0),
        unscored=len(ids) - 1,
    )

    def without_encoder(source: Tensor, tokens: Tensor | None, real: Tensor, **options: Any) -> Tensor:
        if tokens is None:  # The search asks for the encoded source, which nothing reads here.
            return source
        return model.module(tokens, cache=options["cache"], select=options["select"])

    best = beam_search(without_encoder, [[0]], search, rules, model.device)[0][0]
    whole = tokenizer.decode(ids + best.ids)
    return whole[len(os.path.commonprefix([whole, tokenizer.decode(ids)])) :]  # noqa: RUF071
