"""Position encodings on SCAN's length split: one small decoder-only T5 for each, a Markdown table and a plot.

Each run is `megalm experiment` on examples/experiments/scan.jsonnet and positions.jsonnet, with one thread.
Finished runs are skipped.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from matplotlib.figure import Figure

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "experiments"
ENCODINGS = ["none", "t5_relative_bias", "alibi", "rotary", "abs_sinusoid", "abs_learned"]


def run(encoding, options):
    variables = {
        "DATA": options.data,
        "DS_SPLIT": "length",
        "POSITIONS": encoding,
        "DIRECTORY": options.output,
    }
    environment = os.environ | {f"APP_{name}": value for name, value in variables.items()}
    environment |= {"APP_EXPERIMENT_NAME": encoding, "OMP_NUM_THREADS": "1"}
    configs = f"{EXAMPLES}/scan.jsonnet,{EXAMPLES}/positions.jsonnet"
    command = [sys.executable, "-m", "megalm", "experiment", "--configs", configs, "full_step"]
    return json.loads(subprocess.check_output(command, env=environment))


def by_length(folder, split):
    logged = json.loads((folder / f"analysis/Seq2SeqAnalyzer__{split}/log.json").read_text())
    lengths = {key.removeprefix(f"pred/{split}_acc_"): value for key, value in logged.items()}
    return {int(length): 100 * share for length, share in lengths.items() if length.isdecimal()}


def plot(output):
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.add_subplot(
        xlabel="Words of the target", ylabel="Exact matches, %", title="SCAN, length split"
    )
    for number, encoding in enumerate(ENCODINGS):
        shares = by_length(output / encoding, "valid") | by_length(output / encoding, "test")
        axes.plot(list(shares), list(shares.values()), marker="osv^Dx"[number], markersize=4, label=encoding)
    axes.axvspan(0, 22.5, color="0.93", zorder=0, label="lengths seen in training")
    axes.set_xlim(0, 49)
    axes.legend(frameon=False)
    figure.savefig(output / "scan_length.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with scan/tasks_train_length.txt and tasks_test_length.txt")
    parser.add_argument("--output", default="runs/scan_positions")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda encoding: run(encoding, options), ENCODINGS))
    print("| Encoding | Exact, seen lengths | Exact, longer | Tokens right, longer | Edit distance, longer |")
    print("|---|---|---|---|---|")
    for encoding, found in zip(ENCODINGS, results, strict=True):
        shares = " | ".join(
            f"{found[f'pred_{key}']:.1%}" for key in ("valid_seq_acc", "test_seq_acc", "test_acc")
        )
        print(f"| `{encoding}` | {shares} | {found['pred/test_editDistance_overall']:.1f} |")
    plot(Path(options.output))


if __name__ == "__main__":
    main()
