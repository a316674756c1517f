"""A host program as kernels, and a plan that launches them.

An index that is read from a tensor stays on the device, in the status words, unless the host needs
it to choose what to launch. So most programs never wait for the device, and can run as a graph.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence

from tilewright import sym
from tilewright.backends.cuda import plan
from tilewright.backends.cuda.indices import ASSUMED_MULTIPLE
from tilewright.backends.cuda.kernel import KernelText, SourceLine, write_kernel
from tilewright.backends.cuda.lowering.nest_tiles import NestTiler
from tilewright.backends.cuda.lowering.placed import held_in_memory, held_in_tiles
from tilewright.backends.cuda.lowering.tiles import (
    TAKE,
    Chip,
    Choices,
    TileBuilder,
    TileProgram,
    strided,
)
from tilewright.backends.cuda.prelude import prelude
from tilewright.errors import Span
from tilewright.ir import BRANCH, DType, Node, Region, TensorType
from tilewright.lower import host
from tilewright.lower.buffers import Buffer, View
from tilewright.lower.families import generalized
from tilewright.sym import Int, Var, VarKind

_MOST_BLOCKS = (1 << 31) - 1
_VALUE_WORDS = 8
"""Room for a failed check's number and its values. The gate and the indices follow."""


Chooser = Callable[[host.Statement, Choices], Choices]
"""The choices of one kernel, given those of the whole program."""


def generate(
    program: host.HostProgram, chip: Chip, choices: Choices, choose: Chooser | None = None
) -> plan.Plan:
    return _Planner(program, chip, choices, choose or (lambda _, common: common)).finished()


def _needed_by_host(body: Sequence[host.Statement]) -> set[Var]:
    needed: set[Var] = set()
    for statement in body:
        if isinstance(statement, host.For) and not statement.frame:
            needed |= sym.free_vars(statement[1:4]) | _needed_by_host(statement.body)
        elif isinstance(statement, host.If):
            arms = [*statement.then, *statement.otherwise]
            needed |= sym.free_vars([statement.condition]) | _needed_by_host(arms)
    return needed


class _Planner:
    def __init__(
        self, program: host.HostProgram, chip: Chip, choices: Choices, choose: Chooser
    ) -> None:
        self.choose = choose
        self.program, self.chip, self.choices = program, chip, choices
        self.workspace = {slot: sym.maximum(0, *slot.sizes) for slot in program.frame.slots}
        self.status = Buffer("status")
        self.on_host = _needed_by_host(program.body)
        self.on_device: dict[Var, View] = {}
        self.gate: View | None = None
        """Not 0 once a check between kernels has failed."""
        self.checks: list[Node] = []
        self.source: list[SourceLine] = []
        self.names: dict[str, str] = {}
        self.helpers: set[str] = set()
        nests = (s.nest for s in host.walk(program.body) if isinstance(s, host.Launch))
        self.members = generalized(nests, offsets=True)

    def finished(self) -> plan.Plan:
        program = self.program
        body = self.steps(program.body)
        head = prelude("\n".join(line for line, _ in self.source)).split("\n")
        lines = [*((line, None) for line in head), *self.source]
        capability = self.chip.capability
        return plan.Plan(
            "\n".join(line for line, _ in lines) + "\n",
            f"sm_{capability}{'a' * (capability in (90, 100))}",
            program.arguments,
            program.dims,
            self.workspace,
            body,
            program.aliases,
            self.status,
            _VALUE_WORDS + 1 + len(self.on_device),
            tuple(self.checks),
            {at: span for at, (_, span) in enumerate(lines, 1) if span},
        )

    def number_check(self, node: Node) -> int:
        for at, known in enumerate(self.checks, 1):
            if (known.span, known.attrs["message"]) == (node.span, node.attrs["message"]):
                return at
        self.checks.append(node)
        return len(self.checks)

    def word(self, at: int, dtype: DType) -> View:
        return View(self.status, dtype, (_VALUE_WORDS + at) * 8 // dtype.itemsize, ())

    def stays_on_device(self, statement: host.Statement) -> bool:
        if isinstance(statement, host.Read) and statement.var not in self.on_host:
            word = self.word(1 + len(self.on_device), statement.source.dtype)
            self.on_device.setdefault(statement.var, word)
            return True
        return isinstance(statement, host.Check) and not statement.require.variables.isdisjoint(
            self.on_device
        )

    def steps(self, body: Sequence[host.Statement]) -> list[plan.Step]:
        steps: list[plan.Step] = []
        for on_device, group in itertools.groupby(body, self.stays_on_device):
            if on_device:
                steps += self.scalar_kernel(list(group))
            else:
                steps += (step for statement in group for step in self.step(statement))
        return steps

    def step(self, statement: host.Statement) -> list[plan.Step]:
        if isinstance(statement, host.Launch):
            return self.nest_kernel(statement)
        if isinstance(statement, host.Grid):
            program = held_in_tiles(statement, self.chip, self.choose(statement, self.choices))
            return self.launch(program, "mesh", statement.loop.span, _summary(program.body))
        if isinstance(statement, host.For) and statement.frame:
            choices = self.choose(statement, self.choices)
            program, memory = held_in_memory(statement, self.chip, choices)
            self.workspace.update(memory)
            span = next((node.span for node in program.body.walk() if node.span), None)
            return self.launch(program, "mesh", span, _summary(program.body))
        if isinstance(statement, host.For):
            return [plan.For(*statement[:4], self.steps(statement.body))]
        if isinstance(statement, host.If):
            return [plan.If(statement.condition, *map(self.steps, statement[1:]))]
        return [statement]

    def nest_kernel(self, launch: host.Launch) -> list[plan.Step]:
        b = TileBuilder(self.chip)
        b.span = None if launch.nest in self.members else launch.span  # members share a text
        choices = self.choose(launch, self.choices)
        tiler = NestTiler(b, choices)
        nest, values = self.members.get(launch.nest, (launch.nest, {}))
        tiling = tiler.tiling(nest)
        if sym.upper_bound(tiling.count) < 1:
            return []
        block = Var("block", 0, tiling.count - 1, VarKind.COORDINATE)
        tiler.tile(tiling, block)
        program = TileProgram(block, tiling.count, b.finish(), choices, notes=(str(tiling),))
        stem = "matmul" if launch.nest.matmul else "reduce" if launch.nest.reduced else "map"
        steps = self.launch(program, stem, launch.span, launch.summary, launch.boundary)
        for var, value in values.items():  # a loop of one trip is how a plan gives a value
            steps = [plan.For(var, value, value + 1, 1, steps)]
        return steps

    def scalar_kernel(self, statements: Sequence[host.Statement]) -> list[plan.Step]:
        b = TileBuilder(self.chip)
        tiler, flag = NestTiler(b, self.choices), TensorType.whole(DType.i64, ())
        checks = [s.require for s in statements if isinstance(s, host.Check)]
        b.span = checks[0].span if checks else None
        if checks:
            self.gate = self.word(0, DType.i64)
            b.store(b.fill(1, flag), self.gate, flag)
        for statement in statements:
            tiler.statements([statement])
            if isinstance(statement, host.Read):
                type = TensorType.whole(statement.source.dtype, ())
                b.store(
                    b.load(statement.source._replace(strides=()), type),
                    self.on_device[statement.var],
                    type,
                )
        if self.gate and checks:
            b.store(b.fill(0, flag), self.gate, flag)
        block = Var("block", 0, 0, VarKind.COORDINATE)
        program = TileProgram(block, 1, b.finish(), per_thread=True)
        return self.launch(program, "indices", b.span, "check" if checks else "read an index")

    def on_the_device(self, program: TileProgram) -> TileProgram:
        """Makes a program fetch the indices that it needs, and walk more units than a grid has."""
        count, nodes = program.count, list(program.body.walk())
        needs = sym.free_vars([count]).union(*(node.variables for node in nodes))
        needs -= {node.attrs["var"] for node in nodes if "var" in node.attrs}
        fetched = [var for var in self.on_device if var in needs]
        is_gated = fetched or any(n.op is TAKE or n.attrs.get("view") is self.gate for n in nodes)
        b = TileBuilder(self.chip)
        b.span = next((node.span for node in nodes if node.span), None)
        tiler = NestTiler(b, self.choices)

        def wrapped(fill: Callable[[], None]) -> Region:
            with b.region() as scope:
                fill()
            return scope.close(())

        if sym.free_vars([count]) & {*fetched} or sym.upper_bound(count) > _MOST_BLOCKS:
            blocks = sym.minimum(sym.static_bound(count), 32 * self.chip.units)
            program = strided(program, blocks)

        def run() -> None:
            for var in fetched:
                tiler.read(var, self.on_device[var])
            b.scope.nodes += program.body.nodes

        if self.gate and is_gated:
            failed = Var("failed", 0, 1, VarKind.DATA)
            tiler.read(failed, self.gate)
            b.append(BRANCH, (), {"condition": 1 - failed}, (), [wrapped(run), Region((), (), ())])
        else:
            run()
        return program._replace(body=b.scope.close(()))

    def launch(
        self, program: TileProgram, stem: str, span: Span | None, summary: str, boundary: str = ""
    ) -> list[plan.Step]:
        """Where an open dimension decides the alignment, a second kernel takes the odd sizes."""
        program = self.on_the_device(program)

        def variant(text: KernelText, suffix: str = "") -> list[plan.Step]:
            name = self.define(text, stem + suffix)
            kernel = plan.Kernel(
                name,
                span,
                summary,
                text.threads,
                text.shared_bytes,
                text.notes,
                text.work,
                boundary,
            )
            return [plan.Launch(kernel, text.blocks, text.arguments)]

        usual = write_kernel(program, self.chip, self.status, self.number_check, assumes=True)
        if not usual.assumed:
            return variant(usual)
        odd = write_kernel(program, self.chip, self.status, self.number_check, assumes=False)
        rests: Int = sum(sym.mod(var, ASSUMED_MULTIPLE) for var in usual.assumed)
        return [plan.If(sym.equal(rests, 0), variant(usual), variant(odd, "_unaligned"))]

    def define(self, text: KernelText, stem: str) -> str:
        """Kernels that differ only in their names share one definition."""
        numbers: dict[str, int] = {}
        shape = re.sub(
            r"\b\w+_\b",
            lambda name: f"${numbers.setdefault(name[0], len(numbers))}",
            "\n".join(line for line, _ in text.lines),
        )
        if shape not in self.names:
            self.names[shape] = name = f"{stem}{len(self.names)}"
            (signature, _), *rest = text.lines
            for helper in sorted(text.helpers.keys() - self.helpers):
                self.helpers.add(helper)
                self.source += ((line, None) for line in ["", *text.helpers[helper].split("\n")])
            self.source += [("", None), (signature.replace("@", name), None), *rest]
        return self.names[shape]


def _summary(body: Region) -> str:
    ops = (node.op for node in body.walk() if node.operands and node.results and not node.regions)
    return ", ".join(dict.fromkeys(op.name for op in ops if not op.is_view)) or "copy"
