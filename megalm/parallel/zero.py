"""Where ZeRO keeps a parameter: each rank has a flat slice of it, inside a flat fp32 buffer of many parameters."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import mpu
from megalm.optim import start_state
from megalm.parallel.state import Stored, blocks_of_run, describe_shard
from megalm.runtime.errors import RunFailed


def _is_stage_3(zero: Any) -> bool:
    return hasattr(zero, "fp32_partitioned_groups_flat")


def _owners(zero: Any) -> Iterator[tuple[Tensor, dict[str, Any], list[Any]]]:
    """Each flat fp32 buffer, with its optimizer group and the parameters in it."""
    groups = zero.optimizer.param_groups
    if not _is_stage_3(zero):
        return zip(zero.single_partition_of_fp32_groups, groups, zero.bit16_groups, strict=True)
    own_groups = [groups[zero.sub_group_to_group_id[number]] for number in range(len(zero.fp16_groups))]
    return zip(zero.fp32_partitioned_groups_flat, own_groups, zero.fp16_groups, strict=True)


def _run(zero: Any, parameter: Any) -> tuple[int, int, int]:
    """The start and stop of this rank's slice in the parameter, and its offset in the flat buffer."""
    if _is_stage_3(zero):
        _, offset, length = zero.grad_position[zero.get_param_id(parameter)]
        start = mpu.get_data_parallel_rank() * length
        return start, min(start + length, parameter.ds_numel), offset
    if (mapping := parameter._hp_mapping) is None:
        return 0, 0, 0
    run = mapping.lp_fragment_address
    return run.start, run.start + run.numel, mapping.hp_fragment_address.start


def stored_runs(
    zero: Any,
    parameters: Mapping[str, Tensor],
    shapes: Mapping[str, torch.Size],
    placements: Mapping[str, mpu.Placement],
) -> list[Stored]:
    """This rank's blocks of each parameter. It also allocates the optimizer's state."""
    owners = {id(member): (owner, group) for owner, group, members in _owners(zero) for member in members}
    for owner, group, _ in _owners(zero):
        start_state(zero.optimizer, [(owner, group)])
    entries = []
    for name, parameter in parameters.items():
        (owner, group), (start, stop, offset) = owners[id(parameter)], _run(zero, parameter)
        nothing = (0,) * len(shapes[name])
        for corner, extent in list(blocks_of_run(shapes[name], start, stop)) or [(nothing, nothing)]:
            block = owner.detach()[offset : offset + math.prod(extent)].view(extent)
            shard = describe_shard(name, block, placements[name], None, corner, mpu.get_data_parallel_group())
            entries.append(Stored(shard, owner, group, offset))
            offset += block.numel()
    return entries


def gather_weights(zero: Any) -> None:
    """Copy the fp32 master weights into the weights that the model runs on."""
    if not _is_stage_3(zero):
        zero.update_lp_params()
        for owner, _, members in _owners(zero):
            for parameter in members:
                start, stop, offset = _run(zero, parameter)
                master = owner.detach()[offset : offset + stop - start].to(parameter)
                if not torch.allclose(parameter.flatten()[start:stop], master, 0, 0, equal_nan=True):
                    raise RunFailed("DeepSpeed keeps its weights in an order that megalm does not know.")
        return
    zero._partition_all_parameters()
    for number in range(len(zero.fp16_groups)):
        zero._reassign_or_swap_out_partitioned_parameters(number)
    zero._post_step(set())


def _is_staged_on_the_host(tensor: Tensor, group: dist.ProcessGroup | None) -> bool:
    return not tensor.is_cpu and dist.get_backend(group) == "gloo"


@contextmanager
def separate_reduce_scatter_buffers() -> Iterator[None]:
    """Work around a fault of DeepSpeed 0.20 that makes ZeRO-3 apply each rank's own, unreduced gradient.

    Over gloo it copies each GPU tensor of a collective to the host, and afterwards copies every one back, the input
    last. ZeRO-3's output is a view of its input, so the result is overwritten. NCCL does not take that path.
    """
    from deepspeed.runtime.comm import coalesced_collectives

    original = coalesced_collectives._torch_reduce_scatter_fn

    def reduce_scatter(whole: Tensor, output: Tensor, group: Any = None, **options: Any) -> Any:
        whole = whole.clone() if _is_staged_on_the_host(whole, group) else whole
        return original(whole, output, group=group, **options)

    coalesced_collectives._torch_reduce_scatter_fn = reduce_scatter
    try:
        yield
    finally:
        coalesced_collectives._torch_reduce_scatter_fn = original
