"""Finds the inserts that replace nothing that has a gradient, as when a loop fills a new tensor.

The reverse of an insert reads a window of the cotangent, and then zeroes it. These need only read,
so the cotangent is not copied, and the units of a mesh need not wait for each other.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeAlias

from tilewright import sym
from tilewright.ir import LOOP, Node, Region, Value
from tilewright.ops.slicing import INSERT
from tilewright.ops.writes import writes_to
from tilewright.schedule.sharing import are_disjoint
from tilewright.sym import Int

Box: TypeAlias = tuple[Sequence[Int], Sequence[Int]]
"""Offsets and extents."""
_MOST_EARLIER = 64


def are_apart(one: Box, two: Box) -> bool:
    return any(
        sym.proves_le(start + extent, other) or sym.proves_le(other + length, start)
        for start, extent, other, length in zip(*one, *two, strict=True)
    )


def first_writes(body: Region, active: Collection[Value]) -> set[Node]:
    owners = {
        param: (node, at)
        for node in body.walk()
        for region in node.regions
        for at, param in enumerate(region.params)
    }

    def is_first(write: Node) -> bool:
        target = write.operands[0]
        for _ in range(_MOST_EARLIER):
            if target not in active:
                return True
            if target in owners:
                node, at = owners[target]
                if writes_to(node, at) != [write] or (node.op is LOOP and not _moves(write, node)):
                    return False
            else:
                node, at = target.node, 0  # type: ignore[assignment]
                if node is None or node.op is not INSERT or node.attrs.get("shared"):
                    return False
                if not are_apart(_box(node), _box(write)):
                    return False
            target = node.operands[at]
        return False

    return {x for x in body.walk() if x.op is INSERT and x.result in active and is_first(x)}


def _box(insert: Node) -> Box:
    return insert.attrs["offsets"], insert.operands[1].type.extents


def _moves(write: Node, loop: Node) -> bool:
    """Whether the windows of all the trips, on all the units, keep apart."""
    var, step = loop.attrs["var"], loop.attrs["step"]
    inner = sym.free_vars(node.attrs.get("var") for node in loop.regions[0].walk())

    def is_past(offset: Int, extent: Int) -> bool:
        stride = sym.substitute(offset, {var: var + step}) - offset
        is_even = sym.is_static(stride) and inner.isdisjoint(sym.free_vars([offset]))
        return is_even and any(
            sym.proves_le(sym.static_bound(extent), x) for x in (stride, -stride)
        )

    shared = write.attrs.get("shared", ())
    return any(map(is_past, *_box(write))) and all(are_disjoint([write], axis) for axis in shared)
