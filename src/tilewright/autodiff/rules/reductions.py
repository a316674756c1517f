"""Reductions, products and the ops that normalize rows."""

from __future__ import annotations

from tilewright import sym
from tilewright.autodiff.algebra import (
    Expr,
    apply,
    cast,
    part_in,
    repeated_axes,
    typical_elements,
    where,
)
from tilewright.autodiff.cotangents import Cotangents
from tilewright.autodiff.row_sums import row_sum
from tilewright.autodiff.rules.table import rule
from tilewright.ir import Builder, DType, Node, TensorType, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import norms, reduce, views
from tilewright.ops.matmul import MATMUL


@rule(reduce.SUM, reduce.MEAN)
def total(ct: Cotangents, node: Node) -> None:
    (x,), g = node.operands, ct[node.result]
    if node.op is reduce.MEAN:
        g /= sym.product(x.type.extents[dim] for dim in node.attrs["dims"])
    ct.add(x, views.expand(ct.b, g.value, x.type))


@rule(reduce.MAX, reduce.MIN, reduce.ABS_MAX)
def extreme(ct: Cotangents, node: Node) -> None:
    """Equal extremes share the gradient. The extreme is taken of the very elements that it is
    compared with, since a loop may compute those again, and round them differently."""
    (x,), dims = node.operands, node.attrs["dims"]
    own = Expr(ct.b, x)
    sizes = apply(ew.ABS, own) if node.op is reduce.ABS_MAX else own
    best = sizes.reduce(dims, reduce.MIN if node.op is reduce.MIN else reduce.MAX)
    hits = where(sizes.equals(best), 1)
    update = ct[node.result] / hits.reduce(dims) * hits
    ct.add_broadcast(x, update if sizes is own else update * apply(ew.SIGN, own), x.type)


@rule(reduce.PROD)
def product(ct: Cotangents, node: Node) -> None:
    """The product of the other elements. A lone zero among them stays a factor, for the sake of
    second derivatives."""
    (operand,), dims = node.operands, node.attrs["dims"]
    x = Expr(ct.b, operand)
    is_zero = x.equals(0)
    factors, marks, zeros = where(is_zero, 1, x), where(is_zero, 1), where(is_zero, x)
    count, zero = marks.reduce(dims) - marks, zeros.reduce(dims) - zeros
    others = factors.reduce(dims, reduce.PROD) / factors
    others = where(count.equals(0), others, where(count.equals(1), others * zero))
    ct.add_broadcast(operand, ct[node.result] * others, operand.type)


@rule(norms.SOFTMAX)
def softmax(ct: Cotangents, node: Node) -> None:
    y = node.result
    centred = ct[y] - row_sum(ct, y, node.attrs["dims"], weighted=True)
    ct.add_broadcast(node.operands[0], Expr(ct.b, y) * centred, y.type)


@rule(norms.LOG_SOFTMAX)
def log_softmax(ct: Cotangents, node: Node) -> None:
    y = node.result
    spread = apply(ew.EXP, Expr(ct.b, y)) * row_sum(ct, y, node.attrs["dims"])
    ct.add_broadcast(node.operands[0], ct[y] - spread, y.type)


@rule(norms.RMS_NORM, norms.LAYER_NORM)
def norm(ct: Cotangents, node: Node) -> None:
    b, y, dims = ct.b, node.result, node.attrs["dims"]
    x, weight, *_ = (Expr(b, part_in(b, operand, y.type)) for operand in node.operands)
    g, centres = ct[y], node.op is norms.LAYER_NORM
    centred = x - x.reduce(dims, reduce.MEAN) if centres else x
    power = apply(ew.SQUARE, centred).reduce(dims, reduce.MEAN)
    scale = apply(ew.RSQRT, power + node.attrs["eps"])
    normed, pull = centred * scale, g * weight
    along = pull - normed * (pull * normed).reduce(dims, reduce.MEAN)
    along = along - pull.reduce(dims, reduce.MEAN) if centres else along
    for operand, update in zip(node.operands, (along * scale, g * normed, g), strict=False):
        ct.add_broadcast(operand, update, y.type)


@rule(MATMUL)
def matmul(ct: Cotangents, node: Node) -> None:
    """The products take the dtype of the operands, if that has 16 bits, and give f32."""
    b, y = ct.b, node.result.type
    dtype = own if (own := node.operands[0].type.dtype).bits >= 16 else DType.bf16
    space = MATMUL.space(*(x.type for x in node.operands))
    *batch, rows, columns, depth = range(space.rank)
    spaces = space.taking([*batch, rows, depth]), space.taking([*batch, depth, columns])
    left, right = (
        cast(b, part_in(b, x, like), dtype) for x, like in zip(node.operands, spaces, strict=True)
    )
    g = cast(b, ct.total(node.result), dtype)
    factors = (g, _transposed(b, right)), (_transposed(b, left), g)
    for x, like, (one, two) in zip(node.operands, spaces, factors, strict=True):
        if not ct.wants(x):
            continue
        repeated = [dim for dim in repeated_axes(x.type, like) if dim in batch]
        largest = max(typical_elements(factor.type) for factor in (one, two))
        if repeated and (x.type.rank == 2 or typical_elements(like) > largest):
            one = _transposed(b, _deepened(b, _transposed(b, one), repeated, y))
            two = _deepened(b, two, repeated, y)
        if _is_stored_transposed(x):
            update = b.emit(MATMUL, _transposed(b, two), _transposed(b, one), dtype=DType.f32)
            update = _transposed(b, update)
        else:
            update = b.emit(MATMUL, one, two, dtype=DType.f32)
        ct.add_broadcast(x, Expr(b, update), like)


def _transposed(b: Builder, x: Value) -> Value:
    rank = x.type.rank
    return views.permute(b, x, [*range(rank - 2), rank - 1, rank - 2])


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
