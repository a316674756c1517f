"""Axes that are shorter than a vector, and lanes that are not adjacent in memory."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from programs import close, normal

import tilewright as tw
from tilewright import DimVar, Tensor, func, tf

ROWS, WIDTH = DimVar("rows", 1, 1 << 20), DimVar("width", 1, 1 << 20)


def whole(*shape, seed=0):
    """Small integers as floats, so that sums of their products are exact."""
    return np.round(normal(*shape, seed=seed) * 4)


def assert_all_equal(results, expected):
    for result, value in zip(results, expected, strict=True):
        assert_array_equal(result, value)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_a_part_of_a_vector_leaves_its_neighbours(dtype):
    @func
    def inset(x: Tensor[(3, WIDTH), dtype], y: Tensor[(3, 40), dtype], z: Tensor[(9, 3), dtype]):
        y[:, 1 : WIDTH + 1] = x + x[::-1, ::-1]
        return y, z + z[0], z[:, ::-1]

    f = tw.compile(inset)
    y, z = np.full((3, 40), 99, dtype), np.arange(27, dtype=dtype).reshape(9, 3)
    for width in range(1, 20):
        x, expected = (np.arange(3 * width) ** 2 % 97).astype(dtype).reshape(3, -1), y.copy()
        expected[:, 1 : width + 1] = x + x[::-1, ::-1]
        assert_all_equal(f(x, y, z), (expected, z + z[0], z[:, ::-1]))


def test_short_rows_share_a_vector():
    @func
    def spread(x: Tensor[(ROWS, 4), "f32"], s: Tensor[(ROWS,), "f32"], y: Tensor[(5, 7, 3), "f32"]):
        padded = tf.pad(y, ((1, 0), (2, 1), (0, 0)), 9.0)
        return x * s[:, None], tf.repeat_interleave(x, 2, 1), padded

    f = tw.compile(spread)
    for rows in (1, 2, 7, 1031):
        x, s, y = normal(rows, 4), normal(rows, seed=1), normal(5, 7, 3)
        padded = np.pad(y, ((1, 0), (2, 1), (0, 0)), constant_values=9)
        assert_all_equal(f(x, s, y), (x * s[:, None], x.repeat(2, 1), padded))


def test_short_reductions_and_products():
    @func
    def tiny(x: Tensor[(ROWS, 3), "f32"], m: Tensor[(ROWS, 3, 3), "f32"]):
        return tf.softmax(x), x @ m[0], m @ x[:, :, None], x @ x[0]

    f = tw.compile(tiny)
    for rows in (1, 8, 203):
        x, m = whole(rows, 3), whole(rows, 3, 3, seed=1)
        shares, *products = f(x, m)
        close(shares, np.exp(x) / np.exp(x).sum(1, keepdims=True))
        assert_all_equal(products, (x @ m[0], m @ x[:, :, None], x @ x[0]))


def test_a_narrow_product_keeps_its_site():
    @func
    def turned(x: Tensor[(50, 3), "f32"], m: Tensor[(3, 3), "f32"]):
        return x @ m

    x, m = whole(50, 3), whole(3, 3, seed=1)
    f = tw.compile(turned, schedule="tilewright schedule 1\nmatmul0.sums = 4")
    assert f.kernels[0].choices.thin_sums == 4
    assert_array_equal(f(x, m), x @ m)


def test_reductions_over_all_pairs():
    @func
    def pairs(a: Tensor[(2, 131, 11), "f32"], b: Tensor[(2, 19, 11), "f32"]):
        gaps = a[:, :, None] - b[:, None]
        return tf.sum(gaps * gaps, 3), tf.amin(a[0, :, :, None] + b[1].T, 1) + a[1, :, :1]

    a, b = whole(2, 131, 11), whole(2, 19, 11, seed=1)
    distances = ((a[:, :, None] - b[:, None]) ** 2).sum(3)
    least = (a[0, :, :, None] + b[1].T).min(1) + a[1, :, :1]
    assert_all_equal(tw.compile(pairs, threads=3)(a, b), (distances, least))


def test_groups_of_channels_that_lie_last():
    @func
    def norm(x: Tensor[(2, 300, 5, 4), "f32"]):
        centred = x - tf.mean(x, (1, 3), True)
        return centred * tf.rsqrt(tf.mean(centred * centred, (1, 3), True))

    x = normal(2, 300, 5, 4)
    close(tw.compile(norm)(x), (x - x.mean((1, 3), keepdims=True)) / x.std((1, 3), keepdims=True))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32"])
def test_division_by_a_constant(dtype):
    ends = np.iinfo(dtype)
    divisors = (1, 7, 16, int(ends.max))

    @func
    def divided(x: Tensor[(ROWS,), dtype]):
        return [y for n in divisors for y in (x // n, x % n)]

    x = np.r_[ends.min : ends.min + 20, -20:20, ends.max - 20 : ends.max + 1].astype(dtype)
    assert_all_equal(tw.compile(divided)(x), [y for n in divisors for y in (x // n, x % n)])


def test_floats_on_both_sides_of_32_bits_become_i64():
    @func
    def truncated(x: Tensor[(ROWS,), "f32"]):
        return tf.cast(x, "i64")

    f, small = tw.compile(truncated), [-2.5, 2.5, 2**31 - 128] * 6
    for value, expected in ((2**31, 2**31), (-(2**40), -(2**40)), (np.nan, 0), (np.inf, 2**63 - 1)):
        assert f(np.float32([*small, value])).tolist() == [*map(int, small), expected]
