"""How far two correct runs of a program may drift apart by rounding.

Each op that rounds adds the square of its dtype's unit roundoff to the worst of its operands, and
a sum of K terms adds K times that of f32. Independent errors grow as the root of that total.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes

from tilewright.checking.dataflow import Dataflow, typical
from tilewright.ir import DType, Function, Node
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce
from tilewright.ops.composite import Composite
from tilewright.ops.conv import Convolution
from tilewright.ops.matmul import MATMUL
from tilewright.ops.ranking import SORT, TOPK
from tilewright.ops.scan import SCAN
from tilewright.ops.scatter import INDEX_ADD, SCATTER

_EXACT = (
    ew.MAXIMUM,
    ew.MINIMUM,
    ew.NEG,
    ew.ABS,
    ew.RELU,
    ew.CLAMP,
    ew.WHERE,
    ew.FLOOR,
    ew.CEIL,
    ew.ROUND,
    ew.TRUNC,
    ew.SIGN,
    ew.REINTERPRET,
    TOPK,
    SORT,
)
_APPROXIMATION = 16
"""A function such as `exp` may be off by four units of f32 roundoff."""


def unit_roundoff(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps) / 2 if dtype.is_float else 0.0


def rounding_noise(function: Function) -> list[float]:
    """The relative error to expect in each result; 0 for one that must be exact."""
    totals = _Rounding().region(function.body, [0.0] * len(function.params))
    return [*map(math.sqrt, totals)]


class _Rounding(Dataflow[float]):
    def transfer(self, node: Node, operands: Sequence[float]) -> float:
        inherited, steps = max(operands, default=0.0), inner_roundings(node)
        if steps is None:
            return inherited
        own = max(unit_roundoff(result.type.dtype) for result in node.results)
        return inherited + own**2 + steps * unit_roundoff(DType.f32) ** 2

    def join(self, first: float, second: float) -> float:
        return max(first, second)

    def extrapolate(self, first: float, second: float, trips: int) -> float:
        return first + (trips - 1) * max(0.0, second - first)


def inner_roundings(node: Node) -> int | None:
    """The f32 roundings inside an op, before that of its result; None if the op is exact."""
    op = node.op
    if op in _EXACT or not any(result.type.dtype.is_float for result in node.results):
        return None
    if isinstance(op, ew.Elementwise):
        return _APPROXIMATION if op.is_costly else 0
    if op is MATMUL:
        return typical(node.operands[0].type.extents[-1])
    if isinstance(op, Convolution):
        return typical(op.terms(node))
    if op in (reduce.SUM, reduce.MEAN, reduce.PROD):
        return math.prod(typical(node.operands[0].type.extents[at]) for at in node.attrs["dims"])
    if op is SCATTER and node.attrs["combine"]:
        terms = [index.type.extents[0] for index in node.operands[2:3]]
        return math.prod(map(typical, [*terms, *(axis.size for axis in node.attrs["shared"])]))
    if op is INDEX_ADD:
        return typical(node.operands[1].type.extents[0])
    is_scan = op is SCAN and node.attrs["combine"].rounds
    if is_scan or (isinstance(op, Composite) and op.work(node).counts):
        return _APPROXIMATION + max(map(typical, node.operands[0].type.extents), default=1)
    return None
