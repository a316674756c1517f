"""Unplaced matmuls: which instructions they get, and their values at awkward sizes."""

import ml_dtypes
import numpy as np
import pytest
from gpus import A100, opcodes, simulate
from programs import close, normal

from tilewright import DimVar, Tensor, func, tf

SMALL_ADA = """
version = 1
extends = "nvidia.rtx_4090"

[smem]
bytes = 49152

[chip]
block_threads = 1024
"""


def product(m, n, k, dtype, a_layout="MK", b_layout="KN", into=None):
    left, right = (m, k) if a_layout == "MK" else (k, m), (k, n) if b_layout == "KN" else (n, k)

    @func
    def product(a: Tensor[left, dtype], b: Tensor[right, dtype]):
        return tf.matmul(a, b, a_layout, b_layout, into)

    return product


def test_a_small_batch_on_a_limited_chip(tmp_path):
    (target := tmp_path / "ada.toml").write_text(SMALL_ADA)
    batch = Tensor[(100, 32, 32), "f16"]

    @func
    def batched(a: batch, b: batch):
        return tf.matmul(a, b, b_layout="NK")

    a, b = (normal(100, 32, 32, seed=seed, dtype=np.float16) for seed in (0, 1))
    f = simulate(batched, str(target))
    close(f(a, b), np.einsum("bmk,bnk->bmn", a.astype(float), b.astype(float)), 2e-3)
    (kernel,) = f.kernels
    assert kernel.shared_bytes <= 49152 and kernel.threads <= 1024
    assert f.counts.tensor_core_flops == 2 * 100 * 32**3
    assert ".target sm_89" in f._binary.ptx


def test_sizes_that_nothing_divides():
    a, b = normal(999, 777, dtype=np.float16), normal(777, 3999, dtype=np.float16)
    f = simulate(product(999, 3999, 777, "f16"))
    close(f(a, b), a.astype(np.float32) @ b.astype(np.float32), 2e-3)
    assert f.counts.tensor_core_flops >= 2 * 999 * 3999 * 777
    assert [kernel.summary for kernel in f.kernels] == ["pad", "pad", "matmul"]


@pytest.mark.parametrize("b_layout", ["KN", "NK"])
@pytest.mark.parametrize("a_layout", ["MK", "KM"])
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_each_layout_with_open_sizes(dtype, a_layout, b_layout):
    sizes = (DimVar(name, 0, 300) for name in "mnk")
    f = simulate(product(*sizes, dtype, a_layout, b_layout, "f32"))
    own = ml_dtypes.bfloat16 if dtype == "bf16" else np.float32
    for m, n, k in [(144, 72, 200), (33, 47, 131), (5, 9, 0), (0, 8, 8)]:
        a, b = normal(m, k, dtype=own), normal(k, n, dtype=own)
        actual = f(a if a_layout == "MK" else a.T, b if b_layout == "KN" else b.T)
        close(actual, a.astype(float) @ b.astype(float), 1e-4)
    assert ("mma.sync" in f._binary.ptx) == (dtype == "bf16")  # never TF32 unasked


@pytest.mark.parametrize("b_layout", ["KN", "NK"])
@pytest.mark.parametrize(("target", "depth"), [(A100, 16), ("nvidia.rtx_4090", 32)])
def test_fp8_is_widened_only_where_the_chip_needs_it(target, depth, b_layout):
    a, b = (normal(*shape, dtype=ml_dtypes.float8_e4m3fn) for shape in [(70, 208), (208, 48)])
    f = simulate(product(70, 48, 208, "fp8e4m3", b_layout=b_layout, into="f32"), target)
    close(f(a, b if b_layout == "KN" else b.T), a.astype(float) @ b.astype(float), 1e-3)
    assert any(f"m16n8k{depth}" in opcode for opcode in opcodes(f))


def test_integers_are_exact():
    a, b = (
        np.clip(normal(*shape) * 60, -128, 127).astype(np.int8) for shape in [(50, 96), (40, 96)]
    )
    f = simulate(product(50, 40, 96, "i8", b_layout="NK", into="i32"))
    np.testing.assert_array_equal(f(a, b), a.astype(np.int32) @ b.astype(np.int32).T)
    assert f.counts.tensor_core_instructions


def test_an_epilogue_joins_its_product():
    @func
    def layer(
        x: Tensor[(200, 96), "f16"],
        w: Tensor[(96, 144), "f16"],
        bias: Tensor[(144,), "f16"],
        skip: Tensor[(200, 144), "f16"],
    ):
        return tf.relu(x @ w + bias) + skip

    x, w, bias, skip = (
        normal(*s, dtype=np.float16) for s in [(200, 96), (96, 144), (144,), (200, 144)]
    )
    f = simulate(layer)
    close(f(x, w, bias, skip), np.maximum(x.astype(float) @ w + bias, 0) + skip, 2e-2)
    assert len(f.kernels) == 1
    assert f.counts.global_write_sectors * 32 <= 1.1 * f.counts.global_write_bytes


@pytest.mark.parametrize("target", [A100, "nvidia.h200_sxm"])
def test_siblings_share_a_kernel(target):
    weights = Tensor[(200, 136), "f16"]

    @func
    def gated(x: Tensor[(150, 200), "f16"], gate: weights, up: weights):
        return tf.silu(x @ gate) * (x @ up)

    x = normal(150, 200, dtype=np.float16) / np.float16(8)
    gate, up = (normal(200, 136, seed=seed, dtype=np.float16) for seed in (1, 2))
    f, g, u = simulate(gated, target), x.astype(float) @ gate, x.astype(float) @ up
    close(f(x, gate, up), g / (1 + np.exp(-g)) * u, 1e-2)
    assert len(f.kernels) == 1


@pytest.mark.parametrize("rows", [1, 24])
def test_few_rows_dequantize_the_weights_as_they_read(rows):
    @func
    def linear(
        x: Tensor[(rows, 272), "f16"], w: Tensor[(100, 272), "i8"], scale: Tensor[(100, 1), "f16"]
    ):
        return x @ (tf.cast(w, "f16") * scale).T

    x, scale = normal(rows, 272, dtype=np.float16), np.full((100, 1), 2**-6, np.float16)
    w, f = np.clip(normal(100, 272) * 40, -128, 127).astype(np.int8), simulate(linear)
    close(f(x, w, scale), x.astype(float) @ (w * scale.astype(float)).T, 4e-3)
    assert len(f.kernels) == 1
    assert bool(f.counts.tensor_core_instructions) == (rows > 1)


def test_a_deep_product_with_one_tile_is_split():
    a, b = normal(16, 8192, dtype=np.float16), normal(8192, 16, dtype=np.float16)
    f = simulate(product(16, 16, 8192, "f16", into="f32"))
    close(f(a, b), a.astype(float) @ b, 1e-3)
    assert f.counts.launches[0].blocks >= 16


@pytest.mark.parametrize("target", [A100, "nvidia.h200_sxm"])
def test_an_open_depth_is_split_in_the_calls_where_it_is_long(target):
    f = simulate(product(72, 136, DimVar("k", 0, 1 << 20), "f16", "KM", into="f32"), target)
    for depth, launches in [(0, 1), (300, 1), (16411, 2)]:
        a, b = normal(depth, 72, dtype=np.float16), normal(depth, 136, dtype=np.float16)
        close(f(a, b), a.T.astype(float) @ b, 1e-3)
        assert len(f.counts.launches) == launches


@pytest.mark.parametrize("target", [A100, "nvidia.h200_sxm"])
def test_a_product_stores_through_a_transpose_and_a_reshape(target):
    @func
    def turned(x: Tensor[(3, 128, 72), "f16"], w: Tensor[(72, 200), "f16"]):
        y = tf.reshape(tf.reshape(x, (384, 72)) @ w, (3, 128, 200))
        return tf.transpose(y, (0, 2, 1)), tf.relu(tf.reshape(x[0] @ w, (8, 16, 200)))

    x, w = normal(3, 128, 72, dtype=np.float16), normal(72, 200, dtype=np.float16)
    f, y = simulate(turned, target), x.astype(float) @ w
    wanted = y.transpose(0, 2, 1), np.maximum(y[0], 0).reshape(8, 16, 200)
    for result, expected in zip(f(x, w), wanted, strict=True):
        close(result, expected, 2e-3)
    assert len(f.kernels) == 2
    assert f.counts.global_write_sectors * 32 <= 1.2 * f.counts.global_write_bytes


def test_open_sizes_get_aligned_rows_in_the_calls_that_repay_it():
    m, n, k = (DimVar(name, 1, 4096) for name in "mnk")

    @func
    def product(a: Tensor[(m, k), "f16"], b: Tensor[(k, n), "f16"]):
        return a @ b

    f = simulate(product)
    for rows, columns, depth, launches in [(520, 515, 67, 3), (520, 512, 64, 1), (30, 35, 67, 1)]:
        a, b = normal(rows, depth, dtype=np.float16), normal(depth, columns, dtype=np.float16)
        close(f(a, b), a.astype(float) @ b, 2e-3)
        assert len(f.counts.launches) == launches


def test_a_tile_spans_a_fixed_loop_rather_than_an_open_batch():
    batch = DimVar("batch", 1, 8192)

    @func
    def after_first(x: Tensor[(batch, 129, 64), "f16"], w: Tensor[(64, 64), "f16"]):
        return x[:, 1:] @ w

    x, w = normal(2, 129, 64, dtype=np.float16), normal(64, 64, dtype=np.float16)
    f = simulate(after_first)
    close(f(x, w), x[:, 1:].astype(float) @ w.astype(float), 2e-3)
    assert f.counts.tensor_core_flops == 2 * 2 * 128 * 64 * 64


@pytest.mark.parametrize("width", [8, 5])
def test_a_batch_of_narrow_matrices_is_read_along_memory(width):
    @func
    def mixed(x: Tensor[(300, 64, width), "f16"], w: Tensor[(48, 64), "f16"]):
        return tf.relu(w @ x)

    x, w = normal(300, 64, width, dtype=np.float16), normal(48, 64, dtype=np.float16)
    f = simulate(mixed)
    close(f(x, w), np.maximum(w.astype(float) @ x.astype(float), 0), 2e-3)
    assert 32 * f.counts.global_read_sectors < 3 * f.counts.global_read_bytes


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_operands_that_lie_along_the_batch_are_copied_into_rows(dtype):
    @func
    def triangles(a: Tensor[(33, 40, 24), dtype], b: Tensor[(35, 40, 24), dtype]):
        return tf.einsum("ikc,jkc->ijc", a, b)

    kind = {"f16": np.float16, "f32": np.float32}[dtype]
    a, b = normal(33, 40, 24, dtype=kind), normal(35, 40, 24, dtype=kind)
    f = simulate(triangles)
    close(f(a, b), np.einsum("ikc,jkc->ijc", a.astype(float), b.astype(float)), 2e-3)
    assert 32 * f.counts.global_read_sectors < 2 * f.counts.global_read_bytes
