"""The shape and dtype rules that op families share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import DType, Storage, TensorType
from tilewright.ir.types import show_shape
from tilewright.layout import Layout
from tilewright.sym import Int

Axis = tuple[Int, Int]
"""A capacity and a valid extent."""


def axis_of(type: TensorType, dim: int) -> Axis:
    return type.shape[dim], type.extents[dim]


def intersect(left: Axis, right: Axis) -> Axis | None:
    """The elements that two axes have in common, or None if they are of different sizes."""
    if left[0] == right[0]:
        return left[0], sym.minimum(left[1], right[1])
    if left[1] == right[1]:
        return sym.minimum(left[0], right[0]), left[1]
    return None


def _broadcast_axis(left: Axis, right: Axis) -> Axis | None:
    if (left[0] == 1) == (right[0] == 1):
        return intersect(left, right)
    unit, other = (left, right) if left[0] == 1 else (right, left)
    return other[0], other[1] * unit[1]  # a clipped unit axis leaves nothing to repeat


def broadcast(op: str, types: Sequence[TensorType]) -> TensorType:
    """The type that the operands share under NumPy's broadcasting. It has the first's dtype."""
    first = types[0]
    if all(type is first or type == first for type in types):
        return first
    rank = max(type.rank for type in types)
    padded = [type.padded(rank) for type in types]
    axes = []
    for dim in range(rank):
        axis = axis_of(padded[0], dim)
        for type in padded[1:]:
            merged = _broadcast_axis(axis, axis_of(type, dim))
            if merged is None:
                shapes = " and ".join(show_shape(t.shape) for t in types if t.rank)
                raise ProgramError(
                    f"`{op}` cannot broadcast shapes {shapes}: axis {dim - rank} is "
                    f"{axis[0]} in one and {type.shape[dim]} in the other",
                    help="make the sizes equal, or give one of them size 1",
                )
            axis = merged
        axes.append(axis)
    placed = [type.layout for type in padded if type.storage is not Storage.umat]
    return TensorType(
        first.dtype,
        tuple(capacity for capacity, _ in axes),
        tuple(extent for _, extent in axes),
        Storage.nearest(type.storage for type in types),
        Layout.join(placed + [t.layout for t in padded if t.layout.blocks]),
    )


def part_read(operand: TensorType, space: TensorType) -> TensorType:
    """The elements of an operand that an op over `space` reads, divided as `space` is."""
    padded = operand.padded(space.rank)
    repeated = {
        dim for dim in range(space.rank) if padded.shape[dim] == 1 and space.shape[dim] != 1
    }
    return replace(
        padded,
        extents=tuple(
            padded.extents[dim] if dim in repeated else space.extents[dim]
            for dim in range(space.rank)
        ),
        layout=space.layout.moved(lambda dim: None if dim in repeated else dim),
    )


def same_dtype(op: str, dtypes: Sequence[DType]) -> DType:
    for other in dtypes[1:]:
        if other is not dtypes[0]:
            wider = max(dtypes[0], other, key=lambda dtype: (dtype.is_float, dtype.bits))
            raise ProgramError(
                f"`{op}` needs operands of one dtype, and got {dtypes[0]} and {other}",
                help=f'nothing promotes; convert one, as in `tf.cast(x, "{wider}")`',
            )
    return dtypes[0]


FLOATS = ("float",)
INTEGERS = ("signed", "unsigned")
NUMBERS = FLOATS + INTEGERS
BOOLS = ("bool",)
ANY = (*NUMBERS, *BOOLS, "packed")


def check_kind(op: str, dtype: DType, accepts: Sequence[str], remedy: str = "") -> None:
    if dtype.kind not in accepts:
        example = {"float": "f32", "signed": "i32", "bool": "bool"}[accepts[0]]
        raise ProgramError(
            f"`{op}` does not take {dtype}",
            help=remedy or f'convert first, as in `tf.cast(x, "{example}")`',
        )
