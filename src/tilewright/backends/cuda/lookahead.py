"""Loads a pipelined loop's small operands, such as scales, into registers one trip early.

Their rows are too short for a copy to shared memory, and a load where they are used would stall.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import nullcontext
from itertools import takewhile

from tilewright import sym
from tilewright.backends.cuda import spelling
from tilewright.backends.cuda.indices import TYPES, bits_of
from tilewright.backends.cuda.layouts import spare_registers
from tilewright.backends.cuda.lowering.narrow import stops
from tilewright.backends.cuda.lowering.tiles import GLOBAL
from tilewright.backends.cuda.moves import Place, TileAccess
from tilewright.backends.cuda.values import Registers, Values
from tilewright.cost.work import Load
from tilewright.ir import Builder, Node, Value
from tilewright.ir.rewrite import Substituter
from tilewright.layout.threads import WARP, Digit, ThreadLayout, count
from tilewright.lower.buffers import Buffer
from tilewright.sym import Int, Var

_FEW_REGISTERS, _MOST_REGISTERS = 8, 32
_QUAD = (Digit(2), Digit(2))


def _shared_out(layout: ThreadLayout) -> tuple[ThreadLayout, int]:
    """Four neighbouring threads that want the same elements load them in parts; how many."""
    threads, registers = layout
    halves = [*takewhile(lambda d: d.size == 2 and d.dim is not None, registers[:-3:-1])][::-1]
    if threads[:2] != _QUAD or count(threads) % WARP or not halves:
        return layout, 1
    cut = len(halves)
    return ThreadLayout((*halves, *threads[cut:]), registers[:-cut]), 2**cut


def most_held_ahead(loop: Node, threads: int) -> int:
    """The registers of one load. It takes them twice: for this trip, and for the next."""
    return max(_FEW_REGISTERS, spare_registers(loop.regions[0], threads) // 2)


class Lookahead:
    def __init__(
        self, values: Values, loop: Node, taken: Collection[Value], written: Collection[Buffer]
    ) -> None:
        """It loads for the first trip. `taken` are the loads that the pipeline makes."""
        self.values, self.code, self.attrs = values, values.code, loop.attrs
        self.arrays: dict[Node, str] = {}
        layouts, unknown, room = values.layouts, set(), _MOST_REGISTERS
        largest = most_held_ahead(loop, self.code.threads)
        for node in loop.regions[0].nodes:
            if stops(node):  # it may be all that keeps a later load in bounds
                break
            unknown.add(node.attrs.get("var"))
            if node.op is not GLOBAL or node.attrs["view"].buffer in written:
                continue
            value, layout = node.result, layouts.chosen.get(node.result)
            moves = loop.attrs["var"] in node.variables and not unknown & node.variables
            is_loose = value not in taken and value not in layouts.staged
            is_broadcast = layout and any(digit.dim is None for digit in layout.threads)
            size = _shared_out(layout)[0].size if layout else 0
            if moves and is_loose and is_broadcast and size <= min(room, largest):
                room -= size
                array = self.arrays[node] = self.code.indices.fresh(f"next_{values.name(value)}")
                self.code.line(f"{spelling.stored_type(value.type.dtype)} {array}[{size}] = {{}};")
        self._load(loop.attrs["start"])

    def begin_trip(self) -> None:
        values, log = self.values, self.code.loads
        for node, array in self.arrays.items():
            value, layout = node.result, values.layouts.of(node.result)
            name, dtype, (loaded, parts) = values.name(value), value.type.dtype, _shared_out(layout)
            if parts > 1:
                loaded = loaded._replace(threads=loaded.threads[2:])
                part, array = array, self.code.indices.fresh(f"{name}_quad")
                self.code.line(f"{spelling.stored_type(dtype)} {array}[{layout.size}];")
                self.code.line(f"tw_gather_quad<{parts}>({array}, {part});")
            own = values.compute(name, dtype, layout.size, values.elements(array))
            values.hold(value, Registers(own, layout))
            log.at = node
            log.note(Load(node.attrs["view"], value.type), loaded)
        self._load(self.attrs["var"] + self.attrs["step"])

    def _load(self, at: Int) -> None:
        if not self.arrays:
            return
        code, var = self.code, self.attrs["var"]
        toward = ">" if sym.upper_bound(self.attrs["step"]) < 0 else "<"
        ahead = Var("ahead", var.lo, var.hi, var.kind, multiple_of=var.multiple_of)
        later, code.loads.at = Substituter(Builder(), {var: ahead}).changed, None
        with code.block(f"if ({code.text(at)} {toward} {code.text(self.attrs['stop'])})"):
            code.line(f"const {TYPES[bits_of(var)]} {code.indices.local(ahead)} = {code.text(at)};")
            for node, array in self.arrays.items():
                place = Place(later(node.attrs["view"]))
                layout, parts = _shared_out(self.values.layouts.of(node.result))
                with code.block("if (tid % 4 < 2)") if parts == 2 else nullcontext():
                    TileAccess(code, place, later(node.result.type), layout).load(array)
