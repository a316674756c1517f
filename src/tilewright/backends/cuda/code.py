"""A kernel's statements, each with the memory that it touches."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tilewright import sym
from tilewright.backends.cuda.architectures import WARPGROUP
from tilewright.backends.cuda.indices import TYPES, Indices, bits_of
from tilewright.backends.cuda.load_log import LoadLog
from tilewright.backends.cuda.lowering.tiles import Choices
from tilewright.backends.cuda.program import TensorMap
from tilewright.errors import Span
from tilewright.ir import Node
from tilewright.layout.threads import Digits, ThreadLayout, coordinate, weighted
from tilewright.lower.buffers import Buffer
from tilewright.sym import Int, Var
from tilewright.sym.bounds import known_divisor
from tilewright.sym.sums import Range


class Unsuitable(Exception):
    """Why a kernel cannot have TMA, tensor memory or block scales for some of its work."""


class Refusal(NamedTuple):
    """A kernel's note that it goes without TMA, an instruction or block scales, and why."""

    feature: str
    reason: str
    tile: str = ""
    """The one that it concerns, if any."""

    def __str__(self) -> str:
        return f"no {self.feature}{f' for `{self.tile}`' * bool(self.tile)}: {self.reason}"


@dataclass(eq=False)
class Line:
    text: str
    span: Span | None = None
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()
    is_async: bool = False
    """Its writes land only by the next wait."""
    is_final: bool = False
    """What follows needs no barrier on account of its writes."""
    is_barrier: bool = False
    needs_barrier: bool = False
    """Earlier writes to shared memory must be complete and visible before it."""


@dataclass(eq=False)
class Compound:
    """Statements in braces."""

    header: str
    span: Span | None = None
    repeats: bool = False
    only_reads: bool = False
    """It surely runs, and writes no memory."""
    body: list[CudaStatement] = field(default_factory=list)


CudaStatement: TypeAlias = Line | Compound


def lines_of(body: Iterable[CudaStatement]) -> Iterator[Line]:
    for statement in body:
        if isinstance(statement, Line):
            yield statement
        else:
            yield from lines_of(statement.body)


class Status:
    """The words in which a kernel leaves a failed check's number, and the checks by that number."""

    def __init__(self) -> None:
        self.buffer = Buffer("status")
        self.checks: dict[object, Node] = {}

    def number(self, check: Node) -> int:
        key = (str(check.span), check.attrs["message"])
        self.checks.setdefault(key, check)
        return [*self.checks].index(key) + 1


class KernelCode:
    """A kernel under construction."""

    def __init__(self, threads: int, indices: Indices, choices: Choices) -> None:
        self.threads = threads
        self.choices = choices
        self.indices = indices
        self.text = indices.text
        self.tid: Int = indices.own("tid", threads - 1) if threads > 1 else 0
        self.thread_values: dict[Int, Var] = {}
        """What depends on the thread alone, and so is computed once, at the top."""
        self.body: list[CudaStatement] = []
        self.span: Span | None = None
        self.known: ChainMap[Hashable, Any] = ChainMap()
        """What the statements so far have put in scope."""
        self.buffer_names: dict[Buffer, str] = {}
        self.loads = LoadLog()
        self.tensor_maps: dict[TensorMap, str] = {}
        self.helpers: dict[str, str] = {}
        """Functions that were written for this kernel, by name."""
        self.warpgroup = indices.own("warpgroup", max(0, threads // WARPGROUP - 1))
        self.barrier = "__syncthreads();"
        self.publishes = False
        """A barrier shows the threads' writes to TMA and to tensor cores too."""

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.buffer_names:
            self.buffer_names[buffer] = self.indices.fresh(buffer.name)
        return self.buffer_names[buffer]

    def tensor_map(self, map: TensorMap) -> str:
        if map not in self.tensor_maps:
            self.tensor_maps[map] = self.indices.fresh(map.buffer.name + "_map")
        return self.tensor_maps[map]

    def loop_header(self, loop: Node) -> str:
        var, start, stop, step = Range.of(loop.attrs)
        first, last, stride = map(self.text, (start, stop, step))
        name, toward = self.indices.local(var), ">" if sym.upper_bound(step) < 0 else "<"
        type = TYPES[bits_of(start, stop, var + step)]
        return (
            f"TW_ROLLED for ({type} {name} = {first}; {name} {toward} {last}; {name} += {stride})"
        )

    def arm_header(self, branch: Node, arm: int) -> str:
        condition = self.text(branch.attrs["condition"])
        return f"if (!({condition}))" if arm else f"if ({condition})"

    def line(
        self, text: str, reads: Iterable[Buffer] = (), writes: Iterable[Buffer] = (), **flags: bool
    ) -> None:
        self.body.append(Line(text, self.span, frozenset(reads), frozenset(writes), **flags))

    @contextmanager
    def block(self, header: str, **flags: bool) -> Iterator[None]:
        outer, block = self.body, Compound(header, self.span, body=[], **flags)
        outer.append(block)
        self.body = block.body
        with self.scope():
            yield
        self.body = outer

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What becomes known inside is forgotten after it."""
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def each(self, count: int, statement: Callable[[Int], str], name: str = "i") -> str:
        """A loop that the compiler unrolls, so that it can index registers."""
        if count == 1:
            return statement(0)
        return f"TW_EACH({name}, {count}) {statement(self.indices.own(name, count - 1))}"

    def bind(self, var: Var, value: str) -> None:
        is_declared = var in self.known.maps[0]
        self.known[var] = True
        declaration = "" if is_declared else TYPES[bits_of(var)] + " "
        self.line(f"{declaration}{self.indices.local(var)} = {value};")

    def of_thread(self, value: Int) -> Int:
        """A function of `tid`, as a variable."""
        if isinstance(value, int | Var):
            return value
        if value not in self.thread_values:
            name, most = f"t{len(self.thread_values)}", sym.upper_bound(value)
            self.thread_values[value] = self.indices.own(name, most, known_divisor(value))
        return self.thread_values[value]

    def position(self, layout: ThreadLayout, register: Int, dim: int) -> Int:
        """The coordinate of the element in one of this thread's registers."""
        own = self.of_thread(coordinate(layout.threads, self.tid, dim))
        return own + coordinate(layout.registers, register, dim)

    def owns(self, threads: Digits) -> list[str]:
        """The test that picks one thread of those that hold copies."""
        copy = weighted(threads, self.tid, lambda digit: int(digit.dim is None))
        return [f"{self.text(self.of_thread(copy))} == 0"] * (copy != 0)
