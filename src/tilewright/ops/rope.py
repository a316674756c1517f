"""Rotary position embedding, in the form that pairs element `i` with element `i + d / 2`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, TensorType, Value, Work
from tilewright.ir.numerics import convert, widen
from tilewright.ir.types import show_shape
from tilewright.lazy import Array, np
from tilewright.ops import blocks, gather, shapes, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite
from tilewright.ops.generate import positions
from tilewright.ops.slicing import flip
from tilewright.sym import Int


def _rows(table: TensorType, ids: TensorType) -> TensorType:
    """The rows of a table at each position, with a unit axis for the heads."""
    spread = ids.taking([*range(ids.rank), None, None])
    rows = spread.resized(ids.rank + 1, *shapes.axis_of(table, 1))
    return replace(rows, dtype=table.dtype, storage=table.storage)


class _Rope(Composite, gather.Indexed):
    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return tuple(operands[:2])

    def index_bounds(self, types: Sequence[TensorType], attrs: Attrs) -> dict[int, Int]:
        return {4: sym.minimum(types[2].extents[0], types[3].extents[0])}

    def evaluate(
        self, node: Node, operands: Sequence[Array], number: Evaluate
    ) -> tuple[Array, ...]:
        *turned, cos, sin, ids = operands
        gather.check_index_array(ids, min(len(cos), len(sin)))
        results = []
        for array, result in zip(turned, node.results, strict=True):
            x, half = widen(array), array.shape[-1] // 2
            along, across = (ew.clip_to(widen(t[ids])[..., None, :], x.shape) for t in (cos, sin))
            partner = np.concatenate([-x[..., half:], x[..., :half]], axis=-1)
            results.append(convert(x * along + partner * across, result.type.dtype))
        return tuple(results)

    def work(self, node: Node) -> Work:
        q, k, cos, sin, ids = (operand.type for operand in node.operands)
        reads = (q, k, _rows(cos, ids), _rows(sin, ids), ids)
        return Work((Count("flop", q, 3), Count("flop", k, 3)), reads, (q, k))

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        *turned, cos, sin, ids = operands
        halves = [2, sym.floordiv(cos.type.extents[1], 2)]
        flat = views.regroup(b, ids, 0, ids.type.rank, [ids.type.elements])
        flat = gather.checked(b, flat, self.index_bounds([x.type for x in operands], attrs)[4])

        def rows(table: Value) -> Value:
            found = gather.lookup(b, table, flat, 0)
            found = views.window(
                b,
                views.regroup(b, found, 0, 1, [*ids.type.extents, 1]),
                _rows(table.type, ids.type),
            )
            return in_halves(found)

        def in_halves(x: Value) -> Value:
            return views.regroup(b, x, x.type.rank - 1, 1, halves)

        def turn(whole: Value) -> Value:
            x = in_halves(whole)
            side = x.type.rank - 2
            own, partner, along, across = (
                ew.as_dtype(b, term, DType.f32) for term in (x, flip(b, x, side), *tables)
            )
            sign = ew.SUB(b, ew.MUL(b, positions(b, x.type, side, DType.f32), 2), 1)
            y = ew.ADD(b, ew.MUL(b, own, along), ew.MUL(b, ew.MUL(b, partner, sign), across))
            y = views.regroup(b, ew.as_dtype(b, y, x.type.dtype), side, 2, whole.type.extents[-1:])
            return views.window(b, y, whole.type)

        tables = rows(cos), rows(sin)
        return [*map(turn, turned)]


ROPE = _Rope("rope")


def rope(
    b: Builder, q: Value, k: Value, cos_cache: Value, sin_cache: Value, pos_ids: Value
) -> tuple[Value, ...]:
    """`q` and `k` are `[..., seq, heads, d]`, the tables `[positions, d]`, and `pos_ids`
    `[..., seq]`."""
    q, k, cos, sin, ids = (
        blocks.settle(b, specs.tensor(x, "rope")) for x in (q, k, cos_cache, sin_cache, pos_ids)
    )
    shapes.check_kind("`pos_ids`", ids.type.dtype, shapes.INTEGERS)
    width = cos.type.extents[-1] if cos.type.rank == sin.type.rank == 2 else None
    for x in (q, k, cos, sin):
        shapes.check_kind("rope", x.type.dtype, shapes.FLOATS)
        if width is None or x.type.extents[-1:] != (width,):
            raise _misfit(q, k, cos, sin, ids)
    assert width is not None
    b.require(
        sym.equal(sym.mod(width, 2), 0),
        "`rope` turns pairs of elements, and a head has {}",
        width,
        help="slice an even number of elements, and join the rest back afterwards",
    )
    turned = []
    for x in (q, k):
        common = shapes.broadcast("rope", [x.type, _rows(cos.type, ids.type)])
        if common.shape != x.type.shape:
            raise _misfit(q, k, cos, sin, ids)
        turned.append(views.narrow(b, x, common.extents))
    return b.emit_all(ROPE, *turned, cos, sin, ids)


def _misfit(*operands: Value) -> ProgramError:
    return ProgramError(
        f"`rope` cannot take shapes {', '.join(show_shape(x.type.shape) for x in operands)}",
        help="give q and k as (batch, seq, heads, d), the tables as (positions, d), "
        "and `pos_ids` as (seq,) or (batch, seq)",
    )
