"""megalm beside torchtitan and transformers on one GPU of 80 GB, in bf16 and fp8, with time by kind of kernel.

    python benchmarks/gpu.py                                        # at most 8 minutes
    python benchmarks/gpu.py --models llama_1b --frameworks megalm
    python benchmarks/gpu.py --shape 2 2 32 16 2 --eager            # to try it out, on the CPU too

Each contestant has a process of its own. First they all compile one block side by side. Then each in turn has the
GPU to itself, builds its whole model, warms up, is timed, and runs one more step under the profiler. All get the
same micro-batches, gradient clipping and fused AdamW. megalm runs through `megalm.train`, so reading and logging
count for it alone. torchtitan has no GPT-2, where transformers is the only peer, and transformers has no fp8.

moe_2b is a Qwen3-MoE with 64 experts, of which a token uses 8. It runs in bf16, beside transformers with its
grouped_mm experts. Only megalm computes a load-balancing loss.

MFU counts FLOPs as the PaLM paper does, against the GPU's dense bf16 peak, for fp8 too. The output folder has
results.md, results.json with each contestant's slowest kernels, and contestants.log. They are written after each
contestant, so one that fails or runs out of time loses only its own row.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from multiprocessing.connection import Connection, wait
from pathlib import Path

import titan
import torch
from gpu_contestants import LOOPS, Contestant, contend
from gpu_report import Result, report
from gpu_shapes import add_shape_arguments, chosen_shapes, positive
from racing import Runner, device, start

from megalm.models import Decoder
from megalm.runtime.hardware import cpu_cores, peak_flops

# In the order in which they run, so that the least important rows are those lost to the time limit.
_ENTRANTS = [
    ("megalm", "bf16"),
    ("torchtitan", "bf16"),
    ("megalm", "fp8"),
    ("transformers", "bf16"),
    ("torchtitan", "fp8"),
]
_WARM_UP_STEPS = 2
_REHEARSAL_BYTES = 6 * 10**9  # About the mean of a contestant's GPU memory while it rehearses.
# The shares of the time limit for all rehearsals together, and the most for one contestant's turn.
_REHEARSALS_SHARE, _TURN_SHARE = 0.4, 0.25


class _Process:
    """A contestant's process. It steps only when it is asked to."""

    def __init__(self, contestant: Contestant, folder: Path, turns: int) -> None:
        self.contestant, self._turns, self._stack = contestant, turns, ExitStack()
        self.log, self._report = folder / f"{contestant}.log", folder / f"{contestant}.json"
        self.pipe: Connection | None = None

    def start(self, *, rehearses: bool) -> Connection:
        arguments = [self.contestant, rehearses, _WARM_UP_STEPS + self._turns, self._report]
        (self.pipe,) = start(Runner(contend, arguments), self._stack, self.log)
        return self.pipe

    def close(self) -> None:
        self._stack.close()
        self.pipe = None

    def measure(self, result: Result, deadline: float) -> None:
        """It fills in `result` as it goes, so a failure in the profiler leaves the timings."""
        pipe = self.pipe or self.start(rehearses=False)

        def run(steps: int) -> tuple[float, float]:
            pipe.send(steps)
            if not pipe.poll(max(0, deadline - time.monotonic())):
                raise TimeoutError
            return pipe.recv()

        try:
            run(_WARM_UP_STEPS)
            for _ in range(self._turns):
                rate, result.peak_mib = run(1)
                result.rates.append(rate)
            run(1)
            result.details, result.problem = json.loads(self._report.read_text()), None
        except TimeoutError:
            result.problem = "It ran out of time."
        except (EOFError, ConnectionError):
            lines = self.log.read_text(errors="replace").splitlines() if self.log.exists() else []
            errors = [line for line in lines if "Error" in line and not line.startswith(" ")]
            result.problem = f"It failed: {errors[-1][:300] if errors else 'see contestants.log.'}"
        finally:
            self.close()


def _rehearse(processes: list[_Process], at_once: int, deadline: float) -> None:
    """One that fails or is late is ended, so that it disturbs no timing. It starts afresh in its turn."""
    waiting, running = list(processes), dict[Connection, _Process]()
    while (waiting or running) and time.monotonic() < deadline:
        while waiting and len(running) < at_once:
            process = waiting.pop(0)
            pipe = process.start(rehearses=True)
            pipe.send(1)
            running[pipe] = process
        for pipe in wait(list(running), max(0, deadline - time.monotonic())):
            process = running.pop(pipe)
            try:
                pipe.recv()
            except (EOFError, ConnectionError):
                process.close()
    for process in running.values():
        process.close()


def _why_skipped(contestant: Contestant) -> str | None:
    if contestant.framework == "torchtitan" and not titan.is_installed():
        return f"Skipped. It needs `{titan.INSTALL}`."
    if contestant.framework == "transformers" and not importlib.util.find_spec("transformers"):
        return "Skipped. It needs `pip install 'transformers>=5'`."
    if (
        contestant.precision == "fp8"
        and device().type == "cuda"
        and torch.cuda.get_device_capability() < (8, 9)
    ):
        return "Skipped. This GPU has no fp8 matmuls."
    return None


def _empty_result(contestant: Contestant) -> Result:
    shape = contestant.shape
    with torch.device("meta"):
        flops = Decoder(contestant.config().model).flops_per_token(shape.seq)
    return Result(contestant.model, contestant.framework, contestant.precision, flops, shape.tokens_per_step)


def _heading(contestants: list[Contestant], peak: float) -> str:
    name = torch.cuda.get_device_name() if device().type == "cuda" else "CPU"
    peers = sorted({contestant.framework for contestant in contestants} - {"megalm"})
    versions = [f"torch {torch.__version__}", *(f"{own} {importlib.metadata.version(own)}" for own in peers)]
    return f"{name}, with a peak of {peak / 1e12:.4g} TFLOP/s; {', '.join(versions)}."


def _rehearsals_at_once() -> int:
    if device().type != "cuda":
        return len(cpu_cores())
    return max(1, min(len(cpu_cores()), torch.cuda.get_device_properties().total_memory // _REHEARSAL_BYTES))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_shape_arguments(parser, with_experts=True)
    parser.add_argument("--frameworks", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--precisions", nargs="+", choices=["bf16", "fp8"], default=["bf16", "fp8"])
    parser.add_argument("--turns", type=positive, default=3, help="the timed steps; by default 3")
    parser.add_argument("--seconds", type=positive, default=460, help="the time limit; by default 460")
    parser.add_argument("--jobs", type=positive, help="how many compile at once; by default all that fit")
    parser.add_argument("--eager", action="store_true", help="compile and capture nothing")
    parser.add_argument("--output", type=Path, default="runs/gpu", help="by default runs/gpu")
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.shape):
        parser.error("There is no GPU. With a small --shape, the benchmark can be tried out on the CPU.")
    return args


def main() -> int:
    began, args = time.monotonic(), _parse_arguments()
    shapes, end = chosen_shapes(args), began + args.seconds
    contestants = [
        Contestant(model, framework, precision, shape, not args.eager)
        for framework, precision in _ENTRANTS
        for model, shape in shapes.items()
        if framework in args.frameworks and precision in args.precisions
        if shape.llama or framework != "torchtitan"
        if not shape.experts or (precision == "bf16" and framework != "torchtitan")
    ]
    results = {contestant: _empty_result(contestant) for contestant in contestants}
    for contestant, result in results.items():
        result.problem = _why_skipped(contestant) or result.problem
    runnable = [contestant for contestant in contestants if not _why_skipped(contestant)]
    rows = sorted(results.values(), key=lambda own: (list(shapes).index(own.model), own.precision))
    peak = peak_flops(device(), "bf16")
    heading = _heading(runnable, peak)
    # Each process would otherwise start a compile worker for every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, len(cpu_cores()) // 4)))

    def write_results() -> None:
        (args.output / "results.md").write_text(report(heading, rows, peak), encoding="utf-8")
        (args.output / "results.json").write_text(json.dumps(list(map(asdict, rows)), indent=1))

    def tell(message: str) -> None:
        print(f"{time.monotonic() - began:4.0f} s: {message}", file=sys.stderr, flush=True)

    args.output.mkdir(parents=True, exist_ok=True)
    write_results()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((args.output / "contestants.log").open("wb", buffering=0))
        processes = [stack.enter_context(closing(_Process(own, folder, args.turns))) for own in runnable]
        _rehearse(processes, args.jobs or _rehearsals_at_once(), began + _REHEARSALS_SHARE * args.seconds)
        tell(f"{sum(own.pipe is not None for own in processes)} of {len(processes)} have rehearsed.")
        for process in processes:
            result, now = results[process.contestant], time.monotonic()
            if now < end:
                share = max(_TURN_SHARE, 1 / len(processes))
                process.measure(result, min(end, now + share * args.seconds))
            else:
                result.problem = "No time was left for it."
            result.seconds = time.monotonic() - now
            if process.log.exists():
                log.write(f"\n=== {result.name}\n".encode() + process.log.read_bytes())
            write_results()
            tell(f"{result.name}: {result.problem or f'{result.rate:,.0f} tokens/s'}")
    print(report(heading, rows, peak), end="")
    return int(not runnable or any(results[contestant].problem for contestant in runnable))


if __name__ == "__main__":
    sys.exit(main())
