"""What a GPU says to the merging of kernels without a matmul, and how it spreads those that are
left with too few blocks."""

from __future__ import annotations

import functools
import math

from tilewright import sym
from tilewright.backends.cuda.lowering.long_axes import either
from tilewright.backends.cuda.lowering.nests import split_unevenly
from tilewright.backends.cuda.lowering.tiles import Chip
from tilewright.backends.cuda.lowering.tilings import NestTiling, tiling_of
from tilewright.cost.sweeps import SweepPrices, at_usual_dims, sweep_price
from tilewright.lower import host
from tilewright.lower.buffers import Frame
from tilewright.lower.merge import Policy
from tilewright.lower.nest import STORE, Nest
from tilewright.lower.ordered import OrderedNest
from tilewright.lower.split import MERGE, among_blocks
from tilewright.lower.sweeps import sweeps
from tilewright.sym import Int

_PRICES = SweepPrices(launch=8e6, op=0.15)
_MOST_RUNNING = 8192
"""The longest row for which a block has registers to keep sums down the columns."""
_BLOCKS_PER_UNIT = 4
_LAUNCH_TRIPS = 4
"""A block walks through about this many tiles in the time of a launch."""


def merging(chip: Chip) -> Policy:
    return Policy(functools.partial(_price, chip=chip), functools.partial(_parts, chip=chip))


def _price(nest: Nest, chip: Chip) -> float:
    """A block reduces beside a scan, or beside sums down columns, only if it holds whole rows."""
    is_both = nest.reduced and (isinstance(nest, OrderedNest) or nest.parts != 0)
    is_cut = is_both and not _holds_rows(tiling_of(nest, chip))
    return math.inf if is_cut else sweep_price(nest, _PRICES)


def _holds_rows(tiling: NestTiling) -> bool:
    return all(
        sym.proves_le(tiling.nest.extents[at], tiling.sizes[at]) for at in tiling.nest.reduced
    )


def _parts(nest: Nest, chip: Chip) -> Int:
    tiling = tiling_of(nest, chip)
    row = sym.upper_bound(sym.product(nest.extents[axis] for axis in nest.reduced))
    if row > _MOST_RUNNING or not _holds_rows(tiling):
        return 0
    most = chip.units * (2 if math.prod(tiling.sizes) > _MOST_RUNNING // 4 else _BLOCKS_PER_UNIT)
    return sym.maximum(1, sym.minimum(most, tiling.count if nest.parts == 0 else nest.parts))


def spread(compute: host.Compute, frame: Frame, chip: Chip) -> list[host.Statement]:
    """Cuts long reductions that would leave most of the chip idle, if that repays the launches."""
    tiling = tiling_of(compute.nest, chip)
    if tiling.matmul:
        return split_unevenly(compute, tiling.nest, frame, chip)
    nest, blocks = tiling.nest, at_usual_dims(tiling.count)
    is_special = nest.root.op is STORE or compute.summary == MERGE
    if is_special or nest.parts != 0 or not nest.reduced or blocks > chip.units:
        return [compute]
    passes, parts = sweeps(nest), _BLOCKS_PER_UNIT * chip.units // blocks
    launches = sum(1 + bool(each.reductions) for each in passes)
    least = math.ceil(2 * _LAUNCH_TRIPS * launches / len(passes) * parts / (parts - 1))
    trips = sym.product(map(tiling.tiles, nest.reduced))
    return either(
        1 if launches == 2 and least <= at_usual_dims(trips) else sym.less_equal(least, trips),
        lambda: among_blocks(compute, sym.maximum(1, sym.minimum(parts, trips)), frame),
        lambda: [compute],
    )
