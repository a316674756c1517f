"""The kernels with quantized operands: on the CPU, and simulated for sm_80 and sm_90a."""

import functools

import ml_dtypes
import numpy as np
import pytest
from gpus import A100, opcodes, simulate
from programs import close, normal

import tilewright as tw
from tilewright import kernels

H200 = "nvidia.h200_sxm"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
FORMATS = {
    "i4": (np.r_[0:8, -8:0], None, 128),
    "u4": (np.arange(16), None, 32),
    "mxfp4": (E2M1, ml_dtypes.float8_e8m0fnu, 32),
    "nvfp4": (E2M1, ml_dtypes.float8_e4m3fn, 16),
}


def compiler(target):
    return tw.compile if target == "cpu" else functools.partial(simulate, target=target)


@pytest.mark.parametrize(
    ("target", "format", "dtype", "m", "n", "k"),
    [
        ("cpu", "u4", "f16", 3, 45, 5120),
        ("cpu", "nvfp4", "bf16", 70, 45, 176),
        (A100, "i4", "bf16", 1, 45, 1024),
        (A100, "mxfp4", "f16", 70, 130, 288),
        (H200, "nvfp4", "bf16", 13, 45, 1088),
        (H200, "u4", "f16", 17, 136, 1152),
        (H200, "i4", "f16", 515, 136, 256),
    ],
)
def test_matmul_4bit(target, format, dtype, m, n, k):
    (table, kind, group), rng = FORMATS[format], np.random.default_rng(0)
    x, codes = normal(m, k, dtype=HALVES[dtype]), rng.integers(16, size=(n, k), dtype=np.uint8)
    scales = rng.uniform(0.02, 0.1, (n, k // group)).astype(kind or x.dtype)
    zeros = rng.integers(16, size=scales.shape, dtype=np.uint8) * (format == "u4")
    more = {"u4": [zeros], "nvfp4": [0.375]}.get(format, [])
    weights = (table[codes] - zeros.repeat(group, 1)) * scales.astype(float).repeat(group, 1)
    program = kernels.matmul_4bit(n, k, format, dtype, group)
    f = compiler(target)(program, dims={"m": m})
    y = f(x, codes[:, ::2] | codes[:, 1::2] << 4, scales, *more)
    expected = x.astype(float) @ weights.T * (0.375 if format == "nvfp4" else 1)
    close(y, expected, np.abs(expected).max() * (1e-3 if dtype == "f16" else 8e-3))
    if target != "cpu":
        assert {"prmt.b32", "lop3.b32", f"fma.rn.{dtype}x2"} <= opcodes(f)
        assert any("wgmma" in name for name in opcodes(f)) == (target == H200 and m > 16)
        cost = tw.analyze(program, dims={"m": m}, target=target, stage="scheduled").to_dict()
        assert cost["totals"]["gmem_read_bytes"] == f.counts.global_read_bytes


@pytest.mark.parametrize(("target", "k"), [("cpu", 300), (A100, 304), (H200, 400)])
def test_block_scaled_matmul(target, k):
    a, b = (normal(rows, k).astype(ml_dtypes.float8_e4m3fn) for rows in (70, 136))
    a_scales, b_scales = (normal(rows, -(-k // 128), seed=1) for rows in (70, 2))
    left = a.astype(float) * a_scales.repeat(128, 1)[:, :k]
    right = b.astype(float) * np.kron(b_scales, np.ones((128, 128)))[:136, :k]
    f = compiler(target)(kernels.block_scaled_matmul(136, k, "f16", 16 if target == A100 else 128))
    close(f(a, a_scales, b, b_scales), left @ right.T, 0.05)


@pytest.mark.parametrize("format", ["i4", "nvfp4"])
def test_decode_reads_the_packed_bytes_once_on_the_whole_chip(format):
    program = kernels.matmul_4bit(4096, 14336, format)
    cost = tw.analyze(program, dims={"m": 1}, target=H200, stage="scheduled").to_dict()
    needed = 4096 * 14336 * (1 / 2 + (2 / 128 if format == "i4" else 1 / 16))
    assert needed < cost["totals"]["gmem_read_bytes"] < 1.15 * needed


def test_groups_must_divide_the_weights():
    with pytest.raises(tw.ArgumentError, match="groups of 128"):
        kernels.matmul_4bit(64, 200)
