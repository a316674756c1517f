"""The `gpu` level: its axes, and which rank has which coordinates."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import MESH, Function, TensorType
from tilewright.layout import Layout, MeshAxis
from tilewright.sym import Int, Var

LEVEL = "gpu"
Axes = frozenset[MeshAxis]


def device_axes(axes: Iterable[Var]) -> Axes:
    """Those that tell devices apart."""
    return frozenset(a for a in axes if _is_device(a) and isinstance(a, MeshAxis) and a.size != 1)


def inner_axes(axes: Iterable[MeshAxis]) -> Axes:
    return frozenset(axis for axis in axes if axis.level != LEVEL)


def _is_device(var: Var) -> bool:
    return isinstance(var, MeshAxis) and var.level == LEVEL


def meets(axis: MeshAxis, others: Iterable[MeshAxis]) -> bool:
    return any(map(axis.overlaps, others))


def in_order(axes: Iterable[MeshAxis]) -> tuple[MeshAxis, ...]:
    """Outermost first, and alike in every process."""
    return tuple(sorted(axes, key=lambda axis: (-sym.upper_bound(axis.stride), axis.name)))


def on_device(layout: Layout) -> Layout:
    """What a layout says of the units inside one device."""
    return Layout(
        tuple(split for split in layout.splits if split.axis.level != LEVEL),
        inner_axes(layout.partial),
        layout.single,
        inner_axes(layout.varies),
        tuple(block for block in layout.blocks if block.axis.level != LEVEL),
    )


def with_layout_of(type: TensorType, model: TensorType) -> TensorType:
    return replace(type, layout=on_device(model.layout))


def coordinate(axis: MeshAxis, rank: Int) -> Int:
    return sym.mod(sym.floordiv(rank, axis.stride), axis.size)


def coordinates(variables: Iterable[Var], rank: Int) -> dict[Var, Int]:
    """The values on one rank of the device coordinates among `variables`."""
    return {a: coordinate(a, rank) for a in variables if isinstance(a, MeshAxis) and _is_device(a)}


def group_of(axes: Iterable[MeshAxis], rank: int) -> list[int]:
    """The ranks that differ from `rank` only along these axes, itself included, in rising order."""
    ranks = [rank]
    for axis in axes:
        own = coordinate(axis, rank)
        steps = [(at - own) * axis.stride for at in range(sym.upper_bound(axis.size))]
        ranks = [other + sym.upper_bound(step) for other in ranks for step in steps]
    return sorted(ranks)


def declared_count(function: Function) -> Int:
    """How many devices the program runs on. With no `gpu` level, 0."""
    return next((level.size for level in function.topologies if level.level == LEVEL), 0)


def mesh_axes(function: Function, count: int) -> tuple[MeshAxis, ...]:
    """The device axes of every mesh. Each must repeat a whole number of times over the devices."""
    axes: dict[MeshAxis, None] = {}
    for node in function.body.walk():
        for axis in filter(_is_device, node.attrs["mesh"].axes if node.op is MESH else ()):
            span = axis.size * axis.stride
            if not isinstance(span, int) or count % span:
                raise ProgramError(
                    f"the mesh axis `{axis}` spans {span} devices, "
                    f"which does not divide the {count} that run the program",
                    span=node.span,
                    help="give the mesh fixed sizes whose product is the number of devices",
                )
            axes[axis] = None
    return tuple(axes)
