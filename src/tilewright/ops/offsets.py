"""A write at an offset that comes from data must drop none of its elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import Builder
from tilewright.sym import Int, Var, VarKind


class Side(NamedTuple):
    """One axis of a write."""

    offset: Int
    given: Int
    """The elements that are to be written."""
    written: Int
    """Those that lie inside the tensor."""
    whole: Int
    limit: Int = 0
    """The end of the `tile` loop that gives the offset."""


def data_behind(*values: Int) -> frozenset[Var]:
    """The scalars that the values are made from, or that their loops' lower bounds are."""
    found: frozenset[Var] = frozenset()
    for var in sym.free_vars(values):
        found |= {var} if var.kind is VarKind.DATA else data_behind(var.lo)
    return found


def require_inside(b: Builder, sides: Sequence[Side]) -> None:
    """Where data says only how far a loop goes, its last window may still overhang."""
    placed = [data_behind(side.offset, side.limit) for side in sides]
    counted = [data_behind(*(var.hi for var in sym.free_vars([side.offset]))) for side in sides]
    valid = [
        side.given if data or trips else side.written
        for side, data, trips in zip(sides, placed, counted, strict=True)
    ]
    for dim, (side, data, trips) in enumerate(zip(sides, placed, counted, strict=True)):
        if not (data or trips) or side.given == side.written:
            continue
        fits = (
            sym.less_equal(side.given, side.written) if data else sym.less(side.offset, side.whole)
        )
        b.require(
            sym.maximum(fits, *(sym.less(count, 1) for count in valid)),
            f"a window of {{}} at offset {{}} does not fit axis {dim}, which has {{}} elements",
            *(side.given, side.offset, side.whole),
            help="keep the window inside the tensor, or slice the update to the part that fits",
            implied=True,
            if_data=data or trips,
        )
