"""Gathers of gathers are one load, and the arithmetic of gathered rows has a kernel of its own."""

import numpy as np
import pytest
from lowering import generated
from programs import close, normal

import tilewright as tw
from tilewright import DimVar, Tensor, func, tf

Planes = Tensor[(3, DimVar("height"), 40), "f32"]
X = normal(3, 9, 40)


@func
def reflected(x: Tensor[(3, 9, 40), "f32"]):
    rows, columns = 8 - tf.abs(8 - tf.abs(tf.arange(13) - 2)), tf.abs(tf.arange(43) - 3)
    return x[:, :, columns][:, rows] + 1.0


def test_a_pad_along_two_axes(backend):
    close(backend(reflected)(X), np.pad(X, ((0, 0), (2, 2), (3, 0)), "reflect") + 1)


def test_it_reads_its_operand_in_one_kernel():
    assert sum("gather" in launch.summary for launch in generated(reflected).launches) == 1


@func
def chained(x: Planes, i: Tensor[(9,), "i32"], j: Tensor[(40,), "i64"], k: Tensor[(3,), "u8"]):
    return (x * 2.0)[:, i][:, :, j][:, i], (-x)[:, :, j][k][:, i], x[:, ::-1, ::-1][k][:, :, j]


def test_chains_over_views_and_along_one_axis_twice(backend):
    i, j, k = np.int32([8, 0, 3, 3, 1, 2, 7, 5, 4]), np.arange(40), np.uint8([2, 0, 2])
    j[[3, 4]], j[17] = (4, 3), 0  # these vectors have the ends of a run
    wanted = (2 * X)[:, i[i]][:, :, j], -X[:, :, j][k][:, i], X[:, ::-1, ::-1][k][:, :, j]
    for ours, theirs in zip(backend(chained)(X, i, j, k), wanted, strict=True):
        close(ours, theirs)


@pytest.mark.parametrize("change", [np.eye(40, dtype=int)[11] << 32, 1, -1])
def test_what_looks_like_a_run_is_checked(change):
    with pytest.raises(tw.ExecutionError, match="out of range"):
        tw.compile(chained)(X, np.zeros(9, np.int32), np.arange(40) + change, np.zeros(3, np.uint8))


def blend(table, points, ops, as_index):
    total = 0.0
    for tap in (-1.0, 0.0, 1.0, 2.0):
        near = ops.floor(points) + tap
        weight = ops.maximum(2.0 - ops.abs(points - near), 0.0)
        total = total + table[as_index(ops.minimum(ops.abs(near), 49.0))] * weight[:, :, None]
    return total


@func
def sampled(table: Tensor[(50, 32), "f32"], points: Tensor[(300, 3), "f32"]):
    return tf.sum(blend(table, points, tf, lambda x: tf.cast(x, "i32")), 1)


def test_rows_at_computed_places(backend):
    table, points = normal(50, 32), 20 * normal(300, 3)
    wanted = blend(table, points, np, lambda x: x.astype(int)).sum(1)
    close(backend(sampled)(table, points), wanted)


def test_their_places_are_computed_first():
    assert "index" in [launch.summary for launch in generated(sampled).launches]
