"""The `megalm` command. Each module here parses, calls and prints, and imports torch only when it runs."""

import atexit
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence

import typer

from megalm.cli import (
    doctor,
    eval,
    export,
    generate,
    import_,
    inspect,
    plot,
    prepare,
    pretrain_gpt2,
    pretrain_nmt,
    tokenizer,
    train,
    translate,
)
from megalm.environment import rank_environment, take_local_rank
from megalm.errors import Interrupted, exit_status
from megalm.signals import handle_stop_signals

_app = typer.Typer(
    help="Pretrain transformers on one device or many. The parallel layout never changes the run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in (
    train,
    prepare,
    tokenizer,
    eval,
    generate,
    translate,
    export,
    import_,
    inspect,
    plot,
    doctor,
    pretrain_gpt2,
    pretrain_nmt,
):
    _app.command(_module.__name__.rpartition(".")[2].rstrip("_").replace("_", "-"))(_module.command)
# Their lists are separated by spaces, which typer cannot read. It only lists them.
_OWN_PARSERS = {"pretrain-gpt2": pretrain_gpt2.main, "pretrain-nmt": pretrain_nmt.main}


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, so that a progress bar can keep its place below the lines."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:  # A job that lost its terminal must still save.
            sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def _interrupt(received: signal.Signals) -> None:
    raise Interrupted(f"Interrupted by {received.name}.")


def _log_to_stderr(first_rank: bool) -> None:
    for name in ("megalm", "data_utils", "fp16"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_Stderr()], False
        logger.setLevel(logging.INFO if first_rank else logging.ERROR)


def _collect_less() -> None:
    """Importing torch makes a million objects that all stay. Looking through them takes a second, and again at exit."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None, *, command: str | None = None) -> None:
    handle_stop_signals(_interrupt)
    _collect_less()
    try:
        own = take_local_rank(
            [*([command] if command else []), *(sys.argv[1:] if arguments is None else arguments)]
        )
        _log_to_stderr((place := rank_environment()) is None or place.rank == 0)
        if own and own[0] in _OWN_PARSERS:
            sys.exit(_OWN_PARSERS[own[0]](own[1:]))
        _app(own, prog_name="megalm")
    except BaseException as error:
        if (status := exit_status(error)) is None:
            raise
        print(f"megalm: {error}", file=sys.stderr)
        sys.exit(status)
