"""Reductions, scans and rankings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright import sym
from tilewright.ir import DType, Value
from tilewright.onnx.rules.table import Call, rule
from tilewright.ops import derived, ranking
from tilewright.ops.unfold import UNFOLD, Walk

_REDUCTIONS = {
    **{f"Reduce{kind.title()}": ("", kind, "") for kind in ("sum", "mean", "max", "min", "prod")},
    "ReduceL1": ("abs", "sum", ""),
    "ReduceL2": ("square", "sum", "sqrt"),
    "ReduceSumSquare": ("square", "sum", ""),
    "ReduceLogSum": ("", "sum", "log"),
    "ReduceLogSumExp": ("exp", "sum", "log"),
}
"""The op before, the kind of reduction, and the op after."""


@rule(" ".join(_REDUCTIONS))
def _reduce(
    cx: Call, x: Value, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    (before, kind, after), tf, dtype = _REDUCTIONS[cx.op], cx.tf, x.type.dtype
    dims = [] if axes is None else cx.axes(axes, x.type.rank)
    dims = dims if dims or noop_with_empty_axes else cx.axes(None, x.type.rank)
    x, peak = cx.cast(x, DType.f32) if after else cx.wide(x) if before else x, None
    if before == "exp":
        peak = tf.reduce(x, dims, True, "max")
        peak = tf.where(tf.isfinite(peak), peak, 0)
        x = tf.sub(x, peak)
    x = tf.unary(x, before) if before else x
    if kind == "mean" and not dtype.is_float:
        count = cx.cast(sym.product(x.type.shape[dim] for dim in dims), dtype)
        return derived.truncating(cx.b, tf.reduce(x, dims, keepdims, "sum"), count, rest=False)
    x = tf.reduce(x, dims, keepdims, kind) if dims else x
    x = tf.unary(x, after) if after else x
    return cx.cast(tf.add(x, cx.reshape(peak, x.type.shape)) if peak else x, dtype)


@rule("ArgMax ArgMin")
def _position(
    cx: Call, x: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    tf, find = cx.tf, getattr(cx.tf, cx.op.lower())
    found: Value = find(tf.flip(x, axis) if select_last_index else x, axis, bool(keepdims))
    return tf.sub(x.type.shape[axis] - 1, found) if select_last_index else found


@rule("TopK")
def _topk(
    cx: Call, x: Value, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, ...]:
    (count,) = cx.sizes(k, "count")
    return ranking.topk(cx.b, x, count, axis, bool(largest))


@rule("CumSum CumProd")
def _running(cx: Call, x: Value, axis: Value, exclusive: int = 0, reverse: int = 0) -> Value:
    tf, rank, is_sum = cx.tf, x.type.rank, cx.op == "CumSum"
    dim = cx.axis(axis, rank)
    x = tf.flip(x, dim) if reverse else x
    x = tf.cumsum(x, dim) if is_sum else tf.scan(tf.mul, x, dim)
    if exclusive:
        starts = [-(at == dim) for at in range(rank)]
        x = UNFOLD(cx.b, x, x.type, [*map(Walk, range(rank))], starts, int(not is_sum))
    return tf.flip(x, dim) if reverse else x


def _hardmax(cx: Call, x: Value, dim: int) -> Value:
    places = cx.ramp(x.type.shape[dim], dim, x.type.rank)
    return cx.cast(cx.tf.cmp_eq(places, cx.tf.argmax(x, dim, True)), x.type.dtype)


def _log_softmax(cx: Call, x: Value, dim: int) -> Value:
    """ONNX wants all the digits of a result near 0, so the sum leaves out the peak's 1."""
    tf, wide = cx.tf, cx.wide(x)
    below = tf.sub(wide, tf.amax(wide, dim, True))
    is_peak = tf.cmp_eq(below, 0)
    ties = tf.sub(tf.sum(cx.cast(is_peak, DType.f32), dim, True), 1)
    rest = tf.add(tf.sum(tf.where(is_peak, 0, tf.exp(below)), dim, True), ties)
    return cx.cast(tf.sub(below, tf.log1p(rest)), x.type.dtype)


_OF_ROWS: dict[str, Callable[[Call, Value, int], Value]] = {
    "Softmax": lambda cx, x, dim: cx.tf.softmax(x, dim),
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}


@rule(" ".join(_OF_ROWS))
def _of_rows(cx: Call, x: Value, axis: int | None = None) -> Value:
    """Before opset 13, a row is all of the axes from `axis` on."""
    shape, is_old = x.type.shape, cx.opset < 13
    dim = cx.axis((1 if is_old else -1) if axis is None else axis, len(shape))
    rows = cx.reshape(x, [*shape[:dim], sym.product(shape[dim:])]) if is_old else x
    return cx.reshape(_OF_ROWS[cx.op](cx, rows, dim), shape)
