"""What every back end needs to form kernels: their sites in a schedule, their names, and one
definition for those that are equal."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from tilewright import sym
from tilewright.errors import Span
from tilewright.ir import REQUIRE, Node, Op, Value
from tilewright.ir.fingerprint import Fingerprint
from tilewright.ir.printer import Namer
from tilewright.lower import host
from tilewright.lower.buffers import Buffer, Frame
from tilewright.lower.contraction import is_plain_matmul
from tilewright.lower.families import generalized
from tilewright.lower.nest import Nest
from tilewright.ops.gather import IndexCheck
from tilewright.schedule.decisions import Decisions, Picker, Site
from tilewright.sym import Int, Var, VarKind

_T = TypeVar("_T")
_RENAMED = Buffer, Var, Span
_ASSIGNED = re.compile(r"\s*(\w+) [-+*/@]?= ")


class Nesting(NamedTuple):
    """The loops around a statement."""

    runs: float = 1.0
    """How often a call runs it, if each loop takes the middle of its range of trips."""
    is_threaded: bool = False
    """One thread runs it, while others run it too."""

    def inside(self, statement: host.Statement) -> Nesting:
        if not isinstance(statement, host.For):
            return self
        runs = self.runs * usual_trips(statement.start, statement.stop, statement.step)
        return Nesting(runs, self.is_threaded or statement.is_parallel)


def usual_trips(start: Int, stop: Int, step: Int) -> float:
    trips = sym.ceildiv(stop - start, step)
    return (max(0, sym.lower_bound(trips)) + max(0, sym.upper_bound(trips))) / 2


def site_identity(nest: Nest) -> Hashable:
    """Equal for nests that share a site. Stored schedules rely on how sites are numbered."""
    numbers = {term: at for at, term in enumerate(nest.terms)}
    terms = tuple((t.op, t.dtype, *map(numbers.get, t.args)) for t in nest.terms)
    accesses = tuple(
        (a.dtype, str(a.strides), len(a.guards), a.buffer and a.buffer.is_constant)
        for a in nest.accesses
    )
    return tuple(map(sym.upper_bound, nest.extents)), nest.reduced, terms, accesses


def show_extents(nest: Nest) -> str:
    return " × ".join(str(sym.upper_bound(extent)) for extent in nest.extents)


def kind_of(nest: Nest, is_product: bool) -> str:
    return "matmul" if is_product else "reduce" if nest.reduced else "map"


def choose(
    decisions: Decisions,
    kind: str,
    subject: Any,
    work: host.Compute | Span | None,
    context: Nesting,
    define: Callable[[Picker], object],
) -> Site:
    """The site of one kernel's choices. `work` is its nest or, for a grid of blocks, its line."""
    identity: Hashable = len(decisions.sites)
    title, span = "a grid of blocks", work.span if isinstance(work, host.Compute) else work
    if isinstance(work, host.Compute):
        identity = site_identity(work.nest), context.is_threaded
        title = f"{work.summary} over {show_extents(work.nest)}"
    title += f", line {span.line}" if span else ""
    site = decisions.site(kind, identity, title, define, subject)
    site.runs += context.runs
    site.span, site.is_threaded = site.span or span, context.is_threaded
    return site


def _node_parts(node: Node) -> Sequence[Any] | None:
    if node.op is REQUIRE and node.span:  # a failed check reports its line
        return node.attrs, *node.span[:3]
    if isinstance(node.op, IndexCheck) and node.span:
        return node.op, node.operands, node.results, node.attrs, *node.span[:3]
    return Fingerprint.PARTS[Node](node)


def _variable_parts(var: Var) -> Sequence[Any] | None:
    return (id(var),) if var.kind is VarKind.DIM else Fingerprint.PARTS[Var](var)


class _Structure(Fingerprint):
    """Ignores the names of values and buffers, and the lines of all but checks."""

    PARTS: ClassVar = {
        Span: lambda span: (),
        Buffer: lambda buffer: (buffer.is_constant,),
        Frame: lambda frame: [(slot, slot.sizes, slot.depth) for slot in frame.slots],
        Op | host.Kernel: lambda thing: (id(thing),),
        host.Launch: lambda launch: (launch.kernel, launch.span, *launch.renaming.values()),
        host.Compute: lambda compute: (compute.nest, compute.span),
        **Fingerprint.PARTS,
        Value: lambda value: (value.type,),
        Node: _node_parts,
        Var: _variable_parts,
    }


class KernelTable:
    """Defines equal kernels once. Two are equal if they differ only in which buffers, variables and
    lines they mention."""

    def __init__(self, program: host.HostProgram, *, offsets: bool) -> None:
        """`offsets` says whether a kernel's text holds the positions that it reads and writes."""
        work = host.walk([*program.preparation, *program.body])
        nests = (statement.nest for statement in work if isinstance(statement, host.Compute))
        self._members = generalized(nests, offsets=offsets)
        self._known: dict[Hashable, tuple[Any, Sequence[object], object]] = {}
        """Each entry keeps its work alive, since its key holds addresses."""
        self._namer = Namer()

    def general(self, compute: host.Compute) -> tuple[host.Compute, Mapping[Var, int]]:
        """In a large family, the work with variables for its varying numbers, and their values."""
        nest, values = self._members.get(compute.nest, (compute.nest, {}))
        return compute._replace(nest=nest), values

    def name(self, span: Span | None, label: str) -> str:
        """A new launch's, which no other has. `label` serves if the line assigns no variable."""
        if assigned := span and _ASSIGNED.match(span.text):
            label = assigned[1]
        return self._namer(object(), f"{span.scope}.{label}" if span and span.scope else label)

    def find(
        self, work: object, define: Callable[[], _T], facts: Mapping[Any, Hashable] = {}
    ) -> tuple[_T, dict[Any, Any]]:
        """What `define` gave for the first work that equals this, and a `Launch.renaming`.
        The definition may depend only on `work`, and on the `facts` of what that mentions."""
        structure = _Structure(work)
        own = [thing for thing in structure.seen if isinstance(thing, _RENAMED)]
        key = (*structure.tokens, *map(facts.get, own))
        if key not in self._known:
            self._known[key] = define(), own, work
        definition, first, _ = self._known[key]
        return definition, dict(zip(first, own, strict=True))


def nest_facts(compute: host.Compute) -> dict[str, Any]:
    """The fields of a `Kernel` whose body is one nest."""
    return {"body": compute, "buffers": compute.nest.buffers, "written": compute.nest.written}


def nest_launch(
    compute: host.Compute,
    name: str,
    values: Mapping[Var, int],
    kernel: host.Kernel,
    renaming: Mapping[Any, Any],
) -> host.Launch:
    """`values` are those that `KernelTable.general` gave."""
    renaming = {first: values.get(own, own) for first, own in renaming.items()}
    return host.Launch(kernel, name, compute.span, compute.summary, compute.boundary, renaming)


def form_kernels(program: host.HostProgram) -> host.HostProgram:
    """For a back end that makes no choices: each nest is a kernel as it stands."""
    table = KernelTable(program, offsets=True)

    def launch(compute: host.Compute, context: Nesting) -> host.Launch:
        found = table.find(compute, lambda: host.Kernel(**nest_facts(compute)))
        label = compute.result or kind_of(compute.nest, is_plain_matmul(compute.nest))
        return nest_launch(compute, table.name(compute.span, label), {}, *found)

    return program._replace(body=as_launches(program.body, Nesting(), table, launch))


def as_launches(
    body: Sequence[host.Statement],
    context: Nesting,
    table: KernelTable,
    launch: Callable[[host.Compute, Nesting], host.Launch],
) -> list[host.Statement]:
    """Each nest becomes its `launch`, and each outermost parallel loop one launch of those."""
    new: list[host.Statement] = []
    for statement in body:
        if isinstance(statement, host.Compute):
            statement = launch(statement, context)
        elif host.blocks(statement):
            inside = functools.partial(
                as_launches, context=context.inside(statement), table=table, launch=launch
            )
            statement = host.with_blocks(statement, inside)
        if isinstance(statement, host.For) and statement.frame and statement.is_parallel:
            statement = _parallel_launch(statement, table)
        new.append(statement)
    return new


def _parallel_launch(loop: host.For, table: KernelTable) -> host.Statement:
    """A parallel loop of launches as one launch, whose blocks are the loop's trips."""
    if not (steps := host.launches(loop.body)):
        return loop

    def define() -> host.Kernel:
        own = set(loop.frame.slots if loop.frame else ())
        touched = (x for each in host.walk(loop.body) for x in host.buffers_of(each))
        return host.Kernel(
            body=loop,
            buffers=tuple(dict.fromkeys(buffer for buffer in touched if buffer not in own)),
            written=frozenset().union(*(step.written for step in steps)) - own,
            blocks=sym.product(sym.maximum(0, level.stop) for level in loop.levels),
        )

    kernel, renaming = table.find(loop, define)
    chief = next((step for step in reversed(steps) if "matmul" in step.summary), steps[-1])
    boundary = "its threads write it together"
    name = table.name(chief.span, "mesh")
    return host.Launch(kernel, name, chief.span, host.joined_summary(*steps), boundary, renaming)
