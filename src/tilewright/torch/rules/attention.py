"""Attention as plain math, in the form that the scheduler streams through one kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from tilewright import sym
from tilewright.ir import DType, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import generate, join, views
from tilewright.ops.matmul import matmul
from tilewright.ops.reduce import reduce
from tilewright.torch.rules.table import Context, rule
from tilewright.torch.types import Unsupported


def _scale(cx: Context, query: Value, scale: float | None) -> Value:
    depth = query.type.shape[-1]
    if scale is None and not isinstance(depth, int):
        return ew.RSQRT(cx.b, cx.wide(depth))
    return cx.wide(1 / math.sqrt(max(1, sym.upper_bound(depth))) if scale is None else scale)


def _repeats(x: Value, query: Value) -> int:
    """How many heads of the query share each head of a key or a value."""
    if min(x.type.rank, query.type.rank) < 3 or x.type.shape[-3] == query.type.shape[-3]:
        return 1
    repeats = sym.floordiv(query.type.shape[-3], x.type.shape[-3])
    if not isinstance(repeats, int):
        raise Unsupported("its number of heads changes from call to call")
    return repeats


def _per_head(cx: Context, x: Value, query: Value) -> Value:
    repeats = _repeats(x, query)
    return join.repeat_interleave(cx.b, x, repeats, -3) if repeats > 1 else x


def _matched(cx: Context, x: Value, dims: Iterable[int], other: Value) -> Value:
    """`x` with the sizes of `other` along `dims`, unless it broadcasts there.

    PyTorch traces attention without relating the sizes of its operands, so the lengths of keys
    and values may be two symbols. That they are equal is checked at each call.
    """
    for dim in dims:
        if -dim > min(x.type.rank, other.type.rank):
            continue
        own, size = x.type.shape[dim], other.type.shape[dim]
        if own != size and 1 not in (own, size):
            cx.b.require(
                sym.equal(own, size),
                f"the operands of attention have the sizes {{}} and {{}} along axis {dim}",
                own,
                size,
                help="give keys, values and the mask one length, and all operands one batch size",
            )
            x = cx.part(x, x.type.rank + dim, 0, size)
    return x


def _keys_and_values(cx: Context, query: Value, key: Value, value: Value) -> tuple[Value, Value]:
    batch = range(-key.type.rank, -3)
    key = _matched(cx, key, (*batch, -1), query)
    return key, _matched(cx, value, (*batch, -3, -2), key)


def _scores(
    cx: Context, query: Value, key: Value, mask: Value | None, is_causal: bool, scale: float | None
) -> Value:
    b = cx.b
    products = matmul(b, query, _per_head(cx, key, query), b_layout="NK", out_dtype=DType.f32)
    scores = ew.MUL(b, products, _scale(cx, query, scale))
    if is_causal:
        rank = scores.type.rank
        rows, keys = (generate.positions(b, scores.type, rank - at, DType.i32) for at in (2, 1))
        scores = ew.where(b, ew.CMP_GE(b, rows, keys), scores, -math.inf)
    if mask is None:
        return scores
    mask = _matched(cx, mask, range(-mask.type.rank, 0), scores)
    if mask.type.dtype is DType.bool:
        return ew.where(b, mask, scores, -math.inf)
    return ew.ADD(b, scores, cx.wide(mask))


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    cx: Context,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    """The result, and the logarithm of each row's sum. Both are 0 where a row sees no key."""
    if dropout_p:
        raise Unsupported("it draws random numbers")
    b = cx.b
    key, value = _keys_and_values(cx, query, key, value)
    scores = _scores(cx, query, key, attn_mask, is_causal, scale)
    peak = reduce(b, scores, -1, kind="max")
    mass = ew.EXP(b, ew.SUB(b, scores, peak))
    total = reduce(b, mass, -1, kind="sum")
    values = _per_head(cx, value, query)
    mixed = matmul(b, cx.cast(mass, value.type.dtype), values, out_dtype=DType.f32)
    results = [ew.MUL(b, mixed, ew.DIV(b, 1, total)), ew.ADD(b, peak, ew.LOG(b, total))]
    if attn_mask is not None or sym.lower_bound(key.type.shape[-2]) == 0:
        # Streamed, the sum of such a row is 0; computed whole, its peak is -inf.
        is_blind = ew.OR(b, ew.CMP_EQ(b, total, 0), ew.CMP_EQ(b, peak, -math.inf))
        results = [ew.where(b, is_blind, 0, x) for x in results]
    return [results[0], views.permute(b, results[1], range(scores.type.rank - 1))]


@rule("scaled_dot_product_attention")
def _any_attention(
    cx: Context,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    return _attention(cx, query, key, value, dropout_p, is_causal, attn_mask, scale)[0]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    cx: Context,
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    log_total: Value,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    b = cx.b
    key, value = _keys_and_values(cx, query, key, value)

    def product(left: Value, right: Value, **layouts: Any) -> Value:
        return matmul(b, cx.cast(left, right.type.dtype), right, out_dtype=DType.f32, **layouts)

    def per_shared_head(x: Value) -> Value:
        batch, heads, *rest = key.type.shape[:2] + x.type.shape[2:]
        grouped = cx.reshape(x, [batch, heads, _repeats(key, query), *rest])
        return x if heads == x.type.shape[1] else reduce(b, grouped, 2, False, "sum")

    scores = _scores(cx, query, key, attn_mask, is_causal, scale)
    weights = ew.EXP(b, ew.SUB(b, scores, cx.reshape(log_total, [*log_total.type.shape, 1])))
    expected = reduce(b, ew.MUL(b, cx.wide(grad), cx.wide(result)), -1, kind="sum")
    surplus = ew.SUB(b, product(grad, _per_head(cx, value, query), b_layout="NK"), expected)
    slopes = ew.MUL(b, ew.MUL(b, weights, surplus), _scale(cx, query, scale))
    return [
        product(slopes, _per_head(cx, key, query)),
        per_shared_head(product(slopes, query, a_layout="KM")),
        per_shared_head(product(weights, grad, a_layout="KM")),
    ]
