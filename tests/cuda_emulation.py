"""CUDA's rules on the CPU: graphs that replay recorded operators, and the argument checks of CUDA's kernels."""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import mpu
from megalm.runtime.cuda_graphs import _capture_stream

aten = torch.ops.aten
_WAITS_FOR_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _waits(operator, args):
    if operator is aten.index.Tensor:  # Only a mask gives a shape that depends on the data.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_WAITS_FOR_THE_HOST & set(operator.tags))


class Graph(TorchDispatchMode):
    """As in a CUDA graph, a capture changes no tensor, and a replay runs the same operators on the same memory.

    Python numbers are therefore frozen. The capture raises at whatever CUDA forbids in one.
    """

    def __init__(self, record):
        super().__init__()
        self._record, self._tape, self._made, self._before = record, [], set(), []

    @classmethod
    def ignore_compile_internals(cls):
        return True  # So that compiled blocks run, and are recorded.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _waits(operator, args):
            raise RuntimeError(f"{operator} waits for the device, which a capture forbids")
        if operator is aten.lift_fresh.default and args[0].dim():
            raise RuntimeError("A tensor is copied from the host, which a capture forbids")
        if operator.namespace in ("c10d", "_c10d_functional"):
            self._record.collectives += 1
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        named = dict(zip((own.name for own in operator._schema.arguments), args, strict=False)) | kwargs
        for own in operator._schema.arguments:
            if operator.namespace in ("c10d", "mpu") or (own.alias_info and own.alias_info.is_write):
                for tensor in _tensors(named.get(own.name)):
                    if tensor.untyped_storage().data_ptr() not in self._made:
                        self._before.append((tensor.data, tensor.clone()))
        result = operator(*args, **kwargs)
        given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        fresh = [own.untyped_storage().data_ptr() not in given for own in _tensors(result)]
        self._made.update(
            own.untyped_storage().data_ptr() for own, new in zip(_tensors(result), fresh, strict=True) if new
        )
        if not operator.is_view:
            frozen = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs, _tensors(result)))
            self._tape.append((operator, *frozen, fresh))
        return result

    def undo(self):
        for tensor, values in reversed(self._before):
            tensor.copy_(values)
        self._before = []

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        self._record.replays += 1
        for operator, args, kwargs, outputs, fresh in self._tape:
            result = operator(*args, **kwargs)
            for work in tree_leaves(result) if operator.namespace == "c10d" else ():
                if not isinstance(work, torch.Tensor):
                    torch.distributed.Work.unbox(work).wait()
            for output, values, new in zip(outputs, _tensors(result), fresh, strict=True):
                if new:
                    output.copy_(values)


def _forbidden(what):
    return mock.Mock(side_effect=RuntimeError(f"{what}, which a capture forbids"))


@contextmanager
def cuda_graphs():
    """Within it, megalm captures and replays graphs on the CPU. It yields the counts of what happened."""
    record = SimpleNamespace(captures=0, replays=0, collectives=0)
    stream = SimpleNamespace(wait_stream=lambda other: None)

    @contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        record.captures += 1
        try:
            with (
                mock.patch("mpu.tensors._can_read", lambda tensor: False),
                mock.patch.object(torch.Tensor, "tolist", _forbidden("tolist waits for the device")),
                mock.patch.object(torch, "get_rng_state", _forbidden("A generator's state is read")),
                mock.patch.object(torch, "set_rng_state", _forbidden("A generator's state is set")),
                graph,
            ):
                yield
        finally:
            graph.undo()

    stand_ins = {
        "CUDAGraph": lambda: Graph(record),
        "graph": capture,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": lambda stream: nullcontext(),
    }
    with ExitStack() as stack:
        torch_as_megalm_sees_it = SimpleNamespace(cuda=SimpleNamespace(**stand_ins, empty_cache=lambda: None))
        stack.enter_context(mock.patch("megalm.runtime.cuda_graphs.torch", torch_as_megalm_sees_it))
        stack.enter_context(mock.patch("megalm.runtime.cuda_graphs.can_capture", lambda device: True))
        stack.callback(_capture_stream.cache_clear)
        yield record


class CudaArgumentRules(TorchDispatchMode):
    """Repeats each fp8 or grouped matmul on fake CUDA tensors of the same strides, whose checks the CPU lacks."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (aten._scaled_mm, aten._grouped_mm):
            self.calls += 1
            with _disable_current_modes(), FakeTensorMode():
                on_cuda = tree_map_only(
                    torch.Tensor,
                    lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda"),
                    (args, kwargs or {}),
                )
                operator(*on_cuda[0], **on_cuda[1])
        return operator(*args, **kwargs or {})


class DeterministicCudaRules(TorchDispatchMode):
    """Refuses operators that raise on a GPU under `torch.use_deterministic_algorithms`, as in any fp32 job."""

    _REFUSED = (
        aten.median.dim,
        aten.nanmedian.dim,
        aten.histc.default,
        aten.put_.default,
        aten.nll_loss2d_forward.default,
    )

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in self._REFUSED, f"{operator} has no deterministic CUDA kernel"
        return operator(*args, **kwargs or {})


@contextmanager
def grouped_kernel():
    """Use torch's grouped matmul for bf16 on the CPU too, as an H100 does."""

    def has_kernel(device, dtype, *widths):
        return on_a_gpu(torch.device("meta"), dtype, *widths)

    on_a_gpu = mpu.has_grouped_kernel
    with (
        mock.patch("mpu.has_grouped_kernel", has_kernel),
        mock.patch("mpu.grouped.has_grouped_kernel", has_kernel),
    ):
        yield
