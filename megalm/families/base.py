"""The base classes of model families."""

import logging
import textwrap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import ValidationError

from megalm.config import ModelConfig, why_refused
from megalm.config.changed_defaults import with_earlier_defaults
from megalm.families.fields import WatchedSettings, is_idle, unknown_rope_fields
from megalm.families.place import Place
from megalm.runtime.errors import UserError

if TYPE_CHECKING:
    from megalm.convert.tensor_files import TensorFiles
    from megalm.nn import LayerSpec

_log = logging.getLogger(__name__)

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
    multimodal = ""  # The model_type of a multimodal model whose text model is of this family.
    keeps_unknown_fields = False  # If true, unknown fields of a config.json get a warning and not a refusal.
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
        model = settings.get("model")
        return with_earlier_defaults(model, ModelConfig) if isinstance(model, dict) else model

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

    def check_fields(self, settings: Mapping[str, Any], path: Path) -> None:
        """Refuse the fields of a config.json that megalm does not understand."""

    def place(self, name: str, config: ModelConfig) -> Place:
        """Where the tensor `name` is written."""
        return Place(name)

    def places(self, name: str, config: ModelConfig) -> list[Place]:
        """Where the tensor `name` may be read from."""
        return [self.place(name, config)]

    def skipped(self, config: ModelConfig) -> dict[str, str]:
        """Patterns for the published tensors that are no part of the language model, each with what they are."""
        return {}


class TransformersFamily(Family):
    """A family that transformers has too. Tables translate its config keys and tensor names."""

    architecture: str  # The name of its class in transformers.
    keys: ClassVar[Mapping[str, tuple[str, Any]]]  # For each of megalm's keys, transformers' key and default.
    fixed: ClassVar[Mapping[str, Any]] = {}  # transformers' keys of which megalm supports only this value.
    names: ClassVar[Mapping[str, str]]  # Pieces of tensor names, replaced in this order.
    idle: ClassVar[tuple[str, ...]] = ()  # transformers' keys that do not change what the model computes.

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        if quantization := settings.get("quantization_config"):
            method = quantization.get("quant_method") if isinstance(quantization, dict) else None
            if method not in ("fp8", "mxfp4"):
                raise ValueError(
                    f"quantization_config says that the weights are quantized ({method or 'by an unnamed method'}), "
                    "and megalm unpacks only fp8 and mxfp4. Give the floating-point model"
                )
        for key, only in self.fixed.items():
            if (value := settings.get(key, only)) != only and (
                value or only
            ):  # Null and false both mean off.
                raise Inexpressible(key, value)
        keys = {ours: settings.get(*theirs) for ours, theirs in self.keys.items()}
        if "bias" in keys and keys.get("attention_bias") == keys["bias"]:
            keys.pop("attention_bias", None)  # It then follows any later change of `bias`.
        return keys

    def _their_key(self, key: str) -> str:
        return self.keys.get(key, (key,))[0]

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        values = config.model_dump() | config.shape()
        values |= {"dropout": config.hidden_dropout_p, "attention_dropout": config.attention_dropout_p}
        values["activation_dropout"] = config.activation_dropout_p
        values |= {"attention_bias": config.has_attention_bias, "qkv_bias": config.has_qkv_bias}
        if "qkv_bias" not in self.keys:  # One key then gives all four projections a bias.
            values["attention_bias"] |= config.has_qkv_bias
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

    def check_fields(self, settings: Mapping[str, Any], path: Path) -> None:
        watched = WatchedSettings(settings)
        known = {*self.write_config(self.read_config(watched, path)), *watched.asked_for, *self.idle}
        unknown = [key for key, value in settings.items() if key not in known and not is_idle(key, value)]
        unknown += unknown_rope_fields(settings)
        if not unknown:
            return
        message = f"{path} has {', '.join(unknown):.200}, which megalm does not know for {self.model_type}."
        if not self.keeps_unknown_fields:
            raise UserError(
                f"{message} If that does not change the model, remove it from a local copy of the file."
            )
        _log.warning("%s It is kept for the export, and has no effect on the model.", message)

    def renamed(self, name: str, config: ModelConfig) -> str:
        for ours, theirs in self.names.items():
            name = name.replace(ours, theirs)
        return name

    def place(self, name: str, config: ModelConfig) -> Place:
        return Place(self.renamed(name, config))


def our_choice(settings: Mapping[str, Any], key: str, default: str, choices: Mapping[str, str]) -> str:
    if (value := str(settings.get(key, default))) not in choices:
        raise Inexpressible(key, value, choices)
    return choices[value]


def their_choice(ours: str, choices: Mapping[str, str]) -> str:
    return next((theirs for theirs, value in choices.items() if value == ours), next(iter(choices)))
