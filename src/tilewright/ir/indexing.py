"""How an op indexes its operands. Fusion, windows, placement and sharding all read this.

An op is a nest of loops: one along each axis of its results, then those that it reduces. Each axis
of each operand names the loop that runs along it. `[M, K] @ [K, N]` has loops 0 and 1 for M and N,
and loop 2 for K:

    left   (PARALLEL 0, REDUCED 2)
    right  (REDUCED 2, PARALLEL 1)

The law: cut one loop into parts, give the op that part of each axis that names the loop and all of
every other axis, and it computes that part of its results, or one term of their reduction. Only
the sizes in its attributes change. A loop that no axis names cannot be cut.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from tilewright.ir.types import TensorType

_T = TypeVar("_T")


class AxisKind(enum.Enum):
    PARALLEL = "element `i` goes with element `i` of a result's axis"
    BROADCAST = "its one element goes with each element of a result's axis"
    REDUCED = "the results combine all its elements"
    SCANNED = "each element of a result depends on many of its elements"
    GATHERED = "it is read at positions that data or index arithmetic gives"


class OperandAxis(NamedTuple):
    kind: AxisKind
    loop: int | None = None
    """None for a scanned or a gathered axis, which is needed whole."""


class IndexingMaps(NamedTuple):
    operands: Sequence[Sequence[OperandAxis]]
    reduced: int = 0
    """The number of loops after those of the results' axes."""

    def pull(self, labels: Sequence[_T], whole: _T) -> list[tuple[_T, ...]]:
        """From a label for each loop, such as the window that is wanted, those of each operand."""
        return [
            tuple([whole if loop is None else labels[loop] for _, loop in axes])
            for axes in self.operands
        ]

    @property
    def cut_by(self) -> list[tuple[int | None, ...]]:
        """For each axis of each operand, the loop that cuts it when that loop is cut."""
        return [
            tuple(None if kind is AxisKind.BROADCAST else loop for kind, loop in axes)
            for axes in self.operands
        ]


def aligned(
    operand: TensorType, result: TensorType, others: Mapping[int, OperandAxis]
) -> list[OperandAxis]:
    """The axes of an operand that broadcasts to `result`. `others` go by the result's axis."""
    parallel, broadcast = AxisKind.PARALLEL, AxisKind.BROADCAST
    return [
        others.get(dim) or OperandAxis(broadcast if n == 1 != result.shape[dim] else parallel, dim)
        for dim, n in enumerate(operand.shape, result.rank - operand.rank)
    ]


def keeping(operand: TensorType, kept: Mapping[int, int]) -> list[OperandAxis]:
    """The axes of an operand that is gathered, but for those that are `kept` as a result's axis."""
    return [
        OperandAxis(AxisKind.PARALLEL if dim in kept else AxisKind.GATHERED, kept.get(dim))
        for dim in range(operand.rank)
    ]
