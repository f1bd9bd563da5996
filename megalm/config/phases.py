"""The entries of a config's `phases`."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from megalm.config.parallel import spelled_out
from megalm.config.values import Section, Size

# The sections of which a phase may override keys.
PHASE_SECTIONS = (
    "model",
    "data",
    "noise",
    "train",
    "loss",
    "optim",
    "parallel",
    "fsdp",
    "deepspeed",
    "guard",
)
# The keys in those sections that hold for the whole run, each with the reason.
_FIXED_KEYS = {
    **dict.fromkeys(("train.steps", "train.tokens", "train.epochs"), "a phase has its own steps or tokens"),
    **dict.fromkeys(("train.stop_at", "train.skip_steps"), "it counts the steps of the whole run"),
    **dict.fromkeys(("optim.name", "optim.options"), "the optimizer's state carries on"),
    **dict.fromkeys(("model.init_from", "data.langs"), "the model carries on"),
    **dict.fromkeys(
        ("data.tokenizer", "data.train_tokenizer", "data.tokenizer_text"), "the tokenizer carries on"
    ),
    **dict.fromkeys(
        ("data.split", "data.split_by", "data.split_assignment"),
        "text would cross from training to validation",
    ),
    "data.shuffle_block": "each source's position carries on",
}


class PhaseConfig(Section):
    """One entry of the list `phases`, which [runs several stages as one run](phases.md). Beside these keys it may have
    sections, such as `data` or `optim`, whose keys override those before it."""

    model_config = ConfigDict(extra="allow")

    name: Annotated[str, Field(pattern=r"^[\w-]+$")]
    """The phase's name, in the metrics and in overrides such as `phases.anneal.tokens=2e9`."""
    steps: Size | None = None
    """The length of the phase in steps."""
    tokens: Size | None = None
    """The length of the phase in tokens, rounded up to whole steps."""
    ramp_from: Size | None = None
    """Start with a batch of this many samples, and raise it in stages to the phase's own."""

    @property
    def sections(self) -> dict[str, dict[str, Any]]:
        return {name: keys or {} for name, keys in (self.model_extra or {}).items()}

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, values: Any) -> Any:
        return spelled_out(values) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.steps is None) == (self.tokens is None):
            raise ValueError("a phase needs either steps or tokens")
        for section, keys in self.sections.items():
            if section not in PHASE_SECTIONS or not isinstance(keys, dict):
                raise ValueError(
                    f"{section} is no key of a phase. It has {', '.join(type(self).model_fields)}, and the sections "
                    f"{', '.join(PHASE_SECTIONS)}"
                )
            for key in keys:
                if reason := _FIXED_KEYS.get(f"{section}.{key}"):
                    raise ValueError(f"a phase cannot set {section}.{key}, since {reason}")
        return self
