"""Settles what a scatter does about repeated positions, for a back end that keeps their order.

Such a back end needs only two things: narrow floats are summed in f32 first, and many terms for a
small tensor are summed in parts. One that keeps no order overrides `resolved`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.ir import BRANCH, DType, Function, Node, TensorType, Value
from tilewright.ir.control import is_parallel
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import elementwise as ew
from tilewright.ops import gather, views
from tilewright.ops.composite import repeat
from tilewright.ops.generate import EMPTY, fill, positions
from tilewright.ops.ranking import sort
from tilewright.ops.reduce import SUM
from tilewright.ops.scatter import SCATTER, Scatter, added, summed_in, zero
from tilewright.schedule.expand import expand
from tilewright.sym import Int

SMALL_TABLE = 1 << 16
OWNED_WIDTH = 64
"""A slice of this many elements repays finding an owner for it."""
_MOST_PARTS, _LEAST_PART = 32, 1 << 16
_OWNED_TILE, _WIDE_SUM = 2048, 256


def order_scatters(function: Function) -> Function:
    return ScatterResolver().run(function)


class _Checker(Rewriter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is SCATTER:
            return [Scatter.of(node, operands).with_checks(self.b).emit(self.b)]
        return super().rewrite(node, operands)


class ScatterResolver(Rewriter):
    goes_by_position = True
    """Owners run in the order of their positions, so that a core writes a range of the tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.in_grid = False

    def run(self, function: Function) -> Function:
        has_scatter = any(node.op is SCATTER for node in function.walk())
        return expand(_Checker().run(super().run(function))) if has_scatter else function

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is SCATTER:
            scatter = Scatter.of(node, operands)
            is_atomic = scatter.atomic and scatter.target.type.dtype.bits >= 32
            if scatter.unique or not (scatter.dims or is_atomic):
                return [scatter._replace(unique=True, atomic=False).emit(self.b)]
            if not scatter.atomic and sym.proves_le(count(scatter), 1):
                return [scatter._replace(unique=True).emit(self.b)]
            if scatter.combine is ew.MAXIMUM:  # of integers, so in any order
                return [scatter._replace(atomic=True).emit(self.b)]
            return [self.resolved(scatter)]
        outer, self.in_grid = self.in_grid, self.in_grid or is_parallel(node)
        results = super().rewrite(node, operands)
        self.in_grid = outer
        return results

    def resolved(self, scatter: Scatter) -> Value:
        dtype, scatter = scatter.target.type.dtype, scatter._replace(atomic=False)
        if not (scatter.combine and scatter.dims):
            return scatter.emit(self.b)
        in_parts = functools.partial(self.by_sums, add=self.in_parts)
        if dtype.is_float and dtype.bits < 32:
            is_wide = not self.in_grid and sym.lower_bound(width(scatter)) >= _WIDE_SUM
            return self.by_owners(scatter) if is_wide else in_parts(scatter)
        return self.either(
            sym.less(1, self.parts(scatter)), scatter, in_parts, lambda x: x.emit(self.b)
        )

    def either(self, holds: Int, scatter: Scatter, *ways: Callable[[Scatter], Value]) -> Value:
        """The first way at the sizes where it `holds`, and else the second."""
        if isinstance(holds, int) or not sym.is_static(holds):
            return ways[holds != 1](scatter)
        arms = []
        for way in ways:
            with self.b.region([Value(scatter.target.type)]) as scope:
                arms.append(scope.close([way(scatter._replace(target=scope.params[0]))]))
        target = scatter.target
        return self.b.append(BRANCH, [target], {"condition": holds}, [target.type], arms).result

    def keys(self, scatter: Scatter) -> Value:
        """One number for each position, and -1 for a slice that is dropped. It checks them."""
        b, keys, inside = self.b, None, None
        for index, limit in zip(scatter.with_checks(b).indices, scatter.limits, strict=True):
            wide = ew.as_dtype(b, index, DType.i64)
            own = ew.AND(b, ew.CMP_GE(b, wide, 0), ew.CMP_LT(b, wide, limit))
            keys = ew.ADD(b, ew.MUL(b, keys, limit), wide) if keys else wide
            inside = ew.AND(b, inside, own) if inside else own
        assert keys and inside
        return ew.cast(b, ew.where(b, inside, keys, -1), gather.index_dtype(space(scatter)))

    def numbers(self, vector: Value) -> Value:
        return positions(self.b, vector.type, 0, gather.index_dtype(vector.type.extents[0]))

    def last_table(self, keys: Value, table: TensorType) -> Value:
        """For each of the keys, where it last occurs."""
        empty = self.b.emit(EMPTY, type=table)
        return Scatter.along(0, empty, keys, self.numbers(keys), checked=False).emit(self.b)

    def last(self, scatter: Scatter) -> Value:
        """For each slice, the number of the last that has its position; -1 if it is dropped."""
        keys = self.keys(scatter)
        table = TensorType.whole(self.numbers(keys).type.dtype, [space(scatter)])
        table = replace(table, shape=(sym.static_bound(table.shape[0]),))
        return self.b.emit(
            gather.GATHER_OR_FILL, self.last_table(keys, table), keys, dim=0, fill=-1
        )

    def only(self, scatter: Scatter, kept: Value) -> Scatter:
        """Without the other slices. Those that are `kept` repeat no position."""
        first = ew.where(self.b, kept, ew.as_dtype(self.b, scatter.indices[0], DType.i64), -1)
        indices = (first, *scatter.indices[1:])
        return scatter._replace(indices=indices, unique=True, atomic=False, checked=False)

    def by_sums(self, scatter: Scatter, add: Callable[[Scatter], Value]) -> Value:
        """Has `add` sum the slices into zeros of 32 bits or more, and adds each sum once. Unless
        the table is small, a sum takes the place of its last term."""
        b, dim, target = self.b, scatter.dims[0], scatter.target.type
        update = ew.as_dtype(b, scatter.update, summed_in(target.dtype))
        size, terms = space(scatter), count(scatter)
        is_small = sym.upper_bound(size * width(scatter)) <= min(
            SMALL_TABLE, sym.upper_bound(update.type.elements)
        )
        if len(scatter.dims) == 1 and (is_small or sym.proves_le(size, terms)):
            slots, like = scatter.indices[0], update.type.resized(dim, target.shape[dim], size)
            rest = scatter._replace(indices=(), dims=(), unique=True, atomic=False)
        else:
            slots, like = self.last(scatter), update.type
            rest = self.only(scatter, ew.CMP_EQ(b, slots, self.numbers(slots)))
        zeros = fill(b, like.unplaced(), zero(like.dtype))
        sums = add(Scatter.along(dim, zeros, slots, update, combine=ew.ADD, checked=rest.checked))
        is_whole = sums.type.extents == target.extents and set(scatter.steps) == {1}
        if is_whole and not (rest.dims or self.in_grid):
            return added(b, scatter.target, sums)
        return rest._replace(
            update=sums if target.dtype.is_float else ew.as_dtype(b, sums, target.dtype)
        ).emit(b)

    def parts(self, scatter: Scatter) -> Int:
        """Threads share wide slices by their positions, and need no parts."""
        if self.in_grid or sym.upper_bound(width(scatter)) >= OWNED_WIDTH:
            return 1
        parts = sym.floordiv(count(scatter), sym.maximum(_LEAST_PART, 16 * space(scatter)))
        return sym.maximum(1, sym.minimum(_MOST_PARTS, parts))

    def in_parts(self, scatter: Scatter) -> Value:
        b, (dim,), (index,) = self.b, scatter.dims, scatter.indices
        if sym.upper_bound(parts := self.parts(scatter)) <= 1:
            return scatter.emit(b)
        type, run = scatter.target.type, sym.ceildiv(count(scatter), parts)

        def add(part: Int, copies: Value) -> Sequence[Value]:
            length = sym.maximum(0, sym.minimum(run, count(scatter) - part * run))

            def own(x: Value, dim: int) -> Value:
                starts = [part * run * (at == dim) for at in range(x.type.rank)]
                return views.window(
                    b, x, x.type.resized(dim, sym.static_bound(run), length), starts
                )

            update = views.pad_rank(b, own(scatter.update, dim), copies.type.rank)
            each = Scatter.along(
                dim + 1, copies, own(index, 0), update, combine=ew.ADD, checked=scatter.checked
            )
            return [each._replace(offsets=(part, *scatter.offsets)).emit(b)]

        copies = fill(
            b,
            type.padded(type.rank + 1).resized(0, sym.static_bound(parts), parts),
            zero(type.dtype),
        )
        return SUM(b, repeat(b, parts, [copies], add, "part", parallel=True)[0], 0)

    def part(self, x: Value, dim: int, start: Int, size: int) -> Value:
        """Up to `size` elements along an axis."""
        extent = sym.minimum(size, x.type.extents[dim] - start) if size > 1 else 1
        starts = [start if at == dim else 0 for at in range(x.type.rank)]
        return views.window(self.b, x, x.type.resized(dim, size, extent), starts)

    def one_slice(self, scatter: Scatter, at: Int) -> Scatter:
        return scatter._replace(
            update=self.part(scatter.update, scatter.dims[0], at, 1),
            indices=tuple(self.part(index, 0, at, 1) for index in scatter.indices),
            unique=True,
        )

    def runs(self, scatter: Scatter) -> tuple[Value, Value, Value]:
        """In the order of their positions, the slices for one position are a run, which one of
        them owns. Gives each owner's start and length, with 0 for the others, and that order."""
        b, keys = self.b, self.keys(scatter)
        numbers = self.numbers(keys)
        in_order = ew.as_dtype(b, sort(b, keys)[1], numbers.type.dtype)
        inverse = Scatter.along(0, b.emit(EMPTY, type=numbers.type), in_order, numbers)
        ranks = inverse._replace(unique=True, checked=False).emit(b)
        last = self.last(scatter._replace(checked=False))
        ones = fill(b, numbers.type, 1)
        counts = Scatter.along(0, fill(b, numbers.type, 0), last, ones, combine=ew.ADD)
        lengths = counts._replace(checked=False).emit(b)
        ranks = ew.SUB(b, ranks, ew.MAXIMUM(b, ew.SUB(b, lengths, 1), 0))
        return ranks, lengths, in_order

    def by_owners(self, scatter: Scatter) -> Value:
        """A unit adds all the slices for one position in order, and stores their sum once."""
        b, terms, dim = self.b, count(scatter), scatter.dims[0]
        ranks, lengths, in_order = self.runs(scatter)

        def scalar(vector: Value, at: Int) -> Value:
            return views.permute(b, self.part(vector, 0, at, 1), ())

        def block(first: Int, tile: Scatter) -> Value:
            length = b.read_index(scalar(lengths, first), 0, terms)

            rank = b.read_index(scalar(ranks, first), 0, terms - 1)

            def step(at: Int, total: Value) -> Sequence[Value]:
                place = b.read_index(
                    scalar(in_order, sym.minimum(rank + at, terms - 1)), 0, terms - 1
                )
                return [ew.ADD(b, total, ew.widened(b, self.part(tile.update, dim, place, 1)))]

            def add(_: Int, target: Value) -> Sequence[Value]:
                head = self.one_slice(tile._replace(target=target, checked=False), first)
                start = fill(b, replace(head.update.type, dtype=DType.f32), zero(DType.f32))
                (total,) = repeat(b, length, [start], step)
                return [head._replace(update=total).emit(b)]

            def alone(_: Int, target: Value) -> Sequence[Value]:
                return [self.one_slice(tile._replace(target=target, checked=False), first).emit(b)]

            (target,) = repeat(b, sym.equal(length, 1), [tile.target], alone)
            # A run costs no more than its slices would alone, so the analysis counts those.
            return repeat(b, sym.less(1, length), [target], add, mean_trips=0)[0]

        def owner(first: Int, target: Value) -> Sequence[Value]:
            if self.goes_by_position:
                first = b.read_index(scalar(in_order, first), 0, terms - 1)
            rest = [at for at in range(target.type.rank) if at not in scatter.dims]
            return [self.in_tiles(scatter._replace(target=target), rest, lambda x: block(first, x))]

        return repeat(b, terms, [scatter.target], owner, "slice", parallel=True)[0]

    def in_tiles(
        self, scatter: Scatter, dims: Sequence[int], block: Callable[[Scatter], Value]
    ) -> Value:
        """A grid over these axes of the update."""
        if not dims:
            return block(scatter)
        dim, extents = dims[0], scatter.update.type.extents
        inner = max(1, sym.upper_bound(sym.product(extents[at] for at in dims[1:])))
        size = max(1, min(_OWNED_TILE // inner, sym.upper_bound(extents[dim])))

        def tile(at: Int, target: Value) -> Sequence[Value]:
            offsets = [*scatter.offsets]
            offsets[dim] += at * size * scatter.steps[dim]
            update = self.part(scatter.update, dim, at * size, size)
            own = scatter._replace(target=target, update=update, offsets=tuple(offsets))
            return [self.in_tiles(own, dims[1:], block)]

        tiles = sym.ceildiv(extents[dim], size)
        return repeat(self.b, tiles, [scatter.target], tile, "tile", parallel=True)[0]


def count(scatter: Scatter) -> Int:
    """Of its slices."""
    return scatter.indices[0].type.extents[0]


def space(scatter: Scatter) -> Int:
    """The positions that its indices can name."""
    return sym.product(scatter.limits)


def width(scatter: Scatter) -> Int:
    """The elements of a slice."""
    return scatter.update.type.resized(scatter.dims[0], 1, 1).elements
