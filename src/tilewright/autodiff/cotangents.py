"""The cotangents of one region's values, each as a list of terms that are summed on demand.

A term is a `Scatter` that adds into the value that it names as its target. It may cover a window or
some rows, and then costs no more than those. A term that varies along more mesh axes than its value
is summed over those units. Terms are f32, or narrower floats that no arithmetic has touched.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright import sym
from tilewright.autodiff.activity import Activity
from tilewright.autodiff.algebra import Expr, cast, cotangent_type, meeting, repeated_axes, zeros
from tilewright.autodiff.overwrites import are_apart
from tilewright.ir import Builder, Node, Region, TensorType, Value
from tilewright.layout import MeshAxis, varying_axes
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.generate import UNWRITTEN
from tilewright.ops.scatter import Scatter
from tilewright.ops.slicing import INSERT
from tilewright.sym import Int

_MOST_INSERTED = 64


def window_term(x: Value, update: Value, offsets: Sequence[Int] = ()) -> Scatter:
    rank = x.type.rank
    return Scatter(x, update, (), (), tuple(offsets) or (0,) * rank, (1,) * rank)


def is_window(term: Scatter) -> bool:
    return not term.dims and set(term.steps) <= {1}


def is_whole(term: Scatter) -> bool:
    covers = term.update.type.extents == term.target.type.extents
    return covers and is_window(term) and set(term.offsets) <= {0}


def varying_along(term: Scatter) -> frozenset[MeshAxis]:
    return varying_axes(term.offsets).union(*(x.type.varies for x in (term.update, *term.indices)))


@dataclass
class Cotangents:
    b: Builder
    region: Region
    activity: Activity
    terms: dict[Value, list[Scatter]] = field(default_factory=lambda: defaultdict(list))
    private: dict[Value, frozenset[MeshAxis]] = field(default_factory=dict)
    """Further axes along which each unit sums a value's terms for itself."""

    def wants(self, x: Value) -> bool:
        return x in self.activity.values

    def has(self, x: Value) -> bool:
        return bool(self.terms.get(x))

    def axes_of(self, x: Value) -> frozenset[MeshAxis]:
        return x.type.varies.union(self.private.get(x, ()))

    @functools.cached_property
    def readers(self) -> dict[Value, list[Node]]:
        """The nodes through which each value has a gradient."""
        found = defaultdict(list)
        for node in self.region.nodes:
            for x in dict.fromkeys(node.inputs) if any(map(self.wants, node.results)) else ():
                found[x].append(node)
        return found

    def add_term(self, term: Scatter) -> None:
        if self.wants(term.target):
            self.terms[term.target].append(term)

    def add(self, x: Value, update: Value) -> None:
        """Adds to the first elements along each axis."""
        self.add_term(window_term(x, update))

    def add_broadcast(self, x: Value, update: Expr, space: TensorType) -> None:
        """For an operand that was broadcast to `space`. The update may be summed already."""
        total = update.reduce(repeated_axes(x.type, space)).value
        total = views.window(self.b, total, meeting(x.type, space))
        self.add(x, views.permute(self.b, total, range(space.rank - x.type.rank, space.rank)))

    def __getitem__(self, x: Value) -> Expr:
        return Expr(self.b, self.total(x))

    def total(self, x: Value) -> Value:
        """The sum of the terms so far, with the capacities and extents of `x`."""
        b, own = self.b, self.axes_of(x)
        whole, parts = [], []
        for term in self.terms[x]:
            if is_whole(term) and varying_along(term) <= own:
                whole.append(Expr(b, views.window(b, term.update, x.type)))
            else:
                parts.append(term)
        if whole:
            total = views.window(b, functools.reduce(operator.add, whole).value, x.type)
        else:
            total, parts = self._side_by_side(x.type.varying(own), parts)
        for term in parts:
            total = self._added(cast(b, total), term)
        total.name = total.name or (x.name and f"d_{x.name}")
        self.terms[x] = [window_term(x, total)]
        return total

    def _side_by_side(self, like: TensorType, terms: list[Scatter]) -> tuple[Value, list[Scatter]]:
        """Zeros, with the first windows that keep apart written into them; and the other terms."""
        b, placed, rest = self.b, list[Scatter](), list[Scatter]()
        for term in terms:
            fits = (
                is_window(term)
                and varying_along(term) <= like.varies
                and len(placed) < _MOST_INSERTED
            )
            spans = ((x.offsets, x.update.type.extents) for x in placed)
            is_apart = fits and all(
                are_apart(x, (term.offsets, term.update.type.extents)) for x in spans
            )
            (placed if is_apart else rest).append(term)
        is_tiled = placed and not like.varies and all(map(sym.is_static, placed[0].offsets))
        total = b.emit(UNWRITTEN, type=cotangent_type(like)) if is_tiled else zeros(b, like)
        for term in placed:
            total = b.emit(INSERT, total, cast(b, term.update), offsets=term.offsets)
        return total, rest

    def _added(self, total: Value, term: Scatter) -> Value:
        b, update = self.b, cast(self.b, term.update)
        shared = (varying_along(term) | b.scope.control) - total.type.varies
        if shared or not is_window(term):
            return term._replace(target=total, update=update, combine=ew.ADD, shared=shared).emit(b)
        part = Expr(b, views.window(b, total, update.type, term.offsets)) + Expr(b, update)
        return b.emit(INSERT, total, views.window(b, part.value, update.type), offsets=term.offsets)
