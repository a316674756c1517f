"""Tile and fuse: computes a result tile by tile, with the window that it needs of each producer.

`cones` finds the values that need never be stored, and `groups` what is computed together. `labels`
and `windows` pull a tile back through the ops' indexing maps. `online` rescales sums as a running
maximum grows, `masks` and `listing` find the tiles that add nothing, and `loops` writes the loops.
`pieces` and `readers` first restate what would stop a sweep. `members` sums over heads, and
`chunks` bounds what is stored anyway.
"""

from tilewright.schedule.tiling.blocking import Blocking, Demand, Tiles
from tilewright.schedule.tiling.rewrite import stream

__all__ = ["Blocking", "Demand", "Tiles", "stream"]
