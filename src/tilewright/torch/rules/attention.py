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
from tilewright.ops.unfold import UNFOLD, Walk
from tilewright.sym import Int
from tilewright.torch.rules.table import OpCall, overloads, rule
from tilewright.torch.types import Declined

ATTENTION_KERNELS = """
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
"""
ATTENTION_BACKWARDS = " ".join(f"{name}_backward" for name in ATTENTION_KERNELS.split())
_FLASH = frozenset(
    overloads("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward")
)


def _scale(cx: OpCall, query: Value) -> Value:
    depth, scale = query.type.shape[-1], cx.arguments["scale"]
    if scale is None and not isinstance(depth, int):
        return ew.RSQRT(cx.b, cx.wide(depth))
    return cx.wide(1 / math.sqrt(max(1, sym.upper_bound(depth))) if scale is None else scale)


def _repeats(x: Value, query: Value) -> int:
    """How many heads of the query share each head of a key or a value."""
    if min(x.type.rank, query.type.rank) < 3 or x.type.shape[-3] == query.type.shape[-3]:
        return 1
    repeats = sym.floordiv(query.type.shape[-3], x.type.shape[-3])
    if not isinstance(repeats, int):
        raise Declined("its number of heads changes from call to call")
    return repeats


def _per_head(cx: OpCall, x: Value, query: Value) -> Value:
    repeats = _repeats(x, query)
    return join.repeat_interleave(cx.b, x, repeats, -3) if repeats > 1 else x


def _matched(cx: OpCall, x: Value, dims: Iterable[int], other: Value) -> Value:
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


def _keys_and_values(cx: OpCall, query: Value, key: Value, value: Value) -> tuple[Value, Value]:
    batch = range(-key.type.rank, -3)
    key = _matched(cx, key, (*batch, -1), query)
    return key, _matched(cx, value, (*batch, -3, -2), key)


def _bias(cx: OpCall) -> Value | None:
    """Booleans that keep a score, or numbers to add to it."""
    return cx.arguments.get("attn_mask") or cx.arguments.get("attn_bias")


def _diagonal(cx: OpCall, query: Value, key: Value) -> Int:
    """If causal, row `i` sees the keys up to `i + diagonal`. FlashAttention's diagonal ends at the
    last key. The other kernels' starts at the first."""
    is_shifted = cx.arguments["is_causal"] and cx.node.target in _FLASH
    return key.type.shape[-2] - query.type.shape[-2] if is_shifted else 0


def _scores(cx: OpCall, query: Value, key: Value) -> Value:
    if cx.arguments["dropout_p"]:
        raise Declined("it draws random numbers")
    b = cx.b
    products = matmul(b, query, _per_head(cx, key, query), b_layout="NK", out_dtype=DType.f32)
    scores = ew.MUL(b, products, _scale(cx, query))
    if cx.arguments["is_causal"]:
        rank = scores.type.rank
        rows, keys = (generate.positions(b, scores.type, rank - at, DType.i32) for at in (2, 1))
        if (diagonal := _diagonal(cx, query, key)) != 0:
            rows = ew.ADD(b, rows, cx.cast(diagonal, DType.i32))
        scores = ew.where(b, ew.CMP_GE(b, rows, keys), scores, -math.inf)
    if (bias := _bias(cx)) is None:
        return scores
    bias = _matched(cx, bias, range(-bias.type.rank, 0), scores)
    if bias.type.dtype is DType.bool:
        return ew.where(b, bias, scores, -math.inf)
    return ew.ADD(b, scores, cx.wide(bias))


@rule(f"scaled_dot_product_attention {ATTENTION_KERNELS}")
def _forward(cx: OpCall, query: Value, key: Value, value: Value, *_: Any, **__: Any) -> Any:
    """The result, and each row's log-sum-exp. A row that sees no key has 0 for both, but
    FlashAttention gives it a log-sum-exp of infinity."""
    if cx.arguments.get("return_debug_mask"):
        raise Declined("it returns the kernel's debug mask")
    b, diagonal = cx.b, _diagonal(cx, query, key)
    key, value = _keys_and_values(cx, query, key, value)
    scores = _scores(cx, query, key)
    peak = reduce(b, scores, -1, kind="max")
    mass = ew.EXP(b, ew.SUB(b, scores, peak))
    total = reduce(b, mass, -1, kind="sum")
    values = _per_head(cx, value, query)
    mixed = matmul(b, cx.cast(mass, value.type.dtype), values, out_dtype=DType.f32)
    result, log_total = ew.MUL(b, mixed, ew.DIV(b, 1, total)), ew.ADD(b, peak, ew.LOG(b, total))
    sees_first_key = sym.lower_bound(key.type.shape[-2]) > 0 <= sym.lower_bound(diagonal)
    if _bias(cx) or not sees_first_key:
        # Streamed, the sum of such a row is 0; computed whole, its peak is -inf.
        is_blind = ew.OR(b, ew.CMP_EQ(b, total, 0), ew.CMP_EQ(b, peak, -math.inf))
        result = ew.where(b, is_blind, 0, result)
        log_total = ew.where(b, is_blind, math.inf if cx.node.target in _FLASH else 0, log_total)
    log_total = views.permute(b, log_total, range(scores.type.rank - 1))
    return _kernel_results(cx, result, log_total) if cx.types[1:] else result


def _kernel_results(cx: OpCall, result: Value, log_total: Value) -> list[Value]:
    """The efficient kernel pads its log-sum-exp with infinities, to a multiple of 32 rows. CUDA's
    kernels also give the state of their dropout, which nothing reads without one."""
    is_asked, padded = cx.arguments.get("compute_log_sumexp"), cx.types[1]
    if is_asked and padded.shape[:3] != log_total.type.shape:
        log_total = UNFOLD(cx.b, log_total, padded, [*map(Walk, range(3))], [0] * 3, math.inf)
    results = [result] if is_asked is False else [result, log_total]
    return results + [generate.fill(cx.b, type, 0) for type in cx.types[len(results) :]]


@rule(ATTENTION_BACKWARDS)
def _backward(
    cx: OpCall, grad: Value, query: Value, key: Value, value: Value, *_: Any, **__: Any
) -> list[Value]:
    """The gradients of the query, the key, the value and, if it is asked for, the bias."""
    b, result, log_total = cx.b, cx.arguments["out"], cx.arguments["logsumexp"]
    key, value = _keys_and_values(cx, query, key, value)

    def product(left: Value, right: Value, **layouts: Any) -> Value:
        return matmul(b, cx.cast(left, right.type.dtype), right, out_dtype=DType.f32, **layouts)

    def per_shared_head(x: Value) -> Value:
        batch, heads, *rest = key.type.shape[:2] + x.type.shape[2:]
        grouped = cx.reshape(x, [batch, heads, _repeats(key, query), *rest])
        return x if heads == x.type.shape[1] else reduce(b, grouped, 2, False, "sum")

    rows = query.type.shape[:-1]
    log_total = cx.reshape(cx.part(log_total, len(rows) - 1, 0, rows[-1]), [*rows, 1])
    weights = ew.EXP(b, ew.SUB(b, _scores(cx, query, key), log_total))
    expected = reduce(b, ew.MUL(b, cx.wide(grad), cx.wide(result)), -1, kind="sum")
    surplus = ew.SUB(b, product(grad, _per_head(cx, value, query), b_layout="NK"), expected)
    of_scores = ew.MUL(b, weights, surplus)
    slopes = ew.MUL(b, of_scores, _scale(cx, query))
    return [
        product(slopes, _per_head(cx, key, query)),
        per_shared_head(product(slopes, query, a_layout="KM")),
        per_shared_head(product(weights, grad, a_layout="KM")),
        of_scores,
    ][: len(cx.types)]
