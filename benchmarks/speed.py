"""megalm beside its peers on the CPU: prints the table of docs/performance.md.

    python benchmarks/speed.py --data DIR      # about an hour of two cores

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
    lines = ["| Work | megalm | Peer | Result | Range |", "|---|---|---|---|---|"]
    for row in rows:
        spread = f"{min(row.results):.2f} to {max(row.results):.2f}" if row.results[1:] else ""
        lines.append(f"| {row.work} | {row.ours} | {row.theirs} | **{row.result:.2f}** | {spread} |")
    return "\n".join(lines)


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


if __name__ == "__main__":
    main()
