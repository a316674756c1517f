"""Each kind of kernel, on each instruction set and compiler."""

import platform
import subprocess

import ml_dtypes
import numpy as np
import pytest
from lowering import generated
from machines import every_machine
from numpy.testing import assert_array_equal
from programs import close, normal

from tilewright import ConstTensor, DimVar, Tensor, func, tf
from tilewright.backends.cpu.isa import FLAGS, ISAS
from tilewright.runtime.toolchain import find_compiler

M, N, K = (DimVar(name, 1, 4096) for name in "mnk")
BF16 = ml_dtypes.bfloat16


@func
def sweeps(x: Tensor[(M, N), "f32"], half: Tensor[(M, N), "f16"], rows: Tensor[(5,), "i32"]):
    return (
        tf.softmax(x, axis=1),
        tf.amax(x, 0),
        tf.cast(x.T, "bf16"),
        tf.tanh(tf.cast(half, "f32"))[rows],
        tf.sum(tf.cast(x > 0, "i64"), 1),
    )


@func
def products(
    a: Tensor[(M, K), "f32"],
    b: Tensor[(K, N), "f32"],
    x: Tensor[(M, 70), "bf16"],
    w: ConstTensor[(83, 70), "bf16"],
):
    return a @ b, tf.relu(tf.matmul(x, w, b_layout="NK", out_dtype="f32"))


@every_machine
def test_sweeps(build):
    f = build(sweeps)
    for m, n in [(1, 1), (3, 7), (17, 16), (33, 67), (70, 300)]:
        x, half = normal(m, n), normal(m, n, seed=1, dtype=np.float16)
        rows = np.array([m - 1, 0, m // 2, 0, m // 3], np.int32)
        soft, peak, turned, picked, positive = f(x, half, rows)
        close(soft, np.exp(x) / np.exp(x).sum(1, keepdims=True))
        assert_array_equal(peak, x.max(0))
        assert_array_equal(turned, x.T.astype(BF16))
        close(picked, np.tanh(half.astype(np.float64))[rows])
        assert_array_equal(positive, (x > 0).sum(1))


@every_machine
def test_products(build):
    w = normal(83, 70, dtype=BF16)
    f = build(products, weights={"w": w})
    for m, n, k in [(1, 1, 1), (1, 150, 37), (3, 70, 19), (6, 64, 8), (13, 17, 600), (50, 131, 33)]:
        a, b, x = normal(m, k), normal(k, n, seed=1), normal(m, 70, dtype=BF16)
        plain, packed = f(a, b, x)
        close(plain, a.astype(np.float64) @ b, 1e-4)
        close(packed, np.maximum(x.astype(np.float64) @ w.astype(np.float64).T, 0), 1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("program", [sweeps, products], ids=["sweeps", "products"])
def test_avx512_builds_on_any_x86_host(program, tmp_path):
    build = generated(program, isa="avx512")
    command = [
        *find_compiler(),
        *FLAGS,
        *ISAS["avx512"].flags,
        "-O1",
        "-xc",
        "-c",
        "-",
        "-o",
        tmp_path / "kernel.o",
    ]
    done = subprocess.run(command, input=build.source, text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")


@every_machine
def test_a_product_with_few_columns(build):
    @func
    def slim(a: Tensor[(M, 50), "f32"], b: Tensor[(50, 24), "f32"]):
        return a @ b

    f = build(slim)
    for rows in (13, 16, 17, 43):
        a, b = normal(rows, 50), normal(50, 24, seed=1)
        close(f(a, b), a.astype(np.float64) @ b, 1e-4)
