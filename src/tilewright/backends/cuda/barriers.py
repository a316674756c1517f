"""Puts a barrier wherever a thread may touch memory that another has touched since the last one.

All control flow is uniform over a block, so every thread reaches every barrier.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tilewright.backends.cuda.code import Compound, CudaStatement, Line, lines_of
from tilewright.backends.cuda.shared import SharedTile, overlap
from tilewright.lower.buffers import Buffer


class _Pending(NamedTuple):
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()
    copies: frozenset[Buffer] = frozenset()
    """Written by copies that no wait has followed. A barrier does not complete them."""

    def joined(self, other: _Pending) -> _Pending:
        return _Pending(*(a | b for a, b in zip(self, other, strict=True)))


_NOTHING, _WAIT = _Pending(), "tw_wait_for_copies();"


def insert_barriers(
    body: list[CudaStatement], barrier: str, pending: _Pending = _NOTHING
) -> _Pending:
    at = 0
    while at < len(body):
        if fix := _needed(body[at], barrier, pending):
            body.insert(at, fix)
        pending = _after(body[at], barrier, pending)
        at += 1
    return pending


def _meet(first: Iterable[Buffer], second: Iterable[Buffer]) -> bool:
    return any(overlap(a, b) for a in first for b in second)


def _is_ring(buffer: Buffer) -> bool:
    return isinstance(buffer, SharedTile) and buffer.stages > 1


def _needed(statement: CudaStatement, barrier: str, pending: _Pending) -> Line | None:
    if isinstance(statement, Compound):  # a barrier before a loop saves one in each trip
        inside = lines_of(statement.body) if statement.only_reads else ()
        reads = frozenset().union(*(line.reads for line in inside))
        statement = Line("", statement.span, reads, needs_barrier=statement.repeats)
    claims = statement.needs_barrier
    # The pipeline orders the copies into its ring; the line that claims it has `needs_barrier`.
    writes = {buffer for buffer in statement.writes if claims or not _is_ring(buffer)}
    touched = statement.reads | writes
    if _meet(pending.copies, touched) or (claims and pending.copies):
        return Line(_WAIT, statement.span)
    is_awaited = claims and any(isinstance(x, SharedTile) for x in pending.writes)
    if is_awaited or _meet(pending.writes, touched) or _meet(pending.reads, writes):
        return Line(barrier, statement.span, is_barrier=True)
    return None


def _after(statement: CudaStatement, barrier: str, pending: _Pending) -> _Pending:
    if isinstance(statement, Compound):
        while True:
            joined = pending.joined(insert_barriers(statement.body, barrier, pending))
            if joined == pending or not statement.repeats:
                return joined
            pending = joined
    if statement.text == _WAIT:
        return _Pending(pending.reads, pending.writes | pending.copies)
    if statement.is_barrier:
        return _Pending(copies=pending.copies)
    writes = frozenset(x for x in statement.writes if not (statement.is_final or _is_ring(x)))
    kind = "copies" if statement.is_async else "writes"
    return pending.joined(_Pending(statement.reads, **{kind: writes}))
