"""Kill a job again and again, and check that it ends as an unbroken one does. Linux only.

    python benchmarks/fault_campaign.py [--kills 100] [--ranks 2] [--tensor 2] [--seed 0]

Each SIGKILL hits the launcher or a random rank: during start-up, at a random moment of training, or
while a checkpoint is being written. After each, the newest checkpoint must be no older than any that was
seen before, all must be intact, and no rank may be left. It prints JSON, or exits with 1 and the cause.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from measuring import TEXT

from megalm.checkpoint import CheckpointFolder, open_checkpoint, read_tensor
from megalm.config import config_from_dict, dump_config
from megalm.training import read_metrics

MOMENTS = {"start-up": 1, "training": 4, "saving": 5}
CONFIG = {
    "run": {"dir": "run"},
    "model": {"layers": 2, "hidden": 64, "heads": 4, "dropout": 0.1},
    "data": {"train": TEXT, "split": [999, 1], "seq_len": 32},
    "train": {"steps": 100_000, "global_batch": 6, "save_every": 5, "eval_every": 20},
}


def is_alive(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Campaign:
    def __init__(self, folder: Path, ranks: int, tensor: int, seed: int) -> None:
        self.folder, self.ranks = folder, ranks
        self.counts: Counter[str] = Counter()
        self.newest = 0
        self._random = random.Random(seed)
        self._checkpoints = CheckpointFolder(folder / "run" / "checkpoints")
        self._log = folder / "log"
        self._launcher: subprocess.Popen[bytes] | None = None
        config = config_from_dict({**CONFIG, "parallel": {"tensor": tensor}})
        (folder / "config.yaml").write_text(dump_config(config))

    def start(self, *arguments: str) -> "subprocess.Popen[bytes]":
        command = [
            sys.executable,
            "-m",
            "megalm",
            "train",
            "config.yaml",
            f"--nproc={self.ranks}",
            *arguments,
        ]
        with self._log.open("a") as log:
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def kill_once(self) -> None:
        launcher = self._launcher = self._launcher or self.start("--max-restarts=1000000")
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children")

        def live_ranks() -> list[int]:
            return [pid for pid in map(int, children.read_text().split()) if is_alive(pid)]

        self._wait("the ranks to start", lambda: len(live_ranks()) == self.ranks)
        ranks, logged = live_ranks(), self._log.stat().st_size
        (moment,) = self._random.choices(list(MOMENTS), list(MOMENTS.values()))
        if moment != "start-up":
            self._wait("a step", lambda: b"| loss" in self._log.read_bytes()[logged:])
        until = time.monotonic() + self._random.uniform(0, 5 if moment == "start-up" else 1)
        self._wait("the moment", lambda: time.monotonic() > until)
        if moment == "saving":
            self._wait("a save", self._half_saved)
            time.sleep(self._random.uniform(0, 0.02))
        victim = self._random.choice([launcher.pid, *ranks])
        os.kill(victim, signal.SIGKILL)
        if victim == launcher.pid:
            launcher.wait()
            self._launcher = None
        self._wait("the ranks to end", lambda: not any(map(is_alive, ranks)))
        self.counts.update(["of the launcher" if victim == launcher.pid else "of a rank"])
        self.counts.update(["left a save half written"] * self._half_saved())
        for step in self._checkpoints.steps():
            with open_checkpoint(self._checkpoints.of_step(step)):
                pass

    def _half_saved(self) -> bool:
        with suppress(OSError):
            return any(self._checkpoints.path.glob(".staging-*/model"))
        return False

    def _wait(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 120
        while True:
            met = condition()
            newest = max(self._checkpoints.steps(), default=0)
            if newest < self.newest:
                self.fail(f"The checkpoint of step {self.newest} was lost.")
            self.newest = newest
            if met:
                return
            if time.monotonic() > deadline or (self._launcher and self._launcher.poll() is not None):
                self.fail(f"Waited in vain for {what}.")
            time.sleep(0.003)

    def stop(self) -> None:
        if self._launcher is not None:
            self._launcher.kill()
            self._launcher.wait()

    def fail(self, cause: str) -> None:
        sys.exit(f"{self._log.read_text()[-3000:]}\n{cause}")


def outcome(run: Path) -> dict[str, Any]:
    with open_checkpoint(run) as checkpoint:
        state: dict[str, Any] = {
            name: read_tensor(checkpoint, name, section).numpy().tobytes()
            for section in ("model", "optimizer")
            for name in checkpoint.manifest.tensors[section]
        }
    keys = ("step", "loss", "grad_norm", "valid_loss")
    return state | {
        "metrics": [[row.get(key) for key in keys] for row in read_metrics(run / "metrics.jsonl")]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"kills": 100, "ranks": 2, "tensor": 2, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        campaign = Campaign(Path(folder), args.ranks, args.tensor, args.seed)
        try:
            for kill in range(1, args.kills + 1):
                campaign.kill_once()
                print(f"Kill {kill}: the newest checkpoint is of step {campaign.newest}.", file=sys.stderr)
        finally:
            campaign.stop()
        last = campaign.newest + 10
        for run in (["run.dir=run"], ["run.dir=unbroken", "train.save_every=1000000"]):
            if campaign.start(*run, f"train.stop_at={last}").wait():
                campaign.fail("The last job failed.")
        broken, unbroken = (outcome(Path(folder, name)) for name in ("run", "unbroken"))
        if different := [name for name in unbroken if broken[name] != unbroken[name]]:
            campaign.fail(f"These differ from the unbroken run's: {different}")
    print(json.dumps({"kills": args.kills, **campaign.counts, "steps": last, "equals_unbroken_run": True}))


if __name__ == "__main__":
    main()
