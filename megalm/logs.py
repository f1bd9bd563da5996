"""Where progress and notices go."""

import logging
import os
import sys


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, so that a progress bar can keep its place below the lines."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:  # A job that lost its terminal must still save.
            sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def log_to_stderr(first_rank: bool, *, unless_configured: bool = False) -> None:
    """Other ranks report only errors. `unless_configured` leaves a user's own handlers in charge."""
    for name in ("megalm", "data_utils", "fp16"):
        logger = logging.getLogger(name)
        if not (unless_configured and logger.hasHandlers()):
            logger.handlers, logger.propagate = [_Stderr()], False
        if not (unless_configured and first_rank and logger.level):
            logger.setLevel(logging.INFO if first_rank else logging.ERROR)
