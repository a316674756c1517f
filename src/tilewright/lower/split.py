"""Split-K: cuts a long reduction into parts that run in parallel, and merges their results.

The `split` site chooses equal parts, which are one more loop of the nest. What is still long after
that may be cut among a processor's threads: those parts need not be equal, so they are the trips of
a parallel loop. They follow from the sizes alone, so no result depends on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright import sym
from tilewright.ir import DType
from tilewright.lower import host
from tilewright.lower.buffers import Frame
from tilewright.lower.contraction import is_plain_matmul
from tilewright.lower.kernels import show_extents, site_identity
from tilewright.lower.nest import INDEX, LOAD, Access, Nest, Term
from tilewright.ops import elementwise as ew
from tilewright.ops.reduce import ABS_MAX, MAX, MEAN, SUM
from tilewright.schedule.decisions import Decisions, Picker, ladder
from tilewright.sym import Int, Var, VarKind

_MOST_PARTS, _SHORTEST_PART, _MOST_PARTIALS = 64, 128, 1 << 22
"""The limits of the site. Those below are for a cut among threads."""
_MOST_TRIPS, _TRIP_ELEMENTS = 32, 1 << 17
_MOST_MATMUL_RESULTS, _MOST_OTHER_RESULTS = 4096, 256
_LEAST_LENGTH = 1 << 14
_ALIGNMENT = 64


def split_reductions(
    program: host.HostProgram,
    decisions: Decisions,
    default: Callable[[Nest], int] = lambda nest: 1,
    *,
    among_threads: bool = False,
) -> host.HostProgram:
    """`default` picks from `legal_parts`, for each nest that has a choice."""

    def split(compute: host.Compute, frame: Frame) -> list[host.Statement]:
        computes = _as_scheduled(compute, frame, decisions, default)
        if not among_threads:
            return [*computes]
        return [statement for each in computes for statement in _among_threads(each, frame)]

    return host.with_computes(program, split)


def legal_parts(nest: Nest) -> list[int]:
    """The numbers of equal parts that a coalesced nest can be cut into, with 1."""
    if len(nest.reduced) != 1 or [term.op for term in nest.reductions] not in ([SUM], [MAX]):
        return [1]
    if nest.reduced[0] in nest.out.axes or sym.free_vars(nest.extents):
        return [1]
    length, results = sym.upper_bound(nest.extents[nest.reduced[0]]), sym.upper_bound(nest.results)
    most = min(_MOST_PARTS, length // _SHORTEST_PART, _MOST_PARTIALS // max(1, results))
    return [1, *(parts for parts in range(2, most + 1) if length % parts == 0 and results)]


@dataclass(frozen=True)
class _Cut:
    """One loop of a nest, as `parts` runs of `run` trips."""

    nest: Nest
    axis: int
    parts: Int
    run: Int

    def extents(self, length: Int) -> tuple[Int, ...]:
        return tuple(length if at == self.axis else n for at, n in enumerate(self.nest.extents))

    def temporary(self, frame: Frame, dtype: DType, copies: Int) -> Access:
        """Room for `copies` of the results, and the first of those."""
        nest, kept = self.nest, [self.nest.extents[axis] for axis in self.nest.kept]
        size = sym.upper_bound(copies) * sym.upper_bound(nest.results) * dtype.itemsize
        steps = {axis: sym.product(kept[at + 1 :]) for at, axis in enumerate(nest.kept)}
        return Access(
            frame.reserve(size), dtype, 0, tuple(map(steps.get, range(len(nest.extents))))
        )

    def first_part(self, total: Term, length: Int, frame: Frame) -> Nest:
        """It leaves its partial results in a new buffer, which has room for those of all parts."""
        wide = DType.f32 if total.dtype.is_float else total.dtype
        root = replace(total, op=SUM if total.op is MEAN else total.op, dtype=wide)
        partials = self.temporary(frame, wide, self.parts)
        return replace(self.nest, extents=self.extents(length), root=root, out=partials)

    def pitch(self, part: Nest, access: Access) -> Int | None:
        """How far an access moves from one part to the next."""
        if access.buffer is part.out.buffer:
            return self.nest.results
        return access.step(self.axis) * self.run if self.axis in access.axes else None

    def merged(self, total: Term, partials: Access) -> Term:
        """`total` from its partial results, if the loop that was cut counts the parts."""
        nest, wide = self.nest, partials.dtype
        strides = (nest.results if at == self.axis else s for at, s in enumerate(partials.strides))
        load = Term(LOAD, wide, access=partials._replace(strides=tuple(strides)))
        op = SUM if total.op is MEAN else MAX if total.op is ABS_MAX else total.op
        root = Term(op, wide, (load,))
        if total.op is MEAN:
            count = sym.product(nest.extents[axis] for axis in nest.reduced)
            number = Access(None, DType.i64, count, (None,) * len(nest.extents))
            root = Term(ew.DIV, wide, (root, Term(INDEX, DType.i64, access=number).cast(wide)))
        return root.cast(total.dtype)


def _as_scheduled(
    compute: host.Compute, frame: Frame, decisions: Decisions, default: Callable[[Nest], int]
) -> list[host.Compute]:
    nest = compute.nest.coalesced()
    if len(legal := legal_parts(nest)) == 1:
        return [compute]
    (axis,), (total,) = nest.reduced, nest.reductions

    def define(pick: Picker) -> int:
        why = f"the parts must divide {nest.extents[axis]}, and be long"
        return pick.option("parts", default(nest), legal, ladder(1, 32), why)

    title = f"the reduction of {show_extents(nest)}"
    if (parts := decisions.decide("split", site_identity(nest), title, define)) == 1:
        return [compute]
    cut = _Cut(nest, axis, parts, sym.floordiv(nest.extents[axis], parts))
    part = cut.first_part(total, cut.run, frame)
    batch = part.with_accesses(lambda x: x._replace(strides=(cut.pitch(part, x), *x.strides)))
    batch = replace(batch, extents=(parts, *part.extents), reduced=(axis + 1,))
    rest = replace(nest.replacing({total: cut.merged(total, part.out)}), extents=cut.extents(parts))
    return [
        compute._replace(nest=batch, boundary=f"the schedule cuts its reduction in {parts} parts"),
        compute._replace(nest=rest, summary="merge"),
    ]


def _among_threads(compute: host.Compute, frame: Frame) -> list[host.Statement]:
    """Each reduction has its own loop and merge, since a later one may need its result."""
    nest = compute.nest.coalesced()
    if not (cut := _cut_for_threads(nest)):
        return [compute]
    statements: list[host.Statement] = []
    while nest.reductions:
        total = nest.reductions[0]
        loop, partials = _parallel_loop(compute, cut, total, frame)
        out = cut.temporary(frame, total.dtype, 1)
        merge = Nest(cut.extents(cut.parts), (cut.axis,), cut.merged(total, partials), out)
        merge, why = (
            merge.with_loops([*nest.kept, cut.axis]),
            "it joins the parts of a long reduction",
        )
        statements += [loop, host.Compute(merge, compute.span, "merge", why)]
        nest = nest.replacing({total: Term(LOAD, total.dtype, access=out)})
    rest = nest.with_loops(nest.kept) if nest.out.axes.isdisjoint(nest.reduced) else nest
    return [*statements, compute._replace(nest=replace(rest, reduced=()))]


def _cut_for_threads(nest: Nest) -> _Cut | None:
    """For a long reduction whose results are too few to keep the threads busy."""
    lengths = {axis: sym.upper_bound(nest.extents[axis]) for axis in nest.reduced}
    results, points = sym.upper_bound(nest.results), sym.upper_bound(sym.product(nest.extents))
    if max(lengths.values(), default=0) < _LEAST_LENGTH or points < 2 * _TRIP_ELEMENTS:
        return None
    if results > (_MOST_MATMUL_RESULTS if is_plain_matmul(nest) else _MOST_OTHER_RESULTS):
        return None
    axis = max(lengths, key=lengths.__getitem__)
    length, shortest = nest.extents[axis], max(16 * _ALIGNMENT, _TRIP_ELEMENTS // max(1, results))
    wanted = sym.maximum(shortest, sym.ceildiv(length, _MOST_TRIPS))
    run = sym.ceildiv(wanted, _ALIGNMENT) * _ALIGNMENT
    return _Cut(nest, axis, sym.minimum(_MOST_TRIPS, sym.ceildiv(length, run)), run)


def _parallel_loop(
    compute: host.Compute, cut: _Cut, total: Term, frame: Frame
) -> tuple[host.For, Access]:
    """The loop over the parts of one reduction, and its first partial results."""
    var = Var("part", 0, _MOST_TRIPS - 1, VarKind.LOOP)
    left = cut.nest.extents[cut.axis] - var * cut.run
    first = cut.first_part(total, sym.maximum(0, sym.minimum(cut.run, left)), frame)

    def moved(access: Access) -> Access:
        pitch = cut.pitch(first, access)
        return access if pitch is None else access._replace(offset=access.offset + var * pitch)

    why = "it is one part of a long reduction"
    part = compute._replace(nest=first.with_accesses(moved), boundary=why)
    return host.For(var, 0, cut.parts, 1, [part], True, Frame()), first.out
