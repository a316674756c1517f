"""The host program: work on buffers, collectives between devices, and the control flow around them.

Bufferization leaves the work as `Compute` and `Grid` statements, which later passes reshape. The
last pass of a back end turns each into the `Launch` of a kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tilewright import sym
from tilewright.errors import Span
from tilewright.ir import Node, Value
from tilewright.ir.nodes import Doubts
from tilewright.lower.buffers import Buffer, Frame, View
from tilewright.lower.nest import Nest
from tilewright.ops.collectives import Collective
from tilewright.sym import Int, Var

_T = TypeVar("_T")


class Compute(NamedTuple):
    """One loop nest."""

    nest: Nest
    span: Span | None
    summary: str
    """The ops that it fuses."""
    boundary: str = ""
    """Why its result is stored, and not fused into what reads it."""
    result: str = ""
    """The user's name for what it computes."""


class Grid(NamedTuple):
    """A parallel loop that is marked `tiles`: each trip holds its values, and needs no buffers."""

    loop: Node
    inputs: Mapping[Value, View]
    outputs: Sequence[View]


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel:
    """Code that is generated once, however many launches run it. A back end may add fields.

    It mentions the buffers, variables and lines of its first launch.
    """

    body: Any = field(default=None, repr=False)
    """A `Compute`, a parallel `For` of launches, or a form of the back end's own."""
    buffers: tuple[Buffer, ...] = ()
    written: frozenset[Buffer] = frozenset()
    choices: Any = None
    blocks: Int = 1
    """Nothing runs unless this is above 0."""
    threads: int = 0
    """Those of a block, or 0 where a block is one thread's work."""
    shared_bytes: int = 0
    stages: int = 1
    ahead_bytes: int | None = None
    """If it may start before the kernel ahead has ended, what each block fetches meanwhile."""
    notes: tuple[str, ...] = ()
    """What was chosen for it, and why: tiles, instructions, stages."""

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has what it takes to run the kernel, and leaves out the compiler's forms."""
        return {x.name: getattr(self, x.name) if x.repr else None for x in fields(self)}

    def call(self, launch: Launch, name: Callable[[Buffer], str]) -> str:
        """A launch of it, as text."""
        return f"{launch.name}({', '.join(map(name, launch.buffers))})"


class Launch(NamedTuple):
    kernel: Kernel
    name: str
    """After the user's modules, functions and variables, as in `layers.3.mlp.hidden`."""
    span: Span | None
    summary: str
    boundary: str = ""
    renaming: Mapping[Any, Any] = {}
    """This launch's buffers, variables and lines, by those that the kernel mentions. A number may
    stand for a variable."""

    def own(self, thing: _T) -> _T:
        """Something that the kernel mentions, or a tuple of such, as this launch has it."""
        return _renamed(thing, self.renaming) if self.renaming else thing

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.own(self.kernel.buffers)

    @property
    def written(self) -> frozenset[Buffer]:
        return frozenset(map(self.own, self.kernel.written))

    @property
    def blocks(self) -> Int:
        return self.own(self.kernel.blocks)

    @property
    def threads(self) -> int:
        return self.kernel.threads

    @property
    def shared_bytes(self) -> int:
        return self.kernel.shared_bytes

    @property
    def notes(self) -> tuple[str, ...]:
        return self.kernel.notes

    @property
    def choices(self) -> Any:
        return self.kernel.choices

    @property
    def steps(self) -> tuple[Launch, ...]:
        """For a parallel loop, what each thread runs on its tiles."""
        body = self.kernel.body
        return launches(body.body) if isinstance(body, For) else ()


def _renamed(thing: Any, names: Mapping[Any, Any]) -> Any:
    if isinstance(thing, Buffer | Span):
        return names.get(thing, thing)
    if isinstance(thing, sym.Sym):
        return sym.substitute(thing, {var: names[var] for var in thing.vars if var in names})
    if isinstance(thing, tuple):
        return getattr(thing, "_make", tuple)(_renamed(item, names) for item in thing)
    return thing


class For(NamedTuple):
    var: Var
    start: Int
    stop: Int
    step: Int
    body: list[Statement]
    is_parallel: bool = False
    frame: Frame | None = None
    """The outermost parallel loop gives each thread temporaries of its own."""
    until: Int = 0
    """A trip after which this is 1 is the last. It may use what the body reads."""

    @property
    def levels(self) -> list[For]:
        """It, and the parallel loops inside it that hold nothing but each other."""
        inner = self.body[0] if len(self.body) == 1 else None
        return [self, *(inner.levels if isinstance(inner, For) and inner.is_parallel else ())]


class If(NamedTuple):
    condition: Int
    then: list[Statement]
    otherwise: list[Statement]


class Read(NamedTuple):
    """Binds a variable to a scalar in memory. On a GPU, the host waits for it."""

    var: Var
    source: View


class Check(NamedTuple):
    require: Node


class Print(NamedTuple):
    node: Node


class Start(NamedTuple):
    """Begins a collective. Until its `Wait`, nothing writes its source or touches its target."""

    collective: Collective
    source: View
    target: View
    """The wanted box."""
    values: tuple[Int, ...]
    """Those of the collective's variables."""
    sent: Int
    """The bytes that this rank sends."""
    span: Span | None

    @property
    def variables(self) -> frozenset[Var]:
        return sym.free_vars([self.source, self.target, self.values])


class Wait(NamedTuple):
    """Ends the collective that writes `target`, if one is under way."""

    target: Buffer
    source: Buffer
    span: Span | None


Statement: TypeAlias = Compute | Grid | Launch | For | If | Read | Check | Print | Start | Wait


class HostProgram(NamedTuple):
    arguments: tuple[Buffer, ...]
    """One per parameter, then one per result."""
    dims: tuple[Var, ...]
    frame: Frame
    body: list[Statement]
    aliases: Mapping[int, int]
    """Each result that is left in the memory of a donated parameter, and that parameter."""
    preparation: Sequence[Statement] = ()
    """Work to do before the first call. Each fills a new buffer from bound weights alone."""
    status: Buffer | None = None
    """If kernels cannot return a failure: 64-bit words that start each call as zeros. A kernel that
    fails a check leaves its number in word 0, and the values for its message in the words after."""
    checks: tuple[Node, ...] = ()
    """Check number `n` of `status` is `checks[n - 1]`."""
    doubts: Doubts = Doubts({}, {})


def blocks(statement: Statement) -> list[list[Statement]]:
    if isinstance(statement, If):
        return [statement.then, statement.otherwise]
    return [statement.body] if isinstance(statement, For) else []


def with_blocks(
    statement: Statement, change: Callable[[list[Statement]], list[Statement]]
) -> Statement:
    if isinstance(statement, If):
        return statement._replace(
            then=change(statement.then), otherwise=change(statement.otherwise)
        )
    return (
        statement._replace(body=change(statement.body)) if isinstance(statement, For) else statement
    )


def with_host_blocks(
    statement: Statement, change: Callable[[list[Statement]], list[Statement]]
) -> Statement:
    """As `with_blocks`, but a loop with a frame is one kernel, and stays as it is."""
    is_kernel = isinstance(statement, For) and statement.frame
    return statement if is_kernel else with_blocks(statement, change)


def with_computes(
    program: HostProgram, change: Callable[[Compute, Frame], Sequence[Statement]]
) -> HostProgram:
    """Replaces each nest outside the parallel loops. `change` may reserve temporaries."""
    frame = replace(program.frame, slots=[*program.frame.slots])

    def changed(body: list[Statement]) -> list[Statement]:
        new: list[Statement] = []
        for statement in body:
            if isinstance(statement, Compute):
                new += change(statement, frame)
            else:
                new.append(with_host_blocks(statement, changed))
        return new

    return program._replace(frame=frame, body=changed(program.body))


def joined_summary(*computes: Compute | Launch) -> str:
    return ", ".join(dict.fromkeys(op for x in computes for op in x.summary.split(", ")))


def use_counts(body: Sequence[Statement]) -> Counter[Buffer]:
    """How many statements, at any depth, touch each buffer."""
    return Counter(buffer for statement in walk(body) for buffer in {*buffers_of(statement)})


def without_slots(program: HostProgram, gone: Container[Buffer]) -> HostProgram:
    slots = [slot for slot in program.frame.slots if slot not in gone]
    return program._replace(frame=replace(program.frame, slots=slots))


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        for block in blocks(statement):
            yield from walk(block)


def launches(body: Sequence[Statement]) -> tuple[Launch, ...]:
    return tuple(statement for statement in walk(body) if isinstance(statement, Launch))


def communication(body: Sequence[Statement]) -> list[Start | Wait]:
    return [statement for statement in walk(body) if isinstance(statement, Start | Wait)]


def buffers_of(statement: Statement) -> Sequence[Buffer]:
    """Those that it reads or writes itself, apart from the statements inside it."""
    if isinstance(statement, Compute):
        return statement.nest.buffers
    if isinstance(statement, Grid):
        return [view.buffer for view in (*statement.inputs.values(), *statement.outputs)]
    if isinstance(statement, Launch):
        return statement.buffers
    if isinstance(statement, Start):
        return statement.source.buffer, statement.target.buffer
    if isinstance(statement, Wait):
        return statement.source, statement.target
    return [statement.source.buffer] if isinstance(statement, Read) else []


def written_by(statement: Statement) -> frozenset[Buffer]:
    """Likewise, those that it writes."""
    if isinstance(statement, Grid):
        return frozenset(view.buffer for view in statement.outputs)
    if isinstance(statement, Start | Wait):
        return frozenset(buffers_of(statement)[1:])
    if isinstance(statement, Compute):
        return statement.nest.written
    return statement.written if isinstance(statement, Launch) else frozenset()


def with_buffers(statement: Statement, changes: Mapping[Any, Buffer]) -> Statement:
    """Not for the statements inside it."""
    if changes.keys().isdisjoint(buffers_of(statement)):
        return statement
    if isinstance(statement, Launch):
        own = {x: changes.get(statement.own(x), statement.own(x)) for x in statement.kernel.buffers}
        return statement._replace(renaming={**statement.renaming, **own})
    if isinstance(statement, Compute):
        nest = statement.nest.with_accesses(
            lambda x: x._replace(buffer=changes.get(x.buffer, x.buffer))
        )
        return statement._replace(nest=nest)
    if isinstance(statement, Grid):
        inputs = {value: _renamed(view, changes) for value, view in statement.inputs.items()}
        return Grid(statement.loop, inputs, [_renamed(view, changes) for view in statement.outputs])
    fields = [name for name in ("source", "target") if name in statement._fields]
    return statement._replace(**{x: _renamed(getattr(statement, x), changes) for x in fields})
