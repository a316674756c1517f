"""`index_add` of narrow floats sums in f32, on each back end."""

import numpy as np
import pytest

from tilewright import DimVar, DType, Mesh, Tensor, func, tf


@pytest.mark.parametrize(("dtype", "count"), [("bf16", 1000), ("f16", 3000)])
@pytest.mark.parametrize("rows", [3, DimVar("rows", 1, 8192)], ids=["few", "open"])
def test_many_ones_added_to_one_slice(backend, dtype, count, rows):
    @func
    def add(x: Tensor[(rows, 2), dtype], at: Tensor[(count + 2,), "i32"]):
        ones = tf.zeros((count + 2, 2), dtype) + 1
        return tf.index_add(x, at, ones), tf.index_add(x.T, at, ones.T, 1).T

    x = np.array([[8, 0], [5, 6], [0, 16]], DType.from_name(dtype).numpy)
    at = np.array([0, *[2] * count, 0], np.int32)
    for result in backend(add)(x, at):
        assert result.astype(np.float32).tolist() == [[10, 2], [5, 6], [count, count + 16]]


def test_wide_slices_are_summed_by_their_owners(backend):
    terms = DimVar("terms", 0, 400)

    @func
    def add(
        x: Tensor[(5, 300), "bf16"], at: Tensor[(terms,), "i64"], y: Tensor[(400, 300), "bf16"]
    ):
        return tf.index_add(x, at, y[:terms]), x[at]

    rng, f = np.random.default_rng(0), backend(add)
    x, y = (rng.integers(0, 4, (n, 300)).astype(DType.bf16.numpy) for n in (5, 400))
    for at in ([], [3], [4, 0, 4, 2, *[1] * 300, 4]):
        at, expected = np.array(at, np.int64), x.astype(np.float32)
        np.add.at(expected, at, y[: len(at)].astype(np.float32))
        sums, rows = f(x, at, y)
        assert np.array_equal(sums, expected.astype(x.dtype)) and np.array_equal(rows, x[at])


def test_a_term_that_units_have_in_common_counts_once_beside_their_own(backend):
    @func
    def add(x: Tensor[(5,), "f32"]):
        total = tf.zeros((5,))
        with Mesh(("cta",), (3, 2), ("a", "b")) as m:
            for i in range(2):
                if m.b == 0:
                    total[m.a + i] += x[m.a]
                    total += x
        return total

    assert backend(add)(np.ones(5, np.float32)).tolist() == [3, 4, 4, 3, 2]
