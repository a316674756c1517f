"""Fourier transforms, as products with a matrix of cosines. A last axis has the real part, and any
imaginary one."""

from __future__ import annotations

import math
from typing import Any

from tilewright import sym
from tilewright.ir import DType, Value
from tilewright.onnx.rules.table import Call, rule
from tilewright.ops import conv
from tilewright.sym import Int


def _basis(cx: Call, length: Int, shape: list[Int], sign: int) -> Value:
    """`[results, their parts, samples, their parts]`. Each angle is folded, exactly, into one of
    at most a quarter turn whose sine is its cosine."""
    tf = cx.tf
    result, to, sample, source = (cx.ramp(size, dim, 4) for dim, size in enumerate(shape))
    quarters = tf.add(tf.mul(tf.mul(result, sample), 4 * sign), tf.mul(tf.sub(to, source), length))
    folded = tf.sub(tf.abs(tf.sub(tf.mod(quarters, 4 * length), 2 * length)), length)
    return tf.sin(tf.mul(tf.div(*(cx.cast(x, DType.f32) for x in (folded, length))), math.pi / 2))


@rule("DFT")
def _transform(
    cx: Call, x: Value, length: Any = None, axis: Any = None, inverse: int = 0, onesided: int = 0
) -> Value:
    tf, rank, is_real = cx.tf, x.type.rank, inverse and onesided
    dim = cx.axis((1 if cx.opset < 20 else -2) if axis is None else axis, rank)
    size, parts = x.type.shape[dim], x.type.shape[-1]
    (length,) = cx.sizes(length, "length") if length else [2 * size - 2 if is_real else size]
    half = sym.floordiv(length, 2) + 1
    size = sym.minimum(size, half if is_real else length)
    made = [length, 1] if is_real else [half if onesided else length, 2]
    basis = _basis(cx, length, [*made, size, parts], -1 if inverse else 1)
    if is_real:  # the other half mirrors all but the ends of this one
        is_end = tf.cmp_eq(tf.mod(tf.mul(cx.ramp(size, 2, 4), 2), length), 0)
        basis = tf.mul(basis, tf.where(is_end, 1.0, 2.0))
    rows = cx.moved(cx.wide(cx.part(x, dim, 0, size)), dim, rank - 2)
    batch = rows.type.shape[:-2]
    matrix = cx.moved(cx.reshape(basis, [made[0] * made[1], size * parts]), 0, 1)
    y = cx.reshape(tf.matmul(cx.reshape(rows, [*batch, size * parts]), matrix), [*batch, *made])
    y = tf.div(y, cx.cast(length, DType.f32)) if inverse else y
    return cx.cast(cx.moved(y, rank - 2, dim), x.type.dtype)


@rule("STFT")
def _short_time(
    cx: Call, x: Value, step: Value, window: Any = None, length: Any = None, onesided: int = 1
) -> Value:
    """A convolution over the parts as channels, with the window in its filters. PyTorch writes a
    real signal without that axis."""
    x = cx.tf.unsqueeze(x, 2) if x.type.rank == 2 else x
    (batch, size, parts), (hop,) = x.type.shape, cx.numbers(step, "step")
    (count,) = cx.numbers(length or (window.type.shape if window else size), "length")
    bins = count // 2 + 1 if onesided else count
    basis = _basis(cx, count, [bins, 2, count, parts], 1)
    if window:
        basis = cx.tf.mul(basis, cx.along(cx.wide(cx.resized(window, 0, count)), 2, 4))
    filters = cx.moved(cx.reshape(basis, [2 * bins, count, parts]), 2, 1)
    y = cx.moved(conv.conv(cx.b, cx.moved(cx.wide(x), 2, 1), filters, stride=hop), 1, 2)
    return cx.cast(cx.reshape(y, [batch, y.type.shape[1], bins, 2]), x.type.dtype)
