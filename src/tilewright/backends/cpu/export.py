"""A program for a CPU as one C file, which holds its kernels and a pool of threads."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from tilewright.backends.abi.spelling import literal
from tilewright.backends.abi.weights import Weights, WeightsFile
from tilewright.backends.abi.wrapper import CParam, DeviceHooks, Sources, Wrapper
from tilewright.backends.cpu.headers import header
from tilewright.backends.cpu.isa import FLAGS, Isa, require_isa
from tilewright.backends.cpu.native import Executable, pool_source
from tilewright.backends.cpu.program import CpuCode
from tilewright.errors import ArgumentError
from tilewright.ir import Function
from tilewright.lazy import Array
from tilewright.runtime.memory import address, dense_copy, is_dense
from tilewright.target.host import host_cpu

_FLAGGED = ("avx2", "fma", "avx512f", "avx512dq", "avx512bw", "avx512vl")
_X86_FEATURES = {f"-m{name}": name for name in _FLAGGED}
_X86_FEATURES |= {"vpdpwssd": "avx512vnni", "vdpbf16ps": "avx512bf16"}


def sources(
    name: str,
    function: Function,
    donated: Collection[int],
    code: CpuCode,
    isa: Isa,
    weights: Weights | None,
) -> Sources:
    flags = (*FLAGS, *isa.flags, "-pthread")
    device = DeviceHooks(
        alignment=1,
        state=["int threads, is_mapped;", "void *packed[ABI_PACKED + 1];"],
        to_create=[CParam("int ", "threads", "0 for one on each core that the process may use")],
        guard=_guard(isa),
    )
    file = weights and WeightsFile(weights, code.source, code.unread, _packed(code, isa, weights))
    wrapper = Wrapper(
        name, function, donated, code.program.aliases, code.program.dims, device, file
    )
    sizes = ", ".join(map(str, [*code.packed_bytes, 0]))
    parts = [
        # Only what the header declares is visible, so that a process can link several programs.
        re.sub(r"(?m)^(?=\w+ tw_(launch|trim|cpus)\b)", "static ", pool_source()),
        "static int tw_entry(int64_t *), tw_prepare(int64_t *);",
        code.source.replace(header("abi.h"), "", 1),
        f'#include "{name}.h"',
        wrapper.tables(code.status_words, code.checks, packed=len(code.packed_bytes)),
        f"static const size_t abi_packed_bytes[] = {{{sizes}}};",
        header("cores.h"),
        header("export.h"),
        wrapper.definitions(),
    ]
    how = f"Compile {name}.c with {' '.join(flags)}, and link with -pthread -lm."
    return Sources(wrapper.header(how), "\n\n".join(parts) + "\n", ".c", flags, weights=file)


def _packed(code: CpuCode, isa: Isa, weights: Weights) -> Sequence[Array]:
    """The packed buffers, unless this processor cannot run the code that fills them."""
    if not (code.packed_bytes and weights.may_pack):
        return ()
    try:
        require_isa(isa, host_cpu())
    except ArgumentError:
        return ()
    dense = {at: x if is_dense(x) else dense_copy(x) for at, x in weights.arrays.items()}
    addresses = {at: address(x) for at, x in dense.items()}
    return Executable(code, isa, host_cpu().cores, addresses).buffers


def _guard(isa: Isa) -> list[str]:
    lines = []
    for feature in filter(None, map(_X86_FEATURES.get, (*isa.flags, *isa.dots))):
        message = literal(f"this processor lacks {feature}: export with another --isa")
        lacks = f"!__builtin_cpu_supports({literal(feature)})"
        lines.append(f"if ({lacks}) return abi_fail(TILEWRIGHT_BAD_DEVICE, {message});")
    return ["__builtin_cpu_init();", *lines] if lines else []
