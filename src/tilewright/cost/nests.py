"""The work of kernels that are loop nests. Each operand moves once: caches serve its re-reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright import sym
from tilewright.cost.usage import Distinct
from tilewright.cost.work import Load
from tilewright.cost.writer import WorkWriter
from tilewright.ir import Count, DType, Node, TensorType, Value
from tilewright.lower import host
from tilewright.lower.buffers import Guard, View
from tilewright.lower.contraction import find_contraction
from tilewright.lower.nest import LOAD, Access, Nest, Partial, Term
from tilewright.lower.ordered import OrderedNest
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import Reduction
from tilewright.sym import Int
from tilewright.sym.sums import Range


def describe(
    launch: host.Launch,
    w: WorkWriter,
    cores: int,
    overheads: Callable[[Any], Mapping[str, float]] = lambda kernel: {},
) -> None:
    """The trips of a parallel loop are its blocks. A nest by itself is shared among the cores."""

    def step(launch: host.Launch) -> None:
        w.overheads = overheads(launch.kernel)
        _Nest(w, launch.kernel.body.nest).write()

    body = launch.kernel.body
    if isinstance(body, host.Compute):
        has_work = sym.positive(sym.product(_extents(body.nest, body.nest.kept)))
        with w.dispatch([], cores * has_work, launch.kernel.buffers):
            step(launch)
        return
    grid = [Range(*level[:4]) for level in body.levels]
    w.private = set(map(w.actual, body.frame.slots))
    with w.dispatch(grid, sym.product(level.trips for level in grid), launch.kernel.buffers):
        w.statements(body.levels[-1].body, step)


def distinct_bytes(nest: Nest) -> Distinct:
    """At most, in closed form."""
    sizes = [*map(sym.upper_bound, nest.extents)]
    stored = (access for access in nest.accesses if access.buffer)
    every = sum(
        a.dtype.itemsize * math.prod(-(-sizes[axis] // a.repeats(axis)) for axis in a.axes)
        for a in stored
    )
    written = sum(
        x.dtype.itemsize * math.prod(sizes[axis] for axis in x.axes) for _, x in nest.stores
    )
    return Distinct(every - written, written, own_set=every)


def _extents(nest: Nest, axes: Sequence[int]) -> list[Int]:
    return [sym.maximum(0, nest.extents[axis]) for axis in axes]


class _Nest:
    def __init__(self, w: WorkWriter, nest: Nest) -> None:
        self.w, self.nest = w, nest.without_kept_jumps()
        contraction = find_contraction(self.nest)
        self.factors = contraction.factors if contraction and len(contraction.depth) == 1 else {}
        self.absorbed = {term.args[0] for term in self.factors}
        """The multiplications of a sum that is computed as a matrix product."""
        self.sources: dict[Term, list[Value]] = {}
        """What each term waits for."""

    def write(self) -> None:
        nest = self.nest
        for term in nest.terms:
            waits = [*dict.fromkeys(x for arg in term.args for x in self.sources[arg])]
            self.sources[term] = self.term(term, waits)
        for term, out in nest.stores:
            waits = self.sources[term]
            view, type, guards = self.place(out, sorted(out.axes | ({*nest.kept} - {*nest.dealt})))
            if isinstance(term.op, Partial):
                assert not isinstance(term.value, float)
                view = view._replace(strides=(term.value, *view.strides))
                type = TensorType.whole(type.dtype, (nest.parts, *type.extents))
            if nest.scatter and nest.scatter.combine:
                waits = [self.w.combine(nest.scatter.combine, waits, view, type)]
            self.w.store(waits, view, type, guards)

    def term(self, term: Term, waits: list[Value]) -> list[Value]:
        w, access, axes = self.w, term.access, sorted(self.nest.axes[term])
        if term.op is LOAD and access:
            is_gather = bool(term.args) or any(
                access.step(min(j.counter.axes)) != 0 for j in access.jumps
            )
            return [w.load(Load(*self.place(access, axes), is_gather=is_gather))]
        if term in self.factors:
            return [w.compute(MATMUL, waits, [self.product(*self.factors[term])])]
        if term not in self.absorbed and (counts := self.counts(term)):
            return [w.compute(term.op, waits, counts)]
        return waits

    def space(self, dtype: DType, axes: Sequence[int]) -> TensorType:
        return TensorType.whole(dtype, _extents(self.nest, axes))

    def place(self, access: Access, axes: Sequence[int]) -> tuple[View, TensorType, list[Guard]]:
        assert access.buffer is not None
        view = View(access.buffer, access.dtype, access.offset, tuple(map(access.pitch, axes)))
        guards = [Guard(x.offset, tuple(map(x.step, axes)), limit) for x, limit in access.guards]
        sizes = map(sym.ceildiv, _extents(self.nest, axes), map(access.repeats, axes))
        return view, TensorType.whole(access.dtype, [*sizes]), guards

    def product(self, left: Term, right: Term) -> Count:
        nest = self.nest
        one, other = (nest.axes[side] - {*nest.reduced} for side in (left, right))
        batch = {*nest.kept} - (one ^ other)
        groups = (batch, one - other, other - one, nest.reduced)
        sizes = [sym.product(_extents(nest, sorted(axes))) for axes in groups]
        kind = "matmul" if left.dtype.is_float else "integer"
        return Count(kind, TensorType.whole(left.dtype, sizes), 2)

    def counts(self, term: Term) -> Sequence[Count]:
        nest, op = self.nest, term.op.reduction if isinstance(term.op, Partial) else term.op
        is_ordered = isinstance(nest, OrderedNest) and term is nest.ordered[0]
        if not (is_ordered or isinstance(op, Elementwise | Reduction)):
            return ()
        axes = nest.axes[term.args[0]] | {*nest.reduced} if term.reduces else nest.axes[term]
        operands = [Value(self.space(arg.dtype, sorted(axes))) for arg in term.args]
        attrs = nest.attrs if isinstance(nest, OrderedNest) else {}
        return op.work(Node(op, operands, attrs, [self.space(term.dtype, sorted(axes))])).counts
