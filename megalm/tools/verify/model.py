"""Verifying a user's own module that is built on mpu's layers."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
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
from megalm.parallel import describe_shard
from megalm.runtime.errors import UserError
from megalm.runtime.world import PATIENCE, World, stay_on_loopback
from megalm.tools.verify.config import scratch_folder
from megalm.tools.verify.probe import BACKWARD_HINT, FORWARD_HINT
from megalm.tools.verify.record import RESUMED_ALONE, Difference, Differs, Record, Verdict

_LEARNING_RATE = 0.01


@dataclass(frozen=True)
class _ModelUnderTest:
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
    """Check that a module built on mpu's layers trains the same on tensor-parallel ranks as in one process.

    `build()` returns the module, and `loss(model)` returns a scalar. torch is seeded before each call, so `loss`
    may draw a random batch. The result is true if nothing differs, and otherwise names the first difference.

    With `nproc`, the ranks are new processes, which import both functions. Without it they are torch.distributed's
    ranks, which must all call this, and must share `folder` if they are on several hosts.
    """
    subject = _ModelUnderTest(build, loss, steps, seed, Path(folder or tempfile.gettempdir()))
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
    with tempfile.TemporaryDirectory() as rendezvous:
        torch.multiprocessing.spawn(_as_rank, (nproc, Path(rendezvous), subject), nproc)
        return Verdict.from_json(json.loads(Path(rendezvous, "verdict.json").read_text()))


def _as_rank(rank: int, size: int, rendezvous: Path, subject: _ModelUnderTest) -> None:
    stay_on_loopback()
    torch.set_num_threads(1)
    store = dist.FileStore(str(rendezvous / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    verdict = _verify(subject)
    if rank == 0:
        (rendezvous / "verdict.json").write_text(json.dumps(asdict(verdict)))
    dist.barrier()
    dist.destroy_process_group()


def _verify(subject: _ModelUnderTest) -> Verdict:
    with closing(World()) as world, scratch_folder(subject.parent, world) as folder:
        record, saved = Record(folder, world, writing=True), CheckpointFolder(folder)
        try:
            with _tensor_parallel(1, world):
                _, shapes = _train(subject, record, {})
            record.writing = False
            with _tensor_parallel(world.size, world):
                model, _ = _train(subject, record, shapes)
                with closing(CheckpointWriter(saved, world, CheckpointConfig())) as writer:
                    writer.save(subject.steps, State({"model": _shards(model)}), wait=True)
            with _tensor_parallel(1, world):
                model = subject.build()
                load_section(Checkpoint(saved.of_step(subject.steps)), "model", _shards(model))
                trained, record.agreed = Verdict(record.agreed), {}
                try:
                    _record_end(subject, model, record)
                except Differs as differs:
                    return trained.followed_by(Verdict({}, differs.difference), RESUMED_ALONE)
                return trained.followed_by(Verdict(record.agreed), RESUMED_ALONE)
        except Differs as differs:
            return Verdict(record.agreed, differs.difference)
        finally:
            world.gather(None)  # Rank 0 is about to remove what the others read.


@contextmanager
def _tensor_parallel(ranks: int, world: World) -> Iterator[None]:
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
        detail = f"it {cause}. A replicated tensor with that mark is counted once per rank."
        raise Differs(Difference("gradient norm", name, detail)) from None
    shards: list[Shard] = []
    for name, placement in placements.items():
        parameter = model.get_parameter(name)
        if (values := parameter.grad if gradients else parameter) is not None:
            shards += describe_shard(name, parameter.detach(), placement).shards(values)
    return shards


def _loss_of_step(subject: _ModelUnderTest, model: nn.Module, step: int) -> Tensor:
    mpu.model_parallel_seed(subject.seed + step)
    return subject.loss(model)


def _train(
    subject: _ModelUnderTest, record: Record, shapes: dict[str, Any]
) -> tuple[nn.Module, dict[str, Any]]:
    """Train, and return the model and its modules' output shapes. An output that differs from `shapes` is skipped."""
    mpu.model_parallel_seed(subject.seed)
    model = subject.build()
    outputs: dict[str, tuple[torch.Size, float]] = {}
    hint = "Initialise the unsharded tensor from torch's generator, as mpu's layers do."
    record.tensors("initial weights", _shards(model), exact=True, hint=hint)

    def keep_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if isinstance(first, Tensor) and first.is_floating_point():
            outputs.setdefault(name or "the model", (first.shape, float(first.detach().double().norm())))

    hooks = [
        module.register_forward_hook(partial(keep_output, name)) for name, module in model.named_modules()
    ]
    optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE)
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
            _record_first_step(model, loss.item(), norms, record)
        norm = float(mpu.clip_grad_norm(model.parameters(), 1.0))
        record.numbers(f"losses of step {step}", {"loss": loss.item(), "grad_norm": norm})
        optimizer.step()
    _record_end(subject, model, record)
    return model, {name: shape for name, (shape, _) in outputs.items()}


def _record_first_step(model: nn.Module, loss: float, outputs: dict[str, float], record: Record) -> None:
    record_outputs = partial(record.numbers, "outputs of step 1", outputs, FORWARD_HINT)
    try:
        record.numbers("first loss", {"loss": loss})
        record.tensors("gradients", _shards(model, gradients=True)[::-1], hint=BACKWARD_HINT)
    except Differs:
        record_outputs()  # Only after a failure, since a module may rightly return a partial sum.
        raise
    if record.writing:
        record_outputs()
    record.gradient_norm(float(mpu.grad_norm(model.parameters())), "gradients")


def _record_end(subject: _ModelUnderTest, model: nn.Module, record: Record) -> None:
    record.tensors("trained weights", _shards(model))
    record.numbers("last loss", {"loss": _loss_of_step(subject, model, subject.steps + 1).item()})
