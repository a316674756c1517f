"""Prologues, siblings, quantized weights and split depths, against NumPy in f64."""

import ml_dtypes
import numpy as np
import pytest
from lowering import generated
from machines import clang, neon
from numpy.testing import assert_array_equal
from programs import close, normal

import tilewright as tw
from tilewright import ConstTensor, DimVar, Tensor, func, tf
from tilewright.frontend import trace

M, N, K = (DimVar(name, 1, 4096) for name in "mnk")
ROWS = (1, 3, 9, 40)
BF16 = ml_dtypes.bfloat16
bound_or_not = pytest.mark.parametrize("is_bound", [False, True], ids=["given", "bound"])


def compiled(program, is_bound, **weights):
    f = tw.compile(program, weights=weights if is_bound else None)
    return f, (f if is_bound else lambda x: f(x, **weights))


def integers(*shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


@bound_or_not
def test_a_gated_pair_is_one_kernel(is_bound):
    Weight = ConstTensor[(150, 600), "bf16"]

    @func
    def gated(x: Tensor[(M, 600), "f32"], gate: Weight, up: Weight):
        x = x * 0.125
        return tf.silu(x @ tf.cast(gate, "f32").T) * (x @ tf.cast(up, "f32").T)

    gate, up = (normal(150, 600, seed=seed, dtype=BF16) for seed in (1, 2))
    f, call = compiled(gated, is_bound, gate=gate, up=up)
    assert len(f.kernels) == 1
    for m in ROWS:
        x = normal(m, 600)
        g, u = (x.astype(np.float64) / 8 @ w.astype(np.float64).T for w in (gate, up))
        close(call(x), g / (1 + np.exp(-g)) * u, 1e-4)


@bound_or_not
@pytest.mark.parametrize(("group", "repeats"), [(32, False), (12, True), (384, False)])
def test_scaled_int8_weights_stay_narrow(is_bound, group, repeats):
    groups = 384 // group

    @func
    def linear(
        x: Tensor[(M, 384), "f32"],
        w: ConstTensor[(75, 384), "i8"],
        scale: ConstTensor[(75, groups), "f16"],
    ):
        wide = tf.cast(scale, "f32")
        if repeats:
            weight = tf.cast(w, "f32") * tf.repeat_interleave(wide, group, 1)
        else:
            parts = tf.cast(tf.reshape(w, (75, groups, group)), "f32") * wide[:, :, None]
            weight = tf.reshape(parts, (75, 384))
        return x @ weight.T

    w, scale = integers(75, 384), normal(75, groups, dtype=np.float16) / 128
    f, call = compiled(linear, is_bound, w=w, scale=scale)
    assert sum("matmul" in kernel.summary for kernel in f.kernels) == 1
    assert "mul" in f.kernels[-1].summary.split(", ")
    if is_bound:
        packed = generated(linear, bound=[x.name for x in trace(linear).params[1:]]).packed_bytes
        assert len(f.kernels) == 1 and sum(packed) < 3 * w.size
    for m in ROWS:
        x = normal(m, 384)
        close(call(x), x @ (w * scale.astype(np.float64).repeat(group, 1)).T, 1e-4)


def test_a_prologue_that_is_not_zero_past_the_edge():
    @func
    def product(a: Tensor[(M, 45), "f32"], b: Tensor[(21, 45), "f32"]):
        return (a + 1) @ tf.log(b).T, (a.T + 1) @ (a + 2)

    f, b = tw.compile(product, dims={"m": 3}), abs(normal(21, 45)) + 1
    assert len(f.kernels) == 2
    a = normal(3, 45)
    thin, tall = f(a, b)
    close(thin, (a + 1.0) @ np.log(b).T)
    close(tall, (a.T + 1.0) @ (a + 2))


def test_repeated_heads_are_read_in_place():
    @func
    def scores(q: Tensor[(6, 1, 40), "f32"], k: Tensor[(2, N, 40), "f32"]):
        return tf.matmul(q, tf.repeat_interleave(k, 3, 0), b_layout="NK")

    f, q, k = tw.compile(scores), normal(6, 1, 40), normal(2, 101, 40)
    assert len(f.kernels) == 1
    close(f(q, k), q @ k.repeat(3, 0).swapaxes(1, 2))


def test_a_deep_product_is_split():
    deep = DimVar("deep", 0, 1 << 20)

    @func
    def gram(a: Tensor[(deep, 20), "f32"], bias: Tensor[(20,), "f32"]):
        return a.T @ a + bias

    f, bias = tw.compile(gram), normal(20)
    assert [kernel.summary for kernel in f.kernels].count("merge") == 1
    for k in (0, 5, 40_001):
        a = np.round(normal(k, 20))
        assert_array_equal(f(a, bias), a.T @ a + bias)


def neon_with_dots(program):
    return neon(program, features=frozenset({"asimddp", "bf16"}))


@pytest.mark.parametrize("build", [tw.compile, clang, neon_with_dots])
def test_dot_product_instructions(build):
    @func
    def narrow(a: Tensor[(19, K), "i8"], b: Tensor[(37, K), "i8"], c: Tensor[(K, 21), "i8"]):
        x, y = tf.cast(a, "bf16"), tf.cast(c, "bf16")
        return (
            tf.matmul(a, b.T, out_dtype="i32"),
            tf.matmul(c.T, c, out_dtype="i32"),
            tf.matmul(x, y, out_dtype="f32"),
        )

    f = build(narrow)
    for k in (1, 2, 7, 64, 2101):
        a, b, c = integers(19, k), integers(37, k), integers(k, 21)
        rows, columns, halves = f(a, b, c)
        assert_array_equal(rows, a.astype(np.int64) @ b.T)
        assert_array_equal(columns, c.T.astype(np.int64) @ c)
        assert_array_equal(halves, a.astype(np.int64) @ c)


@pytest.mark.parametrize(("name", "dtype"), [("i16", np.int16), ("i32", np.int32)])
def test_integer_products_wrap(name, dtype):
    @func
    def product(a: Tensor[(17, 35), name], b: Tensor[(35, 19), name]):
        return tf.matmul(a, b, out_dtype="i32")

    a, b = integers(17, 35, dtype=dtype), integers(35, 19, dtype=dtype)
    assert_array_equal(tw.compile(product)(a, b), a.astype(np.int32) @ b.astype(np.int32))
