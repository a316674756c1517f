"""Decides when `x[window] += value` in a mesh adds the values of many units into one tensor.

It does if the mesh only adds to `x`, and the units' windows may meet. Windows that keep apart are
read, changed and written back like any other.
"""

from __future__ import annotations

import ast
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from tilewright import sym
from tilewright.frontend.context import current
from tilewright.frontend.values import Tracer, unwrap, unwrap_index, wrap
from tilewright.ir import Builder, Node, Storage, Value
from tilewright.layout import MeshAxis, varying_axes
from tilewright.lazy import np
from tilewright.ops import assignment, views
from tilewright.ops import elementwise as ew
from tilewright.ops.blocks import global_type
from tilewright.sym import Int, Var, VarKind
from tilewright.sym.arrays import evaluate_each

_NEIGHBOURS = 64
"""The units whose windows are compared with the first one's."""
_MOST_UNITS, _LARGE_SIZE = 1 << 18, 1 << 24
"""Of a listing of the windows."""

_Side: TypeAlias = tuple[Int, Int]
"""A window's lowest element along an axis, and how far it reaches from there."""


def added_to(statement: ast.AST) -> ast.expr | None:
    """The `x` of `x += v` or `x[index] += v`, or of `-=`."""
    if not (isinstance(statement, ast.AugAssign) and isinstance(statement.op, ast.Add | ast.Sub)):
        return None
    target = statement.target
    return target.value if isinstance(target, ast.Subscript) else target


def only_added_to(body: Sequence[ast.stmt]) -> set[str]:
    """The variables that these statements add to, and perhaps return, but never read or replace."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    added = [*filter(None, map(added_to, nodes))]
    harmless = [node.value for node in nodes if getattr(node, "attr", "") in ("shape", "dtype")]  # type: ignore[attr-defined]
    for returned in (node.value for node in nodes if isinstance(node, ast.Return)):
        harmless += getattr(returned, "elts", [returned])

    def names(among: Sequence[ast.AST]) -> Counter[str]:
        return Counter(node.id for node in among if isinstance(node, ast.Name))

    return names(added).keys() - (names(nodes) - names(added + harmless)).keys()


def accumulates(b: Builder, x: Value, part: Value, change: Any, axes: frozenset[MeshAxis]) -> bool:
    """`part` is the window of `x`, and `axes` are those of the meshes that only add to it. If the
    answer is yes, the views that made `part` are taken back."""
    if not axes or x.type.storage is not Storage.gmem:
        return False
    made, value = [], unwrap(change)
    while part is not x and part.node and part.node.op.is_view:
        made.append(part.node)
        part = part.node.operands[0]
    window = next((node for node in made if node.op is views.WINDOW), None)
    sides = _sides(window, "shape") if window else []
    types = [x.type, *([value.type] if isinstance(value, Value) else [])]
    varying = b.scope.control.union(varying_axes(sides), types[-1].varies, varying_axes([value]))
    placed = {split.axis for type in types for split in global_type(type).layout.splits}
    adding = (axes & varying) - x.type.varies - placed
    if not any(_may_meet(sides, axis) for axis in adding) and not (
        window and any(_do_meet(trip, adding) for trip in _trips(_sides(window, "extents")))
    ):
        return False
    b.scope.nodes[:] = [node for node in b.scope.nodes if node not in made]
    return True


def added(x: Tracer, index: Any, op: ast.AST, change: Any, axes: frozenset[MeshAxis]) -> Any:
    """`x` after `x[index] += change`, or `-=`."""
    b, target = current().builder, unwrap(x)
    value = ew.unify(b, [target, unwrap(change)])[1]
    value = ew.NEG(b, value) if isinstance(op, ast.Sub) else value
    return wrap(assignment.write(b, target, unwrap_index(index), value, axes, combine=ew.ADD))


def _sides(window: Node, sizes: str) -> list[_Side]:
    walks = zip(*(window.attrs[key] for key in ("starts", sizes, "steps")), strict=True)
    return [
        (start + min(step, 0) * (size - 1), abs(step) * (size - 1) + 1)
        for start, size, step in walks
    ]


def _trips(sides: Sequence[_Side]) -> set[tuple[_Side, ...]]:
    """The window in its loops' first trips, and in their last."""
    return {
        tuple((_at_bound(start, end), _at_bound(size, end)) for start, size in sides)
        for end in ("lo", "hi")
    }


def _may_meet(sides: Sequence[_Side], axis: MeshAxis) -> bool:
    """Whether a unit's window may overlap the first unit's, in their loops' first or last trips."""

    def is_apart(start: Int, size: Int, unit: int) -> bool:
        if any(
            v.kind is VarKind.DATA and axis in varying_axes([v]) for v in sym.free_vars([start])
        ):
            return False
        distance = sym.substitute(start, {axis: unit}) - sym.substitute(start, {axis: 0})
        return sym.proves_le(size, distance) or sym.proves_le(size, -distance)

    trips, units = _trips(sides), range(1, min(sym.upper_bound(axis.size), _NEIGHBOURS + 1))
    return axis not in varying_axes(sides) or any(
        not any(is_apart(*side, unit) for side in trip) for trip in trips for unit in units
    )


def _do_meet(sides: Sequence[_Side], axes: frozenset[MeshAxis]) -> bool:
    """Whether a listing at the largest sizes shows any two windows that overlap, as those at
    `m.i + m.j` and at `m.i % 100` do."""

    def is_band(start: Int, size: Int, axis: MeshAxis) -> bool:
        step = sym.substitute(start, {axis: axis + 1}) - start
        return axes & varying_axes([start]) == {axis} and sym.proves_le(size, step)

    if all(any(is_band(*side, axis) for side in sides) for axis in axes):
        return False
    ordered = sorted(axes, key=lambda axis: axis.key)
    counts = [sym.upper_bound(axis.size) for axis in ordered]
    while math.prod(counts) > _MOST_UNITS:
        counts[counts.index(max(counts))] //= 2
    values: dict[Var, Any] = {
        var: sym.upper_bound(var) if var.kind is VarKind.DIM else max(0, sym.lower_bound(var))
        for var in sym.free_vars(sides)
    }
    values = {var: min(value, _LARGE_SIZE) for var, value in values.items()}
    values.update(zip(ordered, np.indices(counts).reshape(len(counts), -1), strict=True))
    try:
        found = [[evaluate_each(x, values) + 0 * values[ordered[0]] for x in s] for s in sides]
    except OverflowError:
        return False
    windows = np.array(found)
    windows = windows[..., (windows[:, 1] > 0).all(0)]
    for dim in range(len(sides)):
        starts, sizes = windows[..., np.lexsort(np.roll(windows[:, 0], dim, 0))].swapaxes(0, 1)
        stops = starts + sizes
        if ((starts[:, 1:] < stops[:, :-1]) & (starts[:, :-1] < stops[:, 1:])).all(0).any():
            return True
    return False


def _at_bound(start: Int, end: str) -> Int:
    while loops := [var for var in sym.free_vars([start]) if var.kind is VarKind.LOOP]:
        start = sym.substitute(start, {var: getattr(var, end) for var in loops})
    return start
