"""The arguments of every command that takes a config."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from megalm.runtime.errors import UserError
from megalm.runtime.files import disk_errors

if TYPE_CHECKING:
    from megalm.config import Config

ConfigFile = Annotated[
    str,
    Argument(
        metavar="CONFIG",
        help="A YAML file, a run folder, or a shipped config such as quickstart. docs/config.md lists the keys.",
    ),
]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as optim.lr=3e-4. Values are YAML.")
]
Phase = Annotated[
    str | None,
    Option(metavar="NAME", help="Of a config with phases, the one to look at. The default is the first."),
]
Imports = Annotated[
    list[str] | None,
    Option(
        "--import", metavar="FILE", help="Import a Python file that registers your own parts. Repeatable."
    ),
]


def import_files(imports: Sequence[str] | None) -> list[str]:
    """Import the files of --import. Returns the flags that make each rank do the same."""
    if imports:
        from megalm.config.imports import import_parts

        import_parts(imports)
    return [f"--import={source}" for source in imports or ()]


def with_import_option(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the option --import, whose files are imported before the command runs."""

    @functools.wraps(command)
    def run(imports: list[str] | None = None, **options: object) -> None:
        import_files(imports)
        command(**options)

    signature = inspect.signature(command)
    option = inspect.Parameter("imports", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Imports)
    vars(run)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), option])
    run.__annotations__ = {**command.__annotations__, "imports": Imports}
    return run


def config_with_data(name: str | Path, overrides: Sequence[str]) -> "Config":
    """Load a config. If it trains on the sample text of the quick starts, that text is written first."""
    from megalm.config import load_config, plan_segments
    from megalm.config.sample_text import FOLDER, write_sample_text

    config = load_config(name, overrides)
    configs = [segment.config for segment in plan_segments(config)] or [config]
    if any(
        path.startswith(f"{FOLDER}/") for own in configs for paths in own.data.text_paths() for path in paths
    ):
        with disk_errors(UserError, f"{FOLDER} cannot be written"):
            write_sample_text()
    return config
