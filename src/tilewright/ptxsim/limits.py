"""What the driver checks before it starts a kernel."""

from __future__ import annotations

import math
import re

from tilewright.ptxsim.assembler import PtxKernel
from tilewright.ptxsim.faults import Fault

Size = tuple[int, int, int]

_GRID = (2**31 - 1, 65535, 65535)
_BLOCK = (1024, 1024, 64)
_THREADS = 1024
_BLOCKS_IN_CLUSTER = 16
_REGISTERS = 65536
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 120: 99, 121: 99}
_MOST_SHARED_KIB = 227


def declared(kernel: PtxKernel, directive: str) -> Size | None:
    if directive not in kernel.attributes:
        return None
    x, y, z = [*kernel.attributes[directive], 1, 1, 1][:3]
    return x, y, z


def entry_registers(kernel: PtxKernel) -> int:
    """The registers of each thread in a kernel that uses setmaxnreg; 0 if nothing bounds them."""
    if most := declared(kernel, "maxnreg"):
        return most[0]
    block = declared(kernel, "reqntid") or declared(kernel, "maxntid")
    blocks = declared(kernel, "minnctapersm")
    if not block or not blocks:
        return 0
    threads = math.ceil(math.prod(block) / 128) * 128 * blocks[0]
    return min(_REGISTERS // threads // 8 * 8, 256)


def check_launch(
    kernel: PtxKernel,
    target: str,
    grid: Size,
    block: Size,
    cluster: Size,
    shared: int,
    params: bytes,
) -> None:
    def need(holds: bool, complaint: str) -> None:
        if not holds:
            raise Fault("launch", f"`{kernel.name}` cannot be launched: {complaint}")

    for name, size, most in (("grid", grid, _GRID), ("block", block, _BLOCK)):
        fits = all(1 <= extent <= limit for extent, limit in zip(size, most, strict=True))
        need(fits, f"its {name} is {size}, and must be from (1, 1, 1) to {most}")
    threads = math.prod(block)
    most_threads = min(math.prod(declared(kernel, "maxntid") or (_THREADS,)), _THREADS)
    need(threads <= most_threads, f"its block has {threads} threads, and may have {most_threads}")
    required = declared(kernel, "reqntid") or block
    need(required == block, f"its block is {block}, and must be {required}")

    architecture = int(re.sub(r"\D", "", target) or 0)
    most_blocks = (
        (declared(kernel, "maxclusterrank") or (_BLOCKS_IN_CLUSTER,))[0]
        if architecture >= 90
        else 1
    )
    fits = min(cluster) >= 1 and math.prod(cluster) <= most_blocks
    need(fits, f"its cluster is {cluster}, and may have 1 to {most_blocks} blocks")
    required = declared(kernel, "reqnctapercluster") or cluster
    need(required == cluster, f"its cluster is {cluster}, and must be {required}")
    divides = all(extent % part == 0 for extent, part in zip(grid, cluster, strict=True))
    need(divides, f"its grid {grid} is not a whole number of clusters of {cluster}")

    most_shared = _SHARED_KIB.get(architecture, _MOST_SHARED_KIB) * 1024
    total = kernel.static_shared + shared
    need(
        shared >= 0 and total <= most_shared,
        f"it needs {total:,} bytes of shared memory, and {target} has {most_shared:,}",
    )
    need(
        len(params) == kernel.parameter_bytes,
        f"its parameters take {kernel.parameter_bytes} bytes, and {len(params)} were given",
    )
