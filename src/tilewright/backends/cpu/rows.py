"""A kernel whose vectors run along a reduced loop. A unit of work is one row.

Each group of reductions takes one pass over the row, which stays in cache from pass to pass. A
costly value that a later pass needs again is kept in scratch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tilewright import sym
from tilewright.backends.cpu import spelling, sweep
from tilewright.backends.cpu.body import FULL, Body, KernelText
from tilewright.backends.cpu.choices import SweepChoices
from tilewright.backends.cpu.costs import is_costly
from tilewright.backends.cpu.sweep import Accumulator
from tilewright.lower.nest import LOAD, STORE, Nest, Term

_F32_RUN = 1 << 14
"""A longer sum moves into f64 after each run of this many elements."""


def _worth_keeping(nest: Nest, roots: Sequence[Sequence[Term]]) -> dict[Term, int]:
    """The costly terms that several passes need, each with the first of those passes."""
    heavy: set[Term] = set()
    for term in nest.terms:
        along_row = not nest.axes[term].isdisjoint(nest.reduced)
        is_dear = is_costly(term) or not heavy.isdisjoint(term.args)
        if along_row and is_dear and term.op is not STORE:
            heavy.add(term)
    first: dict[Term, int] = {}
    kept: dict[Term, int] = {}
    for at, terms in enumerate(roots):
        pending = [term for term in terms if term in heavy]
        while pending:
            term = pending.pop()
            if term not in first:
                first[term] = at
                pending += [arg for arg in term.args if arg in heavy]
            elif first[term] < at and term.dtype.is_float:
                kept[term] = first[term]
    return kept


class RowKernel:
    def __init__(self, body: Body, choices: SweepChoices) -> None:
        self.body, self.nest, self.choices = body, body.nest, choices
        self.axis = body.vector_axis
        self.others = [axis for axis in self.nest.reduced if axis != self.axis]
        self.length = body.extent(self.axis)
        self.padded = f"tw_ceildiv({self.length}, {FULL}) * {FULL}"

    def write(self) -> KernelText:
        body, nest = self.body, self.nest
        groups = sweep.passes(nest)
        stores_row = not nest.out.axes.isdisjoint(nest.reduced)
        roots = [[term.args[0] for term in group] for group in groups] + [[nest.root]] * stores_row
        kept = {} if self.others else _worth_keeping(nest, roots)
        rows = {term: f"kept{at}" for at, term in enumerate(kept)}
        for at, row in enumerate(rows.values()):
            body.add(f"float *const {row} = (float *)scratch + {at} * {self.padded};")
        with body.units(nest.kept):
            for at, group in enumerate(groups):
                own = {term: row for term, row in rows.items() if kept[term] == at}
                self.reduce(group, own, looks_ahead=at > 0 and bool(own))
                body.end_pass()
                for term, row in own.items():
                    body.overrides[term] = functools.partial(self.slot, row)
            if stores_row:
                with sweep.loops(body, self.others):
                    self.along_row(lambda _: self.store(not kept))
            else:
                body.store()
        scratch = f"{4 * len(rows)} * {self.padded}" if rows else "0"
        return sweep.launch(body, self.choices, [*map(body.extent, nest.kept)], scratch)

    def slot(self, row: str) -> str:
        return f"*(tw_vf *)({row} + {self.body.index(self.axis)})"

    def store(self, looks_ahead: bool) -> None:
        self.body.store()
        if looks_ahead:
            self.prefetch()

    def prefetch(self) -> None:
        """Fetches the next row while this one, which is in cache by now, is worked on."""
        body, nest = self.body, self.nest
        for axis in nest.kept[-1:]:
            for term in nest.terms:
                access = term.access if term.op is LOAD and not term.args else None
                if access and access.strides[self.axis] == 1 and axis in access.axes:
                    ahead = body.position(access, {axis: f"(i{axis} + 1)"})
                    body.add(f"__builtin_prefetch({ahead}, 0, 2);")

    def reduce(self, group: Sequence[Term], keep: dict[Term, str], looks_ahead: bool) -> None:
        body, nest = self.body, self.nest
        totals = [Accumulator(body, term) for term in group]
        is_long = sym.upper_bound(nest.extents[self.axis]) >= self.choices.ways * body.isa.lanes
        ways = self.choices.ways if is_long and not keep and len(nest.terms) <= 16 else 1
        ways = min(ways, 2) if any(is_costly(x) for term in group for x in term.walk()) else ways
        if ways < self.choices.ways:
            body.unmet["accumulators"] = f"the kernel's other work leaves registers for {ways}"
        wide = [total for total in totals if total.rounds and sweep.most_summed(nest) > _F32_RUN]
        for total in totals:
            names = ", ".join(f"{total.name}_{way} = {total.identity}" for way in range(ways))
            body.add(f"{total.type} {names};")
        body.add(*(f"tw_vd {total.name}_wide = {{0}};" for total in wide))

        def accumulate(way: int) -> None:
            for total in totals:
                name = f"{total.name}_{way}"
                merged = total.combine(name, total.element())
                if body.lanes != FULL:
                    merged = spelling.select(total.dtype, f"tw_first({body.lanes})", merged, name)
                body.add(f"{name} = {merged};")
            for term, row in keep.items():
                body.add(f"{self.slot(row)} = {body.value(term)};")
            if looks_ahead:
                self.prefetch()

        with sweep.loops(body, self.others):
            self.along_row(accumulate, ways, wide)
        for total in totals:
            self.merge_lanes(total, ways, total in wide)

    def along_row(
        self, emit: Callable[[int], None], ways: int = 1, wide: Sequence[Accumulator] = ()
    ) -> None:
        """A long row goes in runs, between which `wide` sums move into f64 and the kernel polls."""
        body, is_long = self.body, sweep.most_summed(self.nest) > sweep.LONG_UNIT
        if not (wide or is_long):
            sweep.vectors(body, "0", self.length, emit, ways)
            return
        with body.block(f"for (int64_t run = 0; run < {self.length}; run += {_F32_RUN})"):
            body.add(f"const int64_t run_end = tw_min(run + {_F32_RUN}, {self.length});")
            if is_long:
                sweep.poll(body, "run_end - run")
            sweep.vectors(body, "run", "run_end", emit, ways)
            for total in wide:
                parts = [f"{total.name}_{way}" for way in range(ways)]
                body.add(
                    f"{total.name}_wide += tw_convert({' + '.join(parts)}, tw_vd);",
                    f"{' = '.join(parts)} = {total.identity};",
                )

    def merge_lanes(self, total: Accumulator, ways: int, is_wide: bool) -> None:
        """Leaves the whole row's value in every lane."""
        body, name = self.body, total.name
        first = f"tw_convert({name}_wide, tw_vf)" if is_wide else f"{name}_0"
        body.add(f"{total.type} {name} = {first};")
        others = [] if is_wide else [f"{name}_{way}" for way in range(1, ways)]
        distances = (1 << power for power in range(body.isa.lanes.bit_length() - 1))
        others += [f"tw_shuffle({name}, {name}, tw_partner, {distance})" for distance in distances]
        for other in others:
            merged = total.combine(name, "other")
            body.add(f"{{ const {total.type} other = {other}; {name} = {merged}; }}")
        body.overrides[total.term] = lambda: total.result(name)
