"""Reading a model folder, which has a config.json and weights in transformers' format or in megalm's."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
from pydantic import ValidationError

from data_utils.tokenization import Tokenizer, is_tokenizer, load_tokenizer
from megalm.config import ModelConfig
from megalm.config.registry import registered
from megalm.contracts import Shard
from megalm.convert.published import Usage, lasting_settings, read_generation, read_tokenizer_settings
from megalm.convert.stored import Shapes, StoredModel
from megalm.convert.tensor_files import TensorFiles
from megalm.families.base import FORMAT, PUBLISHED_CONFIG, Family, TransformersFamily
from megalm.models import outline
from megalm.runtime.errors import UserError
from megalm.runtime.files import read_json

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
DIRECTION = "megalm_direction"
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


def family_of(settings: Mapping[str, Any], path: Path) -> Family:
    if settings.get("format") == FORMAT:
        return Family()
    families, kind = transformers_families(), str(settings.get("model_type"))
    if kind not in families:
        raise UserError(f"{path}: model_type is {kind:.80}, and megalm reads only {', '.join(families)}.")
    return families[kind]


class FolderModel(StoredModel):
    def __init__(
        self, path: Path, settings: Mapping[str, Any] | None = None, files: TensorFiles | None = None
    ) -> None:
        self.path, settings = path, settings or read_json(path / CONFIG)
        self.family = family = family_of(settings, path / CONFIG)
        config = family.read_config(settings, path / CONFIG)
        self.files = files = files or TensorFiles(path)
        if any(_ADAPTER_TENSOR.search(name) for name in files.shapes):
            refuse_adapter(path)
        if (layers := max(config.layers, config.encoder.layers)) > len(files.shapes):
            raise UserError(f"{path} holds {len(files.shapes)} tensors, too few for {layers:,} layers.")
        config = family.refine(config, settings, path, files)
        self._buffers = outline(config).buffer_dtypes if config.has_registered_parts else {}
        weights = files.dtypes.keys() - {family.place(name).name for name in self._buffers}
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

    def check(self, shapes: Shapes) -> None:
        files, family, used = self.files, self.family, set()
        for ours, shape in shapes.items():
            place = family.place(ours)
            if (name := self._stored_name(place.name)) is None:
                raise UserError(f"{self.path} lacks the tensor {place.name}, which its {CONFIG} calls for.")
            if files.shapes[name] != place.stored_shape(shape):
                raise UserError(
                    f"In {self.path}, {name} has the shape {list(files.shapes[name])}, where {CONFIG} calls for "
                    f"{list(place.stored_shape(shape))}."
                )
            if files.dtypes[name] is None and ours not in self._buffers:
                raise UserError(f"In {self.path}, {name} is quantized. megalm reads floating-point weights.")
            used.add(name)
        for name in sorted(files.shapes.keys() - used):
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
                place = self.family.place(shard.box.name)
                name = self._stored_name(place.name) or ""
                for piece, slices in place.pieces(shard.box, self.config.head_width):
                    piece.of_local(shard.tensor).copy_(place.as_ours(self.files.read(name, slices)))
                tick()
