"""A kernel whose vectors run along a reduced loop. A unit of work is one row.

Each group of reductions takes one pass over the row, which stays in cache from pass to pass. A
costly value that a later pass needs again is kept in scratch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cpu import spelling, sweep
from tilewright.backends.cpu.body import FULL, Body, KernelText
from tilewright.backends.cpu.choices import SweepChoices
from tilewright.backends.cpu.costs import is_costly
from tilewright.backends.cpu.isa import LINE_BYTES
from tilewright.backends.cpu.loads import load
from tilewright.backends.cpu.ordered import RowScan
from tilewright.backends.cpu.sweep import Accumulator
from tilewright.lower.nest import LOAD, Access, Nest, Partial, Store, Term
from tilewright.lower.ordered import OrderedNest
from tilewright.lower.sweeps import Sweep, row_stores, sweeps
from tilewright.ops.scan import SCAN

_LIGHT_PASS = 13
_F32_RUN = 1 << 14
"""A longer sum moves into f64 after each run of this many elements."""


def _worth_keeping(nest: Nest, roots: Sequence[Sequence[Term]]) -> dict[Term, int]:
    """The costly terms that several passes need, each with the first of those passes."""
    heavy: set[Term] = set()
    read_back = {term for each in sweeps(nest)[:-1] for term, _ in each.stores}
    for term in nest.terms:
        along_row = not nest.axes[term].isdisjoint(nest.reduced)
        is_dear = is_costly(term) or term.op is SCAN or not heavy.isdisjoint(term.args)
        if along_row and is_dear and term not in read_back:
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

    @property
    def widens(self) -> str:
        """Whether this call's sums are long enough to move into f64."""
        return f"{self.body.points(self.nest.reduced)} > {_F32_RUN}"

    def write(self) -> KernelText:
        body, nest, passes = self.body, self.nest, sweeps(self.nest)
        kept = {} if self.others else _worth_keeping(nest, [each.roots for each in passes])
        rows = {term: f"kept{at}" for at, term in enumerate(kept)}
        for at, row in enumerate(rows.values()):
            body.add(f"float *const {row} = (float *)scratch + {at} * {self.padded};")
        keeps_late = any(at > 0 for at in kept.values())
        with self.rows_of_part() if nest.dealt else body.units(nest.kept):
            for at, each in enumerate(passes):
                own = {term: row for term, row in rows.items() if kept[term] == at}
                is_last = at == len(passes) - 1 and not kept
                self.sweep(each, own, at > 0 and (bool(own) if keeps_late else is_last))
                body.read_back([x for x in each.stores if not isinstance(x[0].op, Partial)])
                for term, row in own.items():
                    body.overrides[term] = functools.partial(self.slot, row)
            body.store(row_stores(nest))
        scratch = f"{4 * len(rows)} * {self.padded}" if rows else "0"
        counts = [body.number(nest.parts)] if nest.dealt else [*map(body.extent, nest.kept)]
        return sweep.launch(body, self.choices, counts, scratch)

    @contextmanager
    def rows_of_part(self) -> Iterator[None]:
        """A unit of work is a run of rows, whose results down the columns stay in cache."""
        body, nest = self.body, self.nest
        rows, parts = body.points(nest.kept), body.number(nest.parts)
        with body.units([], part=parts):
            with sweep.loops(body, self.others):
                sweep.vectors(body, "0", self.length, lambda _: self.clear())
            first, end = (
                f"tw_min({x} * tw_ceildiv({rows}, {parts}), {rows})" for x in ("part", "(part + 1)")
            )
            indices = {axis: f"i{axis}" for axis in nest.kept}
            with body.block(f"for (int64_t row = {first}; row < {end}; row++)", indices):
                for at, axis in enumerate(nest.kept):
                    index = f"row / ({body.points(nest.kept[at + 1 :])})"
                    body.add(
                        f"const int64_t i{axis} = {index}{f' % {body.extent(axis)}' * (at > 0)};"
                    )
                yield

    def clear(self) -> None:
        for term, out in self.nest.stores:
            if isinstance(term.op, Partial):
                identity = spelling.constant(term.dtype, term.op.reduction.identity(term.dtype))
                self.set_partial(term, out, identity)

    def partial(self, term: Term, out: Access) -> str:
        assert not isinstance(term.value, float)
        return f"{self.body.position(out)} + part * {self.body.number(term.value)}"

    def set_partial(self, term: Term, out: Access, value: str) -> None:
        self.body.write(out, f"({value})", self.partial(term, out))

    def store(self, stores: Sequence[Store]) -> None:
        body = self.body
        for term, out in stores:
            if isinstance(term.op, Partial):
                bits, step = spelling.stored_bits(term.dtype), body.number(out.step(self.axis))
                raw = load(bits, self.partial(term, out), step, body.lanes)
                total = Accumulator(body, replace(term, op=term.op.reduction))
                self.set_partial(
                    term, out, total.combine(spelling.decode(term.dtype, raw), total.element())
                )
        body.store([store for store in stores if not isinstance(store[0].op, Partial)])

    def slot(self, row: str) -> str:
        return f"*(tw_vf *)({row} + {self.body.index(self.axis)})"

    def prefetch(self, way: int) -> None:
        """Fetches the next row while this one, which is in cache by now, is worked on."""
        body, nest = self.body, self.nest
        for axis in nest.kept[-1:]:
            for term in nest.terms:
                access = term.access if term.op is LOAD and not term.args else None
                is_due = way * body.isa.lanes * term.dtype.itemsize % LINE_BYTES == 0
                if is_due and access and access.strides[self.axis] == 1 and axis in access.axes:
                    ahead = body.position(access, {axis: f"(i{axis} + 1)"})
                    body.add(f"__builtin_prefetch({ahead}, 0, 2);")

    def sweep(self, each: Sweep, keep: dict[Term, str], looks_ahead: bool) -> None:
        body, nest, group = self.body, self.nest, each.reductions
        totals = [Accumulator(body, term) for term in group]
        is_long = sym.upper_bound(nest.extents[self.axis]) >= self.choices.ways * body.isa.lanes
        terms, turns = sweep.computed(body, each.roots), sweep.interleaved(body, each.roots)
        scans = any(term.op is SCAN and term not in body.overrides for term in terms)
        scan = RowScan(body, nest) if scans and isinstance(nest, OrderedNest) else None
        turns, is_light = 1 if scan else turns, not (keep or scan) and len(terms) <= _LIGHT_PASS
        ways = self.choices.ways if group and is_long and is_light else 1
        ways = min(ways, 2) if len(group) > 2 or any(map(is_costly, terms)) else ways
        if group and ways < self.choices.ways:
            body.unmet["accumulators"] = f"the kernel's other work leaves registers for {ways}"
        wide = [total for total in totals if total.rounds and sweep.most_summed(nest) > _F32_RUN]
        for total in totals:
            names = ", ".join(f"{total.name}_{way} = {total.identity}" for way in range(ways))
            body.add(f"{total.type} {names};")
        body.add(*(f"tw_vd {total.name}_wide = {{0}};" for total in wide))

        def accumulate(way: int) -> None:
            if scan:
                scan.step("")
            for total in totals:
                name = f"{total.name}_{way % ways}"
                merged = total.combine(name, total.element())
                if body.lanes != FULL:
                    merged = spelling.select(total.dtype, f"tw_first({body.lanes})", merged, name)
                body.add(f"{name} = {merged};")
            for term, row in keep.items():
                body.add(f"{self.slot(row)} = {body.value(term)};")
            self.store(each.stores)
            if looks_ahead:
                self.prefetch(way)

        with scan.running() if scan else sweep.loops(body, self.others):
            self.along_row(accumulate, ways, turns, wide)
        for total in totals:
            self.merge_lanes(total, ways, total in wide)

    def along_row(
        self, emit: Callable[[int], None], ways: int, turns: int, wide: Sequence[Accumulator]
    ) -> None:
        """A long row goes in runs, between which `wide` sums move into f64 and the kernel polls."""
        body, is_long = self.body, sweep.most_summed(self.nest) > sweep.LONG_UNIT
        vectors = functools.partial(
            sweep.vectors, body, ways=max(ways, turns), interleaves=turns > 1
        )
        if not (wide or is_long):
            vectors("0", self.length, emit)
            return
        with body.block(f"for (int64_t run = 0; run < {self.length}; run += {_F32_RUN})"):
            body.add(f"const int64_t run_end = tw_min(run + {_F32_RUN}, {self.length});")
            if is_long:
                sweep.poll(body, "run_end - run")
            vectors("run", "run_end", emit)
            for total in wide:
                parts = [f"{total.name}_{way}" for way in range(ways)]
                with body.block(f"if ({self.widens})"):
                    body.add(
                        f"{total.name}_wide += tw_convert({' + '.join(parts)}, tw_vd);",
                        f"{' = '.join(parts)} = {total.identity};",
                    )

    def merge_lanes(self, total: Accumulator, ways: int, is_wide: bool) -> None:
        """Leaves the whole row's value in every lane."""
        body, name = self.body, total.name
        body.add(f"{total.type} {name} = {name}_0;")
        if is_wide:
            body.add(f"if ({self.widens}) {name} = tw_convert({name}_wide, tw_vf);")
        others = [f"{name}_{way}" for way in range(1, ways)]
        distances = (1 << power for power in range(body.isa.lanes.bit_length() - 1))
        others += [f"tw_shuffle({name}, {name}, tw_partner, {distance})" for distance in distances]
        for other in others:
            merged = total.combine(name, "other")
            body.add(f"{{ const {total.type} other = {other}; {name} = {merged}; }}")
        body.overrides[total.term] = lambda: total.result(name)
