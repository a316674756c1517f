"""When the units along a mesh axis can run a node on their own, without waiting for each other."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import LOOP, Node
from tilewright.ir.control import control_axes
from tilewright.layout import MeshAxis, varying_axes
from tilewright.ops.collectives import communicates
from tilewright.ops.writes import accumulates, is_placed_by_data, writes_to
from tilewright.sym import Int


def shared_results(node: Node, axis: MeshAxis) -> list[int]:
    """The positions of the results that all units write together."""
    return [at for at, result in enumerate(node.results) if axis not in result.type.varies]


def runs_alone(node: Node, axis: MeshAxis) -> bool:
    """Whether one unit can finish the node before the next one starts it."""
    if not node.regions or axis in control_axes(node):
        return True
    if communicates(node):
        return False
    loops = (n for n in node.walk() if n.op is LOOP and not n.attrs.get("parallel"))
    repeated = {child for loop in loops for child in loop.regions[0].walk()}
    merging = {child for child in node.walk() if axis in child.op.merges(child.attrs)}
    for at in shared_results(node, axis):
        writes = writes_to(node, at)
        if writes is None or not merging.issuperset(writes):
            return False
        if (len(writes) > 1 or repeated & {*writes}) and not commute(writes, axis):
            return False
        merging.difference_update(writes)
    return not merging


def commute(writes: Sequence[Node], axis: MeshAxis) -> bool:
    """Whether one unit may make all of these writes before another makes any."""
    only_add = all(write.attrs.get("combine") for write in writes)
    return only_add or is_placed_by_data(writes, axis) or are_disjoint(writes, axis)


def lanes(writes: Sequence[Node], axis: MeshAxis) -> int:
    """Sums keep their order if the units that are a multiple of this number apart run in turn.
    0 if none need to."""
    ordered = [write for write in writes if accumulates(write) and not write.attrs["atomic"]]
    if are_disjoint(writes, axis):
        return 0
    return math.gcd(*(dict(write.attrs["copies"]).get(axis, 1) for write in ordered))


def are_disjoint(writes: Sequence[Node], axis: MeshAxis) -> bool:
    """Whether each unit provably keeps to a band of its own along some tensor axis.

    The language promises this for the windows of one insert, but not between two inserts, nor
    between two trips of a loop.
    """
    if not writes:
        return True
    return any(
        in_bands([span(write, dim) for write in writes], axis)
        for dim in range(writes[0].result.type.rank)
    )


def span(write: Node, dim: int) -> tuple[Int, Int]:
    """The start and the length of what it may write along an axis."""
    if dim in write.attrs.get("dims", ()):
        return 0, write.result.type.extents[dim]
    start, count = write.attrs["offsets"][dim], write.operands[1].type.extents[dim]
    step = write.attrs["steps"][dim] if "steps" in write.attrs else 1
    return start + min(step, 0) * (count - 1), abs(step) * (count - 1) + 1


def in_bands(windows: Sequence[tuple[Int, Int]], axis: MeshAxis) -> bool:
    first = windows[0][0]
    width = sym.substitute(first, {axis: 1}) - sym.substitute(first, {axis: 0})
    if not sym.is_static(width) or width == 0 or sym.lower_bound(width) < 0:
        return False
    period = width * axis.size
    inside = []
    for offset, extent in windows:
        rest = offset - width * axis
        if axis in varying_axes([rest]):
            return False
        if isinstance(period, int):  # bands may be dealt out cyclically
            terms = sym.summands(rest)
            rest = sum(t for t in terms if isinstance(t, int) or not sym.is_multiple(t, period))
        inside.append((rest, extent))
    base = min(sym.lower_bound(rest) for rest, _ in inside)
    return all(sym.proves_le(rest + extent, base + width) for rest, extent in inside)
