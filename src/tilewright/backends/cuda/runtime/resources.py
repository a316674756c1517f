"""What a compiled kernel takes of an SM, and its machine code. No GPU is needed."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from tilewright.backends.cuda.program import CudaKernel
from tilewright.backends.cuda.runtime.nvrtc import INSTALL, Binary
from tilewright.errors import ToolchainError
from tilewright.layout.threads import WARP
from tilewright.target import Target

_QUARTERS = 4
"""An SM's registers are split among its four schedulers, and a warp lives in one."""
_REGISTER_GRAIN = 256
_SHARED_GRAIN = 128
_SHARED_RESERVED = 1024
"""The driver keeps this much shared memory in each block."""


class Resources(NamedTuple):
    registers: int
    """For each thread, as the spills and the stack are."""
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int
    shared_bytes: int
    threads: int
    blocks_per_sm: int
    occupancy: float
    """The share of an SM's threads that the resident blocks fill."""
    limited_by: str


def resources(binary: Binary, kernel: CudaKernel, target: Target) -> Resources:
    report = binary.log.partition(f"Function properties for {kernel.symbol}\n")[2]
    stack, stores, loads, registers = (
        int(re.findall(rf"(\d+) {unit}", report)[0])
        for unit in ("bytes stack frame", "bytes spill stores", "bytes spill loads", "registers")
    )
    limits = resident_blocks(kernel.threads, registers, kernel.shared_bytes, target)
    limit = min(limits, key=limits.__getitem__)
    share = limits[limit] * _round_up(kernel.threads, WARP) / _unit_threads(target)
    sizes = (kernel.shared_bytes, kernel.threads)
    return Resources(registers, stores, loads, stack, *sizes, limits[limit], share, limit)


def resident_blocks(threads: int, registers: int, shared: int, target: Target) -> dict[str, int]:
    """How many blocks an SM could hold, by each of its limits."""
    warps = _round_up(threads, WARP) // WARP
    quarter = int(target.get("rmem.bytes", 262144)) // 4 // _QUARTERS
    warp_registers = _round_up(max(registers, 1) * WARP, _REGISTER_GRAIN)
    unit_shared = int(target.get("smem.unit_bytes") or target.get("smem.bytes") + _SHARED_RESERVED)
    return {
        "threads": _unit_threads(target) // WARP // warps,
        "blocks": int(target.get("chip.blocks", 32)),
        "registers": quarter // warp_registers * _QUARTERS // warps,
        "shared memory": unit_shared // _round_up(shared + _SHARED_RESERVED, _SHARED_GRAIN),
    }


def sass(binary: Binary) -> str:
    """The instructions of every kernel, without their encodings."""
    dump, disassembler = _tool("cuobjdump"), _tool("nvdisasm")
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        Path(folder, "kernels.cubin").write_bytes(binary.cubin)
        done = subprocess.run(
            [dump, "-sass", "kernels.cubin"],
            cwd=folder,
            env={**os.environ, "NVDISASM_PATH": os.path.dirname(disassembler)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    if done.returncode:
        raise ToolchainError(
            f"`{dump}` cannot read the cubin",
            notes=done.stderr.splitlines()[:3],
            help=f"it must be as new as NVRTC; {INSTALL} --upgrade",
        )
    return re.sub(r"\s*/\* 0x[0-9a-f]{16} \*/", "", done.stdout).expandtabs(2).strip("\n") + "\n"


def _tool(name: str) -> str:
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations or () if wheels else ()
    folders = os.pathsep.join(str(bin) for root in roots for bin in Path(root).glob("cu*/bin"))
    if path := shutil.which(name, path=folders) or shutil.which(name):
        return os.path.abspath(path)
    raise ToolchainError(f"SASS needs `{name}`, which was not found", help=INSTALL)


def _unit_threads(target: Target) -> int:
    return int(target.get("chip.threads", 2048))


def _round_up(value: int, grain: int) -> int:
    return -(-value // grain) * grain
