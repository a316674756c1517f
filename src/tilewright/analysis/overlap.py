"""Proves that the windows of a value share no element. A failed proof says nothing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.cost.work import STRIDED
from tilewright.ir import Node
from tilewright.ops.views import WINDOW
from tilewright.sym import Int, Var, VarKind
from tilewright.sym.expr import as_line
from tilewright.sym.sums import Range

_MOST_PAIRED = 32


class SweptBox(NamedTuple):
    """Along each axis, the first index of a window and how many it spans at most."""

    starts: tuple[Int, ...] = ()
    spans: tuple[int, ...] = ()
    sweeps: tuple[Range, ...] = ()
    """The loops that it moves with."""

    @staticmethod
    def of(view: Node) -> SweptBox:
        """What a view shows of its operand. A box with no axes is all of it."""
        if view.op is STRIDED:
            dims = [
                Range(Var("index", 0, extent - 1, VarKind.LOOP), 0, extent)
                for extent in view.result.type.extents
            ]
            moves = (dim.var * step for dim, step in zip(dims, view.attrs["strides"], strict=True))
            return SweptBox((sum(moves, view.attrs["offset"]),), (1,), tuple(dims))
        if view.op is not WINDOW:
            return SweptBox()
        starts, spans = [], []
        for start, extent, step in zip(
            *(view.attrs[key] for key in ("starts", "extents", "steps")), strict=True
        ):
            reach = max(0, sym.upper_bound(extent) - 1) * step
            starts.append(start + min(0, reach))
            spans.append(abs(reach) + 1)
        return SweptBox(tuple(starts), tuple(spans))

    def swept(self, loops: Sequence[Range]) -> SweptBox:
        return self._replace(sweeps=(*self.sweeps, *loops))


def are_disjoint(boxes: Sequence[SweptBox]) -> bool:
    if not all(map(_never_returns, boxes)):
        return False
    if len(boxes) < 2:
        return True
    if not all(box.starts for box in boxes):
        return False
    hulls = sorted(map(_hull, boxes))
    if len(hulls) > _MOST_PAIRED:
        return any(
            all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(axis)))
            for axis in zip(*hulls, strict=True)
        )
    return all(
        any(a[1] <= b[0] or b[1] <= a[0] for a, b in zip(one, other, strict=True))
        for one, other in itertools.combinations(hulls, 2)
    )


def _hull(box: SweptBox) -> list[tuple[int, int]]:
    return [
        (sym.lower_bound(start), sym.upper_bound(start) + span)
        for start, span in zip(box.starts, box.spans, strict=True)
    ]


def _never_returns(box: SweptBox) -> bool:
    """Whether each loop steps, along some axis, past all that the finer loops cover."""
    loops = [loop for loop in box.sweeps if sym.upper_bound(loop.trips) > 1]
    indices = {loop.var for loop in loops}
    unproved = set(indices)
    for start, span in zip(box.starts, box.spans, strict=True):
        strides = []
        for loop in box.sweeps:  # innermost first, as a start may use an outer variable
            line = as_line(start, loop.var)
            if line is None or not isinstance(stride := line[0] * loop.step, int):
                break
            start = line[1] + line[0] * loop.start
            if stride and loop.var in indices:
                strides.append((abs(stride), line[0], loop))
        else:
            covered: Int = 0
            for stride, slope, loop in sorted(strides, key=lambda item: item[0]):
                if stride < sym.upper_bound(covered) - sym.lower_bound(covered) + span:
                    break
                covered += slope * (loop.var - loop.start)
            else:
                unproved -= {loop.var for _, _, loop in strides}
    return not unproved
