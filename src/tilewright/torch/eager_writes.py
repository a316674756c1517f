"""Where an update of an input stays in PyTorch, has it run in place as it does in eager."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from tilewright.torch.partition import COPY
from tilewright.torch.strides import readers

_aten = torch.ops.aten


def _through(view: Any) -> Callable[..., Any]:
    def write(x: Any, source: Any, *args: Any, **options: Any) -> Any:
        view(x, *args, **options).copy_(source)
        return x

    return write


_IN_PLACE = {
    _aten.select_scatter.default: _through(_aten.select.int),
    _aten.slice_scatter.default: _through(_aten.slice.Tensor),
    _aten.index_put.default: _aten.index_put_.default,
    _aten.scatter.src: _aten.scatter_.src,
    _aten.scatter.value: _aten.scatter_.value,
    _aten.scatter_add.default: _aten.scatter_add_.default,
    _aten.scatter_reduce.two: _aten.scatter_reduce_.two,
    _aten.index_reduce.default: _aten.index_reduce_.default,
}


def _copy_of_view(view: Any, source: Any, *_: Any) -> Any:
    """`aten.copy` clones all of the view's storage."""
    return torch.empty_like(view).copy_(source)


def drop_whole_slices(graph: Any) -> None:
    """A `:` on an axis of open size is a slice, so `x[:, i] = row` puts all of `x` back."""
    whole = (0, sys.maxsize)
    for node in graph.nodes:
        if node.target is _aten.slice.Tensor and node.args[2:] == whole:
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        elif node.target is _aten.slice_scatter.default and node.args[3:] == whole:
            x, update = node.args[:2]
            if update.target in _IN_PLACE and update.args[0] is x and len(update.users) == 1:
                node.replace_all_uses_with(update)
                graph.erase_node(node)


def write_in_place(graph: Any) -> None:
    """Takes a graph in the order in which it runs."""
    for copy in graph.find_nodes(op="call_function", target=COPY):
        target, node = copy.args[:2]
        updates = []
        while node.target in _IN_PLACE and _is_last_reader(node, copy):
            updates.append(node)
            node = node.args[0]
        if node is target and all(reader.op != "output" for reader in readers(copy.args[1])):
            for update in updates:
                update.target = _IN_PLACE[update.target]
                if getattr(update.args[1], "target", None) is _aten.copy.default:
                    update.args[1].target = _copy_of_view


def _is_last_reader(update: Any, copy: Any) -> bool:
    """Whether nothing reads its first operand after it starts, its other operands included."""
    others = [reader for reader in readers(update.args[0]) if reader is not copy]
    is_read_twice = update.args[0] in torch.utils._pytree.tree_leaves(update.args[1:])
    return others.count(update) == 1 and not is_read_twice and max(others) is update
