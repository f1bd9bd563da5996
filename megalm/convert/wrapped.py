"""Reading and writing the folder of a model that transformers runs.

Its files may name and fuse tensors differently from its modules, and only transformers knows how. So these
conversions hold the whole model in host memory.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megalm.contracts import Shard
from megalm.convert.folder import CONFIG, FolderModel, family_of, text_settings
from megalm.convert.stored import Shapes, StoredModel
from megalm.convert.tensor_files import write_tensors
from megalm.families.wrapped import PREFIX, Wrapped, family_of_wrapped, refused_by_transformers
from megalm.models.initial import saved_buffers
from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra
from megalm.runtime.files import read_json

# Older versions of transformers saved these causal masks and RoPE tables.
_LEFTOVERS = re.compile(r".*\.((attn|attention)\.(bias|masked_bias|causal_mask)|inv_freq)")


def open_folder(path: Path, *, wrapped: bool = False) -> FolderModel:
    """With `wrapped`, transformers runs the model even if megalm has a family for it."""
    settings = text_settings(read_json(path / CONFIG))
    family = family_of(settings, path / CONFIG, wrapped=wrapped)
    return (WrappedFolder if isinstance(family, Wrapped) else FolderModel)(path, settings, family=family)


class WrappedFolder(FolderModel):
    """transformers loads the weights at the first `load`, and each is let go once it has been copied."""

    _unread: dict[str, Tensor] | None = None

    def check(self, shapes: Shapes) -> None:
        """The tensors are checked when they are loaded."""

    @torch.no_grad()
    def load(self, shards: Sequence[Shard], tick: Callable[[], None] = lambda: None) -> None:
        names = {shard.box.name for shard in shards}
        if self._unread is None or not names <= self._unread.keys():
            self._unread = self._read_all()
        for shard in shards:
            shard.tensor.copy_(shard.box.of_whole(self._unread[shard.box.name]))
            tick()
        for name in names:
            del self._unread[name]

    def _read_all(self) -> dict[str, Tensor]:
        family, library = family_of_wrapped(self.config), import_extra("transformers", str(self.path))
        library.logging.disable_progress_bar()
        weights = self.files.renamed_weights()
        with refused_by_transformers(f"transformers cannot load {self.path}"), torch.device("cpu"):
            model, report = family.classes()[1].from_pretrained(
                self.path if weights is None else None,
                state_dict=weights,
                config=family.transformers_config(self.config),
                generation_config=library.GenerationConfig(),
                dtype=self.dtype,
                trust_remote_code=False,
                output_loading_info=True,
            )
        for name in sorted(report["missing_keys"]):
            raise UserError(f"{self.path} lacks the tensor {name}, which its {CONFIG} calls for.")
        tensors = {
            PREFIX + name: own
            for name, own in (dict(model.named_parameters()) | saved_buffers(model)).items()
        }
        untied = (
            tensors.keys() - self.outline().shapes.keys()
        )  # transformers unties tensors whose values differ.
        for name in sorted({*report["unexpected_keys"], *(name.removeprefix(PREFIX) for name in untied)}):
            if not _LEFTOVERS.fullmatch(name):
                raise UserError(
                    f"In {self.path}, the tensor {name} has no place in the model of {CONFIG}. Dropping it would "
                    "change the model."
                )
        return tensors


def write_wrapped_weights(folder: Path, stored: StoredModel, dtype: torch.dtype) -> None:
    """Write the tensors as transformers' `save_pretrained` names and splits them."""
    conversions = import_extra("transformers.core_model_loading", "The export")
    model = stored.build("cpu", dtype).get_submodule(PREFIX.rstrip("."))
    parameters = dict(model.named_parameters())
    for name in (name for name, values in parameters.items() if not values.isfinite().all()):
        raise UserError(f"{name} of {stored.path} is not finite as {dtype}. If it is too large, use bf16.")
    tensors = conversions.revert_weight_conversion(model, parameters | saved_buffers(model))
    shapes = {name: tuple(values.shape) for name, values in tensors.items()}
    write_tensors(
        folder, shapes, dtype, lambda name: tensors[name].clone(memory_format=torch.contiguous_format)
    )
