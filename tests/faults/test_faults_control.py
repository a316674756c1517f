"""Long chains of conditions, and loops whose direction only data can tell."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, func, tf

Scalar = Tensor[(), "i64"]
X = np.arange(4, dtype="i4")


def loaded(folder, *lines):
    head = [
        "from tilewright import *",
        "@func",
        'def f(x: Tensor[(4,), "i32"], k: Tensor[(), "i64"]):',
    ]
    path = folder / "chain.py"
    path.write_text("\n".join([*head, *(f"    {line}" for line in lines)]) + "\n")
    return tw.load(path)


def chain(count, arm, test="k == {}"):
    """The lines of an `if` with `count` tests, and no `else`."""
    return [
        line
        for at in range(count)
        for line in (f"{'el' * bool(at)}if {test.format(at)}:", f"    {arm.format(at)}")
    ]


def test_a_chain_of_64_elif(backend, tmp_path):
    f = backend(loaded(tmp_path, *chain(65, "y = x + {}"), "else:", "    y = -x", "return y"))
    for k in (0, 1, 31, 32, 64):
        assert_array_equal(f(X, k), X + k)
    assert_array_equal(f(X, 65), -X)


SPELLINGS = {
    "500": (500, [*chain(500, "x = x + {}"), "return x"]),
    "the first that holds": (64, [*chain(64, "x = x + {}", "k <= {}"), "return x"]),
    "returns": (64, [*chain(64, "return x + {}"), "return x"]),
    "early returns": (
        70,
        [*(x.removeprefix("el") for x in chain(70, "return x + {}")), "return x"],
    ),
    "integers": (64, [*chain(64, "n = {}"), "else:", "    n = 0", "return x + n"]),
    "an expression": (
        64,
        ["return " + "".join(f"x + {n} if k == {n} else " for n in range(64)) + "x"],
    ),
    "or": (
        64,
        [
            f"if {' or '.join(f'k == {n}' for n in range(64))}:",
            '    x += tf.cast(k, "i32")',
            "return x",
        ],
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_long_chains(tmp_path, name):
    count, lines = SPELLINGS[name]
    f = tw.interpret(loaded(tmp_path, *lines))
    for k in (*range(5), count // 2, count - 2, count - 1, count):
        assert_array_equal(f(X, k), X + k % count)


def test_a_long_chain_evaluates_only_what_python_would(tmp_path):
    lines = chain(40, "x = x + {}")
    lines += ["elif False:", "    x = tf.no_such_op(x)", "elif x[k - 40] == 1:", "    x = x * 0"]
    lines += ["elif True:", "    x = -x", "elif x[99] == 0:", "    x = tf.no_such_op(x)"]
    f = tw.interpret(loaded(tmp_path, *lines, "return x"))
    assert_array_equal([f(X, 3), f(X, 41), f(X, 42)], [X + 3, 0 * X, -X])


def test_a_long_chain_on_a_coordinate(backend, tmp_path):
    arms = [f"    {line}" for line in chain(30, "y[m.b] = x + {}", "m.b == {}")]
    lines = ['y = tf.zeros((32, 4), "i32")', 'with Mesh(("cta",), (32,), ("b",)) as m:', *arms]
    expected = (X + np.arange(32)[:, None]) * (np.arange(32) < 30)[:, None]
    assert_array_equal(backend(loaded(tmp_path, *lines, "return y"))(X, 0), expected)


def test_a_step_of_either_sign(backend):
    @func
    def walk(x: Tensor[(56,), "i64"], start: Scalar, stop: Scalar, step: Scalar):
        down, forth, back = 0, 0, 0
        for i in range(55, -1, step):
            down = down * 2 + x[i]
        for i in range(start, stop, step):
            forth = forth * 3 + i
        for i in reversed(range(start, stop, step)):
            back = back * 3 + i
        return down, forth, back

    def folded(items, base):
        return sum(item * base**at for at, item in enumerate(reversed(items)))

    f, x = backend(walk), np.arange(56)
    for bounds in ((9, -8, -5), (-3, 7, 2), (0, 9, -7), (4, 4, -56), (5, 0, -(2**63))):
        trips = range(*bounds)
        expected = folded(range(55, -1, bounds[2]), 2), folded(trips, 3), folded(trips[::-1], 3)
        assert_array_equal(f(x, *bounds), expected)
    with pytest.raises(tw.ExecutionError, match="the step of this `range` is 0"):
        f(x, 0, 5, 0)


def test_a_step_from_a_size_or_a_coordinate(backend):
    n = DimVar("n", 1, 9)

    @func
    def walk(x: Tensor[(n,), "i64"]):
        out = tf.zeros((2,), "i64")
        with Mesh(("cta",), (2,), ("b",)) as m:
            total = 0
            for i in range(0, 12 - 24 * m.b, (n - 5) * (1 - 2 * m.b)):
                total += i
            out[m.b] = total
        return out

    f = backend(walk)
    assert_array_equal([f(np.zeros(9, "i8")), f(np.zeros(2, "i8"))], [[12, -12], [0, 0]])
