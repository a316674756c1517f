"""`index_add` of narrow floats sums in f32, on each back end."""

import numpy as np
import pytest

from tilewright import DimVar, DType, Tensor, func, tf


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
