"""What saving and resuming cost GPT-2 124M with Adam's state.

    python benchmarks/save_stall.py [--folder DIR]

A real run saves in the background several times. `stall` is how long the loop stands still for a save, and
`torch_save` how long `torch.save` of the same tensors takes in the same process, without a sync to disk.
`slowdown` is what the steps beside the writing lose as well, by sharing the cores with it. Then a fresh and
a resumed run take the same steps, and their peak memory is compared. It prints JSON.
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
from measuring import TEXT, in_fresh_process

from megalm.config import Config, config_from_dict
from megalm.runtime.hardware import peak_memory
from megalm.runtime.launch import run_as_rank
from megalm.runtime.world import World
from megalm.training import Callback, Loop, Request, StepResult
from megalm.training.run import train, tune_allocator

SAVES, QUIET_STEPS = 5, 4


class Timing(Callback):
    """Asks for a save after a few quiet steps, times it and then torch.save, and does so again."""

    def __init__(self, folder: Path) -> None:
        self.rounds: list[dict[str, float]] = []
        self._file = folder / "torch.pt"
        self._quiet: list[float] = []
        self._busy: list[float] = []
        self._left_at: float | None = None
        self._stall: float | None = None

    def requests(self) -> set[Request]:
        if len(self.rounds) == SAVES:
            return {Request.STOP}
        return {Request.SAVE} if self._stall is None and len(self._quiet) == QUIET_STEPS else set()

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if self._left_at is not None:
            self._stall, self._left_at = time.perf_counter() - self._left_at - loop.step_seconds, None
        (self._quiet if self._stall is None else self._busy).append(loop.step_seconds)
        if self._stall is not None and not any(thread.name == "save" for thread in threading.enumerate()):
            slowdown = sum(self._busy) - len(self._busy) * statistics.median(self._quiet)
            self.rounds.append({"stall": self._stall, "slowdown": slowdown, "torch_save": self._peer(loop)})
            self._quiet, self._busy, self._stall = [], [], None
        if Request.SAVE in result.requests:
            self._left_at = time.perf_counter()

    def _peer(self, loop: Loop) -> float:
        state = {shard.box.name: shard.tensor for shards in loop.state().shards.values() for shard in shards}
        began = time.perf_counter()
        torch.save(state, self._file)
        seconds = time.perf_counter() - began
        self._file.unlink()
        return seconds


def run(config: Config, timed: bool) -> dict[str, Any]:
    timing, facts = Timing(Path(config.run.dir)), {}

    def work(world: World, _: object) -> int:
        tune_allocator(config, world.device)  # As the command does.
        train(config, world, callbacks=[timing] if timed else [])
        facts.update(rounds=timing.rounds, peak_mib=peak_memory(world.device) // 2**20)
        return 0

    run_as_rank(work)
    return facts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", help="on the disk to measure; it needs 5 GB")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        config = config_from_dict(
            {
                "run": {"dir": f"{folder}/timed"},
                "model": {"vocab_size": 50257, "max_positions": 1024},
                "data": {"train": TEXT, "seq_len": 128},
                "train": {"steps": 10_000, "global_batch": 1, "eval_every": 0},
                "checkpoint": {"keep_last": 1},
            }
        )
        rounds = in_fresh_process(run, config, True)["rounds"]
        config = config.replace("run", dir=f"{folder}/resumed")
        fresh, resumed = (
            in_fresh_process(run, config.replace("train", stop_at=step), False)["peak_mib"] for step in (3, 6)
        )
    medians = {key: statistics.median(entry[key] for entry in rounds) for key in rounds[0]}
    result = {
        **{f"{key}_s": round(value, 2) for key, value in medians.items()},
        "first_stall_s": round(rounds[0]["stall"], 2),
        "stall_ratio": round(medians["stall"] / medians["torch_save"], 3),
        "fresh_peak_mib": fresh,
        "resumed_peak_mib": resumed,
        "memory_ratio": round(resumed / fresh, 3),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
