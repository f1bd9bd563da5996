"""The options of the commands that read raw text files."""

from typing import Annotated

from typer import Option

TextKey = Annotated[str, Option(help="The JSON key or table column that holds the text.")]
Delimiter = Annotated[str | None, Option(help="A table's column separator. By default found in its header.")]
Quotes = Annotated[bool, Option(help="Whether quote marks in a table enclose cells.")]
Encoding = Annotated[str | None, Option(help="The encoding of files with no BOM. By default UTF-8.")]
SkipBadRecords = Annotated[bool, Option("--skip-bad-records", help="Count and skip bad records.")]
