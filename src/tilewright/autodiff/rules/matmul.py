"""The two products that are the gradient of one."""

from __future__ import annotations

from collections.abc import Callable

from tilewright import sym
from tilewright.autodiff.algebra import Expr, apply, cast, part_in, repeated_axes, typical_elements
from tilewright.autodiff.cotangents import Cotangents
from tilewright.autodiff.rules.table import rule
from tilewright.ir import Builder, DType, Node, TensorType, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.matmul import MATMUL

_SMALL_SHARE = 8


@rule(MATMUL)
def matmul(ct: Cotangents, node: Node) -> None:
    """The products take the dtype of the operands, if that has 16 bits, and give f32."""
    b, y = ct.b, node.result.type
    dtype = own if (own := node.operands[0].type.dtype).bits >= 16 else DType.bf16
    space = MATMUL.space(*(x.type for x in node.operands))
    *batch, rows, columns, depth = range(space.rank)
    spaces = space.taking([*batch, rows, depth]), space.taking([*batch, depth, columns])
    left, right = (part_in(b, x, like) for x, like in zip(node.operands, spaces, strict=True))
    g, scaled = _unscaled(b, ct.total(node.result), left)
    left = scaled(left.node.operands[0]).value if scaled and left.node else left
    left, right, g = (cast(b, x, dtype) for x in (left, right, g))
    factors = (g, views.swap_last(b, right)), (views.swap_last(b, left), g)
    for at, (x, like, (one, two)) in enumerate(zip(node.operands, spaces, factors, strict=True)):
        if not ct.wants(x):
            continue
        repeated = [dim for dim in repeated_axes(x.type, like) if dim in batch]
        if repeated and not _sums_afterwards(x.type, like, [one.type, two.type]):
            one = views.swap_last(b, _deepened(b, views.swap_last(b, one), repeated, y))
            two = _deepened(b, two, repeated, y)
        if _is_stored_transposed(x):
            two, one = views.swap_last(b, two), views.swap_last(b, one)
            update = b.emit(MATMUL, two, one, dtype=DType.f32)
            update = views.swap_last(b, update)
        else:
            update = b.emit(MATMUL, one, two, dtype=DType.f32)
        ct.add_broadcast(x, scaled(update) if scaled and at == 0 else Expr(b, update), like)


def _sums_afterwards(operand: TensorType, terms: TensorType, factors: list[TensorType]) -> bool:
    """Whether the gradient of a broadcast operand is a product for each item and then a sum, or one
    deep product. The first needs memory for the `terms`, and the second whole factors, which may
    be as large as attention's scores."""
    margin = _SMALL_SHARE if operand.rank == 2 else 1
    is_small = typical_elements(terms) * margin <= max(map(typical_elements, factors))
    is_sure = any(sym.proves_le(terms.elements, factor.elements) for factor in factors)
    return is_small and (is_sure or operand.rank > 2)


def _unscaled(b: Builder, g: Value, left: Value) -> tuple[Value, Callable[[Value], Expr] | None]:
    """The cotangent before its rows were scaled, and the scaling, if an f32 left operand can take
    that instead. Divided by a softmax's sum, a cotangent would be too small for f16."""
    node, source = g.node, left.node
    is_narrowed = source and source.op is ew.CAST and source.operands[0].type.dtype is DType.f32
    if not (is_narrowed and left.type.dtype is DType.f16 and node and node.op in (ew.MUL, ew.DIV)):
        return g, None
    whole, factor = node.operands
    rows = g.type.resized(g.type.rank - 1, 1, 1)
    fits = whole.type.same_elements(g.type) and factor.type.same_elements(rows)
    if not fits or left.type.extents[:-1] != rows.extents[:-1]:
        return g, None
    return whole, lambda x: apply(node.op, Expr(b, x), Expr(b, factor))


def _is_stored_transposed(x: Value) -> bool:
    node = x.node
    if node is None or node.op is not views.PERMUTE:
        return False
    return bool(node.attrs["dims"][-2] == node.operands[0].type.rank - 1)


def _deepened(b: Builder, x: Value, dims: list[int], batch: TensorType) -> Value:
    """A right operand with these axes of the batch moved into the summed axis."""
    x, rank = views.pad_rank(b, x, batch.rank), batch.rank
    like = x.type
    for dim in dims:
        like = like.resized(dim, batch.shape[dim], batch.extents[dim])
    others = [None if dim in dims else dim for dim in range(rank - 2)]
    x = views.permute(b, views.expand(b, x, like), [*others, *dims, rank - 2, rank - 1])
    depth = sym.product(x.type.extents[rank - 2 : -1])
    return views.regroup(b, x, rank - 2, len(dims) + 1, [depth])
