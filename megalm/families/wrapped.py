"""Any causal language model of transformers, run by transformers' own classes: `model.arch: transformers`.

This file translates between the model section and transformers' config. `megalm.models.wrapped` has the model.
"""

import difflib
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from megalm.config import ModelConfig
from megalm.config.registry import register
from megalm.families.base import Family
from megalm.families.fields import KEYS_ABOUT_THE_SOURCE
from megalm.families.place import Place
from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra

PREFIX = "transformers."  # Checkpoints put it before transformers' name of each tensor.

# For each of megalm's keys, the names that transformers' configs have for it.
_FIELDS = {
    "layers": ("num_hidden_layers",),
    "hidden": ("hidden_size",),
    "heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads",),
    "head_size": ("head_dim",),
    "ffn_hidden": ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner"),
    "vocab_size": ("vocab_size",),
    "max_positions": ("max_position_embeddings", "max_seq_len"),
    "tie_embeddings": ("tie_word_embeddings",),
}
_DROPOUT_KEYS = ("dropout", "attention_dropout", "hidden_dropout")
_OTHER_KEYS = ("arch", "arch_options", "init_from", "train_only")
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")
_UNUSED = {*KEYS_ABOUT_THE_SOURCE, "model_type", "id2label", "label2id", "layerdrop"}
_UNUSED |= {"output_attentions", "output_hidden_states"}
_DROPOUT = re.compile("dropout|pdrop")
# An attention or experts implementation may name a kernel on the hub, which transformers would download and run.
_NAMES_CODE = re.compile(r"auto_map|custom_pipelines|.*_implementation(_internal)?")
_UNLIMITED_POSITIONS = (
    2048  # The `max_positions` of a published model that states no limit. A run may raise it.
)


@contextmanager
def refused_by_transformers(what: str) -> Iterator[None]:
    """Turn an exception into one message that begins with `what`. Each check of transformers has its own class."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(f"{what}: {type(error).__name__}: {cause:.400}.") from error


def refuse_generation(model_type: str) -> NoReturn:
    raise UserError(
        f"Only transformers knows the KV cache of {model_type}. To generate, write the model with `megalm export`, "
        "and call generate() in transformers."
    )


def without_code(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the fields that name code, at any depth."""

    def kept(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if not _NAMES_CODE.fullmatch(key)}

    return json.loads(json.dumps(fields), object_hook=kept)


def decoded(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with a float for each `{"__float__": "Infinity"}`, which is how transformers writes one in JSON."""
    return json.loads(
        json.dumps(fields), object_hook=lambda own: float(own["__float__"]) if "__float__" in own else own
    )


@register("family", "transformers")
class Wrapped(Family):
    """`config` has fields of the config class of `model_type`.

    `undeclared` has fields that the class does not list, and is not checked. Published models often have some.
    """

    defaults = {"dropout": 0.0, "tie_embeddings": False}

    def __init__(self, model_type: str = "", config: Any = None, undeclared: Any = None) -> None:
        self.model_type = model_type
        self._stated, self._undeclared = config or {}, undeclared or {}

    def check_keys(self, config: ModelConfig) -> None:
        """The checks of the model section that need no import of transformers."""
        for key in config.changed():
            if key not in (*_FIELDS, *_DROPOUT_KEYS, *_OTHER_KEYS):
                raise ValueError(
                    f"model.{key} means nothing where model.arch is transformers. Set the model's own fields in "
                    "model.arch_options.config"
                )
        if not self.model_type:
            raise ValueError("model.arch=transformers needs model.arch_options.model_type or model.init_from")
        for key, fields in (("config", self._stated), ("undeclared", self._undeclared)):
            if not isinstance(fields, dict):
                raise ValueError(f"model.arch_options.{key} must be a set of fields with their values")
            if without_code(fields) != fields:
                raise ValueError(
                    f"model.arch_options.{key} has an auto_map or names an implementation, either of which can load "
                    "remote code. megalm never runs that, so remove the field"
                )

    def classes(self) -> tuple[Any, Any]:
        """The config class and the model class. They are always those of the installed transformers."""
        library = import_extra("transformers", f"The model_type {self.model_type:.80}")
        configs, models = library.CONFIG_MAPPING, library.MODEL_FOR_CAUSAL_LM_MAPPING
        if self.model_type not in configs or configs[self.model_type] not in models:
            raise UserError(
                f"model_type is {self.model_type:.80}, which is no causal language model of transformers "
                f"{library.__version__}. If the model is new, upgrade transformers. megalm never runs remote code."
            )
        return configs[self.model_type], models[configs[self.model_type]]

    def _declared(self) -> dict[str, Any]:
        """The fields of the config class, with their defaults."""
        parameters = inspect.signature(self.classes()[0]).parameters
        return {name: parameter.default for name, parameter in parameters.items()}

    def _field_of_key(self) -> dict[str, str]:
        """The field that each of megalm's keys sets, if this model has one."""
        aliases, declared = self.classes()[0].attribute_map, self._declared()
        fields = {
            key: field
            for key, names in _FIELDS.items()
            for name in reversed(names)
            if (field := aliases.get(name, name)) in declared
        }
        if "vocab_size" not in fields:
            raise UserError(
                f"model_type is {self.model_type}, whose config has no vocab_size of its own. Of a multimodal model, "
                "give only the text model."
            )
        return fields

    def _dropout_fields(self) -> list[str]:
        declared = self._declared().items()
        return [name for name, default in declared if _DROPOUT.search(name) and type(default) in (int, float)]

    def _fields_from_keys(self, config: ModelConfig) -> dict[str, Any]:
        """The fields that megalm's own keys set. A key for which this model has no field is refused."""
        field_of_key, rates = self._field_of_key(), self._dropout_fields()
        of_attention = [name for name in rates if "att" in name]
        has_field = dict(
            zip(_DROPOUT_KEYS, (rates, of_attention, set(rates) - set(of_attention)), strict=True)
        )
        defaults = ModelConfig(arch="transformers")
        for key in (*_FIELDS, *_DROPOUT_KEYS):
            # max_positions is also the window of `megalm eval`.
            has_effect = key in field_of_key or has_field.get(key) or key == "max_positions"
            if not has_effect and getattr(config, key) not in (0, getattr(defaults, key)):
                raise UserError(
                    f"model.{key} means nothing for transformers' {self.model_type}, which has no such field. "
                    "Remove it, and set the model's own fields in model.arch_options.config."
                )
        fields = dict.fromkeys(rates, config.hidden_dropout_p)
        fields |= dict.fromkeys(of_attention, config.attention_dropout_p)
        sizes = {field: getattr(config, key) for key, field in field_of_key.items()}
        return fields | {field: size for field, size in sizes.items() if size is not None}

    def transformers_config(self, config: ModelConfig) -> Any:
        """transformers' config object for the model section `config`."""
        config_class, declared = self.classes()[0], self._declared()
        key_of_field = {field: key for key, field in self._field_of_key().items()}
        # The default ids are those of another tokenizer, and the embedding of a padding token is never trained.
        fields: dict[str, Any] = {name: None for name in _TOKEN_IDS if name in declared}
        fields |= {"layerdrop": 0.0} if "layerdrop" in declared else {}
        fields |= self._fields_from_keys(config)
        for name, value in self._stated.items():
            field, key = config_class.attribute_map.get(name, name), f"model.arch_options.config.{name}"
            if field in key_of_field and field in fields:
                raise UserError(f"{key} is set by model.{key_of_field[field]}. Use only that key.")
            if field in _UNUSED:
                raise UserError(f"{key} cannot be set in a run of megalm. Remove it.")
            if field not in declared:
                near = "".join(
                    f" Did you mean {own}?" for own in difflib.get_close_matches(name, declared, 1)
                )
                raise UserError(f"{key} is not a field of {config_class.__name__}.{near}")
            fields[field] = value
        with refused_by_transformers(f"transformers refuses this config of {self.model_type}"):
            return config_class(**decoded(self._undeclared | fields))

    def balance_weight(self, config: ModelConfig) -> float:
        """The weight that transformers gives to the model's `aux_loss`, or 0."""
        theirs = self.transformers_config(config)
        return getattr(theirs, "router_aux_loss_coef", None) or getattr(theirs, "aux_loss_coef", None) or 0.0

    def _our_keys(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        config_class, declared, field_of_key = self.classes()[0], self._declared(), self._field_of_key()
        if settings.get("quantization_config"):
            raise ValueError(
                "quantization_config says that the weights are quantized. Give the floating-point model"
            )
        # The config class fills in defaults, and translates the spellings of older versions.
        with refused_by_transformers(f"transformers refuses this config of {self.model_type}"):
            theirs = config_class.from_dict(decoded(without_code(settings)))
        if theirs.is_encoder_decoder or "MaskedLM" in str(theirs.architectures):
            raise ValueError(f"model_type is {self.model_type}, and this is not a decoder-only model")
        fields = without_code(json.loads(theirs.to_json_string(use_diff=False)))
        for name in (*_UNUSED, *self._dropout_fields()):
            fields.pop(name, None)
        keys: dict[str, Any] = {"arch": "transformers", "max_positions": _UNLIMITED_POSITIONS}
        for key, field in field_of_key.items():
            if key == "tie_embeddings" or (type(fields.get(field)) is int and fields[field] > 0):
                keys[key] = fields.pop(field, None) or False
        options = {
            "model_type": self.model_type,
            "config": {name: value for name, value in fields.items() if name in declared},
            "undeclared": {name: value for name, value in fields.items() if name not in declared},
        }
        return {**keys, "arch_options": options}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        settings = json.loads(family_of_wrapped(config).transformers_config(config).to_json_string())
        return {**settings, "architectures": [self.classes()[1].__name__]}

    def with_published(self, settings: Mapping[str, Any], published: Mapping[str, Any]) -> dict[str, Any]:
        return dict(settings)  # `arch_options` has kept every published field.

    def place(self, name: str, config: ModelConfig) -> Place:
        return Place(name.removeprefix(PREFIX))


def family_of_wrapped(config: ModelConfig) -> Wrapped:
    family = config.family
    assert isinstance(family, Wrapped)
    return family


def options_over(stored: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A stored model's `arch_options`, with the fields that a run's config states in place of its own."""
    options = {**stored, **{key: value for key, value in own.items() if value}}
    for key in ("config", "undeclared"):
        if isinstance(own.get(key), dict):
            options[key] = (stored.get(key) or {}) | own[key]
    return options
