"""Rewrites the spellings of exporters as ours, which fuse: ONNX long had no op for GELU or for
attention, and states an integer product as a float one between quantizations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from tilewright import sym
from tilewright.ir import Builder, DType, Function, Node, Op, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.generate import FILL, constant
from tilewright.ops.matmul import MATMUL
from tilewright.ops.norms import SOFTMAX
from tilewright.ops.quant import DEQUANT
from tilewright.ops.reduce import reduce
from tilewright.schedule.prune import prune

BYTES = (DType.i8, DType.u8)
_DEEPEST_SUM = 1 << 15
"""So many products of centred bytes fit i32."""


def centred(b: Builder, x: Value, zero: Value | None) -> Value:
    """Bytes less their zero point, in the narrowest dtype that holds that."""
    dtype = DType.f32 if x.type.dtype.is_float else DType.i16
    x = ew.cast(b, x, dtype)
    return x if zero is None or _number(zero) == 0 else ew.SUB(b, x, ew.cast(b, zero, dtype))


def operands_of(x: Value, op: Op) -> Sequence[Value]:
    return x.node.operands if x.node and x.node.op is op else ()


def _number(x: Value) -> float | None:
    value = x.node.attrs["value"] if x.node and x.node.op is FILL else None
    return value if isinstance(value, int | float) else None


def _factors(x: Value, depth: int = 4) -> tuple[float, list[Value]]:
    """`x` as a constant times other values."""
    if (number := _number(x)) is not None:
        return number, []
    if (pair := operands_of(x, ew.DIV)) and (divisor := _number(pair[1])):
        constant, values = _factors(pair[0], depth)
        return constant / divisor, values
    if depth and (pair := operands_of(x, ew.MUL) or [*operands_of(x, ew.SQUARE)] * 2):
        (first, these), (second, those) = (_factors(y, depth - 1) for y in pair)
        return first * second, these + those
    return 1, [x]


def _is_multiple(x: Value, constant: float) -> list[Value]:
    """Its other factors, if its constant is this one as a file would round it."""
    own, values = _factors(x)
    error = {DType.f16: 2**-10, DType.bf16: 2**-7}.get(x.type.dtype, 1e-6)
    return values if math.isclose(own, constant, rel_tol=error) else []


def _either_way(pair: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
    if len(pair) == 2:
        yield from ((pair[0], pair[1]), (pair[1], pair[0]))


def _gelu(b: Builder, y: Value) -> Value | None:
    for x, gate in _either_way(_is_multiple(y, 0.5)):
        for curve in (c for c, one in _either_way(operands_of(gate, ew.ADD)) if _number(one) == 1):
            if any(_is_multiple(z, math.sqrt(0.5)) == [x] for z in operands_of(curve, ew.ERF)):
                return ew.GELU_ERF(b, x)
            for z in operands_of(curve, ew.TANH):
                sums = _is_multiple(z, math.sqrt(2 / math.pi))
                for first, cube in _either_way(
                    operands_of(sums[0], ew.ADD) if len(sums) == 1 else ()
                ):
                    if first is x and _is_multiple(cube, 0.044715) == [x] * 3:
                        return ew.GELU_TANH(b, x)
    return None


def _silu(b: Builder, y: Value) -> Value | None:
    pairs = _either_way(operands_of(y, ew.MUL))
    return next((ew.SILU(b, x) for x, gate in pairs if x in operands_of(gate, ew.SIGMOID)), None)


def _over_root(b: Builder, y: Value) -> Value | None:
    """A norm divides each element by the root of its row."""
    x, divisor = operands_of(y, ew.DIV)
    if x.type.dtype is DType.f32 and divisor.type.elements != x.type.elements:
        for variance in operands_of(divisor, ew.SQRT):
            return ew.MUL(b, x, ew.RSQRT(b, variance))
    return None


def _chosen(b: Builder, y: Value) -> Value | None:
    holds, *arms = operands_of(y, ew.WHERE)
    return None if (known := _number(holds)) is None else views.expand(b, arms[not known], y.type)


def _without_empty_mask(b: Builder, y: Value) -> Value | None:
    assert y.node
    for scores, mask in _either_way(operands_of(y.node.operands[0], ew.ADD)):
        if _number(mask) == 0:
            return b.emit(SOFTMAX, views.expand(b, scores, y.type), **y.node.attrs)
    return None


def _transposed_batch(b: Builder, y: Value) -> Value | None:
    """PyTorch's exporter merges the batch axes of the keys to transpose them."""
    for moved in operands_of(y, views.RESHAPE):
        for flat in operands_of(moved, views.PERMUTE):
            for x in operands_of(flat, views.RESHAPE):
                rank, shape = x.type.rank, x.type.shape
                is_swap = moved.node and moved.node.attrs["dims"] == (0, 2, 1)
                keeps = flat.type.shape[1:] == shape[-2:] and rank > 2
                if is_swap and keeps and y.type.shape == (*shape[:-2], shape[-1], shape[-2]):
                    return views.permute(b, x, [*range(rank - 2), rank - 1, rank - 2])
    return None


def _scaled_product(b: Builder, y: Value) -> Value | None:
    """A constant factor of a view costs a copy. After the product it costs nothing."""
    operands, factor = [*operands_of(y, MATMUL)], 1.0
    for at, operand in enumerate(operands):
        for x, other in _either_way(operands_of(operand, ew.MUL)):
            scale, is_view = _number(other), x.node and x.node.op.is_view
            if scale and 2**-20 < scale < 2**20 and is_view and x.type.shape == operand.type.shape:
                operands[at], factor = x, factor * scale
    if factor == 1 or operands[0].type.dtype is not DType.f32:
        return None
    return ew.MUL(b, b.emit(MATMUL, *operands, dtype=y.type.dtype), factor)


def softmax_product(b: Builder, scores: Value, values: Value) -> tuple[Value, Value, Value]:
    """`softmax(scores) @ values` in f32, and each row's greatest score and sum of exponentials."""
    scores = ew.widened(b, scores)
    mass = ew.EXP(b, ew.SUB(b, scores, peak := reduce(b, scores, -1, kind="max")))
    mass = ew.as_dtype(b, mass, values.type.dtype)
    total = reduce(b, ew.widened(b, mass), -1, kind="sum")
    mixed = b.emit(MATMUL, mass, values, dtype=DType.f32)
    return ew.MUL(b, mixed, ew.DIV(b, 1, total)), peak, total


def _guarded_attention(b: Builder, y: Value) -> Value | None:
    """`where(isnan(p), 0, p) @ v`. A softmax gives NaN for a whole row, or for none of it."""
    left, values = operands_of(y, MATMUL)
    is_nan, zero, weights = operands_of(left, ew.WHERE) or [left] * 3
    if operands_of(is_nan, ew.CMP_NE) != (weights, weights) or _number(zero) != 0:
        return None
    for scores in operands_of(weights, SOFTMAX):
        if weights.node and weights.node.attrs["dims"] == (left.type.rank - 1,):
            mixed, _, total = softmax_product(b, scores, values)
            return ew.as_dtype(b, ew.where(b, ew.CMP_GT(b, total, 0), mixed, 0), y.type.dtype)
    return None


def _quantized(b: Builder, x: Value) -> Sequence[Value]:
    """The bytes, the scale and any zero point that `x` is a view of, each through that view."""
    node = x.node
    if node and node.op is DEQUANT and set(node.attrs["block"]) <= {1}:
        return node.operands if node.operands[0].type.dtype in BYTES else ()
    if not node or node.op not in (views.PERMUTE, views.RESHAPE):
        return ()
    parts = _quantized(b, node.operands[0])
    if node.op is views.PERMUTE:
        return [views.permute(b, part, node.attrs["dims"]) for part in parts]
    if not parts or any(part.type.elements != 1 for part in parts[1:]):
        return ()
    scalars = (views.permute(b, part, [None] * x.type.rank) for part in parts[1:])
    return [b.emit(node.op, parts[0], **node.attrs), *scalars]


def _integer_product(b: Builder, y: Value) -> Value | None:
    left, right = (_quantized(b, x) for x in operands_of(y, MATMUL))
    if not (left and right and sym.upper_bound(left[0].type.shape[-1]) <= _DEEPEST_SUM):
        return None
    if left[1].type.shape[-1] != 1 or right[1].type.shape[-2] != 1:
        return None
    operands = (centred(b, parts[0], next(iter(parts[2:]), None)) for parts in (left, right))
    sums = ew.cast(b, b.emit(MATMUL, *operands, dtype=DType.i32), DType.f32)
    scale = ew.MUL(b, ew.widened(b, left[1]), ew.widened(b, right[1]))
    return ew.as_dtype(b, ew.MUL(b, sums, scale), y.type.dtype)


_IDIOMS: dict[Op, Sequence[Callable[[Builder, Value], Value | None]]] = {
    ew.MUL: (_gelu, _silu),
    ew.DIV: (_gelu, _over_root),
    ew.WHERE: (_chosen,),
    SOFTMAX: (_without_empty_mask,),
    views.RESHAPE: (_transposed_batch,),
    MATMUL: (_integer_product, _guarded_attention, _scaled_product),
}
"""By the op of a value, what may give the same value in a better way."""


def _as_literal(b: Builder, x: Value) -> Value:
    """A constant scalar is a part of the op that reads it, and not a tensor in memory."""
    number = None if x.type.rank else _number(x)
    return x if number is None else constant(b, number, x.type.dtype)


class _Idioms(Rewriter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if isinstance(node.op, ew.Elementwise) and any(x.type.rank for x in operands):
            operands = [_as_literal(self.b, x) for x in operands]
        results = super().rewrite(node, operands)
        for idiom in _IDIOMS.get(node.op, ()):
            if (better := idiom(self.b, results[0])) and better.type.same_elements(results[0].type):
                return [better]
        return results


def rewrite_idioms(function: Function) -> Function:
    return prune(_Idioms().run(prune(function)))
