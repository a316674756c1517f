"""What calls do to the process around them: signals, the float mode, memory and cores."""

import ctypes
import gc
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright import DimVar, Tensor, func, tf
from tilewright.sym import Sym

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
N = DimVar("n", 1, 1 << 24)
Vector = Tensor[(N,), "f32"]

ENDLESS = """
import signal
import numpy as np
import tilewright as tw
from tilewright import DimVar, Tensor, func, tf

N = DimVar("n", 1, 1 << 22)

@func
def many_rows(x: Tensor[(N,), "f32"]):
    return tf.sum(tf.sin(x[:, None] * x[None, :]), 1)

@func
def one_row(x: Tensor[(N,), "f32"]):
    return tf.reduce(tf.sin(x[:, None] * x[None, :]), (0, 1), kind="max")

@func
def columns(x: Tensor[(N,), "f32"]):
    return tf.sum(tf.sin(x[:, None, None] * x[None, :, None] * x[None, None, :64]), (0, 1))

@func
def attention(x: Tensor[(N,), "f32"]):
    q = x[:, None] + tf.zeros((1, 8))
    return tf.softmax(q @ q.T, -1) @ q

@func
def short_kernels(x: Tensor[(N,), "f32"]):
    y = tf.zeros((4,))
    for _ in range(N * N):
        y = y * 0.5 + 1
    return y

def ring(*_):
    assert np.allclose(f(small), right, rtol=1e-4)  # in the middle of the same function
    rings.append(1)
    if len(rings) == 2:
        raise KeyboardInterrupt
    signal.setitimer(signal.ITIMER_REAL, 0.01)

signal.signal(signal.SIGALRM, ring)
small, large = np.linspace(0, 1, 70, dtype="f"), np.ones(1 << 22, "f")
for program in (many_rows, one_row, columns, attention, short_kernels):
    right = tw.interpret(program)(small)
    for threads, x in ((1, large), (3, large[::-1])):
        f, rings = tw.compile(program, threads=threads), []
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            f(x)
        except KeyboardInterrupt:
            print(np.allclose(f(small), right, rtol=1e-4))
"""


def printed_by(folder, text, **environment):
    (script := folder / "script.py").write_text(text)
    options = {"env": os.environ | environment, "timeout": 200, "text": True}
    return subprocess.check_output([sys.executable, script], **options).split()


def test_a_call_that_would_take_hours_is_interrupted(tmp_path):
    assert printed_by(tmp_path, ENDLESS) == ["True"] * 10


@func
def waves(x: Vector):
    return tf.sum(tf.sin(x[:, None] * x[None, :]), 1)


def test_a_handler_that_returns_lets_the_call_finish():
    f, x = tw.compile(waves, threads=2), np.linspace(0, 1, 8000, dtype=np.float32)
    before = signal.signal(signal.SIGPROF, lambda *_: f(x[:500]))
    signal.setitimer(signal.ITIMER_PROF, 0.01, 0.01)
    try:
        results = [f(x)[::100] for _ in range(4)]
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert np.allclose(results, np.sin(np.outer(x[::100], x)).sum(1), rtol=1e-4)


@func
def scaled(x: Vector):
    return x * 0.3


def test_every_thread_flushes_subnormals_as_the_caller_does(torch):
    f, x = tw.compile(scaled, threads=4), np.full(1 << 21, 2e-38, np.float32)
    kept = x * np.float32(0.3)
    for flushes in (False, True, False):
        if not torch.set_flush_denormal(flushes):
            pytest.skip("this processor cannot flush them")
        try:
            results = [f(x) for _ in range(4)]
        finally:
            torch.set_flush_denormal(False)
        assert all((y == (0 if flushes else kept)).all() for y in results) and kept.all()


@pytest.mark.parametrize("isa", [None, "generic"])
@pytest.mark.parametrize("dtype", ["f16", "fp8e4m3", "fp8e5m2"])
def test_a_narrow_subnormal_is_not_flushed(torch, isa, dtype):
    @func
    def there_and_back(x: Tensor[(4,), dtype]):
        wide = tf.cast(x, "f32")
        return wide, tf.cast(wide * 2, dtype)

    ours = tw.DType[dtype]
    f = tw.compile(there_and_back, isa=isa)
    x = np.arange(4, dtype=f"u{ours.itemsize}").view(ours.numpy)
    torch.set_flush_denormal(True)
    try:
        wide, twice = f(x)
    finally:
        torch.set_flush_denormal(False)
    assert wide.tolist() == x.astype("f").tolist() and twice.astype("f").tolist() == [*2 * wide]


def test_every_thread_rounds_as_the_caller_does():
    upward = {"x86_64": 0x800, "aarch64": 0x400000, "arm64": 0x400000}.get(platform.machine())
    if not upward:
        pytest.skip("FE_UPWARD is not known here")
    f, libc = tw.compile(scaled, threads=4), ctypes.CDLL(None)
    x = np.random.default_rng(0).random(1 << 21, np.float32)
    nearest, exact = f(x), x.astype("d") * np.float32(0.3)
    libc.fesetround(upward)
    try:
        results = [f(x) for _ in range(4)]
    finally:
        libc.fesetround(0)
    for y in results:
        assert_array_equal(y, np.where(nearest < exact, np.nextafter(nearest, 1), nearest))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@on_linux
def test_a_function_that_is_dropped_leaves_no_library_and_no_scratch():
    def libraries():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[-1] for line in lines if os.environ["TILEWRIGHT_CACHE_DIR"] in line}

    def with_a_temporary(factor):
        @func
        def program(x: Vector):
            square = tf.cumsum(x[:, None] * x[None, :], 1)
            return tf.sum(square * square.T, 0) * factor

        return program

    kept, x = tw.compile(with_a_temporary(0.5)), np.ones(4096, np.float32)
    gc.collect()
    before = libraries()
    for factor in (1.25, 1.75):
        f, twin = (tw.compile(with_a_temporary(factor)) for _ in range(2))
        del twin
        assert f(x)[0] == pytest.approx(factor * 4096 * 4097 / 2)
        assert len(libraries() - before) == 1
        held = resident_bytes()
        del f
        assert libraries() <= before and held - resident_bytes() > 48 << 20
    assert kept(x[:2]).tolist() == [1.5, 3]


BOUND = """
import os
everywhere = os.sched_getaffinity(0)
import ctypes
ctypes.CDLL("libgomp.so.1")
import numpy as np
import tilewright as tw
from tilewright.target.host import from_linux, host_cpu
from pathlib import Path

@tw.func
def double(x: tw.Tensor[(1 << 20,), "f32"]):
    return x + x

before = set(os.listdir("/proc/self/task"))
f = tw.compile(double, threads=2)
for _ in range(300):
    f(np.ones(1 << 20, "f"))
workers = set(os.listdir("/proc/self/task")) - before
print(len(os.sched_getaffinity(0)))
print(host_cpu().usable_cores == from_linux(Path("/"), len(everywhere)).cores)
print([os.sched_getaffinity(int(worker)) for worker in workers] == [everywhere])
"""


@on_linux
def test_openmp_binds_the_caller_and_not_the_pool(tmp_path):
    from ctypes.util import find_library

    if not find_library("gomp"):
        pytest.skip("needs libgomp")
    assert printed_by(tmp_path, BOUND, OMP_PROC_BIND="true") == ["1", "True", "True"]


def test_dropped_programs_leave_no_expressions_behind():
    def variables_after(sizes):
        for most in sizes:

            @func
            def tail(x: Tensor[(DimVar("n", 2, most),), "f32"]):
                return x[1:] * 2

            assert tw.interpret(tail)(np.ones(2, "f")) == [2]
        while gc.collect():
            pass
        return sum(issubclass(type(x), Sym) for x in gc.get_objects())

    assert variables_after(range(10, 12)) >= variables_after(range(20, 40))
