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
