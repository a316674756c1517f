"""Tensor types."""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

from tilewright import sym
from tilewright.errors import one_of
from tilewright.ir.dtypes import DType
from tilewright.layout import Layout, MeshAxis
from tilewright.sym import Int


class Storage(enum.StrEnum):
    """Where a tensor lives, from farthest to nearest. `umat` is for literals and indices."""

    umat = "umat"
    host = "host"
    gmem = "gmem"
    smem = "smem"
    tmem = "tmem"
    rmem = "rmem"

    @classmethod
    def from_name(cls, name: object) -> Storage:
        return cls(one_of(cls.__members__, name, "storage"))

    @classmethod
    def nearest(cls, storages: Iterable[Storage]) -> Storage:
        return max(storages, key=list(cls).index)


_UNPLACED = Layout()


@dataclass(frozen=True)
class TensorType:
    """Each axis has a capacity, fixed for a whole call, and a valid extent, which may be less.

    Only the elements below the extents exist: nothing reads, writes or counts the rest.
    """

    dtype: DType
    shape: tuple[Int, ...]
    extents: tuple[Int, ...]
    storage: Storage = Storage.gmem
    layout: Layout = _UNPLACED

    @staticmethod
    def whole(dtype: DType, shape: Sequence[Int], storage: Storage = Storage.gmem) -> TensorType:
        return TensorType(dtype, tuple(shape), tuple(shape), storage)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def varies(self) -> frozenset[MeshAxis]:
        return self.layout.varies

    @property
    def is_weak(self) -> bool:
        """Whether it is a literal's or an index's, which takes the dtype of what it meets."""
        return self.storage is Storage.umat and self.rank == 0

    @property
    def elements(self) -> Int:
        return sym.product(self.extents)

    @property
    def stored_shape(self) -> tuple[Int, ...]:
        """The shape of a dense buffer that can always hold it."""
        return tuple(
            extent if sym.is_static(extent) else capacity
            for capacity, extent in zip(self.shape, self.extents, strict=True)
        )

    def is_unit(self, dim: int) -> bool:
        return self.shape[dim] == 1 and self.extents[dim] == 1

    def long_dims(self, among: Iterable[int] | None = None) -> list[int]:
        """The axes that are no units."""
        dims = range(self.rank) if among is None else among
        return [dim for dim in dims if not self.is_unit(dim)]

    def same_elements(self, other: TensorType) -> bool:
        """Whether the two agree in all but placement."""
        return (self.dtype, self.shape, self.extents) == (other.dtype, other.shape, other.extents)

    def resized(self, dim: int, capacity: Int, extent: Int) -> TensorType:
        return replace(
            self,
            shape=(*self.shape[:dim], capacity, *self.shape[dim + 1 :]),
            extents=(*self.extents[:dim], extent, *self.extents[dim + 1 :]),
        )

    def taking(self, dims: Sequence[int | None]) -> TensorType:
        """The type whose axes are these axes of this one; None stands for a new unit axis."""
        return replace(
            self,
            shape=tuple(1 if dim is None else self.shape[dim] for dim in dims),
            extents=tuple(1 if dim is None else self.extents[dim] for dim in dims),
            layout=self.layout.moved(lambda dim: dims.index(dim) if dim in dims else None),
        )

    def collapsed(self, dims: Container[int]) -> TensorType:
        """With a unit axis in the place of each of these."""
        return self.taking([None if dim in dims else dim for dim in range(self.rank)])

    def padded(self, rank: int) -> TensorType:
        """The type with leading unit axes added, as broadcasting sees it."""
        if rank == self.rank:
            return self
        return self.taking([*[None] * (rank - self.rank), *range(self.rank)])

    def varying(self, axes: frozenset[MeshAxis]) -> TensorType:
        return self if axes <= self.varies else replace(self, layout=self.layout.varying(axes))

    def unplaced(self) -> TensorType:
        return TensorType(self.dtype, self.shape, self.extents)

    def __str__(self) -> str:
        dims = []
        for dim, (capacity, extent) in enumerate(zip(self.shape, self.extents, strict=True)):
            text = str(capacity) if capacity == extent else f"{extent} of {capacity}"
            dims.append(text + "".join(f" @ {s.axis}" for s in self.layout.splits if s.dim == dim))
        words = [f"{self.dtype}[{', '.join(dims)}]"]
        if self.storage is not Storage.gmem:
            words.append(self.storage)
        for label, axes in (("partial", self.layout.partial), ("varies", self.varies)):
            if axes:
                words.append(f"{label}({', '.join(sorted(axis.name for axis in axes))})")
        return " ".join(words)


def show_shape(shape: Sequence[object]) -> str:
    return f"({', '.join(map(str, shape))}{',' if len(shape) == 1 else ''})"
