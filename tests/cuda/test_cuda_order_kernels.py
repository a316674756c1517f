"""Routing, the selective scan and sampling against NumPy, on the CPU and under the simulator."""

import numpy as np
import pytest
from gpus import A100, simulate
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tilewright import Tensor, func, kernels, tf

targets = pytest.mark.parametrize("target", ["cpu", A100, "nvidia.h200_sxm"])


def built(program, target, **dims):
    return tw.compile(program) if target == "cpu" else simulate(program, target, dims=dims)


@targets
def test_routing(target):
    logits = np.random.default_rng(0).integers(-3, 3, (43, 12)).astype("f4")
    logits[:, 5] = -9  # an expert with no rows
    f = built(kernels.route(12, 3, step=8), target, tokens=43)
    weights, rows, tokens, offsets = f(logits)
    chosen = np.argsort(-logits, 1, kind="stable")[:, :3]
    mass, order = np.exp(np.take_along_axis(logits, chosen, 1)), chosen.argsort(None, "stable")
    assert_allclose(weights, mass / mass.sum(1, keepdims=True), 1e-5)
    assert_array_equal(tokens, order // 3)
    assert_array_equal(rows.ravel(), order.argsort())
    assert_array_equal(offsets, [0, *np.bincount(chosen.ravel(), minlength=12).cumsum()])
    assert target == "cpu" or len(f.kernels) == 3


@targets
def test_the_selective_scan(target):
    rng = np.random.default_rng(0)
    shapes = [(2, 11, 20), (2, 11, 20), (20, 4), (2, 11, 4), (2, 11, 4), (20,), (2, 20, 4)]
    u, delta, a, b, c, d, state = (rng.standard_normal(shape, "f4") for shape in shapes)
    delta, a = np.abs(delta), -np.abs(a)
    f = built(kernels.selective_scan(20, 4, "f32", tiles=(4, 16)), target, batch=2, length=11)
    y, final = f(u, delta, a, b, c, d, state)
    for t in range(11):
        dt = delta[:, t, :, None].astype("f8")
        state = np.exp(dt * a) * state + dt * u[:, t, :, None] * b[:, t, None]
        assert_allclose(y[:, t], (state * c[:, t, None]).sum(2) + d * u[:, t], 1e-4, 1e-4)
    assert_allclose(final, state, 1e-4, 1e-4)


@targets
def test_sampling(target):
    @func
    def points(seed: Tensor[(24,), "i64"], offset: Tensor[(24,), "i64"]):
        return tf.uniform((24, 1), seed[:, None], (offset - tf.arange(24))[:, None])

    logits = np.random.default_rng(0).standard_normal((24, 70), "f4")
    logits[1, 3:] = -np.inf
    temperature, top_p = (
        np.resize(np.float32([0, 1, 3]), 24),
        np.resize(np.float32([1, 0.6, 0, 1]), 24),
    )
    seed, offset = np.arange(24) + 99, np.zeros(24, "i8")
    drawn = built(kernels.sample(70, 9), target, batch=24)(logits, temperature, top_p, seed, offset)
    for row, (point,) in enumerate(tw.interpret(points)(seed, offset)):
        ids = np.argsort(-logits[row], kind="stable")[:9]
        mass = np.exp((logits[row, ids] - logits[row].max()) / max(temperature[row], 1e-9))
        so_far = mass.cumsum(dtype="f8")
        total = so_far[np.searchsorted(so_far, top_p[row] * so_far[-1])]
        assert drawn[row] == ids[np.searchsorted(so_far, point * total)]
    assert (drawn != logits.argmax(1)).sum() > 4
