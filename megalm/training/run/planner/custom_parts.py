"""Measuring the memory of users' own layers and optimizers, for which the planner has no formula."""

import logging
import statistics

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef

import mpu
from megalm.config import Config, ModelConfig, OptimConfig
from megalm.contracts import LocalShard
from megalm.models import layer_specs
from megalm.nn import MLP, AttentionMask, LayerContext, LayerSpec
from megalm.nn.moe import MoE
from megalm.nn.norms import NORMS
from megalm.nn.position_schemes import POSITION_SCHEMES
from megalm.optim import build_optimizer
from megalm.runtime.errors import UserError

_log = logging.getLogger(__name__)


def extra_activations(config: Config) -> float:
    """Return how many more activations per token the average layer saves than a built-in one. It may be negative."""
    model, length = config.model, config.data.seq_len
    if not model.has_registered_parts:
        return 0.0
    stock_keys = {
        "arch": "gpt2",
        "attention": None,
        "mlp": None,
        "norm": model.norm if model.norm in NORMS else "layer",
    }
    stock = model.model_copy(update=stock_keys | {"arch_options": {}})
    try:
        own, usual = (
            statistics.fmean(_saved_numbers(one, spec, length) for spec in layer_specs(one))
            for one in (model, stock)
        )
        return (own - usual) / length
    except (RuntimeError, UserError) as error:  # Such as a shape that depends on the data.
        _log.warning("The activations of your own layers are counted as those of megalm's: %s", error)
        return 0.0


def _saved_numbers(config: ModelConfig, spec: LayerSpec, length: int) -> int:
    saved: dict[StorageWeakRef, Tensor] = {}

    def record(tensor: Tensor) -> Tensor:
        saved[StorageWeakRef(tensor.untyped_storage())] = tensor
        return tensor

    if (
        spec.feed_forward is MoE
    ):  # It cannot run on fake tensors, and is the same on both sides of the difference.
        spec = spec._replace(feed_forward=MLP)
    with FakeTensorMode(), mpu.unsharded():
        block = spec.block(config, spec._replace(cross_attention=None))
        positions = POSITION_SCHEMES[config.positions](config)
        ctx = LayerContext(positions.metadata(torch.arange(length)[None], length, AttentionMask(), None))
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            block(torch.empty(1, length, config.hidden, requires_grad=True), ctx)
    weights = {StorageWeakRef(weight.untyped_storage()) for weight in block.parameters()}
    return sum(x.untyped_storage().nbytes() // 4 for storage, x in saved.items() if storage not in weights)


def optimizer_bytes(config: OptimConfig) -> float:
    """Return the bytes of state that a registered optimizer keeps for each weight."""
    weight = torch.ones(256, 256, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = build_optimizer(
        [LocalShard("weight", weight, (mpu.Box.whole("weight", weight.shape),))], config
    )
    optimizer.step()
    state = [value for value in optimizer.state[weight].values() if isinstance(value, Tensor)]
    return sum(tensor.nbytes for tensor in state) / weight.numel()
