"""Scans a tile, one level of its layout at a time: registers, lanes or warps.

Going up, each level hands the totals of its runs to the next. Coming down, it gets what precedes
each run, and finds what precedes each of its own elements. A level of threads first gathers its run
into registers, by a shuffle or through shared memory. Nothing needs an identity.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewright import sym
from tilewright.backends.cuda import spelling
from tilewright.backends.cuda.values import Reader, Registers, Values
from tilewright.ir import DType, Node, TensorType, Value
from tilewright.layout.threads import LANE_DIGITS, Digit, Digits, ThreadLayout, coordinate, count
from tilewright.ops import elementwise as ew
from tilewright.ops.scan import Combiner, Step
from tilewright.sym import Int


def emit_scan(values: Values, node: Node) -> list[Registers]:
    """A tile program's scan may have a second tuple of operands, which precede the tile where
    `resumes` holds. It then gives the totals of both, for the next tile."""
    scan, layout = _Scan(values, node), values.layouts.of(node.results[0])
    pairs = zip(node.operands, scan.dtypes, strict=False)
    own = [values.compute("x", to, layout.size, values.reader(x, layout)) for x, to in pairs]
    before = scan.before([Registers(array, layout) for array in own], layout)

    def statement(i: Int) -> str:
        combined = scan.combined(scan.at(own, i), scan.read(before, layout, i), scan.at(own, i))
        return f"if ({scan.follows(layout, i)}) {combined}"

    scan.code.line(scan.code.each(layout.size, statement))
    return [*(Registers(array, layout) for array in own), *scan.totals]


class _Scan:
    def __init__(self, values: Values, node: Node) -> None:
        self.values, self.code, self.dim = values, values.code, node.attrs["dim"]
        self.combine: Combiner = node.attrs["combine"]
        self.dtypes, self.rank = self.combine.dtypes, node.results[0].type.rank
        self.carries, self.resumes = node.operands[len(self.dtypes) :], node.attrs.get("resumes", 0)
        self.totals: list[Registers] = []

    def at(self, arrays: Sequence[str], i: Int) -> list[str]:
        return [f"{array}[{self.code.text(i)}]" for array in arrays]

    def read(self, held: Sequence[Registers], layout: ThreadLayout, i: Int) -> list[str]:
        return self.at([x.array for x in held], held[0].layout.register(layout.registers, i))

    def declare(self, stem: str, size: int) -> list[str]:
        return [self.values.declare(stem, dtype, size) for dtype in self.dtypes]

    def follows(self, layout: ThreadLayout, i: Int) -> str:
        """Whether anything precedes a register's element."""
        own = self.code.of_thread(coordinate(layout.threads, self.code.tid, self.dim))
        parts = (coordinate(layout.registers, i, self.dim), own, self.resumes)
        return " || ".join(self.code.text(part) for part in parts if part != 0) or "false"

    def combined(self, targets: Sequence[str], earlier: Sequence[str], later: Sequence[str]) -> str:
        lines: list[str] = []

        def named(dtype: DType, value: str) -> str:
            lines.append(f"const {spelling.register_type(dtype)} v{len(lines)} = {value};")
            return f"v{len(lines) - 1}"

        def apply(step: Step, args: list[str], source: DType) -> str:
            if not isinstance(step.op, ew.Elementwise):
                return named(step.dtype, spelling.constant(step.dtype, step.value))
            value = spelling.apply(step.op, step.dtype, source, args)
            return named(step.dtype, spelling.rounded(step.dtype, value))

        earlier, later = ([*map(named, self.dtypes, x)] for x in (earlier, later))
        results = self.combine(earlier, later, apply)
        return f"{{ {' '.join(lines)} {_copied(targets, results)} }}"

    def before(self, held: Sequence[Registers], layout: ThreadLayout) -> list[Registers]:
        """For each element, the total of those before it, if there are any."""
        along = (x for x in (*layout.threads, *layout.registers) if x.dim == self.dim)
        if not (digits := tuple(sorted(along, key=lambda x: x.stride))):
            return self.carried(held, layout)
        if run := tuple(itertools.takewhile(layout.registers.__contains__, digits)):
            return self.in_thread(held, layout, run)
        warps = tuple(itertools.takewhile(layout.threads[LANE_DIGITS:].__contains__, digits))
        return self.over_threads(held, layout, warps or digits[:1])

    def over_threads(
        self, held: Sequence[Registers], layout: ThreadLayout, run: Digits
    ) -> list[Registers]:
        code, size = self.code, count(run)
        threads = tuple(Digit(x.size) if x in run else x for x in layout.threads)
        gathered = ThreadLayout(threads, run + layout.registers)
        own = (
            f"{code.text(code.of_thread(coordinate(layout.threads, code.tid, self.dim)))} % {size}"
        )
        arrays = []
        for x, dtype in zip(held, self.dtypes, strict=True):
            element = self.gather(x, dtype, run, gathered, own)
            arrays.append(self.values.compute("run", dtype, gathered.size, element))
        before = self.in_thread([Registers(array, gathered) for array in arrays], gathered, run)
        picked = self.declare("before", layout.size)

        def statement(i: Int) -> str:
            copied = _copied(self.at(picked, i // size), self.read(before, gathered, i))
            return f"if ({code.text(i % size)} <= {own}) {copied}"

        code.line(code.each(gathered.size, statement))
        return [Registers(array, layout) for array in picked]

    def gather(
        self, held: Registers, dtype: DType, run: Digits, gathered: ThreadLayout, own: str
    ) -> Reader:
        values, (array, layout, _) = self.values, held
        if (bit := layout.threads.index(run[0])) >= LANE_DIGITS:
            partial = Value(
                TensorType.whole(dtype, [*map(layout.cover, range(self.rank))]), "partial"
            )
            values.hold(partial, held)
            return values.reader(partial, gathered)
        element = values.elements(array)
        met = values.compute(
            "met", dtype, layout.size, lambda i: f"tw_shuffle({element(i)}, {1 << bit})"
        )
        text = self.code.text
        return lambda i: f"{text(i % 2)} == {own} ? {element(i // 2)} : {met}[{text(i // 2)}]"

    def in_thread(
        self, held: Sequence[Registers], layout: ThreadLayout, run: Digits
    ) -> list[Registers]:
        code, size = self.code, count(run)
        rest = tuple(x for x in layout.registers if x not in run)
        layout = layout._replace(registers=run + rest)

        def coarser(digits: Digits) -> Digits:
            return tuple(
                x._replace(stride=x.stride // size) if x.dim == self.dim else x for x in digits
            )

        runs = ThreadLayout(coarser(layout.threads), coarser(rest))
        totals, before = self.declare("total", runs.size), self.declare("before", layout.size)

        def up(i: Int) -> str:
            total, element = self.at(totals, i // size), self.read(held, layout, i)
            added = self.combined(total, total, element)
            return f"if ({code.text(i % size)}) {added} else {_copied(total, element)}"

        code.line(code.each(layout.size, up))
        outer = self.before([Registers(array, runs) for array in totals], runs)

        def down(i: Int) -> str:
            last = sym.maximum(0, i - 1)
            own, element = self.at(before, i), self.read(held, layout, last)
            return (
                f"if (!({code.text(i % size)})) {_copied(own, self.read(outer, runs, i // size))} "
                f"else if (!({self.follows(layout, last)})) {_copied(own, element)} "
                f"else {self.combined(own, self.at(before, last), element)}"
            )

        code.line(code.each(layout.size, down))
        return [Registers(array, layout) for array in before]

    def carried(self, held: Sequence[Registers], layout: ThreadLayout) -> list[Registers]:
        """At the top, where `held` are the tile's totals."""
        if not self.carries:
            return [*held]
        values, pairs = self.values, zip(self.carries, self.dtypes, strict=True)
        carries = [
            values.compute("carry", to, layout.size, values.reader(x, layout)) for x, to in pairs
        ]
        self.totals = [*held]

        def statement(i: Int) -> str:
            total = self.read(held, layout, i)
            return (
                f"if ({self.follows(layout, i)}) {self.combined(total, self.at(carries, i), total)}"
            )

        self.code.line(self.code.each(layout.size, statement))
        return [Registers(array, layout) for array in carries]


def _copied(targets: Sequence[str], values: Sequence[str]) -> str:
    return ", ".join(f"{x} = {y}" for x, y in zip(targets, values, strict=True)) + ";"
