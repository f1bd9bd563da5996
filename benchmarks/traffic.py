"""Bytes moved outside matmuls, and operator calls, for each token of a training step. It needs no GPU.

    python benchmarks/traffic.py [--fused] [--operators] [--peer FILE] [--models llama_1b]

It runs two whole eager steps, with the optimizer, on the meta device, and counts the second. Attention is one fused
kernel in each direction and counts as a matmul. The loss kernel is one call that reads its logits twice and writes
them once. An index operator moves only the rows that it touches. No cache is modelled.

A peer is a Python file with `Trial(shape, Recipe(compile=...))`, whose `step` takes a list of (tokens, targets),
and which launches its loss kernel as `_loss_in_place`.
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from gpu_shapes import Shape, add_shape_arguments, chosen_shapes
from traffic_counter import LossKernel, Traffic, cuda_operators
from traffic_fusion import estimated_fusion

import mpu
from megalm.corpora import choose_tokenizer, open_corpora
from megalm.models import compile_blocks
from megalm.runtime.timers import PhaseTimers
from megalm.runtime.world import World
from megalm.tasks import make_task
from megalm.training import launch_step
from megalm.training.run import build_backend, build_model, process_groups

_META, _CPU = torch.device("meta"), torch.device("cpu")
_GPU_MEMORY = 80 * 10**9  # It sets the size of the loss's chunks.


def _second_step(step: Callable[[], object], traffic: Traffic) -> Traffic:
    """The first step also makes the optimizer's state."""
    with traffic:
        step()
        traffic.clear()
        step()
    return traffic


def count_megalm(shape: Shape, precision: str, fused: bool) -> Traffic:
    from mpu import cross_entropy, fused_loss

    config, traffic = shape.config(precision=precision), Traffic()
    chunk_size = fused_loss.loss_chunk_size
    with (
        closing(World(_CPU)) as world,
        process_groups(config, world),
        closing(make_task(config, open_corpora(config, choose_tokenizer(config.data)), _CPU)) as task,
        cuda_operators(traffic),
        estimated_fusion(traffic) if fused else nullcontext(),
        mock.patch("mpu.loss_kernels.cross_entropy_kernel", LossKernel(traffic)),
        mock.patch.object(cross_entropy, "_fused_rows", lambda *_: cross_entropy._TritonRows),
        mock.patch.object(fused_loss, "loss_chunk_size", lambda *sizes: chunk_size(*sizes[:2], _GPU_MEMORY)),
    ):
        batches = [
            {name: value.to(_META) for name, value in batch.items()} for batch in task.micro_batches(1)
        ]
        mpu.model_parallel_seed(0)
        model = build_model(config, _META)
        switch = mpu.FastPath("torch.compile")
        if fused:
            compile_blocks(model, switch, fixed_shapes=True)
        with closing(build_backend(config, model, 2, _META, PhaseTimers(_META))) as backend:
            _second_step(partial(launch_step, task, backend, batches), traffic)
    if switch.error:
        sys.exit(f"The blocks did not compile: {switch.error}")
    return traffic


def count_peer(path: Path, shape: Shape, precision: str, fused: bool) -> Traffic:
    spec = importlib.util.spec_from_file_location("peer", path)
    assert spec is not None and spec.loader is not None
    peer = sys.modules["peer"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(peer)
    traffic = Traffic()
    vars(peer)["_loss_in_place"] = LossKernel(traffic)
    tokens = torch.zeros(shape.micro_batch, shape.seq, dtype=torch.int64, device=_META)
    with (
        cuda_operators(traffic),
        estimated_fusion(traffic) if fused else nullcontext(),
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda x: x.is_meta)),
        mock.patch(
            "torch.autocast", lambda *_, **__: nullcontext()
        ),  # It is off, and refuses the meta device.
    ):
        with _META:
            model = peer.Trial(shape, peer.Recipe(compile=fused, fp8=precision == "fp8"))
        return _second_step(partial(model.step, [(tokens, tokens)] * shape.micro_batches), traffic)


def summary_row(model: str, name: str, traffic: Traffic, tokens: int) -> str:
    calls = traffic.calls.total()
    return f"| {model} | {name} | {traffic.bytes.total() / tokens:,.0f} | {calls / tokens:.4f} | {calls:,} |"


def by_operator(counts: dict[str, Traffic], tokens: int) -> str:
    header = "".join(f" {name}: bytes a token | calls a step |" for name in counts)
    lines = [f"| Operator |{header}", "|---" * (1 + 2 * len(counts)) + "|"]
    operators = {operator for own in counts.values() for operator in own.calls}
    for operator in sorted(operators, key=lambda key: (-max(own.bytes[key] for own in counts.values()), key)):
        cells = (
            f" {own.bytes[operator] / tokens:,.0f} | {own.calls[operator]:,} |" for own in counts.values()
        )
        lines.append(f"| {operator} |{''.join(cells)}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_shape_arguments(parser)
    parser.add_argument("--precision", choices=["bf16", "fp8"], default="bf16")
    parser.add_argument("--fused", action="store_true", help="estimate the same for compiled blocks")
    parser.add_argument("--operators", action="store_true", help="also print a table by operator")
    parser.add_argument("--peer", type=Path, metavar="FILE")
    args = parser.parse_args()
    if args.peer and not (args.peer.is_file() and args.peer.suffix == ".py"):
        parser.error(f"--peer takes a Python file, which {args.peer} is not.")
    contestants = {"megalm": count_megalm} | ({"peer": partial(count_peer, args.peer)} if args.peer else {})
    print("| Model | Contestant | Bytes outside matmuls a token | Operator calls a token | Calls a step |")
    print("|---|---|---|---|---|")
    details = []
    for model, shape in chosen_shapes(args).items():
        counts = {name: count(shape, args.precision, args.fused) for name, count in contestants.items()}
        for name, traffic in counts.items():
            print(summary_row(model, name, traffic, shape.tokens_per_step), flush=True)
        details.append(f"\n{model}\n\n{by_operator(counts, shape.tokens_per_step)}")
    if args.operators:
        print(*details, sep="\n")


if __name__ == "__main__":
    main()
