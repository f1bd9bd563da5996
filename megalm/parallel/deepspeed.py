"""DeepSpeed's engine with ZeRO. It reduces, clips and updates, while megalm keeps the schedule and the loss scale."""

import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

import mpu
from megalm.contracts import Batch, LossSums, Observe, Recount, Shard
from megalm.parallel.base import BaseBackend, Recipe, materialize, nearest_nonfinite, observing_gradients
from megalm.parallel.gradient_samples import GradientSamples
from megalm.parallel.replicas import reduce_gradients_on_arrival
from megalm.parallel.state import NamedState, describe_shard
from megalm.parallel.zero import gather_weights, separate_reduce_scatter_buffers, stored_runs
from megalm.runtime.errors import UserError
from megalm.runtime.extras import import_extra
from megalm.runtime.hardware import working_dtype
from megalm.runtime.timers import PhaseTimers


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    # It takes its device from one of these, and insists that they agree.
    for name in {"LOCAL_RANK"} | ({"OMPI_COMM_WORLD_LOCAL_RANK"} & os.environ.keys()):
        os.environ[name] = str(device.index or 0)
    if (programs := os.path.dirname(sys.executable)) not in os.environ.get("PATH", ""):
        # DeepSpeed builds its kernels with the ninja that pip has installed there.
        os.environ["PATH"] = f"{os.environ.get('PATH', '')}{os.pathsep}{programs}"
    deepspeed = import_extra("deepspeed", "parallel.backend=deepspeed")
    for handler in logging.getLogger("DeepSpeed").handlers:
        vars(handler)["stream"] = sys.stderr
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # Its calls.
    if device.type == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Over a minute to build, and unused.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # Slow, but good for debugging.
    deepspeed.init_distributed(verbose=False)
    return deepspeed


def deepspeed_recompute(function: Callable[..., Any], *args: Any) -> Any:
    """Like `mpu.checkpoint`, but with DeepSpeed's activation checkpointing. A DeepSpeedBackend must exist."""
    # It partitions whatever it is given, and miscounts what is no tensor. So it gets the activations alone.
    leaves, structure = tree_flatten(args)
    places = [
        place for place, value in enumerate(leaves) if isinstance(value, Tensor) and value.requires_grad
    ]
    others = {place: value for place, value in enumerate(leaves) if place not in places}

    def run(*activations: Tensor) -> Any:
        values = {**others, **dict(zip(places, activations, strict=True))}
        return function(*tree_unflatten([values[place] for place in sorted(values)], structure))

    # It also empties them, and all but the first may be other blocks' inputs too.
    copies = [leaves[place].clone() if place != places[0] else leaves[place] for place in places]
    return sys.modules["deepspeed"].checkpointing.checkpoint(mpu.replaying(run), *copies)


class DeepSpeedBackend(BaseBackend):
    """`settings` are the engine's config without precision and clipping. ZeRO-3 gathers each of `blocks` as a unit."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        settings: Mapping[str, Any],
        recipe: Recipe,
        device: torch.device,
        timers: PhaseTimers,
    ) -> None:
        self._linear = torch.nn.functional.linear  # ZeRO-3 replaces it for the whole process.
        placements = mpu.shard_map(model)
        shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        settings = {**settings, "gradient_clipping": recipe.clip_grad}
        if recipe.precision == "fp16":
            settings["fp16"] = {"enabled": True, "loss_scale": 1}
        elif recipe.precision != "fp32":
            settings["bf16"] = {"enabled": True}
        with redirect_stdout(sys.stderr):
            deepspeed = _import_deepspeed(device)
            config = _parse(deepspeed, settings)
            model.to(working_dtype(recipe.precision))
            if config.zero_optimization_stage == 3:
                _partition(deepspeed, model, blocks, settings, device)
            materialize(model, device)
            self._parameters = dict(model.named_parameters())
            trained = [describe_shard(name, p, placements[name]) for name, p in self._parameters.items()]
            optimizer = recipe.optimizer(trained)
            reduce_gradients_on_arrival(trained, share=device.type != "cpu")
            self._engine = _engine(deepspeed, model, optimizer, settings, config)
            deepspeed.checkpointing.configure(mpu, deepspeed_config=settings)
        entries = stored_runs(self._engine.optimizer, self._parameters, shapes, placements)
        super().__init__(model, NamedState(optimizer, entries), recipe, device, timers)
        self._watched: dict[str, Tensor | None] = {}
        self._sizes = {name: shape.numel() for name, shape in shapes.items()}
        has_replicas = mpu.get_data_parallel_world_size() > 1
        self._must_check_reduction = has_replicas and config.zero_optimization_stage == 3

    def step(
        self,
        batches: Sequence[Batch],
        loss_sums: LossSums,
        factors: Tensor,
        skip: Tensor,
        recount: Recount = lambda: None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        engine, total = self._engine, torch.zeros_like(factors)
        if skip:
            return total, factors.new_zeros(()), torch.zeros_like(skip)
        self._set_training(True)
        engine.optimizer.loss_scaler.cur_scale = self._scaler.loss_scale
        factors = factors * mpu.get_data_parallel_world_size()  # It averages over the ranks.
        hooks = self._watch_gradients() if getattr(engine.optimizer, "overflow", False) else []
        samples = self._sample_gradients() if self._must_check_reduction else None
        with redirect_stdout(sys.stderr), separate_reduce_scatter_buffers():
            for number, batch in enumerate(batches, start=1):
                engine.set_gradient_accumulation_boundary(number == len(batches))
                with self._timers.phase("forward"):
                    sums = loss_sums(engine, batch)
                late = recount() if number == len(batches) else None
                called_off = late is not None and not late
                with self._timers.phase("backward"):  # Only an overflow can call a begun step off.
                    engine.backward(
                        (sums * factors).sum() * (math.nan if called_off else 1), scale_wrt_gas=False
                    )
                if samples is not None and number == len(batches):
                    self._must_check_reduction = not samples.check_zero_3()
                if late:  # The engine divides the gradients by its scale.
                    engine.optimizer.loss_scaler.cur_scale /= float(late)
                with self._timers.phase("optimizer"):
                    engine.step()
                total += sums.detach()
        for hook in hooks:
            hook.remove()
        norm = factors.new_tensor(float(engine.get_global_grad_norm()))
        return total, norm, skip.new_tensor(bool(engine.optimizer.overflow) and not called_off)

    def _sample_gradients(self) -> GradientSamples:
        trained = {name: own for name, own in self._parameters.items() if own.requires_grad}
        return GradientSamples(trained, self._sizes, self._device)

    def differentiate(
        self, batches: Sequence[Batch], loss_sums: LossSums, factors: Tensor, *, training: bool = False
    ) -> list[Shard]:
        """Return only samples of this rank's local gradients, since the engine keeps no others.

        The engine cannot run passes outside a step, so this runs a step with one more micro-batch that cancels it.
        """
        assert training, "DeepSpeed runs a backward pass only in training."
        samples = self._sample_gradients()

        def call_off() -> Tensor:
            samples.stop()
            return factors.new_zeros(())

        factors = factors * (self._cautious_scale / self._scaler.loss_scale)
        logger = logging.getLogger("DeepSpeed")
        level, optimizer = logger.level, self._engine.optimizer
        # The cancelled step must not be taken for the last real one, whose overflow may be under investigation.
        overflowed, optimizer.overflow = getattr(optimizer, "overflow", False), False
        logger.setLevel(logging.ERROR)  # It would report the cancelled step as an overflow.
        try:
            self.step(
                [*batches, batches[0]], loss_sums, factors, factors.new_zeros((), dtype=torch.bool), call_off
            )
        finally:
            samples.stop()
            logger.setLevel(level)
        optimizer.overflow = overflowed
        return samples.shards()

    def rehearse(self, batch: Batch, loss_sums: LossSums, factors: Tensor, observe: Observe) -> None:
        with observing_gradients(self._parameters, observe):
            self.differentiate([batch], loss_sums, factors, training=True)

    def _watch_gradients(self) -> list[Any]:
        """The engine drops the gradients of a step that overflowed, so hooks inspect the next step's as they arrive."""

        def note(name: str, grad: Tensor) -> None:
            self._watched[name] = grad.abs().max().float() * 0 + (self._watched[name] or 0)

        self._watched = dict.fromkeys(self._parameters)
        return [parameter.register_hook(partial(note, name)) for name, parameter in self._parameters.items()]

    def nonfinite_gradient(self) -> str | None:
        watched, self._watched = self._watched, {}
        return nearest_nonfinite(watched)

    @torch.no_grad()
    def evaluate(self, batch: Batch, function: LossSums) -> Tensor:
        self._set_training(False)
        with redirect_stdout(sys.stderr):
            return function(self._engine, batch)

    def adopt(self) -> None:
        super().adopt()
        gather_weights(self._engine.optimizer)

    def close(self) -> None:
        self._engine.destroy()
        torch.nn.functional.linear = self._linear


def _parse(deepspeed: Any, settings: Mapping[str, Any]) -> Any:
    try:
        return deepspeed.DeepSpeedConfig(dict(settings), mpu)
    except (ValueError, AssertionError, TypeError) as error:
        errors = error.errors() if hasattr(error, "errors") else [{"loc": (), "msg": str(error)}]
        causes = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}".lstrip(": ") for e in errors)
        raise UserError(f"DeepSpeed refuses deepspeed.config: {causes}") from None


def _partition(
    deepspeed: Any,
    model: nn.Module,
    blocks: Sequence[nn.Module],
    settings: Mapping[str, Any],
    device: torch.device,
) -> None:
    """Partition the weights for ZeRO-3 block by block, so that no rank ever holds the whole model."""
    options = {
        "config_dict_or_path": dict(settings),
        "mpu": mpu,
        "data_parallel_group": mpu.get_data_parallel_group(),
    }
    inside = {module for block in blocks for module in block.modules()}
    for block in blocks:
        materialize(block, device)
        deepspeed.zero.Init(block, **options)
        deepspeed.utils.set_z3_leaf_module(block, True)
    for module in model.modules():
        if module not in inside:
            materialize(module, device, recurse=False)
    deepspeed.zero.Init(model, **options)
    # A tied head uses its table outside that table's module, so the rest is gathered for the whole pass.
    for module in model.modules():
        if module not in inside:
            for parameter in module.parameters(recurse=False):
                deepspeed.zero.register_external_parameter(model, parameter)


def _engine(
    deepspeed: Any, model: nn.Module, optimizer: Any, settings: Mapping[str, Any], config: Any
) -> Any:
    class Engine(deepspeed.DeepSpeedEngine):
        def _do_optimizer_sanity_check(self, basic_optimizer: Any) -> str:
            # For stage 1 in bf16 it would pick another wrapper, which applies non-finite gradients.
            return deepspeed.runtime.engine.ZERO_OPTIMIZATION

    return Engine(None, model, optimizer, mpu=mpu, config=dict(settings), config_class=config)
