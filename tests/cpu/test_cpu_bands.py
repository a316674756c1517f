"""Copies of a matmul's left operand: kept from task to task, and transposed in groups."""

import numpy as np
import pytest
from machines import MACHINES
from numpy.testing import assert_array_equal

from tilewright import ConstTensor, DimVar, Tensor, func, tf

M = DimVar("m", 5, 600)
DEPTH, COLUMNS = 800, 140


@func
def products(
    x: Tensor[(2, DEPTH, M), "f32"],
    y: Tensor[(M, DEPTH), "f32"],
    w: ConstTensor[(DEPTH, COLUMNS), "f32"],
):
    return tf.matmul(x, w, a_layout="KM"), tf.relu(y) @ w


@pytest.mark.parametrize("machine", ["avx2", "sixteen lanes"])
def test_each_block_of_rows_and_each_call_has_its_own_copy(machine):
    """Two steps along the depth, several narrow blocks of columns, and up to two of rows."""
    rng = np.random.default_rng(0)
    w = rng.integers(-4, 5, (DEPTH, COLUMNS)).astype("f4")
    f = MACHINES[machine](products, weights={"w": w}, threads=3)
    assert "cx->kept" in f.source
    for rows in (7, 7, 49, 56, 259 if machine == "avx2" else 13):
        x, y = (
            rng.integers(-4, 5, shape).astype("f4") for shape in ((2, DEPTH, rows), (rows, DEPTH))
        )
        transposed, rectified = f(x, y)
        assert_array_equal(transposed, x.transpose(0, 2, 1) @ w)
        assert_array_equal(rectified, np.maximum(y, 0) @ w)
