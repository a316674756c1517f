"""Marks the tiles that a block loads once, and then slices where they lie on the chip.

A slice of any other tile is a load of its own from global memory, which needs no barrier.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import Function, Node, Region, Storage, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.packing import PAD
from tilewright.ops.reshard import RESHARD
from tilewright.ops.views import PERMUTE, WINDOW

_WORTH_SHARING = 1.5
"""A tile in registers goes through shared memory if it would else be loaded this many times."""


def keep_tiles(function: Function) -> Function:
    """Sets `resident` on the reshard of each."""
    return _Marker().run(function)


def _is_slice(node: Node) -> bool:
    if node.op is not WINDOW:
        return node.op is PAD
    moves = set(node.attrs["starts"]) - {0} or set(node.attrs["steps"]) - {1}
    return bool(moves) or node.result.type.shape != node.operands[0].type.shape


def _is_broadcast(node: Node) -> bool:
    """As in `x[:, None]`. A new first axis before a matrix is a product's batch."""
    if node.op is not PERMUTE:
        return False
    old, new = node.operands[0].type, node.result.type
    return old.rank == 1 or (new.rank > old.rank and new.shape[0] != 1)


def _is_resident(tile: Value, region: Region) -> bool:
    readers = [*filter(None, region.inner_users[tile])]
    type, size = tile.type, sym.upper_bound(tile.type.elements)
    # `wgmma` needs to know the order of an 8-bit float's tile, which only a load gives.
    if sym.free_vars(type.shape) or (type.dtype.is_float and type.dtype.bits < 16):
        return False
    if type.storage is Storage.smem and any(map(_is_broadcast, readers)):
        return True  # each thread of a row would else load its own copy
    if not (slices := [node for node in readers if _is_slice(node)]):
        return False
    if type.storage is Storage.smem:
        return len(readers) > 1 or slices[0] not in region.nodes
    taken = sum(sym.upper_bound(node.result.type.elements) for node in slices)
    taken += size * (len(readers) > len(slices))
    return type.storage is Storage.rmem and taken > _WORTH_SHARING * size


class _Marker(Rewriter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is RESHARD and _is_resident(node.result, self.old_region):
            return self.clone(node, operands, {**node.attrs, "resident": True})
        return super().rewrite(node, operands)
