"""Attention in which data says which keys each query sees."""

import math
from typing import Any

from tilewright.frontend import DimVar, Mesh, Tensor, ceildiv, func, tf, tile
from tilewright.kernels.attention import _LOG2_E, BATCH, LENGTH, _absorb, _group, _nothing_seen
from tilewright.kernels.grouped import _owner

TOKENS = DimVar("tokens", 1, 1 << 24)
ENDS = DimVar("ends", 2, (1 << 12) + 1)


def ragged_attention(
    heads: int = 32,
    kv_heads: int = 8,
    width: int = 128,
    dtype: str = "f16",
    *,
    tiles: tuple[int, int] = (128, 64),
) -> Any:
    """Causal attention within each of the sequences that lie end to end. Sequence `s` is the tokens
    from `offsets[s]` to `offsets[s + 1]`, and the offsets rise from 0 to the number of tokens.
    Tiles of queries are numbered as the row tiles of `grouped_matmul` are."""
    group, (height, step), scale = _group(heads, kv_heads), tiles, _LOG2_E / math.sqrt(width)
    queries, cache = (Tensor[(TOKENS, count, width), dtype] for count in (heads, kv_heads))
    blocks, starts = TOKENS // height + ENDS - 1, Tensor[(ENDS,), "i32"]

    @func
    def ragged_attention(q: queries, k: cache, v: cache, offsets: starts):
        out = tf.empty(queries, zeroed=False)
        with Mesh(("cta",), (blocks, heads), ("block", "head")) as g:
            number = blocks - 1 - g.block  # the longest rows of a sequence start first
            item, skipped = _owner(offsets, number, height, ENDS - 2, 12)
            first, end = offsets[item], offsets[item + 1]
            assert 0 <= first <= TOKENS and 0 <= end <= TOKENS, "an offset is outside the tokens"
            assert end == TOKENS or item < ENDS - 2, "the last offset must be the number of tokens"
            keys, values = k[first:, g.head // group], v[first:, g.head // group]
            top, length = keys[: skipped * height].shape[0], end - first
            if top < length:
                query = tf.reshard(q[first:end, g.head][top : top + height], "smem")
                peak, denom, numer = _nothing_seen(query)
                unmasked = top // step * step
                for seen in tile(unmasked, step):
                    key, value = tf.reshard(keys[seen], "smem"), tf.reshard(values[seen], "smem")
                    logits = tf.matmul(query, key, b_layout="NK", out_dtype="f32")
                    peak, denom, numer = _absorb(logits, value, peak, denom, numer, scale)
                for seen in tile(unmasked, min(top + height, length), step):
                    key, value = tf.reshard(keys[seen], "smem"), tf.reshard(values[seen], "smem")
                    logits = tf.matmul(query, key, b_layout="NK", out_dtype="f32")
                    is_past = tf.arange(height, top)[:, None] >= tf.arange(step, seen + 0)
                    logits = tf.where(is_past, logits, -math.inf)
                    peak, denom, numer = _absorb(logits, value, peak, denom, numer, scale)
                mixed = tf.cast(numer * (1 / denom), dtype)
                out = tf.insert_slice(out, mixed[:, None], (first + top, g.head, 0))
            return out

    return ragged_attention


def block_sparse_attention(
    heads: int = 32,
    kv_heads: int = 8,
    width: int = 128,
    dtype: str = "f16",
    *,
    causal: bool = True,
    tiles: tuple[int, int] = (128, 64),
) -> Any:
    """Tile `i` of a head's queries sees the tiles `chosen[b, head, i, : counts[b, head, i]]` of the
    keys. A query that sees no key gives 0."""
    group, (height, step), scale = _group(heads, kv_heads), tiles, _LOG2_E / math.sqrt(width)
    queries, cache = (Tensor[(BATCH, LENGTH, count, width), dtype] for count in (heads, kv_heads))
    blocks = ceildiv(LENGTH, height)
    lists = Tensor[(BATCH, heads, blocks, DimVar("most", 1, 1 << 16)), "i32"]
    sizes = Tensor[(BATCH, heads, blocks), "i32"]

    @func
    def block_sparse_attention(q: queries, k: cache, v: cache, chosen: lists, counts: sizes):
        with Mesh(("cta",), (BATCH, blocks, heads), ("item", "block", "head")) as g:
            block = blocks - 1 - g.block
            top, own = block * height, chosen[g.item, g.head, block]
            keys, values = k[g.item, :, g.head // group], v[g.item, :, g.head // group]
            query = tf.reshard(q[g.item, top : top + height, g.head], "smem")
            peak, denom, numer = _nothing_seen(query)
            peak = tf.maximum(peak, -1e38)  # so that a wholly masked tile adds 0, and not NaN
            count = counts[g.item, g.head, block]
            assert 0 <= count <= own.shape[0], "a count must be from 0 to the length of its list"
            for at in range(own[:count].shape[0]):
                start = own[at] * step
                _ = keys[start]  # a tile that is not there is an error, where a slice would clip
                seen = slice(start, start + step)
                key, value = tf.reshard(keys[seen], "smem"), tf.reshard(values[seen], "smem")
                logits = tf.matmul(query, key, b_layout="NK", out_dtype="f32")
                if causal:
                    is_past = tf.arange(height, top)[:, None] >= tf.arange(step, start)
                    logits = tf.where(is_past, logits, -math.inf)
                peak, denom, numer = _absorb(logits, value, peak, denom, numer, scale)
            mixed = tf.cast(numer * (1 / tf.maximum(denom, 1e-30)), dtype)
            return tf.insert_slice(tf.empty(queries), mixed[:, None], (g.item, top, g.head, 0))

    return block_sparse_attention
