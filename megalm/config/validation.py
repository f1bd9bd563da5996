"""Checking a config's values against the schema, with one message that names the mistake."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from megalm.config.data import PairConfig, SourceConfig
from megalm.config.optim import ParameterGroup
from megalm.config.parallel import spelled_out
from megalm.config.schema import Config, ScriptConfig
from megalm.config.values import why_refused
from megalm.config.yaml import KeyPath
from megalm.runtime.errors import UserError

AnyConfig = TypeVar("AnyConfig", Config, ScriptConfig)

SECTIONS: dict[str, Any] = {
    name: field.annotation for name, field in Config.model_fields.items() if name != "phases"
}
KEYS = [f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields]
_USUAL_NAMES = {  # What other frameworks call some keys.
    **dict.fromkeys(("learning_rate", "max_lr"), "optim.lr"),
    **dict.fromkeys(("batch_size", "global_batch_size"), "train.global_batch"),
    "micro_batch_size": "train.micro_batch",
    "max_steps": "train.steps",
    "num_layers": "model.layers",
    "hidden_size": "model.hidden",
    "seq_length": "data.seq_len",
}


def validate(
    schema: type[AnyConfig], values: Mapping[str, Any], origin: Callable[[KeyPath], str] = lambda key: ""
) -> AnyConfig:
    """Check `values` without importing anything. `origin` says where a key was written, for the message."""
    # An absent section is an empty one, so that the message names the key that it lacks.
    values = {
        name: keys for name, keys in spelled_out(values).items() if keys is not None or name != "phases"
    }
    values |= {name: {} for name in schema.model_fields if name in SECTIONS and values.get(name) is None}
    try:
        return schema.model_validate(values)
    except ValidationError as failure:
        # A misspelt key is the likely cause of any other error, such as a missing one.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        whole_section = len(error["loc"]) <= 1 and error["type"] == "value_error"
        raise UserError(("" if whole_section else origin(error["loc"])) + _explain(error)) from None


def _explain(error: Mapping[str, Any]) -> str:
    key, kind = error["loc"], error["type"]
    if kind == "extra_forbidden":
        return unknown_key(key)
    if kind == "missing":
        return f"{_dotted(key)} is missing, and has no default."
    if kind == "value_error" and len(key) <= 1:
        return f"{why_refused(error).removesuffix('.')}."
    if kind == "value_error" and key[0] == "phases" and len(key) == 2:
        return f"In {_dotted(key)}, {why_refused(error)}."
    value = "empty" if error["input"] is None else repr(error["input"])[:80]
    return f"{_dotted(key)} is {value}, but {why_refused(error)}."


def unknown_key(key: KeyPath) -> str:
    name, last = _dotted(key), str(key[-1]).lower()
    if len(key) > 2 and str(key[1]).endswith("parallel"):
        return f"{name} is not a key. A pair has {', '.join(PairConfig.model_json_schema()['properties'])}."
    if key[:2] == ("optim", "groups"):
        return f"{name} is not a key. A group has {', '.join(ParameterGroup.model_fields)}."
    if len(key) > 2:
        return f"{name} is not a key. A source has {', '.join(SourceConfig.model_fields)}."
    if name in KEYS:
        return f"write {name} as the key {name.split('.')[1]} inside the section {name.split('.')[0]}."
    if last in _USUAL_NAMES:
        return f"{name} is not a key. Did you mean {_USUAL_NAMES[last]}?"
    near = difflib.get_close_matches(name.lower(), [*KEYS, *SECTIONS, "phases"], n=1, cutoff=0.8)
    elsewhere = [known for known in KEYS if known.endswith(f".{last}")]
    distant = difflib.get_close_matches(name.lower(), [*KEYS, *SECTIONS, "phases"], n=1, cutoff=0.5)
    if candidates := near or elsewhere or distant:
        return f"{name} is not a key. Did you mean {candidates[0]}?"
    return f"{name} is not a key. See docs/config.md."


def _dotted(key: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")
