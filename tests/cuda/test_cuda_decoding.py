"""A product unpacks its quantized operand as it reads it, in any spelling."""

import numpy as np
import pytest
from gpus import A100, simulate
from programs import close, normal

from tilewright import Tensor, func, tf

N, K = 40, 384
TABLE = np.linspace(-8, 7, 16) ** 3 / 64


def stacked(w, table):
    return tf.reshape(tf.stack((w & 15, w >> 4), 2), (N, K))


def in_words(w, table):
    shifts = tf.cast(tf.arange(8) * 4, "i32")
    return tf.reshape(tf.bitcast(w, "i32")[:, :, None] >> shifts & 15, (N, K))


def high_first(w, table):
    return tf.reshape(tf.stack((w >> 4, w & 15), 2), (N, K))


def in_halves(w, table):
    blocks = tf.reshape(w, (N, K // 32, 16))
    return tf.reshape(tf.concat((blocks & 15, blocks >> 4), 2), (N, K))


def looked_up(w, table):
    return table[tf.cast(stacked(w, table), "i32")]


def codes(spelling, w):
    low, high = w & 15, w >> 4
    if spelling is in_halves:
        return np.concatenate([x.reshape(N, -1, 16) for x in (low, high)], 2).reshape(N, K)
    both = np.stack((high, low) if spelling is high_first else (low, high), 2).reshape(N, K)
    return TABLE[both] if spelling is looked_up else both


@pytest.mark.parametrize(
    ("spelling", "rows", "target"),
    [
        (stacked, 1, A100),
        (stacked, 130, "nvidia.h200_sxm"),
        (in_words, 5, "nvidia.h200_sxm"),
        (high_first, 20, A100),
        (in_halves, 20, "nvidia.h200_sxm"),
        (in_halves, 1, A100),
        (looked_up, 20, A100),
    ],
)
def test_the_wide_matrix_is_never_written(spelling, rows, target):
    @func
    def linear(
        x: Tensor[(rows, K), "f16"],
        w: Tensor[(N, K // 2), "u8"],
        scale: Tensor[(N, K // 96), "f16"],
        table: Tensor[(16,), "f16"],
    ):
        weight = (tf.cast(spelling(w, table), "f16") - 8) * tf.repeat_interleave(scale, 96, 1)
        return tf.matmul(x, weight, b_layout="NK")

    w = np.random.default_rng(0).integers(0, 256, (N, K // 2), np.uint8)
    x, scale = normal(rows, K, dtype=np.float16), normal(N, K // 96, dtype=np.float16) / 64
    f = simulate(linear, target)
    weight = (codes(spelling, w).astype(float) - 8) * scale.repeat(96, 1)
    close(f(x, w, scale, TABLE.astype(np.float16)), x.astype(float) @ weight.T, 1e-2)
    assert len(f.kernels) == 1
    assert ("tw_unpack_u8" in f.source.partition("__global__")[2]) == (
        spelling in (stacked, in_words)
    )
