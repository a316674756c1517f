"""Running sums, as sums within short runs plus the running sums of the runs' totals."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, TensorType, Value
from tilewright.ir.indexing import AxisKind
from tilewright.ir.numerics import widen
from tilewright.lazy import Array, np
from tilewright.ops import blocks, shapes, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite
from tilewright.ops.generate import positions
from tilewright.ops.reduce import reduce
from tilewright.ops.reshape import unsqueeze
from tilewright.ops.unfold import join_runs, split_runs

_RUN = 16


class _CumulativeSum(Composite):
    along = AxisKind.SCANNED

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (operands[0],)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        return np.cumsum(widen(operands[0]), node.attrs["dim"])

    def counts(self, node: Node) -> tuple[Count, ...]:
        return (Count.arithmetic(node.result.type),)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (x,) = operands
        return [
            _running(b, x, attrs["dim"], ew.CMP_LE, sym.upper_bound(x.type.extents[attrs["dim"]]))
        ]


def _running(b: Builder, x: Value, dim: int, counts: ew.Elementwise, most: int) -> Value:
    """Element `i` is the sum of the elements `j` for which `counts(j, i)`, of at most `most`."""
    dtype = x.type.dtype
    if most <= _RUN:
        return views.window(b, ew.as_dtype(b, _within(b, x, dim, counts), dtype), x.type)
    runs = split_runs(b, x, dim, _RUN, 0)
    totals = reduce(b, ew.widened(b, runs), dim + 1, keepdim=False, kind="sum")
    before = unsqueeze(b, _running(b, totals, dim, ew.CMP_LT, -(-most // _RUN)), dim + 1)
    sums = ew.ADD(b, _within(b, runs, dim + 1, counts), before)
    return join_runs(b, ew.as_dtype(b, sums, dtype), dim, x.type)


def _within(b: Builder, x: Value, dim: int, counts: ew.Elementwise) -> Value:
    terms = unsqueeze(b, x, dim + 1)
    places = positions(b, x.type, dim, DType.i32)
    counted = counts(b, unsqueeze(b, places, dim + 1), unsqueeze(b, places, dim))
    return reduce(b, ew.where(b, counted, ew.widened(b, terms), 0), dim, keepdim=False, kind="sum")


CUMSUM = _CumulativeSum("cumsum")


def cumsum(b: Builder, x: Value, axis: int = -1) -> Value:
    dim = specs.dimension(axis, specs.tensor(x, "cumsum").type.rank)
    shapes.check_kind("cumsum", x.type.dtype, shapes.NUMBERS)
    return b.emit(CUMSUM, blocks.settle(b, x, [dim]), dim=dim)
