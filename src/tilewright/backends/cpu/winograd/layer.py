"""Recognizes the convolutions that Winograd's method suits, and prices its tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.dots import best_dot
from tilewright.backends.cpu.matmul.product import find_product
from tilewright.backends.cpu.matmul.weights import is_fixed
from tilewright.backends.cpu.winograd.transforms import POINTS, TAPS
from tilewright.ir import DType
from tilewright.lower.contraction import by_stride, find_contraction
from tilewright.lower.nest import LOAD, Nest, Term
from tilewright.sym import Int

_LEAST_CHANNELS = 32
_USUAL_SIDE = 64
"""Of an image whose size is open."""
_USUAL_CHANNELS = 64
_MOST_RESULTS = 12
"""The error of a tile of 4 by 4 reaches the default tolerance, so only a schedule picks it."""


class Layer(NamedTuple):
    """A convolution's terms, and the role of each of its loops."""

    nest: Nest
    total: Term
    image: Term
    filters: Term
    rows: Sequence[int]
    """The batch and the windows, from the outermost in."""
    taps: Mapping[int, int]
    """The loop of the taps, for each of the `rows` that has 3."""
    inputs: int
    outputs: int

    @property
    def channels(self) -> tuple[Int, Int]:
        return self.nest.extents[self.inputs], self.nest.extents[self.outputs]

    @property
    def usual_channels(self) -> list[int]:
        return [sym.clamped(_USUAL_CHANNELS, count) for count in self.channels]

    @property
    def has_fixed_filters(self) -> bool:
        return is_fixed(self.filters) and not sym.free_vars(self.channels)

    def usual_tiles(self, sides: Sequence[int]) -> list[int]:
        """Along each of the `rows`, if a tile has these sides along those with taps."""
        counts, along = [], dict(zip(self.taps, sides, strict=True))
        for axis in self.rows:
            size = sym.clamped(_USUAL_SIDE if axis in along else 1, self.nest.extents[axis])
            counts.append(max(1, -(-size // along.get(axis, 1))))
        return counts

    def cycles(self, sides: Sequence[int], isa: Isa) -> float:
        """Of the products, the transforms, and the filters' way from memory. Sides of 1 stand for
        the direct method."""
        (inputs, outputs), tiles = self.usual_channels, math.prod(self.usual_tiles(sides))
        each = (tiles + 2) * inputs * outputs / (2 * isa.lanes)
        fetch = 0.5 if self.has_fixed_filters else 1.5
        if max(sides) > 1:
            each = each * (1 + 8 / inputs) + tiles * (inputs + outputs) * 6 / isa.lanes
        elif self.image.dtype is not DType.f32 and (product := find_product(self.nest, isa.lanes)):
            each /= best_dot(product, isa).group  # only the direct method stays narrow
            fetch *= self.filters.dtype.itemsize / 4
        each += inputs * outputs * fetch
        return each * math.prod(side + TAPS - 1 for side in sides)

    def best_sides(self, isa: Isa) -> tuple[int, ...]:
        tiles = itertools.product(POINTS, repeat=len(self.taps))
        options = [(1,) * len(self.taps), *(x for x in tiles if math.prod(x) <= _MOST_RESULTS)]
        return min(options, key=lambda sides: self.cycles(sides, isa) * (1 + sum(sides) / 100))


def find_layer(nest: Nest) -> Layer | None:
    found = find_contraction(nest) if nest.slides and len(nest.reductions) == 1 else None
    if not found or found.batch or len(found.columns) != 1 or not found.rows:
        return None
    ((total, (image, filters)),) = found.factors.items()
    access, (outputs,), rows = image.access, found.columns, by_stride(nest.out, found.rows)
    if image.op is not LOAD or access is None or total.dtype is not DType.f32:
        return None
    gathers = any(term.check or (term.op is LOAD and term.args) for term in nest.terms)
    if gathers or image.value != 0 or any(x.jumps for x in nest.accesses):
        return None
    *slid, inputs = by_stride(access, found.depth)
    places = (access, *(index for index, _ in access.guards))
    taps = {
        row: tap
        for row, tap in itertools.product(rows, slid)
        if nest.extents[tap] == TAPS and all(x.step(tap) == x.step(row) for x in places)
    }
    sizes = [nest.extents[axis] for axis in (inputs, outputs)]
    is_wide = all(sym.upper_bound(size) >= _LEAST_CHANNELS for size in sizes)
    is_last = access.step(inputs) == nest.out.step(outputs) == 1
    if is_wide and is_last and 0 < len(slid) <= 2 and sorted(taps.values()) == sorted(slid):
        return Layer(nest, total, image, filters, rows, taps, inputs, outputs)
    return None
