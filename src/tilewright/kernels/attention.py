"""Attention with a running softmax. Tensors are (batch, position, head, feature), and each head
of keys and values serves `heads // kv_heads` neighbouring heads of queries."""

import math
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.frontend import DimVar, Mesh, Tensor, ceildiv, func, tf, tile

BATCH = DimVar("batch", 1, 1 << 12)
LENGTH = DimVar("length", 1, 1 << 20)
_LOG2_E = math.log2(math.e)
_ENOUGH_BLOCKS = 120


def _group(heads: int, kv_heads: int) -> int:
    if kv_heads < 1 or heads % kv_heads:
        raise ArgumentError(
            f"{heads} heads cannot be shared equally among {kv_heads} heads of keys",
            help="make `heads` a multiple of `kv_heads`",
        )
    return heads // kv_heads


@func
def _absorb(logits, values, peak, denom, numer, scale):
    """Adds a block of keys to a running softmax. `peak` is in units of powers of two."""
    higher = tf.maximum(peak, tf.amax(logits, 1, keepdim=True) * scale)
    fade = tf.exp2(peak - higher)
    mass = tf.exp2(logits * scale - higher)
    denom = denom * fade + tf.sum(mass, 1, keepdim=True)
    numer = numer * fade + tf.matmul(tf.cast(mass, values.dtype), values, out_dtype="f32")
    return higher, denom, numer


@func
def _nothing_seen(query):
    numer = tf.full_like(tf.cast(query, "f32"), 0)
    denom = numer[:, :1]
    return tf.full_like(denom, -math.inf), denom, numer


def _partials(splits: int, heads: int, width: int) -> Any:
    """Room for the numerators, the peaks and the denominators of each split."""
    return [tf.empty(Tensor[(BATCH, splits, heads, n), "f32"]) for n in (width, 1, 1)]


def _stored(partials: Any, own: Any, at: Any) -> Any:
    return [tf.insert_slice(*pair, at) for pair in zip(partials, own, strict=True)]


def attention(
    heads: int = 32,
    kv_heads: int = 8,
    width: int = 128,
    dtype: str = "f16",
    *,
    causal: bool = True,
    tiles: tuple[int, int] = (128, 64),
    with_lse: bool = False,
) -> Any:
    """Flash attention of a sequence to itself. `tiles` are the queries and the keys of one step.
    `with_lse` adds a second result for `attention_backward`: the log-sum-exp of each query's scaled
    logits, as (batch, head, position)."""
    group, (height, step), scale = _group(heads, kv_heads), tiles, _LOG2_E / math.sqrt(width)
    queries, cache = (Tensor[(BATCH, LENGTH, count, width), dtype] for count in (heads, kv_heads))
    blocks = ceildiv(LENGTH, height)

    @func
    def attention(q: queries, k: cache, v: cache):
        with Mesh(("cta",), (BATCH, blocks, heads), ("item", "block", "head")) as g:
            top = (blocks - 1 - g.block) * height  # the longest rows start first
            keys, values = k[g.item, :, g.head // group], v[g.item, :, g.head // group]
            query = tf.reshard(q[g.item, top : top + height, g.head], "smem")
            peak, denom, numer = _nothing_seen(query)
            unmasked = top // step * step if causal else LENGTH
            for seen in tile(unmasked, step):
                key, value = tf.reshard(keys[seen], "smem"), tf.reshard(values[seen], "smem")
                logits = tf.matmul(query, key, b_layout="NK", out_dtype="f32")
                peak, denom, numer = _absorb(logits, value, peak, denom, numer, scale)
            if causal:
                for seen in tile(unmasked, min(top + height, LENGTH), step):
                    key, value = tf.reshard(keys[seen], "smem"), tf.reshard(values[seen], "smem")
                    logits = tf.matmul(query, key, b_layout="NK", out_dtype="f32")
                    is_past = tf.arange(height, top)[:, None] >= tf.arange(step, seen + 0)
                    logits = tf.where(is_past, logits, -math.inf)
                    peak, denom, numer = _absorb(logits, value, peak, denom, numer, scale)
            mixed = tf.cast(numer * (1 / denom), dtype)
            out = tf.insert_slice(tf.empty(queries), mixed[:, None], (g.item, top, g.head, 0))
            if not with_lse:
                return out
            lse = tf.empty(Tensor[(BATCH, heads, LENGTH), "f32"])
            lse[g.item, g.head, top : top + height] = (peak + tf.log2(denom))[:, 0] / _LOG2_E
            return out, lse

    return attention


def decode(
    heads: int = 32,
    kv_heads: int = 8,
    width: int = 128,
    dtype: str = "f16",
    *,
    splits: int = 16,
    step: int = 64,
) -> Any:
    """One query attending to a cache. Each of `splits` blocks takes one stretch of the cache, for
    all the heads that share it, and a second kernel combines their running softmaxes."""
    group, scale = _group(heads, kv_heads), _LOG2_E / math.sqrt(width)
    queries = Tensor[(BATCH, 1, heads, width), dtype]
    cache = Tensor[(BATCH, LENGTH, kv_heads, width), dtype]
    stretch = ceildiv(LENGTH, splits * step) * step

    @func
    def decode(q: queries, k: cache, v: cache):
        numers, peaks, denoms = _partials(splits, heads, width)
        with Mesh(("cta",), (BATCH, splits, kv_heads), ("item", "split", "head")) as g:
            first, start = g.head * group, g.split * stretch
            query = tf.reshard(q[g.item, 0, first : first + group], "smem")
            peak, denom, numer = _nothing_seen(query)
            for seen in tile(start, min(start + stretch, LENGTH), step):
                key = tf.reshard(k[g.item, seen, g.head], "smem")
                value = tf.reshard(v[g.item, seen, g.head], "smem")
                logits = tf.matmul(query, key, b_layout="NK", out_dtype="f32")
                peak, denom, numer = _absorb(logits, value, peak, denom, numer, scale)
            at = (g.item, g.split, first, 0)
            numers, peaks, denoms = _stored((numers, peaks, denoms), (numer, peak, denom), at)
        with Mesh(("cta",), (BATCH, heads), ("item", "head")) as g:
            own = tf.reshard(peaks[g.item, :, g.head], "rmem")
            share = tf.exp2(own - tf.amax(own, 0, keepdim=True))
            total = tf.sum(denoms[g.item, :, g.head] * share, 0)
            mixed = tf.sum(numers[g.item, :, g.head] * share, 0) / total
            return tf.insert_slice(tf.empty(queries), tf.cast(mixed, dtype), (g.item, 0, g.head, 0))

    return decode
