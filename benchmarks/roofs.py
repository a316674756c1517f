"""The machine's peak rate of f32 multiply-adds and of moving memory, from three loops in C."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tilewright.backends.cpu.isa import FLAGS, find_isa
from tilewright.runtime.toolchain import load_library
from tilewright.target.host import host_cpu

_SUMS, _TRIPS, _BYTES, _PIECE = 12, 10_000_000, 1 << 29, 1 << 21
_SOURCE = """
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));

#define EACH(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define LOAD(at) vector sum##at = sums[at];
#define STEP(at) sum##at = sum##at * scale + scale;
#define STORE(at) sums[at] = sum##at;

void multiply(vector *sums, long trips) {
  const vector scale = sums[12];
  EACH(LOAD)
  while (trips--) { EACH(STEP) }
  EACH(STORE)
}

/* Threads take pieces from one counter, so that the slower core does not set the time. Eight
 * streams at once are faster than one. */
void sum(vector *data, long bytes, long *taken) {
  enum { PART = PIECE / sizeof(vector) / 8 };
  for (long piece; (piece = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < bytes / PIECE;) {
    vector *const own = data + piece * 8 * PART, total = {0};
    for (vector *at = own; at < own + PART; at++)
      total += (at[0] + at[PART]) + (at[2 * PART] + at[3 * PART]) +
               ((at[4 * PART] + at[5 * PART]) + (at[6 * PART] + at[7 * PART]));
    *own = total * 0;
  }
}

/* A read and a write together may beat a read, if the stores go around the cache. */
void copy(vector *data, long bytes, long *taken) {
  enum { PART = PIECE / sizeof(vector) };
  const long pieces = bytes / PIECE / 2;
  for (long piece; (piece = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < pieces;)
    for (vector *at = data + piece * PART, *end = at + PART; at < end; at++)
#ifdef __AVX__
      __asm__("vmovntps %1, %0" : "=m"(*at) : "v"(at[pieces * PART]));
#else
      *at = at[pieces * PART];
#endif
}
"""


class Roof(NamedTuple):
    flops: float
    bytes: float
    """Read in a second."""
    moved: float
    """Read or written in a second, by the faster of the two loops."""


def _best_seconds(run: Callable[[int, object], None], threads: int) -> float:
    """`run` takes the number of a thread, and a counter that all share."""
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(25):
            start, counter = time.perf_counter(), ctypes.pointer(ctypes.c_long())
            list(pool.map(run, range(threads), [counter] * threads))
            times.append(time.perf_counter() - start)
    return min(times)


def measure(threads: int, size: int = _BYTES) -> Roof:
    """Over about `size` bytes. A cache holds part of even a run that is many times its size, so a
    kernel's roof is that for its own bytes."""
    isa = find_isa(None, host_cpu())
    flags = [*FLAGS, *isa.flags, f"-DLANES={isa.lanes}", f"-DPIECE={_PIECE}"]
    library, size = load_library(_SOURCE, flags), -(-size // (2 * _PIECE)) * 2 * _PIECE
    sums, room = (np.full(shape, 0.5, np.float32) for shape in ((threads, 256), size // 4 + 16))
    data = room[-room.ctypes.data % 64 // 4 :]

    def given(array: np.ndarray, count: int) -> tuple[object, object]:
        return ctypes.c_void_p(array.ctypes.data), ctypes.c_long(count)

    multiplying, reading, copying = (
        _best_seconds(run, threads)
        for run in (
            lambda at, _: library.multiply(*given(sums[at], _TRIPS)),
            lambda _, taken: library.sum(*given(data, size), taken),
            lambda _, taken: library.copy(*given(data, size), taken),
        )
    )
    flops = threads * _TRIPS * _SUMS * isa.lanes * 2
    return Roof(flops / multiplying, size / reading, size / min(reading, copying))
