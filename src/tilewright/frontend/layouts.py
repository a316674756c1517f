"""The long spellings of a placement: explicit layouts, swizzles and partial values.

All of them come down to a `Placement`. The order of elements in memory, which strides, offsets and
swizzles state, is the compiler's to choose, so those are checked and then set aside.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError, choose_from
from tilewright.frontend import trees
from tilewright.frontend.context import current, is_tracing
from tilewright.frontend.values import AxisName, Coordinate, lift, resolved_axis, unwrap
from tilewright.layout import Split as Cut
from tilewright.ops.specs import Placed, Placement, describe, integer
from tilewright.sym import Int

_REDUCTIONS = ("sum", "max", "min")


@dataclass(frozen=True)
class Split:
    """One axis of a `ShardLayout`'s mesh cuts this axis of its layout."""

    axis: int


@dataclass(frozen=True)
class Broadcast:
    """Each unit along a mesh axis holds a copy."""

    def __rmatmul__(self, mesh_axis: Any) -> Broadcast:
        return self


@dataclass(frozen=True, eq=False)
class Partial:
    """`mesh.axis @ Partial("sum")`: each unit along that axis holds one term."""

    reduction: str = "sum"
    mesh_axis: Any = None

    def __post_init__(self) -> None:
        if self.reduction not in _REDUCTIONS:
            raise ProgramError(
                f"a value cannot be a partial {describe(self.reduction)}",
                help=choose_from(self.reduction, _REDUCTIONS),
            )

    def __rmatmul__(self, mesh_axis: Any) -> Partial:
        return replace(self, mesh_axis=mesh_axis)


@dataclass(frozen=True)
class Swizzle:
    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        bits, base, shift = (integer(x, "a swizzle's field") for x in vars(self).values())
        if min(bits, base) < 0 or abs(shift) < bits:
            raise ProgramError(
                f"{self} is not a swizzle", help="keep bits >= 0, base >= 0 and abs(shift) >= bits"
            )


class _Sugar:
    def __add__(self, offset: Any) -> ComposedLayout:
        return ComposedLayout(None, offset, self)

    def __or__(self, swizzle: Any) -> ComposedLayout:
        return ComposedLayout(swizzle, 0, self)

    def __matmul__(self, states: Any) -> tuple[Any, Any]:
        return self, states


@dataclass(frozen=True, eq=False)
class Layout(_Sugar):
    """Sizes and their strides. Both may be nested."""

    shape: Any
    strides: Any = None

    def __post_init__(self) -> None:
        sizes, strides = trees.leaves(self.shape), trees.leaves(self.strides)
        if self.strides is not None and len(sizes) != len(strides):
            raise ProgramError(
                f"a layout of {len(sizes)} sizes cannot have {len(strides)} strides",
                help="give one stride for each size, or none",
            )


@dataclass(frozen=True, eq=False)
class ComposedLayout(_Sugar):
    inner: Any
    offset: Any
    outer: Any


@dataclass(frozen=True, eq=False)
class ShardLayout(_Sugar):
    """A layout, and a `Split`, a `Broadcast` or a `Partial` for each axis of a mesh."""

    layout: Any
    attrs: Sequence[Any]
    mesh: Any


def sugar(op: ast.AST, left: Any, right: Any) -> Any:
    """`left`, as a layout if it is the tuple in `dims @ {...}`, `dims + 4` or `dims | swizzle`."""
    if type(left) is tuple and (
        (isinstance(op, ast.MatMult) and isinstance(right, set))
        or (isinstance(op, ast.Add) and type(right) is int)
        or (isinstance(op, ast.BitOr) and isinstance(right, Swizzle))
    ):
        return as_layout(left)
    return left


def as_layout(stated: Any) -> Any:
    """`sizes` or `(sizes, strides)` as a `Layout`."""
    if not isinstance(stated, tuple | list):
        return stated
    is_pair = len(stated) == 2 and all(isinstance(part, tuple | list) for part in stated)
    return Layout(*stated) if is_pair else Layout(tuple(stated))


def is_layout(stated: Any) -> bool:
    return isinstance(stated, tuple | list | _Sugar)


def placement(stated: Any, shape: Sequence[Int] | None = None) -> Placement:
    """What any spelling says of a tensor of this shape."""
    entries, partial = _entries(stated)
    if is_tracing():
        entries, partial = unwrap(entries), [*map(resolved_axis, partial)]
    elif isinstance(entries, list):
        entries = [entry if isinstance(entry, sym.Sym) else lift(entry) for entry in entries]
    result = Placement.parse(entries)
    if shape is not None and len(shape) != len(result.shape):
        result = _regrouped(result, shape) or _straddling(result, shape) or result
    for axis in partial:
        if any(split.axis is axis for split in result.splits):
            raise ProgramError(
                f"a tensor cannot be both split and partial along `{axis}`",
                help="use each mesh axis at most once in a placement",
            )
    return result._replace(partial=frozenset(partial))


def _entries(stated: Any) -> tuple[Any, list[Any]]:
    """A size, placed or not, for each axis of the layout; and the mesh axes that are partial."""
    match stated:
        case (inner, set() as states):
            entries, partial = _entries(inner)
            return entries, [*partial, *map(_partial_axis, states - {Broadcast()})]
        case (sizes, strides, set() as states):
            return _entries((Layout(sizes, strides), states))
        case ShardLayout():
            return _sharded(stated)
        case ComposedLayout(inner, _, outer):
            return _entries(inner if outer is None else outer)
        case Layout(shape):
            return trees.leaves(shape), []
        case tuple() | list():
            return _entries(as_layout(stated))
    return stated, []


def _partial_axis(state: Any) -> Any:
    axis = state.mesh_axis if isinstance(state, Partial) else None
    if not isinstance(axis, Coordinate | AxisName):
        raise ProgramError(
            f"{describe(state)} is not the state of a mesh axis",
            help='write `dims @ {mesh.axis @ P("sum")}`',
        )
    return axis.value if isinstance(axis, Coordinate) else axis


def _sharded(layout: ShardLayout) -> tuple[list[Any], list[Any]]:
    from tilewright.frontend.mesh import axes_of

    (entries, partial), axes = _entries(layout.layout), axes_of(layout.mesh)
    if not isinstance(entries, tuple | list) or not isinstance(layout.attrs, tuple | list):
        raise ProgramError(
            "a ShardLayout takes a layout and a tuple of attrs, and has "
            f"{describe(layout.layout)} and {describe(layout.attrs)}",
            help="write `ShardLayout(Layout(sizes), (Split(0), Broadcast()), mesh)`",
        )
    entries = [*entries]
    if len(axes) != len(layout.attrs):
        raise ProgramError(
            f"a ShardLayout over {len(axes)} mesh axes cannot have {len(layout.attrs)} attrs",
            help="give a Split, a Broadcast or a Partial for each axis of the mesh",
        )
    for axis, attr in zip(axes, layout.attrs, strict=True):
        if isinstance(attr, Partial):
            partial.append(axis)
        elif isinstance(attr, Split) and attr.axis in range(len(entries)):
            old = entries[attr.axis]
            old = old if isinstance(old, Placed) else Placed(old, ())
            entries[attr.axis] = Placed(old.size, (*old.axes, axis))
        elif not isinstance(attr, Broadcast):
            raise ProgramError(
                f"{describe(attr)} is not an attr for a layout of {len(entries)} axes",
                help="use `Broadcast()`, `Partial()`, or `Split(i)` with an axis of the layout",
            )
    return entries, partial


def _regrouped(factored: Placement, shape: Sequence[Int]) -> Placement | None:
    """A layout that writes some axes as several factors, over the tensor's own axes."""
    owners: list[int] = []
    for dim, size in enumerate(shape):
        start = len(owners)
        ends = range(start + (size != 1), len(factored.shape) + 1)
        end = next((end for end in ends if sym.product(factored.shape[start:end]) == size), None)
        if end is None:
            return None
        owners += [dim] * (end - start)
    if not shape or sym.product(factored.shape[len(owners) :]) != 1:
        return None
    owners += [len(shape) - 1] * (len(factored.shape) - len(owners))
    if is_tracing():
        _take_as_blocks(_interleaving(factored, owners))
    splits = tuple(split._replace(dim=owners[split.dim]) for split in factored.splits)
    return Placement(tuple(shape), splits)


def _straddling(factored: Placement, shape: Sequence[Int]) -> Placement | None:
    """A layout whose factors cross the tensor's axes, as a matrix instruction's fragments do. Each
    mesh axis cuts the first axis that it still divides, from the one where its factor starts."""
    sizes = factored.shape
    if len(sizes) < len(shape) or sym.product(sizes) != sym.product(shape):
        return None
    if not shape or not all(type(size) is int and size > 0 for size in (*sizes, *shape)):
        return None
    left, splits = list(shape), []
    for split in factored.splits:
        before = sym.product(sizes[: split.dim])
        units = getattr(split.axis, "size", sizes[split.dim])  # a closed mesh has no sizes yet
        first = sum(sym.proves_le(sym.product(shape[:end]), before) for end in range(1, len(shape)))
        dims = [*range(first, len(shape)), *range(first)]
        dim = next((dim for dim in dims if sym.mod(left[dim], units) == 0), first)
        left[dim] = sym.ceildiv(left[dim], units)
        splits.append(split._replace(dim=dim))
    _take_as_blocks(splits)
    return Placement(tuple(shape), tuple(splits))


def _take_as_blocks(interleaving: Sequence[Cut]) -> None:
    if interleaving and is_tracing():
        current().tracing.interleaved.update(split.axis for split in interleaving)
        current().builder.warn(
            "this layout interleaves the units' elements; each unit is given one contiguous block "
            "of the same size instead"
        )


def _interleaving(factored: Placement, owners: Sequence[int]) -> list[Cut]:
    """The splits outside which lies a factor of which a unit keeps several values."""
    return [
        split
        for split in factored.splits
        if any(
            size != sym.product(other.axis.size for other in factored.splits if other.dim == outer)
            for outer, size in enumerate(factored.shape[: split.dim])
            if owners[outer] == owners[split.dim]
        )
    ]
