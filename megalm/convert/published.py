"""What comes with a published model besides its weights, and how an export writes it back.

megalm interprets little of it. The rest is kept as it stands, in checkpoints too, so that an export behaves in
transformers as the model that it came from.
"""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from data_utils.chat import ChatEncoder, ChatTemplate
from data_utils.hub import is_hub_name
from data_utils.readers import read_text_file
from data_utils.tokenization import Tokenizer
from data_utils.tokenization.hub import hub_folder
from megalm.families.fields import GENERATION_KEYS_OF_OLDER_CONFIGS, KEYS_ABOUT_THE_SOURCE
from megalm.runtime.errors import UserError
from megalm.runtime.files import read_json, write_json

_log = logging.getLogger(__name__)

GENERATION = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER = "tokenizer.json"
_CHAT_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates"

_KEYS_ABOUT_THE_MODEL = {"tokenizer_class", "model_max_length", "model_input_names", "add_eos_token"}

_TemplateName = Annotated[str, Field(pattern=r"^\w[\w .-]*$")]  # It becomes the name of a file.


class Usage(BaseModel):
    """A model's generation config, chat templates and tokenizer settings. Checkpoints and exports keep them."""

    generation: dict[str, Any] = {}  # The generation config that megalm follows.
    chat_template: str | None = None
    named_chat_templates: dict[_TemplateName, str] = {}  # Such as "tool_use".
    prefix: list[NonNegativeInt] = []  # The tokens before every prompt.
    direction: tuple[str, str] | None = None  # The languages to translate from and to, where none are named.
    tokenizer_class: str | None = None  # transformers' class, if that class adds the language tags.
    # These are only written back.
    transformers_config: dict[str, Any] = {}  # Their config.json.
    published_generation: dict[str, Any] = {}  # An encoder-decoder's, since a run replaces `generation`.
    tokenizer_config: dict[str, Any] = {}  # Their tokenizer_config.json, with special_tokens_map.json.
    tokenizer_options: dict[str, Any] = {}  # The truncation, padding and BPE dropout of their tokenizer.json.

    def end_ids(self, tokenizer: Tokenizer) -> list[int]:
        """Return the tokens that end a generated text."""
        eos = self.generation.get("eos_token_id")
        return eos if isinstance(eos, list) else [tokenizer.eod_id if eos is None else eos]

    def chat_encoder(self, tokenizer: Tokenizer) -> ChatEncoder | None:
        """Return the chat template, ready to encode conversations, or None if the model has none."""
        if self.chat_template is None:
            return None
        tokens = {f"{role}_token": token for role, token in tokenizer.roles.items()}
        tokens |= {
            key: _token_text(token) for key, token in self.tokenizer_config.items() if key.endswith("_token")
        }
        variables = {key: token for key, token in tokens.items() if isinstance(token, str)}
        template = ChatTemplate(self.chat_template, self.named_chat_templates.get("tool_use"), variables)
        return ChatEncoder(template, tokenizer)

    def with_tokenizer(self, name: str | None) -> Self:
        """Return a copy with the settings and chat templates of the tokenizer `name` in place of the model's."""
        folder = _folder_of_tokenizer(name) if name else None
        stated = read_tokenizer_settings(folder) if folder else {}
        return self.model_copy(update={"tokenizer_config": {}, "tokenizer_options": {}} | stated)

    def with_borrowed_tokenizer(self, name: str | None) -> Self:
        """Like `with_tokenizer`, for a tokenizer that was published with another model.

        Its settings about that model's inputs are dropped. So are this model's token ids, which meant other tokens.
        """
        usage = self.with_tokenizer(name)
        own_settings = {
            key: value for key, value in usage.tokenizer_config.items() if key not in _KEYS_ABOUT_THE_MODEL
        }
        changes: dict[str, Any] = {"tokenizer_class": None, "tokenizer_config": own_settings}
        for field in ("generation", "published_generation", "transformers_config"):
            changes[field] = {
                key: value for key, value in getattr(self, field).items() if not _holds_ids(key)
            }
        return usage.model_copy(update=changes)


def _holds_ids(key: str) -> bool:
    return key.endswith(("_id", "_ids", "suppress_tokens")) or key == "sequence_bias"


def _folder_of_tokenizer(name: str) -> Path | None:
    """Return the folder of a tokenizer's settings. Built-in tokenizers and lone vocabulary files have none."""
    path = Path(name).expanduser()
    if name in ("byte", "char", "CharacterLevelTokenizer"):
        return None
    if os.path.isdir(path):
        return path
    if os.path.isfile(path):
        return path.parent if path.name == _TOKENIZER else None
    return hub_folder(name) if is_hub_name(name) else None


def lasting_settings(settings: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the keys of a config.json or a tokenizer_config.json that are still true of an export."""
    if settings.get("auto_map"):
        _log.warning("%s names custom code in auto_map. megalm neither runs it nor exports it.", path)
    return {
        key: value
        for key, value in settings.items()
        if key not in KEYS_ABOUT_THE_SOURCE and not key.endswith("_file")
    }


def read_generation(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Read generation_config.json. Without one, take its keys from config.json's `settings`, as transformers does."""
    if generation := read_json(folder / GENERATION):
        return generation
    generation = {
        key: value
        for key, value in settings.items()
        if key.endswith("_token_id") or key in GENERATION_KEYS_OF_OLDER_CONFIGS
    }
    if settings.get("force_bos_token_to_be_generated"):
        generation["forced_bos_token_id"] = settings.get("bos_token_id", 0)
    return generation


def read_tokenizer_settings(folder: Path) -> dict[str, Any]:
    """Read the fields of `Usage` that come from a tokenizer's files."""
    config = read_json(folder / TOKENIZER_CONFIG)
    # Like transformers, we read the older file only where the newer one does not list the added tokens.
    if "added_tokens_decoder" not in config:
        for key, value in read_json(folder / "special_tokens_map.json").items():
            config[key] = list(map(_token_text, value)) if isinstance(value, list) else _token_text(value)
    templates = _read_chat_templates(folder, config.pop("chat_template", None))
    config.pop("added_tokens_decoder", None)  # The exported tokenizer.json lists them all.
    if "auto_map" in config:  # The class is one of that code.
        config.pop("tokenizer_class", None)

    spec = read_json(folder / _TOKENIZER)
    model = spec.get("model")
    options = {key: spec.get(key) for key in ("truncation", "padding")}
    options["dropout"] = model.get("dropout") if isinstance(model, dict) else None
    fields = {
        "tokenizer_config": lasting_settings(config, folder / TOKENIZER_CONFIG),
        "tokenizer_options": {key: value for key, value in options.items() if value},
    }
    if templates:
        fields |= {"chat_template": templates.pop("default", None), "named_chat_templates": templates}
    try:
        Usage.model_validate(fields)
    except ValidationError:
        raise UserError(
            f"The chat_template of {folder} must be a text, or a list of entries that each have a plain "
            '"name" and a "template". Correct it in tokenizer_config.json.'
        ) from None
    return fields


def _token_text(token: Any) -> Any:
    """A special token is written as its text, or as an object with flags that tokenizer.json has too."""
    return token.get("content", token) if isinstance(token, dict) else token


def _read_chat_templates(folder: Path, in_config: Any) -> dict[str, Any]:
    """Return the templates by name. Files override the config's entry, which may be a string, a list or a dict."""
    files = {path.stem: path for path in sorted((folder / _NAMED_TEMPLATES).glob("*.jinja"))}
    if (folder / _CHAT_TEMPLATE).exists():
        files["default"] = folder / _CHAT_TEMPLATE
    if files:
        return {name: read_text_file(path) for name, path in files.items()}
    stated = in_config or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        return {entry.get("name"): entry.get("template") for entry in stated}
    if isinstance(stated, dict):
        return dict(stated)
    return {"default": stated} if stated else {}


def write_tokenizer_settings(folder: Path, usage: Usage, tokenizer: Tokenizer, *, keep_class: bool) -> None:
    """Put the published settings back into the files that `tokenizer.save(folder)` has written.

    Without `keep_class`, transformers loads the tokenizer with its generic class, which adds no rules of its own.
    """
    if not (folder / _TOKENIZER).exists():
        return
    saved, published = read_json(folder / TOKENIZER_CONFIG), dict(usage.tokenizer_config)
    if not keep_class or not published.get("tokenizer_class"):
        published.pop("tokenizer_class", None)
    for key, token in list(published.items()):
        # transformers would add such a token at loading, and the model has no row for it.
        text = _token_text(token)
        if key.endswith("_token") and isinstance(text, str) and text not in tokenizer.vocab:
            del published[key]
    if not published.get("eos_token"):
        published.pop("eos_token", None)
    write_json(folder / TOKENIZER_CONFIG, saved | published)

    if options := dict(usage.tokenizer_options):
        spec = read_json(folder / _TOKENIZER)
        if dropout := options.pop("dropout", None):
            spec["model"]["dropout"] = dropout
        write_json(folder / _TOKENIZER, spec | options)


def write_chat_templates(folder: Path, usage: Usage) -> None:
    if usage.chat_template is not None:
        (folder / _CHAT_TEMPLATE).write_text(usage.chat_template, encoding="utf-8")
    for name, template in usage.named_chat_templates.items():
        (folder / _NAMED_TEMPLATES).mkdir(exist_ok=True)
        (folder / _NAMED_TEMPLATES / f"{name}.jinja").write_text(template, encoding="utf-8")
