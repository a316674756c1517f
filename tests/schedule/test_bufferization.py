"""Values keep their meaning when they share memory, and copies appear only where they must."""

import numpy as np
import pytest
from lowering import generated
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, Topology, func, tf, tile
from tilewright.lower.arena import plan_arena

N = DimVar("n", 1, 100)
Square = Tensor[(12, 12), "f32"]
CTAS = (Topology("cta", 4),)
X = np.arange(144, dtype=np.float32).reshape(12, 12) % 7


def put(array, index, value):
    result = array.copy()
    result[index] = value
    return result


@func
def shifted_into_itself(x: Square):
    x[1:] = x[:-1] + 1
    return x


@func
def transposed_in_a_loop(x: Square):
    for _ in range(3):
        x = x.T + 1
    return x


@func
def squared_in_a_loop(x: Square):
    for _ in range(2):
        x = x @ x
    return x


@func
def old_value_read_later(x: Square):
    row = x[0]
    x[0] = x[1]
    return x + row


@func
def centred_on_a_row(x: Square):
    return x - x[0]


@func
def into_a_broadcast(x: Square):
    wide = tf.broadcast_to(x[:1], (12, 12))
    wide[3] = x[5]
    return wide


@func
def reshape_of_a_transpose(x: Square):
    return tf.reshape(tf.reshape(x.T, (144,))[::-1], (12, 12))


@func(topologies=CTAS)
def units_read_their_neighbours(x: Square):
    with Mesh(("cta",), layout=(4,), names=("unit",)) as mesh:
        for _ in range(2):
            first, other = mesh.unit * 3, (mesh.unit + 1) % 4 * 3
            x[first : first + 3] = x[other : other + 3] + 1
    return x


@func(topologies=CTAS)
def only_some_units_write(x: Square):
    with Mesh(("cta",), layout=(4,), names=("unit",)) as mesh:
        if mesh.unit % 2 == 1:
            x[mesh.unit] = x[mesh.unit - 1] * 2
    return x


CASES = [
    (shifted_into_itself, put(X, np.s_[1:], X[:-1] + 1)),
    (transposed_in_a_loop, X.T + 3),
    (squared_in_a_loop, X @ X @ X @ X),
    (old_value_read_later, put(X, 0, X[1]) + X[0]),
    (centred_on_a_row, X - X[0]),
    (into_a_broadcast, put(np.tile(X[0], (12, 1)), 3, X[5])),
    (reshape_of_a_transpose, X.T[::-1, ::-1]),
    (units_read_their_neighbours, np.roll(X, -6, 0) + 2),
    (only_some_units_write, put(X, [1, 3], X[[0, 2]] * 2)),
]


@pytest.mark.parametrize(("program", "expected"), CASES)
def test_a_donated_argument_is_read_before_it_is_overwritten(program, expected):
    assert_array_equal(tw.compile(program, donate="x")(X.copy()), expected)


def test_results_that_repeat_an_argument_or_each_other():
    @func
    def echo(x: Square, y: Square):
        doubled = x * 2
        return y, x, doubled, doubled, x.T

    results = tw.compile(echo, donate=("x", "y"))(X.copy(), X + 1)
    for result, expected in zip(results, [X + 1, X, X * 2, X * 2, X.T], strict=True):
        assert_array_equal(result, expected)


def test_a_tiled_update_is_one_kernel_and_no_copy():
    @func
    def tiled(x: Tensor[(N, 12), "f32"]):
        y = tf.zeros_like(x)
        for rows in tile(N, 5):
            y[rows] = x[rows] * 2
        return y

    f = tw.compile(tiled)
    assert_array_equal(f(X), X * 2)
    assert "copy" not in [kernel.summary for kernel in f.kernels]


def test_temporaries_that_are_never_live_together_share_memory():
    @func
    def chain(x: Tensor[(64, 64), "f32"], w: Tensor[(64, 128), "f32"]):
        for _ in range(2):
            x = ((x @ x) @ (x @ x.T) @ w) @ w.T
        return x

    program, x_bytes = generated(chain).program, 64 * 64 * 4
    arena = plan_arena(program.frame, program.body, lambda size: size)
    assert arena.fixed_bytes <= 4 * x_bytes < sum(slot.sizes[0] for slot in program.frame.slots)
    x, w = (
        np.eye(64, k=1, dtype=np.float32) + np.eye(64, dtype=np.float32),
        np.eye(64, 128, 1, np.float32),
    )
    expected = x
    for _ in range(2):
        expected = expected @ expected @ expected @ expected.T @ w @ w.T
    assert_array_equal(tw.compile(chain)(x, w), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_value_with_two_readers_is_stored_by_the_first(axis):
    @func
    def residual(x: Tensor[(N, 45), "f32"], state: Tensor[(N, 45), "f32"]):
        state = state + x
        return state, state - tf.amax(state, axis, keepdim=True)

    f = tw.compile(residual, donate="state")
    assert len(f.kernels) == 1
    x = np.arange(90 * 45, dtype=np.float32).reshape(90, 45) % 11
    state, below = f(x, 2 * x)
    assert_array_equal(state, 3 * x)
    assert_array_equal(below, 3 * x - 3 * x.max(axis, keepdims=True))


def test_calls_that_multiply_without_end_are_refused(tmp_path):
    steps = [f"def f{n + 1}(x: X):\n    return f{n}(f{n}(x))" for n in range(40)]
    functions = ["def f0(x: X):\n    return x + x", *steps]
    header = "from tilewright import Tensor, func\nX = Tensor[(4,), 'f32']"
    (tmp_path / "deep.py").write_text("\n@func\n".join([header, *functions]))
    with pytest.raises(tw.ProgramError, match=f"{2**40:,} ops"):
        tw.compile(tw.load(f"{tmp_path}/deep.py:f40"))
