"""Views, joins and constants against NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
from op_harness import M, N, draw, refused, run, same, table

from tilewright import Mesh, Tensor, Topology, func, tf


@pytest.mark.parametrize("dtype", ["f16", "i64"])
def test_views_and_joins(backend, dtype):
    cases = {
        "reshape": (lambda x: tf.reshape(x.T, (-1,)), lambda x: x.T.reshape(-1)),
        "flip": (tf.flip, np.flip),
        "flip one": (lambda x: tf.flip(x, -1), lambda x: np.flip(x, -1)),
        "slice": (
            lambda x: tf.slice(x, (1, 0, 2), (2, 1, 9), (1, 1, 3)),
            lambda x: x[1:3, :1, 2:29:3],
        ),
        "squeeze": (lambda x: tf.squeeze(tf.unsqueeze(x, 3)[:, 1:], 1), lambda x: x[:, 1, :, None]),
        "split": (lambda x: tf.tuple_get_item(tf.split(x, 1, 2), 1), lambda x: x[:, 1:]),
        "concat": (
            lambda x: tf.concat([x, x[..., 3:9], x], -1),
            lambda x: np.concatenate([x, x[..., 3:9], x], -1),
        ),
        "stack": (lambda x: tf.stack([x, x[::-1]], 1), lambda x: np.stack([x, x[::-1]], 1)),
        "repeat": (lambda x: tf.repeat_interleave(x, 3, 2), lambda x: x.repeat(3, 2)),
        "broadcast": (
            lambda x: tf.broadcast_to(x[:, :1], (2, M, 3, N)),
            lambda x: np.broadcast_to(x[:, :1], (2, len(x), 3, x.shape[2])),
        ),
    }
    check = table(backend, cases, ((M, 2, N), dtype))
    for rows, columns in [(0, 4), (2, 0), (1, 1), (3, 7), (5, 35)]:
        check(draw(dtype, rows, 2, columns))


def test_constants(backend):
    def body(x):
        written = tf.insert_slice(tf.empty(Tensor[(5,), "f16"]), x, 0)
        ramp = tf.arange(Tensor[(19,), "i32"], 7, -3)
        return tf.ones((2, 3), "u8"), tf.full_like(x, 0.1), ramp, tf.arange(3), written

    x = draw("f16", 5)
    expected = np.ones((2, 3), "u1"), np.full(5, 0.1), np.arange(7, -50, -3, "i4"), np.arange(3), x
    for result, wanted in zip(run(backend, body, x), expected, strict=True):
        same(result, wanted)


def test_bitcast(backend):
    def body(x):
        turned = tf.bitcast(x, SimpleNamespace(shape=(3, 2, 4), strides=(1, 12, 3)))
        return turned, tf.bitcast(x, "i32"), tf.bitcast(tf.bitcast(x, "u32") + 1, "f32")

    x = draw("f32", 4, 6)
    turned = np.lib.stride_tricks.as_strided(x, (3, 2, 4), (4, 48, 12))
    expected = turned, x.view("i4"), np.nextafter(x, 2 * x)
    for result, wanted in zip(run(backend, body, x), expected, strict=True):
        same(result, wanted)


def test_local_is_one_units_block(backend):
    @func(topologies=(Topology("cta", 4),))
    def block_sums(x: Tensor[(10, 3), "f32"]):
        sums = tf.zeros(Tensor[(4, 3), "f32"])
        with Mesh(("cta",), layout=(4,), names=("a",)) as m:
            own = tf.local(tf.reshard(x, (10 @ m.a, 3), "smem"))
            sums = tf.insert_slice(sums, tf.sum(own, 0, True), (m.a, 0))
        return sums

    x = draw("f32", 10, 3)
    same(backend(block_sums)(x), np.add.reduceat(x, [0, 3, 6, 9]), 1e-6)


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("12 elements against 10", lambda x: tf.reshape(x, (2, 5))),
        ("cannot join", lambda x: tf.concat([x, x.T])),
        ("cannot split", lambda x: tf.split(x, 0, 2)),
        ("not a tuple with an item 3", lambda x: tf.tuple_get_item(tf.split(x, 0, 3), 3)),
        ("cannot squeeze", lambda x: tf.squeeze(x, 0)),
        ("cannot view", lambda x: tf.bitcast(x, SimpleNamespace(shape=(3, 4), strides=(0, 1)))),
        ("cannot view", lambda x: tf.bitcast(x, (4, 3))),
    ],
)
def test_refusals(message, body):
    refused(message, body, ((3, 4), "f32"))
