"""Drops a temporary whose readers can compute its elements for less than it costs to move them.

The reductions behind it are not repeated: its writer stores those, one for each row, instead.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.ir import DType
from tilewright.ir.graph import reachable
from tilewright.lower.buffers import Frame
from tilewright.lower.join import refusal
from tilewright.lower.loops import refined, substituted, writer_indices
from tilewright.lower.nest import CONSTANT, INDEX, LOAD, ROUNDED, Access, Nest, Partial, Store, Term
from tilewright.lower.ordered import OrderedNest
from tilewright.lower.sweeps import temporary, with_rounded_products, with_stores
from tilewright.ops import elementwise as ew
from tilewright.sym import Int

_LEAST_HOISTED = 16
"""Fewer ops would not repay the time to compile a kernel."""


def without_store(writer: Nest, out: Access, frame: Frame) -> Iterator[tuple[Nest | None, Nest]]:
    """What is left of `writer`, and a nest without reductions for what it put at `out`: first
    from its inputs, and then from its other results."""
    writer = with_rounded_products(writer)
    value = next(term for term, own in writer.stores if own == out)
    others = [store for store in writer.stores if store[1] != out]
    reduces: set[Term] = set()
    for term in writer.terms:
        reduces |= {term} if term.reduces or not reduces.isdisjoint(term.args) else set()
    of_rows = {term for term in reduces if writer.axes[term].isdisjoint(writer.reduced)}
    if value in of_rows or isinstance(value.op, Partial):
        return
    results = {term: own for term, own in others if term in value.walk() and term.args}
    for known in [{}, *[results] * bool(results)]:
        ends = of_rows | {*known}
        needed = reachable([value], lambda x, ends=ends: () if x in ends else x.args)  # type: ignore[misc]
        accesses = [term.access for term in needed - ends if term.access]
        if any(x.guards or x.jumps or x.buffer in writer.written for x in accesses):
            continue
        saved: list[Store] = [
            (term, temporary(writer, writer.kept, term.dtype, frame))
            for term in writer.terms
            if term in needed and term in of_rows and term not in known
        ]
        loads = {x: Term(LOAD, x.dtype, access=place) for x, place in (*known.items(), *saved)}
        recipe = replace(writer.storing([(value, out)]).replacing(loads), reduced=(), parts=0)
        if recipe.root.op in (ew.MUL, ew.SQUARE) and value.dtype.is_float:
            recipe = replace(recipe, root=replace(recipe.root, value=ROUNDED))
        yield with_stores(writer, others + saved) if others or saved else None, recipe


def hoisted(nest: Nest, axis: int, frame: Frame) -> tuple[Nest, Nest] | None:
    """The converse: a nest that stores what all trips of a loop share, and `nest` reading that."""
    others = [at for at in range(len(nest.extents)) if at != axis]
    shared = {term for term in nest.terms if term.args and nest.axes[term] == {*others}}
    if len(shared) < _LEAST_HOISTED or isinstance(nest, OrderedNest) or nest.parts != 0:
        return None
    if any(x.guards or x.jumps for x in nest.accesses) or not all(
        axis in nest.axes[term] for term, _ in nest.stores
    ):
        return None
    read = {arg for term in nest.terms if term not in shared for arg in term.args} & shared
    saved = [(x, temporary(nest, others, x.dtype, frame)) for x in nest.terms if x in read]
    first = replace(nest.storing(saved), reduced=()).with_loops(others)
    rest = nest.replacing({x: Term(LOAD, x.dtype, access=place) for x, place in saved})
    return None if refusal(first) else (first, rest)


def computing(reader: Nest, recipe: Nest) -> Nest | None:
    """`reader`, with the terms of `recipe` where it loaded their result."""
    first = reader.reads(recipe.out.buffer)[0].access
    assert first is not None
    nest = _computing(reader, recipe)
    is_fixed = isinstance(reader, OrderedNest) or any(x.jumps for x in reader.accesses)
    if nest is None and not is_fixed:
        nest = _computing(refined(reader, first, recipe.out, recipe.extents), recipe)
    return None if nest is None or refusal(nest) else nest


def _computing(reader: Nest, recipe: Nest) -> Nest | None:
    new: dict[Term, Term] = {}
    for term in reader.terms:
        new[term] = term.over(new)
        if term.access and term.access.buffer is recipe.out.buffer:
            if (value := _value(new[term], reader.extents, recipe)) is None:
                return None
            new[term] = value
    return with_stores(reader, [(new[term], out) for term, out in reader.stores])


def _value(load: Term, extents: Sequence[Int], recipe: Nest) -> Term | None:
    """An index that it gathers at counts as one more loop, along which the recipe gathers too."""
    access, out = load.access, recipe.out
    assert access is not None
    if access.guards or access.jumps or access.dtype is not out.dtype:
        return None
    checked: list[Term] = []
    if load.args:
        if (ramp := _linear(load.args[0], len(extents), checked)) is None or len(checked) != 1:
            return None
        limit = checked[0].value
        assert not isinstance(limit, float) and not isinstance(load.value, float)
        own = access._replace(strides=(*access.strides, None))
        access, extents = _sum(own, _scaled(ramp, load.value)), (*extents, limit)
    indices = writer_indices(out, recipe.extents, access, extents)
    if indices is None or not _checks_all(recipe, indices, extents, bool(checked)):
        return None
    moved = substituted(recipe, indices, extents)
    return _gathering(moved, *checked) if checked else moved.root


def _linear(index: Term, loops: int, checked: list[Term]) -> Access | None:
    """An index as a number of the loops, and of one more for each term that it adds to `checked`.
    Only a check says what such a term is below."""
    number = Access(None, index.dtype, 0, (None,) * (loops + 1))
    if index.check:
        checked.append(index)
        return number._replace(strides=(*number.strides[1:], 1))
    if index.op is CONSTANT and isinstance(index.value, int):
        return number._replace(offset=index.value)
    if index.op is INDEX and index.access and not index.access.jumps:
        return index.access._replace(strides=(*index.access.strides, None))
    if index.op not in (ew.ADD, ew.MUL, ew.CAST) or index.dtype not in (DType.i32, DType.i64):
        return None
    parts = [part for arg in index.args if (part := _linear(arg, loops, checked))]
    if len(parts) < len(index.args):
        return None
    if index.op is not ew.MUL:
        return functools.reduce(_sum, parts)
    factor, ramp = sorted(parts, key=lambda part: len(part.axes))
    return None if factor.axes else _scaled(ramp, factor.offset)


def _sum(one: Access, other: Access) -> Access:
    axes, loops = one.axes | other.axes, range(len(one.strides))
    steps = tuple(one.step(at) + other.step(at) if at in axes else None for at in loops)
    return one._replace(offset=one.offset + other.offset, strides=steps)


def _scaled(ramp: Access, factor: Int) -> Access:
    steps = tuple(None if step is None else step * factor for step in ramp.strides)
    return ramp._replace(offset=ramp.offset * factor, strides=steps)


def _gathering(nest: Nest, index: Term) -> Term | None:
    """Its root, with `index` for its last loop."""
    new: dict[Term, Term] = {}
    for term in nest.terms:
        made = term.over(new)
        if access := term.access:
            made = replace(made, access=access._replace(strides=access.strides[:-1]))
            if (step := access.step(-1)) != 0:
                if term.args or term.op is not LOAD:
                    return None
                made = replace(made, args=(index,), value=step)
        new[term] = made
    return new[nest.root] if index in new[nest.root].walk() else None  # it must be checked


def _checks_all(
    recipe: Nest, indices: Sequence[Access], extents: Sequence[Int], gathers: bool
) -> bool:
    """Whether a reader would check every index that the recipe does."""
    checks = [term for term in recipe.terms if term.check]
    axes = {axis for term in checks for axis in recipe.axes[term]}
    loops = [at for axis in axes for at in indices[axis].axes]
    others = (size for at, size in enumerate(extents) if at not in loops)
    is_whole = all(
        sym.product(extents[at] for at in indices[axis].axes) == recipe.extents[axis]
        and len(indices[axis].axes) == 1
        for axis in axes
    )
    return not checks or (not gathers and is_whole and all(sym.lower_bound(n) > 0 for n in others))
