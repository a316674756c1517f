"""The host program as C.

`tw_entry` takes one array of 64-bit words: the pool's launch function, the number of threads, the
status and a failed check's values; then the address of each argument and of each packed weight,
and each dimension. `tw_prepare` takes the same array, and packs the weights.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright import sym
from tilewright.backends import c_text
from tilewright.backends.cpu import spelling
from tilewright.backends.cpu.body import KernelText, Pointer
from tilewright.backends.cpu.choices import Choices, Chooser, default_choices
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.kernels import Written, write_copy, write_kernels
from tilewright.backends.cpu.matmul.weights import Weights
from tilewright.backends.cpu.pieces import assemble
from tilewright.backends.cpu.prelude import prelude
from tilewright.backends.cpu.tables import tabulated
from tilewright.errors import Span
from tilewright.ir import Node
from tilewright.ir.printer import Namer
from tilewright.lower import host
from tilewright.lower.arena import plan_arena
from tilewright.lower.buffers import Buffer, Frame
from tilewright.lower.nest import Nest
from tilewright.sym import Int, Var

_WIDE = 1 << 40
_POLL = "if (TW_POLL(cx, 64)) return 1;"
"""Each trip of a loop counts as some work, whatever it launches."""


@dataclass(frozen=True)
class Kernel:
    """One dispatch: its function in the source, the user's line, and the ops that it fuses."""

    name: str
    span: Span | None
    summary: str
    boundary: str
    """Why its result is stored, and not fused into what reads it."""
    choices: Choices | None
    steps: tuple[Kernel, ...] = ()
    """For a parallel loop, what each thread runs on its tiles."""


@dataclass(frozen=True)
class CProgram:
    source: str
    kernels: tuple[Kernel, ...]
    checks: tuple[Node, ...]
    """Check number `n` is `checks[n - 1]`."""
    status_words: int
    packed_bytes: tuple[int, ...]
    pieces: tuple[int, ...]
    """The cost of compiling each of its pieces, if it can be compiled in parts."""
    unread: frozenset[int]
    """The arguments that `tw_entry` never touches, such as the weights that were packed."""


def generate(program: host.HostProgram, isa: Isa, choose: Chooser = default_choices) -> CProgram:
    weights = Weights()
    early = [*write_kernels([s.nest for s in program.preparation], isa, choose, None).values()]
    nests = [s.nest for s in host.walk(program.body) if isinstance(s, host.Launch)]
    written = write_kernels(nests, isa, choose, weights)
    made = (launch.nest.out.buffer for launch in program.preparation)
    packed = {buffer: sym.upper_bound(buffer.sizes[0]) for buffer in made if buffer}
    for buffer, packing in weights.packings.items():
        packed[buffer] = packing.bytes
        early.append(write_copy(packing.copy, isa))
    return _Writer(isa, written).program(program, packed, early)


def _as_one(name: str, steps: tuple[Kernel, ...]) -> Kernel:
    ops = dict.fromkeys(op for step in steps for op in step.summary.split(", "))
    chief = next((step for step in reversed(steps) if "matmul" in step.summary), steps[-1])
    return Kernel(name, chief.span, ", ".join(ops), "its threads write it together", None, steps)


def _room(size: int) -> int:
    """As `tw_slot` gives it."""
    return -(-size // 128) * 128 + 384 * (size >= 4096)


def _is_wide(var: Var) -> bool:
    bounds = sym.lower_bound(var), sym.upper_bound(var)
    return var.kind is not sym.VarKind.DIM and max(map(abs, bounds)) > _WIDE


class _Writer:
    def __init__(self, isa: Isa, written: Mapping[Nest, Written]) -> None:
        self.isa, self.written = isa, written
        self.namer = Namer()
        self.declarations: dict[str, str] = {}
        """The C type of each variable that is in scope."""
        self.addresses: dict[str, str] = {}
        """The value of each buffer that the present C function declares."""
        self.functions: dict[str, str] = {}
        self.kernel_names: dict[str, str] = {}
        self.hosts: set[str] = set()
        self.kernels: list[Kernel] = []
        self.checks: list[Node] = []
        self.touched: set[Buffer] = set()

    def name(self, thing: Var | Buffer) -> str:
        return self.namer(thing, c_text.identifier(thing.name)) + "_"

    def declare(self, thing: Var | Buffer, value: str) -> str:
        type = (
            "char *" if isinstance(thing, Buffer) else "tw_wide " if _is_wide(thing) else "int64_t "
        )
        name = self.name(thing)
        again = name in self.declarations
        self.declarations[name] = type
        if isinstance(thing, Buffer):
            self.addresses[name] = f"({value})"
        return f"{'' if again else type}{name} = {value};"

    def number(self, value: Int) -> str:
        if isinstance(value, int):
            return c_text.integer(value)
        suffix = "_wide" * any(map(_is_wide, value.vars))

        def call(function: str, args: Sequence[str]) -> str:
            if function == "positive":
                return f"(int64_t)({args[0]} > 0)"
            return functools.reduce(lambda a, b: f"tw_{function}{suffix}({a}, {b})", args)

        return sym.render(value, self.name, call)

    def address(self, pointer: Pointer) -> str:
        self.touched.add(pointer.buffer)
        base = f"({spelling.stored_type(pointer.dtype)} *){self.name(pointer.buffer)}"
        return base if pointer.offset == 0 else f"{base} + (int64_t)({self.number(pointer.offset)})"

    def program(
        self, program: host.HostProgram, packed: Mapping[Buffer, int], early: Sequence[Written]
    ) -> CProgram:
        """The `early` kernels fill the `packed` buffers, which have these sizes in bytes."""
        checks = [s.require for s in host.walk(program.body) if isinstance(s, host.Check)]
        status_words = 1 + max((len(check.attrs["values"]) for check in checks), default=0)
        inputs: list[Var | Buffer] = [*program.arguments, *packed, *program.dims]
        unpack = ["int64_t *const words = (int64_t *)raw;"]
        for at, thing in enumerate(inputs, 2 + status_words):
            unpack.append(
                self.declare(thing, f"{'(char *)' * isinstance(thing, Buffer)}words[{at}]")
            )
        slots, size = self.frame(program.frame, program.body)
        statements = self.body(program.body)
        unread = frozenset(at for at, x in enumerate(program.arguments) if x not in self.touched)
        context = "tw_context context = {(void *)raw[0], raw[1], raw + 2, TW_QUANTUM, 0};"
        start = [context, "tw_context *const cx = &context;", *unpack]
        entry = [
            *c_text.block(
                c_text.task_header("program"), [*unpack, *slots, *statements, "return 0;"]
            ),
            "",
            *c_text.block(
                "int tw_entry(int64_t *raw)",
                [*start, f"return cx->launch(cx, program, raw, 1, 1, {size});"],
            ),
        ]
        if packed:
            copies = tabulated([[self.dispatch(kernel)[1]] for kernel in early], self.addresses)
            entry += [
                "",
                *c_text.block("int tw_prepare(int64_t *raw)", [*start, *copies, "return 0;"]),
            ]
        code, pieces = assemble(self.functions, self.hosts, "\n".join(entry))
        return CProgram(
            f"{prelude(code, self.isa)}\n\n{code}\n",
            tuple(self.kernels),
            tuple(self.checks),
            status_words,
            tuple(packed.values()),
            pieces,
            unread,
        )

    def frame(self, frame: Frame, body: Sequence[host.Statement]) -> tuple[list[str], str]:
        """The lines that find each temporary in `scratch`, and the size of them all."""
        arena = plan_arena(frame, body, _room)
        lines = [self.declare(buffer, f"scratch + {at}") for buffer, at in arena.offsets.items()]
        end = fixed = c_text.integer(min(arena.fixed_bytes, 1 << 62))
        counts: Counter[str] = Counter()
        for slot in arena.slots:
            lines += [self.declare(buffer, f"scratch + {end}") for buffer in slot]
            largest = sym.maximum(0, *(size for buffer in slot for size in buffer.sizes))
            counts[f"tw_slot({self.number(largest)})"] += 1
            end = " + ".join([fixed, *(c_text.product([str(n), x]) for x, n in counts.items())])
        return lines, end

    def body(self, statements: Sequence[host.Statement]) -> list[str]:
        outer = dict(self.declarations)
        lines: list[str] = []
        for is_straight, run in itertools.groupby(statements, lambda x: not host.blocks(x)):
            each = [*map(self.statement, run)]
            lines += tabulated(each, self.addresses) if is_straight else itertools.chain(*each)
        self.declarations = outer
        return lines

    def statement(self, statement: host.Statement) -> list[str]:
        if isinstance(statement, host.Launch):
            return self.launch(statement)
        if isinstance(statement, host.For):
            return (
                self.parallel(statement, statement.frame)
                if statement.frame
                else self.loop(statement)
            )
        if isinstance(statement, host.If):
            lines = c_text.block(
                f"if ({self.number(statement.condition)})", self.body(statement.then)
            )
            return lines + (
                c_text.block("else", self.body(statement.otherwise)) if statement.otherwise else []
            )
        if isinstance(statement, host.Read):
            buffer, dtype, offset, _ = statement.source
            return [
                self.declare(
                    statement.var,
                    spelling.scalar(dtype, self.address(Pointer(buffer, dtype, offset))),
                )
            ]
        assert isinstance(statement, host.Check)
        attrs = statement.require.attrs
        self.checks.append(statement.require)
        values = ", ".join([*map(self.number, attrs["values"]), "0"])
        failure = (
            f"tw_fail(cx, {len(self.checks)}, {len(attrs['values'])}, (int64_t[]){{{values}}})"
        )
        return [f"if (!({self.number(attrs['condition'])})) return {failure};"]

    def launch(self, launch: host.Launch) -> list[str]:
        kernel = self.written[launch.nest]
        name, line = self.dispatch(kernel)
        self.kernels.append(
            Kernel(name, launch.span, launch.summary, launch.boundary, kernel.choices)
        )
        return [*c_text.comment(launch.span), line]

    def dispatch(self, kernel: Written) -> tuple[str, str]:
        """The name of a kernel's most general variant, and the line that runs the right one."""
        names, calls = zip(*(self.call(v.text, v.stem) for v in kernel.variants), strict=True)
        pairs = zip(kernel.variants[:-1], calls, strict=False)
        earlier = "".join(f"{self.number(v.condition)} ? {call} : " for v, call in pairs)
        return names[-1], f"if ({earlier}{calls[-1]}) return 1;"

    def call(self, kernel: KernelText, stem: str) -> tuple[str, str]:
        """A kernel's name, and the call that launches it."""
        self.functions.update(kernel.helpers)
        name = self.kernel_names.setdefault(kernel.source, f"{stem}{len(self.kernel_names)}")
        self.functions[name] = kernel.source.replace("@", name)
        values = (
            self.address(a) if isinstance(a, Pointer) else self.number(a) for a in kernel.arguments
        )
        return name, f"{name}(cx, &({name}_args){{{', '.join(values)}}})"

    def loop(self, loop: host.For) -> list[str]:
        outer = dict(self.declarations)
        name = self.name(loop.var)
        self.declarations.pop(name, None)
        start, stop, step = map(self.number, (loop.start, loop.stop, loop.step))
        toward = ">" if sym.upper_bound(loop.step) < 0 else "<"
        header = f"for ({self.declare(loop.var, start)} {name} {toward} {stop}; {name} += {step})"
        lines = c_text.block(header, [_POLL, *self.body(loop.body)])
        self.declarations = outer
        return lines

    def parallel(self, loop: host.For, frame: Frame) -> list[str]:
        """The units of a mesh, as a task. Loops that only hold each other count as one."""
        loops = [loop]
        while loop.is_parallel and len(inner := loops[-1].body) == 1:
            if not (isinstance(inner[0], host.For) and inner[0].is_parallel):
                break
            loops.append(inner[0])
        outer, addresses, self.addresses = dict(self.declarations), self.addresses, {}
        slots, size = self.frame(frame, loop.body)
        counts = [f"tw_max(0, {self.number(level.stop)})" for level in loops]
        indices = [
            self.declare(level.var, f"unit / ({c_text.product(counts[at + 1 :])}) % {counts[at]}")
            for at, level in enumerate(loops)
        ]
        first = len(self.kernels)
        trip = [_POLL, *indices, *self.body(loops[-1].body)]
        lines = [
            *slots,
            *c_text.block("for (int64_t unit = begin; unit < end; unit++)", trip),
            "return 0;",
        ]
        self.declarations, self.addresses = outer, addresses
        used = dict.fromkeys(word for word in re.findall(r"\w+", " ".join(lines)) if word in outer)
        name = f"mesh{len(self.functions)}"
        if loop.is_parallel and (steps := tuple(self.kernels[first:])):
            self.kernels[first:] = [_as_one(name, steps)]
        members = " ".join(f"{outer[word]}{word};" for word in used)
        unpack = [f"{outer[word]}{word} = ((const {name}_args *)raw)->{word};" for word in used]
        task = c_text.block(c_text.task_header(name), [*unpack, *lines])
        self.functions[name] = "\n".join([f"typedef struct {{ {members} }} {name}_args;", *task])
        self.hosts.add(name)
        threads = "cx->threads" if loop.is_parallel else "1"
        arguments = (
            f"&({name}_args){{{', '.join(used)}}}, {c_text.product(counts)}, {threads}, {size}"
        )
        return [f"if (cx->launch(cx, {name}, {arguments})) return 1;"]
