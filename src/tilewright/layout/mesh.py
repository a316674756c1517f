"""A mesh views the units of one or more hardware levels as a grid."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass
from typing import TypeAlias, cast
from weakref import WeakValueDictionary

from tilewright import sym
from tilewright.errors import ProgramError, one_of
from tilewright.sym import Int, Var, VarKind

LEVELS = ("gpu", "cta", "thread")
STATED_LEVELS = ("gpu", "cta", "warp", "thread")
"""The levels that a program may name. A warp is a run of adjacent units of the thread level, and
beside it `thread` counts the lanes of one warp."""

Axes: TypeAlias = "MutableMapping[object, MeshAxis]"
"""Interns mesh axes. Terms are ordered by the age of their variables, so each trace has a table of
its own: otherwise a program's source would depend on what was compiled before it."""
_AXES: Axes = WeakValueDictionary()


@dataclass(frozen=True)
class Topology:
    """Declares that a program runs on `size` units of one level."""

    level: str
    size: Int

    def __post_init__(self) -> None:
        one_of(STATED_LEVELS, self.level, "level")
        if not isinstance(self.size, int | sym.Sym) or sym.upper_bound(self.size) < 1:
            raise ProgramError(
                f"a level cannot have {self.size!r} units", help="give a positive integer"
            )


class MeshAxis(Var):
    """One axis of a mesh. As a variable, it is a unit's coordinate along that axis.

    Coordinate `i` is `offset + i * stride` units into the level. Axes with one name and one
    geometry are one object, so a mesh that is opened again keeps the placements made in it.
    """

    stated_level: str
    level: str
    size: Int
    stride: Int
    offset: Int

    @staticmethod
    def of(
        name: str, level: str, size: Int, stride: Int, offset: Int = 0, known: Axes = _AXES
    ) -> MeshAxis:
        identity = (name, level, size, stride, offset)
        axis = known.get(identity)
        if axis is None:
            axis = known[identity] = MeshAxis(name, 0, size - 1, VarKind.COORDINATE)
            axis.stated_level, axis.level = level, "thread" if level == "warp" else level
            axis.size, axis.stride, axis.offset = size, stride, offset
            axis.follows = frozenset((axis,))
        return axis

    def is_part_of(self, other: MeshAxis) -> bool:
        """Whether it is what `mesh[start:stop]` leaves of the other."""
        own, whole = ((axis.name, axis.stated_level, axis.stride) for axis in (self, other))
        return own == whole and sym.proves_le(self.size + 1, other.size)

    def overlaps(self, other: MeshAxis) -> bool:
        """Whether the two number some of the same units, so that they are not independent."""
        return self.level == other.level and not (
            sym.proves_le(self.size * self.stride, other.stride)
            or sym.proves_le(other.size * other.stride, self.stride)
            or 1 in (self.size, other.size)
        )


def varying_axes(values: Iterable[object]) -> frozenset[MeshAxis]:
    """The mesh axes along which the expressions among `values` differ from unit to unit."""
    axes = frozenset(axis for var in sym.free_vars(values) for axis in var.follows)
    return cast("frozenset[MeshAxis]", axes)


@dataclass(frozen=True)
class MeshView:
    """The axes of one mesh, outermost first."""

    axes: tuple[MeshAxis, ...] = ()

    @property
    def levels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(axis.level for axis in self.axes))

    @property
    def stated_levels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(axis.stated_level for axis in self.axes))

    def units(self, level: str | None = None) -> Int:
        """How many units it has in all, or along one level."""
        return sym.product(axis.size for axis in self.axes if level in (None, axis.level))

    def enter(self, inner: MeshView) -> MeshView:
        """The units at work inside `inner`: it re-views its own levels and keeps the others."""
        levels = inner.stated_levels
        axes = [*(axis for axis in self.axes if axis.stated_level not in levels), *inner.axes]
        return MeshView(tuple(sorted(axes, key=lambda a: STATED_LEVELS.index(a.stated_level))))

    def __str__(self) -> str:
        return ", ".join(f"{axis.stated_level}.{axis.name}={axis.size}" for axis in self.axes)
