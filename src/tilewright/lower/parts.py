"""Split-K: a reduction as a batch of equal parts, and a second kernel that adds them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.ir import DType
from tilewright.lower import host
from tilewright.lower.buffers import Frame
from tilewright.lower.kernels import show_extents, site_identity
from tilewright.lower.nest import LOAD, Access, Nest, Strides, Term
from tilewright.ops import elementwise as ew
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import MAX, SUM
from tilewright.schedule.decisions import Decisions, Picker, ladder
from tilewright.sym import Int

_MOST_PARTS = 64
_SHORTEST_PART = 128
_MOST_PARTIALS = 1 << 22


def legal_parts(nest: Nest) -> list[int]:
    """The numbers of parts that a coalesced nest can be cut into, with 1."""
    totals = [term for term in nest.terms if term.reduces]
    if len(nest.reduced) != 1 or len(totals) != 1 or totals[0].op not in (MATMUL, SUM, MAX):
        return [1]
    if nest.reduced[0] in nest.out.axes or sym.free_vars(nest.extents):
        return [1]
    length = sym.upper_bound(nest.extents[nest.reduced[0]])
    results = sym.upper_bound(sym.product(nest.extents[axis] for axis in nest.kept))
    most = min(_MOST_PARTS, length // _SHORTEST_PART, _MOST_PARTIALS // max(1, results))
    return [1, *(parts for parts in range(2, most + 1) if length % parts == 0 and results)]


def cut_into_parts(
    program: host.HostProgram, decisions: Decisions, default: Callable[[Nest], int] = lambda nest: 1
) -> host.HostProgram:
    """`default` picks from `legal_parts`, for each nest that has a choice."""

    def count(nest: Nest) -> int:
        def define(pick: Picker) -> int:
            why = f"the parts must divide {nest.extents[nest.reduced[0]]}, and be long"
            return pick.number("parts", default(nest), legal_parts(nest), ladder(1, 32), why)

        title = f"the reduction of {show_extents(nest)}"
        return decisions.decide("split", site_identity(nest), title, define)

    frame = replace(program.frame, slots=[*program.frame.slots])

    def statements(body: Sequence[host.Statement]) -> list[host.Statement]:
        new: list[host.Statement] = []
        for statement in body:
            if isinstance(statement, host.Compute):
                nest = statement.nest.coalesced()
                parts = count(nest) if len(legal_parts(nest)) > 1 else 1
                new += _cut(statement, nest, parts, frame) if parts > 1 else [statement]
            elif isinstance(statement, host.For) and statement.frame:
                new.append(statement)
            else:
                new.append(host.with_blocks(statement, statements))
        return new

    return program._replace(frame=frame, body=statements(program.body))


def _cut(launch: host.Compute, nest: Nest, parts: int, frame: Frame) -> list[host.Compute]:
    (axis,), (total,) = nest.reduced, [term for term in nest.terms if term.reduces]
    run = sym.floordiv(nest.extents[axis], parts)
    wide = DType.f32 if total.dtype.is_float else total.dtype

    def along(values: Sequence[Int | None], value: Int | None) -> Strides:
        return tuple(value if at == axis else own for at, own in enumerate(values))

    def extents(length: Int) -> tuple[Int, ...]:
        return (*nest.extents[:axis], length, *nest.extents[axis + 1 :])

    def with_part(strides: Strides) -> Strides:
        step = strides[axis]
        return (None if step is None else step * run, *strides)

    dense = [sym.product(extents(1)[at + 1 :]) for at in range(len(nest.extents))]
    results = sym.product(extents(1))
    buffer = frame.reserve(parts * results * wide.itemsize)
    each = replace(nest, root=replace(total, dtype=wide)).with_strides(with_part)
    out = Access(buffer, wide, 0, (results, *along(dense, None)))
    first = Nest((parts, *extents(run)), (axis + 1,), each.root, out)

    partials = Term(LOAD, wide, access=Access(buffer, wide, 0, along(dense, results)))
    merged = Term(MAX if total.op is MAX else SUM, wide, (partials,))
    if total.dtype is not wide:
        merged = Term(ew.CAST, total.dtype, (merged,))
    second = replace(nest.replacing({total: merged}), extents=extents(parts))
    return [
        launch._replace(nest=first, boundary=f"the schedule cuts its reduction in {parts} parts"),
        launch._replace(nest=second, summary="merge"),
    ]
