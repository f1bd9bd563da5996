"""The predictions of a split as one HTML file, with no script and nothing fetched. All users' text is escaped."""

import base64
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from html import escape
from pathlib import Path
from typing import Any

_MOST_PICTURES = 12  # Of an analyzer.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem; color: #1c1c1c; background: #fff; }
h1 { font-size: 1.4rem; overflow-wrap: anywhere; } h2 { font-size: 1.1rem; margin-top: 2rem; }
dl { display: flex; flex-wrap: wrap; gap: .5rem 2rem; } dt { color: #555; } dd { margin: 0; font-size: 1.2rem; }
img { max-width: 100%; max-height: 26rem; } figure { display: inline-block; margin: .5rem; } figcaption { color: #555; }
summary { cursor: pointer; margin: .5rem 0; }
table { border-collapse: collapse; width: 100%; table-layout: fixed; margin-top: .75rem; }
th { position: sticky; top: 0; background: #f1f1f1; text-align: left; } th.narrow { width: 4.5rem; }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #ddd; vertical-align: top; }
td { font: 13px/1.5 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; unicode-bidi: plaintext; }
tr.wrong td:nth-child(2) { color: #a40000; font-weight: bold; }
#only-wrong:checked ~ table tr.right { display: none; }
"""
# Inline, since a tracker shows a diff with no page around it.
_MISSING = '<ins style="background:#c8f0cf">{}</ins>'
_EXTRA = '<del style="background:#ffd0d0">{}</del>'


def diff(prediction: str, gold: str) -> str:
    """HTML that turns the prediction into the gold, word by word."""
    written, wanted, parts = prediction.split(), gold.split(), []
    if written == wanted:
        return escape(" ".join(wanted))
    matcher = SequenceMatcher(None, written, wanted, autojunk=False)
    for kind, first, last, start, stop in matcher.get_opcodes():
        ours, theirs = escape(" ".join(written[first:last])), escape(" ".join(wanted[start:stop]))
        if kind == "equal":
            parts.append(ours)
        else:
            parts += [markup.format(words) for markup, words in ((_EXTRA, ours), (_MISSING, theirs)) if words]
    return " ".join(parts)


def _embedded(picture: Path) -> str:
    return f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"


def _figures(folder: Path) -> str:
    if not (pictures := sorted(folder.glob("*.png"))):
        return ""
    shown = pictures[:: -(-len(pictures) // _MOST_PICTURES)]
    figures = "".join(
        f'<figure><img alt="{escape(path.stem)}" src="{_embedded(path)}">'
        f"<figcaption>{escape(path.stem)}</figcaption></figure>"
        for path in shown
    )
    title = escape(folder.name.rpartition("__")[0])
    if shown != pictures:
        title += f" ({len(shown)} of {len(pictures)})"
    return f"<details{' open' if len(shown) == 1 else ''}><summary>{title}</summary>{figures}</details>"


def render(
    title: str, facts: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], analyses: Sequence[Path]
) -> str:
    """`rows` are those of the table, whose "diff" is HTML already. `analyses` are folders with pictures."""
    wrong = sum(not row["is_correct"] for row in rows)
    numbers = {
        name: f"{value:.4g}" if isinstance(value, float) else str(value) for name, value in facts.items()
    }
    listed = "".join(
        f"<div><dt>{escape(name)}</dt><dd>{escape(value)}</dd></div>" for name, value in numbers.items()
    )
    lines = "\n".join(
        f'<tr class="{(verdict := "right" if row["is_correct"] else "wrong")}">'
        f"<td>{escape(str(row['idx']))}</td><td>{verdict}</td>"
        + "".join(f"<td>{escape(row[column])}</td>" for column in ("input", "gold", "prediction"))
        + f"<td>{row['diff']}</td></tr>"
        for row in rows
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(title)}</title><style>{_STYLE}</style></head>
<body><h1>{escape(title)}</h1><dl>{listed}</dl>
{"".join(map(_figures, analyses))}
<h2>Predictions</h2>
<input type="checkbox" id="only-wrong"> <label for="only-wrong">Show only the {wrong:,} wrong of {len(rows):,}</label>
<table><thead><tr><th class="narrow">idx</th><th class="narrow">Result</th><th>Input</th>
<th>Gold</th><th>Prediction</th><th>Diff: {_EXTRA.format("extra")} {_MISSING.format("missing")}</th></tr></thead><tbody>
{lines}
</tbody></table></body></html>
"""
