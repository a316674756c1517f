"""Turns a case into that of its gradient, once that agrees with central differences in f64."""

import contextlib
import random
from unittest import mock

import numpy as np

import tilewright as tw
from tilewright import frontend, interp, ir, lazy
from tilewright.runtime import dims, signature

_STEP, _AGREEMENT = 1e-6, 1e-4


class NoGradient(Exception):
    """The case has nothing to differentiate."""


@contextlib.contextmanager
def _in_f64():
    """The interpreter then holds every float in f64, and rounds nothing."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(lazy.np, "float32", np.float64))
        for dtype in (dtype for dtype in ir.DType if dtype.is_float):
            patches.enter_context(mock.patch.dict(vars(dtype), numpy=np.dtype(np.float64)))
        yield


def _is_float(array):
    return array.dtype.kind not in "iub"


def _run(function, arrays):
    given = zip(signature.parameters(function), arrays, strict=True)
    axes = [axis for each, x in given for axis in signature.sized_axes(each, x.shape)]
    return interp.run(function, arrays, dims.solve(axes))


def gradient_case(case, seed, show=lambda text: None):
    """The gradient by some of the arguments, of some of the results."""
    rng, numbers = random.Random(f"gradient {seed}"), np.random.default_rng(seed)
    forward = frontend.trace(case.program)
    results = _run(forward, case.arguments)
    wrt, seeded = (
        sorted(rng.sample(own, rng.choice([len(own), rng.randint(1, len(own))]))) if own else []
        for arrays in (case.arguments, results)
        for own in [[at for at, x in enumerate(arrays) if _is_float(x)]]
    )
    if not wrt or not seeded:
        raise NoGradient
    names, value = [forward.params[at].name for at in wrt], rng.random() < 0.3
    show(f"# tw.grad(program, {names}, value={value}, cotangents={seeded})")
    program = tw.grad(case.program, names, value=value, cotangents=seeded)
    cotangents = [
        numbers.integers(-2, 3, results[at].shape).astype(results[at].dtype) for at in seeded
    ]
    backward = frontend.trace(program)
    ir.verify(backward)

    def loss(arrays):
        found = _run(forward, arrays)
        return sum(
            np.sum(found[at] * c.astype("f8")) for at, c in zip(seeded, cotangents, strict=True)
        )

    with _in_f64():  # away from whole numbers, at which maxima tie
        point = [
            np.asarray(x.astype("f8") + numbers.uniform(-0.01, 0.01, x.shape))
            if _is_float(x)
            else x
            for x in case.arguments
        ]
        given = [*point, *(c.astype("f8") for c in cotangents)]
        gradients = _run(backward, given)[-len(wrt) :]
        for at, name, gradient in zip(wrt, names, gradients, strict=True):
            _check(name, loss, point, at, gradient, numbers.standard_normal(gradient.shape))
    return case._replace(
        program=program,
        arguments=[*case.arguments, *map(np.asarray, cotangents)],
        twin=None,
        resized=None,
        tolerance=case.tolerance or 1e-2 * any(x.itemsize < 4 for x in cotangents) or 2e-4,
        is_scaled=True,
    )


def _check(name, loss, point, at, gradient, direction):
    """Passes over a point at which the two one-sided differences disagree, or are not finite."""
    low, middle, high = (
        loss([*point[:at], np.asarray(point[at] + side * _STEP * direction), *point[at + 1 :]])
        for side in (-1, 0, 1)
    )
    expected, actual = (high - low) / (2 * _STEP), np.sum(gradient * direction)
    slack = _AGREEMENT * (abs(expected) + 1e-4 * abs(middle) + 1e-2)
    if abs(high + low - 2 * middle) / _STEP < slack and not abs(actual - expected) <= slack:
        raise AssertionError(
            f"along one direction of `{name}`, the slope is {expected}, not {actual}"
        )
