"""Makes a product of centred bytes with a weight one of signed bytes, which every chip multiplies
fastest. The zero points move past it: `(x - a) @ (w - b)` is `x @ w - b sum(x) - a sum(w - b)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.ir import Builder, DType, Function, Node, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.lazy import Array
from tilewright.onnx.idioms import BYTES, operands_of
from tilewright.ops import elementwise as ew
from tilewright.ops.generate import constant
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import reduce
from tilewright.schedule.prune import prune

_REDUCED_RANGES = {DType.i8: (-64, 64), DType.u8: (0, 127)}
"""Quantizers may use only so much of a byte, for a pair of products to fit 16 bits."""


def _uncentred(x: Value, depth: int) -> tuple[Value, Value | None] | None:
    """The bytes and any zero point that `centred` made this of, if that is even along the depth."""
    wide, zero = operands_of(x, ew.SUB) or (x, None)
    (codes,) = operands_of(wide, ew.CAST) or (x,)
    is_even = not zero or zero.type.padded(x.type.rank).shape[depth] == 1
    is_centred = codes.type.dtype in BYTES and codes.type.shape == x.type.shape
    return (codes, zero) if is_centred and is_even else None


def _signed(b: Builder, x: Value, zero: Value | None) -> tuple[Value, Value | None]:
    zero = zero and ew.cast(b, zero, DType.i32)
    if x.type.dtype is DType.i8:
        return x, zero
    shifted = ew.cast(b, ew.SUB(b, ew.cast(b, x, DType.i16), 128), DType.i8)
    return shifted, ew.SUB(b, zero or constant(b, 0, DType.i32), 128)


def _is_integer_product(node: Node) -> bool:
    is_wide = node.op is MATMUL and node.result.type.dtype is DType.i32
    return is_wide and node.operands[0].type.dtype is DType.i16


class _ByteProducts(Rewriter):
    def __init__(self, weights: Mapping[Value, Array]) -> None:
        super().__init__()
        self._weights = weights

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if _is_integer_product(node):
            left, right = _uncentred(operands[0], -1), _uncentred(operands[1], -2)
            if left and right and (array := self._weight(node.operands[1])) is not None:
                return [self._product(left, right, operands[1], array)]
        return super().rewrite(node, operands)

    def _weight(self, centred: Value) -> Array | None:
        """The elements of the weight that its bytes are a view of."""
        x, _ = _uncentred(centred, -2) or (centred, None)
        while x.node and x.node.op.is_view and x.node.operands[0].type.dtype is x.type.dtype:
            x = x.node.operands[0]
        return self._weights.get(x) if x.type.elements != 0 else None

    def _product(
        self,
        left: tuple[Value, Value | None],
        right: tuple[Value, Value | None],
        centred: Value,
        array: Array,
    ) -> Value:
        b, codes, (low, high) = self.b, right[0], _REDUCED_RANGES[right[0].type.dtype]
        if low <= array.min() and array.max() <= high:
            codes = ew.clamp(b, codes, low, high)  # only for a back end to know the range
        (x, x_zero), (w, w_zero) = _signed(b, *left), _signed(b, codes, right[1])
        sums = b.emit(MATMUL, x, w, dtype=DType.i32)
        for zero, other, depth in (w_zero, x, -1), (x_zero, centred, -2):
            if zero:
                totals = reduce(b, ew.cast(b, other, DType.i32), depth, kind="sum")
                sums = ew.SUB(b, sums, ew.MUL(b, totals, zero))
        return sums


def use_signed_bytes(function: Function, arrays: Mapping[str, Array]) -> Function:
    """`arrays` has those of its weights, by name."""
    if not any(map(_is_integer_product, function.walk())):
        return function
    pairs = zip(function.params, function.body.params, strict=True)
    weights = {value: arrays[param.name] for param, value in pairs if param.is_const}
    return prune(_ByteProducts(weights).run(function))
