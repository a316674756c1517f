"""Operators, subscripts and the Python that folds, against NumPy."""

import dataclasses
import math

import numpy as np
import pytest
from programs import close, normal, run
from sources import load_text

from tilewright import DimVar, DType, Tensor, ceildiv, func, tf
from tilewright.frontend import trace

N = DimVar("n", 1, 64)


def of_expression(folder, expression, **arrays):
    """The value of an expression as a @func, and as NumPy has it."""
    params = ", ".join(
        f'{name}: Tensor[{array.shape}, "{array.dtype.name}"]' for name, array in arrays.items()
    )
    program = load_text(folder, f"@func\ndef f({params}):\n    return {expression}\n")
    return run(program, *arrays.values()), eval(expression, {}, arrays)


@pytest.mark.parametrize(
    "expression",
    [
        *("x + y", "x - y", "x * y", "x / y", "-x", "+x", "abs(x)", "x ** 3", "x ** -2"),
        *("2 - x", "1.5 / y", "x * 2 + 1", "abs(x) ** 0.5", "x @ x.T", "x.T @ x", "x @ y"),
        *("x < y", "x <= y", "x > 0", "0 >= x", "x == x", "x != y"),
        *("(x > 0) & (y > 0)", "(x > 0) | (y > 0)", "(x > 0) ^ (y > 0)", "~(x > 0)"),
        *("x * x.shape[0]", "x / len(x)", "x + x.ndim"),
    ],
)
def test_operators_on_floats(tmp_path, expression):
    actual, expected = of_expression(tmp_path, expression, x=normal(3, 4), y=normal(4, seed=1))
    assert actual.dtype == expected.dtype
    close(actual, expected)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint32])
@pytest.mark.parametrize(
    "expression", ["x + y * 2", "x // y", "x % y", "(x & y) | (x ^ 1)", "~x", "(x << 1) + (x >> 2)"]
)
def test_operators_on_integers(tmp_path, expression, dtype):
    x, y = np.array([-7, 7, 0, 13]).astype(dtype), np.array([2, -2, 5, 3]).astype(dtype)
    actual, expected = of_expression(tmp_path, expression, x=x, y=y)
    assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize(
    "index",
    [
        *("0", "-1", "1, 2", "1, -2, 3", ":", "1:", ":-1", "-2:", "1:99", "-99:2", "::2", "::-1"),
        *(":, 1:4:2", ":, 3:0:-2", "..., 0", "0, ..., 1:3", "None", ":, None, 2", "2:1", "..."),
    ],
)
def test_subscripts(tmp_path, index):
    actual, expected = of_expression(tmp_path, f"x[{index}]", x=normal(3, 5, 4))
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_tensor_of_indices_gathers(tmp_path):
    ids = np.array([[4, 0], [1, 1]])
    actual, expected = of_expression(tmp_path, "x[:, ids]", x=normal(3, 5, 4), ids=ids)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    "statement",
    ["x[0] = y", "x[1:3] = y", "x[:, -1] = 7", "x[..., :2] = x[..., 2:]", "x[2, 1:] += y[:3]"],
)
def test_item_assignment_makes_a_new_value(tmp_path, statement):
    text = f"""
    @func
    def f(x: X, y: Tensor[(4,), "f32"]):
        before = x
        {statement}
        return x, before
    """
    x, y = normal(8, 4), normal(4)
    expected = {"x": x.copy(), "y": y}
    exec(statement, {}, expected)
    after, before = run(load_text(tmp_path, text), x, y)
    close(after, expected["x"])
    close(before, normal(8, 4))


@pytest.mark.parametrize(("at", "rows"), [(0, [0, 1, 2]), (6, [6, 7]), (9, []), (-2, [0])])
def test_a_computed_start_clips_and_never_wraps(at, rows):
    @func
    def summed(x: Tensor[(8,), "f32"], at: Tensor[(), "i64"]):
        return tf.sum(x[at : at + 3])

    x = normal(8) + 9
    close(run(summed, x, at), x[rows].sum())


@pytest.mark.parametrize("name", ["f16", "bf16", "f32"])
def test_a_literal_takes_its_partners_dtype(name):
    @func
    def scaled(x: Tensor[(3,), name]):
        return x * 2.0 + 1

    dtype = DType.from_name(name).numpy
    result = run(scaled, np.array([1, 2, 3], dtype))
    assert (result.dtype, result.tolist()) == (dtype, [3, 5, 7])


def test_python_values_fold():
    @dataclasses.dataclass
    class Config:
        width: int = 4

        def half(self):
            return self.width // 2

    config, table = Config(), {"gain": np.float32(3)}

    @func
    def folded(x: Tensor[(config.width,), DType.f32]):
        first, *others = [x[at : at + config.half()] for at in range(3)]
        if config.width > 100:
            return tf.no_such_op(x)
        return (first + sum(others)) * table["gain"] / math.sqrt(config.width)

    x = normal(4)
    close(run(folded, x), (x[:2] + x[1:3] + x[2:]) * 1.5)


def test_a_closure_is_read_when_the_function_is_defined():
    programs = []
    for gain in (2, 3):

        @func
        def scaled(x: Tensor[(), "f32"]):
            return x * gain  # noqa: B023

        programs.append(scaled)
    assert [run(program, np.float32(1)) for program in programs] == [2, 3]


def test_a_plain_function_is_traced_where_it_is_called():
    def mix(a, b):
        return tf.exp(a) - b[::-1]

    @func
    def mixed(x: Tensor[(5,), "f32"]):
        return mix(x, x * 2)

    x = normal(5)
    close(run(mixed, x), np.exp(x) - 2 * x[::-1])


@pytest.mark.parametrize("n", [1, 7, 64])
def test_sizes_are_expressions_of_dimensions(n):
    @func
    def padded(x: Tensor[(2 * N + 1,), "f32"]) -> Tensor[(ceildiv(N, 4) * 4,), "f32"]:
        out = tf.zeros(Tensor[(ceildiv(N, 4) * 4,), "f32"])
        out[:N] = x[1::2] / N + N % 3
        return out

    x = normal(2 * n + 1)
    close(run(padded, x, n=n), np.pad(x[1::2] / n + n % 3, (0, -n % 4)))
    assert [dim.name for dim in trace(padded).dims] == ["n"]
