"""The windows that a nest of loops writes, listed trip by trip where no formula describes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.ir import LOOP, Node
from tilewright.lazy import Array, np
from tilewright.sym import Int, Var
from tilewright.sym.arrays import evaluate_each


class Write(NamedTuple):
    """An insert, and the loops and branches around it, outermost first."""

    insert: Node
    path: tuple[tuple[Node, int], ...] = ()
    """Each with the position of the region that holds it."""

    @property
    def loops(self) -> list[Node]:
        return [node for node, _ in self.path if node.op is LOOP]

    @property
    def offsets(self) -> tuple[Int, ...]:
        return tuple(self.insert.attrs["offsets"])

    @property
    def extents(self) -> tuple[Int, ...]:
        return self.insert.operands[1].type.extents

    @property
    def unknowns(self) -> frozenset[Var]:
        """The variables that decide where it writes, but for those of its loops."""
        controls = [[*node.attrs.values()] for node, _ in self.path]
        own = {loop.attrs["var"] for loop in self.loops}
        return sym.free_vars([self.offsets, self.extents, controls]) - own


def located(node: Node, inserts: Sequence[Node], path: Sequence[Any] = ()) -> Iterator[Write]:
    """Those of `inserts` that `node` is or holds. `path` leads to `node`."""
    if node in inserts:
        yield Write(node, tuple(path))
    for at, region in enumerate(node.regions):
        for inner in region.nodes:
            yield from located(inner, inserts, (*path, (node, at)))


class Windows(NamedTuple):
    """One row for each time that a write is made and is not empty."""

    starts: Array
    stops: Array
    trips: dict[Var, Array]


def listed(write: Write, known: Mapping[Var, int], most: int) -> Windows | None:
    """About `most` of its windows at most: of a long loop, those of its first and last trips."""
    values, count = {var: np.array([value]) for var, value in known.items()}, 1
    left = len(write.loops)
    if any("until" in loop.attrs for loop in write.loops):
        return None

    def at_each(value: Int) -> Array:
        return np.broadcast_to(evaluate_each(value, values), (count,))

    def keep(rows: Array) -> None:
        nonlocal count
        values.update({var: np.broadcast_to(x, (count,))[rows] for var, x in values.items()})
        count = len(rows)

    try:
        for node, arm in write.path:
            if node.op is not LOOP:
                keep(np.flatnonzero(at_each(node.attrs["condition"]) != arm))
                continue
            start, stop, step = (at_each(node.attrs[key]) for key in ("start", "stop", "step"))
            trips, left = np.maximum(0, -((start - stop) // step)), left - 1
            taken = np.minimum(trips, max(2, most // max(1, count) >> 2 * left))
            rows = np.repeat(np.arange(count), taken)
            trip = np.arange(len(rows)) - (np.cumsum(taken) - taken)[rows]
            trip += (2 * trip >= taken[rows]) * (trips - taken)[rows]
            keep(rows)
            values[node.attrs["var"]] = start[rows] + trip * step[rows]
        keep(np.flatnonzero(at_each(sym.minimum(1, *write.extents)) > 0))
        starts, extents = (
            np.array([*map(at_each, sides)], np.int64).reshape(len(sides), count).T
            for sides in (write.offsets, write.extents)
        )
    except OverflowError:
        return None
    return Windows(starts, starts + extents, values)
