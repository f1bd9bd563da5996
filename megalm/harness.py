"""An lm-evaluation-harness adapter. `python -m megalm.harness` runs the harness, with `--model megalm` available."""

import hashlib
import inspect
import random
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from data_utils.errors import DataError
from megalm.inference import BEAM_KEYS, LanguageModel, as_conversation, continue_by_beams, load
from megalm.runtime.errors import EXIT_MISTAKE, UserError
from megalm.runtime.extras import import_extra

if not TYPE_CHECKING:
    import_extra("lm_eval", "megalm.harness")

import lm_eval.models  # noqa: F401  It registers its own models only if none is registered yet.
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

_MAX_NEW_TOKENS = 256  # The harness's default.
# Tasks set these for any kind of decoding, and transformers ignores those that do not apply.
_SAMPLING_ONLY = ("temperature", "top_k", "top_p")
_BEAMS_ONLY = ("length_penalty", "early_stopping")


@register_model("megalm")
class MegalmLM(LM):
    """A model for the harness. `pretrained` and `options` go to `megalm.load`. `batch_size` is for generation.

    `pretrained` may also be a model that is already loaded.
    """

    def __init__(
        self,
        pretrained: str | LanguageModel,
        batch_size: int | str = 16,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        _refuse_unknown(options, list(inspect.signature(load).parameters)[1:], "model_args")
        if str(options.get("device")).startswith("cuda") and not torch.cuda.is_available():
            del options["device"]  # The harness defaults to cuda.
        self.model = pretrained if isinstance(pretrained, LanguageModel) else load(str(pretrained), **options)
        if self.model.config.has_encoder:
            raise UserError(f"{pretrained} is an encoder-decoder, but this adapter needs a decoder.")
        self._batch_size = int(batch_size) if str(batch_size).isdigit() else max_batch_size or 16

    @property
    def tokenizer_name(self) -> str:
        """It names the harness's cache of prompts, which depend on the chat template too."""
        return hashlib.sha256(repr(self.model.chat_encoder.key()).encode()).hexdigest()[:32]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template not in ("", "default"):
            raise UserError(
                "megalm's adapter uses the default chat template. Give --apply_chat_template no name."
            )
        return self.model.chat_encoder.template.source if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        template, conversation = self.model.chat_encoder.template, as_conversation(chat_history)
        if add_generation_prompt:
            return template.render(conversation, add_generation_prompt=True).text
        return template.render_unfinished(conversation)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return self.model.score([request.args for request in requests])

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        tokenizer, totals = self.model.tokenizer, []
        start = self.model.usage.prefix[0] if self.model.usage.prefix else tokenizer.eod_id
        for request in requests:
            ids = tokenizer.encode(request.args[0], parse_special=True)
            windows = get_rolling_token_windows(ids, start, self.model.window, 1)
            scores = self.model.score_ids([make_disjoint_window(window) for window in windows])
            totals.append(sum(log_probability for log_probability, _ in scores))
        return totals

    def generate_until(self, requests: list[Any]) -> list[str]:
        texts, groups = [""] * len(requests), defaultdict(list)
        for number, request in enumerate(requests):
            groups[repr(request.args[1])].append(number)
        for numbers in groups.values():
            prompts = [requests[number].args[0] for number in numbers]
            found = self._generate(prompts, requests[numbers[0]].args[1])
            for number, text in zip(numbers, found, strict=True):
                texts[number] = text
        return texts

    def _generate(self, prompts: list[str], gen_kwargs: dict[str, Any]) -> list[str]:
        """`gen_kwargs` are a task's settings, which have transformers' names."""
        normalized = normalize_gen_kwargs(gen_kwargs, _MAX_NEW_TOKENS)
        requested: dict[str, Any] = {key: value for key, value in normalized.items() if value is not None}
        new_tokens, do_sample = requested.pop("max_gen_toks"), requested.pop("do_sample")
        stops = [stop for stop in requested.pop("until") if stop]
        beams = requested.pop("num_beams", 1)
        prompts = [self._truncate_left(prompt, new_tokens) for prompt in prompts]

        if beams > 1 and do_sample:
            raise UserError("megalm's beam search does not sample. Set do_sample=false or num_beams=1.")
        if beams > 1:
            search = {key: value for key, value in requested.items() if key not in _SAMPLING_ONLY}
            _refuse_unknown(search, BEAM_KEYS, "gen_kwargs")
            search["num_beams"] = beams
            texts = [continue_by_beams(self.model, prompt, new_tokens, **search) for prompt in prompts]
            return [postprocess_generated_text(text, stops, think_end_token=None) for text in texts]
        settings = {key: value for key, value in requested.items() if key not in _BEAMS_ONLY}
        _refuse_unknown(settings, (*_SAMPLING_ONLY, "repetition_penalty", "seed"), "gen_kwargs")
        settings.setdefault("seed", random.getrandbits(62))
        settings |= {"max_new_tokens": new_tokens, "greedy": not do_sample, "stop": stops}
        return self.model.generate(prompts, batch_size=self._batch_size, **settings)

    def _truncate_left(self, prompt: str, new_tokens: int) -> str:
        """Leave room for `new_tokens` by dropping the start of a long prompt, as the harness expects."""
        window, ids = self.model.window, self.model.tokenizer.encode(prompt, parse_special=True)
        max_tokens = max(window - new_tokens, window // 2) - len(self.model.usage.prefix)
        return prompt if len(ids) <= max_tokens else self.model.tokenizer.decode(ids[-max_tokens:])


def _refuse_unknown(given: Iterable[str], known: Sequence[str], option: str) -> None:
    if unknown := sorted(set(given) - set(known)):
        raise UserError(
            f"megalm's adapter has no setting {unknown[0]}. Remove it from --{option} or the task. "
            f"It has {', '.join(known)}."
        )


def main() -> None:
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except (UserError, DataError) as error:
        print(f"megalm: {error}", file=sys.stderr)
        sys.exit(EXIT_MISTAKE)


if __name__ == "__main__":
    main()
