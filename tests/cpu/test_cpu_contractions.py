"""The groups of a contraction's loops, and the reductions that are split."""

import numpy as np
import pytest
from lowering import workload_of
from programs import close, normal

import tilewright as tw
from tilewright import DimVar, Tensor, func, pipeline, tf
from tilewright.lower import host
from tilewright.lower.contraction import find_contraction

LENGTH = DimVar("LENGTH", 1, 1 << 19)


def groups_of(program):
    """The extents of the batch, M, N and K loops of a program's last nest."""
    workload, stages = workload_of(program), {}
    pipeline.run(workload.function, workload.options, observe=stages.__setitem__)
    *_, nest = (x.nest for x in stages["bufferize"].body if isinstance(x, host.Compute))
    if (found := find_contraction(nest)) is None:
        return None
    groups = (found.batch, found.rows, found.columns, found.depth)
    return [[nest.extents[axis] for axis in group] for group in groups]


def summed(left, right, axes):
    @func
    def program(a: Tensor[left, "f32"], b: Tensor[right, "f32"]):
        return tf.reduce(a * b, axes=axes, kind="sum")

    return program


@pytest.mark.parametrize("dtype", ["f16", "i32"])
def test_a_matmuls_loops_fall_into_four_groups(dtype):
    @func
    def program(a: Tensor[(2, 3, 5, 7), dtype], b: Tensor[(2, 1, 7, 11), dtype]):
        return a @ b

    assert groups_of(program) == [[2], [3, 5], [11], [7]]


@pytest.mark.parametrize(
    ("left", "right", "axes", "groups"),
    [
        ((5, 1, 7), (1, 11, 7), (2,), [[], [5], [11], [7]]),
        ((5, 7), (1, 7), (1,), [[], [5], [], [7]]),
        ((3, 5, 1, 7), (3, 1, 11, 7), (0, 3), [[], [5], [11], [3, 7]]),
        ((5, 7), (5, 7), (1,), None),
        ((5, 7), (5, 1), (1,), None),
    ],
)
def test_a_sum_of_products_is_a_contraction_if_it_reuses_an_operand(left, right, axes, groups):
    program, a, b = summed(left, right, axes), normal(*left), normal(*right, seed=1)
    assert groups_of(program) == groups
    expected = (a.astype(np.float64) * b).sum(axes)
    close(tw.compile(program)(a, b).reshape(expected.shape), expected, 1e-5)


def test_reductions_of_an_open_size_split_alike_for_any_number_of_threads():
    @func
    def variance(x: Tensor[(2, LENGTH), "f32"]):
        centred = x - tf.reduce(x, axes=(1,), kind="mean", keepdim=True)
        return tf.reduce(centred * centred, axes=(1,), kind="mean")

    one, three = (tw.compile(variance, threads=threads) for threads in (1, 3))
    assert [kernel.summary for kernel in one.kernels].count("merge") == 2
    for length in (1, 300_001):
        x = normal(2, length)
        assert np.array_equal(one(x), three(x))
        close(one(x).ravel(), x.astype(np.float64).var(1), 1e-5)


def test_scheduled_parts_that_are_still_long_are_cut_among_threads():
    program = summed((1 << 19,), (1 << 19,), (0,))
    f = tw.compile(program, schedule="tilewright schedule 1\nsplit0.parts = 2")
    assert sum("merge" in kernel.summary for kernel in f.kernels) == 2
    a = normal(1 << 19)
    close(f(a, a).ravel(), (a.astype(np.float64) ** 2).sum(keepdims=True), 1e-5)
