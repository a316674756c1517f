"""Makes one matmul of a sum over the scaled products of groups.

`sum(matmul(a[g], b[g]) * row_scale[g] * column_scale[g] for g in groups)` is the product of two
dequantized matrices, whose depth runs through all the groups. That is the form that kernels take,
and it stores no product of a group.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import DType, Function, Node, Region, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import SUM
from tilewright.ops.reshape import stretch

_EXACT_DEPTH = 1 << 15
"""A sum of this many products of bytes cannot wrap round."""


def merge_group_sums(function: Function) -> Function:
    """It leaves the old ops for `simplify` to remove."""
    return _Merger().run(function) if any(map(_is_narrow, function.body.walk())) else function


def _is_narrow(node: Node) -> bool:
    """Whether it is a matmul of bytes that neither rounds nor wraps its sums."""
    if node.op is not MATMUL or node.result.type.dtype not in (DType.f32, DType.i32):
        return False
    left, right = (operand.type for operand in node.operands)
    depth = left.extents[-1]
    is_fixed = isinstance(depth, int) and 0 < depth == right.extents[-2] and depth <= _EXACT_DEPTH
    return is_fixed and left.dtype.bits <= 8


def _factors(value: Value, region: Region) -> list[Value]:
    node = value.node if region.is_private(value) else None
    if node and node.op is ew.MUL:
        return [factor for operand in node.operands for factor in _factors(operand, region)]
    source = node.operands[0] if node and node.op is ew.CAST else None
    is_product = source and source.node and source.node.op is MATMUL
    return [source if source and is_product else value]


class _Merger(Rewriter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        is_sum = node.op is SUM and node.result.type.dtype is DType.f32
        merged = self.merged(node, self.old_region) if is_sum else None
        return [merged] if merged else super().rewrite(node, operands)

    def merged(self, node: Node, region: Region) -> Value | None:
        (terms,), groups, b = node.operands, node.attrs["dims"], self.b
        type, rank, factors = terms.type, terms.type.rank, _factors(terms, region)
        product = next((x for x in factors if x.node and _is_narrow(x.node)), None)
        if not (product and product.node and product in region.defined):
            return None
        is_whole = product.type.extents == type.extents == type.shape
        if not is_whole or region.use_counts[product] > 1 or max(groups, default=rank) >= rank - 2:
            return None
        factors.remove(product)
        sides = [ew.cast(b, x, DType.f32) for x in self.lookup(product.node.operands)]
        for factor in (views.pad_rank(b, x, rank) for x in self.lookup(factors)):
            side = int(not factor.type.is_unit(rank - 1))
            if side and not factor.type.is_unit(rank - 2):
                return None
            sides[side] = ew.MUL(b, sides[side], factor)
        batch = [dim for dim in range(rank - 2) if dim not in groups]
        for side, (kept, summed) in enumerate([(rank - 2, rank - 1), (rank - 1, rank - 2)]):
            like = sides[side].type.padded(rank)
            for dim in groups:
                like = like.resized(dim, type.shape[dim], type.extents[dim])
            x = views.permute(b, stretch(b, sides[side], like), [*batch, kept, *groups, summed])
            depth = sym.product(x.type.extents[len(batch) + 1 :])
            sides[side] = views.regroup(b, x, len(batch) + 1, len(groups) + 1, [depth])
        right = views.permute(b, sides[1], [*range(len(batch)), len(batch) + 1, len(batch)])
        whole = b.emit(MATMUL, sides[0], right, dtype=DType.f32)
        order = [*batch, rank - 2, rank - 1]
        dims = [order.index(dim) if dim in order else None for dim in range(rank)]
        return views.window(b, views.permute(b, whole, dims), node.result.type)
