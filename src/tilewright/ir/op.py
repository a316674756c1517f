"""What every operation provides: its result type, its reference meaning and its cost."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tilewright.errors import InternalError
from tilewright.ir.types import TensorType
from tilewright.layout import MeshAxis
from tilewright.lazy import Array
from tilewright.sym import Int

if TYPE_CHECKING:
    from tilewright.ir.nodes import Node

Attrs: TypeAlias = Mapping[str, Any]
Evaluate: TypeAlias = Callable[[Int], int]


class Count(NamedTuple):
    """`each` operations per element of `space`, whose layout says how units share them.

    `kind` is `flop`, `matmul`, `special`, `integer`, `predicate` or `select`. The dtype of `space`
    is the one that they are counted under.
    """

    kind: str
    space: TensorType
    each: int = 1


class Precision(enum.IntEnum):
    """How far a count can be trusted. That of a sum is the greatest of its terms'."""

    exact = 0
    upper_bound = 1
    estimate = 2
    """The true count may be higher."""


class Transfer(NamedTuple):
    """What a device sends to those along `axis`, in `passes` round their ring."""

    axis: MeshAxis
    passes: int
    bytes: Int


class Work(NamedTuple):
    """The cost of one execution as written. Each type in `reads` and `writes` describes the
    elements moved, their storage, and how the executing units divide them."""

    counts: tuple[Count, ...] = ()
    reads: tuple[TensorType, ...] = ()
    writes: tuple[TensorType, ...] = ()
    transfer: Transfer | None = None
    """For a collective that is written as one. Those of placements follow from the types."""
    precision: Precision = Precision.exact


class Op:
    is_view = False
    """Its result names elements of its first operand, and takes no memory."""
    has_effect = False
    """It must run even if nothing uses its results."""

    def __init__(self, name: str) -> None:
        self.name = name

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        """The result types. The builder adds the mesh axes along which they vary."""
        raise InternalError(f"`{self.name}` takes its types from its regions")

    def evaluate(
        self, node: Node, operands: Sequence[Array], number: Evaluate
    ) -> tuple[Array, ...]:
        """The results for one unit. Arrays hold exactly the valid elements."""
        raise InternalError(f"`{self.name}` is run by the interpreter itself")

    def work(self, node: Node) -> Work:
        return Work()

    def merges(self, attrs: Attrs) -> frozenset[MeshAxis]:
        """The mesh axes whose units all contribute to one result."""
        return frozenset()

    def __repr__(self) -> str:
        return self.name
