"""The user's names and comments stay text in the generated C, and `emit` explains it."""

import numpy as np
from commands import tilewright
from numpy.testing import assert_array_equal

import tilewright as tw

PROGRAM = r"""
from tilewright import DimVar, Mesh, Tensor, Topology, func, tf

A = DimVar("int x; */ \\", 1, 64)
B = DimVar("größe", 1, 64)


@func(topologies=(Topology("cta", 2),))
def main(float: Tensor[(A, B), "f32"], tw_min: Tensor[(A, B), "f32"], 数: Tensor[(A, B), "f32"]):
    scratch = float + tw_min  # */ #error "out" /* @ %s ??/ \
    for unit in range(2):
        scratch = scratch + 数  # *\
    with Mesh(("cta",), layout=(2,), names=("begin",)) as cx:
        scratch[cx.begin, :] = float[cx.begin, :]  # **// ends */
    return scratch
"""


def test_names_and_comments_cannot_break_out(scratch):
    path = scratch / "a * b.py"
    path.write_text(PROGRAM, "utf-8")
    f = tw.compile(tw.load(path))
    a, b, c = np.arange(45, dtype=np.float32).reshape(3, 5, 3)
    expected = a + b + 2 * c
    expected[:2] = a[:2]
    assert_array_equal(f(a, b, c), expected)
    assert "scratch = float + tw_min" in f.source


def test_the_dispatches_say_why_each_result_is_stored(scratch):
    (scratch / "model.py").write_text(
        "from tilewright import Tensor, func, tf\n"
        "@func\n"
        "def main(x: Tensor[(40, 40), 'f32']):\n"
        "    return tf.softmax(x @ x, -1)\n"
    )
    status, out, _ = tilewright("emit", "model.py", "--dispatches")
    count, product, reason, softmax, _ = out.splitlines()
    assert (status, count) == (0, "2 dispatches")
    assert product.endswith("model.py:4:23: matmul") and "reduce_max" in softmax
    assert reason.startswith("   stored because its reader reduces it")
    packed = tilewright("emit", "model.py", "--dispatches", "--matmul-strategy", "pack")
    assert packed.out.count("unfold") == 2
