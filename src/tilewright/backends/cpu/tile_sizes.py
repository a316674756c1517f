"""The tiles in which the CPU runs attention, and other work that is fused around a product."""

from __future__ import annotations

import functools

from tilewright.ir import Op
from tilewright.ops.elementwise import EXP, EXP2, Elementwise
from tilewright.schedule.decisions import ladder
from tilewright.schedule.tiling import Blocking, Demand, Tiles

_NONPOSITIVE: dict[Op, Op] = {
    op: Elementwise(
        op.name,
        op.reference,
        op.accepts,
        unit=op.unit,
        spellings={"c": f"tw_exp2_nonpositive({power})"},
    )
    for op, power in ((EXP2, "{0}"), (EXP, "{0} * 1.44269504f"))
}
_LEAST_TILED = 1 << 22
_SHORT, _TALL, _KEYS = 96, 216, 256
_ROW_GRAIN = 6
_BLOCKS_A_CORE = 4


def blocking_for(cores: int) -> Blocking:
    tiles = functools.partial(_tiles, cores)
    return Blocking(tiles, ladder(32, 2048), 1, cores, _LEAST_TILED, 512, nonpositive=_NONPOSITIVE)


def _tiles(cores: int, demand: Demand) -> Tiles:
    """Each block of rows packs the other operands again, so it is as tall as the L2 cache and the
    balance between cores allow, and taller for a deep product. Short ones skip more of a mask."""
    if demand.sizes.columns:
        return Tiles(rows=192, keys=1, columns=256)
    if demand.width > 512:
        return Tiles(384, 1024)
    rows = demand.sizes.rows
    blocks = max(-(-rows // _TALL), -(-_BLOCKS_A_CORE * cores // max(1, demand.items)))
    if demand.is_masked or demand.products > 1 or blocks * _SHORT > rows:
        return Tiles(_SHORT, _KEYS)
    return Tiles(-(-rows // (blocks * _ROW_GRAIN)) * _ROW_GRAIN, _KEYS)
