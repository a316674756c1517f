"""A reduction over small windows: a pool, or a convolution in narrow groups.

Vectors run along one kept loop, and a register tile takes several trips of another. The window's
loop along the same axis of the image is unrolled, so that neighbouring windows share their loads,
and only the loads that can reach the padding are guarded. A reduction over all pairs of two sets
of rows takes the same tile, whose rows share each vector of the other set.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cpu import spelling, sweep
from tilewright.backends.cpu.body import Body, KernelText
from tilewright.backends.cpu.choices import SweepChoices
from tilewright.backends.cpu.loads import holds
from tilewright.backends.cpu.sweep import Accumulator
from tilewright.lower.nest import LOAD, Access, Term
from tilewright.sym import Int

_MOST_UNROLLED = 9


class WindowKernel:
    def __init__(self, body: Body, choices: SweepChoices, row: int | None = None) -> None:
        self.body, self.nest, self.choices = body, body.nest, choices
        nest = self.nest
        self.totals = [Accumulator(body, term) for term in nest.reductions]
        terms = dict.fromkeys(term for total in nest.reductions for term in total.walk())
        self.loads = {term: term.access for term in terms if term.op is LOAD and term.access}
        self.image = image = max(self.loads.values(), key=lambda x: len(x.axes), default=nest.out)
        others = [axis for axis in nest.kept if axis != body.vector_axis]
        self.row = max(
            others if row is None else [row],
            key=lambda at: (
                sum(x.step(at) == 0 for x in self.loads.values() if x is not image),
                at,
            ),
        )
        """The loop of the register tile, whose rows share the weights if there are any."""
        self.outer = [axis for axis in others if axis != self.row]
        self.loads = {term: x for term, x in self.loads.items() if not x.axes <= {*self.outer}}

        def rank(axis: int) -> tuple[bool, int]:
            pitch, step = (abs(sym.upper_bound(image.step(at))) for at in (self.row, axis))
            return step > pitch, abs(pitch - step)

        tap = min(nest.reduced, key=rank)
        taps = nest.extents[tap]
        is_short = nest.slides and sym.upper_bound(taps) <= _MOST_UNROLLED
        self.unrolled = {tap: taps} if is_short and isinstance(taps, int) else {}
        self.looped = [axis for axis in nest.reduced if axis not in self.unrolled]
        jumps = (jump for access in nest.accesses for jump in access.jumps)
        is_straight = all(self.row not in jump.counter.axes for jump in jumps)
        self.is_fixed = is_straight and isinstance(nest.extents[self.row], int)
        self.high = self._height()

    def _height(self) -> int:
        """The tile that wastes least, beside a register for each tap's weight."""
        spare = self.body.isa.registers - 1 - sum(self.unrolled.values())
        rows = max(1, sym.upper_bound(self.nest.extents[self.row]))
        most = max(1, min(rows, 8 if self.is_fixed else 4, spare // len(self.totals)))
        return min(range(most, 0, -1), key=lambda high: -(-rows // high) * (high + 2))

    def write(self) -> KernelText:
        body, rows = self.body, self.body.extent(self.row)
        tiles = f"tw_ceildiv({rows}, {self.high})"
        if self.nest.slides:
            body.unmet |= dict.fromkeys(("strip", "band"), "it takes its windows a tile at a time")
        with body.units(self.outer, tile=tiles):
            first = f"tw_min(tile * {self.high}, {rows} - {self.high})"
            body.add(f"const int64_t top = {first if self.is_fixed else f'tile * {self.high}'};")
            sweep.vectors(body, "0", body.extent(body.vector_axis), lambda _: self.tile())
        return sweep.launch(body, self.choices, [*map(body.extent, self.outer), tiles], "0")

    def index(self, at: int) -> str:
        """A last tile of a fixed size overlaps the one before. Any other repeats its last row."""
        last = f"{self.body.extent(self.row)} - 1"
        return f"(top + {at})" if self.is_fixed else f"tw_min(top + {at}, {last})"

    def tile(self) -> None:
        body, rows = self.body, range(self.high)
        for total in self.totals:
            body.add(
                f"{total.type} {', '.join(f'{total.name}_{r} = {total.identity}' for r in rows)};"
            )
        moving = {self.row, body.vector_axis, *self.unrolled}
        outside = {
            term: tuple(guard for guard in access.guards if moving.isdisjoint(guard[0].moving))
            for term, access in self.loads.items()
        }
        shared = max(outside.values(), key=len, default=())
        sharers = [term for term in outside if shared and outside[term] == shared]
        with sweep.loops(body, self.looped):
            with body.block(f"if ({holds(body, shared)})" if shared else ""):
                self.taps(dict.fromkeys(sharers, shared))
            if shared:
                with body.block("else"), sweep.loops(body, [*self.unrolled]):
                    for r in rows:
                        fills = {x: spelling.constant(x.dtype, x.value) for x in sharers}  # type: ignore[arg-type]
                        self.accumulate(r, {self.row: self.index(r)}, fills)
        extent = self.nest.extents[self.row]
        for r in rows:
            is_own = f"top + {r} < {body.extent(self.row)}"
            if self.is_fixed and isinstance(extent, int):
                is_own = f"top + {r} >= tile * {self.high}" * (r < -extent % self.high)
            with body.block(f"if ({is_own})" if is_own else "", {self.row: f"(top + {r})"}):
                for total in self.totals:
                    body.overrides[total.term] = total.result(f"{total.name}_{r}").__str__
                body.store()

    def taps(self, checked: Mapping[Term, tuple[tuple[Access, Int], ...]]) -> None:
        """In the order of the image, so that each of its vectors is done with once it is loaded."""
        body, names = self.body, dict[Hashable, str]()
        trips = itertools.product(range(self.high), *map(range, self.unrolled.values()))
        points = [dict(zip([self.row, *self.unrolled], trip, strict=True)) for trip in trips]
        for point in sorted(points, key=lambda point: sym.upper_bound(_moved(self.image, point))):
            at = {axis: str(n) for axis, n in point.items()} | {
                self.row: self.index(point[self.row])
            }
            values = {}
            for term, access in self.loads.items():
                guards = tuple(
                    x
                    for x in access.guards
                    if x not in checked.get(term, ()) and not self.is_met(x, point)
                )
                places = (
                    _moved(x, point) for x in (access, *(index for index, _ in access.guards))
                )
                apart = None if self.is_fixed or self.row not in access.axes else point[self.row]
                if (key := (term, apart, *places)) not in names:
                    names[key] = name = body.name("x")
                    body.add(f"{spelling.vector_type(term.dtype)} {name};")
                    with body.block("", at):
                        load = body.compute(replace(term, access=access._replace(guards=guards)))
                        body.add(f"{name} = {load};")
                values[term] = names[key]
            self.accumulate(point[self.row], at, values)

    def is_met(self, guard: tuple[Access, Int], point: Mapping[int, int]) -> bool:
        """Whether it holds at this point of every tile."""
        index, limit = guard
        if not self.is_fixed or not {*index.moving} <= point.keys():
            return False
        least = index.offset + _moved(index, point)
        most = least + index.step(self.row) * (self.nest.extents[self.row] - self.high)
        return sym.proves_le(0, least) and sym.proves_le(most + 1, limit)

    def accumulate(self, row: int, at: Mapping[int, str], values: Mapping[Term, str]) -> None:
        """`values` stand for some of the loads, here alone."""
        body, looped = self.body, {axis: self.body.index(axis) for axis in self.looped}
        body.overrides.update({term: name.__str__ for term, name in values.items()})
        with body.block("", {body.vector_axis: body.index(body.vector_axis), **looped, **at}):
            for total in self.totals:
                name = f"{total.name}_{row}"
                body.add(f"{name} = {total.combine(name, total.element())};")
        for term in values:
            del body.overrides[term]


def _moved(access: Access, point: Mapping[int, int]) -> Int:
    return sum(access.step(axis) * trips for axis, trips in point.items())
