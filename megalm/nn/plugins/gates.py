"""Hard-concrete gates (Louizos et al. 2018), which learn to switch off heads or blocks of features."""

import math

import torch
from torch import Tensor, nn

import mpu
from megalm.nn.dropout import Site
from megalm.nn.metadata import View
from megalm.nn.sublayer import Plugin, own_share

_LOW, _HIGH = -0.1, 1.1


class Gates(Plugin):
    """On `count` equal runs of a sublayer's inner features. All samples of a step share one draw."""

    starts = {"log_odds": 0.01}

    def __init__(self, count: int, temperature: float, owner: str, sublayer: str) -> None:
        super().__init__()
        self.log_odds = nn.Parameter(torch.zeros(count))
        self.softness = 1 / temperature
        self.place, self.site = (owner, sublayer), Site.named(f"{sublayer}.gates")

    def before_output(self, inner: Tensor, view: View) -> Tensor:
        odds = self.log_odds.float()
        if view.notes is not None:  # By the block and not the layer, so that a tied one counts once.
            view.notes.add(
                "gates", self.place, torch.sigmoid(odds + self.softness * math.log(_HIGH / -_LOW)).sum()
            )
        if view.step_key is not None:
            draws = mpu.keyed_uniform(mpu.index_keys(mpu.fold_keys(view.step_key, self.site), len(odds)))
            odds = (draws.logit() + odds) / self.softness
        soft = (odds.sigmoid() * (_HIGH - _LOW) + _LOW).clamp(0, 1)
        gates = soft.round().detach() + (soft - soft.detach())
        width = inner.shape[-1] * mpu.get_model_parallel_world_size() // len(gates)
        return inner * own_share(gates.unsqueeze(1).expand(-1, width).flatten()).to(inner.dtype)
