"""Spreads a scan or a sort whose axis is longer than a tile over the blocks of a chip.

A scan takes three launches: the total of each tile, a scan of those, and the tiles again. A sort
leaves a sorted run for each tile, and then merges many runs at a time: an element's place is the
sum of its ranks in all of them. A sort that keeps `k` cuts every run to `k`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.lowering.nest_tiles import tiling_of
from tilewright.backends.cuda.lowering.tile_sizes import ordered_tile
from tilewright.backends.cuda.lowering.tiles import Chip
from tilewright.ir import DType, Op
from tilewright.lower import host
from tilewright.lower.buffers import Frame
from tilewright.lower.nest import AFTER, CONSTANT, INDEX, LOAD, STORE, Access, Nest, Term
from tilewright.lower.ordered import OrderedNest, result_number
from tilewright.ops import elementwise as ew
from tilewright.ops.gather import index_dtype
from tilewright.ops.reduce import SUM
from tilewright.ops.scan import SCAN, Step
from tilewright.sym import Int

_Arm = Callable[[], list[host.Statement]]
_MOST_WALKED = 4
"""A block walks through this many tiles sooner than three launches end."""
_SHORT_ROW = 128
_FEWEST_WAYS, _OPEN_WAYS, _MOST_WAYS = 8, 32, 128
_SEARCHES = 1 << 22
"""A merge of fewer binary searches costs less than another launch."""


def spread_long_axes(program: host.HostProgram, chip: Chip) -> host.HostProgram:
    def spread(body: Sequence[host.Statement], frame: Frame, units: int) -> list[host.Statement]:
        new: list[host.Statement] = []
        for statement in body:
            if isinstance(statement, host.Compute) and isinstance(statement.nest, OrderedNest):
                is_scan = statement.nest.ordered[0].op is SCAN
                spreader = _Spreader(statement, statement.nest, frame)
                new += spreader.scan(chip, units) if is_scan else spreader.sort()
            elif isinstance(statement, host.For) and statement.frame:  # one block runs its body
                own = replace(statement.frame, slots=[*statement.frame.slots])
                new.append(statement._replace(body=spread(statement.body, own, 0), frame=own))
            else:
                new.append(host.with_blocks(statement, lambda block: spread(block, frame, units)))
        return new

    frame = replace(program.frame, slots=[*program.frame.slots])
    return program._replace(body=spread(program.body, frame, chip.units), frame=frame)


def _either(condition: Int, then: _Arm, otherwise: _Arm) -> list[host.Statement]:
    if isinstance(condition, int):
        return then() if condition else otherwise()
    return [host.If(condition, then(), otherwise())]


def _term(op: Op, *args: Term | float) -> Term:
    """A number takes the dtype of the last term."""
    dtype = [x for x in args if isinstance(x, Term)][-1].dtype
    terms = tuple(x if isinstance(x, Term) else Term(CONSTANT, dtype, value=x) for x in args)
    return Term(op, DType.bool if getattr(op, "unit", "") == "predicate" else dtype, terms)


def _load(access: Access) -> Term:
    return Term(LOAD, access.dtype, access=access)


def _key(x: Term, largest: bool) -> Term:
    """Integers in the order of the sort. Both zeros are equal, and NaN is largest."""
    if x.dtype.is_float:
        x = x.cast(DType.f32)
        size = Term(ew.REINTERPRET, DType.i32, (_term(ew.ABS, x),))
        signed = _term(ew.WHERE, _term(ew.CMP_LT, x, 0), _term(ew.NEG, size), size)
        x = _term(ew.WHERE, _term(ew.CMP_NE, x, x), DType.i32.highest, signed)
    x = x.cast(DType.i32) if x.dtype.bits < 32 else x
    return _term(ew.BIT_NOT, x) if largest else x


def _search(read: Callable[[Term], Term], count: Term, most: int, key: Term, ties: Term) -> Term:
    """How many of a sorted run's `count` keys precede `key`; with `ties`, equal ones do too.
    `read` gives the `n`th, counted from 1."""
    rank, last = Term(CONSTANT, count.dtype), _term(ew.MAXIMUM, count, 1)
    for bit in reversed(range(most.bit_length())):
        probe = _term(ew.ADD, rank, 1 << bit)
        other = read(_term(ew.MINIMUM, probe, last))
        wins_tie = _term(ew.AND, ties, _term(ew.CMP_EQ, other, key))
        precedes = _term(ew.OR, _term(ew.CMP_LT, other, key), wins_tie)
        advances = _term(ew.AND, precedes, _term(ew.CMP_LE, probe, count))
        rank = _term(ew.WHERE, advances, probe, rank)
    return rank


class _Spreader:
    def __init__(self, compute: host.Compute, nest: OrderedNest, frame: Frame) -> None:
        self.compute, self.nest, self.frame = compute, nest, frame
        self.axis, self.length = nest.axis, nest.extents[nest.axis]

    def step(self, nest: Nest, name: str = "") -> list[host.Statement]:
        compute = self.compute._replace(nest=nest)
        return [compute._replace(summary=name, result=name) if name else compute]

    def resized(self, *sizes: Int) -> tuple[Int, ...]:
        """The extents, with these loops in the place of the ordered one."""
        return (*self.nest.extents[: self.axis], *sizes, *self.nest.extents[self.axis + 1 :])

    def temporary(self, dtype: DType, extents: Sequence[Int], order: Sequence[int]) -> Access:
        """Dense, with its loops in `order`, innermost last."""
        room = [sym.static_bound(extents[axis]) for axis in order]
        strides = {axis: sym.product(room[at + 1 :]) for at, axis in enumerate(order)}
        buffer = self.frame.reserve(sym.product(room) * dtype.itemsize)
        return Access(buffer, dtype, 0, tuple(map(strides.get, range(len(extents)))))

    def cut(self, access: Access, *pitches: Int | None) -> Access:
        """With a loop for each pitch in the place of the ordered one."""
        step, axis = access.strides[self.axis], self.axis
        steps = (None if step is None or pitch is None else step * pitch for pitch in pitches)
        strides = (*access.strides[:axis], *steps, *access.strides[axis + 1 :])
        return access._replace(strides=strides, guards=())

    def position(self, *pitches: Int | None, start: Int = 0) -> Access:
        position = self.nest.ordered[0].access
        assert position is not None
        return self.cut(position, *pitches)._replace(offset=start)

    def scan(self, chip: Chip, units: int) -> list[host.Statement]:
        tiling = tiling_of(self.nest, chip)
        run = tiling.sizes[tiling.nest.reduced[0]]
        is_long = sym.less(_MOST_WALKED * run, self.length)
        leaves_idle = sym.less(tiling.count, 2 * units)
        condition = sym.minimum(is_long, leaves_idle)
        return _either(condition, lambda: self.scan_in_runs(run), lambda: self.step(self.nest))

    def scan_in_runs(self, run: int) -> list[host.Statement]:
        nest, runs, within = self.nest, sym.ceildiv(self.length, run), self.position(None, 1)
        combine, is_even = nest.attrs["combine"], sym.is_multiple(self.length, run)
        inside = () if is_even else ((self.position(run, 1), self.length),)

        def cut(access: Access) -> Access:
            return self.cut(access, run, 1)._replace(guards=inside) if access.buffer else within

        def scanned(args: Sequence[Term], position: Access | None) -> list[Term]:
            return [Term(SCAN, x.dtype, (*args,), position, at) for at, x in enumerate(args)]

        tiled = replace(nest.with_accesses(cut), extents=self.resized(runs, run))
        own, extents = scanned(tiled.ordered[0].args, within), self.resized(runs)
        totals, sums = (
            [self.temporary(x.dtype, extents, range(len(extents))) for x in own] for _ in range(2)
        )
        is_last = ((self.position(None, 1, start=1 - run), 1),)
        first = tiled.storing(
            [*zip(own, (self.cut(x, 1, 0)._replace(guards=is_last) for x in totals), strict=True)]
        )
        over_runs = scanned([*map(_load, totals)], nest.ordered[0].access)
        second = replace(nest, extents=extents).storing([*zip(over_runs, sums, strict=True)])

        def apply(step: Step, args: list[Term], source: DType) -> Term:
            return (
                Term(step.op, step.dtype, (*args,))
                if args
                else Term(CONSTANT, step.dtype, value=step.value)
            )

        previous = self.position(1, None, start=-1)
        carries = [
            _load(
                self.cut(x, 1, None)._replace(offset=-x.step(self.axis), guards=((previous, runs),))
            )
            for x in sums
        ]
        follows = _term(ew.CMP_GE, Term(INDEX, DType.i64, access=previous), 0)
        pairs = zip(combine(carries, own, apply), own, strict=True)
        results = [_term(ew.WHERE, follows, *pair) for pair in pairs]
        third = tiled.replacing({x: results[result_number(x)] for x in tiled.ordered})
        return [*self.step(first, "totals"), *self.step(second, "carries"), *self.step(third)]

    def sort(self) -> list[host.Statement]:
        """A row of an open length takes the smaller tile that holds it."""

        def within(most: int, otherwise: _Arm) -> list[host.Statement]:
            nest = replace(self.nest, extents=self.resized(sym.minimum(self.length, most)))
            return _either(sym.less_equal(self.length, most), lambda: self.step(nest), otherwise)

        run = ordered_tile(self.nest)[self.axis]
        return within(_SHORT_ROW, lambda: within(run, lambda: self.sort_in_runs(run)))

    def sort_in_runs(self, run: int) -> list[host.Statement]:
        nest, first = self.nest, self.nest.ordered[0]
        values = replace(first, dtype=first.args[0].dtype, value=0)
        positions = replace(first, dtype=DType.i64, value=1).cast(index_dtype(self.length))
        sorted_run = [_key(values, nest.attrs["largest"]), positions]
        runs = self.runs_for(sorted_run)
        attrs = {**nest.attrs, "k": sym.upper_bound(nest.attrs.get("k", self.length))}
        tiles = replace(nest, attrs=attrs).storing([*zip(sorted_run, runs, strict=True)])
        return [*self.step(tiles), *self.merges(runs, run, attrs["k"])]

    def runs_for(self, terms: Sequence[Term]) -> list[Access]:
        """A run starts where its elements did, however few it keeps."""
        order = sorted(self.nest.kept, key=lambda axis: axis == self.axis)
        return [self.temporary(term.dtype, self.nest.extents, order) for term in terms]

    def ways(self, span: int, kept: int) -> int:
        runs = -(-sym.upper_bound(self.length) // span)
        if not isinstance(self.length, int):
            return min(runs, _OPEN_WAYS)
        elements = sym.upper_bound(sym.product(self.resized(runs, kept)))
        most = min(max(_SEARCHES // max(1, elements), _FEWEST_WAYS), _MOST_WAYS)
        merges = next(n for n in range(1, runs) if most**n >= runs)
        return next(ways for ways in range(2, most + 1) if ways**merges >= runs)

    def merges(self, runs: Sequence[Access], span: int, k: int) -> list[host.Statement]:
        """`runs` has keys and positions, in runs of at most `k` that start `span` apart. The loops
        are over groups of runs, an element's own run, the run that it searches, and its place."""
        kept = min(k, span)
        ways = self.ways(span, kept)
        group, present = ways * span, sym.minimum(ways, sym.ceildiv(self.length, span))
        extents = self.resized(sym.ceildiv(self.length, group), present, present, kept)
        dtype, own = index_dtype(self.length + group), (group, span, None, 1)

        def number(*pitches: Int | None, start: Int = 0) -> Term:
            return Term(INDEX, dtype, access=self.position(*pitches, start=start))

        def taken(access: Access | None, at: Term) -> Term:
            assert access is not None
            row = self.cut(access, None, None, None, None)
            return Term(LOAD, access.dtype, (at,), row, access.step(self.axis))

        exists = ((self.position(*own), self.length),)
        key, position = (_load(self.cut(x, *own)._replace(guards=exists)) for x in runs)
        count = _term(ew.MINIMUM, number(-group, None, -span, None, start=self.length), kept)
        before, lead = number(group, None, span, None, start=-1), number(None, 1, -1, None)
        before = _term(ew.WHERE, _term(ew.CMP_GT, count, 0), before, -1)
        is_earlier, is_own = (_term(compare, lead, 0) for compare in (ew.CMP_GT, ew.CMP_EQ))
        ranks = _search(
            lambda n: taken(runs[0], _term(ew.ADD, before, n)), count, kept, key, is_earlier
        )
        rank = _term(SUM, _term(ew.WHERE, is_own, number(None, None, None, 1), ranks))
        is_real = _term(ew.CMP_LT, number(*own, start=-self.length), 0)

        def merge(stores: Sequence[tuple[Term, Access]], limit: Int) -> list[host.Statement]:
            is_kept = _term(ew.CMP_LT, rank, number(None, None, None, None, start=limit))
            place = _term(ew.WHERE, _term(ew.AND, is_real, is_kept), rank, -1)
            root = None
            for term, access in stores:
                term = Term(AFTER, term.dtype, (root, term)) if root else term
                out = self.cut(access, group, None, None, None)
                root = Term(STORE, term.dtype, (term, place), out, access.step(self.axis))
            assert root is not None
            return self.step(Nest(extents, (self.axis + 2,), root, out), "merge")

        def into_results() -> list[host.Statement]:
            source = self.nest.ordered[0].args[0].access
            results = taken(source, position), position.cast(DType.i64)
            stores = [(results[result_number(x)], out) for x, out in self.nest.stores]
            return merge(stores, self.nest.attrs.get("k", self.length))

        def into_runs() -> list[host.Statement]:
            longer = self.runs_for([key, position])
            stores = [*zip((key, position), longer, strict=True)]
            return [*merge(stores, min(k, group)), *self.merges(longer, group, k)]

        return _either(sym.less_equal(self.length, group), into_results, into_runs)
