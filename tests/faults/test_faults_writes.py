"""Writes that drop elements, race, or leave gaps."""

import ctypes
import re
import struct

import numpy as np
import pytest
from commands import tilewright
from lowering import workload_of
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright import DimVar, Mesh, Tensor, ceildiv, frontend, func, kernels, tf, tile
from tilewright.ir import print_function
from tilewright.schedule.trace import Trace

N = DimVar("n", 1, 4096)
Scalar, Rows = Tensor[(), "i64"], Tensor[(64, 4), "f32"]
ROWS = np.arange(256, dtype="f4").reshape(64, 4)
HERE = r"(?s)test_faults_writes.py:\d+.*"


def is_simulated(backend):
    return getattr(backend, "keywords", {}).get("simulate", False)


def test_a_row_stored_outside_is_an_error(backend):
    @func
    def store(cache: Tensor[(4096, 64), "f32"], row: Tensor[(1, 64), "f32"], at: Scalar):
        return tf.insert_slice(cache, row, (at, 0))

    f = backend(store) if backend is tw.interpret else backend(store, donate=("cache",))
    memory, row = np.zeros((4098, 64), "f4"), np.ones((1, 64), "f4")
    for at in (4096, -1, 2**63 - 1, -(2**63)):
        with pytest.raises(tw.ExecutionError, match=f"{HERE}offset {at} does not fit axis 0"):
            f(memory[1:-1], row, at)
    assert not memory.any()
    assert f(memory[1:-1], row, 4095).sum(1).nonzero()[0].tolist() == [4095]


def test_an_assignment_partly_outside_is_an_error(backend):
    @func
    def store(x: Tensor[(3, 10), "i32"], new: Tensor[(3, 4), "i32"], at: Tensor[(3,), "i32"]):
        x[:, at[0] : at[0] + 4] = new
        x[1, at[1] : at[1] + 2] = 7
        for i in range(at[2], at[2] + 2):
            x = tf.insert_slice(x, new[:1, :1], (0, i))
        return x

    f, x, new = backend(store), np.zeros((3, 10), "i4"), np.ones((3, 4), "i4")
    expected = x.copy()
    expected[:, 6:], expected[1, :2], expected[0, 2:4] = 1, 7, 1
    assert_array_equal(f(x, new, np.array([6, 0, 2], "i4")), expected)
    for at in ([7, 0, 0], [-1, 0, 0], [0, 9, 0], [0, -1, 0], [0, 0, 9], [0, 0, -1]):
        with pytest.raises(tw.ExecutionError, match=r"does not fit axis 1"):
            f(x, new, np.array(at, "i4"))


def test_units_that_read_their_offsets_drop_nothing(backend):
    @func
    def scatter(x: Rows, to: Tensor[(4,), "i64"]):
        with Mesh(("cta",), (4,), ("b",)) as m:
            return tf.insert_slice(x * 0, x[m.b * 2 : m.b * 2 + 2], (to[m.b], 0))

    f, expected = backend(scatter), np.zeros_like(ROWS)
    expected[[62, 63, 0, 1, 9, 10, 4, 5]] = ROWS[:8]
    assert_array_equal(f(ROWS, np.array([62, 0, 9, 4])), expected)
    with pytest.raises(tw.ExecutionError, match="offset 63 does not fit"):
        f(ROWS, np.array([4, 0, 9, 63]))


def test_ragged_tiles_of_loops_and_meshes_clip(backend):
    @func
    def ragged(x: Tensor[(10,), "f32"], count: Scalar):
        ones = tf.ones((4,))
        by_tile, by_count, by_counter, by_unit, at = x, x, x, x, 0
        for t in tile(count, 4):
            by_tile = tf.insert_slice(by_tile, ones, (t,))
        for i in range(0, count, 4):
            by_count = tf.insert_slice(by_count, ones, (i,))
        for _ in range(3):
            by_counter = tf.insert_slice(by_counter, ones, (at,))
            at += 4
        with Mesh(("cta",), (4,), ("b",)) as m:
            by_unit[m.b * 4 : m.b * 4 + 4] = ones
        return by_tile, by_count, by_counter, by_unit

    f = backend(ragged)
    assert_array_equal(f(np.zeros(10, "f4"), 10), np.ones((4, 10)))
    with pytest.raises(tw.ExecutionError, match="does not fit"):
        f(np.zeros(10, "f4"), 11)


def test_an_offset_that_is_proved_inside_has_no_check():
    @func
    def store(x: Rows, at: Scalar):
        return tf.insert_slice(x, x[:2], (tf.maximum(tf.minimum(at, 62), 0), 0))

    assert "require" not in print_function(frontend.trace(store))


def test_checks_leave_the_text_that_tuned_records_are_filed_under():
    @func
    def store(x: Tensor[(8,), "f32"], at: Scalar):
        return tf.insert_slice(tf.empty(Tensor[(8,), "f32"]), x[at : at + 2], (at,))

    lines = print_function(frontend.trace(store), with_implied=False).splitlines()[1:-1]
    ops = [re.match(r"  (?:%.*? = )?(\w+)\(", line)[1] for line in lines]
    assert ops == ["empty", "fill", "add", "read_index", "window", "window", "insert"]
    assert not any("skipped" in line or "True" in line for line in lines)


OVERLAPPING = {
    "rows": ((63, 1), lambda m: (m.a, 0), (2, 4)),
    "columns": ((1, 3), lambda m: (0, m.b), (8, 2)),
    "two axes": ((4, 5), lambda m: (m.a * 4 + m.b, 0), (1, 4)),
    "far apart": ((40, 1), lambda m: (m.a % 32, 0), (1, 4)),
    "backwards": ((8, 1), lambda m: (56 - 7 * m.a, 0), (8, 4)),
}


@pytest.mark.parametrize("target", [None, "nvidia.a100_sxm"])
@pytest.mark.parametrize("name", OVERLAPPING)
def test_overlapping_windows_are_refused_when_compiled(name, target):
    layout, offsets, (height, width) = OVERLAPPING[name]

    @func
    def racing(x: Rows):
        with Mesh(("cta",), layout, ("a", "b")) as m:
            at = offsets(m)
            return tf.insert_slice(x, x[:height, :width] + at[0] + at[1], at)

    with pytest.raises(tw.ProgramError, match=f"{HERE}overlap"):
        tw.compile(racing, target=target, simulate=bool(target))


def test_overlap_is_refused_at_open_sizes_and_across_trips():
    @func
    def open_size(x: Tensor[(N, 4), "f32"]):
        with Mesh(("cta",), (N - 1,), ("b",)) as m:
            x[m.b : m.b + 2] = x[m.b : m.b + 2] + m.b
        return x

    @func
    def persistent(x: Rows):
        y = x
        with Mesh(("cta",), (4,), ("b",)) as m:
            for i in range(m.b * 8, m.b * 8 + 9):
                y[i] = x[i] + m.b
        return y

    for program in (open_size, persistent):
        with pytest.raises(tw.ProgramError, match="overlap"):
            tw.compile(program)
        with pytest.raises(tw.ExecutionError, match="overlaps"):
            tw.interpret(program)(ROWS)


def test_devices_whose_windows_overlap_are_refused():
    @func
    def racing(x: Rows):
        with Mesh(("gpu",), (2,), ("d",)) as m:
            return tf.insert_slice(x, x[m.d * 16 : m.d * 16 + 17] + m.d, (m.d * 16, 0))

    with pytest.raises(tw.ProgramError, match=f"{HERE}overlap"):
        tw.analyze(racing, stage="scheduled", devices=2)


def test_overlap_at_some_sizes_or_strides_is_an_error_at_those(backend):
    stride = DimVar("stride", 1, 8)

    @func
    def spaced(x: Rows, by_size: Tensor[(stride,), "i8"], by_data: Scalar):
        with Mesh(("cta",), (3,), ("b",)) as m:
            own = x[:2] + m.b
            return (
                tf.insert_slice(x, own, (m.b * stride, 0)),
                tf.insert_slice(x, own, (m.b * by_data, 0)),
            )

    f, expected = backend(spaced), ROWS.copy()
    expected[:6] = np.concatenate([ROWS[:2] + unit for unit in range(3)])
    assert_array_equal(f(ROWS, np.zeros(2, "i1"), 2), [expected] * 2)
    for size, data in ((1, 2), (2, 1), (2, 0)):
        with pytest.raises(tw.ExecutionError, match="overlap"):
            f(ROWS, np.zeros(size, "i1"), data)


def test_windows_that_only_seem_to_overlap_compile(backend):
    @func
    def apart(x: Rows):
        y, z, w = x, x, x
        with Mesh(("cta",), (4,), ("b",)) as m:
            for i in range(m.b, 64, 4):
                y[63 - i] = x[i]
            if m.b == 2:
                z[:2] = x[2:4]
            for step in range(2):  # all units finish one trip before the next
                w[m.b + step] = x[m.b] + step
        return y, z, w

    y, z, w = backend(apart)(ROWS)
    assert_array_equal(y, ROWS[::-1])
    assert_array_equal(z, ROWS[[2, 3, *range(2, 64)]])
    assert_array_equal(w, np.concatenate([ROWS[:1], ROWS[:4] + 1, ROWS[5:]]))


def test_overlap_that_only_data_can_tell_blames_the_program(backend):
    if backend is not tw.interpret and not is_simulated(backend):
        pytest.skip("the interpreter and the simulator look for races")

    @func
    def scatter(x: Rows, to: Tensor[(2, 2), "i64"]):
        y = x
        with Mesh(("cta",), (2,), ("b",)) as m:
            for i in range(m.b + 1):
                y[to[m.b, i]] = x[m.b]
        return y

    f = backend(scatter)
    assert_array_equal(f(ROWS, np.array([[5, 0], [6, 6]]))[5:7], ROWS[:2])
    with pytest.raises(tw.ExecutionError, match=rf"{HERE}overlap.*y\[to") as caught:
        f(ROWS, np.array([[5, 0], [6, 5]]))
    assert "generated code" not in str(caught.value)


@pytest.mark.parametrize("dtype", ["f32", "i32"])
def test_what_is_never_written_is_zero(backend, dtype):
    kind = Tensor[(64, 4), dtype]

    @func
    def partly(x: kind, count: Scalar):
        rows, maybe = tf.empty(kind), tf.empty(kind)
        for i in range(count):
            rows[i] = x[i]
        if count == 64:
            maybe[:] = x
        columns = tf.insert_slice(tf.empty(kind), x[:, :3], (0, 0))
        return rows, rows + 1, maybe, columns, tf.empty(kind)

    f, x = backend(partly), ROWS.astype(f"{dtype[0]}4") + 1
    assert_array_equal(f(x, 64)[0], x)
    rows = x * (np.arange(64) < 9)[:, None]
    assert_array_equal(f(x, 9), [rows, rows + 1, 0 * x, x * [1, 1, 1, 0], 0 * x])


@pytest.mark.parametrize("gain", [None, 2.0])
def test_a_grid_that_is_one_block_short(backend, gain):
    @func
    def copied(x: Tensor[(N, 4), "f32"]):
        y = tf.empty(Tensor[(N, 4), "f32"])
        with Mesh(("cta",), (N // 16,), ("b",)) as m:
            y = tf.insert_slice(y, x[m.b * 16 : m.b * 16 + 16], (m.b * 16, 0))
        return y * gain if gain else y

    f, x = backend(copied), (ROWS + 1) * (gain or 1)
    assert_array_equal(f(ROWS + 1), x)
    if not is_simulated(backend):
        assert_array_equal(f(ROWS[:60] + 1), np.pad(x[:48], ((0, 12), (0, 0))))
        return
    with pytest.raises(
        tw.ExecutionError, match=f"{HERE}unwritten.*insert_slice.*ceildiv"
    ) as caught:
        f(ROWS[:60] + 1)
    assert "generated code" not in str(caught.value)


@func
def _in_halves(x: Rows):
    y = tf.empty(Rows)
    y[:, :1], y[:, 1:] = x[:, 3:] + 1, x[:, :3] + 1
    return y


@func
def _persistent(x: Rows):
    y = tf.empty(Rows)
    with Mesh(("cta",), (3,), ("b",)) as m:
        for t in range(m.b, 16, 3):
            top, side = t // 2 * 8, t % 2 * 2
            y = tf.insert_slice(y, x[top : top + 8, side : side + 2] + 1, (top, side))
    return y


@func
def _in_equal_shares(x: Tensor[(N, 4), "f32"]):
    with Mesh(("cta",), (3,), ("b",)) as m:
        top = m.b * ceildiv(N, 3)
        y = tf.empty(Tensor[(N, 4), "f32"])
        return tf.insert_slice(y, x[top : top + ceildiv(N, 3)] + 1, (top, 0))


@pytest.mark.parametrize(
    "program",
    [_in_halves, _persistent, _in_equal_shares, *(getattr(kernels, x)() for x in kernels.__all__)],
    ids=lambda program: program.name,
)
def test_a_tensor_that_is_proved_written_is_not_zeroed(program):
    passes = {}
    workload_of(program).replay(Trace(), passes.__setitem__)
    is_zeroed = program.name not in ("grouped_matmul", "ragged_attention")
    assert ("empty=True" in print_function(passes["simplify"])) == is_zeroed
    assert "empty=True" not in print_function(passes["drop_overwritten"])


def test_an_exported_library_refuses_a_row_outside(tmp_path):
    source = tmp_path / "cache.py"
    source.write_text(
        "from tilewright import *\n@func\n"
        'def store(cache: Tensor[(8,), "i64"], at: Tensor[(), "i64"]):\n'
        '    return tf.insert_slice(cache, tf.ones((2,), "i64"), (at,))\n'
    )
    assert tilewright("export", source, "-o", tmp_path, "--donate", "cache").status == 0
    library, handle = ctypes.CDLL(str(next(tmp_path.glob("libstore.*")))), ctypes.c_void_p()
    library.store_error.restype = ctypes.c_char_p
    assert library.store_create(ctypes.byref(handle), 1) == 0
    memory, shape, i64 = np.zeros(12, "i8"), np.array([8]), 8

    def store(at):
        tensors = [
            struct.pack("PiiP", x.ctypes.data, i64, x.ndim, shape.ctypes.data)
            for x in (memory[2:-2], at)
        ]
        return library.store_run(handle, *tensors)

    for at in (7, -1):
        assert store(np.array(at)) != 0
        assert f"cache.py:4: a window of 2 at offset {at} " in library.store_error().decode()
    assert store(np.array(6)) == 0 and memory.nonzero()[0].tolist() == [8, 9]
    library.store_destroy(handle)
