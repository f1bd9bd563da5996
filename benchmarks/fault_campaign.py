"""Kill jobs again and again, and check that each run ends as an unbroken one does. Linux only.

    python benchmarks/fault_campaign.py [--kills 100] [--tally FILE] [--minutes M] [--only SCENARIO ...]

Each run takes the scenario that has had the fewest kills. A SIGKILL hits the launcher, a rank or all of them, at a
random moment of start-up, a resume, a step, a save, pruning, a phase's border, a fetch or an upload. After each,
no committed checkpoint may be lost or damaged, and no rank may be left. At the end of a run, its tensors and metrics
must equal an unbroken run's bit for bit.

The jobs are `megalm train` commands, forked from this process, which has imported torch already. Remote checkpoints go
to an S3 server on loopback. It needs the tests' dependencies.

With --tally, each finished run adds a line to that file, and --kills counts the kills that are in it already. So the
same command continues a campaign that was stopped. It prints the sums as JSON. A fault ends it with status 1.
"""

import argparse
import importlib
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")  # torch reads them when it is imported.
sys.path.append(str(Path(__file__).parents[1]))

from fault_ledger import Bucket, Fault
from fault_run import KilledRun

from megalm.config import config_from_dict
from tests import forks, s3
from tests.runs import TINY, merged

ENDLESS = 100_000
BASE = merged(
    TINY,
    {"train": {"steps": ENDLESS, "save_every": 3, "eval_every": 6}, "checkpoint": {"keep_every": 15}},
)
EXPERTS = {"arch": "qwen3_moe", "experts": 4, "top_k": 2, "expert_hidden": 16, "shared_experts": 1}
PHASES = [
    {"name": "ramp", "steps": 8, "ramp_from": 4},
    {"name": "tensor", "steps": 7, "parallel": {"tensor": 2}},
    {"name": "long", "steps": 8, "data": {"seq_len": 32}, "parallel": {"tensor": 1, "context": 2}},
    {"name": "fsdp", "steps": 7, "parallel": {"context": 1, "backend": "fsdp"}, "optim": {"lr": 1e-3}},
    {"name": "anneal", "steps": ENDLESS, "parallel": {"backend": "ddp"}, "optim": {"schedule": "linear"}},
]
# Each has 2 ranks, unless it says otherwise. Its other keys are sections of the config.
SCENARIOS: dict[str, dict[str, Any]] = {
    "tensor": {"parallel": {"tensor": 2, "overlap": False}},
    "sequence": {"parallel": {"tensor": 2, "sequence": True, "overlap": True}},
    "pipeline": {"parallel": {"pipeline": 2, "interleave": 2}, "model": {"layers": 4}},
    "zero_bubble": {"parallel": {"pipeline": 2, "schedule": "zero_bubble"}},
    "context_all_to_all": {"parallel": {"context": 2, "context_all_gather": 1}},
    "context_all_gather": {"parallel": {"context": 2, "context_all_gather": 2}},
    "experts": {"parallel": {"expert": 2, "overlap": True}, "model": EXPERTS},
    "sharded_optimizer": {
        "parallel": {"shard_optimizer": True},
        "train": {"precision": "fp16", "ema_decay": 0.9},
    },
    "blocking_saves": {"parallel": {"shard_optimizer": False}, "checkpoint": {"background": False}},
    "fsdp": {"parallel": {"backend": "fsdp"}},
    "zero2": {"parallel": {"backend": "deepspeed", "zero": 2}},
    "zero3": {"parallel": {"backend": "deepspeed", "zero": 3}},
    "four_ranks": {
        "ranks": 4,
        "parallel": {"pipeline": 2, "schedule": "zero_bubble", "expert": 2, "shard_optimizer": True},
        "model": EXPERTS,
    },
    "phases": {"phases": PHASES},
    "remote": {"remote": True},
    "remote_phases": {"remote": True, "phases": PHASES},
    "remote_frozen": {"remote": True, "parallel": {"tensor": 2}, "model": {"train_only": ["attention"]}},
}
# s3fs imports these only when it first connects.
S3_IMPORTS = ["s3fs", "aiobotocore.client", "aiobotocore.httpsession"]


class Campaign:
    """`runs` has a record of each finished run, including those that the file `tally` held at the start."""

    def __init__(self, tally: Path | None, resources: ExitStack) -> None:
        self._tally = tally
        self.runs: list[dict[str, Any]] = []
        if tally and tally.exists():
            self.runs = [json.loads(line) for line in tally.read_text().splitlines()]
        self._s3_endpoint = cache(
            lambda: resources.enter_context(s3.serving()).environment["AWS_ENDPOINT_URL"]
        )

    def kills(self) -> Counter[str]:
        return sum((Counter({run["scenario"]: run["kills"]}) for run in self.runs), Counter())

    def add_run(self, scenario: str, kills: int) -> dict[str, Any]:
        """A run that finds a fault ends there, and keeps its folder."""
        began, seed = time.monotonic(), random.randrange(2**31)
        record: dict[str, Any] = {"scenario": scenario, "seed": seed, "steps": 0}
        folder = Path(tempfile.mkdtemp(prefix="fault-campaign-"))
        try:
            with closing(self._new_run(folder, scenario, seed)) as run:
                for _ in range(kills):
                    run.kill_once()
                record["steps"] = run.finish()
        except Fault as fault:
            record["fault"] = f"In {folder}: {fault}"
        finally:
            if "fault" not in record:
                shutil.rmtree(folder)
        record |= {"kills": run.kills, "seconds": round(time.monotonic() - began, 1), "counts": +run.counts}
        self.runs.append(record)
        if self._tally:
            with self._tally.open("a") as file:
                file.write(json.dumps(record) + "\n")
        return record

    def _new_run(self, folder: Path, scenario: str, seed: int) -> KilledRun:
        sections = dict(SCENARIOS[scenario])
        ranks, phases = sections.pop("ranks", 2), sections.pop("phases", [])
        bucket = Bucket(self._s3_endpoint(), f"run-{seed}") if sections.pop("remote", False) else None
        own = {
            "run": {"dir": "run", "seed": seed},
            "data": {"cache_dir": str(folder / "cache")},
            "checkpoint": {"remote": bucket and bucket.url},
        }
        values: dict[str, Any] = merged(BASE, sections, own)
        if phases:
            values["phases"] = phases
            del values["train"]["steps"]
        return KilledRun(folder, config_from_dict(values), ranks, bucket)

    def summary(self) -> dict[str, Any]:
        kills = self.kills()
        counts = sum((Counter(run["counts"]) for run in self.runs), Counter[str]())
        return {
            "kills": kills.total(),
            "runs": len(self.runs),
            "runs_equal_to_unbroken": sum("fault" not in run for run in self.runs),
            "faults": [run["fault"] for run in self.runs if "fault" in run],
            "steps": sum(run["steps"] for run in self.runs),
            "seconds_per_kill": round(sum(run["seconds"] for run in self.runs) / max(1, kills.total()), 2),
            "kills_by_scenario": kills,
            "counts": dict(sorted(counts.items())),
        }


def fork_the_jobs() -> None:
    for name in (*forks.SLOW_IMPORTS, *S3_IMPORTS):
        with suppress(ImportError), redirect_stdout(sys.stderr):  # DeepSpeed logs to stdout.
            importlib.import_module(name)
    forks.fork_subprocesses()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=positive, default=100)
    parser.add_argument("--kills-per-run", type=positive, default=20, help="At most this many.")
    parser.add_argument("--tally", type=Path, metavar="FILE")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="Begin no run after this time.")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS), metavar="SCENARIO")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    share = -(-args.kills // len(args.only))
    fork_the_jobs()
    with ExitStack() as resources:
        campaign = Campaign(args.tally, resources)
        while (left := args.kills - (kills := campaign.kills()).total()) > 0 and time.monotonic() < deadline:
            scenario = min(args.only, key=kills.__getitem__)
            record = campaign.add_run(scenario, min(left, args.kills_per_run, share - kills[scenario]))
            verdict = record.get("fault", "It equals the unbroken run.")
            print(
                f"{scenario}: {record['kills']} kill(s) in {record['seconds']} s. {verdict}", file=sys.stderr
            )
            if "fault" in record:
                break
    print(json.dumps(summary := campaign.summary(), indent=2))
    sys.exit(1 if summary["faults"] else 0)


if __name__ == "__main__":
    main()
