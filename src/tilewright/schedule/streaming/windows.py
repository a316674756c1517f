"""The window of each producer that one tile of a result needs."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tilewright import sym
from tilewright.ir import Node, Op, Region, Value
from tilewright.ops.elementwise import CAST, Elementwise
from tilewright.ops.generate import FILL, IOTA
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import Reduction, reduced_dims
from tilewright.ops.views import EXPAND, PERMUTE, RESHAPE
from tilewright.sym import Int

_MOST_WINDOWS = 160


class Axis(enum.Enum):
    ROWS = "a block of the result's rows"
    KEYS = "a block of the axis that the outer product sums over"
    WHOLE = "all of it"


Label: TypeAlias = "Axis | Int"
"""A number stands for the one element at that index."""
Labels: TypeAlias = "tuple[Label, ...]"


class Refused(Exception):
    """Why a product cannot be streamed."""


@dataclass(eq=False)
class Slice:
    value: Value
    labels: Labels
    node: Node | None = None
    """None if it is read from memory."""
    operands: list[Slice] = field(default_factory=list)

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def constant(self) -> object:
        """The number that fills it, before any cast, or None."""
        if self.op and (self.op.is_view or self.op is CAST):
            return self.operands[0].constant
        return self.node.attrs["value"] if self.node and self.op is FILL else None

    @property
    def has_keys(self) -> bool:
        return Axis.KEYS in self.labels

    @property
    def sums_keys(self) -> bool:
        return not self.has_keys and any(operand.has_keys for operand in self.operands)


def _labelled(value: Value, labels: Sequence[Label]) -> Labels:
    return tuple(Axis.WHOLE if n == 1 else x for n, x in zip(value.type.shape, labels, strict=True))


class Puller:
    """`order` lists each window after those that it is made from."""

    def __init__(self, region: Region, product: Node) -> None:
        self.region, self.product = region, product
        self.keys = product.operands[0].type.extents[-1]
        self.has_rows = product.result.type.shape[-2] != 1
        self.order: list[Slice] = []
        self._known: dict[tuple[Value, Labels], Slice] = {}

    def pull(self, value: Value, labels: Sequence[Label]) -> Slice:
        key = value, _labelled(value, labels)
        if key not in self._known:
            if len(self._known) > _MOST_WINDOWS:
                raise Refused("too many ops surround it")
            if value.type.shape != value.type.extents:
                raise Refused("a tensor in it is clipped")
            self._known[key] = window = Slice(*key)
            if value.node and (wanted := self._operands(value.node, window)) is not None:
                window.node = value.node
                window.operands = [*map(self.pull, value.node.operands, wanted)]
            self.order.append(window)
        return self._known[key]

    def _operands(self, node: Node, window: Slice) -> Sequence[Sequence[Label]] | None:
        """The labels of each operand, or None to leave the node outside."""
        if node.op is RESHAPE:
            return _before_reshape(node, window.labels)
        if self._recomputes(node, window) and (maps := node.op.indexing(node)):
            summed = Axis.WHOLE if node.op is MATMUL and node is not self.product else Axis.KEYS
            return maps.pull((*window.labels, summed), Axis.WHOLE)
        return [] if node.op in (FILL, IOTA) else None

    def _recomputes(self, node: Node, window: Slice) -> bool:
        op, has_rows = node.op, Axis.ROWS in window.labels or not self.has_rows
        is_square = window.has_keys and has_rows
        if isinstance(op, Elementwise):
            is_own = (
                self.region.use_counts.get(node.result) == 1 and node.result in self.region.defined
            )
            return is_square or (is_own and (not window.has_keys or not op.is_costly))
        if op is MATMUL:
            return node is self.product or (is_square and _depth_is_short(node))
        if isinstance(op, Reduction) and has_rows and not window.has_keys:
            return [node.operands[0].type.extents[d] for d in reduced_dims(node)] == [self.keys]
        return op in (PERMUTE, EXPAND)


WIDEST = 256
"""The longest axis that a tile holds whole."""


def _depth_is_short(matmul: Node) -> bool:
    return sym.upper_bound(matmul.operands[0].type.shape[-1]) <= WIDEST


def _before_reshape(node: Node, labels: Labels) -> list[list[Label]] | None:
    source, result = node.operands[0].type, node.result.type
    before: list[Label] = [Axis.WHOLE] * source.rank
    for sources, targets in node.attrs["groups"]:
        olds, news = (
            [d for d in dims if not t.is_unit(d)]
            for t, dims in ((source, sources), (result, targets))
        )
        if len(olds) == len(news) == 1:
            before[olds[0]] = labels[news[0]]
            continue
        index: Int = 0
        for dim in news:
            if isinstance(label := labels[dim], Axis):
                return None
            index = index * result.shape[dim] + label
        for dim in reversed(olds):
            before[dim], index = (
                sym.mod(index, source.shape[dim]),
                sym.floordiv(index, source.shape[dim]),
            )
    return [before]


def axes_behind(window: Slice) -> list[int | None]:
    """For a reshape, the operand's axis behind each of the window's that may be long."""
    own, behind = (_long_axes(each) for each in (window, window.operands[0]))
    return [*map(dict(zip(own, behind, strict=True)).get, range(len(window.labels)))]


def _long_axes(window: Slice) -> list[int]:
    shape = window.value.type.shape
    return [dim for dim, x in enumerate(window.labels) if isinstance(x, Axis) and shape[dim] != 1]
