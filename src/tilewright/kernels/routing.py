"""Sends tokens to experts, by a counting sort. `grouped_matmul` takes what it gives."""

from typing import Any

from tilewright.frontend import DimVar, Mesh, Tensor, ceildiv, func, tf

TOKENS = DimVar("tokens", 1, 1 << 20)


@func
def _hits(chosen, experts):
    """1 where a token goes to an expert."""
    every = tf.arange(Tensor[(experts,), "i32"])
    columns = (tf.cast(chosen[:, at : at + 1], "i32") for at in range(chosen.shape[1]))
    return sum(tf.cast(column == every, "i32") for column in columns)


def route(experts: int = 128, k: int = 8, dtype: str = "f32", *, step: int = 64) -> Any:
    """`(weights, rows, tokens, offsets)`. Each token goes to the `k` experts with the largest
    logits, with the softmax of those as its `weights`. There is a row for each such choice, in the
    order of the experts and then of the tokens: `rows` has those of each token, `tokens` has the
    token of each row, and expert `e` has those from `offsets[e]` up to `offsets[e + 1]`."""
    blocks, small = ceildiv(TOKENS, step), "u8" if experts <= 256 else "i32"

    @func
    def route(logits: Tensor[(TOKENS, experts), dtype]):
        weights = tf.empty(Tensor[(TOKENS, k), "f32"])
        chosen = tf.empty(Tensor[(TOKENS, k), small])
        counts = tf.empty(Tensor[(blocks, experts), "i32"])
        with Mesh(("cta",), (blocks,), ("block",)) as g:
            own = slice(g.block * step, g.block * step + step)
            best, where = tf.topk(logits[own], k)
            weights[own] = tf.softmax(tf.cast(best, "f32"))
            chosen[own] = tf.cast(where, small)
            counts[g.block] = tf.sum(_hits(where, experts), 0)
        so_far = tf.cumsum(counts, 0)
        rows = tf.empty(Tensor[(TOKENS, k), "i32"])
        tokens = tf.empty(Tensor[(TOKENS * k,), "i32"], zeroed=False)
        offsets = tf.empty(Tensor[(experts + 1,), "i32"], zeroed=False)
        with Mesh(("cta",), (blocks,), ("block",)) as g:
            own = slice(g.block * step, g.block * step + step)
            totals = tf.reshard(so_far[blocks - 1], "rmem")
            choices = tf.reshard(chosen[own], "smem")
            ends, picks = tf.cumsum(totals), tf.cast(choices, "i32") % experts
            firsts = ends - totals + so_far[g.block] - counts[g.block]
            ranks = tf.cumsum(_hits(choices, experts), 0) - 1
            places = firsts[picks] + tf.take_along_axis(ranks, picks)
            rows[own] = places
            numbers = tf.arange(Tensor[(step,), "i32"], own.start)[:, None]
            tokens = tf.set_at(tokens, tf.clamp(places, 0, TOKENS * k - 1), numbers, unique=True)
            if g.block == 0:
                offsets[:] = tf.pad(ends, ((1, 0),))
        return weights, rows, tokens, offsets

    return route
