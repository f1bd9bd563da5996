"""Hard-concrete gates (Louizos et al. 2018), which learn to switch off heads or blocks of features."""

import math

import torch
from torch import Tensor, nn

import mpu
from megalm.config import Config, ModelConfig
from megalm.contracts import Batch, LossTerm
from megalm.models import Converter, Decoder
from megalm.nn import LayerContext, RngStream
from megalm.nn.initializers import Normal, initialize_with
from megalm.nn.sublayer import SublayerHook
from megalm.tasks.losses import Loss, ModelOutputs, once_per_step

_LOW, _HIGH = -0.1, 1.1  # The interval to which a gate is stretched before it is clamped.


class AddGates(Converter):
    keys = ("model.head_gates", "model.ffn_gates")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.unsupported = {"deepspeed.recompute": "it would lose the gradient of the gates' penalty"}
        if config.tying or config.encoder_tying:
            self.unsupported["parallel.pipeline"] = (
                "it would count the gates of a tied block once in each stage"
            )

    def convert(self, model: Decoder) -> None:
        for stack in model.stacks():
            stack.layers_use_step_key = True
        for number, (config, name, sublayer) in enumerate(model.all_sublayers()):
            if count := config.ffn_gates if name == "feed_forward" else config.heads * config.head_gates:
                sublayer.add_hook(Gates(count, config.gate_temperature, name, str(number)), "gates")


class Gates(SublayerHook):
    """Gates on `count` equal blocks of a sublayer's inner features. All samples of a step share one draw."""

    aux_sums = {"gates": "scalar"}

    def __init__(self, count: int, temperature: float, sublayer: str, unique_name: str) -> None:
        super().__init__()
        self.log_odds = nn.Parameter(torch.zeros(count))
        self.softness = 1 / temperature
        self.name, self.stream = unique_name, RngStream.named(f"{sublayer}.gates")
        initialize_with(self, log_odds=Normal(0.01))

    def before_output(self, inner: Tensor, ctx: LayerContext) -> Tensor:
        odds = self.log_odds.float()
        if ctx.aux is not None:
            ctx.report(
                "gates", self.name, torch.sigmoid(odds + self.softness * math.log(_HIGH / -_LOW)).sum()
            )
        if ctx.step_key is not None:
            draws = mpu.keyed_uniform(mpu.index_keys(mpu.fold_keys(ctx.step_key, self.stream), len(odds)))
            odds = (draws.logit() + odds) / self.softness
        soft = (odds.sigmoid() * (_HIGH - _LOW) + _LOW).clamp(0, 1)
        gates = soft.round().detach() + (soft - soft.detach())  # The straight-through estimator.
        block_width = inner.shape[-1] * mpu.get_model_parallel_world_size() // len(gates)
        by_feature = gates.unsqueeze(1).expand(-1, block_width).flatten()
        return inner * mpu.scatter_to_model_parallel_region(by_feature).to(inner.dtype)


class OpenGates(Loss):
    """The expected number of open gates."""

    keys = AddGates.keys
    aux_kinds = ("gates",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.terms = [LossTerm("gates", config.loss.gate_weight)]

    def counts(self, batch: Batch) -> list[Tensor]:
        return [once_per_step(batch)]

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        by_name = {
            name: value for (_, _, name), value in outputs.aux["gates"].items()
        }  # A tied block counts once.
        return [torch.stack(list(by_name.values())).sum()]
