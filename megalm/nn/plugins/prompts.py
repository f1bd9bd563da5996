"""Prefix tuning (Li and Liang 2021): learned keys and values that every query of an attention sees."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalm.config import ModelConfig
from megalm.nn.dropout import Site, hidden_dropout
from megalm.nn.kv_cache import LayerCache
from megalm.nn.metadata import View, causal_mask
from megalm.nn.sublayer import ACTIVATIONS, Plugin, own_share


class _Side(nn.Module):
    """The keys or the values. Every tensor rank works out all heads'."""

    def __init__(self, config: ModelConfig, name: str) -> None:
        super().__init__()
        width, hidden = config.kv_head_count * config.head_width, config.prompt_hidden
        self.config, self.site = config, Site.named(name)
        self.table = nn.Parameter(torch.zeros(config.prompts, width))
        self.table_norm = nn.LayerNorm(width) if config.prompt_residual or not hidden else nn.Identity()
        if hidden:
            self.input_norm = nn.LayerNorm(width) if config.prompt_norm else nn.Identity()
            self.up, self.down = nn.Linear(width, hidden, False), nn.Linear(hidden, width, False)

    def forward(self, step_key: Tensor | None) -> Tensor:
        config = self.config
        x = table = self.table_norm(self.table).unsqueeze(0)
        keys = None if step_key is None else step_key.view(1)
        for turn in range(config.prompt_repeats if config.prompt_hidden else 0):
            inner = ACTIVATIONS[config.prompt_activation](self.up(self.input_norm(x)))
            x = self.down(hidden_dropout(inner, config.prompt_dropout, keys, self.site + turn))
        return x + table if config.prompt_residual else x


class Prompts(Plugin):
    reads_mask = True

    def __init__(self, config: ModelConfig, sublayer: str) -> None:
        super().__init__()
        self.starts = dict.fromkeys(("table", "up.weight", "down.weight"), config.prompt_init_std)
        self.key, self.value = (_Side(config, f"{sublayer}.prompt_{side}") for side in ("key", "value"))

    def before_scores(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        view: View,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        def make() -> Tensor:
            whole = torch.stack([self.key(view.step_key), self.value(view.step_key)])
            return own_share(whole).unflatten(-1, (-1, key.shape[3])).transpose(2, 3).to(key.dtype)

        both = (make() if cache is None else cache.constant(self, make)).expand(-1, len(key), -1, -1, -1)
        if mask is None:
            mask = causal_mask(query.shape[2], key.shape[2], key.device)
        mask = F.pad(mask, (both.shape[3], 0), value=0 if mask.is_floating_point() else True)
        return torch.cat([both[0], key], 2), torch.cat([both[1], value], 2), mask
