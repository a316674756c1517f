"""The batched matrix product."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.errors import ProgramError, one_of
from tilewright.ir import (
    Attrs,
    Builder,
    Count,
    DType,
    Evaluate,
    Node,
    Op,
    Storage,
    TensorType,
    Value,
    Work,
)
from tilewright.ir.indexing import AxisKind, IndexingMaps, OperandAxis, aligned
from tilewright.ir.numerics import convert, widen
from tilewright.ir.types import show_shape
from tilewright.layout import Block
from tilewright.lazy import Array, np
from tilewright.ops import blocks, shapes, specs, views
from tilewright.ops.elementwise import clip_to
from tilewright.ops.reduce import reduce


class Matmul(Op):
    """`[..., M, K]` by `[..., K, N]`, summed in f32 or, for integers, in `dtype`."""

    linear = ((0,), (1,))

    def space(self, left: TensorType, right: TensorType) -> TensorType:
        """The `[..., M, N, K]` products."""
        depth = shapes.intersect(shapes.axis_of(left, -1), shapes.axis_of(right, -2))
        if depth is None:
            raise ProgramError(
                f"`matmul` cannot multiply {show_shape(left.shape)} by {show_shape(right.shape)}: "
                f"the inner sizes are {left.shape[-1]} and {right.shape[-2]}",
                help='for a right operand that is stored as (N, K), pass `b_layout="NK"`',
            )
        spread = [type.resized(-1 % type.rank, *depth) for type in _spread(left, right)]
        return shapes.broadcast("matmul", spread)

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        space = self.space(*operands)
        result = space.taking(range(space.rank - 1))
        summed = {split.axis for split in space.layout.splits if split.dim == space.rank - 1}
        on_chip = space.storage in (Storage.smem, Storage.tmem, Storage.rmem)
        return (
            replace(
                result,
                dtype=attrs["dtype"],
                storage=Storage.rmem if on_chip else space.storage,
                layout=replace(result.layout, partial=result.layout.partial | summed),
            ),
        )

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        dtype = node.result.type.dtype
        *batch, rows, columns = map(number, node.result.type.extents)
        depth = min(operands[0].shape[-1], operands[1].shape[-2])
        left = clip_to(operands[0], [*batch, rows, depth])
        right = clip_to(operands[1], [*batch, depth, columns])
        if dtype.is_float:
            return np.matmul(widen(left), widen(right))
        return np.matmul(convert(left, dtype), convert(right, dtype))

    def indexing(self, node: Node) -> IndexingMaps:
        result = node.result.type
        depth = OperandAxis(AxisKind.REDUCED, result.rank)
        sides = zip(node.operands, (result.rank - 1, result.rank - 2), strict=True)
        return IndexingMaps([aligned(x.type, result, {dim: depth}) for x, dim in sides], 1)

    def work(self, node: Node) -> Work:
        left, right = (operand.type for operand in node.operands)
        space = self.space(left, right)
        reads = tuple(shapes.part_read(type, space) for type in _spread(left, right))
        count = Count("matmul" if space.dtype.is_float else "integer", space, 2)
        return Work((count,), reads, (node.result.type,))


def _spread(left: TensorType, right: TensorType) -> tuple[TensorType, TensorType]:
    """The operands as `[..., M, 1, K]` and `[..., 1, N, K]`."""
    a, b = left.rank, right.rank
    return left.taking([*range(a - 1), None, a - 1]), right.taking(
        [*range(b - 2), None, b - 1, b - 2]
    )


MATMUL = Matmul("matmul")


def matmul(
    b: Builder,
    lhs: Value,
    rhs: Value,
    a_layout: str = "MK",
    b_layout: str = "KN",
    out_dtype: object = None,
) -> Value:
    """As NumPy's: leading axes broadcast; a vector is a row on the left, a column on the right."""
    dtype = shapes.same_dtype("matmul", [specs.tensor(x, "matmul").type.dtype for x in (lhs, rhs)])
    shapes.check_kind("matmul", dtype, shapes.NUMBERS)
    result_dtype = dtype if out_dtype is None else DType.from_name(out_dtype)
    if result_dtype.is_float != dtype.is_float or result_dtype.kind not in shapes.NUMBERS:
        raise ProgramError(
            f"a product of {dtype} operands cannot have `out_dtype` {result_dtype}",
            help="cast the operands or the result",
        )
    if 0 in (lhs.type.rank, rhs.type.rank):
        raise ProgramError("`matmul` does not take a scalar", help="multiply with `*`")
    left = _matrix(b, lhs, a_layout, ("MK", "KM"), (None, 0))
    right = _matrix(b, rhs, b_layout, ("KN", "NK"), (0, None))
    result = _product(b, left, right, result_dtype)
    rank = result.type.rank
    added = {dim for dim, x in ((rank - 2, lhs), (rank - 1, rhs)) if x.type.rank == 1}
    return views.permute(b, result, [dim for dim in range(rank) if dim not in added])


def _matrix(
    b: Builder, x: Value, layout: str, layouts: tuple[str, str], as_vector: Sequence[int | None]
) -> Value:
    one_of(layouts, layout, "operand layout")
    if x.type.rank == 1:
        return views.permute(b, x, as_vector)
    return x if layout == layouts[0] else views.swap_last(b, x)


def _product(b: Builder, left: Value, right: Value, dtype: DType) -> Value:
    labels: list[list[Hashable]] = [
        [*range(-left.type.rank, -2), "m", "k"],
        [*range(-right.type.rank, -2), "k", "n"],
    ]
    left, right = blocks.meet(b, [left, right], labels)
    result = b.emit(MATMUL, left, right, dtype=dtype)
    for block in reversed(left.type.layout.blocks):
        if block.dim == left.type.rank - 1:  # each unit has summed its own block of K
            term = views.pad_rank(b, result, result.type.rank + 1)
            units = sym.maximum(0, block.axis.size)
            terms = blocks.assemble(b, term, Block(block.axis, 0, units, units))
            result = reduce(b, terms, 0, keepdim=False, kind="sum")
    return result
