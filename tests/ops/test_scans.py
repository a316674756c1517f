"""`tf.scan` against loops in NumPy."""

import numpy as np
import pytest
from op_harness import M, N, compiled_everywhere, draw, program, refused, run, same

import tilewright as tw
from tilewright import Tensor, func, tf


def affine(first, then):
    """Composes two maps `h -> a * h + x`, which do not commute."""
    return first[0] * then[0], first[1] * then[0] + then[1]


def recurrence(a, x, axis, reverse=False):
    order = slice(None, None, -1 if reverse else 1)
    a, x = (np.moveaxis(v, axis, 0)[order].copy() for v in np.broadcast_arrays(a, x))
    for at in range(1, len(a)):
        now, before = slice(at, at + 1), slice(at - 1, at)
        a[now], x[now] = affine((a[before], x[before]), (a[now], x[now]))
    return [np.moveaxis(v[order], 0, axis) for v in (a, x)]


@pytest.mark.parametrize("dtype", ["u8", "i32", "i64"])
def test_a_function_that_does_not_commute(backend, dtype):
    options = [(1, False), (0, True), (1, True)]

    def body(a, x):
        return tuple(y for option in options for y in tf.scan(affine, (a, x), *option))

    f = backend(program(body, ((M, N), dtype), ((N,), dtype)))
    for rows, columns in [(0, 2), (2, 0), (1, 1), (3, 8), (19, 1100)]:
        a, x = draw(dtype, rows, columns) | 1, draw(dtype, columns)
        expected = [y for option in options for y in recurrence(a, x, *option)]
        for result, wanted in zip(f(a, x), expected, strict=True):
            same(result, wanted)


@compiled_everywhere
def test_floats_in_runs_and_vectors_of_any_width(build):
    def body(a, x):
        return tf.scan(affine, (a, x))[1], tf.scan(affine, (a.T, x.T), 0)[1]

    a, x = 1 - np.abs(draw("f32", 9, 4300)) / 4000, draw("f32", 9, 4300, seed=1)
    expected = recurrence(a.astype("f8"), x.astype("f8"), 1)[1]
    along, turned = run(build, body, a, x)
    same(along, expected, 2e-4)
    same(turned, expected.T, 2e-4)


def test_a_long_sum_does_not_drift(backend):
    x = np.full((1 << 17, 8), 0.1, "f4")
    flat, columns = run(backend, lambda x: (tf.cumsum(tf.reshape(x, (-1,))), tf.cumsum(x, 0)), x)
    same(flat, x.cumsum(dtype="f8"), 2e-5)
    same(columns, x.cumsum(0, "f8"), 2e-5)


def test_narrow_floats_are_rounded_once(backend):
    ones = np.ones(600, draw("bf16").dtype)
    same(run(backend, lambda x: tf.scan(tf.add, x), ones), np.arange(1, 601))


def test_lambdas_funcs_and_scalars_from_outside(backend):
    @func
    def restarting(sum, starts, x, is_start):
        return tf.where(is_start, x, sum + x), starts | is_start

    @func
    def scans(x: Tensor[(N,), "i64"], cap: Tensor[(), "i64"]):
        capped = tf.scan(lambda a, b: tf.minimum(a + b, tf.minimum(cap, N * 2)), x)
        segments, _ = tf.scan(combine=lambda p, q: restarting(*p, *q), xs=(x, x == 1))
        return capped, segments

    x = np.array([3, 1, 4, 1, 5, 9])
    for cap, top in [(7, 7), (99, 12)]:
        capped, segments = backend(scans)(x, cap)
        same(capped, np.minimum(x.cumsum(), top))
        same(segments, [3, 1, 5, 1, 6, 15])


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("takes a function and tensors", lambda x: tf.scan(x, tf.add)),
        ("takes a function and tensors", lambda x: tf.scan(tf.add, ())),
        ("must give a tuple of 2", lambda x: tf.scan(lambda p, q: p[0], (x, x))),
        ("must give a scalar of f32", lambda x: tf.scan(lambda a, b: a < b, x)),
        ("must give a scalar of f32", lambda x: tf.scan(lambda a, b: a + x, x)),
        ("not this `reduce_sum`", lambda x: tf.scan(lambda a, b: tf.sum(x, keepdim=True)[0, 0], x)),
        ("cannot branch", lambda x: tf.scan(lambda a, b: a if a > b else b, x)),
    ],
)
def test_refusals(message, body):
    refused(message, body, ((3, 4), "f32"))


@pytest.mark.parametrize("keeps", [False, True])
def test_a_running_maximum_with_its_position(keeps):
    def later(best, new):
        if keeps:
            stays = (new[0] < best[0]) & (new[1] >= 0)
            return tf.where(stays, best[0], new[0]), tf.where(stays, best[1], new[1])
        wins = (new[0] >= best[0]) | (new[1] < 0)
        return tf.where(wins, new[0], best[0]), tf.where(wins, new[1], best[1])

    @func
    def cummax(x: Tensor[(3, 50), "f32"]):
        return tf.scan(later, (x, tf.arange(50)), 1)

    x = np.random.default_rng(0).standard_normal((3, 50), np.float32)
    values, places = tw.compile(cummax)(x)
    assert np.array_equal(values, np.maximum.accumulate(x, 1))
    assert np.array_equal(np.take_along_axis(x, places, 1), values)
