"""What the check for bad and slow ranks costs, and whether it raises false alarms in bf16.

    python benchmarks/rank_check.py [--steps 30] [--micro-batches 1]

Two replicas train a small Llama on each backend, and are checked after every step. A step has only one micro-batch by
default, which is the case in which a check costs most. The share is that of the run's time at the default interval.
It prints JSON.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import TEXT

import megalm
from megalm.checkpoint import open_checkpoint
from megalm.config import GuardConfig
from megalm.runtime.launch import launch_local, run_as_rank
from megalm.runtime.world import World
from megalm.training import read_metrics

BACKENDS, RANKS, MICRO_BATCH = ("ddp", "fsdp", "deepspeed"), 2, 4


def train_on_each_backend(arguments: argparse.Namespace, world: World) -> int:
    batch = {"global_batch": RANKS * MICRO_BATCH * arguments.micro_batches, "micro_batch": MICRO_BATCH}
    for backend in BACKENDS:
        sections = {
            "run": {"dir": f"{arguments.folder}/{backend}"},
            "model": {"arch": "llama", "layers": 4, "hidden": 256, "heads": 4, "ffn_hidden": 704},
            "data": {"train": TEXT, "tokenizer": "byte", "seq_len": 256},
            "train": batch | {"steps": arguments.steps, "precision": "bf16", "eval_every": 0, "log_every": 1},
            "guard": {"check_every": 1},
            "parallel": {"backend": backend},
        }
        megalm.train(megalm.config_from_dict(sections), world, console=False)
    return 0


def summarize(run: Path, steps: int) -> dict[str, float | bool]:
    rows = [row for row in read_metrics(run / "metrics.jsonl") if "time_ms/rank_check" in row]
    cost = statistics.mean(row["time_ms/rank_check"] / row["time_ms/step"] for row in rows)
    with open_checkpoint(run) as checkpoint:
        clean_step = checkpoint.manifest.state["callbacks"]["RankCheck"]["clean_step"]
    return {
        "steps_per_check": round(cost, 2),
        "percent_of_time": round(100 * cost / GuardConfig().check_every, 2),
        "false_alarm": clean_step != steps or (run / "rollbacks.jsonl").exists(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--micro-batches", type=int, default=1)
    parser.add_argument("--folder", help=argparse.SUPPRESS)  # Given to the ranks.
    arguments = parser.parse_args()
    if arguments.folder:
        sys.exit(run_as_rank(lambda world, _: train_on_each_backend(arguments, world)))
    with tempfile.TemporaryDirectory() as folder:
        if status := launch_local([*sys.argv, "--folder", folder], RANKS, hang_timeout=600):
            sys.exit(status)
        print(json.dumps({name: summarize(Path(folder, name), arguments.steps) for name in BACKENDS}))


if __name__ == "__main__":
    main()
