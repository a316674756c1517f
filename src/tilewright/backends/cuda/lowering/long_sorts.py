"""A long sort on the whole chip.

It leaves a sorted run for each tile, and then merges many runs at a time: an element's place is the
sum of its ranks in all of them. A sort that keeps `k` cuts every run to `k`, and if that is few, it
first filters the row at the speed of memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.lowering.long_axes import Arm, LongAxis, either, load_of, term_of
from tilewright.backends.cuda.lowering.tile_sizes import ordered_tile
from tilewright.backends.cuda.lowering.tiles import Chip
from tilewright.backends.cuda.lowering.tilings import tiling_of
from tilewright.ir import DType
from tilewright.layout.threads import WARP
from tilewright.lower import host
from tilewright.lower.nest import AFTER, CONSTANT, INDEX, STORE, Access, Nest, Term
from tilewright.lower.ordered import OrderedNest, result_number
from tilewright.ops import elementwise as ew
from tilewright.ops.gather import index_dtype
from tilewright.ops.reduce import MIN, SUM
from tilewright.sym import Int

_SHORT_ROW = 128
_FEWEST_WAYS, _OPEN_WAYS, _MOST_WAYS = 8, 32, 128
_SEARCHES = 1 << 22
"""A merge of fewer binary searches costs less than another launch."""
_CANDIDATES = 4096
"""The most that pass a filter. One block sorts them."""


def _key(x: Term, largest: bool) -> Term:
    """Integers in the order of the sort. Both zeros are equal, and NaN is largest."""
    if x.dtype.is_float:
        x = x.cast(DType.f32)
        size = Term(ew.REINTERPRET, DType.i32, (term_of(ew.ABS, x),))
        signed = term_of(ew.WHERE, term_of(ew.CMP_LT, x, 0), term_of(ew.NEG, size), size)
        x = term_of(ew.WHERE, term_of(ew.CMP_NE, x, x), DType.i32.highest, signed)
    x = x.cast(DType.i32) if x.dtype.bits < 32 else x
    return term_of(ew.BIT_NOT, x) if largest else x


def _search(read: Callable[[Term], Term], count: Term, most: int, key: Term, ties: Term) -> Term:
    """How many of a sorted run's `count` keys precede `key`; with `ties`, equal ones do too.
    `read` gives the `n`th, counted from 1."""
    rank, last = Term(CONSTANT, count.dtype), term_of(ew.MAXIMUM, count, 1)
    for bit in reversed(range(most.bit_length())):
        probe = term_of(ew.ADD, rank, 1 << bit)
        other = read(term_of(ew.MINIMUM, probe, last))
        wins_tie = term_of(ew.AND, ties, term_of(ew.CMP_EQ, other, key))
        precedes = term_of(ew.OR, term_of(ew.CMP_LT, other, key), wins_tie)
        advances = term_of(ew.AND, precedes, term_of(ew.CMP_LE, probe, count))
        rank = term_of(ew.WHERE, advances, probe, rank)
    return rank


class LongSort(LongAxis):
    def statements(self, chip: Chip, units: int) -> list[host.Statement]:
        """A row of an open length takes the smaller tile that holds it."""

        def within(most: int, otherwise: Arm) -> list[host.Statement]:
            nest = replace(self.nest, extents=self.resized(sym.minimum(self.length, most)))
            return either(sym.less_equal(self.length, most), lambda: self.step(nest), otherwise)

        run = ordered_tile(self.nest)[self.axis]
        k = sym.upper_bound(self.nest.attrs.get("k", self.length))
        group = max(WARP, -(-sym.upper_bound(self.length) // (WARP * _CANDIDATES)) * WARP)
        is_large = sym.less(2 * units, tiling_of(self.nest, chip).count)
        filters = is_large if k * group <= _CANDIDATES else 0

        def long() -> list[host.Statement]:
            return either(
                filters, lambda: self.filtered(group, k), lambda: self.sort_in_runs(run, k)
            )

        return within(_SHORT_ROW, lambda: within(run, long))

    def filtered(self, group: int, k: int) -> list[host.Statement]:
        """The first `k` lie in the `k` groups of neighbours whose own first ones come first."""
        nest, source, axis = self.nest, self.nest.ordered[0].args[0].access, self.axis
        assert source is not None
        dtype, groups = index_dtype(self.length + group), sym.ceildiv(self.length, group)
        count, length = (
            sym.minimum(k, groups),
            Term(INDEX, dtype, access=self.position(None, start=self.length)),
        )

        def key(x: Term, is_real: Term) -> Term:
            own = _key(x, nest.attrs["largest"])
            return term_of(ew.WHERE, is_real, own, own.dtype.highest)

        def rising(keys: Term, length: Int, **attrs: Int) -> tuple[OrderedNest, Term, Term]:
            first = replace(nest.ordered[0], args=(keys,), dtype=keys.dtype, value=0)
            sort = replace(nest, extents=self.resized(length), attrs={"largest": False, **attrs})
            return sort, first, replace(first, dtype=DType.i64, value=1).cast(dtype)

        exists = ((self.position(group, 1), self.length),)
        beyond = Term(INDEX, dtype, access=self.position(group, 1, start=-self.length))
        keys = key(
            load_of(self.cut(source, group, 1)._replace(guards=exists)),
            term_of(ew.CMP_LT, beyond, 0),
        )
        firsts, best, chosen = (
            self.row_of(*x) for x in ((keys.dtype, groups), (dtype, count), (dtype, count))
        )
        minima = Nest(
            self.resized(groups, group), (axis + 1,), term_of(MIN, keys), self.cut(firsts, 1, None)
        )
        ranked, _, ranks = rising(load_of(firsts), groups, k=count)
        in_place, numbers, _ = rising(load_of(best), count)

        def position(candidate: Term) -> Term:
            start = term_of(
                ew.MUL, self.taken(chosen, term_of(ew.FLOOR_DIV, candidate, group)), group
            )
            return term_of(ew.ADD, start, term_of(ew.MOD, candidate, group))

        at = position(Term(INDEX, dtype, access=self.position(1)))
        x = self.taken(source, term_of(ew.MINIMUM, at, term_of(ew.SUB, length, 1)))
        last, _, winners = rising(
            key(x, term_of(ew.CMP_LT, at, length)), count * group, k=nest.attrs["k"]
        )
        return [
            *self.step(minima, "minima"),
            *self.step(ranked.storing([(ranks, best)]), "groups"),
            *self.step(in_place.storing([(numbers, chosen)]), "groups"),
            *self.step(last.storing(self.results(position(winners)))),
        ]

    def results(self, position: Term, loops: int = 1) -> list[tuple[Term, Access]]:
        values = self.taken(self.nest.ordered[0].args[0].access, position, loops)
        found = values, position.cast(DType.i64)
        return [(found[result_number(term)], out) for term, out in self.nest.stores]

    def sort_in_runs(self, run: int, k: int) -> list[host.Statement]:
        nest, first = self.nest, self.nest.ordered[0]
        values = replace(first, dtype=first.args[0].dtype, value=0)
        positions = replace(first, dtype=DType.i64, value=1).cast(index_dtype(self.length))
        sorted_run = [_key(values, nest.attrs["largest"]), positions]
        runs = [self.row_of(term.dtype, self.length) for term in sorted_run]
        tiles = replace(nest, attrs={**nest.attrs, "k": k}).storing(
            [*zip(sorted_run, runs, strict=True)]
        )
        return [*self.step(tiles), *self.merges(runs, run, k)]

    def row_of(self, dtype: DType, length: Int) -> Access:
        order = sorted(self.nest.kept, key=lambda axis: axis == self.axis)
        return self.temporary(dtype, self.resized(length), order)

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

        exists = ((self.position(*own), self.length),)
        key, position = (load_of(self.cut(x, *own)._replace(guards=exists)) for x in runs)
        count = term_of(ew.MINIMUM, number(-group, None, -span, None, start=self.length), kept)
        before, lead = number(group, None, span, None, start=-1), number(None, 1, -1, None)
        before = term_of(ew.WHERE, term_of(ew.CMP_GT, count, 0), before, -1)
        is_earlier, is_own = (term_of(compare, lead, 0) for compare in (ew.CMP_GT, ew.CMP_EQ))
        ranks = _search(
            lambda n: self.taken(runs[0], term_of(ew.ADD, before, n), 4),
            count,
            kept,
            key,
            is_earlier,
        )
        rank = term_of(SUM, term_of(ew.WHERE, is_own, number(None, None, None, 1), ranks))
        is_real = term_of(ew.CMP_LT, number(*own, start=-self.length), 0)

        def merge(stores: Sequence[tuple[Term, Access]], limit: Int) -> list[host.Statement]:
            is_kept = term_of(ew.CMP_LT, rank, number(None, None, None, None, start=limit))
            place = term_of(ew.WHERE, term_of(ew.AND, is_real, is_kept), rank, -1)
            root = None
            for term, access in stores:
                term = Term(AFTER, term.dtype, (root, term)) if root else term
                out = self.cut(access, group, None, None, None)
                root = Term(STORE, term.dtype, (term, place), out, access.step(self.axis))
            assert root is not None
            return self.step(Nest(extents, (self.axis + 2,), root, out), "merge")

        def into_results() -> list[host.Statement]:
            return merge(self.results(position, 4), self.nest.attrs.get("k", self.length))

        def into_runs() -> list[host.Statement]:
            longer = [self.row_of(run.dtype, self.length) for run in runs]
            stores = [*zip((key, position), longer, strict=True)]
            return [*merge(stores, min(k, group)), *self.merges(longer, group, k)]

        return either(sym.less_equal(self.length, group), into_results, into_runs)
