"""Programmatic dependent launch: a kernel starts while the one before it drains.

Until it has waited for that one, it only asks the L2 cache for its first weights. All of the chip
sees memory through that cache, so whatever lands there, no later load can be stale. The wait is the
first statement that follows, and no load of such a kernel goes through the read-only cache, since
the assembler would be free to move that above the wait.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cuda.code import KernelCode
from tilewright.backends.cuda.lowering.matvecs import find_matvec
from tilewright.backends.cuda.lowering.tiles import GLOBAL, LET, TileProgram, capacity
from tilewright.ir import LOOP, Node, Region
from tilewright.lower import host
from tilewright.lower.buffers import Buffer
from tilewright.lower.contraction import find_contraction
from tilewright.sym import Int, Var

_LINE = 128
_LEAST_BYTES, _MOST_BYTES = 1024, 32768
"""What a block asks for. The blocks that a chip holds at once must not fill its cache."""
_FEW_ROWS, _LEAST_WEIGHTS = 16, 1 << 16


def is_worth_it(body: Sequence[host.Statement]) -> bool:
    """A product of few rows is over so soon that the gaps between kernels count."""
    work = [x for x in host.walk(body) if isinstance(x, host.Compute | host.Grid)]
    nests = [x.nest for x in work if isinstance(x, host.Compute) and not x.nest.slides]
    sides = (
        sym.product(nest.extents[axis] for axis in side)
        for nest in nests
        if (found := find_contraction(nest))
        and sym.proves_le(_LEAST_WEIGHTS, sym.product(nest.extents))
        for side in (found.rows, found.columns)
    )
    has_few = any(map(find_matvec, nests)) or any(sym.proves_le(n, _FEW_ROWS) for n in sides)
    return len(work) > 2 and has_few


class Opening(NamedTuple):
    lines: list[str]
    bytes: int
    """Those that a block asks for ahead."""


def opening(program: TileProgram, code: KernelCode, inputs: Collection[Buffer]) -> Opening:
    """A kernel's first statements. No kernel writes the `inputs`."""
    lines: dict[str, int] = {}
    block = code.indices.own("(int)blockIdx.x", sym.upper_bound(program.block))
    inside = {node.attrs["var"] for node in program.body.walk() if "var" in node.attrs}
    loads = () if program.per_thread else _first_loads(program.body, {program.block: block})
    for node, values in loads:
        view, type = node.attrs["view"], node.result.type
        offset, *extents = (sym.substitute(x, values) for x in (view.offset, *type.extents))
        steps = [step * view.dtype.itemsize for step in view.strides]
        is_own = block in sym.free_vars([offset]) and not inside & sym.free_vars([offset, extents])
        if not (is_own and view.buffer in inputs and all(sym.proves_le(0, x) for x in steps)):
            continue
        axes = _in_lines(steps, capacity(type), extents)
        count = min(
            math.prod(most for _, most, _ in axes), (_MOST_BYTES - sum(lines.values())) // _LINE
        )
        if count * _LINE < _LEAST_BYTES:
            continue
        line: Int = code.indices.own("line", count - 1)
        rest, at, tests = line, offset * view.dtype.itemsize, list[str]()
        for step, most, extent in axes:
            at += step * sym.mod(rest, most)
            tests += code.indices.below(sym.mod(rest, most), extent)
            rest = sym.floordiv(rest, most)
        text = f"for (int line = threadIdx.x; line < {count}; line += blockDim.x) "
        text += f"if ({' && '.join(tests)}) " * bool(tests)
        lines[f"{text}tw_prefetch({code.name(view.buffer)} + ({code.text(at)}));"] = count * _LINE
    return Opening([*lines, "tw_follow();"], sum(lines.values()))


def _first_loads(region: Region, values: dict[Var, Int]) -> Iterator[tuple[Node, dict[Var, Int]]]:
    """Those outside branches, with the variables as they are in the first trip of each loop."""
    for node in region.nodes:
        if node.op in (LET, LOOP):
            first = node.attrs["value" if node.op is LET else "start"]
            values = values | {node.attrs["var"]: sym.substitute(first, values)}
        if node.op is LOOP:
            yield from _first_loads(node.regions[0], values)
        elif node.op is GLOBAL:
            yield node, values


def _in_lines(
    steps: Sequence[Int], shape: Sequence[int], extents: Sequence[Int]
) -> list[tuple[Int, int, Int]]:
    """A tile's axes, innermost first, as their bytes, capacities and extents. Those whose elements
    share cache lines become one axis of lines."""
    axes = sorted(zip(steps, shape, extents, strict=True), key=lambda x: sym.upper_bound(x[0]))
    near = [x for x in axes if sym.proves_le(x[0], _LINE)]
    most = sum(sym.upper_bound(step) * (size - 1) for step, size, _ in near)
    reach = sum(step * (extent - 1) for step, _, extent in near)
    return [(_LINE, most // _LINE + 1, sym.floordiv(reach, _LINE) + 1), *axes[len(near) :]]
