"""Drops the initial value of a tensor of which every element is replaced before any is read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tilewright import sym
from tilewright.errors import Span
from tilewright.ir import BRANCH, LOOP, Function, Node, Region, Value
from tilewright.ir.control import is_parallel
from tilewright.ir.rewrite import Rewriter
from tilewright.lazy import np
from tilewright.ops.generate import EMPTY
from tilewright.ops.slicing import INSERT
from tilewright.ops.writes import inserts_to, writes_to
from tilewright.schedule.prune import prune
from tilewright.schedule.windows import Write, listed, located
from tilewright.sym import Int

_MOST_WINDOWS, _MOST_CELLS = 1 << 16, 1 << 22


def drop_overwritten(function: Function) -> Function:
    return prune(_Dropper().run(function))


def zeroed_for_grids(function: Function) -> dict[Span | None, Span | None]:
    """Each `tf.empty` that a grid writes and whose zeros have stayed, and the grid's insert."""
    return {
        operand.node.span: inserts[0].span
        for node in function.body.nodes
        if any(map(is_parallel, node.walk()))
        for at, operand in enumerate(node.operands)
        if operand.node and _stands_for_empty(operand) and (inserts := inserts_to(node, at))
    }


def _stands_for_empty(value: Value) -> bool:
    """Whether it is the zeros of a `tf.empty`, which its program means to replace."""
    return value.node is not None and "empty" in value.node.attrs


class _Dropper(Rewriter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        for at, operand in enumerate(operands[: len(node.results)]):
            if _stands_for_empty(operand):
                writes = [*_writes_from(self.old_region, node, at)]
                is_dead = any(map(_fills_tensor, writes)) or _cover(writes)
            else:
                inserts = (writes_to(node, at) or []) if node.op is LOOP else []
                is_lone = [write.op for write in inserts] == [INSERT]
                is_dead = is_lone and _fills_tensor(*located(node, inserts))
            if is_dead:
                operands[at] = self.b.emit(EMPTY, type=operand.type)
        return super().rewrite(node, operands)


def _writes_from(region: Region, node: Node, at: int) -> Iterator[Write]:
    """The writes to a node's operand, up to the first node that reads the tensor."""
    while at < len(node.results) and (inserts := writes_to(node, at)) is not None:
        if any(write.attrs.get("combine") for write in inserts):
            return
        yield from located(node, inserts_to(node, at))
        value = node.results[at]
        if region.use_counts.get(value) != 1 or value in region.results:
            return
        node = region.nodes[region.last_uses[value]]
        if value not in node.operands:
            return
        at = node.operands.index(value)


def _fills_tensor(write: Write) -> bool:
    if any(node.op is BRANCH or "until" in node.attrs for node, _ in write.path):
        return False
    sides = [*zip(write.offsets, write.extents, write.insert.result.type.extents, strict=True)]
    loops = write.loops
    movers = [
        [loop for loop in loops if loop.attrs["var"] in sym.free_vars(side)] for side in sides
    ]
    return all(sum(loop in own for own in movers) == 1 for loop in loops) and all(
        _fills_axis(own, *side) for own, side in zip(movers, sides, strict=True)
    )


def _fills_axis(loops: Sequence[Node], start: Int, length: Int, whole: Int) -> bool:
    """Whether the windows, taken as the digits of one number, lie end to end over the axis."""
    digits, rebuilt = [], 0
    for loop in loops:
        var, stop, step = (loop.attrs[key] for key in ("var", "stop", "step"))
        scale = sym.substitute(start, {var: 1}) - sym.substitute(start, {var: 0})
        if step == 1 and sym.upper_bound(scale) < 0:  # it runs from the last window to the first
            var, scale = stop - 1 - var, -scale
        is_even = sym.is_static(scale) and sym.is_static(step) and sym.is_static(stop)
        if loop.attrs["start"] != 0 or not is_even or min(map(sym.lower_bound, (step, scale))) < 1:
            return False
        digits.append((step * scale, stop * scale))
        rebuilt += var * scale
    digits.sort(key=lambda digit: sym.upper_bound(digit[0]))
    needed = [*(stride for stride, _ in digits), whole]
    return (
        start == rebuilt
        and sym.proves_le(sym.minimum(needed[0], whole - start), length)
        and all(_reaches(reach, n) for n, (_, reach) in zip(needed[1:], digits, strict=True))
    )


def _reaches(reach: Int, needed: Int) -> bool:
    """The bounds of a quotient know only constant divisors, and `ceildiv(n, k) * k` has others."""
    return sym.proves_le(needed, reach) or any(
        sym.lower_bound(k) > 0 and reach == sym.ceildiv(needed, k) * k for k in sym.atoms_of(reach)
    )


def _cover(writes: Sequence[Write]) -> bool:
    """Whether the windows of all the writes, listed one by one, leave no gap."""
    whole = writes[0].insert.result.type.extents if writes else ()
    found = [listed(write, {}, _MOST_WINDOWS) for write in writes if not write.unknowns]
    if not (known := [*filter(None, found)]) or sym.free_vars(whole) or not whole:
        return False
    starts, stops = (np.concatenate([windows[end] for windows in known]) for end in (0, 1))
    edges = [np.unique([0, n, *starts[:, dim], *stops[:, dim]]) for dim, n in enumerate(whole)]
    if math.prod(map(len, edges)) > _MOST_CELLS:
        return False
    covered = np.zeros([len(own) - 1 for own in edges], bool)
    firsts, lasts = (
        np.transpose([*map(np.searchsorted, edges, ends.T)]).tolist() for ends in (starts, stops)
    )
    for first, last in zip(firsts, lasts, strict=True):
        covered[tuple(map(slice, first, last))] = True
    return bool(covered.all())
