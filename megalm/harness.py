"""megalm's models in lm-evaluation-harness. `python -m megalm.harness` is its command, with `--model megalm`."""

import inspect
import random
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from data_utils.errors import DataError
from megalm.inference import BEAM_KEYS, continue_by_beams, load
from megalm.runtime.errors import EXIT_MISTAKE, UserError
from megalm.runtime.extras import import_extra

if not TYPE_CHECKING:
    import_extra("lm_eval", "megalm.harness")

import lm_eval.models  # noqa: F401  It lists its own models only while no other is registered.
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

_MAX_NEW_TOKENS = 256  # The harness's default.
# Tasks state these whatever the kind of decoding, and transformers passes over those of the other kind.
_OF_SAMPLING_ALONE = ("temperature", "top_k", "top_p")
_OF_BEAMS_ALONE = ("length_penalty", "early_stopping")


@register_model("megalm")
class MegalmLM(LM):
    """`pretrained` and `options` are those of `megalm.load`. `batch_size` is for generation."""

    def __init__(
        self, pretrained: str, batch_size: int | str = 16, max_batch_size: int | None = None, **options: Any
    ) -> None:
        super().__init__()
        _refuse_unknown(options, list(inspect.signature(load).parameters)[1:], "model_args")
        if str(options.get("device")).startswith("cuda") and not torch.cuda.is_available():
            del options["device"]  # The command's default.
        self.model = load(str(pretrained), **options)
        if self.model.config.has_encoder:
            raise UserError(
                f"{pretrained} is an encoder-decoder, and the harness's tasks here need a decoder."
            )
        self._batch_size = int(batch_size) if str(batch_size).isdigit() else max_batch_size or 16

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return self.model.score([request.args for request in requests])

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        tokenizer, totals = self.model.tokenizer, []
        start = tokenizer.eod_id if not self.model.usage.prefix else self.model.usage.prefix[0]
        for request in requests:
            windows = get_rolling_token_windows(
                tokenizer.encode(request.args[0], parse_special=True), start, self.model.window, 1
            )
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
        asked: dict[str, Any] = {key: value for key, value in normalized.items() if value is not None}
        new_tokens, samples = asked.pop("max_gen_toks"), asked.pop("do_sample")
        stops = [stop for stop in asked.pop("until") if stop]
        beams = asked.pop("num_beams", 1)
        prompts = [self._fitted(prompt, new_tokens) for prompt in prompts]

        if beams > 1 and samples:
            raise UserError("megalm's beam search does not sample. Set do_sample=false or num_beams=1.")
        if beams > 1:
            search = {key: value for key, value in asked.items() if key not in _OF_SAMPLING_ALONE}
            _refuse_unknown(search, BEAM_KEYS, "gen_kwargs")
            texts = [
                continue_by_beams(self.model, prompt, new_tokens, num_beams=beams, **search)
                for prompt in prompts
            ]
            return [_before_stops(text, stops) for text in texts]
        settings = {key: value for key, value in asked.items() if key not in _OF_BEAMS_ALONE}
        _refuse_unknown(settings, (*_OF_SAMPLING_ALONE, "repetition_penalty", "seed"), "gen_kwargs")
        settings.setdefault("seed", random.getrandbits(62))
        settings |= {"max_new_tokens": new_tokens, "greedy": not samples, "stop": stops}
        return self.model.generate(prompts, batch_size=self._batch_size, **settings)

    def _fitted(self, prompt: str, new_tokens: int) -> str:
        """The harness expects a long prompt to lose its start."""
        window, ids = self.model.window, self.model.tokenizer.encode(prompt, parse_special=True)
        room = max(window - new_tokens, window // 2) - len(self.model.usage.prefix)
        return prompt if len(ids) <= room else self.model.tokenizer.decode(ids[-room:])


def _before_stops(text: str, stops: list[str]) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text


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
