"""The arguments of every command that takes a config."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from megalm.config.sample_text import FOLDER, write_sample_text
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


def config_with_data(name: str | Path, overrides: Sequence[str]) -> "Config":
    """If it reads the quick starts' text, that is written first."""
    from megalm.config import load_config

    config = load_config(name, overrides)
    if any(path.startswith(f"{FOLDER}/") for paths in config.data.text_paths() for path in paths):
        with disk_errors(UserError, f"{FOLDER} cannot be written"):
            write_sample_text()
    return config
