"""The long spellings of a placement: explicit layouts, swizzles and partial values."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.errors import ProgramError, choose_from
from tilewright.ir import trees
from tilewright.ops.specs import describe, integer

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
