"""Reductions. The primitive keeps each reduced axis, with size 1."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.errors import ProgramError, one_of
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, Op, TensorType, Value, Work
from tilewright.ir.indexing import AxisKind, IndexingMaps, OperandAxis, aligned
from tilewright.ir.numerics import widen
from tilewright.lazy import Array, np
from tilewright.ops import blocks, shapes, specs, views
from tilewright.ops import elementwise as ew


class Reduction(Op):
    """`combine` also merges partial results; `identity` is the result over no elements.
    `combine` must be associative and commutative, and its reference a ufunc."""

    def __init__(
        self,
        name: str,
        combine: ew.Elementwise,
        identity: Callable[[DType], float],
        accepts: Sequence[str],
    ) -> None:
        super().__init__(name)
        self.combine = combine
        self.identity = identity
        self.accepts = accepts
        self.linear = [(0,)] if combine is ew.ADD else []

    def __call__(self, b: Builder, x: Value, axes: object = None, keepdim: bool = False) -> Value:
        """Reduces over `axes`, or over all of them."""
        rank = specs.tensor(x, "reduce").type.rank
        if not isinstance(keepdim, int):
            raise ProgramError(
                f"`keepdim` must be True or False, not {specs.describe(keepdim)}",
                help='name the kind, as in `tf.reduce(x, (1,), kind="sum")`',
            )
        dims = tuple(range(rank) if axes is None else sorted(specs.dimensions(axes, rank)))
        result = b.emit(self, blocks.settle(b, x, dims), dims=dims)
        return views.permute(b, result, [d for d in range(rank) if keepdim or d not in dims])

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        (type,) = operands
        shapes.check_kind(self.name, type.dtype, self.accepts)
        dims = attrs["dims"]
        finished = {
            s.axis for s in type.layout.splits if s.dim in dims and s.axis.level == "thread"
        }
        result = type.collapsed(dims)
        return (
            replace(result, layout=replace(result.layout, single=type.layout.single | finished)),
        )

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        dtype, dims = node.result.type.dtype, node.attrs["dims"]
        x = widen(operands[0])
        if self is ABS_MAX:
            x = np.abs(x)
        result = self.combine.function.reduce(
            x, axis=dims, keepdims=True, initial=self.identity(dtype)
        )
        if self is MEAN:
            result = result / np.prod([x.shape[dim] for dim in dims])
        return result

    def indexing(self, node: Node) -> IndexingMaps:
        """An axis of one element takes no loop."""
        source, result, dims = node.operands[0].type, node.result.type, reduced_dims(node)
        others = dict.fromkeys(node.attrs["dims"], OperandAxis(AxisKind.SCANNED))
        for loop, dim in enumerate(dims, result.rank):
            others[dim] = OperandAxis(AxisKind.REDUCED, loop)
        return IndexingMaps([aligned(source, result, others)], len(dims))

    def over(self, b: Builder, x: Value, dims: tuple[int, ...]) -> Value:
        """As passes emit it: a kernel has no loop to reduce along where every axis is a unit."""
        if all(map(x.type.is_unit, dims)):
            return ew.ABS(b, x) if self is ABS_MAX else x
        return b.emit(self, x, dims=dims)

    def work(self, node: Node) -> Work:
        space = node.operands[0].type
        return Work((Count.arithmetic(space),), (space,), (node.result.type,))


def reduced_dims(node: Node) -> list[int]:
    return node.operands[0].type.long_dims(node.attrs["dims"])


SUM = Reduction("reduce_sum", ew.ADD, lambda dtype: 0, shapes.NUMBERS)
MEAN = Reduction("reduce_mean", ew.ADD, lambda dtype: 0, shapes.FLOATS)
MAX = Reduction("reduce_max", ew.MAXIMUM, lambda dtype: dtype.lowest, shapes.ANY)
ABS_MAX = Reduction("reduce_abs_max", ew.MAXIMUM, lambda dtype: 0, shapes.NUMBERS)
MIN = Reduction("reduce_min", ew.MINIMUM, lambda dtype: dtype.highest, shapes.ANY)
PROD = Reduction("reduce_prod", ew.MUL, lambda dtype: 1, shapes.NUMBERS)
BY_KIND = {"sum": SUM, "mean": MEAN, "max": MAX, "abs_max": ABS_MAX, "min": MIN, "prod": PROD}


def reduce(
    b: Builder, x: Value, axes: object = None, keepdim: bool = True, kind: str = "mean"
) -> Value:
    """Reduces over `axes`, or over all of them."""
    return BY_KIND[one_of(BY_KIND, kind, "kind of reduction")](b, x, axes, keepdim)
