"""Tables and byte sizes as plain text. The libraries are imported on first use, to keep `megalm --help` fast."""

import sys
from collections.abc import Sequence
from typing import Literal


def format_table(rows: Sequence[Sequence[str]], *, justify: Literal["left", "right"] = "left") -> list[str]:
    """Return the lines of a table whose header is the first row. Cells are never cut, wrapped or read as markup."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    header, *body = ([Text(cell) for cell in row] for row in rows)
    table = Table(*(Column(title, justify=justify) for title in header), box=None, pad_edge=False)
    for row in body:
        table.add_row(*row)
    console = Console()
    lines = console.render_lines(table, console.options.update_width(sys.maxsize), pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def format_size(size: int) -> str:
    """Return a number of bytes in binary units, such as "1.5 GiB"."""
    from pydantic import ByteSize

    return ByteSize(size).human_readable(separator=" ")
