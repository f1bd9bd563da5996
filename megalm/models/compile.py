"""Running a model's blocks through torch.compile."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from megalm.models.base import Transformer
from megalm.nn import LayerContext
from mpu import FastPath

_GRAPHS_PER_LAYER = 8


def compile_blocks(model: Transformer, switch: FastPath, *, fixed_shapes: bool) -> None:
    """Compile each block as one graph, for training. Blocks of one kind all share that graph.

    Only `forward` is compiled, so the hooks of FSDP and of the sharded optimizer stay outside the graph. Evaluation
    runs eagerly, since its many shapes would each be compiled for a few calls. If a sublayer cannot be traced, as an
    MoE under expert parallelism cannot, the block's other sublayers are compiled one by one.
    """
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd

    torch.compiler.reset()
    # A block that reads the number of its layer gets graphs of its own.
    dynamo.recompile_limit = max(dynamo.recompile_limit, _GRAPHS_PER_LAYER * model.config.total_layers)
    dynamo.accumulated_recompile_limit = max(dynamo.accumulated_recompile_limit, dynamo.recompile_limit)
    dynamo.skip_nnmodule_hook_guards = False  # Or a hook that a callback adds later would never run.
    autograd.force_non_lazy_backward_lowering = True  # So that every compile error comes in the forward pass.
    units: list[nn.Module] = []
    for block in model.all_blocks():
        traceable = [sublayer for sublayer in block.sublayers().values() if sublayer.is_traceable]
        units += [block] if len(traceable) == len(block.sublayers()) else traceable
    kinds = {type(unit) for unit in units}
    compiled = {kind: torch.compile(kind.forward, fullgraph=True, dynamic=not fixed_shapes) for kind in kinds}
    for unit in units:
        vars(unit)["forward"] = _CompiledForward(unit, compiled[type(unit)], switch)


class _CompiledForward:
    """A block that fails to compile runs eagerly. It has started no collective by then, so no other rank hangs."""

    def __init__(self, block: nn.Module, compiled: Callable[..., Tensor], switch: FastPath) -> None:
        self._block, self._compiled, self._switch = block, compiled, switch

    def __call__(self, x: Tensor, ctx: LayerContext) -> Tensor:
        if not (self._block.training and self._switch.enabled):
            return type(self._block).forward(self._block, x, ctx)
        if (documents := ctx.attention.mask.documents) is not None:  # Their number may grow in any batch.
            torch._dynamo.maybe_mark_dynamic(documents.starts, 1)
            if documents.cu_seqlens is not None:
                torch._dynamo.maybe_mark_dynamic(documents.cu_seqlens, 0)
        if self._switch.error is None:
            errors = torch._dynamo.exc
            try:
                return self._compiled(self._block, x, ctx)
            except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
                self._switch.fail(error)
        # The graphs that exist stay in use, or the recomputation of a pass in flight would not match its forward.
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._compiled(self._block, x, ctx)
