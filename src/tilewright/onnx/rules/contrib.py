"""The ops of ONNX Runtime's own that its optimizer and its quantizer write into files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.ir import DType, Value
from tilewright.onnx.rules.layers import product
from tilewright.onnx.rules.table import RULES, Call, first, rule
from tilewright.ops import bits as retyping


@rule(contrib="Gelu BiasGelu FastGelu")
def _gelu(cx: Call, x: Value, bias: Value | None = None) -> Value:
    return cx.tf.gelu(cx.total(x, bias), "tanh" if "Fast" in cx.op else "none")


@rule(contrib="QuickGelu")
def _quick_gelu(cx: Call, x: Value, alpha: float = 1.702) -> Value:
    return cx.tf.silu(x) if alpha == 1 else cx.tf.mul(x, cx.tf.sigmoid(cx.tf.mul(x, alpha)))


@rule("SimplifiedLayerNormalization")
def _rms_norm(cx: Call, x: Value, scale: Value, **attrs: Any) -> Any:
    return cx.apply("RMSNormalization", x, scale, **attrs)


@rule(contrib="SkipLayerNormalization")
def _skip_norm(
    cx: Call,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    epsilon: float = 1e-12,
) -> tuple[Any, ...]:
    cx.refuse(statistics_as_outputs=cx.wants(1) or cx.wants(2))
    x = cx.total(x, bias, skip)
    op = ("RMSNormalization",) if "Simplified" in cx.op else ("LayerNormalization", shift)
    return cx.apply(op[0], x, scale, *op[1:], epsilon=epsilon), None, None, x


@rule(contrib="SkipSimplifiedLayerNormalization")
def _skip_rms_norm(cx: Call, x: Value, skip: Value, scale: Value, *bias: Any, **attrs: Any) -> Any:
    return _skip_norm(cx, x, skip, scale, None, *bias, **attrs)


@rule(contrib="EmbedLayerNormalization")
def _embedding(
    cx: Call, *operands: Any, epsilon: float = 1e-12, mask_index_type: int = 1
) -> tuple[Value, ...]:
    """Its second result is the number of tokens in each sequence, which is 0 without a mask."""
    ids, segments, words, places, kinds, scale, shift, mask, at = first(operands, 9)
    pairs = ((words, ids), (places, at or cx.ramp(ids.type.shape[1])), (kinds, segments))
    x = cx.total(*(cx.apply("Gather", *pair) for pair in pairs if all(pair)))
    lengths = cx.tf.sum(mask, 1) if mask else cx.full(ids.type.shape[:1], 0, DType.i32)
    return cx.apply("LayerNormalization", x, scale, shift, epsilon=epsilon), lengths, x


@rule(contrib="FusedMatMul")
def _fused_product(
    cx: Call, left: Value, right: Value, transBatchA: int = 0, transBatchB: int = 0, **attrs: Any
) -> Any:
    cx.refuse(transposed_batch=transBatchA or transBatchB)
    return RULES["Gemm"](cx, left, right, **attrs)


@rule(contrib="MatMulNBits")
def _block_product(
    cx: Call,
    x: Value,
    codes: Value,
    scale: Value,
    zero: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """`accuracy_level` allows a rounding of `x`, and does not require one."""
    cx.refuse(indices_of_groups=groups)
    parts = (
        y and cx.reshape(y, [N, sym.floordiv(y.type.elements, N)]) for y in (codes, scale, zero)
    )
    weight = cx.cast(_decoded(cx, bits, block_size, *parts), x.type.dtype)
    return cx.total(product(cx, x, cx.moved(cx.part(weight, 1, 0, K), 0, 1)), bias)


@rule(contrib="GatherBlockQuantized")
def _block_gather(
    cx: Call,
    codes: Value,
    index: Value,
    *factors: Any,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    last = codes.type.rank - 1
    cx.refuse(other_axes=cx.axes([gather_axis, quantize_axis], last + 1) != [0, last] or not last)
    rows = (y and cx.apply("Gather", y, index) for y in (codes, *first(factors, 2)))
    return _decoded(cx, bits, block_size, *rows)


def _decoded(cx: Call, bits: int, block: int, *parts: Any) -> Value:
    """Codes, scales and zero points, in blocks along the last axis. Those that are stored as bytes
    count from their middle by default."""
    cx.refuse(codes_of_that_width=bits not in (4, 8))

    def unpacked(y: Value) -> Value:
        return retyping.retyped(cx.b, y, DType.u4) if y.type.dtype is DType.u8 and bits == 4 else y

    codes, scale, zero = parts
    if zero:
        zero = cx.part(unpacked(zero), scale.type.rank - 1, 0, scale.type.shape[-1])
    elif codes.type.dtype is DType.u8:
        zero = cx.full(scale.type.shape, 1 << bits - 1, DType.u8)
    return cx.tf.dequant(unpacked(codes), scale, zero, block, scale.type.dtype)


def _dequantized(cx: Call, operands: Sequence[Any]) -> list[Value]:
    """Each three are codes, their scale and their zero point."""
    threes = (operands[at : at + 3] for at in range(0, len(operands), 3))
    return [cx.apply("DequantizeLinear", *three) for three in threes]


@rule(contrib="QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearSoftmax")
@rule(contrib="QLinearAveragePool QLinearGlobalAveragePool QLinearConcat QLinearWhere")
def _between_quantizations(
    cx: Call, *operands: Any, channels_last: int = 0, opset: int = 13, **attrs: Any
) -> Any:
    """`QLinearX` is `X` in floats. The result has the dtype of the first codes."""
    op = cx.op.partition("QLinear")[2]
    given = [*operands[: op == "Where"]]
    codes, result = operands[len(given) :], operands[:2]
    if op == "Concat":
        codes = operands[2:]
    else:
        count = 6 if op in ("Add", "Mul", "Where") else 3
        codes, result = codes[:count], first(codes[count:], 2)
    is_flattened = op == "Softmax" and opset < 13
    cx.refuse(
        channels_last=channels_last,
        flattened_axes=is_flattened and attrs.get("axis", -1) not in (-1, codes[0].type.rank - 1),
    )
    y = cx.apply(
        op, *given, *_dequantized(cx, codes), **({"axis": -1} if op == "Softmax" else {}) | attrs
    )
    return cx.apply("QuantizeLinear", y, result[0], result[1] or cx.cast(0, codes[0].type.dtype))


@rule(contrib="QGemm")
def _quantized_gemm(
    cx: Call, *operands: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Any:
    left, left_scale, left_zero, right, right_scale, right_zero, bias, *result = first(operands, 9)
    left, right = cx.moved(left, transA, 0), cx.moved(right, transB, 0)
    sums = cx.total(cx.apply("MatMulInteger", left, right, left_zero, right_zero), bias)
    y = cx.tf.mul(cx.cast(sums, DType.f32), cx.tf.mul(cx.tf.mul(left_scale, alpha), right_scale))
    return cx.apply("QuantizeLinear", y, *result) if result[0] else y


@rule(contrib="MatMulIntegerToFloat")
def _scaled_product(cx: Call, *operands: Any) -> Value:
    left, right, left_scale, right_scale, left_zero, right_zero, bias = first(operands, 7)
    sums = cx.cast(cx.apply("MatMulInteger", left, right, left_zero, right_zero), DType.f32)
    y = cx.tf.mul(sums, cx.tf.mul(cx.wide(left_scale), cx.wide(right_scale)))
    return cx.total(cx.cast(y, left_scale.type.dtype), bias)


@rule(contrib="DynamicQuantizeMatMul")
def _dynamic_product(cx: Call, x: Value, right: Value, right_scale: Value, *rest: Any) -> Value:
    left, scale, zero = cx.apply("DynamicQuantizeLinear", x, results=3)
    return _scaled_product(cx, left, right, scale, right_scale, zero, *rest)


@rule(contrib="DynamicQuantizeLSTM")
def _dynamic_lstm(cx: Call, *operands: Any, **attrs: Any) -> Any:
    """Its weights are transposed, and it quantizes the hidden state at each step."""

    def multiply(x: Value, which: int, side: int) -> Value:
        parts = (operands[at] for at in (1 + which, 8 + 2 * which, 9 + 2 * which))
        return _dynamic_product(cx, x, *(cx.item(y, 0, side) for y in parts))

    x, weights, recurrence, *rest = operands[:8]
    weights, recurrence = (cx.moved(y, 1, 2) for y in (weights, recurrence))
    return RULES["LSTM"](
        replace(cx, op="LSTM"), x, weights, recurrence, *rest, multiply=multiply, **attrs
    )
