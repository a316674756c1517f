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
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import elementwise as ew
from tilewright.ops import gather, views
from tilewright.ops.composite import repeat
from tilewright.ops.generate import EMPTY, fill, positions
from tilewright.ops.reduce import SUM
from tilewright.ops.scatter import SCATTER, Scatter, added, summed_in, zero
from tilewright.schedule.expand import expand
from tilewright.sym import Int

SMALL_TABLE = 1 << 16
OWNED_WIDTH = 64
"""A slice of this many elements repays finding an owner for it."""
_MOST_PARTS, _LEAST_PART = 32, 1 << 16


def order_scatters(function: Function) -> Function:
    return ScatterResolver().run(function)


class _Checker(Rewriter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is SCATTER:
            return [Scatter.of(node, operands).with_checks(self.b).emit(self.b)]
        return super().rewrite(node, operands)


class ScatterResolver(Rewriter):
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
            return [self.resolved(scatter)]
        outer, self.in_grid = self.in_grid, self.in_grid or bool(node.attrs.get("parallel"))
        results = super().rewrite(node, operands)
        self.in_grid = outer
        return results

    def resolved(self, scatter: Scatter) -> Value:
        dtype, scatter = scatter.target.type.dtype, scatter._replace(atomic=False)
        if not (scatter.combine and scatter.dims):
            return scatter.emit(self.b)
        in_parts = functools.partial(self.by_sums, add=self.in_parts)
        if dtype.is_float and dtype.bits < 32:
            return in_parts(scatter)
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


def count(scatter: Scatter) -> Int:
    """Of its slices."""
    return scatter.indices[0].type.extents[0]


def space(scatter: Scatter) -> Int:
    """The positions that its indices can name."""
    return sym.product(scatter.limits)


def width(scatter: Scatter) -> Int:
    """The elements of a slice."""
    return scatter.update.type.resized(scatter.dims[0], 1, 1).elements
