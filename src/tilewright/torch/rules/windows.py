"""Convolution and pooling."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tilewright.ir import DType, TensorType, Value
from tilewright.ops import conv, generate, views
from tilewright.ops import elementwise as ew
from tilewright.ops.unfold import UNFOLD, Walk
from tilewright.torch.rules.table import OpCall, computed_in, rule
from tilewright.torch.types import Declined

_MOST_TAPS = 64
"""A pool is written out tap by tap."""


@rule("convolution")
def _convolution(
    cx: OpCall,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Value:
    if transposed or x.type.rank > 4:
        raise Declined("it is transposed" if transposed else "it has three spatial axes")
    _require_floats(x)
    if x.type.rank == 3:
        x, weight = (views.permute(cx.b, each, [0, 1, None, 2]) for each in (x, weight))
        stride, padding, dilation = [1, *stride], [0, *padding], [1, *dilation]
    result = conv.conv2d(cx.b, x, weight, bias, stride, padding, dilation, groups)
    return result if cx.out.rank == 4 else views.permute(cx.b, result, [0, 1, 3])


def _require_floats(x: Value) -> None:
    if not x.type.dtype.is_float:
        raise Declined("it works on integers")


def _pair(given: Sequence[int] | int) -> Sequence[int]:
    pair = [given] * 2 if isinstance(given, int) else [given[0], given[-1]]
    if not all(isinstance(size, int) for size in pair):
        raise Declined("its window changes from call to call")
    return pair


def _taps(cx: OpCall, x: Value, fill: float, *options: Any) -> list[Value]:
    """For each place in the window, what all the windows hold there."""
    kernel, stride, padding, dilation = map(_pair, options)
    if kernel[0] * kernel[1] > _MOST_TAPS:
        raise Declined(f"its window has more than {_MOST_TAPS} elements")
    lead = x.type.rank - 2
    like = TensorType.whole(x.type.dtype, (*x.type.shape[:lead], *cx.out.shape[-2:]))
    walks = [*map(Walk, range(lead)), Walk(lead, stride[0]), Walk(lead + 1, stride[1])]
    starts = (range(-p, k * d - p, d) for k, p, d in zip(kernel, padding, dilation, strict=True))
    corners = itertools.product(*starts)
    return [UNFOLD(cx.b, x, like, walks, [*[0] * lead, *corner], fill) for corner in corners]


@rule("max_pool2d_with_indices")
def _max_pool(
    cx: OpCall, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Value | None]:
    b, options = cx.b, (kernel, stride or kernel, padding, dilation)
    taps = _taps(cx, x, x.type.dtype.lowest, *options)
    peak = functools.reduce(functools.partial(ew.MAXIMUM, b), taps)
    if not cx.is_used(1):
        return [peak, None]
    plane = x.type.shape[-2:]
    ramp = cx.reshape(generate.arange(b, [plane[0] * plane[1]]), plane)
    best, place = taps[0], cx.cast(-1, DType.i64)
    for tap, at in zip(taps, _taps(cx, ramp, -1, *options), strict=True):
        is_better = ew.OR(b, ew.CMP_GT(b, tap, best), ew.isnan(b, tap))
        wins = ew.OR(b, is_better, ew.CMP_LT(b, place, 0))
        best, place = ew.where(b, wins, tap, best), ew.where(b, wins, at, place)
    return [peak, place]


@rule("avg_pool2d")
def _average_pool(cx: OpCall, x: Value, kernel: Any, stride: Any, padding: Any, *_: Any) -> Value:
    def total(x: Value, padding: Any) -> Value:
        taps = _taps(cx, x, 0, kernel, stride or kernel, padding, 1)
        wide = (cx.cast(tap, computed_in(x.type.dtype)) for tap in taps)
        return functools.reduce(functools.partial(ew.ADD, cx.b), wide)

    _require_floats(x)
    if (divisor := cx.arguments["divisor_override"]) is not None:
        return ew.DIV(cx.b, total(x, padding), divisor)
    plane, count_include_pad = x.type.shape[-2:], cx.arguments["count_include_pad"]
    if count_include_pad:
        plane = tuple(size + 2 * width for size, width in zip(plane, _pair(padding), strict=True))
    count = total(generate.ones(cx.b, plane), 0 if count_include_pad else padding)
    return ew.DIV(cx.b, total(x, padding), count)
