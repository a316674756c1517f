"""Emits the tiles of windows, and the loops that carry them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tilewright import sym
from tilewright.ir import Builder, TensorType, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.composite import carried
from tilewright.ops.gather import GATHER
from tilewright.ops.generate import EMPTY, FILL, IOTA
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import Reduction
from tilewright.ops.slicing import INSERT
from tilewright.schedule.tiling.labels import Block, LoopIndex, axis_along, start_of
from tilewright.schedule.tiling.windows import Slice
from tilewright.sym import Int, Var, VarKind
from tilewright.sym.sums import Range

Tile: TypeAlias = dict[Slice, Value]
Placed: TypeAlias = tuple[Value, Sequence[Int]]
"""A tile, and its offsets in the tensor that it is a part of."""


def over_grid(
    b: Builder, grid: Sequence[Var], types: Sequence[TensorType], body: Callable[[], list[Placed]]
) -> Sequence[Value]:
    """Tensors made of the tiles that `body` gives, in parallel loops."""

    def nest(loops: Sequence[Var], targets: Sequence[Value]) -> Sequence[Value]:
        if not loops:
            pairs = zip(targets, body(), strict=True)
            return [b.emit(INSERT, target, x, offsets=tuple(at)) for target, (x, at) in pairs]
        over = Range(loops[0], 0, loops[0].hi + 1)
        return carried(b, over, targets, lambda own: nest(loops[1:], own), parallel=True)

    loops = [var for var in grid if var.hi != 0] or [coordinate(1)]
    return nest(loops, [b.emit(EMPTY, type=type) for type in types])


def coordinate(count: Int, name: str = "block") -> Var:
    return Var(name, 0, count - 1, VarKind.COORDINATE)


def own(var: Var) -> Int:
    """A coordinate's value. One that has a single value gets no loop."""
    return 0 if var.hi == 0 else var


class TileMaker:
    def __init__(
        self,
        b: Builder,
        new: Mapping[Value, Value],
        order: Sequence[Slice],
        sizes: dict[Var, int],
        turns: bool,
    ) -> None:
        self.b, self.new, self.order, self.sizes = b, new, order, sizes
        self.turns = turns
        """Whether to make a product anew, in place of transposing it."""
        self.at: dict[Var, Int] = {}
        """The position of each loop, and the value of each index."""
        self.ends: dict[Var, Int] = {}
        """Where a loop's blocks end, if that is before its last element."""
        self._sliced = {x.operands[0] for x in order if x.op is views.WINDOW}
        self._turned: dict[tuple[Value, tuple[int | None, ...]], Value] = {}

    def box(self, window: Slice) -> tuple[list[Int], TensorType]:
        type = window.value.type
        for dim, label in enumerate(window.labels):
            if isinstance(label, Block):
                size, loop = self.sizes[label.loop], label.loop
                end = sym.minimum(loop.length, self.ends.get(loop, loop.length))
                valid = sym.minimum(size, end - self.at[loop])
                type = type.resized(dim, size // label.per, sym.floordiv(valid, label.per))
            elif label is not None:
                type = type.resized(dim, 1, 1)
        return [sym.substitute(start_of(label), self.at) for label in window.labels], type

    def strip(self, window: Slice, loop: LoopIndex) -> tuple[list[Int], TensorType]:
        """The box of all of a window's steps along one loop."""
        dim, type = axis_along(loop, window.labels), window.value.type
        assert dim is not None
        for at, label in enumerate(window.labels):
            type = (
                type if label is None else type.resized(at, *[loop.length if at == dim else 1] * 2)
            )
        return [sym.substitute(start_of(x), {**self.at, loop: 0}) for x in window.labels], type

    def within(self, window: Slice, loop: LoopIndex) -> tuple[Int, ...]:
        """Where the present step lies in that strip."""
        dim = axis_along(loop, window.labels)
        return tuple(self.at[loop] if at == dim else 0 for at in range(len(window.labels)))

    def fill(self, tile: Tile, windows: Iterable[Slice]) -> Tile:
        for window in windows:
            tile[window] = self.make(window, tile)
        return tile

    def make(self, window: Slice, tile: Tile) -> Value:
        result = self._deep_product(window, tile) if window.over else self._made(window, tile)
        if window.index:
            scalar = views.permute(self.b, result, ())
            self.at[window.index] = self.b.read_index(scalar, 0, window.index.hi)
        return result

    def _made(self, window: Slice, tile: Tile) -> Value:
        b, node, (starts, type) = self.b, window.node, self.box(window)
        if node is None:
            marks = {"resident": True} if window in self._sliced else {}
            return views.window(b, self.new[window.value], type, starts, None, **marks)
        b.span, attrs = node.span, node.attrs_for(type)
        operands = [tile[operand] for operand in window.operands]
        if node.op is IOTA:
            attrs["start"] += starts[0] * attrs["step"]
        elif node.op is views.EXPAND:
            return views.expand(b, operands[0], type)
        elif node.op is views.PERMUTE:
            return self.turned(operands[0], attrs["dims"])
        elif node.op is views.RESHAPE and window.whole_sizes() == window.operands[0].whole_sizes():
            return self._renamed(operands[0], type)
        elif node.op is GATHER:
            table, index = operands
            if not window.operands[1].index:
                long = index.type.long_dims() or [0]
                table = b.emit(GATHER, table, views.permute(b, index, long), **attrs)
            return self._renamed(table, type)
        if isinstance(node.op, Reduction):
            result = node.op.over(b, operands[0], attrs["dims"])
        else:
            result = b.emit_all(node.op, *operands, **attrs)[node.results.index(window.value)]
        result.name = result.name or window.value.name
        return result

    def _renamed(self, x: Value, like: TensorType) -> Value:
        """With its axes of one element elsewhere."""
        behind = dict(zip(like.long_dims(), x.type.long_dims(), strict=True))
        return views.permute(self.b, x, [*map(behind.get, range(like.rank))])

    def _deep_product(self, window: Slice, tile: Tile) -> Value:
        """In a loop of its own along its depth."""
        b, depth, node = self.b, window.over, window.node
        assert depth is not None and node is not None
        step, type = self.sizes[depth], self.box(window)[1]
        self.at[depth] = var = Var("depth", 0, depth.hi, VarKind.LOOP, multiple_of=step)
        inside = [each for each in self.order if depth in each.loops]

        def trip(before: Sequence[Value]) -> list[Value]:
            parts = self.fill(dict(tile), inside)
            b.span, dtype = node.span, before[0].type.dtype
            part = b.emit(MATMUL, *(parts[x] for x in window.operands), dtype=dtype)
            return [ew.ADD(b, before[0], part)]

        b.span = node.span
        zeros = b.emit(FILL, type=replace(type, dtype=type.dtype.wide), value=0)
        (total,) = carried(b, Range(var, 0, depth.length, step), [zeros], trip)
        return ew.as_dtype(b, total, type.dtype)

    def turned(self, x: Value, dims: Sequence[int | None]) -> Value:
        """A permutation. In place of transposing what comes of a product, it makes the transposed
        product, which moves no element."""
        b, node, dims = self.b, x.node, tuple(dims)
        long = [dim for dim in dims if dim is not None and not x.type.is_unit(dim)]
        if node and node.op is views.PERMUTE:
            return self.turned(node.operands[0], views.composed(node.attrs["dims"], dims))
        passes = (
            self.turns
            and node
            and (isinstance(node.op, ew.Elementwise) or node.op in (MATMUL, views.EXPAND))
        )
        if long == sorted(long) or not passes or node not in b.scope.nodes:
            return views.permute(b, x, dims)
        if (x, dims) not in self._turned:
            assert node is not None
            rank, span = x.type.rank, b.span
            operands = [views.pad_rank(b, operand, rank) for operand in node.operands]
            b.span = node.span
            if node.op is MATMUL:
                swap = (*range(rank - 2), rank - 1, rank - 2)
                product = b.emit(
                    MATMUL, *(self.turned(y, swap) for y in operands[::-1]), **node.attrs
                )
                made = views.permute(b, product, views.composed(swap, dims))
            elif node.op is views.EXPAND:
                made = views.expand(b, self.turned(operands[0], dims), x.type.taking(dims))
            else:
                made = b.emit(node.op, *(self.turned(y, dims) for y in operands), **node.attrs)
            made.name, self._turned[x, dims], b.span = made.name or x.name, made, span
        return self._turned[x, dims]
