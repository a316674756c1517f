"""Attention with grouped queries and rotary positions, over a paged cache."""

import math

from tilewright.frontend import func, module, tf
from tilewright.models.layers.basic import linear, norm

PAGE = 64
"""The positions in a page of the cache."""


def rotate(x, cos, sin):
    """Turns the two halves of the start of each head against each other. The first half's angles
    are negative."""
    size = 2 * cos.shape[-1]
    pairs = tf.reshape(x[..., :size], (*x.shape[:-1], 2, size // 2))
    turned = tf.reshape(pairs * cos + tf.flip(pairs, -2) * sin, (*x.shape[:-1], size))
    return turned if size == x.shape[-1] else tf.concat((turned, x[..., size:]), -1)


def attention(scope, a):
    width, size, group = scope.config.width, a.head_size, a.heads // a.kv_heads
    q_rows, kv_rows = a.heads * size * (1 + a.is_gated), a.kv_heads * size
    rows = {"q_proj.": q_rows, "k_proj.": kv_rows, "v_proj.": kv_rows}
    dtype = scope.precision.cache if scope.precision.activations in ("f16", "bf16") else "f32"
    narrow = "f32" if a.is_gated or dtype == "f32" else scope.precision.activations

    def gathered(pages, table):
        """As (sequence, head, position, element)."""
        shape = (table.shape[0], a.kv_heads, table.shape[1] * PAGE, size)
        return tf.cast(tf.reshape(tf.transpose(pages[table], (0, 2, 1, 3, 4)), shape), dtype)

    @func
    def attend(q, keys, values, table, starts):
        """The `group` queries of each token that share a head of the cache are rows of a matrix."""
        batch, tokens = q.shape[:2]
        q = tf.transpose(tf.reshape(q, (batch, tokens, a.kv_heads, group, size)), (0, 2, 1, 3, 4))
        q = tf.reshape(q, (batch, a.kv_heads, tokens * group, size))
        own = starts[:, None, None, None] + (tf.arange(tokens * group) // group)[:, None]
        at = tf.arange(table.shape[1] * PAGE)
        is_seen = (at <= own) & (at > own - a.window) if a.window else at <= own
        scores = tf.matmul(q, gathered(keys, table), b_layout="NK", out_dtype="f32")
        odds = tf.softmax(tf.where(is_seen, scores * (a.scale or size**-0.5), -math.inf))
        mixed = tf.matmul(tf.cast(odds, dtype), gathered(values, table), out_dtype="f32")
        mixed = tf.reshape(tf.cast(mixed, narrow), (batch, a.kv_heads, tokens, group, size))
        return tf.reshape(tf.transpose(mixed, (0, 2, 1, 3, 4)), (batch * tokens, a.heads, size))

    @module
    class Attention:
        qkv_proj = linear(scope.child("qkv_proj", ""), rows, width, a.has_qkv_bias)
        q_norm = norm(scope.child("q_norm"), size) if a.has_qk_norm else None
        k_norm = norm(scope.child("k_norm"), size) if a.has_qk_norm else None
        o_proj = linear(scope.child("o_proj"), width, a.heads * size, a.has_out_bias)

        @func
        def forward(x, n, keys, values, layer, starts, table, page, place, cos, sin):
            """`layer` counts in the cache. Each token goes to its `place` in its `page`."""
            count, joined = x.shape[0], qkv_proj(x, n)
            queries = tf.reshape(joined[:, :q_rows], (count, a.heads, q_rows // a.heads))
            pairs = tf.reshape(joined[:, q_rows:], (count, 2, a.kv_heads, size))
            q, k, v = queries[..., :size], pairs[:, 0], pairs[:, 1]
            if a.has_qk_norm:
                q, k = q_norm(q, n), k_norm(k, n)
            q, k = tf.cast(rotate(q, cos, sin), dtype), rotate(k, cos, sin)
            at = (layer, tf.reshape(page, (count,)), slice(None), tf.reshape(place, (count,)))
            keys = tf.set_at(keys, at, tf.cast(k, keys.dtype), unique=True)
            values = tf.set_at(values, at, tf.cast(v, values.dtype), unique=True)
            q = tf.reshape(q, (*page.shape, a.heads, size))
            mixed = attend(q, keys[layer], values[layer], table, starts)
            if a.is_gated:
                mixed *= tf.sigmoid(queries[..., size:])
            return o_proj(tf.reshape(mixed, (count, a.heads * size)), n), keys, values

    return Attention
