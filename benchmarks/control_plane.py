"""What start-up, a save, a resume and a hang diagnosis cost each rank, as a job grows. It needs Linux.

Each size runs two jobs of a tiny model. The first starts, saves, and hangs on rank 1. The second resumes. The ranks are
forks of this process, which serves the store as a launcher does, so the time of their imports is not counted.
The store's requests leave out the watchdog's heartbeats, and its bytes include them.
"""

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # A rank would import these two on its own.
import torch.distributed.checkpoint
from control_plane_meter import Meter
from control_plane_peers import PRESENT, AbsentRanks, answer_for_absent_ranks, use_fake_process_groups
from measuring import TEXT

from megalm.checkpoint import CheckpointWriter
from megalm.config import Config, config_from_dict
from megalm.runtime.environment import LOOPBACK, RankEnvironment
from megalm.runtime.files import raise_open_file_limit, replace_file
from megalm.runtime.launch import SetHangTimeout, run_as_rank
from megalm.runtime.launch.network import connect, open_store
from megalm.runtime.launch.status_store import StatusStore
from megalm.runtime.polling import poll
from megalm.runtime.world import World
from megalm.training import Callback, Loop
from megalm.training.run import check_run, train
from megalm.training.step import StepResult

SAVE_STEP, STUCK_RANK = 2, 1
HANG_SECONDS, JOB_SECONDS = 1.0, 900.0
# Each column's heading, and the unit of its figures.
COLUMNS = {
    "cpu_seconds": ("CPU ms", 1e-3),
    "memory_bytes": ("Memory MiB", 2**20),
    "control_sockets": ("Control sockets", 1),
    "data_sockets": ("Data sockets", 1),
    "world_messages": ("World messages", 1),
    "world_bytes": ("World KiB", 2**10),
    "store_requests": ("Store requests", 1),
    "store_bytes": ("Store KiB", 2**10),
}


def tiny_config(folder: Path, size: int, simulated: bool) -> Config:
    return config_from_dict(
        {
            "run": {"dir": str(folder / "run")},
            "model": {"layers": 2, "hidden": 32, "heads": 4},
            "data": {"train": TEXT, "tokenizer": "byte", "seq_len": 16},
            "train": {
                "steps": 4,
                "global_batch": size,
                "save_every": SAVE_STEP,
                "eval_every": 0,
                "peak_tflops": 1,
            },
            "parallel": {"shard_optimizer": not simulated},
        }
    )


class Rehearsal(Callback):
    """Takes one rank through the operations, and writes a file of readings for each."""

    def __init__(self, config: Config, rank: int, present: int, resumes: bool) -> None:
        self._config, self._rank, self._present, self._resumes = config, rank, present, resumes
        self._meter = Meter()
        save, exit_process = CheckpointWriter.save, os._exit

        def save_and_read(writer: CheckpointWriter, *arguments: Any, **options: Any) -> None:
            save(writer, *arguments, **options)
            writer.wait()
            self._write("save")

        def read_and_exit(status: int) -> None:
            self._write("diagnosis")
            exit_process(status)

        CheckpointWriter.save, os._exit = save_and_read, read_and_exit

    def work(self, world: World, set_hang_timeout: SetHangTimeout) -> int:
        self._set_hang_timeout = set_hang_timeout
        train(self._config, world, callbacks=[self], console=False)
        return 0

    def after_step(self, loop: Loop, result: StepResult) -> None:
        if self._resumes:
            assert loop.progress.step == SAVE_STEP + 1
            self._write("resume")
            threading.Event().wait()
        elif loop.progress.step == 1:
            self._write("start-up")
        elif loop.progress.step == SAVE_STEP:
            self._meter.restart()
        else:
            self._hang(loop.world)

    def _hang(self, world: World) -> None:
        """Only rank 0 has a hang timeout, so that its figures are those of the rank that calls the roll.

        It sets the timeout once all ranks are here. With many ranks on a core, some would still be on their way.
        """
        folder = Path(self._config.run.dir).parent
        self._meter.restart()
        (folder / f"ready.{self._rank}").touch()
        if self._rank == 0:
            poll(lambda: len(list(folder.glob("ready.*"))) == self._present, JOB_SECONDS)
            self._meter.restart()
            world.tick()
            self._set_hang_timeout(HANG_SECONDS, self._config.run.dir)
        elif self._rank == STUCK_RANK:
            threading.Event().wait()
        world.barrier()

    def _write(self, operation: str) -> None:
        path = Path(self._config.run.dir).with_name(f"{operation}.{self._rank}.json")
        replace_file(path, json.dumps(self._meter.read()))


def run_rank(
    config: Config, rank: int, size: int, resumes: bool, ports: SimpleQueue, inboxes: Sequence[SimpleQueue]
) -> None:
    log = os.open(Path(config.run.dir).with_name("log"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 2)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": ports.get()}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR=LOOPBACK, TORCHELASTIC_USE_AGENT_STORE="True", OMP_NUM_THREADS="1")
    if inboxes:
        use_fake_process_groups()
        AbsentRanks(rank, size, inboxes)
    run_as_rank(Rehearsal(config, rank, len(inboxes) or size, resumes).work)


def run_job(config: Config, size: int, simulated: bool, resumes: bool) -> dict[str, list[dict[str, float]]]:
    """Return each present rank's costs, by operation."""
    context, folder = multiprocessing.get_context("fork"), Path(config.run.dir).parent
    ports, inboxes = context.SimpleQueue(), [context.SimpleQueue() for _ in range(PRESENT * simulated)]
    ranks = [
        context.Process(target=run_rank, args=(config, rank, size, resumes, ports, inboxes))
        for rank in range(PRESENT if simulated else size)
    ]
    operations = ["resume"] if resumes else ["start-up", "save", "diagnosis"]
    files = {name: [folder / f"{name}.{rank}.json" for rank in range(len(ranks))] for name in operations}

    def is_done() -> bool:
        return all(path.exists() for paths in files.values() for path in paths)

    try:
        for process in ranks:
            process.start()
        store = open_store(LOOPBACK, 0, host=True)  # After the forks, which must not inherit its sockets.
        observer = RankEnvironment(rank=1, size=size, address=LOOPBACK, port=store.port)
        status_store = StatusStore(connect(observer)[0], round=0)
        for _ in ranks:
            ports.put(store.port)
        poll(lambda: is_done() or status_store.roll_call() or status_store.failure(), JOB_SECONDS)
        if simulated and status_store.roll_call():
            answer_for_absent_ranks(status_store, size, JOB_SECONDS)
        poll(lambda: is_done() or not any(process.is_alive() for process in ranks), JOB_SECONDS)
        failure = status_store.failure()
        if not is_done() or (not resumes and (failure is None or failure.ranks != (STUCK_RANK,))):
            sys.exit(f"The job of {size} ranks did not go as planned.\n{(folder / 'log').read_text()}")
    finally:
        for process in filter(lambda process: process.pid, ranks):
            process.kill()
            process.join()
    return {
        name: sort_sockets([json.loads(path.read_text()) for path in paths], store.port, simulated)
        for name, paths in files.items()
    }


def sort_sockets(
    readings: Sequence[dict[str, Any]], store_port: int, simulated: bool
) -> list[dict[str, float]]:
    """Tell the sockets of the parallel axes, for which a GPU job has NCCL, from those of the store and the Worlds."""
    data_ports = {port for reading in readings for port in reading["data_ports"]}
    costs = []
    for reading in readings:
        counts = Counter(control_sockets=reading["tree_peers"] if simulated else 0)
        for ports, segments, size in reading["connections"]:
            counts["data_sockets" if data_ports.intersection(ports) else "control_sockets"] += 1
            if store_port in ports:
                counts.update(store_requests=segments, store_bytes=size)
        # Heartbeats come twice a second, so their number only tells how busy this machine was.
        counts["store_requests"] = max(0, counts["store_requests"] - reading["heartbeats"])
        costs.append({column: reading.get(column, counts[column]) for column in COLUMNS})
    return costs


def measure(size: int, simulated: bool) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        config = tiny_config(Path(folder), size, simulated)
        check_run(config, size, prepare=True)
        gc.freeze()  # Or a rank's first collection would copy every page of this process.
        try:
            costs = run_job(config, size, simulated, resumes=False)
            costs |= run_job(config, size, simulated, resumes=True)
        finally:
            gc.unfreeze()
    return [
        {
            "operation": operation,
            "ranks": size,
            "simulated": simulated,
            "first": first,
            "median": {column: statistics.median_low(own[column] for own in others) for column in COLUMNS},
        }
        for operation, (first, *others) in costs.items()
    ]


def print_table(rows: Sequence[dict[str, Any]]) -> None:
    print("Each cell has the median rank's figure, and then rank 0's. Sizes marked * are simulated.\n")
    print("| Operation | Ranks | " + " | ".join(heading for heading, _ in COLUMNS.values()) + " |")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for row in sorted(
        rows, key=lambda row: ["start-up", "save", "resume", "diagnosis"].index(row["operation"])
    ):
        cells = [row["operation"], f"{row['ranks']:,}{'*' * row['simulated']}"]
        for column, (heading, unit) in COLUMNS.items():
            digits = int(heading.endswith("KiB"))
            figures = " / ".join(f"{row[who][column] / unit:,.{digits}f}" for who in ("median", "first"))
            cells.append("" if row["simulated"] and column == "data_sockets" else figures)
        print("| " + " | ".join(cells) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="*", default=[8, 16, 32, 64], help="sizes of real jobs")
    parser.add_argument(
        "--simulate", type=int, nargs="*", default=[4096], help="sizes with only two real ranks"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    options = parser.parse_args()
    if min([*options.ranks, *options.simulate], default=0) < PRESENT:
        parser.error(f"give at least one size, and none below {PRESENT}")
    torch.set_num_threads(1)
    raise_open_file_limit()
    rows = []
    for simulated, sizes in ((False, options.ranks), (True, options.simulate)):
        for size in sizes:
            print(f"Running {size} ranks.", file=sys.stderr)
            rows += measure(size, simulated)
    if options.json:
        print(json.dumps(rows))
    else:
        print_table(rows)


if __name__ == "__main__":
    main()
