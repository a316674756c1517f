"""One query attending to a cache that lies in pages. `table[b, p]` is the page that holds the
positions from `p * page` of sequence `b`, which has `lengths[b]` of them. What lies past the length
is never used, and a sequence of none gives 0."""

import math
from typing import Any

from tilewright.frontend import DimVar, Mesh, Tensor, ceildiv, func, tf
from tilewright.kernels.attention import _LOG2_E, BATCH, _absorb, _group, _nothing_seen

PAGES = DimVar("pages", 1, 1 << 22)
Table = Tensor[(BATCH, DimVar("slots", 1, 1 << 16)), "i32"]
Lengths = Tensor[(BATCH,), "i32"]


def _stretch(length: Any, room: Any, split: Any, splits: int, step: int) -> tuple[Any, Any]:
    """The positions of one split, which start at a whole step."""
    length = tf.arange(room)[:length].shape[0]  # as an index, whose bounds the analyzer follows
    stretch = ceildiv(length, splits * step) * step
    return split * stretch, tf.minimum((split + 1) * stretch, length)


def _partials(splits: int, heads: int, width: int) -> Any:
    return [tf.empty(Tensor[(BATCH, splits, heads, n), "f32"]) for n in (width, 1, 1)]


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
    group, scale, step = _group(heads, kv_heads), _LOG2_E / math.sqrt(width), math.gcd(page, 64)
    queries = Tensor[(BATCH, 1, heads, width), dtype]
    cache = Tensor[(PAGES, page, kv_heads, width), dtype]

    @func
    def paged_decode(q: queries, k: cache, v: cache, table: Table, lengths: Lengths):
        numers, peaks, denoms = _partials(splits, heads, width)
        with Mesh(("cta",), (BATCH, splits, kv_heads), ("item", "split", "head")) as g:
            length, room = lengths[g.item], table.shape[1] * page
            assert 0 <= length <= room, "a length must be from 0 to the positions of the table"
            start, stop = _stretch(length, room, g.split, splits, step)
            first = g.head * group
            query = tf.reshard(q[g.item, 0, first : first + group], "smem")
            peak, denom, numer = _nothing_seen(query)
            for at in range(start, stop, step):
                rows = slice(at % page, at % page + min(step, stop - at))
                key = tf.reshard(k[table[g.item, at // page], rows, g.head], "smem")
                value = tf.reshard(v[table[g.item, at // page], rows, g.head], "smem")
                logits = tf.matmul(query, key, b_layout="NK", out_dtype="f32")
                peak, denom, numer = _absorb(logits, value, peak, denom, numer, scale)
            corner = (g.item, g.split, first, 0)
            numers = tf.insert_slice(numers, numer, corner)
            peaks = tf.insert_slice(peaks, peak, corner)
            denoms = tf.insert_slice(denoms, denom, corner)
        return _merged(numers, peaks, denoms, dtype)

    return paged_decode


def latent_decode(
    heads: int = 128,
    latent: int = 512,
    rotary: int = 64,
    dtype: str = "bf16",
    *,
    scale: float = 192**-0.5,
    page: int = 64,
    splits: int = 2,
    tiles: tuple[int, int] = (64, 64),
) -> Any:
    """Multi-head latent attention, with the projections absorbed into `q`. All heads share one key
    of `latent + rotary` features, whose first `latent` are also the value. `tiles` are the most
    heads and keys of one step; before Hopper, shared memory holds two stages of (16, 32)."""
    group, step, width = math.gcd(heads, tiles[0]), math.gcd(page, tiles[1]), latent + rotary
    queries, cache = Tensor[(BATCH, 1, heads, width), dtype], Tensor[(PAGES, page, width), dtype]

    @func
    def latent_decode(q: queries, kv: cache, table: Table, lengths: Lengths):
        numers, peaks, denoms = _partials(splits, heads, latent)
        with Mesh(("cta",), (BATCH, splits, heads // group), ("item", "split", "head")) as g:
            length, room = lengths[g.item], table.shape[1] * page
            assert 0 <= length <= room, "a length must be from 0 to the positions of the table"
            start, stop = _stretch(length, room, g.split, splits, step)
            first = g.head * group
            query = tf.reshard(q[g.item, 0, first : first + group], "smem")
            peak, denom, numer = _nothing_seen(query[:, :latent])
            for at in range(start, stop, step):
                rows = slice(at % page, at % page + min(step, stop - at))
                key = tf.reshard(kv[table[g.item, at // page], rows], "smem")
                logits = tf.matmul(query, key, b_layout="NK", out_dtype="f32")
                value = key[:, :latent]
                peak, denom, numer = _absorb(logits, value, peak, denom, numer, scale * _LOG2_E)
            corner = (g.item, g.split, first, 0)
            numers = tf.insert_slice(numers, numer, corner)
            peaks = tf.insert_slice(peaks, peak, corner)
            denoms = tf.insert_slice(denoms, denom, corner)
        return _merged(numers, peaks, denoms, dtype)

    return latent_decode
