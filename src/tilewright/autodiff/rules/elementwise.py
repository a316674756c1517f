"""Derivatives of elementwise ops. Where there is none, they give what PyTorch's do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.autodiff.algebra import Expr, apply, literal, part_in, repeated_axes, where
from tilewright.autodiff.cotangents import Cotangents, is_whole
from tilewright.autodiff.row_sums import row_sum
from tilewright.autodiff.rules.table import rule
from tilewright.ir import Node, Op, Value
from tilewright.ops import elementwise as ew

_LN_2 = math.log(2)
_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _gated(g: Expr, x: Expr, argument: Expr, slope: Expr | None = None) -> Expr:
    """Of `x * sigmoid(argument)`."""
    gate = apply(ew.SIGMOID, argument)
    return g * gate * ((x if slope is None else x * slope) * (1 - gate) + 1)


def _gelu_tanh(g: Expr, y: Expr, x: Expr) -> Expr:
    cubic = x * x * (_GELU_SCALE * _GELU_CUBIC)
    return _gated(g, x, x * (cubic + _GELU_SCALE), cubic * 3 + _GELU_SCALE)


def _gelu_erf(g: Expr, y: Expr, x: Expr) -> Expr:
    density = apply(ew.EXP, x * x * -0.5) * math.sqrt(0.5 / math.pi)
    return g * (apply(ew.ERF, x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density)


def _shared(g: Expr, loses: Expr, ties: Expr) -> Expr:
    return where(loses, 0, where(ties, g * 0.5, g))


DERIVATIVES: dict[Op, Sequence[Callable[..., Expr] | None]] = {
    ew.ADD: (lambda g, *_: g, lambda g, *_: g),
    ew.SUB: (lambda g, *_: g, lambda g, *_: -g),
    ew.MUL: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    ew.DIV: (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y / b)),
    ew.MAXIMUM: (
        lambda g, y, a, b: _shared(g, a < b, a.equals(b)),
        lambda g, y, a, b: _shared(g, b < a, a.equals(b)),
    ),
    ew.MINIMUM: (
        lambda g, y, a, b: _shared(g, a > b, a.equals(b)),
        lambda g, y, a, b: _shared(g, b > a, a.equals(b)),
    ),
    ew.POW: (
        lambda g, y, a, b: where(b.equals(0), 0, g * b * apply(ew.POW, a, b - 1)),
        lambda g, y, a, b: g * where(a.equals(0) & (b >= 0), 0, y * apply(ew.LOG, a)),
    ),
    ew.CLAMP: (
        lambda g, y, x, low, high: where((x >= low) & (x <= high), g),
        lambda g, y, x, low, high: where((x < low) & (low < high), g),
        lambda g, y, x, low, high: where((x > high) | (high < low), g),
    ),
    ew.WHERE: (
        None,
        lambda g, y, test, *_: where(test, g),
        lambda g, y, test, *_: where(test, 0, g),
    ),
    ew.CAST: (lambda g, *_: g,),
    ew.REINTERPRET: (lambda g, *_: g,),
    ew.NEG: (lambda g, *_: -g,),
    ew.ABS: (lambda g, y, x: g * apply(ew.SIGN, x),),
    ew.SQUARE: (lambda g, y, x: g * 2 * x,),
    ew.RELU: (lambda g, y, x: where(y <= 0, 0, g),),
    ew.EXP: (lambda g, y, x: g * y,),
    ew.EXP2: (lambda g, y, x: g * y * _LN_2,),
    ew.EXPM1: (lambda g, y, x: g * (y + 1),),
    ew.LOG: (lambda g, y, x: g / x,),
    ew.LOG2: (lambda g, y, x: g / (x * _LN_2),),
    ew.LOG1P: (lambda g, y, x: g / (x + 1),),
    ew.SIN: (lambda g, y, x: g * apply(ew.COS, x),),
    ew.COS: (lambda g, y, x: -g * apply(ew.SIN, x),),
    ew.SQRT: (lambda g, y, x: g * 0.5 / y,),
    ew.RSQRT: (lambda g, y, x: g * -0.5 * (y * y * y),),
    ew.SIGMOID: (lambda g, y, x: g * (1 - y) * y,),
    ew.SILU: (lambda g, y, x: _gated(g, x, x),),
    ew.TANH: (lambda g, y, x: g * (1 - y * y),),
    ew.ERF: (lambda g, y, x: g * apply(ew.EXP, -(x * x)) * (2 / math.sqrt(math.pi)),),
    ew.SOFTPLUS: (lambda g, y, x: g * apply(ew.SIGMOID, x),),
    ew.GELU_TANH: (_gelu_tanh,),
    ew.GELU_ERF: (_gelu_erf,),
}
"""For each operand, its cotangent from that of the result, the result and the operands."""

_ONE_SIDED: dict[Op, Sequence[Callable[..., Expr]]] = {
    ew.MAXIMUM: (lambda g, y, x, low: where(x >= low, g), lambda g, y, x, low: where(x < low, g)),
    ew.MINIMUM: (lambda g, y, x, top: where(x <= top, g), lambda g, y, x, top: where(x > top, g)),
}
"""For `clamp` with one bound."""


@rule(*DERIVATIVES)
def pointwise(ct: Cotangents, node: Node) -> None:
    b, y = ct.b, node.result
    own = getattr(node.op, "derivatives", ())
    derivatives = own or (_ONE_SIDED if node.attrs.get("clamps") else DERIVATIVES)[node.op]
    if node.op is ew.CAST and not any(map(is_whole, ct.terms[y])):
        for term in ct.terms[y]:
            ct.add_term(term._replace(target=node.operands[0]))
        return
    operands = [Expr(b, part_in(b, x, y.type)) for x in node.operands]
    for at, (x, derivative) in enumerate(zip(node.operands, derivatives, strict=True)):
        if derivative and ct.wants(x):
            update = _from_row_sums(ct, node, at, operands[at])
            ct.add_broadcast(x, update or derivative(ct[y], Expr(b, y), *operands), y.type)


def _from_row_sums(ct: Cotangents, node: Node, at: int, operand: Expr) -> Expr | None:
    """The cotangent of an operand that shifts or divides whole rows."""
    op, y = node.op, node.result
    if not (dims := repeated_axes(node.operands[at].type, y.type)):
        return None
    if op in (ew.ADD, ew.SUB):
        return -row_sum(ct, y, dims) if (op, at) == (ew.SUB, 1) else row_sum(ct, y, dims)
    if (op, at) == (ew.DIV, 1):
        return -(row_sum(ct, y, dims, weighted=True) / operand)
    if op is ew.MUL and _is_reciprocal(node.operands[at]):
        quotient = row_sum(ct, y, dims, weighted=True) / operand
        return where(operand.equals(0), 0, quotient)  # what it is the reciprocal of overflowed
    return None


def _is_reciprocal(x: Value) -> bool:
    while (node := x.node) and (node.op.is_view or ew.widens_to_f32(node)):
        x = node.operands[0]
    return bool(node and node.op is ew.DIV and literal(node.operands[0]))
