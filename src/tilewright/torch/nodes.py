"""Edits an ATen graph, whose nodes have their fake values."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.torch.translate import example


def add_before(place: Any, op: Any, *args: Any, **options: Any) -> Any:
    """A new node, with the line and the module of `place`."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(op, args, options)
    values, named = torch.fx.node.map_arg((args, options), example)
    node.meta = {**place.meta, "val": op(*values, **named)}
    node.meta.pop("tensor_meta", None)
    return node


def replace(node: Any, other: Any) -> None:
    """A result keeps its node, since PyTorch knows which results alias which."""
    node.replace_all_uses_with(other, lambda user: user.op != "output")
    if not node.users:
        node.graph.erase_node(node)
