"""Reduces each spelling of a layout to a `Placement`.

The order of elements in memory, which strides, offsets and swizzles state, is the compiler's to
choose, so those are checked and then set aside.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.frontend.context import current, is_tracing
from tilewright.frontend.layouts import (
    Broadcast,
    ComposedLayout,
    Layout,
    Partial,
    ShardLayout,
    Split,
    as_layout,
)
from tilewright.frontend.mesh import axes_of
from tilewright.frontend.values import AxisName, Coordinate, lift, resolved_axis, unwrap
from tilewright.ir import trees
from tilewright.layout import Split as Cut
from tilewright.ops.specs import Placed, Placement, describe
from tilewright.sym import Int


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
