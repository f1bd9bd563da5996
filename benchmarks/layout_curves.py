"""The README's picture: one config with dropout on several layouts. python benchmarks/layout_curves.py OUT.png"""

import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from megalm.training import read_metrics

LAYOUTS = {
    "One process": "",
    "Tensor 2": "parallel.tensor=2 --nproc 2",
    "Data 3, FSDP": "parallel.backend=fsdp --nproc 3",
    "Pipeline 2": "parallel.pipeline=2 --nproc 2",
    "Context 2 x tensor 2": "parallel.context=2 parallel.tensor=2 --nproc 4",
}


def losses(layout: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        common = ["quickstart", "model={layers: 2, hidden: 64, dropout: 0.1}", "optim.warmup_steps=10"]
        common += ["train={steps: 100, log_every: 1, eval_every: 0}"]
        subprocess.run(
            [sys.executable, "-m", "megalm", "train", *common, *layout.split()], cwd=folder, check=True
        )
        return [row["loss"] for row in read_metrics(Path(folder, "runs/quickstart/metrics.jsonl"))]


def main(output: str) -> None:
    curves = {name: losses(layout) for name, layout in LAYOUTS.items()}
    figure = Figure((9, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    for number, (name, curve) in enumerate(curves.items()):
        steps = range(1, len(curve) + 1)
        left.plot(steps, curve, f"C{number}", label=name, linewidth=7 - 1.5 * number)
        gaps = [abs(own / alone - 1) for own, alone in zip(curve, curves["One process"], strict=True)]
        right.plot(steps, gaps, f"C{number}.", markersize=4 * bool(number))
    left.set(xlabel="Step", title="Loss, with dropout")
    left.legend(frameon=False)
    right.set(xlabel="Step", title="Relative difference from one process", yscale="log", ylim=(1e-9, 1e-2))
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1])
