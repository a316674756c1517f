"""The kernels that ship in the language: on the CPU, under the simulator, and on a GPU if any."""

import ml_dtypes
import numpy as np
import pytest
from gpus import ARCHITECTURES, build, simulate
from programs import close, normal

import tilewright as tw
from tilewright import kernels
from tilewright.backends.cuda.runtime.resources import resources
from tilewright.target import load_target

HALF = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
TOLERANCE = {"f16": 4e-3, "bf16": 3e-2, "f32": 2e-5}


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def softmax(x):
    mass = np.exp(x - x.max(-1, keepdims=True))
    return mass / mass.sum(-1, keepdims=True)


def attend(q, k, v, causal=False):
    q, k, v = wide(q, k, v)
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    logits = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
    if causal:
        logits = np.where(np.tri(*logits.shape[-2:], dtype=bool), logits, -np.inf)
    return np.einsum("bhqk,bkhd->bqhd", softmax(logits), v)


@pytest.fixture(params=["cpu", "simulated", "gpu"])
def compiler(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
        return lambda program: tw.compile(program, target="cuda")
    return tw.compile if request.param == "cpu" else simulate


@pytest.mark.parametrize(("dtype", "layout"), [("f16", "KN"), ("bf16", "NK"), ("f32", "KN")])
def test_matmul(compiler, dtype, layout):
    f = compiler(kernels.matmul(dtype, (64, 64, 32), layout))
    for m, n, k in [(130, 136, 200), (77, 65, 33), (1, 8, 8)]:
        a, b = normal(m, k, dtype=HALF[dtype]), normal(k, n, dtype=HALF[dtype]) / 8
        b = b.astype(a.dtype)
        close(f(a, b.T if layout == "NK" else b), np.matmul(*wide(a, b)), TOLERANCE[dtype])


def test_batched_matmul(compiler):
    f = compiler(kernels.batched_matmul("f16", (32, 32, 32), "NK"))
    for batch, m, n, k in [(5, 32, 32, 32), (3, 45, 17, 70)]:
        a, b = normal(batch, m, k, dtype=np.float16), normal(batch, n, k, dtype=np.float16)
        close(f(a, b), np.einsum("bmk,bnk->bmn", *wide(a, b)), TOLERANCE["f16"])


@pytest.mark.parametrize("width", [4096, 777, 96])
def test_softmax_and_rms_norm(compiler, width):
    x, gain = normal(23, width, dtype=np.float16), normal(width, dtype=np.float16)
    exact, scale = wide(x, gain)
    close(compiler(kernels.softmax(width))(x), softmax(exact), TOLERANCE["f16"] / width * 16)
    expected = exact / np.sqrt((exact**2).mean(1, keepdims=True) + 1e-6) * scale
    close(compiler(kernels.rms_norm(width))(x, gain), expected, TOLERANCE["f16"])


@pytest.mark.parametrize(("causal", "width", "dtype"), [(True, 128, "f16"), (False, 80, "bf16")])
def test_attention(compiler, causal, width, dtype):
    f = compiler(kernels.attention(4, 2, width, dtype, causal=causal))
    for length in (333, 1):
        q = normal(2, length, 4, width, dtype=HALF[dtype])
        k, v = (normal(2, length, 2, width, seed=seed, dtype=HALF[dtype]) for seed in (1, 2))
        close(f(q, k, v), attend(q, k, v, causal), TOLERANCE[dtype])


def test_decode(compiler):
    f = compiler(kernels.decode(8, 2, 128, splits=4))
    for length in (1000, 70):
        q = normal(2, 1, 8, 128, dtype=np.float16)
        k, v = (normal(2, length, 2, 128, seed=seed, dtype=np.float16) for seed in (1, 2))
        close(f(q, k, v), attend(q, k, v), TOLERANCE["f16"])
    assert len(f.kernels) >= 2


# Their own tests build them for one chip.
SLOW_TO_BUILD = {"attention_backward", "gated_delta", "matmul_4bit"}
INDIRECT = "paged_decode latent_decode grouped_matmul ragged_attention block_sparse_attention"


@pytest.mark.parametrize("target", ARCHITECTURES)
@pytest.mark.parametrize("name", sorted({*kernels.__all__} - SLOW_TO_BUILD))
def test_each_compiles_without_spills(name, target):
    if name in INDIRECT.split() and ARCHITECTURES[target] != "sm_90a":
        pytest.skip("its default tiles are Hopper's")
    code, binary = build(getattr(kernels, name)(), target)
    assert code.architecture == ARCHITECTURES[target]
    for kernel, used in ((x, resources(binary, x, load_target(target))) for x in code.kernels):
        assert "unaligned" in kernel.symbol or not used.spill_store_bytes
