"""The base classes of model families."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import ValidationError

from megalm.config import ModelConfig, why_refused
from megalm.runtime.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from megalm.convert.tensor_files import TensorFiles
    from megalm.nn import LayerSpec
    from mpu import Box

FORMAT = "megalm-model"
FORMAT_VERSION = 1
PUBLISHED_CONFIG = "transformers_config"  # The key under which megalm's config.json keeps transformers'.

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
    """Where one of megalm's tensors lies in the stored tensor `name`.

    The stored tensor may fuse `parts` equal blocks of rows, of which this is number `part`, after `unused` rows.
    With `by_head`, the parts alternate head by head. With `as_row`, a vector is stored as a matrix of one row.
    """

    name: str
    transposed: bool = False
    part: int = 0
    parts: int = 1
    unused: int = 0
    as_row: bool = False
    by_head: bool = False

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape:
            return ()
        whole = (self.unused + self.parts * shape[0], *shape[1:])
        if self.as_row:
            return (1, *whole)
        return whole[::-1] if self.transposed else whole

    def pieces(self, box: "Box", head_size: int) -> Iterator[tuple["Box", tuple[slice, ...]]]:
        """Cut `box` into boxes that are contiguous in the stored tensor, and yield each with its slices there.

        A piece's `of_local` selects it from a tensor that holds just `box`.
        """
        box = replace(box, local_offset=(0,) * len(box.size))
        if not box.shape:
            yield box, ()
            return
        block = head_size if self.by_head else box.shape[0]  # The rows after which the next part begins.
        row, stop = box.offset[0], box.offset[0] + box.size[0]
        while row < stop:
            number, within = divmod(row, block)
            rows = min(block - within, stop - row)
            piece = replace(
                box,
                offset=(row, *box.offset[1:]),
                size=(rows, *box.size[1:]),
                local_offset=(row - box.offset[0], *box.local_offset[1:]),
            )
            yield piece, self._slices(piece, self.unused + (number * self.parts + self.part) * block + within)
            row += rows

    def _slices(self, box: "Box", first_row: int) -> tuple[slice, ...]:
        corner = (first_row, *box.offset[1:])
        own = tuple(slice(start, start + size) for start, size in zip(corner, box.size, strict=True))
        if self.as_row:
            return (slice(0, 1), *own)
        return own[::-1] if self.transposed else own

    def as_ours(self, sliced: "Tensor") -> "Tensor":
        if self.as_row:
            return sliced[0]
        return sliced.t() if self.transposed else sliced


class Inexpressible(ValueError):
    def __init__(self, key: str, value: Any, choices: Iterable[Any] = ()) -> None:
        shown = textwrap.shorten(str(value), 200, placeholder=" ...")
        known = ", ".join(map(str, choices))
        super().__init__(f"{key} is {shown}, which megalm cannot express" + (known and f". It has {known}"))


class Family:
    """A model family, which `model.arch` names. Subclass it to set `defaults`, and to override `layer`.

    Its models are stored in megalm's own folder format. `TransformersFamily` adds transformers' format.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The family's values for the keys of the `model` section that a config leaves out."""

    has_encoder = False
    drops_activations = False  # Whether `model.dropout` applies inside the MLP too.
    model_type = ""  # In transformers' config.json, if transformers has the family.
    prefix = ""  # Most stored tensors' names begin with this. Some files leave it out.
    leftovers = "(?!)"  # A pattern for the names of tensors that hold nothing learned.
    ties: ClassVar[Mapping[str, str]] = {}  # Names under which a tied tensor may be stored once more.
    special_tokens: ClassVar[Mapping[str, str]] = {}  # The defaults of its tokenizer class in transformers.

    def layer(self, config: ModelConfig, spec: "LayerSpec") -> "LayerSpec":
        """Return the spec of layer `spec.number`. Change the one that the config gives with `spec._replace(...)`."""
        return spec

    def read_config(self, settings: Mapping[str, Any], path: Path) -> ModelConfig:
        """The model that the `settings` of the config.json at `path` describe."""
        try:
            config = ModelConfig.model_validate(self._our_keys(settings))
            if None in (config.vocab_size, config.max_positions):
                raise ValueError("the sizes of the vocabulary and of the context are needed")
            config.check_shape()
        except ValidationError as failure:
            error = failure.errors()[0]
            if isinstance(cause := error.get("ctx", {}).get("error"), UserError):  # A part is not registered.
                raise UserError(f"{path}: {cause}") from None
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
        self, config: ModelConfig, settings: Mapping[str, Any], folder: Path, files: "TensorFiles"
    ) -> ModelConfig:
        """Complete `config` with what only the folder's other files tell."""
        return config

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        """The config.json that comes nearest to `config`. Reading it back shows what was lost."""
        model = config.model_dump(mode="json", exclude={"init_from"})
        return {"format": FORMAT, "format_version": FORMAT_VERSION, "model": model}

    def with_published(self, settings: Mapping[str, Any], published: Mapping[str, Any]) -> dict[str, Any]:
        """Add to the result of `write_config` what transformers' config.json held when the model was imported."""
        return {**settings, PUBLISHED_CONFIG: published} if published else dict(settings)

    def place(self, name: str) -> Place:
        return Place(name)


class TransformersFamily(Family):
    """A family that transformers has too. Tables translate its config keys and tensor names."""

    architecture: str  # The name of its class in transformers.
    keys: ClassVar[Mapping[str, tuple[str, Any]]]  # For each of megalm's keys, transformers' key and default.
    fixed: ClassVar[Mapping[str, Any]] = {}  # transformers' keys of which megalm supports only this value.
    names: ClassVar[Mapping[str, str]]  # Pieces of tensor names, replaced in this order.

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        if quantization := settings.get("quantization_config"):
            method = quantization.get("quant_method") if isinstance(quantization, dict) else None
            raise ValueError(
                f"quantization_config says that the weights are quantized ({method or 'by an unnamed method'}). "
                "Give the floating-point model"
            )
        for key, only in self.fixed.items():
            if settings.get(key, only) != only:
                raise Inexpressible(key, settings[key])
        keys = {ours: settings.get(*theirs) for ours, theirs in self.keys.items()}
        if "bias" in keys and keys.get("attention_bias") == keys["bias"]:
            del keys["attention_bias"]  # It then follows any later change of `bias`.
        return keys

    def _their_key(self, key: str) -> str:
        return self.keys.get(key, (key,))[0]

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        values = config.model_dump() | config.shape()
        values |= {"dropout": config.hidden_dropout_p, "attention_dropout": config.attention_dropout_p}
        values["activation_dropout"] = config.activation_dropout_p
        values["attention_bias"] = config.has_attention_bias or config.has_qkv_bias
        settings = {theirs: values[ours] for ours, (theirs, _) in self.keys.items()}
        return {"architectures": [self.architecture], "model_type": self.model_type, **settings}

    def with_published(self, settings: Mapping[str, Any], published: Mapping[str, Any]) -> dict[str, Any]:
        """Every published key is written back, unless it contradicts the model as it is now.

        So keys that megalm does not read survive, while a run's own dropout or context length wins.
        """
        merged = dict(settings)
        if published.get("model_type") != self.model_type:
            return merged
        meaning = self._meaning(merged)
        for key, value in published.items():
            with suppress(UserError):  # A key that megalm would refuse on this model is a contradiction too.
                if self._meaning(merged | {key: value}) == meaning:
                    merged[key] = value
        return merged

    def _meaning(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """What megalm reads in a config.json, in one spelling."""
        return self.write_config(self.read_config(settings, Path()))

    def place(self, name: str) -> Place:
        for ours, theirs in self.names.items():
            name = name.replace(ours, theirs)
        return Place(name)


def our_choice(settings: Mapping[str, Any], key: str, default: str, choices: Mapping[str, str]) -> str:
    if (value := str(settings.get(key, default))) not in choices:
        raise Inexpressible(key, value, choices)
    return choices[value]


def their_choice(ours: str, choices: Mapping[str, str]) -> str:
    return next((theirs for theirs, value in choices.items() if value == ours), next(iter(choices)))
