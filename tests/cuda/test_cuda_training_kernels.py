"""Attention's backward and the gated delta rule, against their definitions in NumPy."""

import ml_dtypes
import numpy as np
import pytest
from gpus import A100, build, simulate
from lowering import generated
from programs import close, normal

import tilewright as tw
from tilewright import kernels
from tilewright.backends.cuda.runtime.resources import resources
from tilewright.target import load_target

H200 = "nvidia.h200_sxm"


def compiled(program, target, **options):
    return simulate(program, target, **options) if target else tw.compile(program, **options)


def attention_gradients(q, k, v, do, causal):
    """The result and the log-sum-exp, then the gradients by the softmax's Jacobian."""
    group, scale = q.shape[2] // k.shape[2], q.shape[3] ** -0.5
    q, do = (x.astype(float).swapaxes(1, 2) for x in (q, do))
    k, v = (np.repeat(x.astype(float), group, 2).swapaxes(1, 2) for x in (k, v))
    mass = np.exp(q @ k.mT * scale)
    mass = np.tril(mass) if causal else mass
    p, dp = mass / mass.sum(3, keepdims=True), do @ v.mT
    ds = p * (dp - (p * dp).sum(3, keepdims=True)) * scale
    shared = (x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in (ds.mT @ q, p.mT @ do))
    o, *gradients = (x.swapaxes(1, 2) for x in (p @ v, ds @ k, *shared))
    return o, np.log(mass.sum(3)), gradients


@pytest.mark.parametrize(
    ("target", "causal", "tiles"),
    [(None, True, (32, 48)), (A100, False, (32, 16)), (H200, True, (64, 64))],
)
def test_attention_backward(target, causal, tiles):
    dtype, name, tolerance = (np.float16, "f16", 6e-3) if target else (np.float32, "f32", 2e-5)
    q, do = (normal(2, 104, 4, 32, seed=seed, dtype=dtype) for seed in (0, 1))
    k, v = (normal(2, 104, 2, 32, seed=seed, dtype=dtype) for seed in (2, 3))
    o, lse, expected = attention_gradients(q, k, v, do, causal)
    found = o.astype(dtype), lse.astype(np.float32)
    if target != H200:
        forward = kernels.attention(4, 2, 32, name, causal=causal, tiles=tiles, with_lse=True)
        found = compiled(forward, target, dims={"length": 104})(q, k, v)
        close(found[1], lse, 1e-4)
    backward = kernels.attention_backward(4, 2, 32, name, causal=causal, tiles=tiles)
    f = compiled(backward, target, dims={"length": 104})
    for actual, gradient in zip(f(q, k, v, found[0], do, found[1]), expected, strict=True):
        close(actual, gradient, tolerance)
    assert not target or len(f.counts.launches) == 2


def delta_arguments(length, dtype, alike=0.0):
    """With `alike`, the keys point nearly one way, so that a chunk's corrections interfere most."""
    q, k = (normal(2, length, 1, 32, seed=seed) + alike for seed in (0, 1))
    q, k = ((x / np.linalg.norm(x, axis=3, keepdims=True)).astype(dtype) for x in (q, k))
    g = -np.abs(normal(2, length, 2, seed=3)) / 16
    beta = 1 / (1 + np.exp(-normal(2, length, 2, seed=4) - alike))
    return (
        q,
        k,
        normal(2, length, 2, 80, seed=2, dtype=dtype),
        g,
        beta,
        normal(2, 2, 32, 80, seed=5),
    )


def recurrence(*arguments):
    q, k, v, g, beta, state = (x.astype(float) for x in arguments)
    outputs = []
    for t in range(q.shape[1]):
        state = state * np.exp(g[:, t, :, None, None])
        error = v[:, t, :, None] - k[:, t, :, None] @ state
        state = state + k[:, t, :, :, None] * error * beta[:, t, :, None, None]
        outputs.append((q[:, t, :, None] @ state)[:, :, 0] / np.sqrt(q.shape[3]))
    return np.stack(outputs, 1), state


@pytest.mark.parametrize(
    ("target", "name", "dtype", "tolerance"),
    [
        (None, "f32", np.float32, 1e-4),
        (A100, "f16", np.float16, 1e-2),
        (H200, "bf16", ml_dtypes.bfloat16, 8e-2),
    ],
)
def test_gated_delta(target, name, dtype, tolerance):
    program = kernels.gated_delta(2, 1, 32, 80, name, chunk=64 if target == H200 else 16)
    f = compiled(program, target, dims={"batch": 2} | ({"length": 141} if target else {}))
    for length, alike in [(141, 0), (141, 4)] + [(1, 0), (32, 0)] * (not target):
        arguments = delta_arguments(length, dtype, alike)
        for actual, expected in zip(f(*arguments), recurrence(*arguments), strict=True):
            close(actual, expected, tolerance)


@pytest.mark.parametrize("target", [None, A100, H200])
def test_gated_delta_step_updates_its_state_in_place(target):
    f = compiled(kernels.gated_delta_step(2, 1, 32, 80, "f16"), target, donate=["state"])
    arguments = delta_arguments(1, np.float16)
    expected = recurrence(*arguments)
    o, state = f(*arguments)
    close(o, expected[0], 1e-3)
    close(state, expected[1], 1e-5)
    assert np.shares_memory(state, arguments[-1])
    assert len(f.kernels) == 1


@pytest.mark.parametrize("name", ["attention_backward", "gated_delta"])
def test_each_is_two_kernels_of_wgmma_that_do_not_spill(name):
    code, binary = build(getattr(kernels, name)(), H200, {"batch": 4, "length": 4096})
    assert len(code.launches) == 2
    assert "mma.sync" not in binary.ptx
    assert "a producer warp loads by TMA" in code.kernels[1].notes
    assert name == "gated_delta" or "lse_map" in code.source
    for kernel in code.kernels:
        assert not resources(binary, kernel, load_target(H200)).spill_store_bytes


def test_tiles_that_a_mesh_loads_before_it_waits_do_not_go_through_the_kernel_before():
    """With as many heads of keys as of queries, both meshes of the backward are one."""
    code = generated(kernels.attention_backward(8, 8, causal=False), H200, {"length": 256})
    assert [len(launch.written) for launch in code.launches] == [2, 2]
