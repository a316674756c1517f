"""The window of each producer that one tile of a result needs."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tilewright import sym
from tilewright.ir import Node, Op, Region, Value
from tilewright.ops import norms
from tilewright.ops.conv import CONV2D
from tilewright.ops.elementwise import CAST, Elementwise
from tilewright.ops.gather import GATHER, GATHER_OR_FILL, TAKE_ALONG
from tilewright.ops.generate import FILL, IOTA
from tilewright.ops.join import CONCAT, REPEAT
from tilewright.ops.matmul import MATMUL
from tilewright.ops.ranking import ARGMAX, ARGMIN, TOPK
from tilewright.ops.reduce import Reduction
from tilewright.ops.reshard import RESHARD
from tilewright.ops.scan import CUMSUM
from tilewright.ops.views import EXPAND, PERMUTE, RESHAPE, WINDOW
from tilewright.sym import Int

_MOST_WINDOWS = 160
_ALONG_AXES = (
    *(norms.SOFTMAX, norms.LOG_SOFTMAX, norms.RMS_NORM, norms.LAYER_NORM),
    *(ARGMAX, ARGMIN, TOPK, CUMSUM, CONCAT, REPEAT, TAKE_ALONG),
)
"""They work along `dim` or `dims`, on each row by itself."""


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
class Window:
    value: Value
    labels: Labels
    node: Node | None = None
    """None if it is read from memory."""
    operands: list[Window] = field(default_factory=list)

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
    """Under broadcasting."""
    own = labels[len(labels) - value.type.rank :]
    return tuple(Axis.WHOLE if n == 1 else x for n, x in zip(value.type.shape, own, strict=True))


class Puller:
    """`order` lists each window after those that it is made from."""

    def __init__(self, region: Region, product: Node) -> None:
        self.region, self.product = region, product
        self.keys = product.operands[0].type.extents[-1]
        self.has_rows = product.result.type.shape[-2] != 1
        self.order: list[Window] = []
        self._known: dict[tuple[Value, Labels], Window] = {}

    def pull(self, value: Value, labels: Sequence[Label]) -> Window:
        key = value, _labelled(value, labels)
        if key not in self._known:
            if len(self._known) > _MOST_WINDOWS:
                raise Refused("too many ops surround it")
            if value.type.shape != value.type.extents:
                raise Refused("a tensor in it is clipped")
            self._known[key] = window = Window(*key)
            if value.node and (wanted := self._operands(value.node, window)) is not None:
                window.node = value.node
                window.operands = [*map(self.pull, value.node.operands, wanted)]
            self.order.append(window)
        return self._known[key]

    def _operands(self, node: Node, window: Window) -> Sequence[Sequence[Label]] | None:
        """The labels of each operand, or None to leave the node outside."""
        op, labels = node.op, window.labels
        has_rows = Axis.ROWS in labels or not self.has_rows
        is_square = window.has_keys and has_rows
        if op in (FILL, IOTA):
            return []
        if op in (PERMUTE, RESHAPE, EXPAND):
            return operand_labels(node, labels)
        if isinstance(op, Elementwise):
            is_own = (
                self.region.use_counts.get(node.result) == 1 and node.result in self.region.defined
            )
            is_cheap = not window.has_keys or not op.is_costly
            return operand_labels(node, labels) if is_square or (is_own and is_cheap) else None
        if op is MATMUL and (node is self.product or (is_square and _depth_is_short(node))):
            return operand_labels(node, labels, Axis.KEYS if node is self.product else Axis.WHOLE)
        if isinstance(op, Reduction) and has_rows and not window.has_keys:
            source = node.operands[0].type
            dims = [dim for dim in node.attrs["dims"] if not source.is_unit(dim)]
            if len(dims) == 1 and source.extents[dims[0]] == self.keys:
                return operand_labels(node, labels)
        return None


def operand_labels(
    node: Node, labels: Labels, summed: Label = Axis.KEYS
) -> Sequence[Sequence[Label]] | None:
    """The window of each operand that gives a window of the result, or None if that is not known.
    An operand has the last of its labels, as in broadcasting. A label that no operand gets is on an
    axis that the op computes whole. `summed` labels the axes that it sums over."""
    op, attrs = node.op, node.attrs

    def replaced(dims: Collection[int], label: Label = Axis.WHOLE) -> list[Label]:
        return [label if dim in dims else x for dim, x in enumerate(labels)]

    if op is PERMUTE:
        dims, rank = attrs["dims"], node.operands[0].type.rank
        return [[labels[dims.index(d)] if d in dims else Axis.WHOLE for d in range(rank)]]
    if op is RESHAPE:
        return _before_reshape(node, labels)
    if op in (EXPAND, RESHARD) or isinstance(op, Elementwise):
        return [labels] * len(node.operands)
    if op is MATMUL:
        return [[*labels[:-1], summed], [*labels[:-2], summed, labels[-1]]]
    if isinstance(op, Reduction):
        return [replaced(attrs["dims"], summed)]
    if op is WINDOW:
        cuts = enumerate(zip(attrs["starts"], attrs["steps"], strict=True))
        return [replaced([dim for dim, cut in cuts if cut != (0, 1)])]
    if op in (GATHER, GATHER_OR_FILL):
        return [replaced([attrs["dim"]]), [labels[attrs["dim"]]]]
    if op is CONV2D:
        whole = [[Axis.WHOLE] * x.type.rank for x in node.operands[1:]]
        return [replaced(range(1, len(labels))), *whole]
    if op in _ALONG_AXES:
        return [replaced(attrs.get("dims") or [attrs["dim"]])] * len(node.operands)
    return None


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


def axes_behind(window: Window) -> list[int | None]:
    """For a reshape, the operand's axis behind each of the window's that may be long."""
    own, behind = (_long_axes(each) for each in (window, window.operands[0]))
    return [*map(dict(zip(own, behind, strict=True)).get, range(len(window.labels)))]


def _long_axes(window: Window) -> list[int]:
    shape = window.value.type.shape
    return [dim for dim, x in enumerate(window.labels) if isinstance(x, Axis) and shape[dim] != 1]
