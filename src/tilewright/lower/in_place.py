"""Which results take over memory: of a donated parameter, or of a tensor that their grid reads as
it writes, as in `x[m.b] = x[m.b] * 2`."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set

from tilewright import sym
from tilewright.ir import BRANCH, LOOP, Node, Region, Value
from tilewright.layout import varying_axes
from tilewright.lower import host
from tilewright.lower.buffers import View
from tilewright.ops.collectives import START, WAIT
from tilewright.ops.matmul import MATMUL
from tilewright.ops.slicing import INSERT
from tilewright.ops.views import WINDOW
from tilewright.schedule.kernel import final_update


def carried_operand(value: Value) -> Value | None:
    """The operand whose memory a result takes over, where it can."""
    node = value.node
    if node and (node.op in (LOOP, BRANCH, START, WAIT) or final_update(node)):
        return node.operands[node.results.index(value)]
    return None


def pair_donations(body: Region, donated: Collection[int]) -> dict[int, int]:
    """A donated parameter holds the result that updates it, or else one of its type."""
    pairs: dict[int, int] = {}
    for by_descent in (True, False):
        for at, result in enumerate(body.results):
            origin = result
            while earlier := carried_operand(origin):
                origin = earlier
            for position in sorted(set(donated).difference(pairs.values())):
                param = body.params[position]
                if param is origin if by_descent else param.type.same_elements(result.type):
                    pairs.setdefault(at, position)
    return pairs


def reads_own_windows(loop: Node, at: int, olds: Set[Value], outer: tuple[Node, ...] = ()) -> bool:
    """Whether each unit reads of `olds`, the first contents of carry `at`, only the window that it
    then writes. No other unit touches that window."""
    if not loop.attrs.get("parallel"):
        return False
    (body,), grid = loop.regions, (*outer, loop)
    result, param = body.results[at], body.params[at]
    writer, readers = result.node, [x for x in body.nodes if not olds.isdisjoint(x.inputs)]
    if writer is None or param not in writer.operands or body.use_counts[param] != 1:
        return False
    if not olds.isdisjoint(body.results):
        return False
    if writer.op is LOOP:
        is_alone = readers == [writer] and olds.isdisjoint(writer.operands)
        return is_alone and reads_own_windows(writer, writer.operands.index(param), olds, grid)
    insert = final_update(writer) or writer
    if insert.op is not INSERT or writer.operands[0] is not param:
        return False
    if not varying_axes(insert.attrs["offsets"]) >= {each.attrs["var"] for each in grid}:
        return False
    unread = {reader.results[0] for reader in readers if _is_inside(reader, insert)}
    if len(unread) < len(readers):
        return False
    for (
        node
    ) in body.nodes:  # a view, and a product on a GPU, read their operands when they are used
        if (node.op.is_view or node.op is MATMUL) and not unread.isdisjoint(node.operands):
            unread.add(node.result)
    end = body.nodes.index(writer)
    return all(body.last_uses.get(value, end) <= end for value in unread)


def _is_inside(window: Node, insert: Node) -> bool:
    if window.op is not WINDOW or set(window.attrs["steps"]) - {1}:
        return False
    read = zip(window.attrs["starts"], window.attrs["extents"], strict=True)
    written = zip(insert.attrs["offsets"], insert.operands[1].type.extents, strict=True)
    return all(
        sym.proves_le(offset, start) and sym.proves_le(start + count, offset + length)
        for (start, count), (offset, length) in zip(read, written, strict=True)
    )


def reads_any(body: Sequence[host.Statement], views: Sequence[View]) -> bool:
    return any(
        statement.nest.reads(view.buffer)
        if isinstance(statement, host.Compute)
        else isinstance(statement, host.Read) and statement.source.buffer is view.buffer
        for statement in host.walk(body)
        for view in views
    )
