"""The callback that passes a run's tensors and metrics to a Record, in the order in which a bug would spread."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from megalm.config import Config
from megalm.contracts import Batch
from megalm.models import not_padding
from megalm.nn import Sublayer
from megalm.nn.embedding import StackInput
from megalm.nn.routing import Router, Routes
from megalm.tools.verify.record import Record
from megalm.training import Callback, Loop, StepResult

FORWARD_HINT = (
    "What ran before it agrees. Is an all-reduce missing there, or does it draw from torch's generator?"
)
BACKWARD_HINT = (
    "The gradients nearer to the loss agree. Is an all-reduce missing in the backward pass after it?"
)
_FIRST_MOMENTS = (".exp_avg", ".momentum_buffer")


class Probe(Callback):
    def __init__(self, record: Record, config: Config) -> None:
        self._record, self._config = record, config
        self._outputs: OutputNorms | None = None

    def start(self, loop: Loop) -> None:
        if loop.progress.step:
            self._show_state(loop)
            return
        self._record.tensors("initial weights", loop.backend.state().shards["model"], exact=True)
        self._outputs = OutputNorms(loop, self._config)

    def _show_state(self, loop: Loop) -> None:
        for section, subject in (("model", "saved weights"), ("optimizer", "saved optimizer state")):
            shards = loop.backend.state().shards[section]
            self._record.tensors(subject, shards, exact=True, hint="It was changed by saving or loading.")

    def after_step(self, loop: Loop, result: StepResult) -> None:
        step, record = loop.progress.step, self._record
        if self._outputs is not None:
            record.numbers("outputs of step 1", self._outputs.collect(), FORWARD_HINT)
            self._outputs = None
        # Each loss term on its own, since errors may cancel in their sum.
        record.numbers(f"losses of step {step}", {"tokens": result.tokens, **result.terms})
        if step == 1 and not result.skipped:
            self._show_gradients(loop, result.grad_norm)
        validation = {key: value for key, value in loop.step_metrics.items() if key.startswith("valid_loss")}
        record.numbers(
            f"metrics of step {step}", {"grad_norm": result.grad_norm, "lr": result.lr, **validation}
        )
        if record.writing and step == self._config.train.save_every:
            self._show_state(loop)

    def _show_gradients(self, loop: Loop, norm: float) -> None:
        """Record the unclipped gradients. DeepSpeed keeps none, so there the optimizer's first moments stand in."""
        limit = self._config.train.clip_grad
        show = partial(
            self._record.tensors, scale=max(1, (norm + 1e-6) / limit) if limit else 1, hint=BACKWARD_HINT
        )
        kept = self._record.writing or self._config.parallel.backend != "deepspeed"
        if kept:
            show("gradients", loop.backend.gradients()[::-1])
        if self._record.writing or not kept:
            state = loop.backend.state().shards["optimizer"]
            show("first moments", [shard for shard in state[::-1] if shard.box.name.endswith(_FIRST_MOMENTS)])
        self._record.gradient_norm(norm, "gradients")


class OutputNorms:
    """Collects the norm of each embedding's, router's and sublayer's output in one step, without the padding tokens."""

    def __init__(self, loop: Loop, config: Config) -> None:
        self._loop, self._loss_sums = loop, loop.task.loss_sums
        self._model: Any = loop.backend.model
        self._batch: Batch | None = None
        self._squares: dict[int, dict[str, float]] = {}
        self._of_this_pass: dict[str, float] = {}
        # A hook would break a compiled block, and a tied one has no one output.
        plain = not (config.train.compile is True or config.model.tying or config.model.encoder_tying)
        kinds = (StackInput, Sublayer, Router) if plain else StackInput
        self._hooks = [
            module.register_forward_hook(partial(self._see, name))
            for name, module in self._model.named_modules()
            if isinstance(module, kinds)
        ]
        vars(loop.task)["loss_sums"] = self._watch

    def _watch(self, model: nn.Module, batch: Batch) -> Tensor:
        self._batch, self._of_this_pass = batch, {}
        sums = self._loss_sums(model, batch)
        if "keys" in batch:  # A backend may run a micro-batch twice, or in stages.
            self._squares.setdefault(id(batch), {}).update(self._of_this_pass)
        self._batch = None
        return sums

    def _see(self, name: str, module: nn.Module, inputs: Any, output: Tensor | Routes) -> None:
        if (batch := self._batch) is None or name in self._of_this_pass:
            return
        if isinstance(
            output, Routes
        ):  # Each weight times its expert's number, so that another choice shows too.
            output = output.weights.detach() * (output.choices + 1)
        real, sharding = not_padding(batch["labels"]), inputs[-1].sharding
        if name.startswith("encoder."):
            real = (batch["source"] >= 0) & real[:, :1]
        copies = mpu.get_model_parallel_world_size() // sharding.tensor
        squares = output.detach()[sharding.local_shard(real)].square().sum(dtype=torch.float64)
        self._of_this_pass[name] = float(squares) / copies

    def collect(self) -> dict[str, float]:
        for hook in self._hooks:
            hook.remove()
        vars(self._loop.task)["loss_sums"] = self._loss_sums
        totals: Any = Counter()
        for passes in self._loop.world.gather(list(self._squares.values())):
            for squares in passes:
                totals.update(squares)
        return {name: total**0.5 for name, total in totals.items()}
