"""Convolutions and pools, each of which has its gradient among the others."""

from __future__ import annotations

from tilewright.autodiff.algebra import cast
from tilewright.autodiff.cotangents import Cotangents
from tilewright.autodiff.rules.table import rule
from tilewright.ir import Node
from tilewright.ops import conv, pool


@rule(conv.CONV, conv.CONV2D, conv.CONV_TRANSPOSE, conv.CONV_WEIGHT_GRAD)
def convolution(ct: Cotangents, node: Node) -> None:
    g = cast(ct.b, ct.total(node.result), node.result.type.dtype)
    for at, x in enumerate(node.operands):
        if ct.wants(x):
            ct.add(x, conv.gradient(ct.b, node, node.operands, g, at))


@rule(pool.MAX_POOL, pool.SUM_POOL, pool.UNPOOL)
def pooling(ct: Cotangents, node: Node) -> None:
    """As for a reduction, the maxima are taken of the very elements that they are compared with."""
    result = ct.b.emit(node.op, *node.operands, **node.attrs)
    g = ct.total(node.result)
    ct.add(node.operands[0], pool.gradient(ct.b, node, node.operands, result, g))
