"""Draws the next token of each sequence from its logits."""

from typing import Any

from tilewright.frontend import Mesh, Tensor, func, tf
from tilewright.kernels.attention import BATCH

_COLDEST = 1e-30


def sample(vocabulary: int = 151_936, k: int = 50, dtype: str = "f32") -> Any:
    """Top-k, then top-p: of the `k` likeliest tokens, it keeps the fewest that have `top_p` of
    their probability, and draws among those. A temperature of 0 is greedy, and a `k` of
    `vocabulary` leaves top-p alone. Each sequence has a seed, and an offset such as its length."""
    settings, counters = Tensor[(BATCH,), "f32"], Tensor[(BATCH,), "i64"]

    @func
    def sample(
        logits: Tensor[(BATCH, vocabulary), dtype],
        temperature: settings,
        top_p: settings,
        seed: counters,
        offset: counters,
    ):
        best, ids = tf.topk(logits, k)
        drawn = tf.empty(counters)
        with Mesh(("cta",), (BATCH,), ("item",)) as g:
            scores = tf.cast(best[g.item], "f32")
            mass = tf.exp((scores - tf.amax(scores)) / tf.maximum(temperature[g.item], _COLDEST))
            so_far = tf.cumsum(mass)
            is_kept = (so_far - mass < top_p[g.item] * tf.amax(so_far)) & (mass > 0)
            total = tf.amax(tf.where(is_kept, so_far, 0))
            point = tf.uniform((), seed[g.item], offset[g.item]) * total
            pick = tf.argmax(is_kept & (so_far >= point))
            drawn[g.item] = tf.sum(tf.where(tf.arange(k) == pick, ids[g.item], 0))
        return drawn

    return sample
