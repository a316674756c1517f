"""An op on a clipped tile, or on a unit's own tile, gives what it gives on just those elements."""

import numpy as np
import pytest
from counting import count
from op_harness import N, draw, run, same

import tilewright as tw
from tilewright import Mesh, Tensor, Topology, func, tf, tile
from tilewright.frontend import trace

ROWS = 20


def order(x):
    """An index below 4 for each row."""
    return tf.argmax(x[:, :4])


def convolved(x):
    image, filters = x[None, None], tf.reshape(tf.arange(12, dtype="f32"), (2, 1, 3, 2))
    return tf.conv2d(image, filters, padding=1) + tf.conv2d(image, filters[:1], padding=1)


def turned(x):
    table = tf.sin(tf.reshape(tf.arange(32, dtype="f32"), (4, 8)))
    return tf.rope(x[:, None], x[:, None], table, table * table, order(x))[1]


OPS = {
    "argmin": lambda x: tf.argmin(x, 0),
    "topk": lambda x: tf.topk(x, tf.minimum(x.shape[0], 3), 0)[1],
    "cumsum": lambda x: tf.cumsum(x, 0),
    "sort": lambda x: tf.sort(x, 0)[1],
    "scan": lambda x: tf.scan(tf.maximum, x, 0, reverse=True),
    "flip": lambda x: tf.flip(x, 0),
    "log_softmax": lambda x: tf.log_softmax(x, 0),
    "take_along_axis": lambda x: tf.take_along_axis(x, order(x)[:, None]),
    "index_select": lambda x: tf.index_select(x, order(x), 0, fill_value=2),
    "index_add": lambda x: tf.index_add(tf.zeros((4, 8)), order(x), x),
    "quant": lambda x: tf.cast(tf.quant(x, group=4)[0], "f32"),
    "pack": lambda x: tf.pack(x, (3, 3), padding_value=1),
    "pad": lambda x: tf.pad(x, ((2, 1), (0, 0)), 1),
    "conv2d": convolved,
    "rope": turned,
}


def digests(x):
    """For each op, a sum that depends on the place of every element."""

    def digest(y):
        y = tf.cast(y, "f32")
        while y.ndim:
            y = y @ tf.cos(tf.arange(y.shape[-1], dtype="f32"))
        return y

    return tf.stack([digest(op(x)) for op in OPS.values()])[None]


@func
def in_a_loop(x: Tensor[(N, 8), "f32"]):
    found = tf.zeros((3, len(OPS)))
    for t in tile(N, ROWS):
        found = tf.insert_slice(found, digests(x[t]), (t // ROWS, 0))
    return found


@func(topologies=(Topology("cta", 3),))
def on_a_mesh(x: Tensor[(N, 8), "f32"]):
    found = tf.zeros((3, len(OPS)))
    with Mesh(("cta",), layout=(3,), names=("a",)) as m:
        own = x[m.a * ROWS : (m.a + 1) * ROWS]
        found = tf.insert_slice(found, digests(own), (m.a, 0))
    return found


@pytest.mark.parametrize(
    ("program", "build"),
    [(in_a_loop, tw.interpret), (on_a_mesh, tw.interpret), (on_a_mesh, tw.compile)],
)
def test_a_tile_is_its_valid_elements(program, build):
    f = build(program)
    for rows in (41, 57):
        x = draw("f32", rows, 8)
        parts = [run(tw.interpret, digests, x[at : at + ROWS]) for at in range(0, rows, ROWS)]
        for name, result, wanted in zip(OPS, f(x).T, np.concatenate(parts).T, strict=True):
            same(result, wanted, 1e-3, name)


@pytest.mark.parametrize("program", [in_a_loop, on_a_mesh])
def test_the_analyzer_counts_what_the_interpreter_runs(program):
    counts = count(trace(program, {"n": 47}), [draw("f32", 47, 8)], {})
    totals = tw.analyze(program, dims={"n": 47}, target="nvidia.h200_sxm").to_dict()["totals"]
    assert totals["flops"] == sum(counts.flops.values())
    assert totals["gmem_read_bytes"] == counts.read_bytes["gmem"]
    assert totals["gmem_write_bytes"] == counts.write_bytes["gmem"]
    assert totals["peak_bytes"] == counts.peak_bytes
