"""PyTorch traces as if every open size were at least 2, whatever range it was given. This finds
whether the graph still holds at 1 and at 0, where a slice such as `x[:2]` has another shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols
from torch.utils._pytree import tree_map_only

from tilewright.torch.rules import RULES
from tilewright.torch.translate import example, tensors_in


def first_failure(graph: Any, sizes: Mapping[Any, int]) -> Any:
    """The first op that gives other shapes than the graph says, or none, when these symbols have
    these sizes and the others those of the example."""
    for node in graph.nodes:
        if node.target not in RULES or torch.Tag.pointwise in node.target.tags:
            continue
        values = [*map(example, (node, *node.all_input_nodes))]
        is_affected = not sizes.keys().isdisjoint(free_symbols(values))
        if is_affected and not has_free_unbacked_symbols(values) and not _holds(node, sizes):
            return node
    return None


def _holds(node: Any, sizes: Mapping[Any, int]) -> bool:
    def number(size: Any) -> Any:
        if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
            return size
        expr = size.node.expr.subs(sizes).subs(size.node.shape_env.backed_var_to_val)
        return size.node.pytype(expr)

    def shape(x: Any) -> list[int]:
        return [*map(number, x.shape)]

    def on_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty(shape(value), dtype=value.dtype, device="meta")
        return number(value)

    try:
        arguments = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: on_meta(example(x)))
        args, options = tree_map_only(torch.device, lambda _: torch.device("meta"), arguments)
        results = node.target(*args, **options)
        return [*map(shape, tensors_in(results))] == [*map(shape, tensors_in(example(node)))]
    except (RuntimeError, IndexError, ZeroDivisionError):
        return False
