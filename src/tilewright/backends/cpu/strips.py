"""A kernel whose vectors run along a loop that is not reduced. A unit of work is one strip of it.

With reductions, the strip's running values are in scratch, and take a few rows at a time. The same
walk, a band of rows across a strip, keeps a transposed operand in cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from tilewright import sym
from tilewright.backends.cpu import sweep
from tilewright.backends.cpu.body import FULL, Body, KernelText
from tilewright.backends.cpu.choices import SweepChoices
from tilewright.backends.cpu.costs import vector_cycles
from tilewright.backends.cpu.sweep import Accumulator
from tilewright.ir import DType
from tilewright.lower.nest import LOAD, Store
from tilewright.lower.sweeps import row_stores, sweeps

_NARROWEST, _LONG_RUN = 64, 256
_UNROLLED = 128
"""The most cycles in the loops of a reduction that is unrolled."""
_F32_ROWS = 1 << 13
"""A sum over more rows than this adds up its bands in f64."""


class StripKernel:
    def __init__(self, body: Body, choices: SweepChoices) -> None:
        self.body, self.nest, self.choices = body, body.nest, choices
        self.axis = body.vector_axis
        across = (a for a in self.nest.accesses if a.buffer and a.step(self.axis) not in (0, 1))
        transposed = [a.strides.index(1) for a in across if 1 in a.strides]
        self.inner = [*self.nest.reduced] or transposed[:1]
        self.widest = min(sym.upper_bound(self.nest.extents[self.axis]), choices.strip)
        self.scratch = 0

    def write(self) -> KernelText:
        body, nest = self.body, self.nest
        outer = [axis for axis in nest.kept if axis != self.axis and axis not in self.inner]
        counts = [*map(body.extent, outer)]
        length, most = body.extent(self.axis), sym.upper_bound(nest.extents[self.axis])
        is_cut = most > (_NARROWEST if self.inner else self.choices.strip)
        self.start, self.stop = ("start", "stop") if is_cut else ("0", length)
        with body.units(outer, **({"strip": "args->strips"} if is_cut else {})):
            if is_cut:
                body.add(
                    "const int64_t start = strip * args->width;",
                    f"const int64_t stop = tw_min(start + args->width, {length});",
                )
            if nest.reduced and sweep.most_summed(nest) <= self.choices.band:
                self.across(self.in_registers)
            else:
                self.in_passes()
        if not is_cut:
            return sweep.launch(body, self.choices, counts, str(self.scratch))
        rows, counts = body.points(outer), [*counts, "args->strips"]
        cut = [
            f"args->width = tw_strip_width({length}, {self.choices.strip}, {rows}, threads);",
            f"args->strips = tw_ceildiv({length}, args->width);",
        ]
        fields = ["int64_t width, strips;"]
        return sweep.launch(body, self.choices, counts, str(self.scratch), cut, fields)

    def in_passes(self) -> None:
        body, nest = self.body, self.nest
        for reductions, stores in sweeps(nest):
            self.reduce([Accumulator(body, term) for term in reductions], stores)
        if self.inner and not nest.reduced:
            self.reduce([], nest.stores)
        elif self.is_copy():
            self.copy()
        elif last := row_stores(nest):
            ways = 1 if nest.reduced else sweep.interleaved(body, [term for term, _ in last])
            span = self.start, self.stop
            sweep.vectors(body, *span, lambda _: body.store(last), ways, interleaves=True)

    def in_registers(self) -> None:
        """All passes for one vector, where one band holds the rows."""
        body, nest, known = self.body, self.nest, dict(self.body.overrides)
        unrolls = body.lanes == FULL and sweep.most_summed(nest) * vector_cycles(nest) <= _UNROLLED
        for reductions, stores in sweeps(nest):
            totals = [Accumulator(body, term) for term in reductions]
            body.add(*(f"{t.type} {t.name} = {t.identity};" for t in totals))
            with sweep.loops(body, nest.reduced, unrolls):
                body.add(*[f"{t.name} = {t.combine(t.name, t.element())};" for t in totals])
                body.store(stores)
            body.read_back(stores)
            body.overrides.update({t.term: t.result(t.name).__str__ for t in totals})
        body.store(row_stores(nest))
        body.overrides = known

    def is_copy(self) -> bool:
        """Of long runs, which move as bytes."""
        root, out = self.nest.root, self.nest.out
        return (
            root.op is LOAD
            and root.access is not None
            and root.access.buffer is not out.buffer
            and not self.body.streamed
            and all(
                (x.dtype, x.step(self.axis), x.guards, x.jumps) == (out.dtype, 1, (), ())
                for x in (root.access, out)
            )
            and not any(self.axis in self.nest.axes[index] for index in root.args)
            and out.dtype.bits >= 8
            and out.dtype is not DType.bool
            and self.widest * out.dtype.itemsize >= _LONG_RUN
        )

    def copy(self) -> None:
        body, root, out = self.body, self.nest.root, self.nest.out
        source = body.address(root, at := {self.axis: self.start})
        size = f"tw_max(0, {self.stop} - {self.start}) * {out.dtype.itemsize}"
        body.add(f"tw_copy({body.position(out, at)}, {source}, {size});")

    def across(self, emit: Callable[[], None]) -> None:
        sweep.vectors(self.body, self.start, self.stop, lambda _: emit())

    def bands(self, emit: Callable[[], None]) -> None:
        body, (*others, last) = self.body, self.inner
        rows, band = body.extent(last), self.choices.band * (1 if self.nest.reduced else 2)
        with (
            sweep.loops(body, others),
            body.block(f"for (int64_t top = 0; top < {rows}; top += {band})"),
        ):
            body.add(f"const int64_t bottom = tw_min(top + {band}, {rows});")
            if sweep.most_summed(self.nest) * self.widest > sweep.LONG_UNIT:
                sweep.poll(body, f"({self.stop} - {self.start}) * {band}")
            self.across(emit)

    def down_band(self) -> AbstractContextManager[None]:
        index = f"i{self.inner[-1]}"
        header = f"for (int64_t {index} = top; {index} < bottom; {index}++)"
        return self.body.block(header, {self.inner[-1]: index})

    def slot(self, total: Accumulator) -> str:
        return f"{total.name}[(uint64_t)({self.body.index(self.axis)} - {self.start}) / {FULL}]"

    def reduce(self, totals: Sequence[Accumulator], stores: Sequence[Store]) -> None:
        """One pass down the strip."""
        body = self.body
        wide = [t for t in totals if t.rounds and sweep.most_summed(self.nest) > _F32_ROWS]
        for total in totals:
            type = "tw_vd" if total in wide else total.type
            body.add(f"{type} *const {total.name} = ({type} *)(scratch + {self.scratch});")
            self.scratch += 8 * self.choices.strip

        def stored(total: Accumulator, value: str) -> str:
            return f"tw_convert({value}, tw_vd)" if total in wide else value

        def add_band() -> None:
            body.add(*(f"{t.type} {t.name}_band = {t.identity};" for t in totals))
            with self.down_band():
                for total in totals:
                    band = f"{total.name}_band"
                    body.add(f"{band} = {total.combine(band, total.element())};")
                body.store(stores)
            for total in totals:
                slot = self.slot(total)
                body.add(f"{slot} = {total.combine(slot, stored(total, f'{total.name}_band'))};")

        def fetch(total: Accumulator) -> str:
            slot = self.slot(total)
            return total.result(f"tw_convert({slot}, tw_vf)" if total in wide else slot)

        if totals:
            self.across(
                lambda: body.add(*(f"{self.slot(t)} = {stored(t, t.identity)};" for t in totals))
            )
        self.bands(add_band)
        body.read_back(stores)
        for total in totals:
            body.overrides[total.term] = functools.partial(fetch, total)
