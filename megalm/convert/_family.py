"""How one kind of model folder spells a config and its tensors. This base class is megalm's own spelling."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ValidationError
from torch import Tensor

from megalm.config import ModelConfig, why_refused
from megalm.convert._tensor_files import TensorFiles
from megalm.errors import UserError
from mpu import Box

FORMAT = "megalm-model"
FORMAT_VERSION = 1

ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class Place:
    """Where one of our tensors lies in their tensor `name`: it is `part` of `parts` equal runs of rows.

    `unused` rows come before those. A vector `as_row` is their matrix of one row.
    """

    name: str
    transposed: bool = False
    part: int = 0
    parts: int = 1
    unused: int = 0
    as_row: bool = False

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        whole = (*[1] * self.as_row, self.unused + self.parts * shape[0], *shape[1:])
        return whole[::-1] if self.transposed else whole

    def slices(self, box: Box) -> tuple[slice, ...]:
        """Those of their tensor that hold `box`."""
        corner = (self.unused + self.part * box.shape[0] + box.offset[0], *box.offset[1:])
        own = (
            *[slice(0, 1)] * self.as_row,
            *(slice(at, at + n) for at, n in zip(corner, box.size, strict=True)),
        )
        return own[::-1] if self.transposed else own

    def as_ours(self, sliced: Tensor) -> Tensor:
        return sliced.t() if self.transposed else sliced[0] if self.as_row else sliced


class Inexpressible(ValueError):
    def __init__(self, key: str, value: Any) -> None:
        super().__init__(f"{key} is {str(value)[:80]}, which megalm cannot express")


class Family:
    name = "megalm"
    prefix = ""  # Of most tensors' names. Some files leave it out.
    leftovers = "(?!)"  # A pattern for the names of tensors that hold nothing learned.
    ties: ClassVar[Mapping[str, str]] = {}  # Names under which a tied tensor may be stored once more.

    def read_config(self, settings: Mapping[str, Any], path: Path) -> ModelConfig:
        try:
            config = ModelConfig.model_validate(self._our_keys(settings))
            if None in (config.vocab_size, config.max_positions):
                raise ValueError("the sizes of the vocabulary and of the context are needed")
            config.check_shape()
        except ValidationError as failure:
            error = failure.errors()[0]
            key = self._their_key(str(error["loc"][0])) if error["loc"] else "the model"
            raise UserError(f"{path}: {key} is {error['input']!r:.80}, but {why_refused(error)}.") from None
        except ValueError as error:
            raise UserError(f"{path}: {error}.") from None
        return config

    def _our_keys(self, settings: Mapping[str, Any]) -> Any:
        if (version := settings.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"the format version is {version}, and this megalm reads {FORMAT_VERSION}. Upgrade it"
            )
        return settings.get("model")

    def _their_key(self, key: str) -> str:
        return f"model.{key}"

    def refine(
        self, config: ModelConfig, settings: Mapping[str, Any], folder: Path, files: TensorFiles
    ) -> ModelConfig:
        """With what only the folder's other files tell."""
        return config

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        """The nearest that config.json can say. Reading it back shows what was lost."""
        model = config.model_dump(mode="json", exclude={"init_from"})
        return {"format": FORMAT, "format_version": FORMAT_VERSION, "model": model}

    def place(self, name: str) -> Place:
        return Place(name)


class TransformersFamily(Family):
    """A class of transformers, described by tables."""

    architecture: str
    keys: ClassVar[Mapping[str, tuple[str, Any]]]  # Our key: theirs, and their default.
    fixed: ClassVar[Mapping[str, Any]] = {}  # Their keys of which we have only the default.
    names: ClassVar[Mapping[str, str]]  # Parts of our tensors' names, and theirs, replaced in this order.

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        for key, only in {"quantization_config": None, **self.fixed}.items():
            if settings.get(key, only) != only:
                raise Inexpressible(key, settings[key])
        return {ours: settings.get(*theirs) for ours, theirs in self.keys.items()}

    def _their_key(self, key: str) -> str:
        return self.keys.get(key, (key,))[0]

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        values = config.model_dump() | config.shape()
        values |= {"dropout": config.hidden_rate, "attention_dropout": config.attention_rate}
        values["activation_dropout"] = config.activation_rate
        settings = {theirs: values[ours] for ours, (theirs, _) in self.keys.items()}
        return {"architectures": [self.architecture], "model_type": self.name, **settings}

    def place(self, name: str) -> Place:
        for ours, theirs in self.names.items():
            name = name.replace(ours, theirs)
        return Place(name)


def our_choice(settings: Mapping[str, Any], key: str, default: str, choices: Mapping[str, str]) -> str:
    if (value := str(settings.get(key, default))) not in choices:
        raise Inexpressible(key, value)
    return choices[value]


def their_choice(ours: str, choices: Mapping[str, str]) -> str:
    return next((theirs for theirs, value in choices.items() if value == ours), next(iter(choices)))
