"""Reductions, and the ops that normalize rows."""

from __future__ import annotations

from tilewright import sym
from tilewright.autodiff.algebra import (
    Expr,
    apply,
    part_in,
    where,
)
from tilewright.autodiff.cotangents import Cotangents
from tilewright.autodiff.row_sums import row_sum
from tilewright.autodiff.rules.table import rule
from tilewright.ir import Node
from tilewright.ops import elementwise as ew
from tilewright.ops import norms, reduce, views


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
