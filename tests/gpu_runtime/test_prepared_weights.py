"""What depends only on bound weights is computed once."""

import numpy as np
from gpus import A100
from programs import close, normal

import tilewright as tw
from tilewright import ConstTensor, Tensor, func, tf


@func
def layers(
    x: Tensor[(80, 32), "f32"], w: ConstTensor[(32, 32), "f32"], b: ConstTensor[(32,), "f32"]
):
    for _ in range(2):
        x = x @ tf.softmax(w @ w) + b
    shifted = tf.flip(tf.cumsum(b), 0)
    return x @ (w + tf.sum(x, 0)), x * shifted


def expected(x, w, b):
    odds = np.exp(w @ w - (w @ w).max(1, keepdims=True))
    for _ in range(2):
        x = x @ (odds / odds.sum(1, keepdims=True)) + b
    return x @ (w + x.sum(0)), x * np.cumsum(b)[::-1]


X, W, B = normal(80, 32), normal(32, 32) / 4, normal(32)


def test_the_simulator_counts_only_what_a_call_launches():
    f = tw.compile(layers, target=A100, simulate=True, weights={"w": W, "b": B})
    counts = []
    for x in (X, -2 * X):
        for got, want in zip(f(x), expected(x, W, B), strict=True):
            close(got, want, 1e-3)
        counts.append(len(f.counts.launches))
    assert counts[0] == counts[1]
    assert not any("softmax" in x.summary or "scan" in x.summary for x in f.kernels)


def test_a_device_prepares_at_the_first_call_and_keeps_that_out_of_its_graph(mock):
    f = tw.compile(layers, target=A100, weights={"w": W, "b": B})
    counts = []
    for x in (X, -2 * X, X + 1):
        mock.ran.clear()
        for got, want in zip(f(x), expected(x, W, B), strict=True):
            close(got, want, 1e-3)
        counts.append(len(mock.ran))
    assert counts[0] - 3 == counts[1] == counts[2]  # the product, its softmax, and the scan
