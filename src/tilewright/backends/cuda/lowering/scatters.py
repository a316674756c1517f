"""Leaves only scatters whose slices may land in any order, with the same result in every run.

- One that replaces keeps the last slice for each position. Comparing the indices in pairs finds
  those, or for many, an atomic maximum.
- Integers are added by atomics, on several copies if the tensor is small. So are `atomic` floats.
- Wide slices of floats have a block for each position, which adds that position's slices in order.
- Other floats become fixed-point numbers for integer atomics, whose sum has no rounding to reorder.

Within one block, floats are added slice by slice.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import DType, Function, TensorType, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import gather, views
from tilewright.ops.composite import repeat
from tilewright.ops.generate import EMPTY, fill
from tilewright.ops.reduce import MAX, SUM, Reduction
from tilewright.ops.scatter import Scatter, zero
from tilewright.schedule.scatters import (
    OWNED_WIDTH,
    SMALL_TABLE,
    ScatterResolver,
    count,
    space,
    width,
)
from tilewright.sym import Int

_FEW, _MOST_OWNED = 64, 1 << 15
_CHEAP_PAIRS, _PAIRS_PER_ELEMENT = 1 << 22, 16
"""Comparing this many indices takes about as long as a launch, and as moving one element."""
_COMPARED_AT_ONCE = 16


def parallelize_scatters(function: Function) -> Function:
    return _Parallelizer().run(function)


class _Parallelizer(ScatterResolver):
    goes_by_position = False

    def resolved(self, scatter: Scatter) -> Value:
        b, dtype = self.b, scatter.target.type.dtype
        if not scatter.combine:
            last = self.last(scatter)
            return self.only(scatter, ew.CMP_EQ(b, last, self.numbers(last))).emit(b)
        if scatter.atomic or dtype.is_integer:
            if dtype.bits < 32 or self.copies(scatter) > 1:
                return self.by_sums(scatter, self.atomically)
            return scatter._replace(atomic=True).emit(b)
        if self.in_grid:
            return self.by_sums(scatter, self.in_turn) if dtype.bits < 32 else self.in_turn(scatter)
        terms, each = count(scatter), width(scatter)
        most = sym.less_equal(OWNED_WIDTH, each) * sym.minimum(_MOST_OWNED, 32 * each)
        is_owned = sym.less_equal(terms, sym.maximum(_FEW, most))
        return self.either(
            is_owned, scatter, self.by_owners, lambda x: self.by_sums(x, self.in_fixed_point)
        )

    def both_ways(self, x: Value) -> tuple[Value, Value]:
        """A vector as a column, and as a row."""
        return views.permute(self.b, x, [0, None]), views.permute(self.b, x, [None, 0])

    def last(self, scatter: Scatter) -> Value:
        b, terms = self.b, sym.upper_bound(count(scatter))
        if terms**2 > _CHEAP_PAIRS + _PAIRS_PER_ELEMENT * sym.lower_bound(space(scatter)):
            return super().last(scatter)
        numbers = self.numbers(scatter.indices[0])
        column, row = zip(*map(self.both_ways, scatter.indices), strict=True)
        keys = self.keys(scatter._replace(indices=column))

        def among(places: Value, *indices: Value) -> Value:
            others = self.keys(scatter._replace(indices=indices, checked=False))
            is_same = ew.AND(b, ew.CMP_EQ(b, keys, others), ew.CMP_GE(b, keys, 0))
            return MAX(b, ew.where(b, is_same, places, -1), 1)

        def step(at: Int, last: Value) -> Sequence[Value]:
            start, size = at * _COMPARED_AT_ONCE, _COMPARED_AT_ONCE
            run = (self.part(x, x.type.rank - 1, start, size) for x in (numbers, *row))
            return [ew.MAXIMUM(b, last, among(*run))]

        if self.in_grid:  # all the pairs would be the block's largest tile
            trips = sym.ceildiv(count(scatter), _COMPARED_AT_ONCE)
            return repeat(b, trips, [fill(b, numbers.type.unplaced(), -1)], step)[0]
        return among(numbers, *row)

    def last_table(self, keys: Value, table: TensorType) -> Value:
        start = Scatter.along(0, fill(self.b, table, -1), keys, self.numbers(keys), checked=False)
        return start._replace(combine=ew.MAXIMUM, atomic=True).emit(self.b)

    def copies(self, scatter: Scatter) -> int:
        """Atomics on one address take turns, so a small tensor is worth having many times."""
        if self.in_grid or len(scatter.dims) != 1:
            return 1
        size, terms = (max(1, sym.upper_bound(x)) for x in (space(scatter), count(scatter)))
        most = min(
            SMALL_TABLE // max(1, size * sym.upper_bound(width(scatter))), terms // (_FEW * size)
        )
        return most if most >= 8 else 1

    def atomically(self, scatter: Scatter, merge: Reduction = SUM) -> Value:
        """Its target holds zeros."""
        b, scatter = self.b, scatter._replace(combine=merge.combine, atomic=True)
        if (copies := self.copies(scatter)) == 1:
            return scatter.emit(b)
        type, (index,), (dim,) = scatter.target.type, scatter.indices, scatter.dims
        like = type.taking([*range(dim), None, *range(dim, type.rank)]).resized(dim, copies, copies)
        update = views.permute(
            b, scatter.update, [*range(dim + 1), None, *range(dim + 1, type.rank)]
        )
        turn = ew.ADD(b, self.numbers(index), int(merge is MAX))  # one for both would be stored
        indices = ew.MOD(b, turn, copies), index
        whole = (0,) * like.rank, (1,) * like.rank
        spread = Scatter(fill(b, like, zero(type.dtype)), update, indices, (dim, dim + 1), *whole)
        spread = spread._replace(combine=merge.combine, atomic=True, checked=scatter.checked)
        return merge(b, spread.emit(b), dim)

    def in_fixed_point(self, scatter: Scatter) -> Value:
        """Each element's terms are scaled by the largest of them, to as many bits as let all of
        them be summed in 64. Where one is not finite, two halves count the infinities instead."""
        b, x, (index,), (dim,) = self.b, scatter.update, scatter.indices, scatter.dims
        bits = 60 - min(sym.upper_bound(count(scatter)).bit_length(), 32)

        def total(terms: Value, merge: Reduction) -> Value:
            like = TensorType(
                terms.type.dtype, scatter.target.type.shape, scatter.target.type.extents
            )
            own = scatter._replace(update=terms, checked=scatter.checked and merge is MAX)
            return self.atomically(own._replace(target=fill(b, like, 0)), merge)

        def power_of_two(exponent: Value) -> Value:
            normal = ew.SHIFT_LEFT(b, ew.clamp(b, exponent, 1, 253), 23)
            return ew.REINTERPRET(b, normal, dtype=DType.f32)

        largest = total(
            ew.SHIFT_RIGHT(b, ew.REINTERPRET(b, ew.ABS(b, x), dtype=DType.i32), 23), MAX
        )
        own = b.emit(gather.GATHER_OR_FILL, largest, index, dim=dim, fill=0)
        scaled = ew.MUL(b, ew.MUL(b, x, power_of_two(ew.SUB(b, 254, own))), 2.0**bits)
        rising, falling = (
            ew.cast(b, ew.NOT(b, compare(b, x, end)), DType.i64)
            for compare, end in ((ew.CMP_LT, math.inf), (ew.CMP_GT, -math.inf))
        )
        counts = ew.ADD(b, rising, ew.SHIFT_LEFT(b, falling, 32))
        sums = total(
            ew.where(b, ew.CMP_GE(b, own, 255), counts, ew.cast(b, scaled, DType.i64)), SUM
        )
        finite = ew.MUL(
            b, ew.MUL(b, ew.cast(b, sums, DType.f32), 2.0**-bits), power_of_two(largest)
        )
        rising, falling = (
            ew.where(b, ew.CMP_NE(b, shift(b, sums, 32), 0), math.inf, 0.0)
            for shift in (ew.SHIFT_LEFT, ew.SHIFT_RIGHT)
        )
        finite = ew.where(b, ew.CMP_EQ(b, sums, 0), -0.0, finite)
        return ew.where(b, ew.CMP_GE(b, largest, 255), ew.SUB(b, rising, falling), finite)

    def in_turn(self, scatter: Scatter) -> Value:
        def step(at: Int, target: Value) -> Sequence[Value]:
            return [self.one_slice(scatter._replace(target=target), at).emit(self.b)]

        return repeat(self.b, count(scatter), [scatter.target], step)[0]

    def runs(self, scatter: Scatter) -> tuple[Value, Value, Value]:
        """By comparing the indices in pairs. The first slice for a position owns it."""
        b, keys, terms = self.b, self.keys(scatter), count(scatter)
        (own, other), (own_at, other_at) = self.both_ways(keys), self.both_ways(self.numbers(keys))
        dtype = own_at.type.dtype
        is_before = ew.CMP_LT(
            b, other, ew.ADD(b, own, ew.cast(b, ew.CMP_GT(b, own_at, other_at), keys.type.dtype))
        )
        ranks, numbers = SUM(b, ew.cast(b, is_before, dtype), 1), self.numbers(keys)
        order = Scatter.along(0, b.emit(EMPTY, type=numbers.type), ranks, numbers, checked=False)
        in_order = order._replace(unique=True).emit(b)
        weights = ew.where(
            b, ew.CMP_LT(b, other_at, own_at), *(ew.adapt(b, n, dtype) for n in (-terms, 1))
        )
        lengths = SUM(b, ew.where(b, ew.CMP_NE(b, own, other), 0, weights), 1)
        lengths = ew.where(b, ew.CMP_LT(b, keys, 0), 0, ew.MAXIMUM(b, lengths, 0))

        return ranks, lengths, in_order
