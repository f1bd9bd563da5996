"""The sections on the update: the optimizer, its schedule and the loss scale."""

from typing import Literal, Self

from pydantic import model_validator

from megalm.config.values import Amount, Positive, Rate, Section, Size, Steps

_ENDING = ("cosine", "linear", "exponential", "cosine_restarts", "wsd")
_USED_ONLY_BY = {
    "betas": ("name", ("adamw", "adamw_8bit", "adamw_rms", "lamb", "lion", "muon")),
    "eps": ("name", ("adamw", "adamw_8bit", "adamw_rms", "lamb", "muon")),
    "momentum": ("name", ("sgd", "muon")),
    "decay_steps": ("schedule", _ENDING),
    "min_lr": ("schedule", (*_ENDING, "inverse_sqrt")),
    "cycles": ("schedule", ("cosine_restarts",)),
    "waves": ("schedule", ("cosine",)),
    "cooldown_steps": ("schedule", ("wsd",)),
}


class OptimConfig(Section):
    """The optimizer and its schedule."""

    name: Literal["adamw", "sgd", "adafactor", "lion", "lamb", "adamw_8bit", "adamw_rms", "muon"] = "adamw"
    """The optimizer. Muon leaves embeddings, norms and biases to AdamW. `adamw_rms` is AdamWScale."""
    lr: Amount = 6e-4
    """The peak learning rate."""
    betas: tuple[Rate, Rate] = (0.9, 0.95)
    """The decay rates of the moments of AdamW, LAMB and Lion."""
    eps: Positive = 1e-8
    """The epsilon of AdamW and LAMB."""
    momentum: Rate = 0.95
    """The momentum of SGD and Muon."""
    weight_decay: Amount = 0.1
    """The decay of matrices. Biases and norms have none."""
    schedule: Literal[
        "cosine", "linear", "exponential", "constant", "cosine_restarts", "inverse_sqrt", "wsd"
    ] = "cosine"
    """How the rate falls after the warm-up. wsd is warm-up, stable, decay."""
    warmup_steps: Steps = 0
    """Steps over which the rate rises to its peak. It is a number of steps, not a share of the run."""
    warmup: Literal["linear", "log"] = "linear"
    """How it rises."""
    warmup_from: Amount = 0.0
    """Begin the schedule where a linear warm-up reaches this rate."""
    decay_steps: Steps | None = None
    """The step at which the rate reaches `min_lr`. By default the last."""
    min_lr: Amount | None = None
    """The floor of the rate. By default 0 for `linear`, `wsd` and `inverse_sqrt`, and else a tenth of `lr`."""
    cycles: Positive = 2
    """How many times `cosine_restarts` falls from the peak to the floor."""
    waves: Positive = 0.5
    """How many whole waves `cosine` makes."""
    cooldown_steps: Size | None = None
    """The last steps, over which `wsd` falls linearly. By default a tenth of the run. They must follow the warm-up."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, (chooser, users) in _USED_ONLY_BY.items():
            choice = getattr(self, chooser)
            if choice not in users and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"optim.{key} means nothing where optim.{chooser} is {choice}; remove it")
        if self.min_lr is not None and self.min_lr > self.lr:
            raise ValueError(f"optim.min_lr ({self.min_lr:g}) is above optim.lr ({self.lr:g})")
        if self.schedule == "exponential" and self.min_lr == 0:
            raise ValueError("The exponential schedule never reaches 0; raise optim.min_lr")
        if self.schedule == "inverse_sqrt" and not self.warmup_steps:
            raise ValueError("The inverse_sqrt schedule takes its scale from optim.warmup_steps; set that")
        if self.decay_steps is not None and self.decay_steps <= self.warmup_steps:
            raise ValueError(
                "optim.decay_steps counts the warm-up too, so it must be above optim.warmup_steps"
            )
        return self

    @property
    def has_an_end(self) -> bool:
        """Whether the schedule depends on the length of the run."""
        return self.schedule in _ENDING


class Fp16Config(Section):
    """Loss scaling, where `train.precision` is fp16."""

    loss_scale: Positive | None = None
    """A fixed scale. By default the scale is dynamic, by the keys below."""
    initial_scale: Positive = 65536
    """The scale at step 1."""
    min_scale: Positive = 1
    """The scale's floor."""
    window: Size = 1000
    """Clean steps before the scale doubles."""
    hysteresis: Size = 2
    """Overflows before the scale is first halved."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_scale > self.initial_scale:
            raise ValueError("fp16.min_scale is above fp16.initial_scale")
        return self
