"""Writes loops, dispatches and their work as the nodes of `work.py`."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.cost.guards import guarded_part
from tilewright.cost.work import (
    BUFFER,
    LOAD,
    PREPARED,
    RELEASE,
    STORE,
    STRIDED,
    WORKSPACE,
    Dispatch,
    Load,
)
from tilewright.errors import Span
from tilewright.ir import (
    BRANCH,
    LOOP,
    MESH,
    Count,
    DType,
    Function,
    Node,
    Op,
    Region,
    Storage,
    TensorType,
    Value,
    Work,
)
from tilewright.layout import MeshAxis, MeshView, Topology, varying_axes
from tilewright.lower import host
from tilewright.lower.buffers import Buffer, Guard, View
from tilewright.ops.collectives import START, WAIT
from tilewright.sym import Int, Var, VarKind
from tilewright.sym.bounds import known_divisor
from tilewright.sym.sums import Range

_ANY_SIZE = 1 << 62


def _stored(dtype: DType) -> DType:
    """Kernels keep a value of under 8 bits in a byte."""
    return dtype if dtype.bits >= 8 else DType.u8


def _dense(type: TensorType, sizes: Mapping[Var, int]) -> TensorType:
    shape = [sym.substitute(size, sizes) for size in type.stored_shape]
    return TensorType.whole(_stored(type.dtype), shape)


def _bytes(size: Int, storage: Storage = Storage.gmem) -> TensorType:
    return TensorType.whole(DType.u8, (size,), storage)


class WorkWriter:
    """Its methods take expressions in the compiler's variables, and write them in its own."""

    def __init__(
        self,
        function: Function,
        program: host.HostProgram,
        workspace: Int,
        sizes: Mapping[Var, int] = {},
    ) -> None:
        """`sizes` fixes open dimensions."""
        function = replace(function, dims=tuple(var for var in function.dims if var not in sizes))
        self.function, self.status, arguments = function, program.status, program.arguments
        self.launches: list[host.Launch] = []
        """Those whose kernels are being written, innermost first."""
        self.span = function.span
        self.overheads: Mapping[str, float] = {}
        """Those of the work that is being written."""
        self.axes: frozenset[MeshAxis] = frozenset()
        """Those of the present dispatch."""
        self.names: dict[Buffer, str] = {}
        """A buffer is called after the launch that last wrote it, unless it is a parameter."""
        self.branches = {x.span[:2] for x in function.walk() if x.op is BRANCH and x.span}
        """The lines of the user's own."""
        self.nodes: list[Node] = []
        self.bindings: dict[Var, Int] = {**sizes}
        values = (*function.body.params, *function.body.results)
        self.types = {x: _dense(y.type, sizes) for x, y in zip(arguments, values, strict=True)}
        inputs, outputs = arguments[: len(function.params)], arguments[len(function.params) :]
        self.inputs = frozenset(inputs)
        self.params = tuple(Value(self.types[buffer], buffer.name) for buffer in inputs)
        self.contents = ChainMap(dict(zip(inputs, self.params, strict=True)))
        """Each buffer as a value, until it is written: reads of one value are re-reads."""
        self.results = tuple(
            self.params[program.aliases[at]]
            if at in program.aliases
            else self.add(BUFFER, (), self.types[buffer], buffer.name)
            for at, buffer in enumerate(outputs)
        )
        made = (x for launch in host.launches(program.preparation) for x in launch.written)
        self.prepared = {x: self.add(PREPARED, (), _bytes(x.bytes), x.name) for x in made}
        self.contents.update(self.prepared)
        self.workspace = self.add(WORKSPACE, (), _bytes(self.own(workspace)), "workspace")
        targets = (x.target for x in host.walk(program.body) if isinstance(x, host.Wait))
        self.inboxes = {x: self.add(BUFFER, (), _bytes(0), x.name) for x in dict.fromkeys(targets)}
        """What links a `start` to its `wait`."""
        self.levels: tuple[Topology, ...] = ()
        self.private: set[Buffer] = set()
        """The temporaries that stay in one core's cache."""

    def finish(self, topologies: tuple[Topology, ...] = ()) -> Function:
        for value in (self.workspace, *self.prepared.values()):
            self.release(value)
        body = Region(self.params, tuple(self.nodes), self.results)
        return replace(self.function, body=body, topologies=(*self.levels, *topologies))

    def add(
        self, op: Op, operands: Sequence[Value], type: TensorType, name: str = "", **attrs: Any
    ) -> Value:
        if "work" in attrs:
            attrs["overheads"] = self.overheads
        self.nodes.append(node := Node(op, operands, attrs, [type], (), self.span))
        node.result.name = name
        return node.result

    def release(self, value: Value) -> None:
        self.nodes.append(Node(RELEASE, [value], {}, (), (), self.span))

    def own(self, value: Int) -> Int:
        return sym.substitute(value, self.bindings)

    def bind(self, var: Var, value: Int) -> None:
        self.bindings[var] = self.own(value)

    def read_index(self, var: Var) -> None:
        self.bindings[var] = self._from_data(var.name, self.own(var.lo), self.own(var.hi))

    def _from_data(self, name: str, lo: Int, hi: Int) -> Var:
        """Each block may find another value."""
        return Var(name, lo, hi, VarKind.DATA, follows=self.axes)

    def actual(self, thing: Any) -> Any:
        """The buffer or the line that one of the present kernel's stands for."""
        for launch in self.launches:
            thing = launch.own(thing)
        return thing

    def at(self, span: Span | None) -> None:
        self.span = self.actual(span) or self.span

    # Regions.

    def statements(
        self, body: Sequence[host.Statement], describe: Callable[[host.Launch], None]
    ) -> None:
        for statement in body:
            if isinstance(statement, host.Launch):
                self._launch(statement, describe)
            elif isinstance(statement, host.For):
                writes = (x for launch in host.launches(statement.body) for x in launch.written)
                with self.loop(Range(*statement[:4]), writes, breaks=statement.until != 0):
                    self.statements(statement.body, describe)
            elif isinstance(statement, host.If):
                condition, then, otherwise = statement
                for holds, arm in ((condition, then), (1 - condition, otherwise)):
                    with self.when(holds, is_guard=not self.branches):
                        self.statements(arm, describe)
            elif isinstance(statement, host.Read):
                self.read_index(statement.var)
            elif isinstance(statement, host.Start):
                inbox = self.inboxes[statement.target.buffer]
                self.at(statement.span)
                own, sent = statement.collective, self.own(statement.sent)
                self.add(START, [inbox], inbox.type, own.kind.value, collective=own, sent=sent)
            elif isinstance(statement, host.Wait):
                inbox = self.inboxes[statement.target]
                self.nodes.append(Node(WAIT, [inbox], {}, (), (), statement.span))
                self.forget([statement.target])

    def _launch(self, launch: host.Launch, describe: Callable[[host.Launch], None]) -> None:
        outer, pairs = self.bindings, launch.renaming.items()
        self.bindings = outer | {old: self.own(new) for old, new in pairs if isinstance(old, Var)}
        self.at(launch.span)
        self.launches.insert(0, launch)
        describe(launch)
        self.bindings = outer
        del self.launches[0]

    @contextmanager
    def _region(self, op: Op, attrs: Mapping[str, Any], empty_arms: int = 0) -> Iterator[None]:
        outer, span = self.nodes, self.span
        self.nodes, self.contents = [], self.contents.new_child()
        yield
        regions = [Region((), tuple(self.nodes), ()), *[Region((), (), ())] * empty_arms]
        self.nodes, self.contents, self.span = outer, self.contents.parents, span
        outer.append(Node(op, (), attrs, (), regions, span))

    def on_each(self, devices: int) -> AbstractContextManager[None]:
        if devices == 1:
            return nullcontext()
        self.levels = (Topology("gpu", devices),)
        return self._region(MESH, {"mesh": MeshView((MeshAxis.of("rank", "gpu", devices, 1),))})

    @contextmanager
    def loop(
        self, over: Range, writes: Iterable[Buffer] = (), *, breaks: bool = False, **attrs: int
    ) -> Iterator[None]:
        var = over.var
        start, stop, step, lo, hi = map(self.own, (*over[1:], var.lo, var.hi))
        self.bindings[var] = index = Var(
            var.name,
            lo,
            hi,
            VarKind.LOOP,
            multiple_of=known_divisor(var),
            follows=frozenset(varying_axes((start, stop, step))),
        )
        self.forget(writes)
        until = {"until": Var("stop", 0, 1, VarKind.DATA)} if breaks else {}
        with self._region(LOOP, Range(index, start, stop, step)._asdict() | until | attrs):
            yield

    @contextmanager
    def when(self, condition: Int, *, is_guard: bool = True) -> Iterator[None]:
        """A guard is the compiler's own, and no branch of the user's."""
        if (holds := self.own(condition)) == 1:
            yield
            return
        with self._region(BRANCH, {"condition": holds, "is_guard": is_guard}, empty_arms=1):
            yield

    @contextmanager
    def dispatch(
        self, grid: Sequence[Range], blocks: Int, reads: Iterable[Buffer], register_bytes: int = 0
    ) -> Iterator[None]:
        """The present launch. `grid` has a loop for each axis of its `blocks`."""
        (launch,), kernel = self.launches, self.launches[0].kernel
        self.span = launch.span or self.function.span
        temporaries = {*launch.buffers}.difference(self.types) | self.private
        workspace = sum(x.bytes for x in temporaries if x is not self.status and not x.is_constant)
        stored = self.own(
            sum(x.bytes for x in temporaries & launch.written if x is not self.status)
        )
        dispatch = Dispatch(launch, self.own(blocks), self.own(workspace), register_bytes, stored)
        for buffer in reads:
            self._content(buffer)
        axes: list[MeshAxis] = []
        stride: Int = 1
        fixed = [level for level in grid if sym.is_static(self.own(level.trips))]
        for at, level in enumerate(reversed(fixed)):
            size = self.own(level.trips)
            axes.append(MeshAxis.of(f"{level.var.name}{at}", "cta", size, stride))
            self.bind(level.var, level.start + axes[-1] * level.step)
            stride *= size
        mesh = MeshView(tuple(axes[::-1]) or (MeshAxis.of("block", "cta", 1, 1),))
        self.axes = frozenset(axes)
        with (
            self.when(sym.less(0, dispatch.blocks)),
            self._region(MESH, {"mesh": mesh, "dispatch": dispatch}),
            self.loops([level for level in grid if level not in fixed]),
        ):
            shared = self.add(BUFFER, (), _bytes(kernel.shared_bytes, Storage.smem), launch.name)
            yield
            self.release(shared)
        self.forget(kernel.written)
        self.private, self.axes = set(), frozenset()

    @contextmanager
    def loops(self, levels: Sequence[Range]) -> Iterator[None]:
        if not levels:
            yield
            return
        with self.loop(levels[0]), self.loops(levels[1:]):
            yield

    # Work.

    def compute(
        self, op: Op, operands: Sequence[Value], counts: Sequence[Count], name: str = ""
    ) -> Value:
        own = tuple(count._replace(space=self._type(count.space)) for count in counts)
        return self.add(op, operands, own[0].space, name, work=Work(own))

    def load(self, load: Load, sharers: int = 0) -> Value:
        """A value that later ops can wait for. `sharers` blocks make each load together."""
        view, type, guards, copies, is_gather = load
        name, moved = self._name(view.buffer), self._moved(view, type)
        with self._guarded(view, moved, guards) as (view, part):
            reads = (part.padded(part.rank + 1).resized(0, copies, copies),)
            source = [self._elements(view, part, is_gather)] if part.storage is Storage.gmem else []
            loaded = self.add(
                LOAD,
                source,
                replace(part, storage=Storage.umat),
                name,
                work=Work(reads=reads),
                sharers=sharers,
            )
        return loaded if loaded.node is self.nodes[-1] else self.add(BUFFER, (), _bytes(0), name)

    def combine(self, op: Op, waits: Sequence[Value], view: View, type: TensorType) -> Value:
        """What a scatter that adds does before it stores."""
        old = self.load(Load(view, type, is_gather=0 in view.strides))
        return self.compute(op, [*waits, old], [Count.arithmetic(type)])

    def store(
        self, operands: Sequence[Value], view: View, type: TensorType, guards: Sequence[Guard] = ()
    ) -> None:
        with self._guarded(view, self._moved(view, type), guards) as (_, part):
            done = replace(part, storage=Storage.umat)
            if (buffer := self.actual(view.buffer)) not in self.inputs:
                self.names[buffer] = self.launches[0].name
            self.add(STORE, operands, done, self._name(view.buffer), work=Work(writes=(part,)))

    def forget(self, written: Iterable[Buffer]) -> None:
        for buffer in map(self.actual, written):
            for known in self.contents.maps:
                known.pop(buffer, None)

    def _name(self, buffer: Buffer) -> str:
        return self.names.get(own := self.actual(buffer), own.name)

    def _content(self, buffer: Buffer) -> Value:
        if (buffer := self.actual(buffer)) not in self.contents:
            size = self.own(buffer.bytes) if buffer.sizes else _ANY_SIZE
            type = self.types.get(buffer) or _bytes(size)
            self.contents[buffer] = self.add(
                BUFFER, (), replace(type, storage=Storage.umat), self.names.get(buffer, buffer.name)
            )
        return self.contents[buffer]

    def _type(self, type: TensorType) -> TensorType:
        extents = tuple(map(self.own, type.extents))
        shape = (sym.static_bound(self.own(size)) for size in type.shape)
        return TensorType(type.dtype, tuple(shape), extents, Storage.umat)

    def _moved(self, view: View, type: TensorType) -> TensorType:
        storage = Storage.smem if self.actual(view.buffer) in self.private else Storage.gmem
        return replace(self._type(type), dtype=_stored(view.dtype), storage=storage)

    def _elements(self, view: View, type: TensorType, is_gather: bool) -> Value:
        """Each once, though a stride of 0 repeats it."""
        dims = [dim for dim, stride in enumerate(view.strides) if stride != 0 or is_gather]
        strides = tuple(self.own(view.strides[dim]) for dim in dims)
        offset = self._from_data("picked", 0, _ANY_SIZE) if is_gather else self.own(view.offset)
        source, name = self._content(view.buffer), self._name(view.buffer)
        return self.add(STRIDED, [source], type.taking(dims), name, offset=offset, strides=strides)

    @contextmanager
    def _guarded(
        self, view: View, type: TensorType, guards: Sequence[Guard]
    ) -> Iterator[tuple[View, TensorType]]:
        part = guarded_part(type.extents, guards)
        with self.loops(part.loops), self.when(part.exists):
            extents = tuple(map(self.own, part.lengths))
            yield view.shifted(part.firsts), replace(type, extents=extents)
