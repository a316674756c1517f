"""Decides when `x[window] += value` in a mesh adds the values of many units into one tensor.

It does if the mesh only adds to `x`, and the units' windows may meet. Windows that keep apart are
read, changed and written back like any other.
"""

from __future__ import annotations

import ast
import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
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
    if not any(_may_meet(sides, axis) for axis in adding) and (
        not window or _keep_apart(_sides(window, "extents"), adding)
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


def _trips(sides: Sequence[_Side], kept: Container[Var] = ()) -> set[tuple[_Side, ...]]:
    """The window in its loops' first trips, and in their last. Those that are `kept` stay open."""
    return {
        tuple((_at_bound(start, end, kept), _at_bound(size, end, kept)) for start, size in sides)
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


def _keep_apart(sides: Sequence[_Side], axes: frozenset[MeshAxis]) -> bool:
    """Whether a proof, or else a whole listing, shows that no two windows overlap, as those at
    `m.i + m.j` and at `m.i % 100` do. Where neither settles it, the answer is no."""
    if axes <= {axis for side in sides for axis in _separated(*side, axes)}:
        return True
    shifts = (start - sym.substitute(start, dict.fromkeys(axes, 0)) for start, _ in sides)
    others = sym.free_vars(shifts) - axes
    ranges = {
        var: range(sym.lower_bound(var) // step * step, sym.upper_bound(var) + 1, step)
        for var in sorted(axes | others, key=lambda var: var.key)
        for step in [var.multiple_of]
    }
    if math.prod(-((x.start - x.stop) // x.step) for x in ranges.values()) > _MOST_UNITS:
        return False
    listed = [*sides, *((var, 1) for var in ranges if var in others)]
    return not any(_overlap(trip, ranges) for trip in _trips(listed, others))


def _separated(start: Int, size: Int, axes: frozenset[MeshAxis]) -> Iterable[MeshAxis]:
    """The axes whose coordinates are the digits of a side's start, in a mixed radix."""
    steps = {x: sym.substitute(start, {x: x + 1}) - start for x in axes & varying_axes([start])}
    steps = {x: -step if sym.upper_bound(step) < 0 else step for x, step in steps.items()}
    for axis in sorted(steps, key=lambda axis: (sym.upper_bound(steps[axis]), axis.key)):
        if not sym.proves_le(size, step := steps[axis]) or axes & varying_axes([step]) - {axis}:
            return ()
        if len(steps) > 1 and axis in varying_axes([step]):
            return ()
        size = step * axis.size
    return steps


def _overlap(sides: Sequence[_Side], ranges: Mapping[Var, range]) -> bool:
    """Lists the windows at each point of the `ranges`, with the other sizes at their largest."""
    values: dict[Var, Any] = {
        var: sym.upper_bound(var) if var.kind is VarKind.DIM else max(0, sym.lower_bound(var))
        for var in sym.free_vars(sides)
    }
    values = {var: min(value, _LARGE_SIZE) for var, value in values.items()}
    points = [x.ravel() for x in np.meshgrid(*ranges.values())]
    values.update(zip(ranges, points, strict=True))
    try:
        found = [[evaluate_each(x, values) + 0 * points[0] for x in side] for side in sides]
    except OverflowError:
        return True
    windows, staggered = np.array(found), 0
    windows = windows[..., (windows[:, 1] > 0).all(0)]
    for dim in range(len(sides)):
        starts, sizes = windows[..., np.lexsort(np.roll(windows[:, 0], dim, 0))].swapaxes(0, 1)
        stops = starts + sizes
        meets = (starts[:, 1:] < stops[:, :-1]) & (starts[:, :-1] < stops[:, 1:])
        if meets.all(0).any():
            return True
        staggered += (meets & (starts[:, 1:] != starts[:, :-1]))[-1 - dim].any()
    return staggered > 1  # windows that meet need not then be neighbours in any order


def _at_bound(start: Int, end: str, kept: Container[Var]) -> Int:
    while loops := [x for x in sym.free_vars([start]) if x.kind is VarKind.LOOP and x not in kept]:
        start = sym.substitute(start, {var: getattr(var, end) for var in loops})
    return start
