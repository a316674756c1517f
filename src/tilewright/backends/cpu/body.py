"""Writes the statements of one kernel: its loops, and each term in the outermost loop it can be."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright import sym
from tilewright.backends import c_text
from tilewright.backends.cpu import spelling
from tilewright.backends.cpu.indices import Beyond, Within
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.loads import (
    guarded_load,
    is_constant,
    lane_range,
    load,
    shared_indices,
)
from tilewright.ir import DType, Node, Op
from tilewright.lower.buffers import Buffer
from tilewright.lower.intervals import bounds, is_below
from tilewright.lower.nest import CONSTANT, INDEX, LOAD, ROUNDED, Access, Jump, Nest, Store, Term
from tilewright.ops import elementwise as ew
from tilewright.ops.bits import NIBBLE
from tilewright.sym import Int

FULL = "TW_LANES"
_MOST_POINTERS = 5
_ON_ELEMENTS: dict[Op, str] = {ew.ADD: " + ", ew.SUB: " - ", ew.MUL: " * ", ew.CAST: " "}


class Pointer(NamedTuple):
    buffer: Buffer
    dtype: DType
    offset: Int


class _Size(int):
    """An argument of its own, whatever other has its value."""

    __hash__, __eq__ = object.__hash__, object.__eq__


class KernelText(NamedTuple):
    """A kernel's C, in which `@` stands for its name. It mentions no buffer and no variable, so
    kernels that differ only in those share one text."""

    source: str
    arguments: Sequence[Pointer | Int | Node]
    """The values of the fields of `@_args`. A check stands for its number."""
    helpers: Mapping[str, str]
    """The functions that it shares with other kernels."""
    unmet: Mapping[str, str] = {}
    """The choices that it could not honour, by their names in a schedule, and why."""


@dataclass
class _Scope:
    indices: Mapping[int, str]
    lanes: str
    lines: list[str] = field(default_factory=list)
    values: dict[Term, str] = field(default_factory=dict)


class Body:
    def __init__(self, nest: Nest, isa: Isa, vector_axis: int) -> None:
        self.nest = nest
        self.isa = isa
        self.vector_axis = vector_axis
        self.overrides: dict[Term, Callable[[], str]] = {}
        """Terms that are not computed where they are used, and how to fetch each."""
        self.helpers: dict[str, str] = {}
        self.unmet: dict[str, str] = {}
        self.streamed: list[Access] = []
        """The stores that go around the caches if the C variable `streams` says so."""
        self.takes_sizes = False
        """Its numbers are arguments, so that one text serves kernels of many sizes."""
        places = Counter(Pointer(x.buffer, x.dtype, x.offset) for x in nest.accesses if x.buffer)
        counts = Counter(place[:2] for place in places)
        self._bases = {place[:2]: place for place in places if counts[place[:2]] > _MOST_POINTERS}
        """A buffer that is read or written at many places is one argument."""
        self._scopes = [_Scope({}, FULL)]
        self._arguments: dict[Pointer | Int | Node, str] = {}
        self._uses = Counter(arg for term in nest.terms for arg in term.args)
        self._names = 0

    @contextmanager
    def units(self, axes: Sequence[int], **more: str) -> Iterator[None]:
        """The loop over a task's units. Their digits are the loops `axes`, slowest first, then the
        C variables in `more`, each with its range."""
        indices = {axis: f"i{axis}" for axis in axes}
        counts = {name: self.extent(axis) for axis, name in indices.items()} | more
        below: list[str] = []
        advance = ""
        for digit, count in reversed([*counts.items()]):
            is_top = len(below) == len(counts) - 1
            start = f"begin / ({c_text.product(below)})" if below else "begin"
            self.add(f"int64_t {digit} = {start}{'' if is_top else f' % {count}'};")
            advance += f"{digit}++" if is_top else f"++{digit} < {count} ? 0 : ({digit} = 0, "
            below.append(count)
        advance = ", " * bool(counts) + advance + ")" * (len(counts) - 1)
        with self.block(f"for (int64_t unit = begin; unit < end; unit++{advance})", indices):
            yield

    def number(self, value: Int) -> str:
        if isinstance(value, int) and self.takes_sizes and abs(value) > 2:
            value = _Size(value)
        elif isinstance(value, int):
            return c_text.integer(value)
        return self._arguments.setdefault(value, f"n{len(self._arguments)}")

    def extent(self, axis: int) -> str:
        return self.number(self.nest.extents[axis])

    def points(self, axes: Iterable[int], type: str = "int64_t") -> str:
        return c_text.product(f"({type}){self.extent(axis)}" for axis in axes)

    def pointer(self, access: Access) -> str:
        assert access.buffer is not None
        key = Pointer(access.buffer, access.dtype, access.offset)
        first = self._bases.get(key[:2], key)
        if isinstance(further := key.offset - first.offset, int) and further:
            return f"{self.pointer(access._replace(offset=first.offset))} + {self.number(further)}"
        return self._arguments.setdefault(key, f"p{len(self._arguments)}")

    def name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def add(self, *lines: str) -> None:
        self._scopes[-1].lines += lines

    def begin_with(self, *lines: str) -> None:
        self._scopes[0].lines[:0] = lines

    @contextmanager
    def along(self, axis: int) -> Iterator[None]:
        """Lets vectors run along another loop, which must be entered inside."""
        outer, self.vector_axis = self.vector_axis, axis
        yield
        self.vector_axis = outer

    @contextmanager
    def block(
        self, header: str = "", indices: Mapping[int, str] | None = None, lanes: str | None = None
    ) -> Iterator[None]:
        """`indices` are the loops that it enters; `lanes`, how many the vector has there."""
        self._scopes.append(_Scope(indices or {}, lanes or self.lanes))
        yield
        inner = self._scopes.pop()
        self.add(*c_text.block(header, inner.lines))

    def interleave(self, indices: Sequence[Mapping[int, str]], emit: Callable[[int], None]) -> None:
        """Runs `emit` for a whole vector at each of the indices, and lets their statements take
        turns. It may open no block."""
        lines = []
        for way, own in enumerate(indices):
            self._scopes.append(_Scope(own, FULL))
            emit(way)
            lines.append(self._scopes.pop().lines)
        self.add(*(line for turn in itertools.zip_longest(*lines) for line in turn if line))

    @property
    def lanes(self) -> str:
        return self._scopes[-1].lanes

    def index(self, axis: int) -> str:
        return next(s.indices[axis] for s in reversed(self._scopes) if axis in s.indices)

    def position(self, access: Access, at: Mapping[int, str] | None = None) -> str:
        """Where the first lane is, at the present indices or those of `at`."""
        parts = [self.pointer(access) if access.buffer else self.number(access.offset)]
        for axis, stride in enumerate(access.strides):
            if stride is not None and stride != 0:
                index = at[axis] if at and axis in at else self.index(axis)
                parts.append(c_text.product([index, self.number(stride)]))
        parts += [f"{self._count(j, at or {})} * {self.number(j.stride)}" for j in access.jumps]
        return " + ".join(parts)

    def address(self, load: Term, at: Mapping[int, str] | None = None) -> str:
        """As `position`, moved by the load's index if it has one."""
        assert load.access is not None
        pitch = 0 if isinstance(load.value, float) else load.value  # a float is a fill
        moves = (f"{self.element(index)} * {self.number(pitch)}" for index in load.args)
        return " + ".join([self.position(load.access, at), *moves])

    def ahead(self, access: Access, at: Mapping[int, str]) -> str:
        """What to prefetch for a matmul's operand, which an index may pick from a stack."""
        load = next(term for term in self.nest.terms if term.access is access)
        is_whole = all(self.vector_axis not in self.nest.axes[index] for index in load.args)
        return self.address(load, at) if is_whole else self.position(access, at)

    def _count(self, jump: Jump, at: Mapping[int, str]) -> str:
        """Neighbouring vectors share one division, so that their addresses share a register."""
        axis, *others = jump.counter.axes
        index, further = at.get(axis) or self.index(axis), 0
        is_plain = not others and (jump.counter.offset, jump.counter.step(axis)) == (0, 1)
        if is_plain and isinstance(index, Beyond) and index.nests_with(jump.period):
            at, further = {**at, axis: index.base}, index.offset // jump.size
        period = jump.period if isinstance(jump.period, int) else self.number(jump.period)
        return f"((int64_t)((uint64_t)({self.position(jump.counter, at)}) / {period}) + {further})"

    def value(self, term: Term) -> str:
        """The name of a vector that holds the term."""
        axes = self.nest.axes[term]
        inward = self._scopes[1:]  # nothing leaves the loop over a task's units
        scope = next((s for s in reversed(inward) if not axes.isdisjoint(s.indices)), inward[0])
        if term not in scope.values:
            expression = self.overrides[term]() if term in self.overrides else self.compute(term)
            scope.values[term] = name = self.name("v")
            scope.lines.append(f"const {spelling.vector_type(term.dtype)} {name} = {expression};")
        return scope.values[term]

    def element(self, term: Term) -> str:
        """An integer term as an `int64_t`: that of the C variable `lane`, if the lanes differ.
        An index is used one lane at a time, so its arithmetic and its check are done that way."""
        if self.vector_axis not in self.nest.axes[term]:
            return f"(int64_t){self.value(term)}[0]"
        access, dtype = term.access, term.dtype
        is_own = dtype.is_integer and term not in self.overrides
        own = f"(int64_t)({'u' * (dtype.kind == 'unsigned')}int{dtype.bits}_t)"
        is_read = term.op in (LOAD, INDEX) and not term.args
        if is_own and is_read and access and not (access.guards or access.jumps):
            place = f"{self.position(access)} + lane * {self.number(access.step(self.vector_axis))}"
            return f"{own}*({place})" if access.buffer else f"{own}({place})"
        if is_own and self._uses[term] == 1 and all(arg.dtype.is_integer for arg in term.args):
            if term.check:
                assert not isinstance(term.value, float)
                given = (
                    self.element(term.args[0]),
                    self._check_number(term),
                    self.number(term.value),
                )
                return f"tw_checked_element({', '.join(given)})"
            if sign := _ON_ELEMENTS.get(term.op):
                return f"{own}({sign.join(map(self.element, term.args))})"
        return f"(int64_t){self.value(term)}[lane]"

    def compute(self, term: Term) -> str:
        if term.op is CONSTANT:
            assert isinstance(term.value, int | float)
            return spelling.constant(term.dtype, term.value)
        if term.op is INDEX:
            return self._ramp(term)
        if term.access and term.access.guards:
            return guarded_load(self, term)
        if term.op is LOAD:
            return spelling.decode(term.dtype, self._load(term))
        args = [self.value(arg) for arg in term.args]
        if term.check:
            return self._checked(term, args[0])
        if term.op is NIBBLE and self._counts_lanes(term.args[0]):
            args[0] = "tw_lanes"  # so that the shifts are constants
        if term.op is ew.SHIFT_RIGHT and is_below(term.args[1], max(32, term.dtype.bits)):
            return f"{args[0]} >> {args[1]}"
        if term.op in (ew.FLOOR_DIV, ew.MOD) and term.dtype.bits <= 32:
            least, most = bounds(term.args[1]) or (0, 0)
            if 0 < least == most:
                return spelling.by_constant(term.op, term.dtype, args[0], most)
        expression = spelling.apply(term.op, term.dtype, term.args[-1].dtype, args)
        is_product = term.dtype is DType.f32 and term.op in (ew.MUL, ew.SQUARE)
        is_rounded = is_product and (self._uses[term] > 1 or term.value == ROUNDED)
        return f"tw_keep({expression})" if is_rounded else expression

    def _counts_lanes(self, term: Term) -> bool:
        """Whether it is each lane's number, plus a multiple of 8."""
        ramp, axis = term.access if term.op is INDEX else None, self.vector_axis
        if ramp is None or ramp.axes != {axis} or ramp.jumps:
            return False
        return (ramp.offset, ramp.step(axis), self.isa.lanes % 8) == (0, 1, 0)

    def jumps_inside(self, access: Access) -> list[Jump] | None:
        """The jumps between the lanes of a vector, or None if they differ from one to the next."""
        axis, lanes, inside = self.vector_axis, self.isa.lanes, []
        for jump in (jump for jump in access.jumps if axis in jump.counter.axes):
            if isinstance(self.index(axis), Within):
                continue
            counter, size, _ = jump
            if not isinstance(size, int):
                return None
            starts = (counter.offset, *(counter.step(at) for at in counter.axes - {axis}))
            is_aligned = all(sym.is_multiple(start, min(size, lanes)) for start in starts)
            if not is_aligned or max(size, lanes) % min(size, lanes) or counter.step(axis) != 1:
                return None
            inside += [jump] * (size < lanes)
        return inside

    def in_lane(self, access: Access) -> str:
        return self.position(access, {self.vector_axis: f"({self.index(self.vector_axis)} + lane)"})

    def _ramp(self, term: Term) -> str:
        assert term.access is not None
        type, scalar = spelling.vector_type(term.dtype), f"int{term.dtype.bits}_t"
        if (jumps := self.jumps_inside(term.access)) is None:
            return f"tw_gather({type}, &({scalar}){{{self.in_lane(term.access)}}}, {FULL})"
        moves = [("tw_lanes", term.access.step(self.vector_axis))]
        moves += [(f"tw_lanes / {size}", stride) for _, size, stride in jumps]
        first = f"tw_splat({type}, ({scalar})({self.position(term.access)}))"
        others = (
            f"tw_convert({n}, {type}) * ({scalar}){self.number(x)}" for n, x in moves if x != 0
        )
        return " + ".join([first, *others])

    def _load(self, term: Term) -> str:
        assert term.access is not None
        address, step = self.address(term), term.access.step(self.vector_axis)
        bits, jumps = spelling.stored_bits(term.dtype), self.jumps_inside(term.access)
        axis = self.vector_axis
        varies = any(axis in self.nest.axes[index] for index in term.args)
        if jumps == [] and not varies:
            return load(bits, address, self.number(step), self.lanes)
        if jumps and not varies and (step, *(jump.stride for jump in jumps)) == (0, 1):
            size = jumps[0].size
            return f"tw_load_repeated(tw_v{bits}, {address}, {size}, {self.lanes})"
        if jumps == []:
            address += f" + lane * (int64_t){self.number(step)}" * (step != 0)
        else:
            address = self.address(term, {axis: f"({self.index(axis)} + lane)"})
        if self.lanes == FULL and (at := shared_indices(self.nest, term, axis)):
            return f"tw_gather_runs(tw_v{bits}, tw_load{bits}, {address}, {self.position(at)})"
        gather = "tw_gather_whole" if is_constant(self.lanes) else "tw_gather"
        return f"{gather}(tw_v{bits}, {address}, {self.lanes})"

    def _check_number(self, term: Term) -> str:
        assert term.check is not None
        return self._arguments.setdefault(term.check, f"n{len(self._arguments)}")

    def _checked(self, term: Term, index: str) -> str:
        assert term.check is not None and not isinstance(term.value, float)
        number = self._check_number(term)
        if self.vector_axis not in self.nest.axes[term]:
            return f"(tw_checked_element({index}[0], {number}, {self.number(term.value)}), {index})"
        last = self.number(sym.minimum(term.value - 1, int(term.dtype.highest)))
        given = f"{index}, {last}, {self.lanes}, {number}, {self.number(term.value)}"
        return f"tw_checked(tw_above{max(32, term.dtype.bits)}, {given})"

    def store(self, stores: Sequence[Store] | None = None) -> None:
        """By default, all of the nest's. One may overwrite what another's value is made of."""
        values = [
            (out, self.value(x)) for x, out in (self.nest.stores if stores is None else stores)
        ]
        for out, value in values:
            self.write(out, value, self.position(out))

    def read_back(self, stores: Sequence[Store]) -> None:
        """From here on, these are loaded from where they were stored."""
        for term, out in stores:
            if self.nest.axes[term] == out.axes and term.args and out not in self.streamed:
                self.overrides[term] = functools.partial(
                    self.compute, Term(LOAD, out.dtype, access=out)
                )

    def write(self, out: Access, value: str, address: str) -> None:
        raw = spelling.encode(out.dtype, value)
        bits, lanes = spelling.stored_bits(out.dtype), lane_range(self, out)[1]
        if out.strides[self.vector_axis] is None:
            self.add(f"if ({lanes}) " * bool(out.guards) + f"*({address}) = ({raw})[0];")
        elif (step := out.step(self.vector_axis)) == 1 and lanes == FULL and out in self.streamed:
            self.add(f"tw_stream({address}, {raw}, streams);")
        elif step == 1 and not (bits == 64 and lanes.isdigit()):
            self.add(f"tw_store{bits}({address}, {raw}, {lanes});")
        else:
            name = self.name("raw")
            address += f" + lane * (int64_t){self.number(step)}"
            self.add(
                f"const tw_v{bits} {name} = {raw};",
                f"tw_scatter{'_whole' * is_constant(lanes)}({address}, {name}, {lanes});",
            )

    def finish(
        self, setup: Sequence[str], units: str, scratch: str, fields: Sequence[str] = ()
    ) -> KernelText:
        """The task function that holds the statements, and the function that launches its `units`.
        There, `setup` declares `threads` and sets the extra `fields`."""
        common = frozenset.intersection(*(out.axes for _, out in self.nest.stores))
        doubtful = (axis for axis in common if sym.lower_bound(self.nest.extents[axis]) < 1)
        launch = [f"if ({self.extent(axis)} <= 0) return 0;" for axis in sorted(doubtful)]
        launch += [*setup, f"return cx->launch(cx, @_task, args, {units}, threads, {scratch});"]
        declared = {
            name: f"{spelling.stored_type(key.dtype)} *" if isinstance(key, Pointer) else "int64_t "
            for key, name in self._arguments.items()
        }
        unpack = [f"{type}const {name} = args->{name};" for name, type in declared.items()]
        members = " ".join([*(f"{type}{name};" for name, type in declared.items()), *fields])
        task = c_text.task_header("@_task")
        lines = [
            f"typedef struct {{ {members} }} @_args;",
            *c_text.block(
                task, ["const @_args *args = raw;", *unpack, *self._scopes[0].lines, "return 0;"]
            ),
            *c_text.block("static int @(tw_context *cx, @_args *args)", [*unpack, *launch]),
        ]
        return KernelText("\n".join(lines), list(self._arguments), self.helpers, self.unmet)
