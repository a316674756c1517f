"""Computes a product of a product a tile at a time, so that the one in the middle is never stored.

Attention becomes flash attention this way, however it is spelled. `candidates` finds such products,
`windows` pulls one tile of the result back through its producers, `online` rescales sums as a
running maximum grows, `masks` finds the tiles that add nothing, and `loops` writes the loops.
"""

from tilewright.schedule.streaming.loops import Blocking, Tiles, stream

__all__ = ["Blocking", "Tiles", "stream"]
