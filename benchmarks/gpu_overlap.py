"""The time of each kind of collective, and the share of it that is hidden behind compute kernels. It needs two GPUs.

    python benchmarks/gpu_overlap.py                            # on 2, 4 or 8 GPUs of 80 GB
    python benchmarks/gpu_overlap.py --layouts sequence expert
    python benchmarks/gpu_overlap.py --shape 2 4 32 16 2        # to try it out, on CPU ranks too

Each layout puts all ranks on one parallel axis, and trains llama_1b in bf16 without torch.compile. The expert layout
trains moe_2b with shared experts, and the pipeline has two stages and data-parallel replicas. The context and
expert layouts leave the optimizer unsharded, so that their gradients are all-reduced and have a row of their own.

One job runs with overlap on and then off. With overlap off, no matmul is cut into pieces, as under
parallel.overlap=false, and each collective is waited for as soon as it is launched. Only the pipeline's sends and
receives stay as they are, since waiting for them at once would deadlock.

A collective's time is that for which its NCCL kernels run in one profiled step, which includes waiting for peers. It
is hidden while any other kernel runs on that GPU. Both are means over the ranks. NCCL's kernels slow down those beside
them, so also compare the step times, which are taken without the profiler.

The output folder has results.md and results.json. They are written after each layout.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from gpu_report import table
from gpu_shapes import add_size_arguments, positive, sized_shape
from gpu_timeline import KINDS, MEASURED_STEP, Overlap, overlaps
from torch.profiler import ProfilerActivity, profile, record_function

import mpu.collectives
from megalm.config import Config
from megalm.runtime.errors import EXIT_INTERRUPTED, RunFailed
from megalm.runtime.launch import SetHangTimeout, launch_local, run_as_rank
from megalm.runtime.world import World
from megalm.training import Callback, Loop, StepResult
from megalm.training.run import train

# The `parallel` section of each layout, for a number of ranks.
LAYOUTS: dict[str, Callable[[int], dict[str, Any]]] = {
    "data": lambda ranks: {"shard_optimizer": True},
    "tensor": lambda ranks: {"tensor": ranks, "overlap": True},
    "sequence": lambda ranks: {"tensor": ranks, "sequence": True, "overlap": True},
    "expert": lambda ranks: {"expert": ranks, "shard_optimizer": False},
    "context": lambda ranks: {"context": ranks, "context_all_gather": ranks, "shard_optimizer": False},
    "pipeline": lambda ranks: {"pipeline": 2, "schedule": "zero_bubble"},
}
MODES = ("on", "off")
# The functions through which a training step launches collectives that it does not wait for at once.
_LAUNCHERS = {
    dist: ("all_reduce", "broadcast", "all_to_all_single"),
    mpu.collectives: ("_all_gather", "_reduce_scatter"),
}
_RANK_COUNTS = (2, 4, 8)  # These divide the models' key and value heads, and their experts.
_WARM_UP_STEPS, _SHARED_EXPERTS = 2, 2
_HANG_SECONDS = 120


@contextmanager
def without_overlap() -> Iterator[None]:
    def launch_and_wait(launch: Callable[..., dist.Work | None], *arguments: Any, **options: Any) -> Any:
        if (work := launch(*arguments, **options)) is not None:
            work.wait()  # On a GPU, the compute stream waits and the host goes on.
        return work

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(mpu.OVERLAPPED_COLLECTIVES, "enabled", False))
        for module, names in _LAUNCHERS.items():
            for name in names:
                waiting = partial(launch_and_wait, getattr(module, name))
                stack.enter_context(mock.patch.object(module, name, waiting))
        yield


class _Measure(Callback):
    """It measures in generators, in which each `yield` lets one step run."""

    def __init__(self, device: torch.device, turns: int, trace: Path) -> None:
        self._device, self._turns, self._trace = device, turns, trace
        self.results: dict[str, dict[str, Any]] = {}
        self._plan = self._both_modes()

    def start(self, loop: Loop) -> None:
        next(self._plan)

    def after_step(self, loop: Loop, result: StepResult) -> None:
        with loop.world.taking_its_time():
            next(self._plan, None)
        if len(self.results) == len(MODES):
            loop.end_early()

    def _both_modes(self) -> Iterator[None]:
        yield from self._one_mode("on")
        with without_overlap():
            yield from self._one_mode("off")

    def _one_mode(self, mode: str) -> Iterator[None]:
        for _ in range(_WARM_UP_STEPS):
            yield
        seconds = []
        for _ in range(self._turns):
            began = time.perf_counter()
            yield  # Each step ends by reading its loss, which waits for the compute stream.
            seconds.append(time.perf_counter() - began)
        on_gpu = self._device.type == "cuda"
        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
            yield  # This step starts the all-gather of the weights, which runs on into the measured step.
            with record_function(MEASURED_STEP):
                yield
        profiler.export_chrome_trace(str(self._trace))
        self.results[mode] = {
            "step_ms": 1000 * statistics.median(seconds),
            "collectives": overlaps(json.loads(self._trace.read_bytes())["traceEvents"]),
        }


def _config(layout: str, args: argparse.Namespace) -> Config:
    shape = sized_shape("moe_2b" if layout == "expert" else "llama_1b", args)
    config = shape.config(precision="bf16", compile=False, cuda_graphs=False)
    config = config.replace("parallel", **LAYOUTS[layout](args.ranks))
    if shape.experts:
        config = config.replace("model", shared_experts=_SHARED_EXPERTS)
    replicas = args.ranks // config.parallel.replica_size
    return config.replace("train", global_batch=config.global_batch * replicas)


def _work(args: argparse.Namespace, world: World, set_hang_timeout: SetHangTimeout) -> int:
    (layout,), folder = args.layouts, args.job_folder
    set_hang_timeout(_HANG_SECONDS, str(args.output))
    measure = _Measure(world.device, args.turns, folder / f"trace_{world.rank}.json")
    config = _config(layout, args).replace("run", dir=str(folder / "run"))
    if train(config, world, callbacks=[measure], console=False).status != "finished":
        return EXIT_INTERRUPTED
    if not mpu.OVERLAPPED_COLLECTIVES.enabled:
        raise RunFailed(f"The check before step 1 turned off {mpu.OVERLAPPED_COLLECTIVES.name}.")
    of_ranks = world.gather_on_first(measure.results)
    world.first(lambda: (folder / "ranks.json").write_text(json.dumps(of_ranks)))
    return 0


def _mean_over_ranks(of_ranks: list[dict[str, Any]]) -> dict[str, Any]:
    means = {}
    for kind in KINDS:
        if any(kind in own["collectives"] for own in of_ranks):
            figures = [own["collectives"].get(kind, (0, 0)) for own in of_ranks]
            means[kind] = Overlap(*map(statistics.fmean, zip(*figures, strict=True)))._asdict()
    return {"step_ms": statistics.fmean(own["step_ms"] for own in of_ranks), "collectives": means}


def _run_job(layout: str, args: argparse.Namespace) -> dict[str, Any] | None:
    """Returns None if the job fails, which it reports itself."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [__file__, *sys.argv[1:], "--layouts", layout, "--job-folder", folder]
        status = launch_local(arguments, args.ranks, hang_timeout=_HANG_SECONDS)
        if status == EXIT_INTERRUPTED:
            sys.exit(status)
        if status:
            return None
        of_ranks = json.loads(Path(folder, "ranks.json").read_text())
    return {mode: _mean_over_ranks([own[mode] for own in of_ranks]) for mode in MODES}


def _report(ranks: int, results: dict[str, dict[str, Any] | None]) -> str:
    def cells(overlap: dict[str, float] | None) -> list[str]:
        if overlap is None:
            return ["", ""]
        total, hidden = Overlap(**overlap)
        return [f"{total:,.1f}", f"{hidden / total:.0%}"]

    collectives, steps = [], []
    for layout, result in results.items():
        if result is None:
            steps.append([layout, "It failed.", ""])
            continue
        steps.append([layout, *(f"{result[mode]['step_ms']:,.1f}" for mode in MODES)])
        for kind in KINDS:
            on, off = (result[mode]["collectives"].get(kind) for mode in MODES)
            if on or off:
                collectives.append([layout, kind, *cells(on), *cells(off)])
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    parts = [
        f"{ranks} ranks on {name}; torch {torch.__version__}.",
        table(["Layout", "Collective", "Overlap on: ms", "Hidden", "Overlap off: ms", "Hidden"], collectives),
        table(["Layout", "Overlap on: ms a step", "Overlap off: ms a step"], steps),
    ]
    return "\n\n".join(parts) + "\n"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_size_arguments(parser)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument(
        "--ranks", type=int, choices=_RANK_COUNTS, help="by default the most that have a GPU each"
    )
    parser.add_argument("--turns", type=positive, default=3, help="the timed steps; by default 3")
    parser.add_argument("--output", type=Path, default="runs/gpu_overlap", help="by default runs/gpu_overlap")
    parser.add_argument("--job-folder", type=Path, help=argparse.SUPPRESS)  # Only the ranks get it.
    args, gpus = parser.parse_args(), torch.cuda.device_count()
    if gpus == 1:
        parser.error("Collectives need two GPUs, and there is one.")
    if not (gpus or args.shape):
        parser.error("There is no GPU. With a small --shape, the benchmark can be tried out on CPU ranks.")
    args.ranks = args.ranks or max(count for count in _RANK_COUNTS if count <= max(gpus, 2))
    if 0 < gpus < args.ranks:
        parser.error(f"{args.ranks} ranks need as many GPUs, and there are {gpus}.")
    return args


def main() -> int:
    args = _parse_arguments()
    if args.job_folder:
        return run_as_rank(partial(_work, args))
    args.output.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, Any] | None] = {}
    for layout in args.layouts:
        print(f"Running the {layout} layout.", file=sys.stderr, flush=True)
        results[layout] = _run_job(layout, args)
        (args.output / "results.md").write_text(_report(args.ranks, results), encoding="utf-8")
        (args.output / "results.json").write_text(json.dumps(results, indent=1))
    print(_report(args.ranks, results), end="")
    return int(None in results.values())


if __name__ == "__main__":
    sys.exit(main())
