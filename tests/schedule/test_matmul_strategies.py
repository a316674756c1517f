"""Pack, pad and mask give one result, in the dispatches that each promises."""

import gpus
import numpy as np
import pytest
from lowering import generated
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright import ConstTensor, DimVar, Tensor, func, tf

M, N = DimVar("m", 1, 1000), DimVar("n", 1, 1000)


@func
def ragged(a: Tensor[(999, 77), "f32"], b: ConstTensor[(77, 3999), "f32"]):
    return tf.zeros((999, 3999)) + a @ b


def whole(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("strategy", "summaries"),
    [
        ("pack", ["unfold", "unfold", "matmul, add", "fold"]),
        ("pad", ["unfold", "unfold", "matmul, add", "copy"]),
        ("mask", ["matmul, add"]),
    ],
)
def test_dispatches(strategy, summaries):
    f, a, b = tw.compile(ragged, matmul_strategy=strategy), whole(999, 77), whole(77, 3999)
    assert [kernel.summary for kernel in f.kernels] == summaries
    assert_array_equal(f(a, b), a @ b)


@pytest.mark.parametrize("target", [gpus.A100, "nvidia.h200_sxm"])
@pytest.mark.parametrize(("strategy", "dispatches"), [("pack", 4), ("pad", 4), ("mask", 1)])
def test_dispatches_on_a_gpu(strategy, dispatches, target):
    def product(m, k, n):
        @func
        def zeroed(a: Tensor[(m, k), "f16"], b: Tensor[(k, n), "f16"]):
            return tf.zeros((m, n), dtype="f16") + a @ b

        return zeroed

    f = gpus.simulate(product(131, 40, 259), target, matmul_strategy=strategy)
    a, b = whole(131, 40), whole(40, 259)
    assert_array_equal(f(a.astype(np.float16), b.astype(np.float16)), a @ b)
    assert len(f.counts.launches) == dispatches

    large = tw.compile(product(999, 777, 3999), target, matmul_strategy=strategy)
    plan = large._code.program
    assert len(large.kernels) == dispatches
    assert plan.arguments[-1] in plan.body[-1].written
    assert (
        len(plan.frame.slots) == dispatches - 1
    )  # the two operands and the product, in whole tiles


def test_the_unpack_writes_straight_into_the_result():
    program = generated(ragged, matmul_strategy="pack").program
    *_, product, unpack = (launch.kernel.body.nest for launch in program.body)
    assert [product.extents[axis] for axis in product.kept] == [8, 16, 128, 256]
    assert unpack.out.buffer is program.arguments[-1]


def test_a_bound_weight_is_packed_before_the_first_call():
    a, b = whole(999, 77), whole(77, 3999)
    f = tw.compile(ragged, weights={"b": b}, matmul_strategy="pack")
    assert [kernel.summary for kernel in f.kernels] == ["unfold", "matmul, add", "fold"]
    assert_array_equal(f(a), a @ b)


@pytest.mark.parametrize("strategy", ["pack", "pad"])
def test_open_sizes_and_a_batch(strategy):
    @func
    def layer(a: Tensor[(2, M, 9), "f32"], b: Tensor[(N, 9), "f32"]):
        return tf.relu(a @ b.T + 1)

    f = tw.compile(layer, matmul_strategy=strategy)
    for m, n in [(1, 1), (128, 256), (129, 515)]:
        a, b = whole(2, m, 9), whole(n, 9)
        assert_array_equal(f(a, b), np.maximum(a @ b.T + 1, 0))


def test_an_unknown_strategy():
    with pytest.raises(tw.ArgumentError, match="did you mean `pack`"):
        tw.compile(ragged, matmul_strategy="packed")
