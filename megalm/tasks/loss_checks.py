"""Trying a user's loss term on the first micro-batch, so that one which depends on the layout is refused."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

import mpu
from megalm.config.registry import explaining_errors
from megalm.runtime import generators
from megalm.runtime.errors import UserError
from megalm.tasks.losses import Loss, ModelOutputs


def refuse_parameters(loss: Loss) -> None:
    for name, value in vars(loss).items():
        for item in value if isinstance(value, list | tuple) else [value]:
            tensors = item.parameters() if isinstance(item, nn.Module) else [item]
            if any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors):
                raise UserError(
                    f"{loss.key} has parameters in `{name}`, which would be neither trained nor saved. Move them into "
                    "a layer, or freeze them with requires_grad_(False)."
                )


@torch.no_grad()
def check_term(loss: Loss, outputs: ModelOutputs) -> None:
    """Refuse a user's term whose value would depend on how the batch is split over micro-batches and ranks."""

    def mean(*pieces: Callable[[Tensor], Tensor]) -> Tensor:
        """Each term's value if the batch were made of these pieces of it."""
        total = torch.zeros(2, len(loss.terms), device=outputs.hidden.device)
        for piece in pieces:
            batch = {name: piece(values) for name, values in outputs.batch.items()}
            with explaining_errors(type(loss), "fails"):
                sums = loss.sums(replace(outputs, batch=batch, hidden=piece(outputs.hidden)))
                total += torch.stack([torch.stack(sums).float(), torch.stack(loss.counts(batch)).float()])
        return total[0] / total[1].clamp(min=1)

    rng_states = generators.all_states()
    whole, half = mean(lambda x: x), outputs.hidden.shape[1] // 2
    # A term that runs the model again draws too, where the fused kernel makes the attention dropout.
    kernel_draws = outputs.model.config.attention_dropout_p and not outputs.model.keyed_attention_dropout
    if generators.have_drawn(rng_states) and not kernel_draws:
        raise UserError(
            f"{loss.key} draws from a global random generator, so it would depend on the layout. Draw with "
            'mpu.keyed_uniform from the samples\' keys in outputs.batch["keys"].'
        )
    _check_same_on_tensor_ranks(loss, whole)
    if loss.aux_kinds:  # Aux outputs have no fixed shape, so they cannot be cut or doubled.
        return
    if not torch.allclose(mean(lambda x: torch.cat([x, x])), whole, rtol=0.02, atol=1e-6, equal_nan=True):
        raise UserError(
            f"{loss.key} depends on the micro-batch size. `sums` must return sums and not means, and `counts` what "
            "they are divided by."
        )
    if mpu.get_context_parallel_world_size() > 1:
        halves = mean(
            lambda x: x[:, :half] if x.dim() > 1 else x, lambda x: x[:, half:] if x.dim() > 1 else x
        )
        if not torch.allclose(halves, whole, rtol=0.02, atol=1e-6, equal_nan=True):
            raise UserError(f"parallel.context cannot be used with {loss.key}, which needs whole sequences.")


def _check_same_on_tensor_ranks(loss: Loss, values: Tensor) -> None:
    if mpu.get_model_parallel_world_size() == 1:
        return
    extremes = torch.stack([values, -values])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group=mpu.get_model_parallel_group())
    if not torch.allclose(extremes[0], -extremes[1], rtol=1e-4, atol=1e-8, equal_nan=True):
        raise UserError(
            f"{loss.key} differs between the tensor-parallel ranks, so it covers only one shard of some tensor. Add up "
            "the shards' sums with mpu.reduce_from_model_parallel_region."
        )
