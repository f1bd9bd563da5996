"""Reading prompts from files and the keyboard, and printing a model's text."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from data_utils import readers
from megalm.runtime.errors import Interrupted, UserError
from megalm.runtime.world import World

_QUIT = "stop"
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the newline.


def read_prompts(file: str) -> list[str]:
    """Read prompts from a file. Every line of plain text counts, even an empty one, so outputs match input lines."""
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
    """Yield the lines of rank 0's stdin on every rank, until `stop` or the end of input."""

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
    """Print a model's text. On a terminal, control codes are escaped, so that it cannot act on them."""
    if sys.stdout.isatty():
        text = _CONTROL_CODES.sub(lambda code: code[0].encode("unicode_escape").decode(), text)
    try:
        sys.stdout.buffer.write((text + end).encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise Interrupted("The output was closed.") from None
