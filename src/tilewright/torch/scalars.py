"""Arithmetic on sizes that stays in PyTorch. If it waited for a segment, it would end that one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from tilewright import sym
from tilewright.frontend.dims import EntryDims
from tilewright.ir.graph import reachable
from tilewright.torch.translate import example, tensors_in, tensors_of
from tilewright.torch.types import Declined, SymSizes


def sizes_from_inputs(graph: Any) -> None:
    """Computes the size of a tensor from the graph's integer inputs, and not from the tensor."""
    inputs = {
        size.node.expr: node
        for node in graph.find_nodes(op="placeholder")
        if isinstance(size := example(node), torch.SymInt)
    }
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        sizes = SymSizes(EntryDims({}).lookup)
        with contextlib.suppress(Declined):
            size = sizes.size(example(node))
            if node.args[0].op != "placeholder" and sizes.symbols.keys() <= inputs.keys():
                node.target = _formula(size, [*sizes.symbols.values()])
                node.args = tuple(map(inputs.__getitem__, sizes.symbols))


def _formula(expression: sym.Int, variables: list[Any]) -> Callable[..., int]:
    def size(*values: int) -> int:
        return sym.evaluate(expression, dict(zip(variables, values, strict=True)))

    return size


def boxed_floats(graph: Any) -> set[Any]:
    """The ops on Python floats that Dynamo has boxed as `float64` tensors, and those that lead to
    them from sizes alone."""
    boxed, of_sizes = set(), set()
    for node in graph.nodes:
        tensors = tensors_of(node) if node.op == "call_function" else []
        if tensors and all(x.ndim == 0 for x in tensors):
            if any(x.dtype is torch.float64 for x in tensors):
                boxed.add(node)
            if all(x in of_sizes for x in node.all_input_nodes if tensors_in(example(x))):
                of_sizes.add(node)
    return reachable(boxed, lambda node: of_sizes.intersection(node.all_input_nodes))
