"""Verifying a user's own module that is built on mpu's layers."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor, nn

import mpu
from megalm.checkpoint import Checkpoint, CheckpointFolder, CheckpointWriter, load_section
from megalm.config import CheckpointConfig
from megalm.contracts import Shard, State
from megalm.parallel import hold
from megalm.runtime.errors import UserError
from megalm.runtime.world import PATIENCE, World, stay_on_loopback
from megalm.tools.verify.config import scratch_folder
from megalm.tools.verify.probe import BACKWARD_HINT, FORWARD_HINT
from megalm.tools.verify.record import Difference, Differs, Record, Verdict

_RATE = 0.01


@dataclass(frozen=True)
class _Subject:
    build: Callable[[], nn.Module]
    loss: Callable[[Any], Tensor]
    steps: int
    seed: int
    parent: Path


def verify_model(
    build: Callable[[], nn.Module],
    loss: Callable[[Any], Tensor],
    *,
    nproc: int | None = None,
    steps: int = 4,
    seed: int = 0,
    folder: str | os.PathLike[str] | None = None,
) -> Verdict:
    """Compare `build()`, split over `nproc` tensor-parallel ranks, with `build()` in one process.

    `loss(model)` gives a scalar. torch is seeded before each call, so it may draw its batch. The ranks are new
    processes, which import both functions. Without `nproc` they are torch.distributed's, which must all call
    this, and see `folder` if they are on several hosts.
    """
    subject = _Subject(build, loss, steps, seed, Path(folder or tempfile.gettempdir()))
    if steps < 1:
        raise UserError(f"steps is {steps}, and must be at least 1.")
    if nproc is None:
        if not dist.is_initialized() or mpu.model_parallel_is_initialized():
            raise UserError(
                "Give nproc, or call this after init_process_group and before initialize_model_parallel."
            )
        return _verify(subject)
    if nproc < 2:
        raise UserError(f"nproc is {nproc}, and it takes at least 2 ranks to split a model.")
    if local := [f.__qualname__ for f in (build, loss) if "<" in getattr(f, "__qualname__", "")]:
        raise UserError(
            f"New processes cannot import {local[0]}. Define it with def, at the top level of a file."
        )
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(_as_rank, (nproc, Path(meeting), subject), nproc)
        return Verdict.from_json(json.loads(Path(meeting, "verdict.json").read_text()))


def _as_rank(rank: int, size: int, meeting: Path, subject: _Subject) -> None:
    stay_on_loopback()
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(meeting / "store"), size), rank=rank, world_size=size
    )
    verdict = _verify(subject)
    if rank == 0:
        (meeting / "verdict.json").write_text(json.dumps(asdict(verdict)))
    dist.barrier()
    dist.destroy_process_group()


def _verify(subject: _Subject) -> Verdict:
    with closing(World()) as world, scratch_folder(subject.parent, world) as folder:
        record, saved = Record(folder, world, writing=True), CheckpointFolder(folder)
        try:
            with _split_over(1, world):
                _, shapes = _train(subject, record, {})
            record.writing = False
            with _split_over(world.size, world):
                model, _ = _train(subject, record, shapes)
                with closing(CheckpointWriter(saved, world, CheckpointConfig())) as writer:
                    writer.save(subject.steps, State({"model": _shards(model)}), wait=True)
            with _split_over(1, world):
                load_section(
                    Checkpoint(saved.of_step(subject.steps)), "model", _shards(model := subject.build())
                )
                before, record.agreed = record.agreed, {}
                try:
                    _show_end(subject, model, record)
                except Differs as differs:
                    found = replace(
                        differs.difference, subject=f"{differs.difference.subject}, resumed in one process"
                    )
                    return Verdict(before, found)
                return Verdict(
                    before | {f"{key}, resumed in one process": error for key, error in record.agreed.items()}
                )
        except Differs as differs:
            return Verdict(record.agreed, differs.difference)
        finally:
            world.gather(None)  # Rank 0 is about to remove what the others read.


@contextmanager
def _split_over(ranks: int, world: World) -> Iterator[None]:
    mpu.initialize_model_parallel(ranks, timeout=PATIENCE)
    world.gather(None)  # No rank may close a group to which another still connects.
    try:
        yield
    finally:
        mpu.destroy_model_parallel()


def _shards(model: nn.Module, *, gradients: bool = False) -> list[Shard]:
    try:
        placements = mpu.shard_map(model)
    except ValueError as error:
        name, _, cause = str(error).partition(" ")
        raise Differs(
            Difference("gradient norm", name, f"it {cause}. A copy with that mark counts once a rank.")
        ) from None
    held = [hold(name, model.get_parameter(name).detach(), at) for name, at in placements.items()]
    values = [
        model.get_parameter(name).grad if gradients else model.get_parameter(name) for name in placements
    ]
    return [shard for own, x in zip(held, values, strict=True) if x is not None for shard in own.shards(x)]


def _loss_of_step(subject: _Subject, model: nn.Module, step: int) -> Tensor:
    mpu.model_parallel_seed(subject.seed + step)
    return subject.loss(model)


def _train(subject: _Subject, record: Record, shapes: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """Also returns the shapes of the modules' outputs. Only those that have the given `shapes` can be compared."""
    mpu.model_parallel_seed(subject.seed)
    model = subject.build()
    outputs: dict[str, tuple[torch.Size, float]] = {}
    record.tensors(
        "initial weights",
        _shards(model),
        exact=True,
        hint="Draw it whole from torch's generator, as mpu's layers do.",
    )

    def see(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(first, Tensor) and first.is_floating_point():
            outputs.setdefault(name, (first.shape, float(first.detach().double().norm())))

    hooks = [
        module.register_forward_hook(partial(see, name or "the model"))
        for name, module in model.named_modules()
    ]
    optimizer = torch.optim.SGD(model.parameters(), _RATE)
    for step in range(1, subject.steps + 1):
        optimizer.zero_grad()
        loss = _loss_of_step(subject, model, step)
        while hooks:
            hooks.pop().remove()
        loss.backward()
        if step == 1:
            norms = {
                name: norm for name, (shape, norm) in outputs.items() if shapes.get(name, shape) == shape
            }
            _show_first_step(model, loss.item(), norms, record)
        norm = float(mpu.clip_grad_norm(model.parameters(), 1.0))
        record.numbers(f"losses of step {step}", {"loss": loss.item(), "grad_norm": norm})
        optimizer.step()
    _show_end(subject, model, record)
    return model, {name: shape for name, (shape, _) in outputs.items()}


def _show_first_step(model: nn.Module, loss: float, outputs: dict[str, float], record: Record) -> None:
    show_outputs = partial(record.numbers, "outputs of step 1", outputs, FORWARD_HINT)
    try:
        record.numbers("first loss", {"loss": loss})
        record.tensors("gradients", _shards(model, gradients=True)[::-1], hint=BACKWARD_HINT)
    except Differs:
        show_outputs()  # Only now, since a module may rightly give a partial sum that its parent reduces.
        raise
    if record.writing:
        show_outputs()
    record.gradient_norm(float(mpu.grad_norm(model.parameters())), "gradients")


def _show_end(subject: _Subject, model: nn.Module, record: Record) -> None:
    record.tensors("trained weights", _shards(model))
    record.numbers("last loss", {"loss": _loss_of_step(subject, model, subject.steps + 1).item()})
