"""The product of a mixture of experts, whose groups end at offsets in its data."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import Attrs, Builder, Count, Evaluate, Node, TensorType, Value, Work
from tilewright.ir.numerics import widen
from tilewright.ir.work import Precision
from tilewright.lazy import Array, np
from tilewright.ops import generate, views
from tilewright.ops.composite import Composite, repeat
from tilewright.ops.matmul import matmul
from tilewright.ops.slicing import INSERT
from tilewright.sym import Int


class _GroupedMatmul(Composite):
    """`(left, right, ends)`. An operand of rank 3 has a matrix for each group. One of rank 2 is cut
    at `ends`: along its rows or columns, or along the depth if both are. Rows or columns past the
    last end give 0."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        left, right, ends = operands
        groups = ends.shape if left.rank == right.rank else ()
        return (TensorType.whole(attrs["dtype"], (*groups, left.shape[-2], right.shape[-1])),)

    def work(self, node: Node) -> Work:
        left, right = (x.type for x in node.operands[:2])
        space = TensorType.whole(left.dtype, (*left.shape[-2:], right.shape[-1]))
        counts = (Count("matmul", space, 2),)
        return super().work(node)._replace(counts=counts, precision=Precision.upper_bound)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        left, right = map(widen, operands[:2])
        result = np.zeros([*map(number, node.result.type.extents)], np.float32)
        for group, (start, end) in enumerate(itertools.pairwise([0, *operands[2]])):
            if right.ndim == 3:
                result[start:end] = left[start:end] @ right[group]
            elif left.ndim == 3:
                result[:, start:end] = left[group] @ right[:, start:end]
            else:
                result[group] = left[:, start:end] @ right[start:end]
        return result

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        left, right, ends = operands
        (type,), (groups,) = self.infer([x.type for x in operands], attrs), ends.type.shape
        ranks = left.type.rank, right.type.rank
        left_dim, right_dim = {(2, 3): (0, None), (3, 2): (None, 1), (2, 2): (1, 0)}[ranks]
        length = right.type.shape[1] if left_dim is None else left.type.shape[left_dim]

        def entry(x: Value, group: Int) -> Value:
            starts = (group, *[0] * (x.type.rank - 1))
            one = views.window(b, x, x.type.resized(0, 1, 1), starts)
            return views.permute(b, one, range(1, x.type.rank))

        def end_of(group: Int) -> Int:
            end = b.read_index(entry(ends, sym.maximum(0, group)))
            return end * sym.less(-1, group)

        def run(start: Int, end: Int) -> tuple[Int, Int]:
            is_valid = sym.less(-1, start) * sym.less(start, end + 1) * sym.less(end, length + 1)
            message, remedy = "a group runs from {} to {} of {}", "give offsets that rise from 0"
            b.require(is_valid, message, start, end, length, help=remedy)
            start = sym.minimum(sym.maximum(0, start), length)
            return start, sym.maximum(0, sym.minimum(end, length) - start)

        def at(dim: int, start: Int) -> tuple[Int, Int]:
            return (0, start) if dim else (start, 0)

        def multiply(group: Int, result: Value) -> list[Value]:
            start, size = run(end_of(group - 1), end_of(group))
            first, second = (
                entry(x, group)
                if dim is None
                else views.window(b, x, x.type.resized(dim, length, size), at(dim, start))
                for x, dim in ((left, left_dim), (right, right_dim))
            )
            product = matmul(b, first, second, out_dtype=type.dtype)
            offsets = (group, 0, 0) if type.rank == 3 else at(left_dim is None, start)
            return [b.emit(INSERT, result, views.pad_rank(b, product, type.rank), offsets=offsets)]

        result = b.emit(generate.EMPTY, type=type)
        if type.rank == 2:
            dim, (start, size) = int(left_dim is None), run(end_of(groups - 1), length)
            rest = generate.fill(b, type.resized(dim, length, size), 0)
            result = b.emit(INSERT, result, rest, offsets=at(dim, start))
        return repeat(b, groups, [result], multiply, "group")


GROUPED_MATMUL = _GroupedMatmul("grouped_matmul")
