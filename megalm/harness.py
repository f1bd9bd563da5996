"""megalm's models in lm-evaluation-harness. `python -m megalm.harness` is its command, with `--model megalm`."""

import random
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch

from megalm.errors import UserError
from megalm.extras import import_extra
from megalm.inference import load

if not TYPE_CHECKING:
    import_extra("lm_eval", "megalm.harness")

import lm_eval.models  # noqa: F401  It lists its own models only while no other is registered.
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

_MAX_NEW_TOKENS = 256  # The harness's default.


@register_model("megalm")
class MegalmLM(LM):
    """`pretrained` and `options` are those of `megalm.load`. `batch_size` is for generation."""

    def __init__(
        self, pretrained: str, batch_size: int | str = 16, max_batch_size: int | None = None, **options: Any
    ) -> None:
        super().__init__()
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
                tokenizer.encode(request.args[0]), start, self.model.window, 1
            )
            scores = self.model.score_ids([make_disjoint_window(window) for window in windows])
            totals.append(sum(log_probability for log_probability, _ in scores))
        return totals

    def generate_until(self, requests: list[Any]) -> list[str]:
        texts, groups = [""] * len(requests), defaultdict(list)
        for number, request in enumerate(requests):
            groups[repr(request.args[1])].append(number)
        for numbers in groups.values():
            asked = dict(normalize_gen_kwargs(requests[numbers[0]].args[1], _MAX_NEW_TOKENS))
            settings: dict[str, Any] = {
                "max_new_tokens": asked.pop("max_gen_toks"),
                "greedy": not asked.pop("do_sample"),
                "stop": [stop for stop in asked.pop("until") if stop],
            }
            prompts = [
                self._fitted(requests[number].args[0], settings["max_new_tokens"]) for number in numbers
            ]
            found = self.model.generate(
                prompts, batch_size=self._batch_size, seed=random.getrandbits(62), **settings, **asked
            )
            for number, text in zip(numbers, found, strict=True):
                texts[number] = text
        return texts

    def _fitted(self, prompt: str, new_tokens: int) -> str:
        """The harness expects a long prompt to lose its start."""
        window, ids = self.model.window, self.model.tokenizer.encode(prompt)
        room = max(window - new_tokens, window // 2) - len(self.model.usage.prefix)
        return prompt if len(ids) <= room else self.model.tokenizer.decode(ids[-room:])


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
