"""A host program as text, with the user's lines beside it on request."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import Function, Region, print_function
from tilewright.ir.printer import Listing, Namer
from tilewright.lower import host
from tilewright.lower.buffers import Buffer, Frame
from tilewright.lower.nest import CONSTANT, Access, Nest


def print_host(
    program: host.HostProgram, *, with_source: bool = False, with_kernels: bool = True
) -> str:
    """Its buffers and statements, then each kernel that it launches."""
    printer = _Printer(with_source)
    printer.program(program)
    for launch in printer.firsts if with_kernels else ():
        printer.kernel(launch)
    return str(printer.out)


class _Printer:
    def __init__(self, with_source: bool) -> None:
        self.out, self.with_source = Listing(with_source), with_source
        self.namer = Namer()
        self.firsts: list[host.Launch] = []
        """The first launch of each kernel."""
        self.names: dict[host.Kernel, str] = {}

    def name(self, buffer: Buffer) -> str:
        return self.namer(buffer, buffer.name)

    def program(self, program: host.HostProgram) -> None:
        self.out.add(0, f"host({', '.join(map(self.name, program.arguments))}):")
        self.frame(program.frame, 1)
        for result, parameter in program.aliases.items():
            self.out.add(1, f"result {result} is left in {self.name(program.arguments[parameter])}")
        if program.preparation:
            self.out.add(1, "before the first call:")
            self.body(program.preparation, 2)
        self.body(program.body, 1)

    def frame(self, frame: Frame | None, depth: int) -> None:
        for slot in frame.slots if frame else ():
            self.out.add(depth, f"temporary {self.name(slot)}: {slot.bytes} bytes")

    def kernel(self, launch: host.Launch) -> None:
        kernel = launch.kernel
        self.out.add(0, f"kernel {launch.name}:")
        for note in (*kernel.notes, *filter(None, [kernel.choices])):
            self.out.add(1, f"# {note}")
        if isinstance(kernel.body, Region):
            self.region(kernel.body, 1)
        else:
            self.body([kernel.body], 1)

    def region(self, region: Region, depth: int) -> None:
        text = print_function(Function("", (), region), with_source=self.with_source)
        self.out.lines += ("  " * (depth - 1) + line for line in text.splitlines()[1:-1])

    def body(self, body: Sequence[host.Statement], depth: int) -> None:
        for statement in body:
            self.statement(statement, depth)

    def statement(self, statement: host.Statement, depth: int) -> None:
        add = self.out.add
        if isinstance(statement, host.Launch):
            kernel = statement.kernel
            if kernel not in self.names:
                self.firsts.append(statement)
            first = self.names.setdefault(kernel, statement.name)
            shared = f" as {first}" * (first != statement.name)
            add(depth, kernel.call(statement, self.name) + shared, statement.span)
        elif isinstance(statement, host.Compute):
            self.nest(statement, depth)
        elif isinstance(statement, host.Grid):
            views = (statement.inputs.values(), statement.outputs)
            reads, writes = (", ".join(self.name(view.buffer) for view in x) for x in views)
            add(depth, f"grid({reads}) -> ({writes}):")
            self.region(Region((), (statement.loop,), ()), depth + 1)
        elif isinstance(statement, host.For):
            var, start, stop, step = statement[:4]
            kind = "parallel " * statement.is_parallel
            until = f" until {statement.until}" * (statement.until != 0)
            add(depth, f"{kind}for {var} in range({start}, {stop}, {step}){until}:")
            self.frame(statement.frame, depth + 1)
            self.body(statement.body, depth + 1)
        elif isinstance(statement, host.If):
            add(depth, f"if {statement.condition}:")
            self.body(statement.then, depth + 1)
            if statement.otherwise:
                add(depth, "else:")
                self.body(statement.otherwise, depth + 1)
        elif isinstance(statement, host.Read):
            source = f"{self.name(statement.source.buffer)}[{statement.source.offset}]"
            add(depth, f"{statement.var} = {source}  # the host waits for it")
        elif isinstance(statement, host.Start):
            ends = statement.source, statement.target
            source, target = (f"{self.name(view.buffer)}[{view.offset}:]" for view in ends)
            add(depth, f"start {statement.collective}: {source} -> {target}", statement.span)
        elif isinstance(statement, host.Print):
            add(depth, f"print {statement.node.attrs['message']!r}", statement.node.span)
        elif isinstance(statement, host.Wait):
            add(depth, f"wait for {self.name(statement.target)}", statement.span)
        else:
            add(depth, f"require {statement.require.attrs['condition']}", statement.require.span)

    def nest(self, compute: host.Compute, depth: int) -> None:
        nest: Nest = compute.nest
        loops = (
            f"{'reduce ' * (at in nest.reduced)}i{at} < {n}" for at, n in enumerate(nest.extents)
        )
        parts = f" in {nest.parts} parts" * (nest.parts != 0)
        self.out.add(depth, f"compute [{', '.join(loops)}]{parts}:", compute.span)
        numbers = {term: f"%{at}" for at, term in enumerate(nest.terms)}
        for term, number in numbers.items():
            operands = [numbers[arg] for arg in term.args]
            operands += [self.access(term.access)] if term.access else []
            operands += [str(term.value)] * (term.op is CONSTANT)
            self.out.add(
                depth + 1, f"{number}: {term.dtype} = {term.op.name}({', '.join(operands)})"
            )
        how = f"  # {nest.scatter}" if nest.scatter else ""
        self.out.add(depth + 1, f"{self.access(nest.out)} = {numbers[nest.root]}{how}")

    def access(self, access: Access) -> str:
        terms = [str(access.offset)] * (access.offset != 0)
        terms += (
            f"i{at}" if step == 1 else f"i{at} * ({step})"
            for at, step in enumerate(access.strides)
            if step not in (None, 0)
        )
        terms += (f"({self.access(j.counter)}) // {j.period} * ({j.stride})" for j in access.jumps)
        index = " + ".join(terms) or "0"
        guards = (f" if 0 <= {self.access(at)} < {limit}" for at, limit in access.guards)
        return (f"{self.name(access.buffer)}[{index}]" if access.buffer else index) + "".join(
            guards
        )
