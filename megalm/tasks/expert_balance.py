"""Keeping the experts of an MoE evenly loaded: the routers' losses, their biases, and the statistics behind both."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from megalm.config import Config
from megalm.contracts import Batch, LossTerm, Shard
from megalm.models import Decoder
from megalm.nn import AuxOutputs
from megalm.nn.moe import MoE
from megalm.nn.routing import RouterStatistics, routers
from megalm.tasks.losses import Loss, ModelOutputs, layer_name, real_rows, reduce_over_job


class RouterLosses(Loss):
    """The load-balancing loss and the z-loss, each summed over the layers and averaged over the sequences."""

    keys = ("model.experts", "model.adaptor_experts")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.terms = []
        if config.balance != "none" or config.model.adaptor_experts:
            self.terms.append(LossTerm("balance", config.loss.balance_weight))
        if config.loss.router_z_loss:
            self.terms.append(LossTerm("router_z", config.loss.router_z_loss))
        self.aux_kinds = tuple(term.name for term in self.terms)

    def prepare_model(self, model: Decoder) -> None:
        for router in routers(model).values():
            router.balance = self.config.balance

    def counts(self, batch: Batch) -> list[Tensor]:
        """The context ranks each have a part of a sequence's loss, and only the first counts the sequence."""
        return [real_rows(batch).sum() * (mpu.get_context_parallel_rank() == 0)] * len(self.terms)

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        is_real = real_rows(outputs.batch)
        return [(torch.stack(list(outputs.aux[kind].values())) * is_real).sum() for kind in self.aux_kinds]


class ExpertLoads(Loss):
    """Counts each expert's tokens in a step's global batch. It adds no term to the loss.

    After a step that was applied, the routers get those counts for their next balancing loss, and their biases move.
    """

    keys = ("model.experts",)
    terms: Sequence[LossTerm] = ()
    statistic_kinds = ("router_statistics",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._rows: dict[tuple[str, int, str], int] = {}  # By the key of a layer's aux output.
        self._sums: Tensor | None = None  # This rank's, of the present step. It has a row for each MoE layer.
        self._totals: Tensor | None = None  # All ranks', of the last applied step.

    def prepare_model(self, model: Decoder) -> None:
        layers = {
            (stack.stack_name, layer, "feed_forward"): block.feed_forward.router
            for stack in model.stacks()
            for layer, number in enumerate(stack.block_numbers, 1)
            if isinstance((block := stack.own_blocks()[number]).feed_forward, MoE)
        }
        self._rows = {key: row for row, key in enumerate(layers)}
        self._routers = routers(model)
        # Tied layers share a router.
        self._rows_of_router = {
            name: [row for row, used in enumerate(layers.values()) if used is router]
            for name, router in self._routers.items()
        }
        self._frozen = {name for name in self._routers if f"{name}.weight" in model.frozen}

    def before_step(self, batches: list[Batch]) -> None:
        if self._sums is None:
            shape = (len(self._rows), self.config.model.experts + 2)
            self._sums = batches[0]["labels"].new_empty(shape, dtype=torch.float64)
        self._sums.zero_()

    def after_forward(self, aux: AuxOutputs, batch: Batch) -> None:
        assert self._sums is not None
        is_real = real_rows(batch).unsqueeze(1)
        for key, row in self._rows.items():
            if (
                by_sequence := aux["router_statistics"].get(key)
            ) is not None:  # Or another stage has the layer.
                self._sums[row] += (by_sequence.double() * is_real).sum(0)

    def after_update(self) -> None:
        assert self._sums is not None
        # The ranks of a tensor group have all seen the same tokens.
        totals = reduce_over_job(self._sums.clone(), dist.ReduceOp.SUM)
        self._totals = totals / mpu.get_model_parallel_world_size()
        by_layer = RouterStatistics.of(self._totals).loads.round().long().unbind()
        for name, router in self._routers.items():
            first, *tied = self._rows_of_router[name]
            loads = router.last_loads.copy_(sum((by_layer[row] for row in tied), by_layer[first]))
            if router.choice_bias is not None and name not in self._frozen:
                is_underloaded = (loads.sum() - len(loads) * loads).sign()
                router.choice_bias.add_(is_underloaded, alpha=self.config.loss.balance_bias_rate)

    def metrics(self) -> dict[str, float]:
        if self._totals is None:
            return {}
        model, metrics = self.config.model, {}
        for (stack, layer, _), row in zip(self._rows, self._totals.cpu(), strict=True):
            loads, entropy, dropped = RouterStatistics.of(row)
            name, choices = layer_name(stack, layer), max(1.0, float(loads.sum()))
            metrics[f"largest_load/{name}"] = float(loads.max()) * len(loads) / choices
            metrics[f"dead_experts/{name}"] = int((loads == 0).sum())
            metrics[f"router_entropy/{name}"] = float(entropy) * model.top_k / choices
            if model.capacity_factor:
                metrics[f"dropped_choices/{name}"] = float(dropped) / choices
        return metrics

    def shards(self) -> list[Shard]:
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return [
            Shard(
                mpu.Box.whole(f"{name}.last_loads", router.last_loads.shape), router.last_loads, rank, ranks
            )
            for name, router in self._routers.items()
        ]
