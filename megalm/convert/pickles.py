"""Reading tensors from `torch.save` files without running any pickled code."""

import contextlib
import io
import pickle
import pickletools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megalm.runtime.errors import UserError

_OLD_FORMAT_PICKLES = 4  # A magic number, a version and facts of the system come before the content.


class _Inert:
    """A harmless stand-in for each pickled class or function that torch's restricted loader does not allow."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _empty_dict(*arguments: Any) -> dict[Any, Any]:
    return {}


def _named_globals(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        stream, count = file, _OLD_FORMAT_PICKLES
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                stream, count = io.BytesIO(archive.read(name)), 1  # type: ignore[assignment]
        for _ in range(count):
            for operation, argument, _ in pickletools.genops(stream):
                if operation.name == "GLOBAL":
                    yield str(argument).replace("__builtin__", "builtins").replace(" ", ".")


@contextlib.contextmanager
def _only_allowing(stand_ins: list[Any]) -> Iterator[None]:
    """Suspend the safe globals of other libraries. Given two objects for one name, torch may pick either."""
    others = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals(stand_ins):
            yield
    finally:
        torch.serialization.add_safe_globals(others)


def load_tensors(path: Path) -> Any:
    """Load a file's containers, numbers, strings and tensors. Any other object becomes an inert stand-in."""
    from torch._weights_only_unpickler import _get_allowed_globals

    try:
        unknown = set(_named_globals(path)) - _get_allowed_globals().keys()
        stand_ins: list[Any] = [
            (_empty_dict if name.endswith("defaultdict") else _Inert, name) for name in unknown
        ]
        with _only_allowing(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except OSError as error:
        cause = error.strerror or str(error)
    except pickle.UnpicklingError:
        cause = "it is damaged, or holds what only pickled code could rebuild"
    except Exception:  # A damaged pickle can fail in any way.
        cause = "it is damaged, cut off, or not written by torch.save"
    raise UserError(f"{path} cannot be read: {cause}.")
