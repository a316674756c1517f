"""`Mesh`: a grid of units, as a program declares it and as a `with` block sees it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError, choose_from, one_of
from tilewright.frontend import layouts
from tilewright.frontend.context import current
from tilewright.frontend.locate import MissingAttribute
from tilewright.frontend.values import AxisName, Coordinate, unwrap
from tilewright.ir import trees
from tilewright.ir.types import show_shape
from tilewright.layout import MeshAxis, MeshView, Topology
from tilewright.layout.mesh import STATED_LEVELS
from tilewright.ops import specs
from tilewright.sym import Int

_LANES = 32
"""The threads of a warp, in a program that declares none."""


def _arrangement(layout: Any) -> tuple[list[Any] | None, list[Any] | None, Any]:
    """The sizes, the strides and the first unit that a mesh's `layout` states."""
    layout, offset = layouts.as_layout(layout), 0
    if isinstance(layout, layouts.ComposedLayout) and layout.inner is None:
        layout, offset = layouts.as_layout(layout.outer), layout.offset
    if not isinstance(layout, layouts.Layout):
        return None if layout is None else [layout], None, offset
    strides = None if layout.strides is None else trees.leaves(layout.strides)
    return trees.leaves(layout.shape), strides, offset


class _OneAxis:
    """In a placement, a mesh of one axis stands for that axis."""

    def __rmatmul__(self, size: Any) -> Any:
        return size @ as_axes(self)

    def __matmul__(self, state: Any) -> Any:
        if not isinstance(state, layouts.Broadcast | layouts.Partial):
            raise ProgramError(
                "a mesh on the left of `@` takes `Broadcast()` or `Partial()`",
                help="to split a size over it, write the size first, as in `16 @ mesh`",
            )
        return as_axes(self) @ state


class Mesh(_OneAxis):
    """`with Mesh(("cta",), layout=(16, 8), names=("row", "col")) as m:` runs its block on 128
    units, numbered row-major."""

    def __init__(self, topologies: Any, layout: Any = None, names: Any = None) -> None:
        self._within = topologies._view if isinstance(topologies, OpenMesh) else None
        """A selection of units that it arranges anew."""
        listed = self._within.stated_levels if self._within else specs.listed(topologies)
        self._levels = tuple(t.level if isinstance(t, Topology) else t for t in listed)
        self._units = {t.level: t.size for t in listed if isinstance(t, Topology)}
        self._sizes, self._strides, self._offset = _arrangement(layout)
        count = len(self._levels if self._sizes is None else self._sizes)
        numbered = [f"axis{i}" for i in range(count)]
        self._names = tuple(numbered if names is None else specs.listed(names))
        for level in self._levels:
            one_of(STATED_LEVELS, level, "level")
        in_order = tuple(level for level in STATED_LEVELS if level in self._levels)
        if self._levels != in_order or not 0 < len(in_order) <= count:
            raise ProgramError(
                f"a mesh of {count} axes cannot span the levels {self._levels}",
                help=f"name levels once each, in the order {', '.join(STATED_LEVELS)}, "
                "with an axis each",
            )
        distinct = {name for name in self._names if isinstance(name, str)}
        if not len(distinct) == len(self._names) == count:
            raise ProgramError(
                f"a mesh of {count} axes cannot have the names {self._names}",
                help="give each axis a name of its own, as a string",
            )

    def __getattr__(self, name: str) -> AxisName:
        names = self.__dict__.get("_names", ())
        if name.startswith("__") or name not in names:
            raise MissingAttribute(f"this mesh has no axis `{name}`", help=choose_from(name, names))
        return AxisName(lambda: view_of(self).axes[self._names.index(name)])

    def __getitem__(self, index: Any) -> OpenMesh:
        return OpenMesh(view_of(self))[index]

    def __enter__(self) -> Any:
        raise ProgramError(
            "only a @func can open a mesh", help="decorate the function that holds this `with`"
        )

    def __exit__(self, *details: object) -> None:
        """Completes the protocol; `__enter__` never returns."""


class OpenMesh(_OneAxis):
    """What `with ... as m` binds: `m.name` is an axis, and `m[a:b]` some of the units."""

    def __init__(self, view: MeshView) -> None:
        self._view = view

    def __getattr__(self, name: str) -> Coordinate:
        if name.startswith("__"):
            raise AttributeError(name)
        axes = {axis.name: axis for axis in self._view.axes}
        if name not in axes:
            raise ProgramError(f"this mesh has no axis `{name}`", help=choose_from(name, axes))
        return Coordinate(axes[name])

    def __getitem__(self, index: Any) -> OpenMesh:
        axes = self._view.axes
        items = [slice(i, i + 1) if isinstance(i, int) else i for i in specs.listed(index)]
        if len(items) > len(axes) or not all(isinstance(item, slice) for item in items):
            raise ProgramError(
                "a mesh takes at most one slice per axis", help="write `m[:120]` or `m[:, 2:4]`"
            )
        return OpenMesh(MeshView((*map(_part, axes, items), *axes[len(items) :])))

    def __repr__(self) -> str:
        return f"Mesh({self._view})"


def _part(axis: MeshAxis, item: slice) -> MeshAxis:
    start = 0 if item.start is None else specs.size(unwrap(item.start))
    stop = axis.size if item.stop is None else specs.size(unwrap(item.stop))
    size = stop - start
    if not (item.step is None and sym.is_static(size)) or not (
        sym.proves_le(1, size) and sym.proves_le(stop, axis.size)
    ):
        raise ProgramError(
            f"units {start} to {stop} are not a part of `{axis}`, which has {axis.size}",
            help="select one or more adjacent units, with constant bounds and no step",
        )
    offset = axis.offset + start * axis.stride
    known = current("a mesh").tracing.axes
    return MeshAxis.of(axis.name, axis.stated_level, size, axis.stride, offset, known)


def view_of(mesh: Mesh | OpenMesh) -> MeshView:
    """The axes of a mesh in the current trace."""
    if isinstance(mesh, OpenMesh):
        return mesh._view
    context = current("a mesh")
    tracing, stated_units = context.tracing, context.units | mesh._units
    units = tracing.declared | {level: specs.size(unwrap(n)) for level, n in stated_units.items()}
    if mesh._sizes is None and not set(mesh._levels) <= set(units):
        raise ProgramError("this mesh has no layout", help="give its sizes, as in `layout=(8, 4)`")
    stated = [units[level] for level in mesh._levels] if mesh._sizes is None else mesh._sizes
    sizes = [specs.size(unwrap(size)) for size in stated]
    if not all(map(sym.is_static, sizes)) or any(
        type(s) is int and s < 1 for s in mesh._sizes or ()
    ):
        raise ProgramError(
            f"a mesh cannot have the layout {show_shape(sizes)}",
            help="each size is at least 1, and is a constant or an expression of DimVars",
        )
    groups = _by_level(mesh._levels, sizes, units)
    first, step = _first_and_step(mesh, sym.product(sizes))
    strides = iter(_strides(mesh, groups))
    axes: list[MeshAxis] = []
    for level, group in zip(mesh._levels, groups, strict=True):
        total = first + sym.product(group) * step
        if level in tracing.declared and not mesh._within:
            context.builder.require(
                sym.less_equal(total, tracing.declared[level]),
                f"this mesh needs {{}} {level} units, and the program declares {{}}",
                total,
                tracing.declared[level],
                help=f'shrink the layout, or enlarge `Topology("{level}", ...)`',
            )
        width = units.get("thread", _LANES) if level == "warp" and not mesh._within else 1
        for size in group:
            name, offset = mesh._names[len(axes)], 0 if axes else first * width
            stride = next(strides) * step * width
            axes.append(MeshAxis.of(name, level, size, stride, offset, tracing.axes))
        if not mesh._within:
            used = axes[-1].level
            tracing.used[used] = sym.maximum(tracing.used.get(used, 1), total * width)
    view = MeshView(tuple(axes))
    _check_lanes(context.builder.scope.mesh.enter(view))
    return view


def _check_lanes(view: MeshView) -> None:
    for warp, lane in itertools.combinations(view.axes, 2):
        if warp.stated_level != lane.stated_level and warp.overlaps(lane):
            raise ProgramError(
                f"the threads along `{lane}` do not fit in one of the warps along `{warp}`",
                help='beside a `warp` level, `Topology("thread", n)` gives the threads of one '
                f"warp, and is {_LANES} if left out",
            )


def hardware_units(declared: Mapping[str, Int], used: Mapping[str, Int]) -> dict[str, Int]:
    """The units of each level that a program runs on, with its warps counted as threads."""
    units = {**used, **declared}
    if "thread" in units or "warp" in units:
        lanes = declared.get("thread", _LANES if "warp" in units else 1)
        units["thread"] = sym.maximum(units.pop("warp", 1) * lanes, used.get("thread", 1))
    return units


def as_axes(stated: Any) -> Any:
    """An operand of `@` in a placement, with each mesh in it as its one axis."""
    if type(stated) is tuple:
        return tuple(map(as_axes, stated))
    if not isinstance(stated, Mesh | OpenMesh):
        return stated
    axes = axes_of(stated)
    if len(axes) != 1:
        raise ProgramError(
            f"a mesh of {len(axes)} axes cannot stand for one of them",
            help="write `N @ mesh.axis`, or `N @ (mesh.a, mesh.b)`",
        )
    return Coordinate(axes[0]) if isinstance(stated, OpenMesh) else axes[0]


def axes_of(mesh: Any) -> list[Any]:
    """The axes of a mesh, as a placement names them. An axis of a mesh that is not open stands for
    the open one that numbers the same units."""
    if isinstance(mesh, OpenMesh):
        return list(mesh._view.axes)
    if not isinstance(mesh, Mesh):
        raise ProgramError(f"{specs.describe(mesh)} is not a mesh", help="pass a `Mesh`")
    return [AxisName(functools.partial(_open_twin, mesh, at)) for at in range(len(mesh._names))]


def _open_twin(mesh: Mesh, at: int) -> MeshAxis:
    def geometry(axis: MeshAxis) -> tuple[Any, ...]:
        return axis.level, axis.size, axis.stride, axis.offset

    own = view_of(mesh).axes[at]
    opened = current().builder.scope.mesh.axes
    return next((axis for axis in opened if geometry(axis) == geometry(own)), own)


def _first_and_step(mesh: Mesh, count: Int) -> tuple[Int, Int]:
    """Where its units start in their level, and how far apart they are."""
    offset = specs.size(unwrap(mesh._offset))
    if len(mesh._levels) > 1 and (mesh._within or offset != 0):
        raise ProgramError(
            "a mesh of several levels cannot start inside them",
            help="nest one mesh for each level, and select units of each",
        )
    if mesh._within is None:
        return offset, 1
    wide = [axis for axis in mesh._within.axes if axis.size != 1]
    if count != mesh._within.units() or offset != 0:
        raise ProgramError(
            f"a layout of {count} units cannot arrange a selection of {mesh._within.units()}",
            help="make the sizes multiply to the number of units selected",
        )
    if any(a.stride != b.size * b.stride for a, b in itertools.pairwise(wide)):
        raise ProgramError(
            "only evenly spaced units can be arranged anew",
            help="slice the first axis of the mesh, and keep the others whole",
        )
    return sum(axis.offset for axis in mesh._within.axes), wide[-1].stride if wide else 1


def _strides(mesh: Mesh, groups: list[list[Int]]) -> list[Int]:
    """The stride of each axis within its level."""
    by_rows = [stride for group in groups for stride in sym.row_major(group)]
    if mesh._strides is None:
        return by_rows
    sizes = [size for group in groups for size in group]
    stated = [specs.size(unwrap(stride)) for stride in mesh._strides]
    if stated in (by_rows, [*sym.row_major(sizes)]):
        return by_rows
    pending = {at for at, size in enumerate(sizes) if size != 1}
    reached: Int = 1
    while (at := next((at for at in pending if stated[at] == reached), None)) is not None:
        pending.remove(at)
        reached = reached * sizes[at]
    if pending or len(groups) > 1:
        raise ProgramError(
            f"a mesh of sizes {show_shape(sizes)} cannot have the strides {show_shape(stated)}",
            help="number the units of one level once each, with no gaps; or leave the strides out",
        )
    return [by_rows[at] if size == 1 else stated[at] for at, size in enumerate(sizes)]


def _by_level(levels: Sequence[str], sizes: list[Int], units: dict[str, Int]) -> list[list[Int]]:
    """Axes go to a level, left to right, until their product is its size."""
    groups = []
    for at, level in enumerate(levels[:-1]):
        room = len(sizes) - (len(levels) - at - 1)
        counts = (n for n in range(1, room + 1) if sym.product(sizes[:n]) == units.get(level))
        count = next(counts, 1 if room == 1 else None)
        if count is None:
            raise ProgramError(
                f"it is not clear which of the axes {show_shape(sizes)} are of the {level} level",
                help=f'declare `Topology("{level}", size)` with the product of those axes',
            )
        groups.append(sizes[:count])
        sizes = sizes[count:]
    return [*groups, sizes]
