"""The temporary folders in which the checks work, so that nothing is left on disk."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from megalm.config import Config, config_from_dict
from megalm.config.sample_text import write_reference_text
from megalm.runtime.errors import UserError
from megalm.runtime.files import becomes_visible, disk_errors
from megalm.runtime.world import World
from megalm.tools.verify import scratch_folder


@dataclass(frozen=True)
class Workspace:
    """A folder that all ranks can see, with some sample text in it."""

    folder: Path

    @property
    def text(self) -> Path:
        return self.folder / "reference.jsonl"

    def write_text(self) -> None:
        with disk_errors(UserError, f"The sample text cannot be written to {self.folder}"):
            write_reference_text(self.text)

    def config(self, name: str, seq_len: int, **sections: dict[str, Any]) -> Config:
        """Return the config of a run on the sample text, with its run folder and token cache in this folder."""
        data = {
            "train": [{"name": "reference", "path": str(self.text)}],
            "split": [98, 2],
            "tokenizer": "byte",
            "seq_len": seq_len,
            "cache_dir": str(self.folder / "cache"),
        }
        return config_from_dict({"run": {"dir": str(self.folder / name)}, "data": data, **sections})


@contextmanager
def open_workspace(world: World, paths: Sequence[str], hosts: int) -> Iterator[Workspace]:
    """Create a temporary workspace, under the first of `paths` on several hosts. If that fails, all ranks raise."""

    def choose_parent() -> str:
        if hosts == 1:
            return tempfile.gettempdir()
        if not paths:
            raise UserError("They need a folder that all hosts share. Give one as --path.")
        if not (parent := Path(paths[0]).expanduser()).is_dir():
            raise UserError(f"They work under the first --path, and {parent} is not a folder.")
        return str(parent)

    with scratch_folder(Path(world.first(choose_parent)), world) as folder:
        workspace = Workspace(folder)
        world.first(workspace.write_text)
        becomes_visible(workspace.text)
        yield workspace
        world.gather(None)  # Rank 0 removes the folder only once no rank uses it.


@contextmanager
def process_settings() -> Iterator[None]:
    """Send the compilers' caches to a temporary folder of this rank, and let cuBLAS be deterministic later."""
    with tempfile.TemporaryDirectory(prefix="megalm-doctor-", ignore_cleanup_errors=True) as folder:
        caches = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TRITON_CACHE_DIR": f"{folder}/triton"}
        with mock.patch.dict(os.environ, caches):
            # verify's runs need this, and torch may read it only once, at the process's first matmul.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            from torch._inductor import config as inductor

            # Precompiled headers would go to the default cache, whatever the variable says.
            headers = "cpp_cache_precompile_headers"
            with inductor.patch({headers: False} if hasattr(inductor, headers) else {}):
                yield
