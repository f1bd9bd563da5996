"""The sections on the update: the optimizer, its schedule and the loss scale."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megalm.config.registry import OPTIMIZER_NAMES
from megalm.config.values import Amount, ListOf, Options, Positive, Rate, Section, Size, Steps, Text

_ENDING = ("cosine", "linear", "exponential", "cosine_restarts", "wsd")
_USED_ONLY_BY = {
    "betas": ("name", ("adamw", "adamw_8bit", "adamw_rms", "lamb", "lion", "muon")),
    "eps": ("name", ("adamw", "adamw_8bit", "adamw_rms", "lamb", "muon")),
    "momentum": ("name", ("sgd", "muon")),
    **dict.fromkeys(("qk_clip", "muon_lr", "muon_weight_decay"), ("name", ("muon",))),
    "decay_steps": ("schedule", _ENDING),
    "min_lr": ("schedule", (*_ENDING, "inverse_sqrt")),
    "cycles": ("schedule", ("cosine_restarts",)),
    "waves": ("schedule", ("cosine",)),
    "cooldown_steps": ("schedule", ("wsd",)),
}


class ParameterGroup(Section):
    """One entry of `optim.groups`."""

    match: Annotated[ListOf[Text], Field(min_length=1)]
    """The group has the tensors whose names contain one of these, such as `[embedding]`."""
    lr_scale: Positive = 1.0
    """The factor by which their learning rate is multiplied."""
    weight_decay: Amount | None = None
    """Their weight decay. By default it is what they would have outside the group."""


class OptimConfig(Section):
    """The optimizer and its schedule."""

    name: Text = "adamw"
    """The optimizer: `adamw`, `sgd`, `adafactor`, `lion`, `lamb`, `adamw_8bit`, `adamw_rms` (AdamWScale), `muon`, or a
    [registered](extending.md) one. Muon trains the embeddings, norms and biases with AdamW."""
    options: Options = {}
    """The values of a registered optimizer's own keys."""
    lr: Amount = 6e-4
    """The peak learning rate."""
    betas: tuple[Rate, Rate] = (0.9, 0.95)
    """The decay rates of the moment estimates in AdamW, LAMB and Lion."""
    eps: Positive = 1e-8
    """The epsilon of AdamW and LAMB."""
    momentum: Rate = 0.95
    """The momentum of SGD and Muon."""
    muon_lr: Positive | None = None
    """The peak learning rate of the matrices that Muon updates. `lr` is then that of AdamW's tensors alone."""
    muon_weight_decay: Amount | None = None
    """The weight decay of the matrices that Muon updates. By default it is `weight_decay`."""
    groups: list[ParameterGroup] = []
    """Parameter groups with their own learning rate or weight decay. A tensor belongs to the first that matches."""
    qk_clip: Positive | None = None
    """Muon's QK-clip: after each step, scale down the query and key weights of every head whose largest attention
    logit was above this. Kimi K2 uses 100."""
    weight_decay: Amount = 0.1
    """The weight decay of matrices. Biases and norms are not decayed."""
    schedule: Literal[
        "cosine", "linear", "exponential", "constant", "cosine_restarts", "inverse_sqrt", "wsd"
    ] = "cosine"
    """How the learning rate decays after the warm-up. `wsd` is warmup-stable-decay."""
    warmup_steps: Steps = 0
    """The number of steps over which the learning rate rises to its peak. It is not a fraction of the run."""
    warmup: Literal["linear", "log"] = "linear"
    """The shape of the warm-up."""
    warmup_from: Amount = 0.0
    """Skip the start of a linear warm-up, so that the first step has this learning rate."""
    decay_steps: Steps | None = None
    """The step at which the learning rate reaches `min_lr`. By default it is the run's last step."""
    min_lr: Amount | None = None
    """The final learning rate. By default it is 0 for `linear`, `wsd` and `inverse_sqrt`, and otherwise `lr / 10`."""
    cycles: Positive = 2
    """How many times `cosine_restarts` decays from the peak to `min_lr`."""
    waves: Positive = 0.5
    """How many periods of the cosine the `cosine` schedule runs through. The usual half period decays once."""
    cooldown_steps: Size | None = None
    """The number of final steps over which `wsd` decays linearly. By default it is a tenth of the run. They may not
    overlap the warm-up."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, (chooser, users) in _USED_ONLY_BY.items():
            choice = getattr(self, chooser)
            if choice not in users and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"optim.{key} means nothing where optim.{chooser} is {choice}; remove it")
        if self.muon_lr and not self.lr:
            raise ValueError("optim.muon_lr follows the schedule of optim.lr, which must not be 0")
        if self.options and not self.is_registered:
            raise ValueError("optim.options means nothing unless optim.name is a registered optimizer")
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
    def is_registered(self) -> bool:
        """Whether the optimizer is a user's."""
        return self.name not in OPTIMIZER_NAMES

    @property
    def has_an_end(self) -> bool:
        """Whether the schedule depends on the length of the run."""
        return self.schedule in _ENDING


class Fp16Config(Section):
    """Loss scaling, where `train.precision` is fp16."""

    loss_scale: Positive | None = None
    """A fixed loss scale. By default the scale is dynamic, as the keys below describe."""
    initial_scale: Positive = 65536
    """The dynamic loss scale at step 1."""
    min_scale: Positive = 1
    """The lowest value to which the dynamic loss scale falls."""
    window: Size = 1000
    """The loss scale doubles after this many steps without an overflow."""
    hysteresis: Size = 2
    """The number of overflows after which the loss scale is first halved."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_scale > self.initial_scale:
            raise ValueError("fp16.min_scale is above fp16.initial_scale")
        return self
