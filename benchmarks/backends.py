"""Peak memory and step time of each backend, for a model of about 200M parameters on 4 ranks.

    python benchmarks/backends.py [--backends ddp fsdp ...] [--nproc 4] [--folder DIR] [KEY=VALUE ...]

Each backend runs two jobs of `megalm.training.run.train`. The first starts anew and saves, and the second loads that
checkpoint and goes on. The peak is the highest of any rank in either job, from its start to its end. The
step time is the median of all steps but a job's first. It prints a line of JSON for each backend.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import TEXT

from megalm.config import config_from_dict, dump_config, load_config
from megalm.runtime.environment import rank_environment
from megalm.runtime.hardware import peak_memory
from megalm.runtime.launch import launch_local, run_as_rank
from megalm.runtime.world import World
from megalm.training import read_metrics
from megalm.training.run import train, tune_allocator

BACKENDS = {
    "ddp": [],
    "ddp_unsharded": ["parallel.shard_optimizer=false"],
    "fsdp": ["parallel.backend=fsdp"],
    "hsdp": ["parallel.backend=fsdp", "fsdp={sharding: hybrid, shard_size: 2}"],
    **{f"zero{stage}": ["parallel.backend=deepspeed", f"parallel.zero={stage}"] for stage in (1, 2, 3)},
}
STEPS_A_JOB = 2


def work(world: World, _: object) -> int:
    config = load_config(sys.argv[1], sys.argv[2:])
    tune_allocator(config, world.device)  # As the command does.
    train(config, world)
    peak = max(world.gather(peak_memory(world.device)))
    if world.rank == 0:
        with Path(config.run.dir, "peaks").open("a") as file:
            print(peak // 2**20, file=file)
    return 0


def measure(overrides: list[str], ranks: int, folder: str) -> dict[str, float]:
    config = config_from_dict(
        {
            "run": {"dir": f"{folder}/run"},
            "model": {"layers": 24, "hidden": 768, "heads": 12, "vocab_size": 50257, "dropout": 0},
            "data": {"train": TEXT, "seq_len": 64},
            "train": {"steps": 2 * STEPS_A_JOB, "global_batch": ranks, "eval_every": 0},
            "checkpoint": {"keep_last": 1},
        }
    )
    Path(folder, "config.yaml").write_text(dump_config(config))
    for stop_at in (STEPS_A_JOB, 2 * STEPS_A_JOB):
        arguments = [__file__, f"{folder}/config.yaml", *overrides, f"train.stop_at={stop_at}"]
        if launch_local(arguments, ranks, hang_timeout=600):
            sys.exit(1)
    rows = list(read_metrics(Path(folder, "run", "metrics.jsonl")))
    seconds = statistics.median(row["time_ms/step"] for row in rows if row["step"] % STEPS_A_JOB != 1) / 1000
    peak = max(map(int, Path(folder, "run", "peaks").read_text().split()))
    return {"peak_mib": peak, "step_s": round(seconds, 2), "last_loss": round(rows[-1]["loss"], 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--nproc", type=int, default=4)
    parser.add_argument("--folder", help="with 5 GB of room")
    args = parser.parse_args()
    first = None
    for name in args.backends:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            result = measure([*BACKENDS[name], *args.overrides], args.nproc, folder)
        first = first or result
        ratios = {f"{key}_ratio": round(result[key] / first[key], 2) for key in ("peak_mib", "step_s")}
        print(json.dumps({"backend": name, **result, **ratios}), flush=True)


if __name__ == "__main__":
    sys.exit(run_as_rank(work)) if rank_environment() else main()
