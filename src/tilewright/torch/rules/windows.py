"""Convolution and pooling, and their backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.ir import Value
from tilewright.ops import conv, pool, sliding
from tilewright.ops import elementwise as ew
from tilewright.torch.rules.table import OpCall, rule
from tilewright.torch.types import Declined


def _convolved(cx: OpCall) -> Value:
    given = cx.arguments
    x, weight, bias = given["input"], given["weight"], given.get("bias")
    _require_floats(x)
    options = {key: given[key] for key in ("stride", "padding", "dilation", "groups")}
    if given["transposed"]:
        more = given["output_padding"]
        return conv.conv_transpose(cx.b, x, weight, bias, output_padding=more, **options)
    return conv.conv(cx.b, x, weight, bias, **options)


@rule("convolution")
def _convolution(cx: OpCall, *_: Any) -> Value:
    return _convolved(cx)


@rule("convolution_backward")
def _convolution_backward(cx: OpCall, cotangent: Value, *_: Any) -> list[Value | None]:
    """The forward op only says what to differentiate. Nothing reads it."""
    node = _convolved(cx).node
    assert node is not None
    wanted = [at for at, is_wanted in enumerate(cx.arguments["output_mask"]) if is_wanted]
    made = {at: conv.gradient(cx.b, node, node.operands, cotangent, at) for at in wanted}
    return [made.get(at) for at, x in enumerate(cx.node.meta["val"]) if x is not None]


def _require_floats(x: Value) -> None:
    if not x.type.dtype.is_float:
        raise Declined("it works on integers")


def _axes(cx: OpCall) -> int:
    return 3 if "3d" in cx.node.target.name() else 2


def _window(cx: OpCall) -> tuple[Any, ...]:
    """The options of `pool_slides`."""
    given = cx.arguments
    kernel = [*given["kernel_size"]] * (_axes(cx) // len(given["kernel_size"]))
    options = (kernel, given["stride"] or None, given["padding"], given.get("dilation", 1))
    return *options, given["ceil_mode"]


@rule("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(cx: OpCall, x: Value, *_: Any) -> list[Value | None]:
    return _maxima(cx, x, pool.pool_slides(x.type, *_window(cx)))


def _maxima(cx: OpCall, x: Value, slides: Sequence[sliding.Slide]) -> list[Value | None]:
    peak = cx.b.emit(pool.MAX_POOL, x, slides=slides)
    return [peak, cx.b.emit(pool.POOL_ARGMAX, x, peak, slides=slides) if cx.is_used(1) else None]


def _unpooled(cx: OpCall, x: Value, slides: Sequence[sliding.Slide], *operands: Value) -> Value:
    return cx.b.emit(pool.UNPOOL, *operands, slides=slides, sizes=sliding.spatial(x.type, slides))


@rule("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _max_pool_backward(cx: OpCall, cotangent: Value, x: Value, *_: Any) -> Value:
    slides = pool.pool_slides(x.type, *_window(cx))
    return _unpooled(cx, x, slides, cotangent, cx.arguments["indices"])


def _averaged(cx: OpCall, x: Value, total: Value) -> Value:
    _require_floats(x)
    if (count := cx.arguments["divisor_override"]) is None:
        count = pool.divisor(cx.b, x.type, *_window(cx), cx.arguments["count_include_pad"])
    return ew.DIV(cx.b, total, count)


@rule("avg_pool2d avg_pool3d")
def _average_pool(cx: OpCall, x: Value, *_: Any) -> Value:
    slides = pool.pool_slides(x.type, *_window(cx))
    return _averaged(cx, x, cx.b.emit(pool.SUM_POOL, cx.wide(x), slides=slides))


@rule("avg_pool2d_backward avg_pool3d_backward")
def _average_pool_backward(cx: OpCall, cotangent: Value, x: Value, *_: Any) -> Value:
    slides = pool.pool_slides(x.type, *_window(cx))
    return _unpooled(cx, x, slides, _averaged(cx, x, cx.wide(cotangent)))


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(cx: OpCall, x: Value, sizes: Any) -> Value:
    return pool.adaptive_avg_pool(cx.b, x, sizes)


@rule("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_average_backward(cx: OpCall, cotangent: Value, x: Value) -> Value:
    if not all(isinstance(size, int) for size in cotangent.type.shape[-_axes(cx) :]):
        raise Declined("its windows change from call to call")
    return pool.adaptive_avg_gradient(cx.b, x.type, cotangent, _axes(cx))


def _even_slides(cx: OpCall, x: Value, pooled: Sequence[Any]) -> tuple[sliding.Slide, ...]:
    if (slides := pool.even_slides(x.type, pooled[-_axes(cx) :])) is None:
        raise Declined("it needs the positions of maxima in windows that are not all alike")
    return slides


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(cx: OpCall, x: Value, sizes: Any) -> list[Value | None]:
    if cx.is_used(1):
        return _maxima(cx, x, _even_slides(cx, x, cx.out.shape))
    return [pool.adaptive_max_pool(cx.b, x, cx.out.shape[-_axes(cx) :]), None]


@rule("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
def _adaptive_max_backward(cx: OpCall, cotangent: Value, x: Value, places: Value) -> Value:
    return _unpooled(cx, x, _even_slides(cx, x, cotangent.type.shape), cotangent, places)
