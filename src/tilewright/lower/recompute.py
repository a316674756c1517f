"""Drops a temporary whose readers can compute its elements for less than it costs to move them.

The reductions behind it are not repeated: its writer stores those, one for each row, instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.graph import reachable
from tilewright.lower.buffers import Frame
from tilewright.lower.join import is_movable, refusal
from tilewright.lower.loops import substituted, writer_indices
from tilewright.lower.nest import LOAD, ROUNDED, Access, Nest, Partial, Store, Term
from tilewright.lower.sweeps import temporary, with_rounded_products, with_stores
from tilewright.ops import elementwise as ew


def without_store(writer: Nest, out: Access, frame: Frame) -> tuple[Nest | None, Nest] | None:
    """What is left of `writer`, and a nest without reductions for what it put at `out`."""
    writer = with_rounded_products(writer)
    value = next(term for term, own in writer.stores if own == out)
    reduces = {term for term in writer.terms if any(x.reduces for x in term.walk())}
    of_rows = {term for term in reduces if writer.axes[term].isdisjoint(writer.reduced)}
    if value in of_rows or isinstance(value.op, Partial):
        return None
    needed = set(reachable([value], lambda term: () if term in of_rows else term.args))
    saved: list[Store] = [
        (term, temporary(writer, writer.kept, term.dtype, frame))
        for term in writer.terms
        if term in needed and term in of_rows
    ]
    loads = {term: Term(LOAD, term.dtype, access=place) for term, place in saved}
    recipe = replace(writer.storing([(value, out)]).replacing(loads), reduced=(), parts=0)
    if value.op in (ew.MUL, ew.SQUARE) and value.dtype.is_float:
        recipe = replace(recipe, root=replace(recipe.root, value=ROUNDED))
    overwritten = writer.written - {out.buffer}
    if not is_movable(recipe) or not recipe.loaded.isdisjoint(overwritten | {out.buffer}):
        return None
    stores = [store for store in writer.stores if store[1] != out] + saved
    return with_stores(writer, stores) if stores else None, recipe


def computing(reader: Nest, recipe: Nest) -> Nest | None:
    """`reader`, with the terms of `recipe` where it loaded their result."""
    changes = {}
    for load in reader.reads(recipe.out.buffer):
        access = load.access
        assert access is not None
        if load.args or access.guards or access.jumps or access.dtype is not recipe.out.dtype:
            return None
        if (indices := writer_indices(recipe.out, recipe.extents, access, reader.extents)) is None:
            return None
        changes[load] = substituted(recipe, indices, reader.extents).root
    stores: Sequence[Store] = reader.replacing(changes).stores
    return None if refusal(nest := with_stores(reader, stores)) else nest
