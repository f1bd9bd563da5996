"""How long a pipeline's ranks stand idle under each schedule.

    python benchmarks/pipeline_idle.py [--stages 4] [--micro-batches 8] [--seconds 0.1]

Real ranks train a tiny model, in which each stage's MLP sleeps in place of computing: for the same time in the forward
pass, for the input's gradient and for the weight's. So two cores suffice for any number of stages. Idle time is all of
a step that a rank does not spend asleep. That includes the real work of the tiny model, which counts against both
schedules alike. It prints JSON.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from measuring import TEXT
from torch import Tensor, nn

import megalm
from megalm.nn import LayerContext, LayerSpec, Sublayer
from megalm.parallel.schedules import SCHEDULES
from megalm.runtime.launch import launch_local, run_as_rank
from megalm.runtime.world import World
from megalm.training import read_metrics
from mpu.weight_gradients import add_now_or_later, main_grad_of


class _Sleep(torch.autograd.Function):
    """Multiplies by a weight, and defers that weight's gradient as a linear layer does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, main_grad: Tensor | None, seconds: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.seconds, ctx.main_grad = seconds, main_grad
        time.sleep(seconds)
        return x * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors

        def add(total: Tensor, grad: Tensor, x: Tensor) -> Tensor:
            time.sleep(ctx.seconds)
            return total.add_((grad * x).sum())

        time.sleep(ctx.seconds)
        if ctx.main_grad is None:  # In the checks at start-up.
            return grad * weight, (grad * x).sum().view(1), None, None
        add_now_or_later(add, ctx.main_grad, grad, x, borrowed=False)
        return grad * weight, None, None, None


@megalm.register("mlp", "sleeping")
class SleepingMLP(Sublayer):
    def __init__(self, config: megalm.ModelConfig, spec: LayerSpec, seconds: float) -> None:
        super().__init__()
        self.weight, self.seconds = nn.Parameter(torch.ones(1)), seconds

    def forward(self, x: Tensor, ctx: LayerContext) -> Tensor:
        return _Sleep.apply(x, self.weight, main_grad_of(self.weight), self.seconds)


def train_with_each_schedule(arguments: argparse.Namespace, world: World) -> int:
    for schedule in SCHEDULES:
        model = {"layers": arguments.stages, "hidden": 8, "heads": 1, "dropout": 0, "tie_embeddings": False}
        train = {"steps": arguments.steps + 1, "global_batch": arguments.micro_batches, "micro_batch": 1}
        sections = {
            "run": {"dir": f"{arguments.folder}/{schedule}"},
            "model": model | {"mlp": "sleeping", "mlp_options": {"seconds": arguments.seconds}},
            "data": {"train": TEXT, "tokenizer": "byte", "seq_len": 8},
            "train": train | {"eval_every": 0, "log_every": 1},
            "parallel": {"pipeline": arguments.stages, "schedule": schedule},
        }
        megalm.train(megalm.config_from_dict(sections), world, console=False)
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stages", type=int, default=4)
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=0.1, help="of each of a stage's three sleeps")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--folder", help=argparse.SUPPRESS)  # Given to the ranks.
    arguments = parser.parse_args()
    if arguments.folder:
        sys.exit(run_as_rank(lambda world, _: train_with_each_schedule(arguments, world)))
    result, asleep = {}, 3 * arguments.micro_batches * arguments.seconds
    with tempfile.TemporaryDirectory() as folder:
        if status := launch_local([*sys.argv, "--folder", folder], arguments.stages, hang_timeout=600):
            sys.exit(status)
        for schedule in SCHEDULES:
            _, *rows = (row for row in read_metrics(Path(folder, schedule, "metrics.jsonl")) if "loss" in row)
            step = statistics.median(row["time_ms/step"] for row in rows) / 1000
            result[schedule] = {
                "step_s": round(step, 3),
                "idle_s": round(step - asleep, 3),
                "loss": rows[-1]["loss"],
            }
    print(
        json.dumps(
            result | {"idle_ratio": round(result["zero_bubble"]["idle_s"] / result["1f1b"]["idle_s"], 3)}
        )
    )


if __name__ == "__main__":
    main()
