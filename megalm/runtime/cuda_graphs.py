"""Replaying a function as a CUDA graph, which launches all its kernels at once."""

import functools
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpu import FastPath

Inputs = Mapping[str, Tensor]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def count_hooks(model: nn.Module) -> int:
    """Count the forward and backward hooks on all submodules. A graph replay would run none of them."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return sum(len(getattr(module, kind)) for module in model.modules() for kind in kinds)


@contextmanager
def _forbid_host_sync() -> Iterator[None]:
    """Make torch raise at a host sync before CUDA sees it. CUDA would invalidate the capture beyond repair."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It announces itself as a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """Return the process's one capture stream. cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """If the collector freed an old graph during a capture, that would end the capture with an error."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    output: Tensor


class GraphedFunction:
    """Calls `function(inputs)`, and replays a CUDA graph of it once it has seen inputs of these shapes.

    A replay repeats the kernels and none of the Python. So everything that changes from call to call must be in
    `inputs`, or in a tensor that is updated in place, and `function` may neither sync with the host nor keep a
    tensor that it allocates. If the capture fails, `switch` records why, and the function runs eagerly.
    """

    def __init__(self, function: Callable[[Inputs], Tensor], switch: FastPath) -> None:
        self._function, self._switch = function, switch
        self._warm: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph] = {}

    def __call__(self, inputs: Inputs) -> Tensor:
        shapes = tuple((name, value.shape, value.dtype) for name, value in inputs.items())
        if not self._switch.enabled or self._switch.error is not None:
            self._graphs.clear()
            return self._function(inputs)
        if shapes not in self._warm:
            self._warm.add(shapes)
            return self._warm_up(inputs)
        if shapes not in self._graphs:
            if (captured := self._switch.run(lambda: self._capture(inputs), lambda: None)) is None:
                return self._function(inputs)
            self._graphs[shapes] = captured
        graph, static_inputs, output = self._graphs[shapes]
        for name, value in inputs.items():
            static_inputs[name].copy_(value)
        graph.replay()
        return output.clone()  # The graphs share their memory, so the next replay may overwrite it.

    def reset(self) -> None:
        """Forget the graphs, because the function now launches other kernels."""
        self._graphs.clear()
        self._warm.clear()

    def _warm_up(self, inputs: Inputs) -> Tensor:
        """Run eagerly on the capture stream, because compiling, autotuning and lazy set-up cannot be captured."""
        self._graphs.clear()  # Free their memory for the eager call. Each is captured again at its next use.
        torch.cuda.empty_cache()
        stream = _capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                output = self._function(inputs)
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        return output.clone()  # Allocate the result on the stream that will read it.

    def _capture(self, inputs: Inputs) -> _Graph:
        static_inputs = {name: value.clone() for name, value in inputs.items()}
        graph = torch.cuda.CUDAGraph()
        pool: Any = next((other.graph.pool() for other in self._graphs.values()), None)
        # Other threads, such as NCCL's watchdog and the checkpoint writer, may go on calling CUDA. The stream
        # context restores the current stream, which torch leaves changed if a capture fails.
        with (
            _no_garbage_collection(),
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool, _capture_stream(), capture_error_mode="thread_local"),
            _forbid_host_sync(),
        ):
            output = self._function(static_inputs)
        return _Graph(graph, static_inputs, output)
