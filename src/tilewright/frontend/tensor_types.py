"""`Tensor[...]` and `ConstTensor[...]`, and the check of a value against one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.frontend import layouts, placements
from tilewright.frontend.dims import DimVar
from tilewright.ir import DType, Storage, TensorType
from tilewright.ir.types import show_shape
from tilewright.ops.specs import TensorSpec, describe
from tilewright.sym import Int
from tilewright.sym.expr import as_line


class Tensor:
    """`Tensor[shape, dtype]`, then optionally a placement, a storage, or both."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        name = type(self).__name__
        raise ProgramError(
            f"`{name}` is a type, and cannot be called",
            help=f'annotate with `{name}[(M, N), "f32"]`, and pass NumPy or PyTorch arrays',
        )

    def __class_getitem__(cls, items: Any) -> TensorSpec:
        if not isinstance(items, tuple) or not 2 <= len(items) <= 4:
            items = None
        if items is None or not layouts.is_layout(items[0]):
            raise ProgramError(
                f"`{cls.__name__}[...]` takes a shape, which is a tuple, and a dtype",
                help=f'write `{cls.__name__}[(128,), "f32"]` or `{cls.__name__}[(M, N), "bf16"]`',
            )
        shape, dtype, *rest = items
        storage = rest.pop() if rest and isinstance(rest[-1], str) else Storage.gmem
        placement = layout = placements.placement(shape)
        if rest and rest[0] is not None:
            layout = placements.placement(rest[0], placement.shape)
        if layout.shape != placement.shape or len(rest) > 1:
            raise ProgramError(
                f"{describe(rest[-1])} is not a layout or a storage for shape "
                f"{show_shape(placement.shape)}",
                help='write `Tensor[(M @ mesh.row, N), "f32", "smem"]`',
            )
        return TensorSpec(
            placement.shape,
            DType.from_name(dtype),
            Storage.from_name(storage),
            layout.splits,
            is_const=cls is ConstTensor,
            partial=layout.partial,
        )


class ConstTensor(Tensor):
    """A weight: a parameter that is the same from call to call."""


def solve_dims(pairs: Sequence[tuple[TensorSpec, TensorType]]) -> dict[str, tuple[DimVar, Int]]:
    """The size of each DimVar, from the tensors that were passed for annotations that use it."""
    axes = [
        (size, extent)
        for spec, type in pairs
        if len(spec.shape) == type.rank
        for size, extent in zip(spec.shape, type.extents, strict=True)
        if isinstance(size, sym.Sym)
    ]
    found: dict[str, tuple[DimVar, Int]] = {}
    for size, extent in sorted(axes, key=lambda axis: (len(axis[0].vars), axis[0].key[0])):
        unknown = [var for var in size.vars if var.name not in found]
        if len(unknown) != 1 or not isinstance(dim := unknown[0], DimVar):
            continue
        linear = sym.substitute(size, {v: found[v.name][1] for v in size.vars if v is not dim})
        slope, offset = as_line(linear, dim) or (0, 0)
        if slope != 0:
            found[dim.name] = dim, sym.floordiv(extent - offset, slope)
    return found


def fits(spec: TensorSpec, type: TensorType) -> bool:
    """Whether a tensor is what an annotation says. A clipped tile passes for a whole one."""
    return (spec.dtype, len(spec.shape)) == (type.dtype, type.rank) and all(
        size in (capacity, extent) or (not sym.is_static(size) and sym.proves_le(size, capacity))
        for size, capacity, extent in zip(spec.shape, type.shape, type.extents, strict=True)
    )


def show(type: TensorType) -> str:
    return f"{type.dtype}{show_shape(type.stored_shape)}"
