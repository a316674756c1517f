"""Refuses a grid in which two units write one element, since they would race.

Where each unit provably keeps to a band, there is nothing to do. Otherwise the windows are listed,
in search of two that meet. If that depends on open sizes or on a scalar that all units share, the
program gains a check. Offsets that each unit reads for itself are left to the interpreter.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.errors import ProgramError, Span
from tilewright.ir import LOOP, REQUIRE, Function, Node, Value, trip_count
from tilewright.ir.rewrite import Rewriter
from tilewright.lazy import np
from tilewright.ops.writes import OWN_WINDOWS, inserts_to, is_uniform
from tilewright.schedule.sharing import are_disjoint
from tilewright.schedule.windows import Write, listed, located
from tilewright.sym import Int, Var, VarKind

_MOST_WINDOWS = 1024
_LARGE_SIZE = 1000


class _Trip(NamedTuple):
    """One execution of a write."""

    write: Write
    values: Mapping[Var, int]
    """Of the variables of its loops."""

    def at(self, expressions: Sequence[Int]) -> list[Int]:
        return [sym.substitute(each, self.values) for each in expressions]

    @property
    def conditions(self) -> list[Int]:
        """All are 1 where it takes place."""
        found = []
        for node, arm in self.write.path:
            if node.op is LOOP:
                start, stop, step = self.at([node.attrs[key] for key in ("start", "stop", "step")])
                distance = self.values[node.attrs["var"]] - start
                trip = sym.floordiv(distance, step)
                found += [sym.equal(trip * step, distance), sym.less_equal(0, trip)]
                found.append(sym.less(trip, trip_count(start, stop, step)))
            else:
                found.append(sym.equal(self.at([node.attrs["condition"]])[0], 1 - arm))
        return found


def check_overlaps(function: Function) -> Function:
    return _Checker().run(function) if unproved_grids(function) else function


def unproved_grids(function: Function) -> dict[Span | None, Span | None]:
    """Each grid in which only the program keeps the windows apart, and an insert of those."""
    return {
        grid.span: inserts[0].span
        for grid in function.body.walk()
        if grid.attrs.get("parallel")
        for loop in grid.walk()
        for inserts in _unproved(loop)
    }


def _unproved(node: Node) -> Iterator[list[Node]]:
    for at in range(len(node.results) if node.attrs.get("parallel") else 0):
        inserts = inserts_to(node, at)
        if node.attrs["stop"] != 1 and not are_disjoint(inserts, node.attrs["var"]):
            yield inserts


class _Checker(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.path: list[tuple[Node, int]] = []

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        for inserts in _unproved(node):
            self.check(node, [*located(node, inserts, self.path)])
        regions = []
        for at, region in enumerate(node.regions):
            self.path.append((node, at))
            regions.append(self.region(region))
            self.path.pop()
        return self.clone(node, operands, node.attrs, regions)

    def check(self, grid: Node, writes: Sequence[Write]) -> None:
        inside = sym.free_vars(n.attrs.get("var") for n in grid.regions[0].walk())
        outer = [node.attrs["var"] for node, _ in self.path if node.op is LOOP]
        checked = set[Int]()
        for pair in itertools.combinations_with_replacement(writes, 2):
            unknowns = pair[0].unknowns | pair[1].unknowns
            has_data = any(var.kind is VarKind.DATA for var in unknowns)
            if unknowns & inside or _agree(grid, pair):
                continue
            for sizes in _samples(unknowns):
                if not (trips := _meeting(pair, sizes, grid.attrs["var"], outer)):
                    continue
                # A scalar may change from one trip of an outer loop to the next.
                now = [sym.equal(var, trips[0].values[var]) for var in outer if has_data]
                meet = sym.minimum(1, *now, *_meet(*trips))
                units = [trip.values[grid.attrs["var"]] for trip in trips]
                message = (
                    f"the windows that units {units[0]} and {units[1]} along `{grid.attrs['var']}` "
                    "write overlap, so the result would depend on which comes last"
                )
                self.b.span = pair[1].insert.span
                if meet == 1 or (not has_data and _is_built_in(*trips)):
                    raise ProgramError(message, span=self.b.span, help=OWN_WINDOWS)
                if meet not in checked:
                    checked.add(meet)
                    text = message.replace("{", "{{").replace("}", "}}")
                    attrs = {"condition": 1 - meet, "message": text, "values": ()}
                    self.b.append(REQUIRE, (), attrs | {"help": OWN_WINDOWS}, ())


def _agree(grid: Node, writes: Sequence[Write]) -> bool:
    """Whether all units write the same wherever they meet, as when several raise one flag."""
    first, *others = (write.insert.operands[1] for write in writes)
    if any(other is not first for other in others):
        return False
    own = sym.free_vars(n.attrs.get("var") for n in grid.walk())
    is_common = first in grid.captures and own.isdisjoint(sym.free_vars(w.offsets for w in writes))
    return is_common or is_uniform(first)


def _samples(unknowns: frozenset[Var]) -> list[dict[Var, int]]:
    """All of them large, all small, and each in turn small."""
    ordered = sorted(unknowns, key=lambda var: var.key)
    large = {x: sym.clamped(_LARGE_SIZE if x.kind is VarKind.DIM else 1, x) for x in ordered}
    small = {var: sym.clamped(int(var.kind is VarKind.DIM), var) for var in ordered}
    found = [large, *(large | {var: small[var]} for var in ordered), small]
    return [sizes for at, sizes in enumerate(found) if sizes not in found[:at]]


def _meeting(
    writes: Sequence[Write], sizes: Mapping[Var, int], axis: Var, outer: Sequence[Var]
) -> list[_Trip]:
    """An execution of each, by two units in one trip of the `outer` loops, that overlap."""
    one, two = (listed(write, sizes, _MOST_WINDOWS) for write in writes)
    if one is None or two is None:
        return []
    meets = one.trips[axis][:, None] != two.trips[axis]
    for var in outer:
        meets &= one.trips[var][:, None] == two.trips[var]
    for dim in range(one.starts.shape[1]):
        meets &= one.starts[:, dim, None] < two.stops[:, dim]
        meets &= one.stops[:, dim, None] > two.starts[:, dim]
    if not meets.any():
        return []
    rows = np.unravel_index(meets.argmax(), meets.shape)
    return [
        _Trip(write, {var: int(x[row]) for var, x in windows.trips.items() if var not in sizes})
        for write, windows, row in zip(writes, (one, two), rows, strict=True)
    ]


def _meet(one: _Trip, two: _Trip) -> list[Int]:
    found = [*one.conditions, *two.conditions]
    ends = [x.at(part) for x in (one, two) for part in (x.write.offsets, x.write.extents)]
    for start, extent, other, length in zip(*ends, strict=True):
        last = sym.minimum(start + extent, other + length)
        found.append(sym.less(sym.maximum(start, other), last))
    return found


def _is_built_in(*trips: _Trip) -> bool:
    """Whether open sizes decide only how many units there are, and where the tensor ends."""
    for trip in trips:
        write, whole = trip.write, trip.write.insert.result.type.extents
        tests = [node.attrs.get("condition") for node, _ in write.path]
        steps = [loop.attrs[key] for loop in write.loops for key in ("start", "step")]
        pairs = zip(write.insert.operands[1].type.shape, whole, strict=True)
        shape = [capacity for capacity, extent in pairs if capacity != extent]
        if not write.unknowns.isdisjoint(sym.free_vars([write.offsets, shape, tests, steps])):
            return False
    return True
