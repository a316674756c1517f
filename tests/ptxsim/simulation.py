"""Compiles test kernels with NVRTC, and runs PTX on NumPy arrays."""

import functools
import struct

import numpy as np
import pytest

from tilewright import ptxsim
from tilewright.runtime.simulator import simulator


@functools.cache
def compile_cuda(source, architecture="80", options=()):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs the `cuda` extra")
    try:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    except RuntimeError as error:
        pytest.skip(f"NVRTC cannot be loaded: {error}")
    # A real architecture makes NVRTC assemble the PTX too, which shows that it is valid.
    flags = [f"-arch=sm_{architecture}", "-lineinfo", "-device-int128", *options]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert not status, log.decode()
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode()


@functools.cache
def load(ptx):
    return simulator().load(ptx)


def size(value):
    return (*np.atleast_1d(value).tolist(), 1, 1)[:3]


def aligned(array, alignment=128):
    """A copy at an address such as a device allocation has."""
    room = np.empty(array.nbytes + alignment, np.uint8)
    start = -room.ctypes.data % alignment
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def pack(arguments):
    """Arrays pass as pointers, ints and floats in 32 bits, and bytes as a tensor map."""
    params = b""
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            data = struct.pack("Q", argument.ctypes.data)
        elif isinstance(argument, bytes):
            data = argument
        else:
            data = struct.pack("f" if isinstance(argument, float) else "i", argument)
        params += bytes(-len(params) % min(len(data), 64)) + data
    return params


def run(ptx, *arguments, grid=1, block=32, shared=0, cluster=1, mapped=(), memory=None, **options):
    """Launches the kernel `k`. The arrays among `arguments` and in `mapped` are device memory."""
    if memory is None:
        memory = ptxsim.Memory()
        for number, array in enumerate([*arguments, *mapped]):
            if isinstance(array, np.ndarray):
                memory.map(array.ctypes.data, array.nbytes, f"arg{number}", array.flags.writeable)
    params = pack(arguments)
    return load(ptx).launch(
        "k", size(grid), size(block), shared, params, memory, size(cluster), **options
    )


def fault_of(ptx, *arguments, **options):
    with pytest.raises(ptxsim.Fault) as caught:
        run(ptx, *arguments, **options)
    return caught.value


def line_of(text, marker):
    """The number of the one line that holds `marker`."""
    (number,) = (n for n, line in enumerate(text.splitlines(), 1) if marker in line)
    return number


def kernel(body, declarations="", attributes="", target="sm_90a"):
    """PTX for `k(out)`. %r0 is the thread, %r1 the block, %rd0 is `out`, and %r2 is `tile`."""
    return f""".version 8.5
.target {target}
.address_size 64
{declarations}
.visible .entry k(.param .u64 out) {attributes}
{{
.reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<40>; .reg .b64 %rd<16>;
.shared .align 1024 .b8 tile[8192];
ld.param.u64 %rd0, [out]; mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x; mov.u32 %r2, tile;
mad.wide.u32 %rd1, %r0, 4, %rd0; mad.lo.u32 %r3, %r0, 4, %r2;
{body}
ret;
}}
"""
