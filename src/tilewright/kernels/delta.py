"""The gated delta rule, a linear attention whose state is one matrix for each head.

    state *= exp(g[t])
    state += outer(k[t], beta[t] * (v[t] - k[t] @ state))
    o[t] = q[t] @ state / sqrt(key_width)

Tensors are (batch, position, head, feature), and each head of queries and keys serves
`heads // key_heads` neighbouring heads of values. Keys have a norm of at most 1, `g` is at most 0,
and `beta` is from 0 to 1.
"""

import math
from typing import Any

from tilewright.frontend import Mesh, Tensor, ceildiv, func, tf
from tilewright.kernels.attention import BATCH, LENGTH, _group


@func
def _times(left, right, dtype, layout="KN"):
    return tf.matmul(tf.cast(left, dtype), tf.cast(right, dtype), b_layout=layout, out_dtype="f32")


@func
def _whole(x, shape):
    """A clipped tile, filled up with zeros."""
    return tf.insert_slice(tf.zeros(Tensor[shape, x.dtype, "rmem"]), x, (0,) * len(shape))


@func
def _inverse(below, size, dtype):
    """Of the identity plus what `below` has below its diagonal. Each round joins pairs of inverted
    blocks. Unlike a sum of powers, that forms no large terms that must cancel."""
    row, column = tf.arange(Tensor[(size,), "i32"])[:, None], tf.arange(Tensor[(size,), "i32"])
    apart = tf.where(row > column, row ^ column, 0)
    inverse = tf.cast(row == column, "f32") - tf.where(apart == 1, below, 0)
    for level in range(1, (size - 1).bit_length()):
        corners = tf.where(apart >> level == 1, below, 0)
        inverse -= _times(inverse, _times(corners, inverse, dtype), dtype)
    return inverse


def gated_delta(
    heads: int = 32,
    key_heads: int = 16,
    key_width: int = 128,
    value_width: int = 128,
    dtype: str = "bf16",
    *,
    chunk: int = 64,
    slab: int = 64,
) -> Any:
    """`(o, state)` after a whole sequence. Within a chunk, the corrections of the state depend on
    each other through a triangular system, which one kernel inverts for all chunks at once. A
    second carries the state from chunk to chunk, with a block for each `slab` of its columns."""
    group, chunks, scale = _group(heads, key_heads), ceildiv(LENGTH, chunk), key_width**-0.5
    keys = Tensor[(BATCH, LENGTH, key_heads, key_width), dtype]
    values = Tensor[(BATCH, LENGTH, heads, value_width), dtype]
    gates = Tensor[(BATCH, LENGTH, heads), "f32"]
    states = Tensor[(BATCH, heads, key_width, value_width), "f32"]
    squares = Tensor[(BATCH, heads, chunks, chunk, chunk), dtype]
    fine = "f32" if dtype == "f32" else "f16"

    @func
    def gated_delta(q: keys, k: keys, v: values, g: gates, beta: gates, state: states):
        solvers, scores = tf.empty(squares), tf.empty(squares)
        decays = tf.empty(Tensor[(BATCH, heads, chunks, chunk), "f32"])
        with Mesh(("cta",), (BATCH, chunks, heads), ("item", "chunk", "head")) as m:
            own = slice(m.chunk * chunk, (m.chunk + 1) * chunk)
            query = tf.reshard(q[m.item, own, m.head // group], "smem")
            key = tf.reshard(k[m.item, own, m.head // group], "smem")
            is_past = tf.arange(chunk)[:, None] >= tf.arange(chunk)
            decay = tf.sum(tf.where(is_past, _whole(g[m.item, own, m.head], (chunk,)), 0), 1)
            fade = tf.where(is_past, tf.exp(decay[:, None] - decay), 0)
            rate = _whole(beta[m.item, own, m.head], (chunk,))
            score = _whole(_times(query, key, dtype, "NK"), (chunk, chunk)) * fade
            scores[m.item, m.head, m.chunk] = tf.cast(score, dtype)
            overlap = _whole(_times(key, key, dtype, "NK"), (chunk, chunk)) * fade * rate[:, None]
            solvers[m.item, m.head, m.chunk] = tf.cast(_inverse(overlap, chunk, fine) * rate, dtype)
            decays[m.item, m.head, m.chunk] = decay

        o, after = tf.empty(values), tf.empty(states)
        with Mesh(
            ("cta",), (BATCH, heads, ceildiv(value_width, slab)), ("item", "head", "slab")
        ) as m:
            # Each product is transposed, so that the state stays in registers.
            own = slice(m.slab * slab, (m.slab + 1) * slab)
            held = tf.reshard(state[m.item, m.head, :, own].T, "rmem")
            for start in range(0, LENGTH, chunk):
                at, part = slice(start, start + chunk), (m.item, m.head, start // chunk)
                query = tf.reshard(q[m.item, at, m.head // group], "smem")
                key = tf.reshard(k[m.item, at, m.head // group], "smem")
                value = tf.reshard(v[m.item, at, m.head, own], "smem")
                solver = tf.reshard(solvers[part], "smem")
                score = tf.reshard(scores[part], "smem")
                decay, last = decays[part], decays[part][-1]
                known, fade = tf.cast(held, dtype), tf.exp(decay)
                error = tf.cast(value.T, "f32") - _times(known, key, dtype, "NK") * fade
                update = _times(_whole(error, (slab, chunk)), solver, dtype, "NK")
                mixed = _times(known, query, dtype, "NK") * fade
                mixed += _times(update, score, dtype, "NK")
                o[m.item, at, m.head, own] = tf.cast(mixed * scale, dtype).T
                held = held * tf.exp(last) + _times(update * tf.exp(last - decay), key, dtype)
            after[m.item, m.head, :, own] = held.T
        return o, after

    return gated_delta


def gated_delta_step(
    heads: int = 32,
    key_heads: int = 16,
    key_width: int = 128,
    value_width: int = 128,
    dtype: str = "bf16",
    *,
    slab: int = 32,
) -> Any:
    """`(o, state)` after one position. With `donate=["state"]`, each block reads its `slab` of the
    state's columns and writes it back in place."""
    group, scale = _group(heads, key_heads), 1 / math.sqrt(key_width)
    keys = Tensor[(BATCH, 1, key_heads, key_width), dtype]
    values = Tensor[(BATCH, 1, heads, value_width), dtype]
    gates = Tensor[(BATCH, 1, heads), "f32"]
    states = Tensor[(BATCH, heads, key_width, value_width), "f32"]

    @func
    def gated_delta_step(q: keys, k: keys, v: values, g: gates, beta: gates, state: states):
        o = tf.empty(values)
        with Mesh(
            ("cta",), (BATCH, heads, ceildiv(value_width, slab)), ("item", "head", "slab")
        ) as m:
            own = slice(m.slab * slab, (m.slab + 1) * slab)
            query = tf.reshard(q[m.item, 0, m.head // group], "smem")[:, None]
            key = tf.reshard(k[m.item, 0, m.head // group], "smem")[:, None]
            value = tf.reshard(v[m.item, 0, m.head, own], "smem")[None]
            held = tf.reshard(state[m.item, m.head, :, own], "rmem") * tf.exp(g[m.item, 0, m.head])
            query, key, value = (tf.cast(x, "f32") for x in (query, key, value))
            error = value - tf.sum(key * held, 0)
            held += key * (error * beta[m.item, 0, m.head])
            o[m.item, 0, m.head, own] = tf.cast(tf.sum(query * held, 0) * scale, dtype)
            state[m.item, m.head, :, own] = held
        return o, state

    return gated_delta_step
