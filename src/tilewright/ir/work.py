"""What one execution of an operation costs as written."""

from __future__ import annotations

import enum
from typing import NamedTuple

from tilewright.ir.types import TensorType
from tilewright.layout import MeshAxis
from tilewright.sym import Int


class Count(NamedTuple):
    """`each` operations per element of `space`, whose layout says how units share them.

    `kind` is `flop`, `matmul`, `special`, `integer`, `predicate` or `select`. The dtype of `space`
    is the one that they are counted under.
    """

    kind: str
    space: TensorType
    each: int = 1

    @staticmethod
    def arithmetic(space: TensorType) -> Count:
        return Count("flop" if space.dtype.is_float else "integer", space)


class Precision(enum.IntEnum):
    """How far a count can be trusted. That of a sum is the greatest of its terms'."""

    exact = 0
    upper_bound = 1
    estimate = 2
    """The true count may be higher."""


class RingTraffic(NamedTuple):
    """What a device sends to those along `axes`, in `passes` round their ring."""

    axes: tuple[MeshAxis, ...]
    passes: int
    bytes: Int


class Work(NamedTuple):
    """The cost of one execution as written. Each type in `reads` and `writes` describes the
    elements moved, their storage, and how the executing units divide them."""

    counts: tuple[Count, ...] = ()
    reads: tuple[TensorType, ...] = ()
    writes: tuple[TensorType, ...] = ()
    transfer: RingTraffic | None = None
    """For a collective that is written as one. Those of placements follow from the types."""
    precision: Precision = Precision.exact
