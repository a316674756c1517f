"""The bytes that the collectives of a host program send, summed in closed form."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilewright import sym
from tilewright.analysis.nest import ControlNest, number
from tilewright.distributed.mesh import LEVEL, coordinates, device_axes
from tilewright.ir import BRANCH, LOOP, Node, Region
from tilewright.layout import MeshAxis
from tilewright.ops.collectives import START, CollectiveKind
from tilewright.sym import Int


def group_size(node: Node) -> int:
    return number(sym.product(axis.size for axis in node.attrs["axes"]))


def group_bytes(node: Node) -> Int:
    """The size of the group times the bytes that one device sends, or else that it receives. Over
    a whole group, those are the same."""
    attrs, source = node.attrs, node.operands[1].type
    kind, size = attrs["kind"], group_size(node)
    common: Int = 1
    for held, extent, wanted, room in zip(
        attrs["held"], source.extents, attrs["wanted"], attrs["size"], strict=True
    ):
        if kind is CollectiveKind.ALL_GATHER and wanted == 0 and held != 0 and sym.is_static(room):
            common *= extent
        elif kind is not CollectiveKind.REDUCE_SCATTER:
            stop = sym.minimum(held + extent, wanted + room)
            common *= sym.maximum(0, stop - sym.maximum(held, wanted))
    elements = {
        CollectiveKind.ALL_GATHER: common * (size - 1) * size,
        CollectiveKind.ALL_TO_ALL: (sym.product(attrs["size"]) - common) * size,
        CollectiveKind.REDUCE_SCATTER: sym.product(attrs["size"]) * (size - 1) * size,
        CollectiveKind.ALL_REDUCE: common * 2 * (size - 1),
    }
    return elements[kind] * source.dtype.itemsize


def traffic(
    region: Region, count: int, nest: ControlNest
) -> Iterator[tuple[Node, float, int, bool]]:
    """Each start, its runs on the mean device, the bytes of all, and whether those are exact."""
    for node in region.nodes:
        if node.op is LOOP:
            yield from traffic(node.regions[0], count, nest.loop(node))
        elif node.op is BRANCH:
            holds = node.attrs["condition"]
            for arm, condition in zip(node.regions, (holds, 1 - holds), strict=True):
                yield from traffic(arm, count, nest.when(condition))
        elif node.op is START:
            each = group_bytes(node)
            axes = device_axes(sym.free_vars([each]))
            if any(a.overlaps(b) for a, b in itertools.combinations(axes, 2)):
                rank = MeshAxis.of("rank", LEVEL, count, 1)
                each, axes = sym.substitute(each, coordinates(axes, rank)), frozenset([rank])
            total, exact = nest.total(each, axes)
            summed = number(sym.product(axis.size for axis in axes | nest.axes))
            sent = number(total) * count // (summed * group_size(node))
            yield node, nest.runs(), sent, exact
