"""Chooses the order in which each tensor's axes lie in memory, over the whole program.

A convolution that mixes channels wants them last, whatever the program says. Its operand is copied
into that order, and its result is a `permute` of a tensor in that order. Each op that reads such a
result then works on that tensor instead, so the permute sinks through the program until the next
convolution, or one of the user's own permutes, cancels it. What cannot follow reads it as a view.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import DType, Function, Node, Value
from tilewright.ir.control import is_parallel
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import elementwise as ew
from tilewright.ops import sliding, views
from tilewright.ops.gather import GATHER
from tilewright.ops.generate import EMPTY, FILL
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import Reduction
from tilewright.ops.slicing import INSERT
from tilewright.ops.unfold import UNFOLD, Walk

_PER_AXIS = ("shape", "extents", "starts", "steps", "offsets")
"""The attributes that have an item for each axis."""
_WIDEST_GROUP, _SHORT_GROUP, _MANY = 64, 32, 256


def choose_layouts(function: Function) -> Function:
    """It leaves the permutes that nothing reads for `simplify` to remove."""
    if not any(_slides(node) or _gathers_pixels(node) for node in function.body.walk()):
        return function
    return _Chooser().run(function)


def stage_group_reductions(function: Function) -> Function:
    """As `choose_layouts` does after a convolution, for groups that would not fill a vector."""
    return _Stager().run(function) if any(map(_pixels, function.walk())) else function


def _pixels(node: Node) -> tuple[int, ...]:
    if not isinstance(node.op, Reduction) or _multiplies_windows(x := node.operands[0]):
        return ()
    first, sizes = _outer_first(x, node.attrs["dims"]), [*map(sym.upper_bound, x.type.extents)]
    group = math.prod(sizes[dim] for dim in node.attrs["dims"] if dim not in first)
    return first if group < _SHORT_GROUP and math.prod(sizes[dim] for dim in first) >= _MANY else ()


class _Stager(Rewriter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if is_parallel(node):
            return self.copier.rewrite(node, operands)
        if first := _pixels(node):
            operands = [self.b.emit(node.op, operands[0], dims=first)]
        return super().rewrite(node, operands)


class _Stored(NamedTuple):
    value: Value
    order: tuple[int, ...]
    """For each axis of `value`, that of the tensor which it stands for."""


def _slides(node: Node | None) -> bool:
    return node is not None and node.op is UNFOLD and "slides" in node.attrs


def _gathers_pixels(node: Node) -> bool:
    """Of an image whose channels lie last, so that each is a row."""
    table = node.operands[0].node if node.op is GATHER and node.attrs["dim"] > 1 else None
    while table and table.op is ew.CAST:
        table = table.operands[0].node
    if table is None or table.op is not views.PERMUTE:
        return False
    return bool(table.attrs["dims"][1] == table.operands[0].type.rank - 1)


def _multiplies_windows(x: Value) -> bool:
    return any(y.node and "slides" in y.node.attrs for y in (x.node.operands if x.node else ()))


def _outer_first(x: Value, dims: Sequence[int]) -> tuple[int, ...]:
    """For a reduction over pixels and a group of channels: the pixels. Reduced by themselves, they
    leave all the channels for the vectors."""
    long = x.type.long_dims()
    if len(long) < 3 or x.type.dtype is not DType.f32 or long[-1] not in dims or long[-2] in dims:
        return ()
    is_short = sym.upper_bound(x.type.extents[long[-1]]) <= _WIDEST_GROUP
    return tuple(dim for dim in long[:-2] if is_short and dim in dims)


def _is_built_here(x: Value) -> bool:
    """Whether it is a concatenation so far, which may as well be built in another order."""
    while x.node and x.node.op is INSERT:
        x = x.node.operands[0]
    return x.node is not None and x.node.op in (EMPTY, FILL)


def _is_product(x: Value, like: Value) -> bool:
    """Whether it is a matmul of that size or its epilogue, whose rows are best stored whole."""
    while x.node and x.type.same_elements(like.type):
        if not isinstance(x.node.op, ew.Elementwise):
            return x.node.op is MATMUL
        x = max(x.node.operands, key=lambda operand: sym.upper_bound(operand.type.elements))
    return False


class _Chooser(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.stored: dict[Value, _Stored] = {}

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if is_parallel(node):  # the user has tiled this
            return self.copier.rewrite(node, operands)
        made = None if node.regions or not operands else self.sunk(node, operands)
        if made is None:
            return super().rewrite(node, operands)
        made.value.name = made.value.name or node.result.name
        return [self.viewed(made)]

    def viewed(self, stored: _Stored) -> Value:
        value, order = stored
        result = views.permute(self.b, value, [*map(order.index, range(len(order)))])
        if result is not value:
            self.stored[result] = stored
        return result

    def sunk(self, node: Node, operands: list[Value]) -> _Stored | None:
        op, first = node.op, self.stored.get(operands[0])
        if op is views.PERMUTE:
            return self.permute(node, operands[0])
        if op is UNFOLD:
            return self.unfold(node, operands[0])
        if op is views.RESHAPE:
            return first and self.reshape(node, first)
        if op is GATHER:
            return first and self.gather(node, first, operands[1])
        if op is INSERT and not (first or _is_built_here(operands[0])):
            return None
        is_pointwise = isinstance(op, ew.Elementwise) or op in (views.WINDOW, views.EXPAND, INSERT)
        laid = [
            x for x in operands if x in self.stored and x.type.rank == node.results[0].type.rank
        ]
        if not laid or not (is_pointwise or isinstance(op, Reduction)):
            return None
        order = self.stored[max(laid, key=lambda x: sym.upper_bound(x.type.elements))].order
        long = node.result.type.long_dims
        moves_last = long(order)[-1:] != long(sorted(order))[-1:]
        if moves_last and any(_is_product(x, node.result) for x in operands):
            return None
        value = self.in_order(node, operands, order)
        if isinstance(op, Reduction) and 0 in operands[0].type.long_dims(node.attrs["dims"]):
            # A sum over the batch, such as a weight's gradient, is no activation.
            places = [*map(order.index, sorted(order))]
            if len(value.type.long_dims(places)) > 1:
                legs = sliding.legs_of(value.type, len(order))
                value = sliding.unfolded(self.b, value, [legs[at] for at in places])
                return _Stored(value, tuple(sorted(order)))
        return _Stored(value, order)

    def in_order(self, node: Node, operands: Sequence[Value], order: Sequence[int]) -> Value:
        """The node's work with its axes in this order."""
        attrs = dict(node.attrs)
        for key in attrs.keys() & _PER_AXIS:
            attrs[key] = tuple(attrs[key][dim] for dim in order)
        if "dims" in attrs:
            attrs["dims"] = tuple(sorted(map(order.index, attrs["dims"])))
        type = node.result.type.taking(order)
        if "type" in attrs:
            attrs["type"] = type
        last = node.result.type.long_dims(order)[-1:] if isinstance(node.op, ew.Elementwise) else []
        own = [self.operand(x, order, last) for x in operands]
        is_statistic = isinstance(node.op, Reduction) and not _multiplies_windows(node.operands[0])
        if is_statistic and (first := _outer_first(own[0], attrs["dims"])):
            own = [self.b.emit(node.op, own[0], dims=first)]
        return self.b.append(node.op, own, attrs, [type]).result

    def operand(self, x: Value, order: Sequence[int], last: Sequence[int]) -> Value:
        """`last` is the axis that its reader's vectors will run along, if there is one."""
        if not x.type.rank:
            return x
        node, added = x.node, len(order) - x.type.rank
        if node and x not in self.stored:
            if not added and _is_built_here(x):
                return self.in_order(node, node.operands, order)
            if node.op is ew.CAST and _slides(node.operands[0].node):
                return self.b.emit(
                    ew.CAST, self.operand(node.operands[0], order, last), **node.attrs
                )
            along = x.type.long_dims([dim - added for dim in last if dim >= added])
            if _slides(node) and along:  # it is read many times, so it earns a copy
                dim = node.attrs["walks"][along[0]].dim
                x = self.viewed(self.walked(node, self.with_last(node.operands[0], dim)))
        return self.permuted(x, [dim - added if dim >= added else None for dim in order])

    def permuted(self, x: Value, dims: Sequence[int | None]) -> Value:
        return views.permute(self.b, *self.behind_permutes(x, dims))

    def behind_permutes(
        self, x: Value, dims: Sequence[int | None]
    ) -> tuple[Value, Sequence[int | None]]:
        while x.node and x.node.op is views.PERMUTE:
            dims, x = views.composed(x.node.attrs["dims"], dims), x.node.operands[0]
        return x, dims

    def permute(self, node: Node, x: Value) -> _Stored | None:
        """One that leaves the last axis last needs no more sinking."""
        base, dims = self.behind_permutes(x, node.attrs["dims"])
        places: list[int] = []
        for dim in dims:  # a new axis stays next to the one before it
            places.append(max([-1, *places[-1:]]) if dim is None else dim)
        order = tuple(sorted(range(len(dims)), key=places.__getitem__))
        last = node.result.type.long_dims(order)[-1:]
        if x not in self.stored and (last != [1] or len(dims) < 3):
            return None
        if last == node.result.type.long_dims()[-1:] and last != [1]:
            order = tuple(sorted(order))
        return _Stored(views.permute(self.b, base, [dims[at] for at in order]), order)

    def with_last(self, x: Value, dim: int) -> _Stored:
        """A copy with this axis last, unless it lies so already."""
        order = (*(at for at in range(x.type.rank) if at != dim), dim)
        own = self.stored[x].order if x in self.stored else range(x.type.rank)
        value = self.permuted(x, order)
        if x.type.long_dims(own)[-1:] != x.type.long_dims(order)[-1:]:
            value = self.b.emit(ew.CAST, value, dtype=value.type.dtype)
        return _Stored(value, order)

    def unfold(self, node: Node, x: Value) -> _Stored | None:
        if "innermost" in node.attrs:
            return self.walked(node, self.with_last(x, node.attrs["innermost"]))
        return self.walked(node, self.stored[x]) if x in self.stored else None

    def walked(self, node: Node, source: _Stored) -> _Stored:
        walks = [Walk(source.order.index(dim), step) for dim, step in node.attrs["walks"]]
        order = tuple(sorted(range(len(walks)), key=lambda at: walks[at].dim))
        type = node.result.type.taking(order)
        attrs = node.attrs_for(type) | {
            "walks": tuple(walks[at] for at in order),
            "starts": tuple(node.attrs["starts"][dim] for dim in source.order),
        }
        return _Stored(self.b.append(UNFOLD, [source.value], attrs, [type]).result, order)

    def gather(self, node: Node, table: _Stored, index: Value) -> _Stored:
        """The axes of the index take the place of the gathered one."""
        dim, rank, order = node.attrs["dim"], index.type.rank, list[int]()
        for at in table.order:
            order += range(dim, dim + rank) if at == dim else [at + (rank - 1) * (at > dim)]
        attrs = {**node.attrs, "dim": table.order.index(dim)}
        type = node.result.type.taking(order)
        return _Stored(self.b.append(GATHER, [table.value, index], attrs, [type]).result, (*order,))

    def reshape(self, node: Node, source: _Stored) -> _Stored | None:
        """Each run of axes that it reshapes must lie together, and in order. A shuffle of channels
        or of pixels is a copy in any case, and that copy keeps the channels last."""
        x, place = node.operands[0], source.order.index

        def start(group: tuple[Sequence[int], Sequence[int]]) -> int:
            return min(map(place, x.type.long_dims(group[0]) or group[0]), default=-1)

        groups = sorted(node.attrs["groups"], key=start)
        before, after = (tuple(dim for group in groups for dim in group[side]) for side in (0, 1))
        is_image = len(after) > 3 and node.result.type.long_dims(after)[-1:] == [1]
        is_view = x.type.long_dims(before) == x.type.long_dims(source.order)
        if not (is_view or is_image) or len(after) != node.result.type.rank:
            return None
        type = node.result.type.taking(after)
        renamed = tuple(
            (tuple(map(before.index, olds)), tuple(map(after.index, news))) for olds, news in groups
        )
        operand = self.permuted(source.value, [*map(place, before)])
        attrs = node.attrs_for(type) | {"groups": renamed}
        return _Stored(self.b.append(views.RESHAPE, [operand], attrs, [type]).result, after)
