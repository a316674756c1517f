"""Makes one kernel of two, which then has more than one result.

Fusion stops at a value with several readers, such as a residual sum that is both normalized and
returned. Here its first reader computes it and stores it on the way, which saves reading it back.
Likewise, matmuls that share an operand read it once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tilewright.lower import host
from tilewright.lower.contraction import find_matmul
from tilewright.lower.nest import AFTER, LOAD, STORE, Nest, Term
from tilewright.lower.ordered import OrderedNest

_MOST_TERMS = 96
_MOST_SIBLINGS = 3
_FARTHEST = 4
"""The most kernels that one is moved past."""

_Join = Callable[[Nest, Nest], Nest | None]


def merge_kernels(program: host.HostProgram, accepts: Callable[[Nest], bool]) -> host.HostProgram:
    """`accepts` says whether a reader may take a store, which it must do once for each element."""
    return _merged(program, _joined, accepts)


def merge_siblings(program: host.HostProgram, accepts: Callable[[Nest], bool]) -> host.HostProgram:
    """`accepts` says whether a matmul would gain by it."""
    return _merged(program, _side_by_side, accepts)


def _merged(
    program: host.HostProgram, join: _Join, accepts: Callable[[Nest], bool]
) -> host.HostProgram:
    def accepted(earlier: Nest, later: Nest) -> Nest | None:
        is_ordered = isinstance(earlier, OrderedNest) or isinstance(later, OrderedNest)
        nest = None if is_ordered else join(earlier, later)
        return nest if nest and accepts(later) else None

    def merged(body: Sequence[host.Statement]) -> list[host.Statement]:
        new: list[host.Statement] = []
        for statement in body:
            if isinstance(statement, host.Compute):
                statement = _absorb(statement, new, accepted)
            new.append(host.with_blocks(statement, merged))
        return new

    return program._replace(body=merged(program.body))


def _absorb(later: host.Compute, earlier: list[host.Statement], join: _Join) -> host.Compute:
    """Takes a kernel out of `earlier`, if one can move here."""
    passed: list[Nest] = []
    for back, other in enumerate(earlier[: -_FARTHEST - 2 : -1], 1):
        if not isinstance(other, host.Compute):
            break
        nest = join(other.nest, later.nest)
        if nest and all(_commute(other.nest, between) for between in passed):
            del earlier[-back]
            names = dict.fromkeys(f"{other.summary}, {later.summary}".split(", "))
            return later._replace(nest=nest, summary=", ".join(names))
        passed.append(other.nest)
    return later


def _commute(first: Nest, second: Nest) -> bool:
    return first.written.isdisjoint(second.buffers) and second.written.isdisjoint(first.buffers)


def _joined(writer: Nest, reader: Nest) -> Nest | None:
    out, reads = writer.out, reader.reads(writer.out.buffer)
    if len(reads) != 1 or writer.reduced or out.guards or len(writer.written) > 1:
        return None
    if writer.scatter or reader.scatter:
        return None
    (read,) = reads
    if read.op is not LOAD or read.args:
        return None
    if len(writer.terms) + len(reader.terms) > _MOST_TERMS:
        return None
    if not reader.written.isdisjoint(writer.buffers):
        return None
    is_whole = writer.extents == reader.extents and read.access == out
    if not is_whole or any(stride in (None, 0) for stride in out.strides):
        return None
    return reader.replacing({read: Term(STORE, read.dtype, (writer.root,), out)})


def _side_by_side(first: Nest, second: Nest) -> Nest | None:
    """For two matmuls that are alike but for where one operand and the result lie."""
    if (first.extents, first.reduced) != (second.extents, second.reduced):
        return None
    if not (one := find_matmul(first)) or not (other := find_matmul(second)):
        return None
    sums = one.factors | other.factors
    if len(first.terms) + len(second.terms) > _MOST_TERMS or len(sums) > _MOST_SIBLINGS:
        return None
    if len({_form(term, False) for term in sums}) > 1 or not _commute(first, second):
        return None
    if first.out.strides != second.out.strides or first.out.guards or second.out.guards:
        return None
    for side in zip(*sums.values(), strict=True):
        if len({_form(operand, True) for operand in side}) == 1:
            stored = Term(STORE, first.root.dtype, (first.root,), first.out)
            both = replace(second, root=Term(AFTER, second.root.dtype, (stored, second.root)))
            return both.replacing(dict.fromkeys(side, side[0]))
    return None


def _form(root: Term, with_places: bool) -> Hashable:
    """Equal for terms that do the same work; `with_places`, on the same memory too."""
    numbers = {term: at for at, term in enumerate(root.walk())}

    def access(term: Term) -> Hashable:
        own = term.access
        if own is None or with_places:
            return own
        return own._replace(buffer=None, offset=0), own.buffer and own.buffer.is_constant

    # As text, 0.0 is not -0.0, and a NaN equals itself.
    return tuple(
        (t.op, t.dtype, repr(t.value), access(t), *map(numbers.get, t.args)) for t in numbers
    )
