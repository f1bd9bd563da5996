"""Model-parallel building blocks in the style of Megatron-LM. With no process group, everything works as one rank.

As in Megatron, "model parallel" in a name means tensor parallel, and the "model group" is the tensor-parallel group.
"""

from torch.nn import LayerNorm

from mpu.broadcast import broadcast_data
from mpu.collectives import start_all_gather, start_reduce_scatter
from mpu.cross_entropy import runs_triton, vocab_parallel_cross_entropy
from mpu.embeddings import ParallelEmbedding, VocabParallelEmbedding
from mpu.fast_paths import FUSED_ACCUMULATION, FUSED_LOSS, GROUPED_MATMUL, OVERLAPPED_COLLECTIVES, FastPath
from mpu.fused_loss import (
    linear_cross_entropy,
    linear_cross_entropy_with_z_loss,
    loss_chunk_size,
    loss_keeps_logits,
)
from mpu.gradients import clip_grad_norm, grad_norm
from mpu.grouped import grouped_linear, has_grouped_kernel
from mpu.groups import (
    destroy_model_parallel,
    get_context_parallel_group,
    get_context_parallel_rank,
    get_context_parallel_subgroups,
    get_context_parallel_world_size,
    get_data_parallel_group,
    get_data_parallel_rank,
    get_data_parallel_world_size,
    get_expert_parallel_group,
    get_expert_parallel_rank,
    get_expert_parallel_world_size,
    get_expert_replica_group,
    get_expert_shard_group,
    get_model_parallel_group,
    get_model_parallel_rank,
    get_model_parallel_src_rank,
    get_model_parallel_world_size,
    get_pipeline_parallel_group,
    get_pipeline_parallel_rank,
    get_pipeline_parallel_world_size,
    get_replica_group,
    get_shard_group,
    initialize_model_parallel,
    model_parallel_is_initialized,
    unsharded,
    warm_up_groups,
)
from mpu.keyed import fold_keys, index_keys, keyed_dropout, keyed_normal_, keyed_uniform, make_key
from mpu.layers import ColumnParallelLinear, RowParallelLinear
from mpu.linear_function import linear
from mpu.mappings import (
    context_all_to_all,
    copy_to_model_parallel_region,
    expert_all_to_all,
    expert_exchange,
    gather_from_model_parallel_region,
    gather_from_sequence_parallel_region,
    reduce_from_model_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
    scatter_to_model_parallel_region,
    scatter_to_sequence_parallel_region,
    start_expert_exchange,
)
from mpu.matmuls import matmul
from mpu.recompute import checkpoint, partition_activations_in_checkpoint, replaying
from mpu.rng import (
    RNGTracker,
    get_rng_state,
    get_rng_tracker,
    model_parallel_seed,
    set_rng_state,
)
from mpu.shards import Box, Placement, set_placement, shard_map
from mpu.tensors import divide, split_tensor_along_last_dim
from mpu.weight_gradients import DeferredGradient, defer_weight_gradients, weight_gradients_are_deferred

# Megatron's names, which work on the CPU too.
get_cuda_rng_tracker = get_rng_tracker
model_parallel_cuda_manual_seed = model_parallel_seed

__all__ = [
    "FUSED_ACCUMULATION",
    "FUSED_LOSS",
    "GROUPED_MATMUL",
    "OVERLAPPED_COLLECTIVES",
    "Box",
    "ColumnParallelLinear",
    "DeferredGradient",
    "FastPath",
    "LayerNorm",
    "ParallelEmbedding",
    "Placement",
    "RNGTracker",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "broadcast_data",
    "checkpoint",
    "clip_grad_norm",
    "context_all_to_all",
    "copy_to_model_parallel_region",
    "defer_weight_gradients",
    "destroy_model_parallel",
    "divide",
    "expert_all_to_all",
    "expert_exchange",
    "fold_keys",
    "gather_from_model_parallel_region",
    "gather_from_sequence_parallel_region",
    "get_context_parallel_group",
    "get_context_parallel_rank",
    "get_context_parallel_subgroups",
    "get_context_parallel_world_size",
    "get_cuda_rng_tracker",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_world_size",
    "get_expert_parallel_group",
    "get_expert_parallel_rank",
    "get_expert_parallel_world_size",
    "get_expert_replica_group",
    "get_expert_shard_group",
    "get_model_parallel_group",
    "get_model_parallel_rank",
    "get_model_parallel_src_rank",
    "get_model_parallel_world_size",
    "get_pipeline_parallel_group",
    "get_pipeline_parallel_rank",
    "get_pipeline_parallel_world_size",
    "get_replica_group",
    "get_rng_state",
    "get_rng_tracker",
    "get_shard_group",
    "grad_norm",
    "grouped_linear",
    "has_grouped_kernel",
    "index_keys",
    "initialize_model_parallel",
    "keyed_dropout",
    "keyed_normal_",
    "keyed_uniform",
    "linear",
    "linear_cross_entropy",
    "linear_cross_entropy_with_z_loss",
    "loss_chunk_size",
    "loss_keeps_logits",
    "make_key",
    "matmul",
    "model_parallel_cuda_manual_seed",
    "model_parallel_is_initialized",
    "model_parallel_seed",
    "partition_activations_in_checkpoint",
    "reduce_from_model_parallel_region",
    "reduce_scatter_to_sequence_parallel_region",
    "replaying",
    "runs_triton",
    "scatter_to_model_parallel_region",
    "scatter_to_sequence_parallel_region",
    "set_placement",
    "set_rng_state",
    "shard_map",
    "split_tensor_along_last_dim",
    "start_all_gather",
    "start_expert_exchange",
    "start_reduce_scatter",
    "unsharded",
    "vocab_parallel_cross_entropy",
    "warm_up_groups",
    "weight_gradients_are_deferred",
]
