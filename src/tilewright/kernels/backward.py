"""The gradients of `attention`. Each is summed by one block, so every run gives the same bits.

With `p = exp(scale * q @ k.T - lse)` and `delta = sum(o * do)` for each query:

    dv = p.T @ do        ds = p * (do @ v.T - delta)        dq = scale * ds @ k
                                                            dk = scale * ds.T @ q

One kernel walks the keys for a block of queries, and leaves `delta` for a second, which walks the
queries for a block of keys. That one works on transposes, so that `p` and `ds` stay in registers.
"""

import math
from typing import Any

from tilewright.frontend import Mesh, Tensor, ceildiv, func, tf, tile
from tilewright.kernels.attention import _LOG2_E, BATCH, LENGTH, _group


@func
def _pairs(rows, columns):
    return tf.matmul(rows, columns, b_layout="NK", out_dtype="f32")


@func
def _add_product(total, weights, rows):
    return total + tf.matmul(tf.cast(weights, rows.dtype), rows, out_dtype="f32")


def attention_backward(
    heads: int = 32,
    kv_heads: int = 8,
    width: int = 128,
    dtype: str = "f16",
    *,
    causal: bool = True,
    tiles: tuple[int, int] = (128, 64),
) -> Any:
    """`(dq, dk, dv)` from the arguments and the results of `attention(with_lse=True)`, and the
    gradient `do` of its result. `tiles` are the positions of a block, and of one step."""
    group, (height, step), scale = _group(heads, kv_heads), tiles, 1 / math.sqrt(width)
    queries, cache = (Tensor[(BATCH, LENGTH, count, width), dtype] for count in (heads, kv_heads))
    per_query, blocks = Tensor[(BATCH, heads, LENGTH), "f32"], ceildiv(LENGTH, height)
    sums = Tensor[(height, width), "f32", "rmem"]

    @func
    def attention_backward(q: queries, k: cache, v: cache, o: queries, do: queries, lse: per_query):
        dq, dk, dv, deltas = (
            tf.empty(queries),
            tf.empty(cache),
            tf.empty(cache),
            tf.empty(per_query),
        )
        with Mesh(("cta",), (BATCH, blocks, heads), ("item", "block", "head")) as g:
            top = (blocks - 1 - g.block) * height  # the longest rows start first
            own, shared = slice(top, top + height), g.head // group
            query = tf.reshard(q[g.item, own, g.head], "smem")
            grad = tf.reshard(do[g.item, own, g.head], "smem")
            delta = tf.sum(tf.cast(o[g.item, own, g.head], "f32") * tf.cast(grad, "f32"), 1)
            deltas[g.item, g.head, own] = delta
            peak = tf.reshard(lse[g.item, g.head, own], "smem")[:, None] * _LOG2_E
            total = tf.zeros(sums)
            clear = top // step * step if causal else LENGTH
            runs = [(0, clear, False), (clear, min(top + height, LENGTH), True)]
            for start, stop, masks in runs[: 1 + causal]:
                for seen in tile(start, stop, step):
                    key = tf.reshard(k[g.item, seen, shared], "smem")
                    value = tf.reshard(v[g.item, seen, shared], "smem")
                    p = tf.exp2(_pairs(query, key) * (scale * _LOG2_E) - peak)
                    if masks:
                        is_past = tf.arange(height, top)[:, None] >= tf.arange(step, seen + 0)
                        p = tf.where(is_past, p, 0)
                    total = _add_product(total, p * (_pairs(grad, value) - delta[:, None]), key)
            dq[g.item, own, g.head] = tf.cast(total * scale, dtype)

        with Mesh(("cta",), (BATCH, blocks, kv_heads), ("item", "block", "head")) as g:
            top = g.block * height
            own = slice(top, top + height)
            key = tf.reshard(k[g.item, own, g.head], "smem")
            value = tf.reshard(v[g.item, own, g.head], "smem")
            of_keys, of_values = tf.zeros(sums), tf.zeros(sums)
            clear = top + ceildiv(height, step) * step if causal else 0
            runs = [(clear, LENGTH, False), (top, min(clear, LENGTH), True)]
            for head in range(g.head * group, (g.head + 1) * group):
                for start, stop, masks in runs[: 1 + causal]:
                    for asking in tile(start, stop, step):
                        query = tf.reshard(q[g.item, asking, head], "smem")
                        grad = tf.reshard(do[g.item, asking, head], "smem")
                        peaks = lse[g.item, head, asking] * _LOG2_E
                        p = tf.exp2(_pairs(key, query) * (scale * _LOG2_E) - peaks)
                        if masks:
                            is_past = tf.arange(height, top)[:, None] <= tf.arange(step, asking + 0)
                            p = tf.where(is_past, p, 0)
                        of_values = _add_product(of_values, p, grad)
                        ds = p * (_pairs(value, grad) - deltas[g.item, head, asking])
                        of_keys = _add_product(of_keys, ds, query)
            dk[g.item, own, g.head] = tf.cast(of_keys * scale, dtype)
            dv[g.item, own, g.head] = tf.cast(of_values, dtype)
        return dq, dk, dv

    return attention_backward
