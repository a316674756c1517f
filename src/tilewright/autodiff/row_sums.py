"""Sums of a cotangent along rows, taken where the tensors are smallest.

If `y` is linear in `x` row by row, and nothing else reads `x`, then `sum(x * dx) = sum(y * dy)`.
In attention, `x` is the probabilities and `y` their product with the values, which is far smaller.
Likewise `sum(dx) = sum(y * dy)` for `y = exp(x)`, and `sum(dx) = sum(dy)` where `y` picks from `x`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection

from tilewright.autodiff.algebra import Expr, literal, repeated_axes, typical_elements
from tilewright.autodiff.cotangents import Cotangents
from tilewright.ir import Node, TensorType, Value
from tilewright.ir.indexing import AxisKind
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.gather import TAKE_ALONG

_FARTHEST = 12
"""Ops between a value and the smaller one."""


def row_sum(ct: Cotangents, x: Value, dims: Collection[int], *, weighted: bool = False) -> Expr:
    """`sum(dx)` along `dims`, or `sum(x * dx)` if it is `weighted`. The axes stay."""
    found = _by_readers(ct, x, dims, weighted, _FARTHEST) if dims else None
    return found or _directly(ct, x, dims, weighted)


def _directly(ct: Cotangents, x: Value, dims: Collection[int], weighted: bool) -> Expr:
    return (Expr(ct.b, x) * ct[x] if weighted else ct[x]).reduce(dims)


def _by_readers(
    ct: Cotangents, x: Value, dims: Collection[int], weighted: bool, reach: int
) -> Expr | None:
    if not reach or x in ct.region.results:
        return None
    parts = []
    for node in ct.readers[x]:
        if node.regions or len(node.results) != 1 or node.result.type.varies != x.type.varies:
            return None
        for at in (at for at, operand in enumerate(node.operands) if operand is x):
            if (part := _through(ct, node, at, dims, weighted, reach - 1)) is None:
                return None
            parts.append(part)
    return functools.reduce(operator.add, parts) if parts else None


def _through(
    ct: Cotangents, node: Node, at: int, dims: Collection[int], weighted: bool, reach: int
) -> Expr | None:
    """The part of the sum that comes from one use."""
    b, op, x, y = ct.b, node.op, node.operands[at].type, node.result
    if op is views.RESHAPE:
        return _reshaped(ct, node, dims, weighted, reach)
    if not (maps := op.indexing(node)) or op.merges(node.attrs):
        return None
    kept: list[int | None] = []
    for dim, (kind, loop) in enumerate(maps.operands[at]):
        if dim in dims or x.is_unit(dim):
            kept.append(None)
        elif kind is AxisKind.PARALLEL and x.extents[dim] == y.type.extents[loop or 0]:
            kept.append(loop)
        else:
            return None
    summed = [dim for dim in range(y.type.rank) if dim not in kept]
    factor: Expr | float = 1
    others = [operand for other, operand in enumerate(node.operands) if other != at]
    if weighted:
        is_masked = op is ew.WHERE and literal(others[1]) == 0
        if not is_masked and op.linear_with(at, node.attrs) != (at,):
            return None
    elif op in (ew.EXP, ew.EXP2):
        weighted, factor = True, 1 if op is ew.EXP else math.log(2)
    elif op is ew.MUL and _is_level(others[0].type, y.type, summed):
        factor = Expr(b, others[0])
    elif op not in (TAKE_ALONG, ew.CAST, ew.ADD, views.PERMUTE) and (op, at) != (ew.SUB, 0):
        return None
    if maps.reduced or op is TAKE_ALONG:
        is_smaller = typical_elements(y.type) <= typical_elements(x)
        total = _directly(ct, y, summed, weighted) if is_smaller else None
    else:
        total = _by_readers(ct, y, summed, weighted, reach)
    if total is None:
        return None
    total = total if factor == 1 else total * factor
    return Expr(b, views.window(b, views.permute(b, total.value, kept), x.collapsed(dims)))


def _is_level(operand: TensorType, space: TensorType, dims: Collection[int]) -> bool:
    repeated = repeated_axes(operand, space)
    return all(dim in repeated or space.is_unit(dim) for dim in dims) and all(
        extent == 1
        for size, extent in zip(operand.shape, operand.extents, strict=True)
        if size == 1
    )


def _reshaped(
    ct: Cotangents, node: Node, dims: Collection[int], weighted: bool, reach: int
) -> Expr | None:
    source, summed = node.operands[0].type, list[int]()
    for olds, news in node.attrs["groups"]:
        if len(own := {dim in dims for dim in olds if not source.is_unit(dim)}) > 1:
            return None
        summed += news if True in own else ()
    if (total := _by_readers(ct, node.result, summed, weighted, reach)) is None:
        return None
    return Expr(ct.b, views.unreshape(ct.b, total.value, node, source.collapsed(dims)))
