"""Compiled code takes and gives row-major arrays. A tensor that PyTorch lays out in another order
crosses as a permuted view of one, so neither side copies it and it keeps eager's strides. An
input with gaps or repeats crosses as its span: the vector from its first element to its last."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target is _UNSAFE_VIEW or getattr(node.target, "is_view", False)


def readers(node: Any) -> Iterator[Any]:
    """The nodes that read or rename its memory."""
    for user in node.users:
        yield user
        if is_view(user):
            yield from readers(user)


def dense_order(tensor: Any) -> tuple[int, ...] | None:
    """The axes from outermost to innermost, or None if elements repeat or have gaps between."""
    units = [dim for dim, size in enumerate(tensor.shape) if statically_known_true(size == 1)]
    left = [dim for dim in range(tensor.ndim) if dim not in units]
    if any(statically_known_true(size == 0) for size in tensor.shape):
        return tuple(range(tensor.ndim))
    order: list[int] = []
    reach = 1
    while left:
        fitting = [dim for dim in left if statically_known_true(tensor.stride(dim) == reach)]
        if not fitting:
            return None
        left.remove(inner := fitting[-1])
        order.insert(0, inner)
        reach = reach * tensor.shape[inner]
    for dim in units:
        order.insert(dim, dim)
    return tuple(order)


def order_of(tensor: Any) -> tuple[int, ...] | None:
    """The order in which a tensor crosses, or None if it does so as it is."""
    order = dense_order(tensor) if isinstance(tensor, torch.Tensor) else None
    return None if order is None or order == tuple(sorted(order)) else order


def inverse(order: Sequence[int]) -> list[int]:
    return [*map(order.index, range(len(order)))]
