"""Importing the files that register users' parts. Only `run.imports` and `--import` ever lead here."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from megalm.config.registry import describe_error, users_parts
from megalm.runtime.errors import UserError


def import_parts(sources: Iterable[str]) -> None:
    """Import each Python file, or module such as `my_package.layers`, unless it is imported already."""
    for source in sources:
        path = Path(source).expanduser().resolve()
        if source.endswith(".py") and not path.is_file():
            raise UserError(f"There is no file {source} to import.")
        try:
            if source.endswith(".py"):
                _import_file(path)
            else:
                importlib.import_module(source)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{source} cannot be imported. {describe_error(error, str(path))}") from error


def _import_file(path: Path) -> None:
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path:
            return
    # The file may import its neighbours, but they must not hide installed packages.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = path.stem.replace(".", "_")
    found = None if name in sys.modules else importlib.util.find_spec(name)
    if not (found and found.origin and Path(found.origin).resolve() == path):
        name = f"{name}_{len(sys.modules)}"  # Another module has the file's name.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise


def sources_of_parts() -> list[str]:
    """What another process must import to have the parts that this one has. The main script is left out."""
    sources = []
    for name in dict.fromkeys(part.factory.__module__ for part in users_parts()):
        if name not in ("__main__", "__mp_main__") and name in sys.modules:
            sources.append(name if "." in name else sys.modules[name].__file__ or name)
    return sources
