"""Cuts a long reduction with few results into parts that threads can share.

A parallel loop reduces each part, and a second kernel merges those. For a matmul this is split-K.
The parts follow from the sizes alone, so results do not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.ir import DType
from tilewright.lower import host
from tilewright.lower.buffers import Frame
from tilewright.lower.nest import INDEX, LOAD, Access, Nest, Term
from tilewright.ops import elementwise as ew
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import ABS_MAX, MAX, MEAN, SUM
from tilewright.sym import Int, Var, VarKind

_PART_ELEMENTS = 1 << 17
_MOST_PARTS = 32
_MOST_RESULTS = 4096
_MOST_SWEEP_RESULTS = 256
_LEAST_LENGTH = 1 << 14
_ALIGNMENT = 64


def split_reductions(program: host.HostProgram) -> host.HostProgram:
    frame = replace(program.frame, slots=[*program.frame.slots])
    return program._replace(frame=frame, body=_statements(program.body, frame))


def _statements(body: Sequence[host.Statement], frame: Frame) -> list[host.Statement]:
    new: list[host.Statement] = []
    for statement in body:
        if isinstance(statement, host.Compute) and _is_worth_splitting(statement.nest.coalesced()):
            new += _Splitter(statement, frame).statements()
        elif isinstance(statement, host.For) and statement.frame:
            new.append(statement)
        else:
            new.append(host.with_blocks(statement, lambda block: _statements(block, frame)))
    return new


def _is_worth_splitting(nest: Nest) -> bool:
    results = sym.upper_bound(sym.product(nest.extents[axis] for axis in nest.kept))
    length = max((sym.upper_bound(nest.extents[axis]) for axis in nest.reduced), default=0)
    return (
        results <= (_MOST_RESULTS if nest.matmul else _MOST_SWEEP_RESULTS)
        and length >= _LEAST_LENGTH
        and sym.upper_bound(sym.product(nest.extents)) >= 2 * _PART_ELEMENTS
    )


class _Splitter:
    def __init__(self, launch: host.Compute, frame: Frame) -> None:
        self.launch, self.frame = launch, frame
        self.nest = nest = launch.nest.coalesced()
        self.axis = max(nest.reduced, key=lambda axis: sym.upper_bound(nest.extents[axis]))
        self.kept = tuple(nest.extents[axis] for axis in nest.kept)
        self.results = sym.product(self.kept)
        length = nest.extents[self.axis]
        shortest = max(16 * _ALIGNMENT, _PART_ELEMENTS // max(1, sym.upper_bound(self.results)))
        wanted = sym.maximum(shortest, sym.ceildiv(length, _MOST_PARTS))
        self.run = sym.ceildiv(wanted, _ALIGNMENT) * _ALIGNMENT
        self.parts = sym.minimum(_MOST_PARTS, sym.ceildiv(length, self.run))

    def statements(self) -> list[host.Statement]:
        statements: list[host.Statement] = []
        while term := next((term for term in self.nest.terms if term.reduces), None):
            wide = DType.f32 if term.dtype.is_float else term.dtype
            partials = self.temporary(wide, _MOST_PARTS)
            total = self.temporary(term.dtype, 1)
            statements += [self.each_part(term, partials), self.merge(term, partials, total)]
            self.nest = self.nest.replacing({term: Term(LOAD, term.dtype, access=total)})
        rest = replace(self.nest, reduced=())
        if rest.out.axes.isdisjoint(self.nest.reduced):
            rest = replace(rest.with_strides(self.only_kept), extents=self.kept)
        return [*statements, self.launch._replace(nest=rest)]

    def only_kept(self, strides: Sequence[Int | None]) -> tuple[Int | None, ...]:
        return tuple(strides[axis] for axis in self.nest.kept)

    def temporary(self, dtype: DType, copies: int) -> Access:
        """Room for `copies` of the results, and the first of those."""
        buffer = self.frame.reserve(copies * sym.upper_bound(self.results) * dtype.itemsize)
        steps = {axis: sym.product(self.kept[at + 1 :]) for at, axis in enumerate(self.nest.kept)}
        return Access(buffer, dtype, 0, tuple(map(steps.get, range(len(self.nest.extents)))))

    def each_part(self, term: Term, partials: Access) -> host.For:
        nest, axis = self.nest, self.axis
        part = Var("part", 0, _MOST_PARTS - 1, VarKind.LOOP)
        start = part * self.run
        extents = [*nest.extents]
        extents[axis] = sym.maximum(0, sym.minimum(self.run, extents[axis] - start))
        root = replace(term, op=SUM if term.op is MEAN else term.op, dtype=partials.dtype)
        out = partials._replace(offset=part * self.results)
        piece = Nest(tuple(extents), nest.reduced, root, out).with_accesses(
            lambda access: access._replace(offset=access.offset + start * access.step(axis))
        )
        launch = self.launch._replace(nest=piece, boundary="it is one part of a long reduction")
        return host.For(part, 0, self.parts, 1, [launch], True, Frame())

    def merge(self, term: Term, partials: Access, total: Access) -> host.Compute:
        loops = len(self.kept)
        read = partials._replace(strides=(*self.only_kept(partials.strides), self.results))
        op = SUM if term.op in (MEAN, MATMUL) else MAX if term.op is ABS_MAX else term.op
        root = Term(op, read.dtype, (Term(LOAD, read.dtype, access=read),))
        if term.op is MEAN:
            count = sym.product(self.nest.extents[axis] for axis in self.nest.reduced)
            number = Term(
                INDEX, DType.i64, access=Access(None, DType.i64, count, (None,) * (loops + 1))
            )
            root = Term(ew.DIV, DType.f32, (root, Term(ew.CAST, DType.f32, (number,))))
        if root.dtype is not term.dtype:
            root = Term(ew.CAST, term.dtype, (root,))
        out = total._replace(strides=(*self.only_kept(total.strides), None))
        nest = Nest((*self.kept, self.parts), (loops,), root, out)
        return host.Compute(
            nest, self.launch.span, "merge", "it joins the parts of a long reduction"
        )
