"""Sorts a tile by a bitonic network: in registers, over lanes by shuffles, and over warps in shared
memory. Each key carries its position, so no two are equal, and the result is stable.

It does not matter where an element starts, so the network numbers the places as it likes: registers
first, since the low bits take the most steps. A sort that keeps few stops its runs at that length:
each later merge keeps only its lesser half, and the places of the other hold copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.backends.cuda import spelling
from tilewright.backends.cuda.lowering.tiles import capacity
from tilewright.backends.cuda.shared import SharedTile
from tilewright.backends.cuda.values import Registers, Values
from tilewright.ir import DType, Node
from tilewright.layout.threads import WARP, Digit, ThreadLayout, count
from tilewright.sym import Int


def _for_exchanges(layout: ThreadLayout, dim: int) -> ThreadLayout:
    """With the registers along `dim` first, and no thread's digit along it but bits of `tid`."""
    threads, registers = [*layout.threads], [*layout.registers]
    for at, digit in enumerate(layout.threads):
        if digit.dim == dim and count(layout.threads[: at + 1]) != 2 << at:
            threads[at] = Digit(digit.size)
            registers.append(digit)
    return ThreadLayout(tuple(threads), tuple(sorted(registers, key=lambda x: x.dim != dim)))


def emit_sort(values: Values, node: Node) -> list[Registers]:
    code, (source,), dim = values.code, node.operands, node.attrs["dim"]
    layout = _for_exchanges(values.layouts.of(source), dim)
    rows = tuple(digit for digit in layout.registers if digit.dim != dim)
    held = layout.size // count(rows)
    own_bits = (held - 1).bit_length()
    tid_bits = [at for at, digit in enumerate(layout.threads) if digit.dim == dim]
    kept = (capacity(node.results[0].type)[dim] - 1).bit_length()

    entries = _Entries(values, source.type.dtype, count(rows) << own_bits)
    read, flip = values.reader(source, layout), "~" * node.attrs["largest"]
    is_valid = values.masked(lambda _: "true", source.type, [dim], layout, "false")

    def enter(i: Int) -> str:
        at, x = code.text(i // held * (1 << own_bits) + i % held), read(i)
        key, place = (
            f"{flip}tw_key({x})",
            f"tw_place({x}, {code.text(code.position(layout, i, dim))})",
        )
        return f"if ({is_valid(i)}) {entries.keys}[{at}] = {key}, {entries.places}[{at}] = {place};"

    code.line(code.each(layout.size, enter))
    entries.sort(own_bits, tid_bits, kept)

    def digit(bit: int) -> Digit:
        return Digit(2, dim, 1 << bit) if bit < kept else Digit(2)

    threads = [*layout.threads]
    for bit, at in enumerate(tid_bits, own_bits):
        threads[at] = digit(bit)
    whole = ThreadLayout(tuple(threads), (*map(digit, range(own_bits)), *rows))
    result = whole.compact()

    def entry(array: str, i: Int) -> str:
        return f"{array}[{code.text(whole.register(result.registers, i))}]"

    ordered = values.declare(values.name(node.results[0]), source.type.dtype, result.size)
    start = f"(long long)({code.text(node.attrs.get('start', 0))})"
    positions = values.compute(
        "positions", DType.i64, result.size, lambda i: f"{start} + {entry(entries.places, i)} / 2"
    )

    def leave(i: Int) -> str:
        key, place = entry(entries.keys, i), entry(entries.places, i)
        return f"tw_unkey({ordered}[{code.text(i)}], {flip}{key}, {place});"

    code.line(code.each(result.size, leave))
    return [Registers(ordered, result), Registers(positions, result)]


class _Entries:
    """A thread's keys and their places, and those that they meet."""

    def __init__(self, values: Values, dtype: DType, size: int) -> None:
        self.code, self.size = values.code, size
        self.dtypes = DType.i64 if dtype.bits > 32 else DType.i32, DType.u32
        self.own, self.met = (
            [values.declare(x, to, size) for to in self.dtypes] for x in ("own", "met")
        )
        self.keys, self.places = self.own
        self.spare = 0
        """Registers with one of these bits hold only copies."""
        for array, own in zip(self.own, self.dtypes, strict=True):  # greater than any element
            self.each(f"{array}[i] = {spelling.constant(own, own.highest)};")

    def each(self, statement: str, **memory: Any) -> None:
        test = f"if (!(i & {self.spare})) " * bool(self.spare)
        self.code.line(f"TW_EACH(i, {self.size}) {test}{statement}", **memory)

    def sort(self, own_bits: int, tid_bits: Sequence[int], kept: int) -> None:
        """A merge starts by meeting the mirror image of each place, so all runs rise. The steps
        between threads are loops, which keeps the code small."""
        code, low = self.code, 0
        for bit in range(own_bits):
            self.spare |= (bit >= kept) << bit
            self.within_thread(1 << bit | low, (bit < kept) << bit)
            self.finish_merge(low)
            low |= (bit < kept) << bit
        every, sorting = (
            sum(1 << at for at in x) for x in (tid_bits, tid_bits[: max(0, kept - own_bits)])
        )
        with code.block(
            f"TW_ROLLED for (int rest = {every}; rest; rest &= rest - 1)", repeats=True
        ):
            code.line(f"const int bit = rest & -rest, below = {sorting} & (bit - 1);")
            self.between_threads(low, "bit | below", f"bit & {sorting}", every)
            with code.block(
                "TW_ROLLED for (int left = below, top; left; left ^= top)", repeats=True
            ):
                code.line("top = 1 << (31 - __clz(left));")
                self.between_threads(0, "top", "top", sorting)
            self.finish_merge(low)

    def finish_merge(self, low: int) -> None:
        for bit in reversed(range(low.bit_length())):
            self.within_thread(1 << bit, 1 << bit)

    def within_thread(self, partner: int, upper: int) -> None:
        """Register `i` meets `i ^ partner`, and keeps the greater if it has the bit `upper`."""
        self.meet(f"{{}}[i ^ {partner}]")
        self.keep(f"i & {upper}")

    def between_threads(self, register: int, partner: str, upper: str, possible: int) -> None:
        """Likewise for bits of `tid`, which are among the `possible` ones."""
        code, pairs = self.code, [*zip(self.own, self.met, self.dtypes, strict=True)]
        if not possible:
            return
        with code.block(f"if (({partner}) < {WARP})" if possible >= WARP else ""):
            self.meet(f"tw_shuffle({{}}[i ^ {register}], {partner})")
        if possible >= WARP:
            with code.block(f"if (({partner}) >= {WARP})"):
                loads = []
                for own, met, dtype in pairs:
                    tile, _ = SharedTile.holding(
                        "met", dtype, [self.size * code.threads], [0], code.span
                    )
                    form = f"<1, {spelling.register_type(dtype)}>"
                    row = f"shared + {code.name(tile)} + {dtype.itemsize} * (i * {code.threads}"
                    self.each(
                        f"tw_store{form}({row} + tid), {own} + (i ^ {register}));", writes=[tile]
                    )
                    loads.append((f"tw_load{form}({met} + i, {row} + (tid ^ ({partner}))));", tile))
                for load, tile in loads:
                    self.each(load, reads=[tile])
        self.keep(f"tid & {upper}")

    def meet(self, element: str) -> None:
        for own, met in zip(self.own, self.met, strict=True):
            self.each(f"{met}[i] = {element.format(own)};")

    def keep(self, is_upper: str) -> None:
        self.each(f"tw_choose({is_upper}, {', '.join(f'{x}[i]' for x in (*self.own, *self.met))});")
