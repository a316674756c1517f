"""The parallel loops of a group: their order, and into how many parts they split its sweep."""

from __future__ import annotations

import math

from tilewright import sym
from tilewright.schedule.tiling.blocking import Blocking
from tilewright.schedule.tiling.groups import Group
from tilewright.schedule.tiling.tiles import coordinate, own
from tilewright.sym import Int, Var

_FEW_ROWS, _MOST_SPLITS, _LEAST_TRIPS = 16, 16, 4
_MOST_SIDE_BY_SIDE = 32
"""So many heads may go through their blocks in step, which leaves only short blocks for the end.
With more, too few of the blocks that run together would share their keys in the cache."""
_ROWS_TOGETHER = 8
"""The blocks of rows that take their columns in step, to share both operands in the cache."""
_MOST_MERGED = 1 << 14
"""The elements of the partial sums that one block combines."""


class Grid:
    def __init__(
        self, group: Group, sizes: dict[Var, int], blocking: Blocking, is_rising: bool
    ) -> None:
        """If it `is_rising`, the last rows take longest, and so start first."""
        self.group, self.sizes, space = group, sizes, group.space
        self.at, self.loops = self.laid_out(sizes)
        if blocking.is_on_chip and space.rows and space.columns:
            self.share_columns(space.rows)
        elif blocking.is_on_chip and space.rows and (block := self.loops[-1]).hi != 0:
            if is_rising and not group.demand.sizes.depth:
                self.at[space.rows] = (block.hi - block) * sizes[space.rows]
            if space.items and sym.upper_bound(self.loops[-2]) < _MOST_SIDE_BY_SIDE:
                self.loops[-2:] = block, self.loops[-2]
        may_split = space.keys and not (group.online.across or group.members)
        self.splits = self.split_count(blocking) if may_split else 1

    def laid_out(self, sizes: dict[Var, int]) -> tuple[dict[Var, Int], list[Var]]:
        """The position of each parallel loop, and the coordinates that give it."""
        space, members, loops = self.group.space, self.group.members, []
        at: dict[Var, Int] = {}
        for var in (*space.items, *space.blocks):
            size, name = sizes.get(var, 1), "block" if var in sizes else "item"
            size = members.size if members and var is members.item else size
            loops.append(coordinate(sym.ceildiv(var.length, size), name))
            at[var] = own(loops[-1]) * size
        return at, loops

    def share_columns(self, rows: Var) -> None:
        count = self.loops[-2].hi + 1
        together = math.gcd(count, _ROWS_TOGETHER) if isinstance(count, int) else 1
        outer, inner = coordinate(sym.floordiv(count, together)), coordinate(together)
        self.loops[-2:] = outer, self.loops[-1], inner
        self.at[rows] = (own(outer) * together + own(inner)) * self.sizes[rows]

    def split_count(self, blocking: Blocking) -> int:
        space, demand = self.group.space, self.group.demand
        assert space.keys is not None
        blocks, units = sym.product(var.hi + 1 for var in self.loops), blocking.units
        trips = (sym.upper_bound(space.keys) + 1) // self.sizes[space.keys]
        if not space.rows or self.sizes[space.rows] <= _FEW_ROWS:
            wanted = -(-units * (1 + blocking.is_on_chip) // max(1, sym.lower_bound(blocks)))
        elif not demand.sums and not space.columns:  # its parts are small, and its steps long
            wanted = -(-8 * units // max(1, sym.lower_bound(blocks)))
        else:
            wanted = units // max(1, sym.upper_bound(blocks))
        least = 1 if demand.width > 1024 or demand.sizes.depth else _LEAST_TRIPS
        return max(1, min(wanted, trips // least, _MOST_SPLITS))

    def for_merging(self) -> tuple[dict[Var, int], dict[Var, Int], list[Var]]:
        """The steps, the positions and the loops of the kernel that combines the splits."""
        sizes, space = dict(self.sizes), self.group.space
        width = sizes[space.columns] if space.columns else max(1, self.group.demand.sums)
        each = self.splits * width
        while space.rows and sizes[space.rows] % 2 == 0 and each * sizes[space.rows] > _MOST_MERGED:
            sizes[space.rows] //= 2
        return sizes, *self.laid_out(sizes)
