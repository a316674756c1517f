"""Matmuls that share an operand are one kernel, even where their results go separate ways."""

import numpy as np
import pytest
from gpus import simulate
from lowering import generated
from programs import close, normal

import tilewright as tw
from tilewright import ConstTensor, DimVar, Tensor, func, tf

ROWS, DEPTH, WIDTH = DimVar("rows", 1, 4096), 72, 90
X, W = Tensor[(ROWS, DEPTH), "f32"], Tensor[(DEPTH, WIDTH), "f32"]


@func
def projections(x: X, q: W, k: W, v: W):
    return x @ q, tf.relu(x @ k), x @ v + 1


def operands(rows):
    return normal(rows, DEPTH), *(normal(DEPTH, WIDTH, seed=at) for at in (1, 2, 3))


@pytest.mark.parametrize("compiler", [tw.compile, simulate])
def test_each_result_gets_its_own_epilogue(compiler):
    f = compiler(projections)
    for rows in (1, 7, 333):
        x, q, k, v = operands(rows)
        wanted = x @ q, np.maximum(x @ k, 0), x @ v + 1
        for result, expected in zip(f(x, q, k, v), wanted, strict=True):
            close(result, expected, 1e-4)


def test_they_are_one_kernel_on_both_back_ends():
    assert len(generated(projections).launches) == 1
    f = simulate(projections)
    f(*operands(40))
    assert len(f.counts.launches) == 1


def test_a_bound_weight_beside_one_that_is_not():
    @func
    def mixed(x: X, q: ConstTensor[(DEPTH, WIDTH), "f32"], k: W):
        return x @ q, x @ k

    x, q, k, _ = operands(50)
    for result, weight in zip(tw.compile(mixed, weights={"q": q})(x, k), (q, k), strict=True):
        close(result, x @ weight, 1e-4)


@pytest.mark.parametrize("compiler", [tw.compile, simulate])
def test_a_matmul_waits_for_the_one_that_it_reads(compiler):
    square = Tensor[(40, 40), "f32"]

    @func
    def powers(x: square, w: square):
        once = x @ w
        return once, x @ once

    x, w = normal(40, 40), normal(40, 40, seed=1)
    close(compiler(powers)(x, w)[1], x @ (x @ w), 1e-4)


def test_the_halves_of_a_fused_weight_are_siblings():
    @func
    def gated(x: X, w: Tensor[(DEPTH, 96), "f32"], bias: Tensor[(96,), "f16"], y: X):
        h = x @ w + tf.cast(bias, "f32")
        pairs = tf.reshape(y @ w, (-1, 2, 48))
        return tf.relu(h[:, :48]) * h[:, 48:], pairs[:, 0] - pairs[:, 1]

    x, w, bias = normal(37, DEPTH), normal(DEPTH, 96), normal(96, dtype=np.float16)
    f, h, other = simulate(gated), x @ w + bias, x[::-1] @ w
    wanted = np.maximum(h[:, :48], 0) * h[:, 48:], other[:, :48] - other[:, 48:]
    for result, expected in zip(f(x, w, bias, x[::-1]), wanted, strict=True):
        close(result, expected, 1e-3)
    assert len(f.counts.launches) == 2


@pytest.mark.parametrize(
    ("layout", "use", "launches"),
    [
        ("NK", lambda h: h[:, ::2] * h[:, 1::2], 1),
        ("KN", lambda h: h[:, ::2] * h[:, 1::2], 2),  # each would load every other element
        ("KN", lambda h: h[:, 8:] - h[:, :-8], 2),  # most columns would be made twice
    ],
)
def test_slices_are_siblings_only_where_that_is_less_work(layout, use, launches):
    @func
    def sliced(x: X, w: Tensor[(DEPTH, DEPTH), "f32"]):
        return use(tf.matmul(x, w, b_layout=layout))

    x, w, f = normal(20, DEPTH), normal(DEPTH, DEPTH), simulate(sliced)
    close(f(x, w), use(x @ (w.T if layout == "NK" else w)), 1e-3)
    assert len(f.counts.launches) == launches
