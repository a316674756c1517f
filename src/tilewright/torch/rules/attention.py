"""Attention as plain math, in the form that the scheduler streams through one kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.ir import DType, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import generate, join, views
from tilewright.ops.matmul import matmul
from tilewright.ops.reduce import reduce
from tilewright.ops.unfold import Walk, unfold
from tilewright.sym import Int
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


class _Mask(NamedTuple):
    bias: Value | None
    """Booleans that keep a score, or numbers to add to it."""
    is_causal: bool
    diagonal: Int = 0
    """If causal, row `i` sees the keys up to `i + diagonal`."""


def _scores(cx: Context, query: Value, key: Value, mask: _Mask, scale: float | None) -> Value:
    b = cx.b
    products = matmul(b, query, _per_head(cx, key, query), b_layout="NK", out_dtype=DType.f32)
    scores = ew.MUL(b, products, _scale(cx, query, scale))
    if mask.is_causal:
        rank = scores.type.rank
        rows, keys = (generate.positions(b, scores.type, rank - at, DType.i32) for at in (2, 1))
        if mask.diagonal != 0:
            rows = ew.ADD(b, rows, cx.cast(mask.diagonal, DType.i32))
        scores = ew.where(b, ew.CMP_GE(b, rows, keys), scores, -math.inf)
    if mask.bias is None:
        return scores
    bias = _matched(cx, mask.bias, range(-mask.bias.type.rank, 0), scores)
    if bias.type.dtype is DType.bool:
        return ew.where(b, bias, scores, -math.inf)
    return ew.ADD(b, scores, cx.wide(bias))


def _forward(
    cx: Context,
    query: Value,
    key: Value,
    value: Value,
    mask: _Mask,
    dropout_p: float,
    scale: float | None,
    empty_log_total: float = 0,
) -> list[Value]:
    """The result, and each row's log-sum-exp. A row that sees no key has 0 and
    `empty_log_total`."""
    if dropout_p:
        raise Unsupported("it draws random numbers")
    b = cx.b
    key, value = _keys_and_values(cx, query, key, value)
    scores = _scores(cx, query, key, mask, scale)
    peak = reduce(b, scores, -1, kind="max")
    mass = ew.EXP(b, ew.SUB(b, scores, peak))
    total = reduce(b, mass, -1, kind="sum")
    values = _per_head(cx, value, query)
    mixed = matmul(b, cx.cast(mass, value.type.dtype), values, out_dtype=DType.f32)
    result, log_total = ew.MUL(b, mixed, ew.DIV(b, 1, total)), ew.ADD(b, peak, ew.LOG(b, total))
    sees_first_key = sym.lower_bound(key.type.shape[-2]) > 0 <= sym.lower_bound(mask.diagonal)
    if mask.bias is not None or not sees_first_key:
        # Streamed, the sum of such a row is 0; computed whole, its peak is -inf.
        is_blind = ew.OR(b, ew.CMP_EQ(b, total, 0), ew.CMP_EQ(b, peak, -math.inf))
        result = ew.where(b, is_blind, 0, result)
        log_total = ew.where(b, is_blind, empty_log_total, log_total)
    return [result, views.permute(b, log_total, range(scores.type.rank - 1))]


def _backward(
    cx: Context, saved: Sequence[Value], mask: _Mask, dropout_p: float, scale: float | None
) -> list[Value]:
    """The gradients of the query, the key, the value and, if it is asked for, the bias."""
    if dropout_p:
        raise Unsupported("it draws random numbers")
    b, (grad, query, key, value, result, log_total) = cx.b, saved
    key, value = _keys_and_values(cx, query, key, value)

    def product(left: Value, right: Value, **layouts: Any) -> Value:
        return matmul(b, cx.cast(left, right.type.dtype), right, out_dtype=DType.f32, **layouts)

    def per_shared_head(x: Value) -> Value:
        batch, heads, *rest = key.type.shape[:2] + x.type.shape[2:]
        grouped = cx.reshape(x, [batch, heads, _repeats(key, query), *rest])
        return x if heads == x.type.shape[1] else reduce(b, grouped, 2, False, "sum")

    rows = query.type.shape[:-1]
    log_total = cx.reshape(cx.part(log_total, len(rows) - 1, 0, rows[-1]), [*rows, 1])
    weights = ew.EXP(b, ew.SUB(b, _scores(cx, query, key, mask, scale), log_total))
    expected = reduce(b, ew.MUL(b, cx.wide(grad), cx.wide(result)), -1, kind="sum")
    surplus = ew.SUB(b, product(grad, _per_head(cx, value, query), b_layout="NK"), expected)
    of_scores = ew.MUL(b, weights, surplus)
    slopes = ew.MUL(b, of_scores, _scale(cx, query, scale))
    return [
        product(slopes, _per_head(cx, key, query)),
        per_shared_head(product(slopes, query, a_layout="KM")),
        per_shared_head(product(weights, grad, a_layout="KM")),
        of_scores,
    ][: len(cx.types)]


def _with_random_state(cx: Context, results: list[Value]) -> list[Value]:
    """CUDA's kernels also give the state of their dropout, which nothing reads without one."""
    return results + [generate.fill(cx.b, type, 0) for type in cx.types[len(results) :]]


def _flash_mask(query: Value, key: Value, is_causal: bool) -> _Mask:
    """FlashAttention's diagonal ends at the last key. The other kernels' starts at the first."""
    return _Mask(None, is_causal, key.type.shape[-2] - query.type.shape[-2] if is_causal else 0)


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
    return _forward(cx, query, key, value, _Mask(attn_mask, is_causal), dropout_p, scale)[0]


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _cpu(
    cx: Context,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    return _forward(cx, query, key, value, _Mask(attn_mask, is_causal), dropout_p, scale)


@rule("_scaled_dot_product_flash_attention")
def _flash(
    cx: Context,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Value]:
    if return_debug_mask:
        raise Unsupported("it returns the kernel's debug mask")
    mask = _flash_mask(query, key, is_causal)
    return _with_random_state(cx, _forward(cx, query, key, value, mask, dropout_p, scale, math.inf))


@rule("_scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention")
def _cudnn_or_efficient(
    cx: Context,
    query: Value,
    key: Value,
    value: Value,
    attn_bias: Value | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Value]:
    """The efficient kernel pads its log-sum-exp with infinities, to a multiple of 32 rows."""
    if return_debug_mask:
        raise Unsupported("it returns the kernel's debug mask")
    mask, padded = _Mask(attn_bias, is_causal), cx.types[1]
    result, log_total = _forward(cx, query, key, value, mask, dropout_p, scale)
    if not compute_log_sumexp:
        return _with_random_state(cx, [result])
    if padded.shape[:3] != log_total.type.shape:
        log_total = unfold(cx.b, log_total, padded, [*map(Walk, range(3))], [0] * 3, math.inf)
    return _with_random_state(cx, [result, log_total])


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _cpu_backward(
    cx: Context, *args: Any, attn_mask: Value | None = None, scale: float | None = None
) -> list[Value]:
    *saved, dropout_p, is_causal = args
    return _backward(cx, saved, _Mask(attn_mask, is_causal), dropout_p, scale)


@rule("_scaled_dot_product_flash_attention_backward")
def _flash_backward(cx: Context, *args: Any, scale: float | None = None) -> list[Value]:
    saved, (dropout_p, is_causal) = args[:6], args[10:12]
    return _backward(cx, saved, _flash_mask(saved[1], saved[2], is_causal), dropout_p, scale)


@rule("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(cx: Context, *args: Any, scale: float | None = None) -> list[Value]:
    saved, bias, (dropout_p, is_causal) = args[:6], args[8], args[13:]
    return _backward(cx, saved, _Mask(bias, is_causal), dropout_p, scale)


@rule("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(cx: Context, *args: Any, scale: float | None = None) -> list[Value]:
    saved, bias, dropout_p, is_causal = args[:4] + args[5:7], args[4], args[9], any(args[11:])
    return _backward(cx, saved, _Mask(bias, is_causal), dropout_p, scale)
