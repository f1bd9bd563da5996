"""A user's module and data as a Task. Its mean losses are weighted, so that their sum is the global batch's."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from megalm.contracts import LossTerm, RunModel, Shard, Task
from megalm.frontends.modules.feeds import DatasetFeed, Feed, Piece
from megalm.frontends.modules.passes import (
    Forward,
    count_items,
    label_shift,
    mean_loss,
    model_inputs,
    takes_keys,
)
from megalm.runtime import generators
from megalm.runtime.errors import UserError
from megalm.runtime.world import World


class ModuleTask(Task):
    """With `half`, passes run under autocast. The model never scores the first `shift` labels of a row."""

    terms = (LossTerm("loss"),)

    def __init__(
        self,
        model: nn.Module,
        forward: Forward,
        device: torch.device,
        feed: Feed | None = None,
        seed: int = 0,
        half: torch.dtype | None = None,
        shift: int | None = None,
    ) -> None:
        self._forward, self._device, self._feed = forward, device, feed
        self._seed, self._half = seed, half
        self._shift, self._keyed = label_shift(model) if shift is None else shift, takes_keys(model)
        self._batches: list[dict[str, Any]] = []

    def batch_of(self, piece: Piece) -> dict[str, Any]:
        inputs = model_inputs(piece.data, self._device)
        count = count_items(inputs, self._shift, self._device) * piece.real
        return {"inputs": inputs, "real": piece.real, "count": count}

    def micro_batches(self, step: int) -> list[Any]:
        assert self._feed is not None
        pieces = self._feed.pieces(step)
        self._batches = [self.batch_of(piece) for piece in pieces]
        if self._keyed and isinstance(self._feed, DatasetFeed):  # A DataLoader's rows have no global number.
            for batch, piece in zip(self._batches, pieces, strict=True):
                rows = len(batch["inputs"].get("labels", ()))
                keys, step_key = generators.dropout_keys(self._seed, step, piece.first_row, rows)
                batch["inputs"].update(keys=keys.to(self._device), step_key=step_key.to(self._device))
        return self._batches

    def counts(self, batch: Any) -> Tensor:
        return batch.get("num_items", batch["count"]).view(1)

    def late_counts(self) -> Tensor | None:
        if not any("num_items" in batch for batch in self._batches):
            return None
        return torch.stack([self.counts(batch) for batch in self._batches]).sum(0)

    def run(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, Mapping[str, Any]]:
        """The batch's summed loss, and the whole output."""
        with torch.autocast(self._device.type, self._half, enabled=self._half is not None):
            output = self._forward(dict(batch["inputs"]), model)
        loss = mean_loss(output).float()
        if (items := output.get("num_items")) is not None:
            items = torch.as_tensor(items, device=self._device).detach()
            batch["num_items"] = items.double() * batch["real"]
        (weight,) = self.counts(batch)
        loss = torch.where(weight > 0, loss, 0)  # A mean over nothing is NaN.
        # An infinite loss may have finite gradients. This spoils them, so that all ranks skip the update.
        return loss * (weight.float() + 0 * loss.detach()), output

    def loss_sums(self, model: nn.Module, batch: Any) -> Tensor:
        return self.run(model, batch)[0].view(1)

    def evaluation_sets(self, split: str) -> Mapping[str, Any]:
        return {}  # `evaluate_batches` takes their place, since metrics need more than the loss.

    def finish_step(self, ran: bool) -> None:
        self._batches = []

    def shards(self) -> list[Shard]:
        return []

    def state_dict(self, step: int) -> dict[str, Any]:
        return self._feed.identity if self._feed else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass  # The step alone is the position.


def evaluate_batches(
    task: ModuleTask,
    pieces: Iterable[Piece],
    run: RunModel,
    world: World,
    keep: Callable[[Mapping[str, Any], Mapping[str, Any]], Any] | None = None,
) -> tuple[float, list[Any]]:
    """Return the mean loss over `pieces` on all ranks, and what `keep` takes of each batch's data and output.

    Only rank 0 gets the kept values, in the order of the set's batches.
    """
    totals, kept = torch.zeros(3, dtype=torch.float64, device=world.device), []
    with generators.preserved():
        for piece in pieces:
            batch = task.batch_of(piece)
            total, output = run(batch, task.run)
            totals += torch.stack(
                [total.double(), task.counts(batch)[0].double(), totals.new_tensor(piece.real)]
            )
            if keep is not None and piece.real and mpu.get_model_parallel_rank() == 0:
                kept.append(keep(piece.data, output))
            world.tick()
    if mpu.get_data_parallel_world_size() > 1:
        dist.all_reduce(totals, group=mpu.get_data_parallel_group())
    if keep is not None and world.size > 1:
        shares: list[Any] = [[] for _ in range(world.size)]
        dist.gather_object(kept, shares if world.rank == 0 else None, dst=0, group=world.group)
        kept = [share[turn] for turn in range(len(shares[0])) for share in shares if turn < len(share)]
    loss_sum, targets, batches = totals.tolist()
    if not batches:
        raise UserError("data_loader is empty.")
    if not targets:
        raise UserError(
            "The validation data has no targets: every label is -100, or every num_items is 0. "
            "Check the dataset and collate_fn."
        )
    return loss_sum / targets, kept
