"""Reading a model folder, which has a config.json and weights in transformers' format or in megalm's."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from pydantic import ValidationError

from data_utils.tokenization import Tokenizer, is_tokenizer, load_tokenizer
from megalm.config import ModelConfig
from megalm.config.registry import registered
from megalm.contracts import Shard
from megalm.convert.published import Usage, lasting_settings, read_generation, read_tokenizer_settings
from megalm.convert.quantized import open_tensor_files
from megalm.convert.stored import Shapes, StoredModel
from megalm.convert.tensor_files import TensorFiles
from megalm.families.base import FORMAT, PUBLISHED_CONFIG, Family, TransformersFamily
from megalm.families.place import Place
from megalm.families.wrapped import Wrapped
from megalm.models import outline
from megalm.runtime.errors import UserError
from megalm.runtime.files import read_json

_log = logging.getLogger(__name__)

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
DIRECTION = "megalm_direction"
_SHARED_WITH_TEXT = ("tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id")
_ADAPTER_TENSOR = re.compile(r"\.(base_layer|lora_A)\.")


def transformers_families() -> dict[str, TransformersFamily]:
    """Return the registered model families that transformers has too, by their `model_type`."""
    classes: list[Any] = [part.factory for part in registered("family").values()]
    return {kind.model_type: kind() for kind in classes if issubclass(kind, TransformersFamily)}


def is_model_folder(path: Path) -> bool:
    return (path / CONFIG).is_file()


def refuse_adapter(name: str | Path) -> NoReturn:
    raise UserError(
        f"{name} holds a PEFT adapter, and megalm reads only whole models. Merge it into its base model with "
        "peft's merge_and_unload(), save that with save_pretrained(), and give the new folder."
    )


def text_settings(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings of a multimodal model's text model. Those of any other model are returned as they are."""
    for family in transformers_families().values():
        is_multimodal = family.multimodal and family.multimodal == settings.get("model_type")
        if is_multimodal and isinstance(text := settings.get("text_config") or {}, dict):
            shared = {key: settings[key] for key in _SHARED_WITH_TEXT if settings.get(key) is not None}
            return text | shared | {"model_type": family.model_type}
    return settings


def family_of(settings: Mapping[str, Any], path: Path, *, wrapped: bool = False) -> Family:
    """transformers runs a model for which megalm has no family and, with `wrapped`, any other."""
    if settings.get("format") == FORMAT:
        return Family()
    families, kind = transformers_families(), str(settings.get("model_type"))
    if kind in families and not wrapped:
        return families[kind]
    try:
        (family := Wrapped(kind)).classes()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return family


class FolderModel(StoredModel):
    def __init__(
        self,
        path: Path,
        settings: Mapping[str, Any] | None = None,
        files: TensorFiles | None = None,
        family: Family | None = None,
    ) -> None:
        self.path, settings = path, text_settings(settings or read_json(path / CONFIG))
        self.family = family = family or family_of(settings, path / CONFIG)
        config = family.read_config(settings, path / CONFIG)
        family.check_fields(settings, path / CONFIG)
        self.settings = settings
        self.files = files = files or open_tensor_files(path, settings, text_model=bool(family.multimodal))
        if any(_ADAPTER_TENSOR.search(name) for name in files.shapes):
            refuse_adapter(path)
        if (layers := max(config.layers, config.encoder.layers)) > len(files.shapes):
            raise UserError(f"{path} holds {len(files.shapes)} tensors, too few for {layers:,} layers.")
        config = family.refine(config, settings, path, files)
        may_have_buffers = config.has_registered_parts or config.balance_bias or config.is_wrapped
        self._buffers = outline(config).buffer_dtypes if may_have_buffers else {}
        weights = files.dtypes.keys() - {
            place.name for name in self._buffers for place in family.places(name, config)
        }
        self._skipped: set[str] = set()
        for pattern, what in family.skipped(config).items():
            if names := {name for name in weights if re.fullmatch(pattern, name)}:
                _log.warning("%s also holds %s, which is left out (%d tensors).", path, what, len(names))
                self._skipped |= names
        weights -= self._skipped
        kinds = {files.dtypes[name] for name in weights if not re.fullmatch(family.leftovers, name)}
        dtype = kinds.pop() if len(kinds) == 1 else None
        super().__init__(path, config, dtype or torch.float32, self._read_usage(settings, config))

    def _read_usage(self, settings: Mapping[str, Any], config: ModelConfig) -> Usage:
        published = settings.get(PUBLISHED_CONFIG, {})
        if self.family.model_type:
            published = lasting_settings(settings, self.path / CONFIG)
            published.pop(DIRECTION, None)
        generation = read_generation(self.path, settings)
        of_tokenizer = read_tokenizer_settings(self.path)
        tokenizer_config = of_tokenizer["tokenizer_config"]
        tokenizer_class = tokenizer_config.get("tokenizer_class")
        if not tokenizer_class:  # transformers then takes the family's class, with its special tokens.
            of_tokenizer["tokenizer_config"] = {**self.family.special_tokens, **tokenizer_config}
        try:
            return Usage(
                generation=generation,
                published_generation=generation if config.has_encoder else {},
                prefix=self.tokenizer.published_prefix if self.tokenizer and not config.has_encoder else [],
                direction=settings.get(DIRECTION),
                tokenizer_class=tokenizer_class if str(tokenizer_class).startswith("MBart") else None,
                transformers_config=published,
                **of_tokenizer,
            )
        except ValidationError as failure:
            field = failure.errors()[0]["loc"][0]
            key = {"prefix": "start token", "direction": DIRECTION}.get(str(field), field)
            raise UserError(f"The {key} of {self.path} is not valid. Copy the folder again.") from None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self.path.absolute()) if is_tokenizer(self.path) else None

    def _stored_name(self, name: str) -> str | None:
        others = [
            other for other, tied in self.family.ties.items() if tied == name and self.config.tie_embeddings
        ]
        spellings = [
            spelt for own in (name, *others) for spelt in (own, own.removeprefix(self.family.prefix))
        ]
        return next((spelt for spelt in spellings if spelt in self.files.shapes), None)

    def _find(self, ours: str) -> tuple[Place, str]:
        """The place of one of megalm's tensors, and the name under which the files hold it."""
        places = self.family.places(ours, self.config)
        for place in places:
            if (name := self._stored_name(place.name)) is not None:
                return place, name
        raise UserError(f"{self.path} lacks the tensor {places[0].name}, which its {CONFIG} calls for.")

    def check(self, shapes: Shapes) -> None:
        files, family, used = self.files, self.family, set()
        for ours, shape in shapes.items():
            place, name = self._find(ours)
            if files.shapes[name] != place.stored_shape(shape):
                raise UserError(
                    f"In {self.path}, {name} has the shape {list(files.shapes[name])}, where {CONFIG} calls for "
                    f"{list(place.stored_shape(shape))}."
                )
            if files.dtypes[name] is None and ours not in self._buffers:
                raise UserError(f"In {self.path}, {name} is quantized. megalm reads floating-point weights.")
            used.add(name)
        for name in sorted(files.shapes.keys() - used - self._skipped):
            tied = self._stored_name(family.ties.get(name) or family.ties.get(family.prefix + name, ""))
            if tied and files.read(name).equal(files.read(tied)):
                continue
            if not re.fullmatch(family.leftovers, name):
                differs = f"is tied to {tied} by tie_word_embeddings in {CONFIG}, but differs"
                why = differs if tied else f"has no place in the model of {CONFIG}"
                raise UserError(
                    f"In {self.path}, the tensor {name} {why}. Dropping it would change the model."
                )

    @torch.no_grad()
    def load(self, shards: Sequence[Shard], tick: Callable[[], None] = lambda: None) -> None:
        for shard in shards:
            if shard.tensor.numel():
                place, name = self._find(shard.box.name)
                shard.tensor.copy_(place.read(shard.box, partial(self.files.read, name)))
                tick()
