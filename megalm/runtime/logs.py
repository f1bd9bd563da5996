"""Logging to stderr, and surviving a closed stdout or stderr."""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

# The reader of a pipe or a socket has gone, or the terminal has hung up.
_READER_IS_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)


class _TolerantStream:
    """Wraps stdout or stderr, and drops the text once nobody reads it.

    A stream that `carries_results` still raises other errors, such as a full disk. Writes to its `buffer` raise
    all.
    """

    def __init__(self, stream: TextIO, *, carries_results: bool) -> None:
        self._stream = stream
        self._carries_results = carries_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._tolerating_errors():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._tolerating_errors():
            self._stream.flush()

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._carries_results and error.errno not in _READER_IS_GONE:
                raise


def tolerate_closed_output() -> None:
    """Keep a closed stdout or stderr from costing a job its checkpoint or its exit status.

    Under `| tee`, Ctrl-C ends tee at once, while the job has yet to save. A stream that the program has replaced,
    as a notebook does, is left alone.
    """
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # It was closed from the start, and the next file opened would get its descriptor.
            null = open(os.devnull, "w")  # noqa: SIM115
            os.set_inheritable(null.fileno(), True)
            setattr(sys, name, null)
        elif stream is getattr(sys, f"__{name}__"):
            setattr(sys, name, _TolerantStream(stream, carries_results=name == "stdout"))


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, so that a progress bar can keep its place below the lines."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:  # A job that lost its terminal must still save.
            sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def log_to_stderr(first_rank: bool, *, unless_configured: bool = False) -> None:
    """Log to stderr, and only errors unless this is the `first_rank`. `unless_configured` keeps a user's handlers."""
    tolerate_closed_output()
    for name in ("megalm", "data_utils", "fp16"):
        logger = logging.getLogger(name)
        if not (unless_configured and logger.hasHandlers()):
            logger.handlers, logger.propagate = [_Stderr()], False
        if not (unless_configured and first_rank and logger.level):
            logger.setLevel(logging.INFO if first_rank else logging.ERROR)
