"""An estimate of the traffic of compiled code, from the graphs that Inductor would be given.

The graphs have Inductor's decompositions and its choice of what to recompute in the backward pass. All connected
operators between the same matmuls are then taken for one kernel, which reads each input and writes each output once.
Inductor does not always fuse that much, so this is about the least that it could move.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._python_dispatch import _disable_current_modes
from traffic_counter import ALLOCATIONS, MATMULS, UNMARKED_VIEWS, Traffic, size_of


def _name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return True
    return getattr(node.target, "is_view", False) or _name(node) in UNMARKED_VIEWS


def _base(node: Node) -> Node:
    return _base(node.all_input_nodes[0]) if _is_view(node) else node


def _mutates(node: Node) -> bool:
    """A custom operator that works in place, or the copy that stands for that in a functional graph."""
    source = _base(node.all_input_nodes[-1]) if _name(node) == "copy_" else node
    return _name(source).startswith("auto_functionalized")


def _is_fusible(node: Node) -> bool:
    is_aten = getattr(node.target, "namespace", None) in ("aten", "prims")
    return is_aten and not (_is_view(node) or _mutates(node) or _name(node) in MATMULS | ALLOCATIONS)


def _kernels(graph: GraphModule) -> list[set[Node]]:
    fusible = [node for node in graph.graph.nodes if _is_fusible(node)]
    depths: dict[Node, int] = {}  # The most unfusible operators on a path to each node.
    for node in graph.graph.nodes:
        sources = map(_base, node.all_input_nodes)
        depths[node] = max((depths[own] + (not _is_fusible(own)) for own in sources), default=0)
    for node in reversed(fusible):  # What only fused code reads is computed where it is first needed.
        if (readers := list(_readers(node))) and all(map(_is_fusible, readers)):
            depths[node] = min(depths[reader] for reader in readers)
    kernel_of: dict[Node, set[Node]] = {}
    for node in fusible:
        sources = map(_base, node.all_input_nodes)
        fused = (kernel_of[own] for own in sources if own in kernel_of and depths[own] == depths[node])
        kernel = {node}.union(*fused)
        kernel_of.update(dict.fromkeys(kernel, kernel))
    return list({id(kernel): kernel for kernel in kernel_of.values()}.values())


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if _is_view(user) else [user]


def _bytes_moved(kernel: set[Node]) -> int:
    views: dict[Node, set[Node]] = defaultdict(set)
    for node in kernel:
        for source in node.all_input_nodes:
            if _base(source) not in kernel:
                views[_base(source)].add(source)
    reads = sum(
        min(size_of(base.meta.get("val")), size_of([view.meta.get("val") for view in own]))
        for base, own in views.items()
    )
    return reads + size_of([node.meta.get("val") for node in kernel if set(_readers(node)) - kernel])


class _FusedGraph(Interpreter):
    """Runs a graph. The dispatch mode sees only the operators that cannot be fused."""

    def __init__(self, graph: GraphModule, traffic: Traffic, name: str) -> None:
        super().__init__(graph)
        self._traffic, self._name = traffic, name
        self._kernel_bytes = [_bytes_moved(kernel) for kernel in _kernels(graph)]

    def run_node(self, node: Node) -> Any:
        if _mutates(node) and _name(node) != "copy_":
            self._traffic.record("addmm", 0)  # The only such operator adds a product to a gradient.
        with _disable_current_modes() if _is_fusible(node) or _mutates(node) else nullcontext():
            return super().run_node(node)

    def __call__(self, *inputs: Any) -> Any:
        for moved in self._kernel_bytes:
            self._traffic.record(self._name, moved)
        outputs = self.run(*inputs)
        self.env.clear()  # Autograd would copy a gradient to which this still referred.
        return outputs


@contextmanager
def estimated_fusion(traffic: Traffic) -> Iterator[None]:
    """Within it, `torch.compile` generates no code, and its graphs add their estimates to `traffic`."""
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    def compiler(name: str) -> Callable[..., Any]:
        return lambda graph, _: make_boxed_func(_FusedGraph(graph, traffic, name))

    backend = aot_autograd(
        fw_compiler=compiler("fused kernels, forward"),
        bw_compiler=compiler("fused kernels, backward"),
        decompositions=select_decomp_table(),
        partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
        keep_inference_input_mutations=True,
    )
    compile_with = torch.compile

    def compile(function: Any, **options: Any) -> Any:
        return compile_with(function, **options | {"backend": backend, "mode": None, "options": None})

    torch.compiler.reset()
    with mock.patch("torch.compile", compile):
        yield
