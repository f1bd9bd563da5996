"""The arguments of every command that takes a config."""

from typing import Annotated

from typer import Argument

ConfigFile = Annotated[str, Argument(metavar="CONFIG", help="A YAML file. docs/config.md lists its keys.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as optim.lr=3e-4. Values are YAML.")
]
