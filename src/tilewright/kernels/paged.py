"""One query attending to a cache that lies in pages. `table[b, p]` is the page that holds the
positions from `p * page` of sequence `b`, which has `lengths[b]` of them. What lies past the length
is never used, and a sequence of none gives 0."""

import math
from typing import Any

from tilewright.frontend import DimVar, Mesh, Tensor, ceildiv, func, tf
from tilewright.kernels.attention import (
    _ENOUGH_BLOCKS,
    _LOG2_E,
    BATCH,
    _absorb,
    _group,
    _nothing_seen,
    _partials,
    _stored,
)

PAGES = DimVar("pages", 1, 1 << 22)
Table = Tensor[(BATCH, DimVar("slots", 1, 1 << 16)), "i32"]
Lengths = Tensor[(BATCH,), "i32"]


def _stretch(length: Any, room: Any, split: Any, splits: int, step: int) -> tuple[Any, Any]:
    """The positions of one split, which start at a whole step."""
    length = tf.arange(room)[:length].shape[0]  # as an index, whose bounds the analyzer follows
    stretch = ceildiv(length, splits * step) * step
    return split * stretch, tf.minimum((split + 1) * stretch, length)


@func
def _merged(numers, peaks, denoms, dtype):
    """Joins the running softmaxes of the splits."""
    batch, _, heads, width = numers.shape
    with Mesh(("cta",), (batch, heads), ("item", "head")) as g:
        own = tf.maximum(tf.reshard(peaks[g.item, :, g.head], "rmem"), -1e38)
        share = tf.exp2(own - tf.amax(own, 0, keepdim=True))
        total = tf.maximum(tf.sum(denoms[g.item, :, g.head] * share, 0), 1e-38)
        mixed = tf.cast(tf.sum(numers[g.item, :, g.head] * share, 0) / total, dtype)
        out = tf.empty(Tensor[(batch, 1, heads, width), dtype])
        return tf.insert_slice(out, mixed, (g.item, 0, g.head, 0))


@func
def _attend(q, k, v, table, lengths, width, group, step, splits, scale):
    """Each of `splits` blocks takes one stretch of a sequence, for a `group` of heads. With no
    `v`, all heads share the keys, whose first `width` features are the values."""
    heads, page = q.shape[2], k.shape[1]
    numers, peaks, denoms = _partials(splits, heads, width)
    with Mesh(("cta",), (BATCH, splits, heads // group), ("item", "split", "head")) as g:
        length, room = lengths[g.item], table.shape[1] * page
        assert 0 <= length <= room, "a length must be from 0 to the positions of the table"
        start, stop = _stretch(length, room, g.split, splits, step)
        first = g.head * group
        query = tf.reshard(q[g.item, 0, first : first + group], "smem")
        peak, denom, numer = _nothing_seen(query[:, :width])
        for at in range(start, stop, step):
            place = table[g.item, at // page], slice(at % page, at % page + min(step, stop - at))
            key = tf.reshard(k[place] if v is None else k[*place, g.head], "smem")
            value = key[:, :width] if v is None else tf.reshard(v[*place, g.head], "smem")
            logits = tf.matmul(query, key, b_layout="NK", out_dtype="f32")
            peak, denom, numer = _absorb(logits, value, peak, denom, numer, scale * _LOG2_E)
        corner = (g.item, g.split, first, 0)
        if splits == 1:
            mixed = tf.cast(numer * (1 / tf.maximum(denom, 1e-38)), q.dtype)
            return tf.insert_slice(tf.empty(Tensor[numers.shape, q.dtype]), mixed, corner)
        numers, peaks, denoms = _stored((numers, peaks, denoms), (numer, peak, denom), corner)
    return _merged(numers, peaks, denoms, q.dtype)


def paged_decode(
    heads: int = 32,
    kv_heads: int = 8,
    width: int = 128,
    dtype: str = "f16",
    *,
    page: int = 64,
    splits: int = 8,
) -> Any:
    """Each of `splits` blocks takes one stretch of a sequence, for all the heads that share it."""
    group, step = _group(heads, kv_heads), math.gcd(page, 64)
    queries = Tensor[(BATCH, 1, heads, width), dtype]
    cache = Tensor[(PAGES, page, kv_heads, width), dtype]

    @func
    def paged_decode(q: queries, k: cache, v: cache, table: Table, lengths: Lengths):
        return _attend(q, k, v, table, lengths, width, group, step, splits, width**-0.5)

    return paged_decode


def latent_decode(
    heads: int = 128,
    latent: int = 512,
    rotary: int = 64,
    dtype: str = "bf16",
    *,
    scale: float = 192**-0.5,
    page: int = 64,
    splits: int | None = None,
    tiles: tuple[int, int] = (64, 64),
) -> Any:
    """Multi-head latent attention, with the projections absorbed into `q`. All heads share one key
    of `latent + rotary` features, whose first `latent` are also the value. `tiles` are the most
    heads and keys of one step; before Hopper, shared memory holds two stages of (16, 32). By
    default, a sequence is split in two unless the batch fills the chip."""
    group, step, width = math.gcd(heads, tiles[0]), math.gcd(page, tiles[1]), latent + rotary
    queries, cache = Tensor[(BATCH, 1, heads, width), dtype], Tensor[(PAGES, page, width), dtype]

    @func
    def latent_decode(q: queries, kv: cache, table: Table, lengths: Lengths):
        if splits is None and BATCH * (heads // group) >= _ENOUGH_BLOCKS:
            return _attend(q, kv, None, table, lengths, latent, group, step, 1, scale)
        return _attend(q, kv, None, table, lengths, latent, group, step, splits or 2, scale)

    return latent_decode
