"""megalm beside its peers: prints the table of docs/performance.md, and draws it.

    python benchmarks/speed.py --data DIR      # on the CPU: about 50 minutes of two cores
    python benchmarks/speed.py --preset gpu    # on one GPU of 80 GB: GPT-2 124M and 1.3B

It needs `pip install -e '.[test]'`. DIR holds tinyshakespeare/input.txt and multi30k/tok/, for the works that read
them. The output folder keeps each work's rows, so `--only` measures some again and prints all.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import torch
from works import PRESETS, READ_DATA, Options, Row


def table(rows: list[Row]) -> str:
    lines = ["| Work | megalm | Peer | Result | Range | Target |", "|---|---|---|---|---|---|"]
    for row in rows:
        spread = f"{min(row.results):.2f} to {max(row.results):.2f}" if row.results[1:] else ""
        target = f"{'≤' if row.at_most else '≥'} {row.target:g}{'' if _margin(row) >= 1 else ', missed'}"
        lines.append(
            f"| {row.work} | {row.ours} | {row.theirs} | **{row.result:.2f}** | {spread} | {target} |"
        )
    return "\n".join(lines)


def _margin(row: Row, result: float | None = None) -> float:
    share = (row.result if result is None else result) / row.target
    return 1 / share if row.at_most else share


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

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
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="WORK",
        help=", ".join(name for works in PRESETS.values() for name in works),
    )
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
    works = PRESETS[args.preset]
    for name in set(args.only or ()) - set(works):
        parser.error(f"The {args.preset} preset has no work {name}. It has {', '.join(works)}.")
    if (reading := READ_DATA.intersection(args.only or works)) and not (args.data and args.data.is_dir()):
        parser.error(
            f"Give the folder of the corpora as --data, or leave out {', '.join(sorted(reading))} by --only."
        )
    if args.turns < 1:
        parser.error("--turns must be at least 1")
    if args.preset == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not (torch.cuda.is_available() or args.shape):
        parser.error("There is no GPU. With a small --shape, the preset can be tried out on the CPU.")

    folder = args.output / "-".join([args.preset, *map(str, args.shape or ())])
    folder.mkdir(parents=True, exist_ok=True)
    for name in args.only or works:
        own = list(works[name](Options(args.data, args.turns, args.shape)))
        (folder / f"{name}.json").write_text(json.dumps(own))
        print(table(own), file=sys.stderr)
    kept = [folder / f"{name}.json" for name in works if (folder / f"{name}.json").exists()]
    rows = [Row(*values) for path in kept for values in json.loads(path.read_text())]
    print(table(rows))
    plot(rows, folder / "speed.png")
    print(f"The plot is {folder / 'speed.png'}.", file=sys.stderr)


if __name__ == "__main__":
    main()
