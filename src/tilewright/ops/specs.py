"""What a program writes to describe a tensor or a scalar, and the checks on op arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import DType, Storage, TensorType, Value
from tilewright.ir.types import show_shape
from tilewright.layout import Layout, MeshAxis, Split
from tilewright.sym import Int, Sym

MAX_RANK = 32


@dataclass(frozen=True)
class Predicate:
    """A comparison of indices that is decided at run time. `holds` is 0 or 1."""

    holds: Sym

    def __bool__(self) -> bool:
        return bool(self.holds)


class Computed(int):
    """An index that happens to be constant. It is a position, so it never counts from the end."""


Operand: TypeAlias = "Value | int | float | Sym | Predicate"


@dataclass(frozen=True)
class Placed:
    """`size @ axis`, or `size @ (axis, ...)`."""

    size: Int
    axes: tuple[MeshAxis, ...]


class Placement(NamedTuple):
    shape: tuple[Int, ...]
    splits: tuple[Split, ...] = ()
    partial: frozenset[MeshAxis] = frozenset()

    @staticmethod
    def parse(entries: object) -> Placement:
        if isinstance(entries, Placement):
            return entries
        if not isinstance(entries, tuple | list):
            raise ProgramError(
                f"a shape must be a tuple, not {describe(entries)}",
                help="write one entry per axis, as in `(128,)` or `(M @ mesh.row, 64)`",
            )
        if len(entries) > MAX_RANK:
            raise ProgramError(f"a tensor has at most {MAX_RANK} axes", help="merge some axes")
        shape = tuple(size(entry.size if isinstance(entry, Placed) else entry) for entry in entries)
        splits = tuple(
            Split(axis, dim)
            for dim, entry in enumerate(entries)
            if isinstance(entry, Placed)
            for axis in entry.axes
        )
        for at, split in enumerate(splits):
            if any(split.axis is earlier.axis for earlier in splits[:at]):
                raise ProgramError(
                    f"mesh axis `{split.axis}` splits this tensor twice",
                    help="use each mesh axis at most once in a placement",
                )
        return Placement(shape, splits)


@dataclass(frozen=True)
class TensorSpec:
    """The value of `Tensor[...]` or `ConstTensor[...]`."""

    shape: tuple[Int, ...]
    dtype: DType
    storage: Storage = Storage.gmem
    splits: tuple[Split, ...] = ()
    is_const: bool = False
    partial: frozenset[MeshAxis] = frozenset()

    @property
    def type(self) -> TensorType:
        extents = tuple(sym.maximum(0, extent) for extent in self.shape)
        capacities = tuple(map(sym.static_bound, extents))
        layout = Layout(self.splits, self.partial)
        return TensorType(self.dtype, capacities, extents, self.storage, layout)

    def __str__(self) -> str:
        return f"{self.dtype}{show_shape(self.shape)}"


def describe(value: object) -> str:
    """A value, as an error message names it."""
    if isinstance(value, Value):
        return f"a {value.type.dtype} tensor of shape {show_shape(value.type.shape)}"
    text = repr(value)
    return f"`{text}`" if len(text) <= 60 else f"a {type(value).__name__}"


def is_index(value: object) -> bool:
    return isinstance(value, int | Sym) and not isinstance(value, bool)


def size(value: Any) -> Int:
    if not is_index(value) or sym.upper_bound(value) < 0:
        raise ProgramError(
            f"{describe(value)} is not a size",
            help="a size is an integer of at least 0, or is made of DimVars such as "
            '`DimVar("n", 1, 4096)`, which may change from call to call; divide with `//`',
        )
    return value if isinstance(value, Sym) else int(value)


def _not_constant(value: object, what: str, wanted: str) -> ProgramError:
    return ProgramError(
        f"{what} must be {wanted}, not {describe(value)}",
        help="use a literal, or a Python value that is known when the function is defined",
    )


def integer(value: object, what: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise _not_constant(value, what, "a constant integer")
    return int(value)


def real(value: object, what: str) -> float:
    if not isinstance(value, int | float):
        raise _not_constant(value, what, "a constant number")
    try:
        return float(value)
    except OverflowError:
        raise ProgramError(
            f"{what} is too large for any float", help="for an infinity, write `math.inf`"
        ) from None


def flag(value: object, what: str) -> bool:
    if not isinstance(value, int):
        raise _not_constant(value, what, "True or False")
    return bool(value)


def listed(value: object) -> Sequence[Any]:
    """A tuple or a list as it is, and anything else as a tuple of one."""
    return value if isinstance(value, tuple | list) else (value,)


def tensor(value: object, op: str) -> Value:
    if not isinstance(value, Value):
        raise ProgramError(
            f"`{op}` needs a tensor, not {describe(value)}",
            help="pass data as a parameter of the function, or make it with `tf.full`",
        )
    return value


def dimension(axis: object, rank: int) -> int:
    index = integer(axis, "an axis")
    if not -rank <= index < rank:
        remedy = f"use an axis from {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise ProgramError(f"axis {index} is out of range for a tensor of rank {rank}", help=remedy)
    return index % rank


def dimensions(axes: object, rank: int) -> tuple[int, ...]:
    dims = tuple(dimension(axis, rank) for axis in listed(axes))
    if len(set(dims)) != len(dims):
        raise ProgramError(f"axes {axes} repeat an axis", help="name each axis once")
    return dims
