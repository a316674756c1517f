"""Split-K: cuts a long reduction into parts that run in parallel, and merges their results.

The `split` site chooses equal parts, which are one more loop of the nest. What is still long after
that may be cut among a processor's threads or a GPU's blocks, pass by pass, in parts that need not
be equal. They follow from the sizes alone, so no result depends on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright import sym
from tilewright.ir import DType
from tilewright.lower import host
from tilewright.lower.buffers import Frame
from tilewright.lower.contraction import is_plain_matmul
from tilewright.lower.kernels import show_extents, site_identity
from tilewright.lower.nest import INDEX, LOAD, Access, Nest, Store, Term, counter, partial
from tilewright.lower.ordered import OrderedNest
from tilewright.lower.sweeps import (
    row_stores,
    sweeps,
    temporary,
    with_rounded_products,
    with_stores,
)
from tilewright.ops import elementwise as ew
from tilewright.ops.reduce import MAX, MEAN, SUM, Reduction
from tilewright.schedule.decisions import Decisions, Picker, ladder
from tilewright.sym import Int, Var, VarKind

_MOST_PARTS, _SHORTEST_PART, _MOST_PARTIALS = 64, 128, 1 << 22
"""The limits of the site. Those below are for a cut among threads."""
_MOST_TRIPS, _TRIP_ELEMENTS = 32, 1 << 17
_MOST_MATMUL_RESULTS, _MOST_OTHER_RESULTS = 4096, 256
_LEAST_LENGTH = 1 << 14
_ALIGNMENT = 64


MERGE = "merge"
"""The summary of a nest that joins the parts of reductions."""


def split_reductions(
    program: host.HostProgram,
    decisions: Decisions,
    default: Callable[[Nest], int] = lambda nest: 1,
    *,
    spread: Callable[[host.Compute, Frame], Sequence[host.Statement]],
) -> host.HostProgram:
    """`default` picks from `legal_parts`, for each nest that has a choice. Then each nest is
    `spread`, as by `among_threads` or `among_blocks`."""

    def split(compute: host.Compute, frame: Frame) -> list[host.Statement]:
        if isinstance(compute.nest, OrderedNest):
            return [compute]
        computes = _as_scheduled(compute, frame, decisions, default)
        return [statement for each in computes for statement in spread(each, frame)]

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
    """A reduced loop of a nest, as `parts` runs of `run` trips."""

    nest: Nest
    axis: int
    parts: Int
    run: Int = 0
    """0 if the back end deals the trips out."""

    def extents(self, length: Int) -> tuple[Int, ...]:
        return tuple(length if at == self.axis else n for at, n in enumerate(self.nest.extents))

    def partials(self, totals: Sequence[Term], frame: Frame) -> list[Store]:
        """What the first part stores, in new buffers with room for the results of all parts."""
        wide = (
            replace(
                x,
                op=SUM if x.op is MEAN else x.op,
                dtype=x.dtype.wide,
            )
            for x in totals
        )
        return [(x, temporary(self.nest, self.nest.kept, x.dtype, frame, self.parts)) for x in wide]

    def pitch(self, partials: Sequence[Store], access: Access) -> Int | None:
        """How far an access moves from one part to the next."""
        if any(access.buffer is out.buffer for _, out in partials):
            return self.nest.results
        return access.step(self.axis) * self.run if self.axis in access.axes else None

    def merge(
        self, stores: Sequence[Store], totals: Sequence[Term], partials: Sequence[Store]
    ) -> Nest:
        """It computes `stores`, and the `totals` in them from their partial results."""
        pairs = zip(totals, partials, strict=True)
        nest = self.nest.storing(stores).replacing(
            {x: self.merged(x, out) for x, (_, out) in pairs}
        )
        nest = replace(nest, extents=self.extents(self.parts), reduced=(self.axis,))
        return nest.with_loops(sorted([*self.nest.kept, self.axis]))

    def merged(self, total: Term, partials: Access) -> Term:
        """`total` from its partial results, if the loop that was cut counts the parts."""
        nest, wide = self.nest, partials.dtype
        strides = (nest.results if at == self.axis else s for at, s in enumerate(partials.strides))
        load = Term(LOAD, wide, access=partials._replace(strides=tuple(strides)))
        op = SUM if total.op is MEAN else total.op
        root = Term(op, wide, (load,))
        if total.op is MEAN:
            count = sym.product(nest.extents[axis] for axis in nest.reduced)
            number = Access(None, DType.i64, count, (None,) * len(nest.extents))
            root = Term(ew.DIV, wide, (root, Term(INDEX, DType.i64, access=number).cast(wide)))
        return root.cast(total.dtype)

    def dealt(self, stores: Sequence[Store], partials: Sequence[Store]) -> Nest:
        """All parts of one pass as one nest, whose loops are all kept."""
        own = []
        for total, out in partials:
            assert isinstance(total.op, Reduction)
            args = (total.args[0].cast(total.dtype),)
            own.append((Term(partial(total.op), total.dtype, args, value=self.nest.results), out))
        return with_stores(replace(self.nest, reduced=(), parts=self.parts), [*own, *stores])

    def loop(
        self, compute: host.Compute, stores: Sequence[Store], partials: Sequence[Store]
    ) -> host.For:
        """All parts of one pass as a parallel loop."""
        var = Var("part", 0, _MOST_TRIPS - 1, VarKind.LOOP)
        left = self.nest.extents[self.axis] - var * self.run
        extents = self.extents(sym.maximum(0, sym.minimum(self.run, left)))

        def moved(access: Access) -> Access:
            pitch = self.pitch(partials, access)
            return access if pitch is None else access._replace(offset=access.offset + var * pitch)

        first = with_stores(replace(self.nest, extents=extents), [*partials, *stores])
        part = compute._replace(nest=first.with_accesses(moved))
        return host.For(var, 0, self.parts, 1, [part], True, Frame())


def in_parts(nest: Nest, parts: Int, frame: Frame) -> tuple[Nest, Nest]:
    """A nest of one pass as one that leaves partial results, and one that finishes them."""
    ((totals, stores),), cut = sweeps(nest), _Cut(nest, nest.reduced[0], parts)
    partials = cut.partials(totals, frame)
    return cut.dealt(stores, partials), cut.merge(row_stores(nest), totals, partials)


def _as_scheduled(
    compute: host.Compute, frame: Frame, decisions: Decisions, default: Callable[[Nest], int]
) -> list[host.Compute]:
    nest = compute.nest.coalesced()
    if len(legal := legal_parts(nest)) == 1:
        return [compute]
    (axis,) = nest.reduced

    def define(pick: Picker) -> int:
        why = f"the parts must divide {nest.extents[axis]}, and be long"
        return pick.option("parts", default(nest), legal, ladder(1, 32), why)

    title = f"the reduction of {show_extents(nest)}"
    if (parts := decisions.decide("split", site_identity(nest), title, define)) == 1:
        return [compute]
    batch, merge = in_batches(nest, axis, parts, frame)
    return [
        compute._replace(nest=batch, boundary=f"the schedule cuts its reduction in {parts} parts"),
        compute._replace(nest=merge, summary=MERGE),
    ]


def in_batches(
    nest: Nest, axis: int, parts: int, frame: Frame, grain: int = 1
) -> tuple[Nest, Nest]:
    """A nest of one reduction, with a first loop over the parts of `axis`; and their merge. The
    parts are multiples of `grain`, and may overhang only for a sum of products of loads."""
    length = nest.extents[axis]
    cut = _Cut(nest, axis, parts, sym.ceildiv(length, parts * grain) * grain)
    partials = cut.partials(nest.reductions, frame)
    part = replace(nest.storing(partials), extents=cut.extents(cut.run))
    if cut.run * parts != length:
        bound = (counter(axis, len(nest.extents)), length)
        part = part.with_accesses(
            lambda x: x._replace(guards=(*x.guards, bound)) if x.buffer and axis in x.axes else x
        )
    batch = part.with_accesses(lambda x: x._replace(strides=(cut.pitch(partials, x), *x.strides)))
    reduced = tuple(at + 1 for at in nest.reduced)
    batch = replace(batch, extents=(parts, *part.extents), reduced=reduced)
    return batch, replace(cut.merge(nest.stores, nest.reductions, partials), slides=False)


def among_threads(compute: host.Compute, frame: Frame) -> list[host.Statement]:
    cut = _cut_for_threads(compute.nest.coalesced())
    return _in_stages(compute, cut, frame) if cut else [compute]


def among_blocks(compute: host.Compute, parts: Int, frame: Frame) -> list[host.Statement]:
    nest = compute.nest.coalesced()
    return _in_stages(compute, _Cut(nest, nest.reduced[0], parts), frame)


def _in_stages(compute: host.Compute, cut: _Cut, frame: Frame) -> list[host.Statement]:
    """Each pass has its own parts and their merge, since a later one needs its results."""
    nest, statements = with_rounded_products(cut.nest), list[host.Statement]()
    part = compute._replace(boundary="it is one part of a long reduction")
    while nest.reductions:
        (totals, stores), *later = sweeps(nest)
        cut = replace(cut, nest=nest)
        partials = cut.partials(totals, frame)
        if cut.run == 0:
            statements.append(part._replace(nest=cut.dealt(stores, partials)))
        else:
            statements.append(cut.loop(part, stores, partials))
        if cut.run == 0 and not later:
            merge = cut.merge(row_stores(nest), totals, partials)
            return [*statements, compute._replace(nest=merge, summary=MERGE)]
        saved = [(x, temporary(nest, nest.kept, x.dtype, frame)) for x in totals]
        merge, why = cut.merge(saved, totals, partials), "it joins the parts of a long reduction"
        merge = merge.with_loops([*merge.kept, *merge.reduced])
        statements.append(host.Compute(merge, compute.span, MERGE, why))
        known = [*saved, *(x for x in stores if nest.axes[x[0]] >= {*nest.reduced})]
        nest = nest.storing([store for store in nest.stores if store not in stores])
        nest = nest.replacing({x: Term(LOAD, x.dtype, access=out) for x, out in known})
    rests = (*(stores for _, stores in sweeps(nest)), row_stores(nest))
    return statements + [compute._replace(nest=with_stores(nest, x)) for x in rests if x]


def _cut_for_threads(nest: Nest) -> _Cut | None:
    """For a long reduction whose results are too few to keep the threads busy."""
    lengths = {axis: sym.upper_bound(nest.extents[axis]) for axis in nest.reduced}
    results, points = sym.upper_bound(nest.results), nest.most_points
    if (
        nest.parts != 0
        or max(lengths.values(), default=0) < _LEAST_LENGTH
        or points < 2 * _TRIP_ELEMENTS
    ):
        return None
    if results > (_MOST_MATMUL_RESULTS if is_plain_matmul(nest) else _MOST_OTHER_RESULTS):
        return None
    axis = max(lengths, key=lengths.__getitem__)
    length, shortest = nest.extents[axis], max(16 * _ALIGNMENT, _TRIP_ELEMENTS // max(1, results))
    wanted = sym.maximum(shortest, sym.ceildiv(length, _MOST_TRIPS))
    run = sym.ceildiv(wanted, _ALIGNMENT) * _ALIGNMENT
    return _Cut(nest, axis, sym.minimum(_MOST_TRIPS, sym.ceildiv(length, run)), run)
