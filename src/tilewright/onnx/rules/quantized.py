"""Quantization, and products of integers."""

from __future__ import annotations

from typing import Any

from tilewright.ir import DType, Value
from tilewright.onnx.idioms import centred
from tilewright.onnx.model import dtype_of
from tilewright.onnx.rules.layers import product
from tilewright.onnx.rules.pointwise import converted
from tilewright.onnx.rules.table import Call, rule
from tilewright.onnx.rules.windows import convolution, slides
from tilewright.ops import bits, conv


def _spread(cx: Call, parameter: Value, x: Value, axis: int) -> Value:
    """A scale or a zero point that is one for all, or one for each slice along an axis."""
    if parameter.type.elements != 1 and parameter.type.rank != 1:
        return parameter
    dim = 0 if parameter.type.elements == 1 else cx.axis(axis, x.type.rank)
    return cx.along(parameter, dim, x.type.rank)


@rule("QuantizeLinear", contrib="QuantizeLinear")
def _quantize(
    cx: Call,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    def fitted(parameter: Value, dtype: DType) -> Value:
        parameter = cx.cast(parameter, dtype)
        if block_size:
            return bits.spread(cx.b, parameter, cx.axis(axis, x.type.rank), block_size, x.type)
        return _spread(cx, parameter, x, axis)

    dtype = zero.type.dtype if zero else dtype_of(output_dtype) if output_dtype else DType.u8
    exact = dtype_of(precision) if precision else scale.type.dtype
    exact = exact if exact.is_float and exact.bits > 8 else DType.f32
    y = cx.wide(cx.tf.div(cx.cast(x, exact), fitted(scale, exact)))
    y = y if dtype.is_float else cx.tf.round(y)
    return converted(cx, cx.tf.add(y, fitted(zero, DType.f32)) if zero else y, dtype, saturate)


@rule("DequantizeLinear", contrib="DequantizeLinear")
def _dequantize(
    cx: Call,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else scale.type.dtype
    dtype = dtype if dtype.bits > 8 else DType.f32
    if block_size:
        after = x.type.rank - 1 - cx.axis(axis, x.type.rank)
        return cx.tf.dequant(x, scale, zero, (block_size, *[1] * after), dtype)
    spread = (y and _spread(cx, y, x, axis) for y in (scale, zero))
    return cx.tf.dequant(x, *spread, dtype=dtype)


@rule("MatMulInteger")
def _integer_product(
    cx: Call, left: Value, right: Value, left_zero: Any = None, right_zero: Any = None
) -> Value:
    left = centred(cx.b, left, left_zero and _spread(cx, left_zero, left, -2))
    right = centred(cx.b, right, right_zero and _spread(cx, right_zero, right, -1))
    return product(cx, left, right, DType.i32)


def _requantized(cx: Call, sums: Value, scales: list[Value], scale: Value, zero: Value) -> Value:
    tf = cx.tf
    factor = tf.div(tf.mul(*map(cx.wide, scales)), cx.wide(scale))
    y = tf.mul(cx.cast(sums, DType.f32), factor)
    y = y if zero.type.dtype.is_float else tf.round(y)
    return converted(cx, tf.add(y, cx.cast(zero, DType.f32)), zero.type.dtype)


@rule("QLinearMatMul")
def _quantized_product(cx: Call, *operands: Value) -> Value:
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero = operands
    sums = _integer_product(cx, left, right, left_zero, right_zero)
    scales = [_spread(cx, left_scale, left, -2), _spread(cx, right_scale, right, -1)]
    return _requantized(cx, sums, scales, scale, zero)


def _centred_pair(cx: Call, x: Value, weight: Value, *zeros: Any) -> list[Value]:
    pairs = zip((x, weight), zeros, strict=True)
    return [centred(cx.b, y, zero and _spread(cx, zero, y, 0)) for y, zero in pairs]


@rule("ConvInteger")
def _integer_convolution(
    cx: Call, x: Value, weight: Value, x_zero: Any = None, weight_zero: Any = None, **attrs: Any
) -> Value:
    operands = _centred_pair(cx, x, weight, x_zero, weight_zero)
    convolution(cx, *(cx.cast(y, DType.f32) for y in operands), **attrs)  # for its checks
    window = {key: value for key, value in attrs.items() if key not in ("group", "kernel_shape")}
    found = slides(x, weight.type.shape[2:], **window)
    wide = [cx.cast(y, DType.i32) for y in operands]
    return conv.convolve(cx.b, wide, found, attrs.get("group", 1))


@rule("QLinearConv")
def _quantized_convolution(cx: Call, *operands: Any, **attrs: Any) -> Value:
    """It sums in f32, whose rounding is far below that of its result."""
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = operands
    terms = [*_centred_pair(cx, x, weight, x_zero, weight_zero), *filter(None, bias)]
    sums = convolution(cx, *(cx.cast(y, DType.f32) for y in terms), **attrs)
    return _requantized(cx, sums, [x_scale, _spread(cx, weight_scale, sums, 1)], scale, zero)
