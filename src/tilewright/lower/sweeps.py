"""Nests without a matmul: their passes over the reduced loops, and their several results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tilewright import sym
from tilewright.ir import DType
from tilewright.lower.buffers import Frame
from tilewright.lower.loops import are_apart
from tilewright.lower.nest import LOAD, ROUNDED, Access, Nest, Store, Term
from tilewright.ops import elementwise as ew
from tilewright.sym import Int

_N = TypeVar("_N", bound=Nest)


class Sweep(NamedTuple):
    """One pass over the reduced loops. It computes all that it stores before it stores any."""

    reductions: list[Term]
    stores: list[Store]

    @property
    def roots(self) -> list[Term]:
        return [term.args[0] for term in self.reductions] + [term for term, _ in self.stores]


def sweeps(nest: Nest) -> list[Sweep]:
    """Each reduction and each store is in the first pass that has what it needs, but a store into
    what the nest reads waits for the last. The `row_stores` follow them all."""
    depth: dict[Term, int] = {}
    for term in nest.terms:
        depth[term] = max((depth[arg] for arg in term.args), default=0) + term.reduces
    stores = [(term, out) for term, out in nest.stores if not out.axes.isdisjoint(nest.reduced)]
    count = max([0, *map(depth.__getitem__, nest.reductions), *(depth[x] + 1 for x, _ in stores)])
    passes = [Sweep([], []) for _ in range(count)]
    for term in nest.reductions:
        passes[depth[term] - 1].reductions.append(term)
    for term, out in stores:
        passes[-1 if out.buffer in nest.loaded else depth[term]].stores.append((term, out))
    return passes


def row_stores(nest: Nest) -> list[Store]:
    """Those that do not run along the reduced loops."""
    return [(term, out) for term, out in nest.stores if out.axes.isdisjoint(nest.reduced)]


def with_stores(nest: _N, stores: Sequence[Store]) -> _N:
    """It computes each expression once, and keeps its reduced loops only if it needs them. Its
    `out` runs along those if any store does."""
    along = {*nest.reduced}
    nest = nest.storing(sorted(stores, key=lambda x: (len(x[1].axes & along), len(x[1].axes))))
    known: dict[Hashable, Term] = {}
    new: dict[Term, Term] = {}
    for term in nest.terms:
        args = tuple(map(new.__getitem__, term.args))
        # As text, 0.0 is not -0.0, and a NaN equals itself.
        value = repr(term.value) if isinstance(term.value, float) else term.value
        key = term.op, term.dtype, args, term.access, value, term.check
        if key not in known:
            known[key] = term if args == term.args else replace(term, args=args)
        new[term] = known[key]
    nest = replace(nest, root=new[nest.root])
    if not along or nest.reductions or nest.parts != 0:
        return nest
    if not row_stores(nest):
        return replace(nest, reduced=())
    return nest.with_loops(nest.kept) if along.isdisjoint(nest.out.axes) else nest


def with_rounded_products(nest: _N) -> _N:
    """For a nest that is to compute a value in several places. A product that only one of them
    fused into a sum would differ from itself, and `x - max(x)` could be above 0."""
    uses = Counter(arg for term in nest.terms for arg in term.args)
    new: dict[Term, Term] = {}
    for term in nest.terms:
        is_shared = term.op in (ew.MUL, ew.SQUARE) and term.dtype.is_float and uses[term] > 1
        args = tuple(map(new.__getitem__, term.args))
        new[term] = replace(term, args=args, value=ROUNDED if is_shared else term.value)
    return replace(nest, root=new[nest.root])


def has_hazard(nest: Nest) -> bool:
    """Whether one point of its loops may write what another reads or writes."""
    loads = [term for term in nest.terms if term.op is LOAD and term.access]
    stores = nest.stores
    for at, (value, out) in enumerate(stores):
        others = [other for _, other in stores[:at] if other.buffer is out.buffer]
        for load in loads:
            if load.access and load.access.buffer is out.buffer:
                # A GPU reads what it merely copies when it stores that, maybe after other stores.
                is_copied = any(load is other is not value for other, _ in stores)
                if load.args or (load.access == out and is_copied):
                    return True
                others += [load.access] * (load.access != out)
        if not all(are_apart(out, other, nest.extents) for other in others):
            return True
    return False


def temporary(
    nest: Nest, axes: Sequence[int], dtype: DType, frame: Frame, copies: Int = 1
) -> Access:
    """Room for `copies` of a value along these loops, and the first of them."""
    extents = [nest.extents[axis] for axis in axes]
    size = sym.product(map(sym.static_bound, (copies, *extents))) * dtype.itemsize
    steps = dict(zip(axes, sym.row_major(extents), strict=True))
    return Access(frame.reserve(size), dtype, 0, tuple(map(steps.get, range(len(nest.extents)))))
