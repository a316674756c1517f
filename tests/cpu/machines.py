"""Ways to build and run generated C other than the host's best: each acts as `tw.compile`."""

import functools
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from lowering import code_of, workload_of

import tilewright as tw
from tilewright.backends.cpu import native
from tilewright.backends.cpu.isa import FLAGS, ISAS
from tilewright.frontend import trace
from tilewright.runtime import arrays
from tilewright.runtime.call import Runnable
from tilewright.target.host import host_cpu

_CROSS_CC, _EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_MAIN = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
int tw_launch(), tw_entry(int64_t *);
__attribute__((weak)) int tw_prepare(int64_t *);

/* Reads the entry's words, in which a buffer stands as its size, and then the buffers. Writes the
 * buffers back. */
int main(void) {
  int64_t head[3], words[1024], sizes[1024];
  fread(head, 8, 3, stdin);
  fread(words, 8, head[0], stdin);
  for (int at = head[1]; at < head[2]; at++) {
    sizes[at] = words[at];
    words[at] = (int64_t)aligned_alloc(64, sizes[at] / 64 * 64 + 64);
    fread((void *)words[at], 1, sizes[at], stdin);
  }
  words[0] = (int64_t)tw_launch;
  if ((tw_prepare && tw_prepare(words)) || tw_entry(words)) return 1;
  for (int at = head[1]; at < head[2]; at++) fwrite((void *)words[at], 1, sizes[at], stdout);
}
"""


def native_isa(name):
    def compile(program, **options):
        if host_cpu().isa not in ISAS[name].runs_on:
            pytest.skip(f"this processor cannot run {name}")
        return tw.compile(program, isa=name, **options)

    return compile


def clang(program, **options):
    if not shutil.which("clang"):
        pytest.skip("clang is not installed")
    with mock.patch.dict("os.environ", TILEWRIGHT_CC="clang"):
        return tw.compile(program, **options)


def sixteen_lanes(program, **options):
    """The tiles of AVX-512 in portable C, so that any host checks their edges."""
    generic = ISAS["generic"]
    wide = ISAS["avx512"]._replace(name="generic", flags=("-O0",), runs_on=generic.runs_on, dots=())
    with mock.patch.dict(ISAS, generic=wide):
        return tw.compile(program, isa="generic", **options)


@functools.cache
def _workshop():
    """A folder that holds the pool and `main`, built for AArch64."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "pool.c").write_text(native.pool_source())
    Path(folder.name, "main.c").write_text(_MAIN)
    subprocess.run([_CROSS_CC, "-w", "-c", "pool.c", "main.c"], cwd=folder.name, check=True)
    return folder


def neon(program, weights=None, threads=2, features=frozenset()):
    if platform.machine() in ("aarch64", "arm64"):
        return tw.compile(program, weights=weights, threads=threads)
    if not (shutil.which(_CROSS_CC) and shutil.which(_EMULATOR)):
        pytest.skip(f"{_CROSS_CC} or {_EMULATOR} is not installed")
    function = trace(program, None)
    bound = {
        at: weights[p.name] for at, p in enumerate(function.params) if p.name in (weights or ())
    }
    with mock.patch.dict(ISAS, neon=ISAS["neon"].extended(features)):
        workload = workload_of(program, isa="neon", bound=[*(weights or ())])
    build = code_of(workload)
    folder = _workshop().name
    binary = Path(tempfile.mkdtemp(dir=folder), "program")
    command = [_CROSS_CC, "-static", "-pthread", *FLAGS, *workload.backend.isa.flags, "-o", binary]
    command += ["pool.o", "main.o", "-xc", "-", "-lm"]
    subprocess.run(command, input=build.source.encode(), cwd=folder, check=True)

    def run(buffers, dims):
        buffers = [*buffers]
        for at in sorted(bound):
            buffers.insert(at, bound[at])
        contents = [b.tobytes() for b in buffers] + [*map(bytes, build.packed_bytes)]
        head = [0, threads, *[0] * build.status_words]
        words = [*head, *map(len, contents), *dims]
        numbers = np.array([len(words), len(head), len(head) + len(contents), *words], np.int64)
        given = numbers.tobytes() + b"".join(contents)
        command = [_EMULATOR, "-cpu", "max", binary]
        written = subprocess.run(command, input=given, capture_output=True, check=True).stdout
        offsets = np.cumsum([0, *map(len, contents)])
        for at in range(len(function.params), len(buffers)):
            result = np.frombuffer(written[offsets[at] : offsets[at + 1]], buffers[at].dtype)
            buffers[at][...] = result.reshape(buffers[at].shape)

    return Runnable(function, run, bound, arrays.NUMPY)


MACHINES = {
    **{name: native_isa(name) for name in ("generic", "avx2", "avx512")},
    "clang": clang,
    "neon": neon,
    "sixteen lanes": sixteen_lanes,
}
every_machine = pytest.mark.parametrize("build", MACHINES.values(), ids=MACHINES)
