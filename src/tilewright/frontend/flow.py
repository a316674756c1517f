"""Use-def queries: where a region's results come from."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import BRANCH, CALL, LOOP, MESH, READ_INDEX, Node, Value, trip_count
from tilewright.ops.generate import FILL
from tilewright.sym import Int


def written_into(value: Value, memo: dict[Value, Value] | None = None) -> Value:
    """The tensor that `value` is, but for windows inserted into it."""
    memo = {} if memo is None else memo
    start = value
    while value not in memo and value.node and (earlier := _before(value, value.node, memo)):
        value = earlier
    memo[start] = memo.get(value, value)
    return memo[start]


def _before(value: Value, node: Node, memo: dict[Value, Value]) -> Value | None:
    at = node.results.index(value)
    if node.op.is_update:
        return node.operands[0]
    if node.op is MESH:
        return node.regions[0].results[at]
    if node.op is CALL:
        body = node.attrs["callee"].body
        root = written_into(body.results[at], memo)
        return node.operands[body.params.index(root)] if root in body.params else None
    if node.op in (LOOP, BRANCH) and all(
        written_into(region.results[at], memo) is region.params[at] for region in node.regions
    ):
        return node.operands[at]
    return None


def after_last_trips(nodes: Sequence[Node], extent: Int) -> Int:
    """An extent that loops among `nodes` have carried, as their last trips leave it."""
    for node in reversed(nodes):
        if sym.is_static(extent):
            break
        if node.op is MESH:
            extent = after_last_trips(node.regions[0].nodes, extent)
        elif node.op is CALL:
            extent = after_last_trips(node.attrs["callee"].body.nodes, extent)
        elif node.op is READ_INDEX and (last := _last_yield(node.operands[0])) is not None:
            extent = sym.substitute(extent, {node.attrs["var"]: last})
    return extent


def _last_yield(carry: Value) -> Int | None:
    loop = carry.node
    if loop is None or loop.op is not LOOP or "until" in loop.attrs:
        return None
    (body,) = loop.regions
    source = body.results[loop.results.index(carry)].node
    start, stop, step = (loop.attrs[key] for key in ("start", "stop", "step"))
    trips = trip_count(start, stop, step)
    if source is None or source.op is not FILL or not sym.proves_le(1, trips):
        return None
    yielded = after_last_trips(body.nodes, source.attrs["value"])
    return sym.substitute(yielded, {loop.attrs["var"]: start + (trips - 1) * step})


def keeps_axis(nodes: Sequence[Node], source: Value, result: object, capacity: Int) -> bool:
    """Whether `result` is computed from `source` through tensors with an axis of this capacity."""
    reached = {source}
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(value for value in node.results if _has_axis(value, capacity))
    return isinstance(result, Value) and result in reached


def _has_axis(value: Value, capacity: Int) -> bool:
    type = value.type
    return capacity in type.shape or any(b.capacity == capacity for b in type.layout.blocks)
