"""Two nests without a matmul as one, which stores the results of both."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from tilewright import sym
from tilewright.lower.buffers import Buffer, Frame
from tilewright.lower.contraction import find_contraction
from tilewright.lower.loops import aligned, are_apart, reversed_along, substituted, writer_indices
from tilewright.lower.nest import LOAD, Access, Nest, Partial, Term
from tilewright.lower.ordered import OrderedNest
from tilewright.lower.split import in_parts
from tilewright.lower.sweeps import has_hazard, sweeps, with_stores
from tilewright.sym import Int

MOST_TERMS = 160
"""Beyond this, a kernel spills registers and takes long to compile."""
_MOST_STORES, _MOST_LINKS = 8, 4
_TOO_LARGE = f"one kernel would have over {MOST_TERMS} ops, or over {_MOST_STORES} results"


class Joined(NamedTuple):
    nest: Nest
    merge: Nest | None = None
    """If it leaves partial sums down its columns, what must follow to finish them."""


class Joiner(NamedTuple):
    frame: Frame
    parts: Callable[[Nest], Int]
    """Among how many parts a nest's rows are dealt, for sums down its columns. 0 forbids those."""
    is_needed: Callable[[Buffer | None], bool]
    """Whether anything but the two nests reads a buffer."""
    is_on_tiles: bool
    """The nests are in a parallel loop. Its tiles stay in cache, and their rows are short, so a
    chain of reductions would only wait for each of them in turn."""

    def joins(self, first: Nest, second: Nest, are_small: bool) -> Iterator[Joined | str]:
        """Each way to join them, or why it fails. Two that `are_small` need share no data."""
        if self.is_on_tiles and not _is_on_the_way(first, second):
            yield "it is a tile, which stays in cache"
            return
        if sum(map(self.is_needed, first.written | second.written)) > _MOST_STORES:
            yield _TOO_LARGE
            return
        for one, other in [*_links(first, second, are_small)][:_MOST_LINKS]:
            if (pair := _facing(first, one, second, other)) is None:
                yield "its reader's loops do not match its own"
            elif not all(map(_survives, (first, second), pair)):
                yield "its reader's loops would split those of a scan, or of repeated elements"
            else:
                yield self.join(*pair)

    def join(self, first: Nest, second: Nest) -> Joined | str:
        """For two nests in the same loops."""
        if first.reduced and second.reduced and first.reduced != second.reduced:
            return self.crosswise(first, second)
        if first.parts != 0 and second.parts not in (0, first.parts):
            return "its reader deals its rows out in another way"
        written = {out: term for term, out in first.stores}
        changes = {}
        for load in (term for term in second.terms if term.op is LOAD and term.access):
            if isinstance(value := _forwarded(first, written, load), str):
                return value
            if value is not load:  # or the index of a gather would stay as it is
                changes[load] = value
        stores = {**written, **{out: x for x, out in second.replacing(changes).stores}}
        base = first if isinstance(first, OrderedNest) else second
        parts = second.parts if first.parts == 0 else first.parts
        nest = replace(base, reduced=first.reduced or second.reduced, parts=parts)
        nest = nest.storing([(term, out) for out, term in stores.items()])
        is_read = [
            x for x in nest.stores if x[1].buffer in nest.loaded or self.is_needed(x[1].buffer)
        ]
        nest = with_stores(nest, is_read or nest.stores)
        return refusal(nest) or Joined(nest)

    def crosswise(self, first: Nest, second: Nest) -> Joined | str:
        """One reduces along the rows, and the other down the columns."""
        is_first = any(
            1 in map(x.step, first.reduced)
            for x in first.accesses
            if len(x.axes) > len(first.reduced)
        )
        rows, columns = (first, second) if is_first else (second, first)
        if (
            [*columns.reduced] != rows.kept
            or columns.parts != 0
            or isinstance(columns, OrderedNest)
        ):
            return "its reader reduces along other axes"
        if len(sweeps(columns)) > 1:
            return "its rows are reduced, and the reduction of its columns takes several passes"
        if (parts := self.parts(rows)) == 0:
            return "its rows are too long, or too few, to keep a sum for each column beside them"
        partial, merge = in_parts(columns, parts, self.frame)
        is_needed = self.is_needed
        joiner = self._replace(is_needed=lambda x: x in merge.loaded or is_needed(x))
        joined = joiner.join(*((rows, partial) if is_first else (partial, rows)))
        if not is_first and not commute(merge, rows):
            return "its reader needs the finished sums of its columns"
        if not merge.loaded.isdisjoint(partial.written & columns.written):
            return "the sums of its columns are combined with what it overwrites"
        return joined if isinstance(joined, str) else joined._replace(merge=merge)


def commute(first: Nest, second: Nest) -> bool:
    return first.written.isdisjoint(second.buffers) and second.written.isdisjoint(first.buffers)


def refusal(nest: Nest) -> str:
    """Why no back end may be given a nest that was made of others."""
    count = sum(bool(term.args or term.access) for term in nest.terms)
    if count > MOST_TERMS or len(nest.stores) > _MOST_STORES:
        return _TOO_LARGE
    if isinstance(nest, OrderedNest) and (
        nest.reduced not in ((), (nest.axis,)) or nest.parts != 0
    ):
        return "a scan's kernel reduces only along the axis that it scans"
    if has_hazard(nest):
        return "one kernel would overwrite elements that it has yet to read"
    if (found := find_contraction(nest)) and (
        len(nest.stores) > 1 or isinstance(nest, OrderedNest) or (found.rows and found.columns)
    ):
        return "its reader is a product"
    return ""


def _is_on_the_way(first: Nest, second: Nest) -> bool:
    """Whether `second` reads the one result of an elementwise nest just as that wrote it."""
    reads = [term.access for term in second.reads(first.out.buffer)]
    is_plain = not first.reduced and len(first.stores) == 1 and reads == [first.out]
    return is_plain and first.extents == second.extents and second.written.isdisjoint(first.buffers)


def _links(first: Nest, second: Nest, are_small: bool) -> Iterator[tuple[Access, Access]]:
    """Accesses that should meet: of a result to its reader, or else of two readers or
    two writers of a tensor."""

    def loads(nest: Nest) -> list[Access]:
        plain = (x.access for x in nest.terms if x.op is LOAD and x.access and not x.args)
        return sorted((x for x in plain if not x.jumps), key=lambda x: -len(x.axes))

    outs = sorted((out for _, out in first.stores), key=lambda out: -len(out.axes))
    yield from ((out, x) for out in outs for x in loads(second) if x.buffer is out.buffer)
    if first.written.isdisjoint(second.loaded):
        ones, others = (
            [x for x in loads(nest) if 0 not in map(x.step, range(len(nest.extents)))]
            for nest in (first, second)
        )
        for one, other in ((one, other) for one in ones for other in others):
            is_alike = are_small or one[:3] == other[:3]
            if is_alike and sym.product(first.extents) == sym.product(second.extents):
                yield one, other
        if first.out.buffer is second.out.buffer and first.extents == second.extents:
            yield first.out, second.out


def _facing(first: Nest, one: Access, second: Nest, other: Access) -> tuple[Nest, Nest] | None:
    """Both in the same loops. What meets a reversed scan runs backwards too."""
    if isinstance(second, OrderedNest):
        swapped = _facing(second, other, first, one)
        return swapped and (swapped[1], swapped[0])
    if not isinstance(first, OrderedNest) or sym.proves_le(0, one.step(first.axis)):
        return aligned(first, one, second, other)
    steps = tuple(-one.step(at) if at == first.axis else x for at, x in enumerate(one.strides))
    pair = aligned(first, one._replace(strides=steps), second, other)
    if not (pair and isinstance(pair[0], OrderedNest) and _survives(first, pair[0])):
        return None
    return pair[0], reversed_along(pair[1], pair[0].axis)


def _survives(old: Nest, new: Nest) -> bool:
    """Whether a nest can run in the loops that it was given."""
    if isinstance(old, OrderedNest) and isinstance(new, OrderedNest):
        position = new.ordered[0].access
        return bool(position and len(position.axes) == 1) and len(new.terms) == len(old.terms)
    if old.parts != 0 and len(new.terms) != len(old.terms):
        return False
    counters = [jump.counter for access in new.accesses for jump in access.jumps]
    return all(len(x.axes) == 1 and x.offset == 0 and 1 in x.strides for x in counters)


def _forwarded(writer: Nest, written: Mapping[Access, Term], load: Term) -> Term | str:
    """What a load gives once `writer`, which has the same loops, has run."""
    access, extents = load.access, writer.extents
    assert access is not None
    outs = [out for out in written if out.buffer is access.buffer]
    if outs and (load.args or access.guards or access.jumps):
        return "its reader gathers from it, or pads it"
    if not (outs := [out for out in outs if not are_apart(out, access, extents)]):
        return load
    out, value = outs[0], written[outs[0]]
    if len(outs) > 1 or out.dtype is not access.dtype or isinstance(value.op, Partial):
        return "its reader needs all of it to be finished"
    if out == access:
        return value
    indices = writer_indices(out, extents, access, extents)
    own = writer.storing([(value, out)])
    if indices is None or isinstance(writer, OrderedNest) or not is_movable(own):
        return "its reader takes its elements in another order"
    stays = all(
        indices[axis].offset == 0 and indices[axis].axes == {axis} and indices[axis].step(axis) == 1
        for axis in writer.kept
    )
    if own.reductions and not (
        stays and all(indices[a].axes <= {*writer.reduced} for a in writer.reduced)
    ):
        return "its reader needs the reductions of other rows"
    moved = substituted(own, indices, extents)
    return moved.replacing(dict(zip(moved.reductions, own.reductions, strict=True))).root


def is_movable(nest: Nest) -> bool:
    """Whether its terms may be computed at other points, and in another order."""
    return not nest.has_checks and not any(x.guards or x.jumps for x in nest.accesses)
