"""Faults that differential fuzzing found, each reduced to a small program and held to NumPy."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, func, tf, tile

N = DimVar("n", 0, 64)


def schedule(*steps):
    return "\n".join(["tilewright schedule 1", *steps, ""])


def whole_numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("rows", [37, N])
def test_a_register_tile_of_one_row(rows):
    @func
    def product(a: Tensor[(rows, 40), "f32"], b: Tensor[(40, 24), "f32"]):
        return a @ b

    f = tw.compile(product, schedule=schedule("matmul0.tile_rows = 1", "matmul0.depth = 16"))
    a, b = whole_numbers(37, 40), whole_numbers(40, 24)
    assert_array_equal(f(a, b), a @ b)


def test_work_on_a_moving_window_of_a_bound_weight_waits_for_the_call():
    @func
    def total(x: Tensor[(8, 8), "f32"], w: Tensor[(32, 8), "f32"]):
        for rows in tile(32, 8):
            x = tf.clamp(x @ (w[rows] @ w[rows]), -9, 9)
        return x

    x, w = whole_numbers(8, 8), whole_numbers(32, 8)
    expected = x
    for part in np.split(w, 4):
        expected = np.clip(expected @ part @ part, -9, 9)
    assert_array_equal(tw.compile(total, weights={"w": w})(x), expected)


@pytest.mark.parametrize(("rows", "keys"), [(1, 1), (48, 1), (1, 16)])
def test_attention_in_tiles_of_one_key_or_one_row(rows, keys):
    @func
    def attend(q: Tensor[(3, 100, 4), "f32"], k: Tensor[(3, 70, 4), "f32"]):
        return tf.softmax(tf.matmul(q, k, b_layout="NK"), -1) @ k

    f = tw.compile(
        attend, schedule=schedule(f"attention0.rows = {rows}", f"attention0.keys = {keys}")
    )
    q, k = whole_numbers(3, 100, 4), whole_numbers(3, 70, 4)
    weights = np.exp((q @ k.swapaxes(1, 2)).astype(np.float64))
    expected = weights / weights.sum(-1, keepdims=True) @ k
    np.testing.assert_allclose(f(q, k), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("run", [tw.interpret, tw.compile])
def test_a_branch_overwrites_what_a_mesh_made_and_nothing_read(run):
    @func
    def program(x: Tensor[(4, 4), "f32"]):
        for i in range(3):
            with Mesh(("cta",), layout=(2,), names=("unit",)):
                y, pair = x + 1, (x * 2, x * 3)
            if i % 2 == 0:
                y, pair = x * 2, (x, x)
            else:
                y, pair = x - 1, (x, -x)
            x = y + pair[0] + pair[1]
        return x

    x = whole_numbers(4, 4)
    assert_array_equal(run(program)(x), 4 * (4 * x - 1))


def test_a_coordinate_of_a_selection_that_is_not_entered():
    @func
    def shifted(x: Tensor[(8, 4), "f32"]):
        out = tf.zeros((8, 4))
        with Mesh(("cta",), (8,), ("i",)) as m:
            rest = m[1:]
            out[rest.i] = x[rest.i] + 1
        return out

    x = whole_numbers(8, 4)
    assert_array_equal(tw.compile(shifted)(x), np.vstack([x[:7] + 1, np.zeros(4)]))


def test_a_selection_does_not_write_for_the_units_that_it_leaves_out():
    def program(row):
        @func
        def middle(x: Tensor[(2, 4), "f32"]):
            out = tf.zeros((2, 4))
            with Mesh(("cta",), (2, 4), ("a", "b")) as m, m[:, 1:3] as part:
                out[m.a, row(m, part)] = x[m.a, row(m, part)] + 1
            return out

        return middle

    x = whole_numbers(2, 4)
    assert_array_equal(tw.compile(program(lambda _, part: part.b + 1))(x), (x + 1) * [0, 1, 1, 0])
    with pytest.raises(tw.ProgramError, match="all 4 units along `b`, and only 2"):
        tw.compile(program(lambda m, _: m.b))


@pytest.mark.parametrize("rows", [1, 20])
def test_codes_of_four_bits_that_take_a_byte_each(rows):
    @func
    def product(
        x: Tensor[(rows, 128), "f32"], codes: Tensor[(24, 128), "f4e2m1"], s: Tensor[(24, 8), "f32"]
    ):
        return tf.matmul(x, tf.dequant(codes, s, None, 16, "f32"), b_layout="NK")

    x, codes, s = whole_numbers(rows, 128), whole_numbers(24, 128), whole_numbers(24, 8)
    actual = tw.compile(product)(x, codes.astype(ml_dtypes.float4_e2m1fn), s)
    assert_array_equal(actual, x @ (codes * s.repeat(16, 1)).T)
