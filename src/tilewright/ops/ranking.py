"""Sorts, and where the largest or smallest elements are. Among equals, the first comes first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, Op, TensorType, Value, Work
from tilewright.ir.indexing import AxisKind
from tilewright.ir.numerics import widen
from tilewright.lazy import Array, np
from tilewright.ops import blocks, gather, shapes, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite
from tilewright.ops.generate import positions
from tilewright.ops.reduce import reduce
from tilewright.sym import Int


class _ArgExtreme(Composite):
    """The position along `dim` of the maximum or minimum, which NaN always is."""

    along = AxisKind.SCANNED
    positions = (0,)

    def __call__(self, b: Builder, x: Value, axis: int = -1, keepdim: bool = False) -> Value:
        dim = specs.dimension(axis, specs.tensor(x, self.name).type.rank)
        x = blocks.settle(b, x, [dim])
        b.require(
            sym.less(0, x.type.extents[dim]),
            f"`{self.name}` has nothing to choose from: axis {dim} is empty",
            help="test the size with an `if` first",
        )
        result = b.emit(self, x, dim=dim)
        kept = [at for at in range(x.type.rank) if at != dim or specs.flag(keepdim, "`keepdim`")]
        return views.permute(b, result, kept)

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (replace(operands[0].collapsed([attrs["dim"]]), dtype=DType.i64),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        return getattr(np, self.name)(widen(operands[0]), node.attrs["dim"], keepdims=True)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (x,), dim = operands, attrs["dim"]
        hits = ew.CMP_EQ(b, x, reduce(b, x, dim, kind=self.name.removeprefix("arg")))
        if x.type.dtype.is_float:
            hits = ew.OR(b, hits, ew.isnan(b, x))
        places = positions(b, x.type, dim, gather.index_dtype(x.type.extents[dim]))
        first = reduce(b, ew.where(b, hits, places, places.type.dtype.highest), dim, kind="min")
        return [ew.as_dtype(b, first, DType.i64)]


class Sort(Op):
    """The elements along `dim` in order, the `largest` first or last, and their positions. With
    `k`, only the first so many. NaN is largest."""

    along = AxisKind.SCANNED
    positions = (1,)

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        (type,), dim = operands, attrs["dim"]
        values = replace(type, layout=type.layout.moved(lambda at: None if at == dim else at))
        if "k" in attrs:
            values = values.resized(dim, sym.static_bound(attrs["k"]), attrs["k"])
        return values, replace(values, dtype=DType.i64)

    def evaluate(
        self, node: Node, operands: Sequence[Array], number: Evaluate
    ) -> tuple[Array, ...]:
        (x,), dim = operands, node.attrs["dim"]
        if node.attrs["largest"]:  # read backwards, a rising order has the last of equals first
            backwards = np.argsort(np.flip(widen(x), dim), dim, kind="stable")
            order = x.shape[dim] - 1 - np.flip(backwards, dim)
        else:
            order = np.argsort(widen(x), dim, kind="stable")
        best = np.take(order, np.arange(number(node.results[0].type.extents[dim])), dim)
        return np.take_along_axis(x, best, dim), best

    def work(self, node: Node) -> Work:
        source = node.operands[0].type
        return Work((Count.arithmetic(source),), (source,), tuple(x.type for x in node.results))


ARGMAX = _ArgExtreme("argmax")
ARGMIN = _ArgExtreme("argmin")
TOPK = Sort("topk")
SORT = Sort("sort")


def sort(b: Builder, x: Value, axis: int = -1, descending: bool = False) -> tuple[Value, ...]:
    """The values in order, and their i64 positions. Equal values keep their order."""
    dim = specs.dimension(axis, specs.tensor(x, "sort").type.rank)
    largest = specs.flag(descending, "`descending`")
    return b.emit_all(SORT, blocks.settle(b, x, [dim]), dim=dim, largest=largest)


def topk(
    b: Builder, x: Value, k: Int, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, ...]:
    """The values and their i64 positions, in order even if `sorted` is False."""
    dim = specs.dimension(axis, specs.tensor(x, "topk").type.rank)
    shapes.check_kind("topk", x.type.dtype, shapes.NUMBERS)
    x = blocks.settle(b, x, [dim])
    extent = x.type.extents[dim]
    if not specs.is_index(k):
        raise ProgramError(
            f"`k` must be a size, not {specs.describe(k)}",
            help="use an integer, or a size made of DimVars",
        )
    count = specs.size(k)
    b.require(
        sym.minimum(sym.less_equal(0, count), sym.less_equal(count, extent)),
        "`topk` cannot take {} of {} elements",
        count,
        extent,
        help="write `min(k, x.shape[axis])`",
    )
    count = sym.maximum(0, count)
    return b.emit_all(TOPK, x, dim=dim, k=count, largest=specs.flag(largest, "`largest`"))
