"""The tensor files of a model folder: one, or several with an index, as transformers lays them out."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megalm.convert.pickles import load_tensors
from megalm.runtime.errors import UserError
from megalm.runtime.files import read_json, write_json

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # In order of preference.
_FILE_BYTES = 2**30  # A file is put together in memory.
# What DDP, torch.compile, FSDP and activation checkpointing add to names, at the top or around each block.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_TEXT_MODEL = re.compile(
    r"(?<![^.])language_model\."
)  # What a multimodal model adds to its text model's names.
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class TensorFiles:
    """The tensors of a model folder or of one file. In `dtypes`, None marks a quantized or integer tensor.

    Names are those of the bare model: prefixes that DDP, FSDP and other wrappers have added are removed. With
    `text_model`, so is the prefix that a multimodal model adds.
    """

    def __init__(self, folder: Path, text_model: bool = False) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype | None] = {}
        self._folder, self._text_model = folder, text_model
        self._where: dict[str, Path | Tensor] = {}
        self._stored_names: dict[str, str] = {}
        for path in [folder] if folder.is_file() else _weight_files(folder):
            if path.suffix == ".safetensors":
                with _opened(path) as file:
                    for name in file.keys():  # noqa: SIM118
                        entry = file.get_slice(name)
                        self._add(name, entry.get_shape(), _DTYPES.get(entry.get_dtype()), path)
            elif isinstance(content := load_tensors(path), dict):
                weights = content["model"] if isinstance(content.get("model"), dict) else content
                for name, tensor in weights.items():
                    if isinstance(tensor, Tensor):
                        dtype = tensor.dtype if tensor.dtype in _DTYPES.values() else None
                        self._add(str(name), tensor.shape, dtype, tensor)

    def renamed_weights(self) -> dict[str, Tensor] | None:
        """Return all tensors by their plain names, if a wrapper left names that transformers cannot load."""
        were_renamed = any(name != stored for name, stored in self._stored_names.items())
        return {name: self.read(name) for name in self.shapes} if were_renamed else None

    def _add(self, stored_name: str, shape: Any, dtype: torch.dtype | None, where: Path | Tensor) -> None:
        name = _WRAPPERS.sub("", stored_name)
        name = _TEXT_MODEL.sub("", name) if self._text_model else name
        if (other := self._stored_names.setdefault(name, stored_name)) != stored_name:
            raise UserError(
                f"{self._folder} holds both {other} and {stored_name}. Save only one model in it."
            )
        self.shapes[name], self.dtypes[name], self._where[name] = tuple(shape), dtype, where

    def read(self, name: str, slices: tuple[slice, ...] = ()) -> Tensor:
        if isinstance(where := self._where[name], Tensor):
            return where[slices]
        with _opened(where) as file:  # Reopen it each time, or the pages that were read stay resident.
            stored_name = self._stored_names[name]
            return file.get_slice(stored_name)[slices] if slices else file.get_tensor(stored_name)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing, damaged or cut off ({error}). Copy it again.") from None


def _weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            files = read_json(index).get("weight_map")
            if not isinstance(files, dict) or any(Path(str(file)).name != file for file in files.values()):
                raise UserError(f"The weight_map of {index} must name files that lie beside it.")
            return [folder / file for file in sorted(set(files.values()))]
    raise UserError(f"{folder} has a config.json, but no {' or '.join(WEIGHT_FILES)}.")


def write_tensors(
    folder: Path, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype, make: Callable[[str], Tensor]
) -> None:
    """Write the tensor `make(name)` for each name. Only one file's tensors are in memory at a time."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    groups: list[list[str]] = []
    for name, size in sizes.items():
        if not groups or size + sum(map(sizes.__getitem__, groups[-1])) > _FILE_BYTES:
            groups.append([])
        groups[-1].append(name)
    files: dict[str, str] = {}
    for number, group in enumerate(groups, start=1):
        file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if groups[1:] else WEIGHT_FILES[0]
        try:
            save_file({name: make(name) for name in group}, folder / file, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask.
        files |= dict.fromkeys(group, file)
    if groups[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        write_json(folder / f"{WEIGHT_FILES[0]}.index.json", index)
