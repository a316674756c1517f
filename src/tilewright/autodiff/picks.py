"""Reads `x[arange(rows), columns]` as `take_along_axis`, whose gradient needs no scatter."""

from __future__ import annotations

from tilewright.ir import Builder, Node, Op, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.gather import CHECK_READ, TAKE_ALONG
from tilewright.ops.generate import FILL, IOTA


def _source(x: Value, op: Op, *skipped: Op) -> Node | None:
    while x.node and x.node.op in skipped:
        x = x.node.operands[0]
    return x.node if x.node and x.node.op is op else None


def pick_from_rows(b: Builder, table: Value, index: Value) -> Value | None:
    """The gather, if it takes one element from each row of a flattened matrix."""
    flattened, places = _source(table, views.RESHAPE), _source(index, ew.ADD)
    if not (flattened and places and (table.type.rank, flattened.operands[0].type.rank) == (1, 2)):
        return None
    (x,), (starts, columns) = flattened.operands, places.operands
    scaled, checked = _source(starts, ew.MUL), _source(columns, CHECK_READ, ew.CAST)
    ramp = scaled and _source(scaled.operands[0], IOTA, ew.CAST, CHECK_READ)
    if not (scaled and checked and ramp and (step := _source(scaled.operands[1], FILL))):
        return None
    rows, length = x.type.extents
    found = ramp.attrs["start"], ramp.attrs["step"], step.attrs["value"], checked.attrs["extent"]
    sizes = {(v.type.shape, v.type.extents) for v in (ramp.result, columns, index)}
    if found != (0, 1, length, length) or sizes != {(x.type.shape[:1], (rows,))}:
        return None
    column = views.permute(b, checked.operands[0], [0, None])
    return views.permute(b, b.emit(TAKE_ALONG, x, column, dim=1), [0])
