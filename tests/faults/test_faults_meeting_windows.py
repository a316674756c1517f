"""`+=` in a mesh sums the units' terms wherever their windows meet, and only then."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, frontend, func, tf
from tilewright.ir import print_function

N = DimVar("n", 1, 4096)


def adding(place):
    @func
    def program(x: Tensor[(N, 3), "i32"]):
        y = tf.zeros((4096, 8), "i32")
        with Mesh(("cta",), layout=(N, 3), names=("i", "j")) as m:
            y[place(m.i, m.j)] += x[m.i, m.j]
        return y

    return program


@pytest.mark.parametrize(
    ("place", "rows"),
    [
        (lambda i, j: i + j, 5),
        (lambda i, j: ((i + 1) // 2, j), 5),
        (lambda i, j: (i % 1500, j), 1502),
        (lambda i, j: (i + j, slice(j, j + 2)), 5),
        (lambda i, j: (slice(4 * i, 4 * i + 8, 2), j), 5),
        (lambda i, j: (slice(4 * i + 8, 4 * i, -2), j), 5),
    ],
    ids=["diagonal", "pairs", "far", "corners", "strided", "backwards"],
)
def test_windows_that_meet_are_summed(place, rows):
    x, expected = np.arange(rows * 3, dtype="i4").reshape(rows, 3), np.zeros((4096, 8), "i4")
    for i, j in np.ndindex(x.shape):
        expected[place(i, j)] += x[i, j]
    assert np.array_equal(tw.compile(adding(place))(x), expected)


@pytest.mark.parametrize(
    "place",
    [
        lambda i, j: (i, j),
        lambda i, j: (slice(6 * i + 2 * j, 6 * i + 2 * j + 2),),
        lambda i, j: (i // 2, i % 2 * 3 + j),
    ],
    ids=["bands", "flat", "folded"],
)
def test_windows_that_keep_apart_need_no_sum(place):
    assert "scatter" not in print_function(frontend.trace(adding(place)))


def looped(place, units=4, trips=5):
    @func
    def program(x: Tensor[(units,), "i32"]):
        y = tf.zeros((1 << 20,), "i32")
        with Mesh(("cta",), layout=(units,), names=("i",)) as m:
            for k in range(trips):
                y[place(m.i, k)] += x[m.i]
        return y

    return program


@pytest.mark.parametrize(
    ("program", "is_sum"),
    [
        (looped(lambda i, k: i % 300_000, units=300_001), True),
        (looped(lambda i, k: i * (k - 2) + 100), True),
        (looped(lambda i, k: (i + k) % 4), False),
        (looped(lambda i, k: 400_000 - i, units=300_001), False),
    ],
    ids=["past the listing", "in a middle trip", "ring", "reversed"],
)
def test_windows_are_summed_unless_they_are_shown_to_keep_apart(program, is_sum):
    assert ("scatter" in print_function(frontend.trace(program))) == is_sum
