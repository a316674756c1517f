"""Thousands of arguments or results cost a row of a table each, and no kernel of their own."""

import re

import numpy as np
import pytest

import tilewright as tw

RANDOM = np.random.default_rng(0)


def load(tmp_path, types, body):
    params = ", ".join(f"x{at}: Tensor[{type}]" for at, type in enumerate(types))
    path = tmp_path / f"wide{len(types)}_{len(body)}.py"
    head = 'from tilewright import *\nN = DimVar("n", 1, 99)\n'
    path.write_text(f"{head}@func\ndef main({params}):\n    {body}\n")
    return tw.load(f"{path}:main")


def listed(count, template):
    return ", ".join(template.format(at) for at in range(count))


def symbols(f):
    return set(re.findall(r"\b\w+_k\d+\b", getattr(f, "source", "")))


@pytest.mark.parametrize(("op", "axis"), [("concat", 0), ("concat", 1), ("stack", 2)])
def test_joins_of_an_open_size(backend, tmp_path, op, axis):
    arrays = RANDOM.standard_normal((20, 5, 3), np.float32)
    body = f"return tf.{op}([{listed(20, 'x{}')}], axis={axis})"
    f = backend(load(tmp_path, ['(N, 3), "f32"'] * 20, body))
    expected = (np.stack if op == "stack" else np.concatenate)(arrays, axis)
    np.testing.assert_array_equal(f(*arrays), expected)
    assert len(symbols(f)) <= 4


def test_a_join_of_many_sizes(backend, tmp_path):
    arrays = [RANDOM.integers(0, 99, (3, 1 + 7 * at), np.int16) for at in range(24)]
    body = f"return tf.concat([{listed(24, 'x{}')}], axis=1)"
    f = backend(load(tmp_path, [f'{x.shape}, "i16"' for x in arrays], body))
    np.testing.assert_array_equal(f(*arrays), np.concatenate(arrays, 1))
    assert len(symbols(f)) <= 4


@pytest.mark.parametrize(
    ("dtype", "ours", "numpy"),
    [
        ("f32", "x0 * ({} - 9.1)", lambda x, c: x * np.float32(c - 9.1)),
        ("f16", "x0 + {}.001", lambda x, c: x + np.float16(c + 0.001)),
        ("i64", "x0 // ({} * 2 - 9)", lambda x, c: x // (c * 2 - 9)),
        ("u8", "x0 + {} * 12", lambda x, c: x + np.uint8(c * 12)),
        ("f32", "tf.sum(x0 + {}.5, 1)", lambda x, c: (x + np.float32(c + 0.5)).sum(1)),
        ("f32", "(x0 * {}.5) @ x0.T", lambda x, c: x * np.float32(c + 0.5) @ x.T),
        ("i64", "x0 + tf.arange(20, {})", lambda x, c: x + np.arange(c, c + 20)),
        (
            "f32",
            "tf.pad(x0, ((0, 0), ({0} + 1, 3)))",
            lambda x, c: np.pad(x, ((0, 0), (c + 1, 3))),
        ),
    ],
)
def test_results_that_differ_in_a_number(backend, tmp_path, dtype, ours, numpy):
    x = RANDOM.integers(0, 50, (6, 20)).astype(tw.ir.DType[dtype].numpy)
    f = backend(load(tmp_path, [f'(6, 20), "{dtype}"'], f"return {listed(20, ours)}"))
    for constant, result in enumerate(f(x)):
        np.testing.assert_array_equal(result, numpy(x, constant))
    assert len(symbols(f)) <= 8


def test_the_c_of_a_long_line_grows_by_little_for_each_argument(tmp_path):
    """Each value is read twice, so all are live at once."""
    sizes = []
    for count in (90, 180):
        values = f"[{listed(count, 'x{0} * {0}.5')}]"
        body = f"return tf.concat({values}, axis=0), tf.concat({values}, axis=1)"
        f = tw.compile(load(tmp_path, ['(N, 3), "f32"'] * count, body))
        arrays = RANDOM.standard_normal((count, 7, 3), np.float32)
        scaled = [x * np.float32(at + 0.5) for at, x in enumerate(arrays)]
        for axis, result in enumerate(f(*arrays)):
            np.testing.assert_array_equal(result, np.concatenate(scaled, axis))
        sizes.append(len(f.source))
    assert sizes[1] - sizes[0] < 90 * 300


def test_a_long_run_in_a_parallel_loop(tmp_path):
    path = tmp_path / "rows.py"
    path.write_text(
        "from tilewright import *\n"
        '@func(topologies=(Topology("cta", 4),))\n'
        'def main(x: Tensor[(4, 2), "f32"]):\n'
        '    with Mesh(("cta",), (4,), ("b",)) as m:\n'
        f"        row = tf.concat([{listed(300, 'x[m.b] + {}.5')}], axis=0)\n"
        '        return tf.insert_slice(tf.empty(Tensor[(4, 600), "f32"]), row[None], (m.b, 0))\n'
    )
    x = RANDOM.standard_normal((4, 2), np.float32)
    expected = np.concatenate([x + np.float32(at + 0.5) for at in range(300)], 1)
    np.testing.assert_array_equal(tw.compile(tw.load(f"{path}:main"))(x), expected)


@pytest.mark.parametrize("target", ["cpu", "nvidia.a100_sxm"])
def test_shared_kernels_are_priced_for_their_own_sizes(tmp_path, target):
    types = [f'({64 * (1 + at)},), "f32"' for at in range(20)]
    program = load(tmp_path, types, f"return {listed(20, 'x{0} + {0}.5')}")
    totals = tw.analyze(program, target=target, stage="scheduled").totals
    assert totals["gmem_write_bytes"] == 4 * 64 * 210


@pytest.mark.parametrize("dtype", ["i32", "i64"])
def test_a_long_run_with_checks_of_indices(tmp_path, dtype):
    body = f"return {listed(70, 'x0[x1[{0} : {0} + 2]]')}"
    f = tw.compile(load(tmp_path, ['(9, 2), "f32"', f'(71,), "{dtype}"'], body))
    x, rows = RANDOM.standard_normal((9, 2), np.float32), RANDOM.integers(0, 9, 71)
    rows = rows.astype(tw.ir.DType[dtype].numpy)
    np.testing.assert_array_equal(f(x, rows), [x[rows[at : at + 2]] for at in range(70)])
    rows[50] = 77
    with pytest.raises(tw.ExecutionError, match="77"):
        f(x, rows)
    assert f.source.count("return tw_fail") == 1
