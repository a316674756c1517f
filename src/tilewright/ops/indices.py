"""Integer scalars as index expressions, so that `at : at + 128` has a known length."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable

from tilewright import sym
from tilewright.ir import Builder, DType, Op, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.generate import FILL
from tilewright.sym import Int

ON_INDICES: dict[Op, Callable[..., Int]] = {
    ew.ADD: operator.add,
    ew.SUB: operator.sub,
    ew.MUL: operator.mul,
    ew.FLOOR_DIV: sym.floordiv,
    ew.MOD: sym.mod,
    ew.NEG: operator.neg,
    ew.MAXIMUM: sym.maximum,
    ew.MINIMUM: sym.minimum,
    ew.CAST: operator.pos,
}
_INDEX_DTYPES = (DType.i32, DType.i64)


def index_of(b: Builder, scalar: Value) -> Int:
    """The value of an integer or bool tensor of one element. Sums, extremes and multiples by a
    constant are followed back to the scalars that they are made from, and so do not wrap round."""
    pending = [scalar]
    while pending:
        value = pending.pop()
        if b.known_index(value) is not None:
            continue
        terms = _terms(value)
        known = [b.known_index(term) for term in terms]
        if None in known:
            pending += [value, terms[known.index(None)]]
        elif value.node and terms:
            b.scope.indices[value] = ON_INDICES[value.node.op](*known)
        else:
            b.scope.indices[value] = _leaf(b, value)
    result = b.known_index(scalar)
    assert result is not None
    return result


def _terms(value: Value) -> tuple[Value, ...]:
    node = value.node
    if node is None or node.op not in ON_INDICES or node.op in (ew.FLOOR_DIV, ew.MOD):
        return ()
    plain = all(
        x.type.dtype in _INDEX_DTYPES and x.type.dtype.bits <= value.type.dtype.bits
        for x in (value, *node.operands)
    )
    plain |= node.op is ew.NEG and value.type.dtype.kind == "signed"
    is_linear = node.op is not ew.MUL or any(x.node and x.node.op is FILL for x in node.operands)
    return node.operands if plain and is_linear else ()


def _leaf(b: Builder, value: Value) -> Int:
    if value.node and value.node.op is FILL and value.type.dtype in _INDEX_DTYPES:
        literal: Int = value.node.attrs["value"]
        return literal
    place = _place(value)
    known = b.known_index(place)
    if known is None:
        known = b.scope.indices[place] = b.read_index(views.permute(b, value, ()))
    return known


def _place(value: Value) -> Hashable:
    """The same for two views of one element, such as `starts[i]` written twice."""
    path = []
    while (node := value.node) and node.op in (views.WINDOW, views.PERMUTE):
        path.append(tuple(node.attrs.items()))
        value = node.operands[0]
    return value, tuple(path)
