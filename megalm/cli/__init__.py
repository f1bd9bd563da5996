"""The `megalm` command. Each module here parses, calls and prints, and imports torch only when it runs."""

import atexit
import gc
import importlib
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from data_utils.errors import Spelling, no_options, options_spelled_by
from megalm import __version__
from megalm.cli.config_options import with_import_option
from megalm.cli.spelling import older_program_spelling, typer_spelling
from megalm.runtime.environment import rank_environment, skip_in_collections, take_local_rank
from megalm.runtime.errors import exit_status
from megalm.runtime.logs import log_to_stderr
from megalm.runtime.signals import handle_stop_signals, interrupt

_app = typer.Typer(
    help="Pretrain transformers on one device or many. The parallel layout never changes the run.",
    epilog="Example: megalm train quickstart --nproc 2",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# In the order in which --help lists them. Each is a module of this package, with a function `command`.
_MODULES = """train prepare tokenizer eval generate translate export import_ inspect plot report doctor verify
    plan replay pretrain_gpt2 pretrain_nmt experiment""".split()
# These get the option --import. train, verify and replay declare it themselves, to pass it on to their ranks.
_TAKE_IMPORTS = ("eval", "generate", "translate", "export", "import", "inspect", "plan")
# These keep the command lines of other programs, which typer cannot parse. typer only lists them, and their
# module's `main` parses the arguments. The value says how that program spells the options that messages suggest.
_OWN_SPELLINGS: dict[str, Spelling] = {
    "pretrain-gpt2": older_program_spelling(
        {"text_key": "--text-key", "delimiter": "--delim", "nproc": "--nproc"}
    ),
    "pretrain-nmt": older_program_spelling({"nproc": "--gpus"}),
    "experiment": no_options,
}
_OWN_PARSERS = {}

for _module_name in _MODULES:
    _module = importlib.import_module(f"megalm.cli.{_module_name}")
    _name = _module_name.rstrip("_").replace("_", "-")
    # The first sentence, which typer would cut short.
    _summary = _module.command.__doc__.partition("\n")[0].partition(". ")[0].rstrip(".") + "."
    _command = with_import_option(_module.command) if _name in _TAKE_IMPORTS else _module.command
    _app.command(_name, short_help=_summary)(_command)
    if _name in _OWN_SPELLINGS:
        _OWN_PARSERS[_name] = _module.main


def _print_version(asked: bool) -> None:
    if asked:
        print(f"megalm {__version__}")
        raise typer.Exit


@_app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it, and exit.")
    ] = False,
) -> None:
    group: Any = context.command
    command = group.get_command(context, context.invoked_subcommand)
    context.with_resource(options_spelled_by(typer_spelling(command)))


def _collect_less() -> None:
    """Run the garbage collector less often. Scanning the million objects that torch imports takes a second."""
    gc.set_threshold(50_000)
    atexit.register(skip_in_collections)


def main(arguments: Sequence[str] | None = None, *, command: str | None = None) -> None:
    handle_stop_signals(interrupt)
    _collect_less()
    try:
        own = take_local_rank(
            [*([command] if command else []), *(sys.argv[1:] if arguments is None else arguments)]
        )
        log_to_stderr((place := rank_environment()) is None or place.rank == 0)
        if own and own[0] in _OWN_PARSERS:
            with options_spelled_by(_OWN_SPELLINGS[own[0]]):
                sys.exit(_OWN_PARSERS[own[0]](own[1:]))
        _app(own, prog_name="megalm")
    except BaseException as error:
        if (status := exit_status(error)) is None:
            raise
        print(f"megalm: {error}", file=sys.stderr)
        sys.exit(status)
