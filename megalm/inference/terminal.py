"""Prompts from files and the keyboard, and a model's text on stdout."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from data_utils import readers
from megalm.runtime.errors import Interrupted, UserError
from megalm.runtime.world import World

_QUIT = "stop"


def read_prompts(file: str) -> list[str]:
    """Every line of plain text is a prompt, even an empty one, so that rows and lines stay paired."""
    options, prompts = readers.ReadOptions(text_key="prompt", prompt_key=""), []
    for path in readers.find_files(file):
        if readers.file_format(path, options) != "text":
            prompts += [record.text for record in readers.read_documents([path], options)]
        elif text := readers.read_text_file(path):
            prompts += text.removesuffix("\n").split("\n")
    if not prompts:
        raise UserError(f"{file} holds no prompt.")
    return prompts


def typed_prompts(world: World) -> Iterator[str]:
    """The lines of rank 0's stdin, on every rank, until `stop` or its end."""

    def ask() -> str | None:
        if sys.stdin.isatty():
            print(">>> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline().decode(sys.stdin.encoding, "replace")
        return None if line.strip() == _QUIT or not line else line.rstrip("\r\n")

    return iter(lambda: world.first(ask), None)


@contextmanager
def notices_held_back() -> Iterator[None]:
    """Log megalm's messages only after this block, so that none lands in the middle of a streamed text."""
    logger, buffer = logging.getLogger("megalm"), BufferingHandler(sys.maxsize)
    handlers, propagate = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [buffer], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        for record in buffer.buffer:
            logger.handle(record)


def show(text: str, end: str = "\n") -> None:
    """Print a model's text. On a terminal, control codes are spelled out, so that they stay text."""
    if sys.stdout.isatty():
        text = "".join(
            c if c in "\n\t" or (c >= " " and not "\x7f" <= c <= "\x9f") else ascii(c)[1:-1] for c in text
        )
    try:
        sys.stdout.buffer.write((text + end).encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise Interrupted("The output was closed.") from None
