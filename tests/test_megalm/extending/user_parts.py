"""Parts as a user would write them: some that work, and one for each way in which a part can be wrong."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn

import megalm
import mpu
from megalm.nn import MLP, Block, RngStream, SelfAttention, Sublayer, hidden_dropout


@megalm.register("mlp", "stock")
class StockMLP(MLP):
    pass


@megalm.register("attention", "stock")
class StockAttention(SelfAttention):
    pass


@megalm.register("mlp", "plain")
class PlainTorch(Sublayer):
    """Nothing in it knows megalm's layers or its axes."""

    aux_sums = {"activity": "sample"}  # noqa: RUF012

    def __init__(self, config, spec, width=24, gain: float = 0.5):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(config.hidden, width), nn.LayerNorm(width), nn.Linear(width, config.hidden)
        )
        self.gain = nn.Parameter(torch.full((1,), gain + spec.number))
        self.register_buffer("mixing", torch.randn(config.hidden))
        self.register_buffer("order", torch.randperm(config.hidden))
        self.register_buffer("offsets", torch.linspace(0, 1, config.hidden), persistent=False)
        self.stream = RngStream.named("plain")

    def forward(self, x, ctx):
        y = self.layers(x[..., self.order] + self.offsets.to(x.dtype)) * self.gain * self.mixing.to(x.dtype)
        ctx.report("activity", "mlp", y.float().square().mean(2).sum(1))
        return hidden_dropout(y, 0.1, ctx.keys, self.stream, ctx.sharding.shard_index)


@megalm.register("mlp", "signs")
class RandomSigns(MLP):
    """It draws a buffer after a weight whose size depends on the layout."""

    def __init__(self, config, spec, power: Literal[1, 2] = 1, scale=None):
        super().__init__(config, spec)
        nn.init.normal_(self.up.weight, std=0.1)
        self.power, self.scale = power, scale or 1
        self.register_buffer("signs", torch.randn(config.hidden).sign())
        self.register_buffer("gains", torch.linspace(1, 2, config.hidden), persistent=False)

    def forward(self, x, ctx):
        return super().forward(x * self.signs * self.gains**self.power, ctx) * self.scale


@megalm.register("norm", "dyt")
class DynamicTanh(nn.Module):
    def __init__(self, config, alpha: float = 2.0):
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor([alpha]))
        self.scale = nn.Parameter(torch.ones(config.hidden))

    def forward(self, x):
        return torch.tanh(self.alpha * x) * self.scale


class ParallelBlock(Block):
    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.layer_scale = nn.Parameter(torch.full((config.hidden,), 0.7))

    def forward(self, x, ctx):
        branches = self.attend(self.attention_norm(x), ctx) + self.feed(self.feed_forward_norm(x), ctx)
        return x + self.layer_scale * branches


@megalm.register("family", "striped")
class Striped(megalm.Family):
    defaults = {"positions": "rotary", "norm": "rms", "bias": False}  # noqa: RUF012

    def __init__(self, window: int = 4):
        self.window = window

    def layer(self, config, spec):
        return spec._replace(block=ParallelBlock) if spec.number % 2 else spec._replace(window=self.window)


@megalm.register("loss", "z")
class ZLoss(megalm.Loss):
    def __init__(self, config, weight: float = 0.01):
        super().__init__(config)
        self.terms = [megalm.LossTerm("z", weight)]

    def sums(self, outputs):
        return [outputs.sum_over_logits(lambda logits: logits.logsumexp(1).square(), outputs.hidden)]


@megalm.register("loss", "activity")
class Activity(megalm.Loss):
    terms = (megalm.LossTerm("activity", 0.1),)
    aux_kinds = ("activity",)

    def sums(self, outputs):
        return [sum(outputs.aux["activity"].values()).sum()]


@megalm.register("optimizer", "signum")
class SoftSignum(torch.optim.Optimizer):
    def __init__(self, params, lr, momentum=0.9):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    def direction(self, average):
        return average / (average.abs() + 1e-3)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                average = state.setdefault("average", torch.zeros_like(weight)).lerp_(
                    weight.grad, 1 - group["momentum"]
                )
                weight -= group["lr"] * self.direction(average / (1 - group["momentum"] ** state["count"]))


@megalm.register("callback", "count")
class Count(megalm.Callback):
    def __init__(self, by: int = 1):
        self.by, self.total = by, 0

    def after_step(self, loop, result):
        self.total += self.by
        loop.record({"count": self.total})

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@megalm.register("mlp", "token_shift")
class TokenShift(MLP):
    """It is right on whole sequences with one document and no KV cache."""

    def forward(self, x, ctx):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)), ctx)


@megalm.register("mlp", "faulty")
class Faulty(MLP):
    def __init__(self, config, spec, fault: str):
        super().__init__(config, spec)
        self.fault, self.gain = fault, nn.Parameter(torch.ones(1))
        self.register_buffer("calls", torch.zeros(1))
        if fault == "loose tensor":
            self.table = torch.ones(3)
        if fault == "local shape":
            self.gain = nn.Parameter(torch.ones(config.hidden // mpu.get_model_parallel_world_size()))
        if fault == "rank's buffer":
            self.calls += mpu.get_model_parallel_world_size()
        if fault == "unsaved noise":
            self.register_buffer("noise", torch.randn(3), persistent=False)
        if fault == "tied":
            self.same_gain = self.gain
        if fault == "future in odd layers":
            self.fault = "future" if spec.number % 2 else "nothing"
        self.passes = 0
        if fault == "refuses":
            raise ValueError("the width must be odd")

    def forward(self, x, ctx):
        if self.fault == "no all-reduce":
            return self.output(self.up(x) * self.gain)
        y = super().forward(x, ctx)
        self.passes += self.fault == "counts in Python"
        if self.fault == "counts":
            self.calls += 1
        changed = {
            "dropout": lambda: F.dropout(y, 0.1),
            "batch norm": lambda: y - y.mean(0),
            "future": lambda: y + y.roll(-1, 1),
            "typo": lambda: y.tnah(),
        }.get(self.fault, lambda: y)()
        return changed if self.fault == "unused" else changed * self.gain.mean()


@megalm.register("attention", "always_causal")
class AlwaysCausal(SelfAttention):
    def heads(self, x, ctx):
        attended = F.scaled_dot_product_attention(*self.project_qkv(x, ctx), is_causal=True)
        return ctx.sharding.to_tokens(attended.transpose(1, 2).flatten(2))


@megalm.register("attention", "maskless")
class Maskless(SelfAttention):
    def attend(self, query, key, value, mask, ctx):
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=query.shape[2] > 1)
        return ctx.sharding.to_tokens(attended.transpose(1, 2).flatten(2))


@megalm.register("mlp", "edited")
def edited_mlp(config, spec):
    mlp = MLP(config, spec)
    mlp.output.weight.detach().mul_(0.5)
    mlp.up.weight.detach()[:8].zero_()
    return mlp


@megalm.register("norm", "quarter")
def quarter_norm(config):
    norm = nn.LayerNorm(config.hidden)
    nn.init.constant_(norm.weight, 0.25)
    return norm


@megalm.register("loss", "faulty")
class FaultyLoss(megalm.Loss):
    terms = (megalm.LossTerm("faulty"),)

    def __init__(self, config, fault: str):
        super().__init__(config)
        self.fault, self.probe = (
            fault,
            nn.Linear(config.model.hidden, 1).requires_grad_(fault == "parameters"),
        )

    def sums(self, outputs):
        noise = torch.rand(()) if self.fault == "noise" else 1
        shard = outputs.model.embedding.tokens.weight.square().sum() if self.fault == "shard" else 1
        return [self.probe(outputs.hidden).square().sum() * noise * shard]


@megalm.register("loss", "mean")
class MeanLoss(megalm.Loss):
    terms = (megalm.LossTerm("mean"),)

    def sums(self, outputs):
        return [outputs.hidden.square().mean()]


@megalm.register("loss", "by_sequence")
class BySequence(megalm.Loss):
    terms = (megalm.LossTerm("by_sequence"),)

    def sums(self, outputs):
        return [outputs.hidden.sum(1).square().sum()]


@megalm.register("optimizer", "normalized")
class Normalized(SoftSignum):
    def direction(self, average):
        return average / (average.norm() + 1e-6)


@megalm.register("optimizer", "normalized_if_large")
class NormalizedIfLarge(Normalized):
    def direction(self, average):
        return super().direction(average) if average.numel() >= 4096 else average


@megalm.register("optimizer", "forgetful")
class Forgetful(SoftSignum):
    calls = 0

    def direction(self, average):
        self.calls += 1
        return average / self.calls
