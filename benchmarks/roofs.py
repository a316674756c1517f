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

_SUMS, _TRIPS, _BYTES = 12, 10_000_000, 1 << 29
_SOURCE = """
#include <string.h>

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

/* Four streams at once, which is faster than one. */
void sum(vector *data, long bytes) {
  const long part = bytes / sizeof(vector) / 4;
  vector total = {0};
  for (long at = 0; at < part; at++)
    total += (data[at] + data[at + part]) + (data[at + 2 * part] + data[at + 3 * part]);
  *data = total;
}

/* The C library's stores go around the cache, and a read and a write together may beat a read. */
void copy(char *data, long bytes) { memcpy(data, data + bytes / 2, bytes / 2); }
"""


class Roof(NamedTuple):
    flops: float
    bytes: float
    """Read in a second."""
    moved: float
    """Read or written in a second, by the faster of the two loops."""


def _best_seconds(function: Callable, arrays: np.ndarray, count: int) -> float:
    def run(array: np.ndarray) -> None:
        function(ctypes.c_void_p(array.ctypes.data), ctypes.c_long(count))

    times = []
    with ThreadPoolExecutor(len(arrays)) as threads:
        for _ in range(25):
            start = time.perf_counter()
            list(threads.map(run, arrays))
            times.append(time.perf_counter() - start)
    return min(times)


def measure(threads: int) -> Roof:
    isa = find_isa(None, host_cpu())
    library = load_library(_SOURCE, [*FLAGS, *isa.flags, f"-DLANES={isa.lanes}"])
    sums, data = (np.full((threads, n), 0.5, np.float32) for n in (256, _BYTES // 4 // threads))
    flops = threads * _TRIPS * _SUMS * isa.lanes * 2
    read, copied = (
        data.nbytes / _best_seconds(loop, data, data[0].nbytes)
        for loop in (library.sum, library.copy)
    )
    return Roof(flops / _best_seconds(library.multiply, sums, _TRIPS), read, max(read, copied))
