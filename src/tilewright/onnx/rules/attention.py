"""Attention, as ONNX and ONNX Runtime spell it. Operands become `[batch, heads, tokens, depth]`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from tilewright import sym
from tilewright.ir import DType, Value
from tilewright.onnx.idioms import softmax_product
from tilewright.onnx.rules.layers import product
from tilewright.onnx.rules.table import Call, first, rule
from tilewright.ops import gather
from tilewright.sym import Int

CACHES = {
    "Attention": slice(4, 6),
    "com.microsoft.Attention": slice(4, 5),
    "com.microsoft.MultiHeadAttention": slice(6, 8),
    "com.microsoft.GroupQueryAttention": slice(3, 5),
}
"""The inputs that each op extends, along their last axis but one."""


def _in_heads(cx: Call, x: Value, heads: int) -> Value:
    if x.type.rank == 4:
        return x
    *tokens, width = x.type.shape
    return cx.moved(cx.reshape(x, [*tokens, heads, sym.floordiv(width, heads)]), 2, 1)


def _joined(cx: Call, x: Value) -> Value:
    batch, heads, tokens, depth = x.type.shape
    return cx.reshape(cx.moved(x, 1, 2), [batch, tokens, heads * depth])


def _pieces(cx: Call, x: Value, sizes: Sequence[Int], dim: int) -> list[Value]:
    starts = itertools.accumulate(sizes, initial=0)
    return [cx.part(x, dim, at, size) for at, size in zip(starts, sizes, strict=False)]


def _extended(cx: Call, past: Value | None, new: Value) -> Value:
    return cx.apply("Concat", past, new, axis=2) if past else new


def _in_window(
    cx: Call, rows: Int, length: Int, start: Any, before: int, after: int
) -> list[Value]:
    """Whether each key is near enough to each query, the first of which is at `start`. A reach
    below 0 has no limit."""
    tf, keys = cx.tf, cx.ramp(length, 3, 4)
    own = tf.add(cx.ramp(rows, 2, 4), start)
    bounds = (before, tf.cmp_ge, -before), (after, tf.cmp_le, after)
    return [holds(keys, tf.add(own, shift)) for reach, holds, shift in bounds if reach >= 0]


def _attend(
    cx: Call,
    operands: Sequence[Value],
    masks: Sequence[Value | None],
    scale: float | None,
    softcap: float = 0.0,
    sinks: Value | None = None,
) -> tuple[Value, list[Value]]:
    """The result, and the scores after their scale, their cap, their masks and the softmax. A mask
    is added, or is of booleans that keep a score. A row that sees no key is 0."""
    tf, (queries, keys, values) = cx.tf, operands
    batch, heads, _, depth = queries.type.shape
    (group,) = cx.numbers([sym.floordiv(heads, keys.type.shape[1])], "number of heads")
    values = cx.resized(values, 2, keys.type.shape[2])
    keys, values = (
        cx.resized(tf.repeat_interleave(x, group, 1) if group > 1 else x, 1, heads)
        for x in (keys, values)
    )
    keys, values = (cx.resized(x, 0, batch) for x in (keys, values))
    factor = tf.rsqrt(cx.cast(depth, DType.f32)) if scale is None else scale
    scaled = tf.mul(product(cx, queries, cx.moved(keys, 2, 3), DType.f32), factor)
    scores = capped = tf.mul(tf.tanh(tf.div(scaled, softcap)), softcap) if softcap > 0 else scaled
    for mask in filter(None, masks):
        for dim in (dim for dim in range(-mask.type.rank, 0) if mask.type.shape[dim] != 1):
            mask = cx.resized(mask, dim, scores.type.shape[dim])
        is_added = mask.type.dtype is not DType.bool
        scores = (
            tf.add(scores, cx.cast(mask, DType.f32))
            if is_added
            else tf.where(mask, scores, -math.inf)
        )
    mixed, peak, total = softmax_product(cx.b, scores, values)
    # Streamed, the sum of such a row is 0; computed whole, its peak is -inf.
    is_blind = tf.logical_or(tf.cmp_eq(total, 0), tf.cmp_eq(peak, -math.inf))
    if sinks:
        mixed = tf.mul(mixed, tf.sigmoid(tf.sub(tf.add(peak, tf.log(total)), sinks)))
    mixed, weights = (tf.where(is_blind, 0, y) for y in (mixed, tf.softmax(scores, -1)))
    cast = functools.partial(cx.cast, dtype=queries.type.dtype)
    return cast(mixed), [*map(cast, (scaled, capped, scores, weights))]


@rule("Attention")
def _attention(
    cx: Call,
    *operands: Any,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
) -> tuple[Value, ...]:
    """A mask that is too short hides the last keys, as do `lengths`."""
    x, keys, values, mask, past_keys, past_values, lengths = first(operands, 7)
    queries = _in_heads(cx, x, q_num_heads)
    keys = _extended(cx, past_keys, _in_heads(cx, keys, kv_num_heads))
    values = _extended(cx, past_values, _in_heads(cx, values, kv_num_heads))
    rows, length = queries.type.shape[2], keys.type.shape[2]
    start, masks = past_keys.type.shape[2] if past_keys else 0, []
    if mask and (missing := sym.maximum(0, length - mask.type.shape[-1])) != 0:
        hidden = False if mask.type.dtype is DType.bool else -math.inf
        mask = cx.apply("Pad", mask, [0, missing], cx.cast(hidden, mask.type.dtype), [-1])
    if lengths:
        lengths = cx.along(lengths, 0, 4)
        start, masks = cx.tf.sub(lengths, rows), [cx.tf.cmp_lt(cx.ramp(length, 3, 4), lengths)]
    after = 0 if is_causal else right_window_size
    masks += _in_window(cx, rows, length, start, left_window_size, after)
    y, scores = _attend(cx, [queries, keys, values], [mask, *masks], scale, softcap)
    return y if x.type.rank == 4 else _joined(cx, y), keys, values, scores[qk_matmul_output_mode]


@rule(contrib="MultiHeadAttention")
def _multi_head(
    cx: Call,
    *operands: Any,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> tuple[Value, ...]:
    """A mask is of the keys, or of queries by keys, or has the length of each sequence. Keys and
    values that are in heads already have their bias."""
    tf, (*given, bias, mask, added, past_keys, past_values) = cx.tf, first(operands, 8)
    cx.refuse(
        packed_heads=any(not x or x.type.rank > 4 for x in given),
        cache_of_fixed_length=any(operands[8:]),
        scores_as_output=cx.wants(3),
    )
    widths = [x.type.shape[-1] * (num_heads if x.type.rank == 4 else 1) for x in given]
    biases = _pieces(cx, bias, widths, 0) if bias else first((), 3)
    queries, keys, values = (
        x if x.type.rank == 4 else _in_heads(cx, cx.total(x, own), num_heads)
        for x, own in zip(given, biases, strict=True)
    )
    keys = cx.resized(keys, 2, queries.type.shape[2]) if unidirectional else keys
    keys, values = _extended(cx, past_keys, keys), _extended(cx, past_values, values)
    (batch, _, rows, _), length = queries.type.shape, keys.type.shape[2]
    if mask:
        rank, shape = mask.type.rank, mask.type.shape
        cx.refuse(mask_of_that_shape=rank > 3)
        mask = cx.reshape(cx.resized(mask, 0, batch), [batch, *[1] * (4 - rank), *shape[1:]])
        places = cx.ramp(length, 3, 4)
        is_seen = tf.cmp_lt(places, cx.cast(mask, DType.i64)) if rank == 1 else tf.cmp_gt(mask, 0)
        mask = tf.where(is_seen, 0.0, mask_filter_value)
    causal = _in_window(cx, rows, length, length - rows, -1, 0 if unidirectional else -1)
    y, _ = _attend(cx, [queries, keys, values], [added, mask, *causal], scale or None)
    return _joined(cx, y), keys, values


@rule(contrib="Attention")
def _self_attention(
    cx: Call,
    *operands: Any,
    qkv_hidden_sizes: Any = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **attrs: Any,
) -> Any:
    """Its cache is a stack of the keys and the values."""
    x, weight, bias, mask, past, added = first(operands, 6)
    cx.refuse(rotary_embedding=do_rotary, cache_of_fixed_length=past_present_share_buffer)
    sizes = qkv_hidden_sizes or [weight.type.shape[1] // 3] * 3
    projected = _pieces(cx, cx.total(product(cx, x, weight), bias), sizes, 2)
    cache = [cx.item(past, 0, at) for at in range(2)] if past else []
    y, *present = _multi_head(cx, *projected, None, mask, added, *cache, **attrs)
    return (y, cx.tf.stack(present, 0)) if cx.wants(1) else y


@rule(contrib="RotaryEmbedding")
def _rotary(
    cx: Call,
    x: Value,
    at: Value,
    cos: Value,
    sin: Value,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """A position without a batch's axis is that of the first token."""
    cx.refuse(packed_batch=is_packed_batching, scale=scale != 1)
    turned = rotary_embedding_dim or 2 * sym.upper_bound(cos.type.shape[1])
    y = _in_heads(cx, x, num_heads or sym.upper_bound(x.type.shape[-1]) // turned)
    batch, _, rows, _ = y.type.shape
    at = at if at.type.rank == 2 else cx.tf.add(cx.ramp(rows, 1, 2), cx.reshape(at, []))
    at = cx.expand(cx.meet(cx.full([batch, rows], 0, DType.i64), at)[1], [batch, rows])
    attrs = {"interleaved": interleaved, "rotary_embedding_dim": turned}
    y = cx.apply("RotaryEmbedding", y, cos, sin, at, **attrs)
    return y if x.type.rank == 4 else _joined(cx, y)


@rule(contrib="GroupQueryAttention")
def _grouped(
    cx: Call,
    *operands: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> tuple[Value, ...]:
    """`last` is the place of each sequence's last token. The new tokens end there, unless they are
    all of the `total`: such a prompt starts at 0, and is padded at its end, and only its first
    position counts. A cache that is longer than the total keeps its length."""
    tf, (*given, last, total, cos, sin, at, added, sinks) = cx.tf, first(operands, 12)
    cx.refuse(quantized_cache_or_norms=any(operands[12:]), scores_as_output=qk_output)
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if given[1]:
        queries, keys, values = map(functools.partial(_in_heads, cx), given, counts)
    else:
        queries, keys, values = _pieces(cx, _in_heads(cx, given[0], sum(counts)), counts, 1)
    (batch, _, rows, _), (tokens,) = queries.type.shape, cx.sizes(total, "total length")
    length = sym.maximum(tokens, given[3].type.shape[2] if given[3] else 0)
    last = cx.cast(cx.resized(cx.reshape(last, [last.type.elements]), 0, batch), DType.i64)
    is_prompt = cx.cast(sym.equal(rows, tokens), DType.bool)
    start = gather.checked(cx.b, tf.where(is_prompt, 0, tf.add(last, 1 - rows)), tokens - rows + 1)
    if do_rotary:
        origin = cx.item(cx.item(at, 0, 0), 0, 0) if at else cx.along(start, 0, 2)
        in_order = tf.add(cx.ramp(rows, 1, 2), origin)
        at = tf.where(is_prompt, *cx.meet(in_order, at)) if at else in_order
        queries, keys = (
            _rotary(cx, x, at, cos, sin, interleaved=rotary_interleaved) for x in (queries, keys)
        )

    def present(past: Value | None, new: Value) -> Any:
        if not past:
            return cx.resized(new, 2, length)
        room = cx.apply(
            "Pad", cx.resized(past, 0, batch), [0, length - past.type.shape[2]], None, [2]
        )
        is_old = tf.cmp_lt(cx.ramp(length, 2, 4), cx.along(start, 0, 4))
        return cx.apply("TensorScatter", tf.where(is_old, room, 0), new, start)

    keys, values = present(given[3], keys), present(given[4], values)
    before = local_window_size - 1 if local_window_size > 0 else -1
    masks = _in_window(cx, rows, tokens, cx.along(start, 0, 4), before, 0)
    masks.append(tf.cmp_le(cx.ramp(tokens, 3, 4), cx.along(last, 0, 4)))
    sinks = (
        cx.along(cx.wide(sinks), 1, 4)
        if sinks
        else cx.cast(0, DType.f32)
        if smooth_softmax == 1
        else None
    )
    seen = [cx.part(x, 2, 0, tokens) for x in (keys, values)]
    y, _ = _attend(cx, [queries, *seen], [added, *masks], scale or None, softcap, sinks)
    return _joined(cx, y), keys, values
