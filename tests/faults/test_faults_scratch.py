"""A tensor that a unit fills, writes at its own indices and reads back."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import Mesh, Tensor, frontend, func, tf

Bins = Tensor[(3, 4), "i32"]
BINS = np.array([[0, 1, 1, 3], [2, 2, 2, 2], [3, 0, 3, 1]], np.int32)
OWN = [np.bincount(row, minlength=4).tolist() for row in BINS]
UNITS = Mesh(("cta",), layout=(3,), names=("b",))


@func
def at_once(bins, storage):
    counts = tf.zeros(Tensor[(4,), "i32", storage])
    counts[bins] += 1
    return counts


@func
def one_by_one(bins, storage):
    counts = tf.zeros(Tensor[(4,), "i32", storage])
    for i in range(4):
        counts = tf.add_at(counts, bins[i], 1)
    return counts


@func
def marked(bins, storage):
    seen = tf.zeros(Tensor[(4,), "i32", storage]) + 1
    seen[bins[:1]] = 0
    return 1 - seen


def for_each_row(count, storage):
    @func
    def program(bins: Bins):
        with UNITS as m:
            rows = tf.zeros(Bins)
            rows[m.b] = count(bins[m.b], storage)
        return rows

    return program


@pytest.mark.parametrize("count", [at_once, one_by_one, marked])
def test_scratch_that_the_units_share_is_warned_of(count):
    with pytest.warns(tw.TilewrightWarning, match=r"test_faults_scratch.py:\d+.*along `b`.*smem"):
        tw.interpret(for_each_row(count, "gmem"))(BINS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [at_once, one_by_one])
def test_scratch_on_the_chip_is_each_units_own(count):
    assert tw.interpret(for_each_row(count, "smem"))(BINS).tolist() == OWN


def test_a_tensor_that_is_plainly_shared_is_not_warned_of():
    @func
    def program(bins: Bins):
        before = tf.zeros((4,), "i32")
        with UNITS as m:
            before[bins[m.b]] += 1
            bins[m.b] = before[bins[m.b]]
            inside = 2 * at_once(bins[m.b] % 4, "gmem")
        with UNITS as m:
            bins[m.b] += inside
        return bins

    seen = np.sum(OWN, 0)[BINS]
    assert not frontend.trace(program).warnings
    expected = seen + 2 * np.bincount(seen.ravel() % 4, minlength=4)
    assert np.array_equal(tw.interpret(program)(BINS), expected)
