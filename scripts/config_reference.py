"""Write docs/config.md from the config's schema: python scripts/config_reference.py"""

import json
import typing
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from megalm.config import PairConfig, SourceConfig
from megalm.config.optim import ParameterGroup
from megalm.config.phases import PhaseConfig
from megalm.config.validation import SECTIONS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "config.md"

INTRODUCTION = """\
# Config

<!-- Written by scripts/config_reference.py from the schema in megalm/config. -->

A config is a YAML file with the sections below. Arguments such as `optim.lr=3e-4` or
`'data.train=[a.txt, b.txt]'` override it, and their values are YAML too.

```yaml
run:   {dir: runs/demo}
model: {layers: 4, hidden: 256, heads: 4}
data:  {train: [a.txt], valid: [b.txt], tokenizer: byte, seq_len: 256}
train: {steps: 100, global_batch: 16}
```

In place of a file, a command takes the name of a config that ships with megalm, such as `quickstart`. They are the
files of `configs/`, and a name that is none of them gets the list.

- A key's type decides how its value is read: `1e-3` and `2e9` are numbers, and a folder may be named `1.10`.
- One value may stand for a list of one. Relative paths start from the working folder.
- A time is in seconds, or written as `90s`, `3h50m` or `23:30:00`.
- An unknown or repeated key is an error that gives its line. A byte-order mark, UTF-16 and CRLF are fine.
- A file may nest 20 levels deep and hold a million values.
"""


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def choices_of(annotation: object) -> list[str]:
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return [f"`{choice}`" for choice in arguments]
    return [choice for argument in arguments for choice in choices_of(argument)]


def section(title: str, schema: type[BaseModel]) -> str:
    lines = [f"## {title}", "", schema.__doc__ or "", "", "| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in schema.model_fields.items():
        choices = choices_of(field.annotation)
        listed = f" One of {', '.join(choices)}." if len(choices) > 1 else ""
        meaning = " ".join((field.description or "").split())
        lines.append(f"| `{field.alias or key}` | {default_of(field)} | {meaning}{listed} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    sections = [section(name, schema) for name, schema in SECTIONS.items()]
    return "\n".join(
        [
            INTRODUCTION,
            *sections,
            section("A phase", PhaseConfig),
            section("A parameter group", ParameterGroup),
            section("A data source", SourceConfig),
            section("A parallel source", PairConfig),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
