"""A stored model with LoRA and IA3 folded into the weights that they change."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from data_utils.tokenization import Tokenizer
from megalm.config import ModelConfig
from megalm.contracts import Shard
from megalm.convert.stored import StoredModel

_LINEAR = re.compile(
    r"(.*(?:attention|feed_forward))\.(experts\.\d+\.)?(query|key|value|output)\.(weight|bias)"
)


def merged_config(config: ModelConfig) -> ModelConfig:
    return config.model_copy(update={"lora_rank": 0, "lora_scale": 1.0, "ia3": False, "train_only": []})


class MergedModel(StoredModel):
    def __init__(self, tuned: StoredModel) -> None:
        super().__init__(tuned.path, merged_config(tuned.config), tuned.dtype, tuned.usage)
        self._tuned, self._shapes = tuned, tuned.outline().shapes

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self._tuned.tokenizer

    def load(self, shards: Sequence[Shard], tick: Callable[[], None] = lambda: None) -> None:
        for shard in shards:
            if match := _LINEAR.fullmatch(shard.box.name):
                shard.tensor.copy_(shard.box.of_whole(self._merged(match)))
            else:
                self._tuned.load([shard], tick)

    def _read(self, name: str) -> Tensor | None:
        return self._tuned.read(name, self._shapes[name]) if name in self._shapes else None

    def _merged(self, match: re.Match[str]) -> Tensor:
        sublayer, expert, part, kind = match.groups()
        whole = self._tuned.read(match[0], self._shapes[match[0]])
        up, down = (self._read(f"{sublayer}.lora_adapter.{part}.{end}.weight") for end in ("up", "down"))
        if kind == "weight" and up is not None and down is not None:
            whole = torch.addmm(whole, up, down, alpha=self._tuned.config.lora_scale)
        scale = self._read(f"{sublayer}.ia3_adaptor.{'inner' if part == 'output' else part}")
        if scale is None or (part, kind) == ("output", "bias"):
            return whole
        by_row = kind == "weight" and (part != "output" or expert)  # An expert's output is stored transposed.
        return whole * (scale.unsqueeze(1) if by_row else scale)
