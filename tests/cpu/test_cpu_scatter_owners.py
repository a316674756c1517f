"""Threads that own a scatter's positions add each row's terms in order."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import DimVar, Tensor, func, tf

T, N, K = (DimVar(name, 1, 1 << 20) for name in "tnk")


@func
def add_rows(table: Tensor[(N, K), "f32"], ids: Tensor[(T,), "i64"], rows: Tensor[(T, K), "f32"]):
    return tf.index_add(table, ids, rows)


@pytest.fixture(scope="module", params=[1, 2, 5])
def compiled(request):
    return tw.compile(add_rows, threads=request.param)


@pytest.mark.parametrize("used", [300, 20, 1], ids=["even", "crowded", "one row"])
@pytest.mark.parametrize(("count", "width"), [(1, 5), (257, 1029), (3000, 67), (40, 9000)])
def test_the_terms_of_a_row_are_added_in_order(compiled, used, count, width):
    random = np.random.default_rng(0)
    table, rows = (random.standard_normal((n, width), np.float32) for n in (300, count))
    ids, expected = random.integers(used, size=count), table.copy()
    for at, row in zip(ids, rows, strict=True):
        expected[at] += row
    np.testing.assert_array_equal(compiled(table, ids, rows), expected)


@pytest.mark.parametrize("first", [3, 2900])
def test_the_first_bad_index_is_reported(compiled, first):
    ids = np.arange(3000) % 300
    ids[first], ids[-1] = 1 << 40, -7
    with pytest.raises(tw.TilewrightError, match=str(1 << 40)):
        compiled(np.zeros((300, 128), np.float32), ids, np.ones((3000, 128), np.float32))
