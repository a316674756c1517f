"""A long scan in three launches: the total of each tile, a scan of those, and the tiles again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.lowering.long_axes import LongAxis, either, load_of, term_of
from tilewright.backends.cuda.lowering.tiles import Chip
from tilewright.backends.cuda.lowering.tilings import tiling_of
from tilewright.ir import DType
from tilewright.lower import host
from tilewright.lower.nest import CONSTANT, INDEX, Access, Term
from tilewright.lower.ordered import result_number
from tilewright.ops import elementwise as ew
from tilewright.ops.scan import SCAN, Step

_MOST_WALKED = 4
"""A block walks through this many tiles sooner than three launches end."""


class LongScan(LongAxis):
    def statements(self, chip: Chip, units: int) -> list[host.Statement]:
        tiling = tiling_of(self.nest, chip)
        run = tiling.sizes[tiling.nest.reduced[0]]
        is_long = sym.less(_MOST_WALKED * run, self.length)
        leaves_idle = sym.less(tiling.count, 2 * units)
        condition = sym.minimum(is_long, leaves_idle)
        return either(condition, lambda: self.scan_in_runs(run), lambda: self.step(self.nest))

    def scan_in_runs(self, run: int) -> list[host.Statement]:
        nest, runs, within = self.nest, sym.ceildiv(self.length, run), self.position(None, 1)
        combine, is_even = nest.attrs["combine"], sym.is_multiple(self.length, run)
        inside = () if is_even else ((self.position(run, 1), self.length),)

        def cut(access: Access) -> Access:
            is_guarded = access.buffer and self.axis in access.axes
            return self.cut(access, run, 1)._replace(guards=inside if is_guarded else ())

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
        over_runs = scanned([*map(load_of, totals)], nest.ordered[0].access)
        second = replace(nest, extents=extents).storing([*zip(over_runs, sums, strict=True)])

        def apply(step: Step, args: list[Term], source: DType) -> Term:
            return (
                Term(step.op, step.dtype, (*args,))
                if args
                else Term(CONSTANT, step.dtype, value=step.value)
            )

        previous = self.position(1, None, start=-1)
        carries = [
            load_of(
                self.cut(x, 1, None)._replace(offset=-x.step(self.axis), guards=((previous, runs),))
            )
            for x in sums
        ]
        follows = term_of(ew.CMP_GE, Term(INDEX, DType.i64, access=previous), 0)
        pairs = zip(combine(carries, own, apply), own, strict=True)
        results = [term_of(ew.WHERE, follows, *pair) for pair in pairs]
        third = tiled.replacing({x: results[result_number(x)] for x in tiled.ordered})
        return [*self.step(first, "totals"), *self.step(second, "carries"), *self.step(third)]
