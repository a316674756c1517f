"""A program as one CUDA file: its kernels, and the host code that launches them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

from tilewright import sym
from tilewright.backends.abi.spelling import failure, number, printing
from tilewright.backends.abi.weights import Weights, WeightsFile
from tilewright.backends.abi.wrapper import CParam, DeviceHooks, Sources, Wrapper
from tilewright.backends.c_text import block, break_if
from tilewright.backends.cuda.headers import header
from tilewright.backends.cuda.program import (
    ALIGNMENT,
    CudaCode,
    Scalar,
    TensorMap,
    arguments_of,
    kernel_of,
)
from tilewright.ir import Function
from tilewright.lower import host
from tilewright.lower.buffers import Buffer
from tilewright.lower.host import Check, Read
from tilewright.sym import Int, Var

_STREAM = CParam("void *", "stream", "a cudaStream_t, or null")
_DEVICE = DeviceHooks(ALIGNMENT, state=["void *prepared[ABI_PREPARED + 1];"], to_run=[_STREAM])


def sources(
    name: str, function: Function, donated: Collection[int], code: CudaCode, weights: Weights | None
) -> Sources:
    flags = ("-std=c++17", "-O2", "-w", f"-arch={code.architecture}")
    if not code.architecture[-1].isdecimal():  # else nvcc also compiles for the plain architecture
        virtual = code.architecture.replace("sm_", "compute_")
        flags = (*flags[:-1], f"-gencode=arch={virtual},code={code.architecture}")
    program, words = code.program, sym.upper_bound(code.status.bytes) // 8
    file = weights and WeightsFile(weights, code.source, code.unread)
    wrapper = Wrapper(name, function, donated, program.aliases, program.dims, _DEVICE, file)
    parts = [
        f'#include <stdio.h>\n\n#include "{name}.h"',
        # Only what the header declares is visible, so that a process can link several programs.
        "namespace {\nnamespace kernels {\n"
        + code.source.replace('extern "C" __global__', "__global__")
        + "}\n}",
        wrapper.tables(
            words, program.checks, temporaries=len(program.frame.slots), prepared=len(code.prepared)
        ),
        header("export.h"),
        _Launcher(code, dict(wrapper.dims)).functions(),
        wrapper.definitions(),
    ]
    build = ("nvcc", *flags, "-shared", "-Xcompiler=-fPIC")
    how = f"Compile {name}.cu with nvcc {' '.join(flags)}. All data is on the current GPU."
    return Sources(wrapper.header(how), "\n\n".join(parts) + "\n", ".cu", flags, build, file)


class _Launcher:
    def __init__(self, code: CudaCode, names: dict[Var, str]) -> None:
        self.code, self.names, self.serials = code, names, itertools.count()
        buffers = [*code.program.arguments, *code.temporaries]
        self.buffers = {buffer: f"call.buffers[{at}]" for at, buffer in enumerate(buffers)}
        self.buffers |= {x: f"call.prepared[{at}]" for at, x in enumerate(code.prepared)}
        self.check = ["ABI_TRY(call.check());"] if code.uses_status and code.program.checks else []

    def number(self, value: Int) -> str:
        return number(value, self.names)

    def declare(self, var: Var) -> str:
        self.names[var] = f"index{next(self.serials)}"
        return self.names[var]

    def functions(self) -> str:
        prepare = [
            self.array("size_t", "sizes", (x.bytes for x in self.code.prepared)),
            "abi_call call{nullptr};",
            "ABI_TRY(call.open(state, x, sizes));",
            *self.body(self.code.program.preparation),
            "return ABI_PREPARED ? abi_cuda(cudaStreamSynchronize(nullptr)) : 0;",
        ]
        opening = "static int abi_open(abi_state *state, const tilewright_tensor *const *x)"
        sizes = self.code.temporaries.values()
        start = (
            "static int abi_execute(const abi_state *state, void *stream, "
            "const tilewright_tensor *const *x, const abi_int *dims)"
        )
        body = [
            "abi_call call{(cudaStream_t)stream};",
            self.array("abi_int", "sizes", sizes),
            "ABI_TRY(call.begin(state, x, sizes));",
            *self.body(self.code.program.body),
            *self.check,
            "return 0;",
        ]
        return "\n".join([*block(opening, prepare), "", *block(start, body)])

    def array(self, type: str, name: str, values: Iterable[Int]) -> str:
        items = ", ".join(f"({type})({self.number(value)})" for value in values)
        return f"const {type} {name}[] = {{{items or 0}}};"

    def body(self, body: Sequence[host.Statement]) -> list[str]:
        return [line for step in body for line in self.step(step)]

    def step(self, step: host.Statement) -> list[str]:
        if isinstance(step, host.Launch):
            return self.launch(step)
        if isinstance(step, host.For):
            start, stop, stride = map(self.number, (step.start, step.stop, step.step))
            name, toward = self.declare(step.var), ">" if sym.upper_bound(step.step) < 0 else "<"
            header = f"for (abi_int {name} = {start}; {name} {toward} {stop}; {name} += {stride})"
            return block(header, [*self.body(step.body), *break_if(step.until, self.number)])
        if isinstance(step, host.If):
            then = block(f"if ({self.number(step.condition)})", self.body(step.then))
            return [*then, *block("else", self.body(step.otherwise))]
        if isinstance(step, Check):
            attrs = step.require.attrs
            report = failure(step.require, [*map(self.number, attrs["values"])])
            return [f"if (!({self.number(attrs['condition'])})) {report}"]
        if isinstance(step, host.Print):
            return [printing(step.node, self.number, "printf", "abi_real")]
        assert isinstance(step, Read)
        return self.read(step)

    def read(self, step: Read) -> list[str]:
        buffer, dtype, offset, _ = step.source
        name = self.declare(step.var)
        type = f"{'u' * (dtype.numpy_name[0] != 'i')}int{8 * dtype.itemsize}_t"
        place = f"{self.buffers[buffer]} + (int64_t)({self.number(offset * dtype.itemsize)})"
        return [
            *self.check,
            f"{type} {name}_read;",
            f"ABI_TRY(call.read(&{name}_read, {place}, {dtype.itemsize}));",
            f"const abi_int {name} = {name}_read;",
        ]

    def launch(self, launch: host.Launch) -> list[str]:
        kernel, lines, places = kernel_of(launch), [], []
        for at, argument in enumerate(arguments_of(launch)):
            if isinstance(argument, Buffer):
                places.append(f"&{self.buffers[argument]}")
                continue
            places.append(f"&a{at}")
            if isinstance(argument, Scalar):
                type = f"int{argument.bits}_t"
                lines.append(f"{type} a{at} = ({type})({self.number(argument.value)});")
            else:
                lines += self.tensor_map(argument, f"a{at}")
        shape = f"blocks, {kernel.threads}, {kernel.shared_bytes}, {int(kernel.is_dependent)}"
        lines += [
            f"void *arguments[] = {{{', '.join(places) or 'nullptr'}}};",
            f"ABI_TRY(call.launch((const void *)kernels::{kernel.symbol}, {shape}, arguments));",
        ]
        return block(f"if (const abi_int blocks = {self.number(launch.blocks)}; blocks > 0)", lines)

    def tensor_map(self, map: TensorMap, name: str) -> list[str]:
        arguments = [
            f"&{name}, CU_TENSOR_MAP_DATA_TYPE_UINT{8 * map.itemsize}, {len(map.sizes)}",
            f"{self.buffers[map.buffer]} + (int64_t)({self.number(map.offset)})",
            f"sizes, strides, box, steps, CU_TENSOR_MAP_SWIZZLE_{map.box[0] * map.itemsize}B",
        ]
        lines = [
            self.array("cuuint64_t", "sizes", map.sizes),
            self.array("cuuint64_t", "strides", map.strides),
            self.array("cuuint32_t", "box", map.box),
            self.array("cuuint32_t", "steps", map.steps),
            f"ABI_TRY(abi_map({', '.join(arguments)}));",
        ]
        return [f"CUtensorMap {name};", *block("", lines)]
