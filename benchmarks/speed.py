"""megalm beside its peers on the CPU: prints the table of docs/performance.md, and draws it.

    python benchmarks/speed.py --data DIR      # about 50 minutes of two cores

It needs `pip install -e '.[test]'`. DIR holds tinyshakespeare/input.txt and multi30k/tok/, for the works that read
them. The output folder keeps each work's rows, so `--only` measures some again and prints all. gpu.py is the
benchmark for a GPU.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from works import READ_DATA, WORKS, Options, Row


def table(rows: list[Row]) -> str:
    lines = ["| Work | megalm | Peer | Result | Range | Target |", "|---|---|---|---|---|---|"]
    for row in rows:
        spread = f"{min(row.results):.2f} to {max(row.results):.2f}" if row.results[1:] else ""
        target = ""
        if row.target is not None:
            target = f"{'≤' if row.at_most else '≥'} {row.target:g}{'' if _margin(row) >= 1 else ', missed'}"
        lines.append(
            f"| {row.work} | {row.ours} | {row.theirs} | **{row.result:.2f}** | {spread} | {target} |"
        )
    return "\n".join(lines)


def _margin(row: Row, result: float | None = None) -> float:
    assert row.target is not None
    share = (row.result if result is None else result) / row.target
    return 1 / share if row.at_most else share


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.target is not None]
    figure = Figure((9, 1 + 0.3 * len(rows)), layout="constrained")
    axes, margins = figure.subplots(), [_margin(row) for row in rows]
    colours = ["#4c78a8" if margin >= 1 else "#e45756" for margin in margins]
    axes.barh([row.work.replace("`", "") for row in rows], margins, color=colours)
    for place, row in enumerate(rows):
        axes.plot([_margin(row, own) for own in row.results], [place] * len(row.results), "k.", markersize=3)
        axes.text(0.02, place, f"{row.result:.2f}", color="white", verticalalignment="center")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("Times as good as the target. A dot is a turn or a seed.")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=WORKS, metavar="WORK", help=", ".join(WORKS))
    parser.add_argument("--data", type=Path, metavar="DIR")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--output", type=Path, default="runs/speed", help="by default runs/speed")
    parser.add_argument(
        "--shape",
        type=int,
        nargs=5,
        metavar="N",
        help="layers, heads, width, context and batch, to try a work out",
    )
    args = parser.parse_args()
    if (reading := READ_DATA.intersection(args.only or WORKS)) and not (args.data and args.data.is_dir()):
        parser.error(
            f"Give the folder of the corpora as --data, or leave out {', '.join(sorted(reading))} by --only."
        )
    if args.turns < 1:
        parser.error("--turns must be at least 1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    folder = args.output / "-".join(["cpu", *map(str, args.shape or ())])
    folder.mkdir(parents=True, exist_ok=True)
    for name in args.only or WORKS:
        own = list(WORKS[name](Options(args.data, args.turns, args.shape)))
        (folder / f"{name}.json").write_text(json.dumps(own))
        if own:
            print(table(own), file=sys.stderr)
    kept = [folder / f"{name}.json" for name in WORKS if (folder / f"{name}.json").exists()]
    rows = [Row(*values) for path in kept for values in json.loads(path.read_text())]
    print(table(rows))
    plot(rows, folder / "speed.png")
    print(f"The plot is {folder / 'speed.png'}.", file=sys.stderr)


if __name__ == "__main__":
    main()
