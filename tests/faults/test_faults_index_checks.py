"""The check of an index costs no kernel of its own, and none at all where ranges prove it."""

import operator

import numpy as np
import pytest
from lowering import generated
from programs import close, normal

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, func, tf
from tilewright.frontend import trace
from tilewright.ops.gather import CHECK_READ
from tilewright.schedule.expand import expand

A100 = "nvidia.a100_sxm"
Table, Index = Tensor[(64, 8), "f32"], Tensor[(37,), "i32"]
X = normal(64, 8)
WILD = np.random.default_rng(0).integers(-(2**31), 2**31, 37).astype(np.int32)
WILD[:4] = -(2**31), 2**31 - 1, 63, 64


def gathered(index):
    @func
    def gathered(x: Table, i: Index):
        return x[index(x, i)]

    return gathered


def can_fail(program):
    return "tw_fail(" in generated(program, A100).source


PROVED = {
    "clamp": (lambda x, i: tf.clamp(i, 0, 63), np.clip(WILD, 0, 63)),
    "mod": (lambda x, i: i % 64, WILD % 64),
    "mask": (lambda x, i: (i >> 3) & 63, (WILD >> 3) & 63),
    "where": (lambda x, i: tf.where((i >= 0) & (i < 64), i, 5), np.where(WILD >> 6, 5, WILD)),
    "narrow": (lambda x, i: tf.cast(tf.cast(i, "u8"), "i32") // 4, WILD.astype(np.uint8) // 4),
    "argmax": (lambda x, i: tf.argmax(x, 0), X.argmax(0)),
    "topk": (lambda x, i: tf.topk(x[:, 0], 3)[1], np.argsort(-X[:, 0])[:3]),
    "scalar": (lambda x, i: tf.clamp(i[1], 0, 63), 63),
}
UNPROVED = {
    "one too far": lambda x, i: tf.clamp(i, 0, 64),
    "wraps round": lambda x, i: tf.minimum(tf.abs(i), 63),
    "one side": lambda x, i: tf.where(i < 64, i, 0),
    "the other arm": lambda x, i: tf.where((i >= 0) & (i < 64), 0, i),
    "negative divisor": lambda x, i: i % -64,
    "overflows": lambda x, i: tf.minimum(tf.maximum(i, 0) + 1, 63),
}


@pytest.mark.parametrize("name", PROVED)
def test_a_range_proves_the_check(name):
    index, expected = PROVED[name]
    assert not can_fail(gathered(index))
    if name in ("where", "argmax", "scalar"):
        close(tw.compile(gathered(index))(X, WILD), X[expected])


@pytest.mark.parametrize("name", UNPROVED)
def test_a_check_that_can_fail_stays(name):
    assert can_fail(gathered(UNPROVED[name]))
    with pytest.raises(tw.ExecutionError, match="out of range"):
        tw.interpret(gathered(UNPROVED[name]))(X, WILD)


def test_the_kernel_that_reads_makes_the_check(backend):
    rows = DimVar("rows", 1, 100)

    @func
    def both(x: Tensor[(rows, 8), "f32"], y: Tensor[(64,), "f32"], i: Tensor[(37,), "i64"]):
        first = x[i - 1]
        return first, y[i]

    f, i = backend(both), np.arange(1, 38)
    for actual, expected in zip(f(X, X[:, 0], i), (X[i - 1], X[i, 0]), strict=True):
        close(actual, expected)
    assert len(getattr(f, "kernels", "ab")) == 2
    for bad, shown, line in ((0, -1, "first ="), (64, 64, "return"), (2**32, 2**32 - 1, "first")):
        i[36] = bad
        with pytest.raises(tw.ExecutionError, match=f"index {shown} is out of range") as caught:
            f(X, X[:, 0], i)
        assert line in caught.value.span.text


def test_a_scalar_argument_is_read_and_checked_by_the_kernel_that_uses_it(backend):
    @func
    def row(x: Table, i: Tensor[(), "i32"]):
        return x[i] * 2

    f = backend(row)
    close(f(X, np.int32(63)), X[63] * 2)
    assert len(getattr(f, "kernels", "a")) == 1
    with pytest.raises(tw.ExecutionError, match="index 64 is out of range"):
        f(X, np.int32(64))


def test_an_assertion_bounds_only_what_follows_it():
    @func
    def asserted(x: Table, i: Tensor[(4,), "i32"]):
        with Mesh(("cta",), (4,), ("block",)) as g:
            at = i[g.block]
            assert 0 <= at < 64
            return tf.insert_slice(tf.empty((4, 8)), x[at], (g.block, 0))

    @func
    def in_one_arm(x: Table, i: Tensor[(), "i32"], flag: Tensor[(), "bool"]):
        if flag:
            assert 0 <= i < 64
        return x[i]

    assert len(generated(asserted, A100).program.checks) == 1
    with pytest.raises(tw.ExecutionError, match="index 64 is out of range"):
        tw.compile(in_one_arm)(X, np.int32(64), np.False_)


def test_a_schedule_that_names_the_kernel_of_a_check_still_applies(nvrtc):
    @func
    def pooled(x: Tensor[(500, 64), "f32"], i: Tensor[(4096,), "i32"]):
        return tf.sum(x[i + 1], 1), tf.amax(x, 0) * 2

    stored = """tilewright schedule 1
    # the reduction of 4096
    split0.parts = 2
    # the reduction of 64 × 500
    split1.parts = 1
    # cast, reduce_max over 2 × 2048, line 5
    reduce0.warps = 16
    # merge over 2, line 5
    reduce1.warps = 1
    # gather, reduce_sum over 4096 × 64, line 5
    reduce2.warps = 2
    # reduce_max, mul over 64 × 500, line 5
    reduce3.warps = 4
    """
    f = tw.compile(pooled, target=A100, simulate=True, schedule=stored)
    assert [kernel.threads for kernel in f.kernels] == [64, 128]
    with pytest.raises(tw.ArgumentError, match="no site `reduce9`"):
        tw.compile(pooled, target=A100, schedule="tilewright schedule 1\nreduce9.warps = 1")


def test_no_proof_lets_a_bad_index_through():
    """Random arithmetic on every `i8`, against tables just large enough and one element short."""
    rng, every = np.random.default_rng(0), np.arange(-128, 128, dtype=np.int8)
    steps = [
        *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
        *(operator.and_, operator.or_, operator.xor, operator.rshift, tf.minimum, tf.maximum),
        lambda a, b: tf.abs(a) - b,
        lambda a, b: tf.where(a < b, a, 7),
        lambda a, b: tf.where((a <= b) | (a > 90), 3, a),
    ]
    proved = 0
    for _ in range(150):
        picks = [(steps[rng.integers(len(steps))], int(rng.integers(-3, 70))) for _ in range(3)]

        def index(i, picks=picks):
            for step, number in picks:
                i = step(i, number)
            return i

        @func
        def computed(i: Tensor[(256,), "i8"]):
            return index(i)

        found = tw.interpret(computed)(every)
        for size in {max(1, int(found.max()) + more) for more in (0, 1)}:
            table, bytes_ = Tensor[(size,), "f32"], Tensor[(256,), "i8"]

            @func
            def read(x: table, i: bytes_):
                return x[index(i)]

            is_checked = any(node.op is CHECK_READ for node in expand(trace(read)).walk())
            assert is_checked or 0 <= found.min() <= found.max() < size
            proved += not is_checked
    assert proved > 20
