"""Resizing, one axis at a time, and sampling at a grid of points."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from tilewright import sym
from tilewright.errors import one_of
from tilewright.ir import DType, Value
from tilewright.onnx.folding import Ratio
from tilewright.onnx.rules.table import Call, rule
from tilewright.ops import gather
from tilewright.sym import Int

_REACH = {"nearest": 0, "linear": 1, "cubic": 2}
"""How far from a point its kernel is not 0."""
_CROP = "tf_crop_and_resize"


def _kernel(cx: Call, distance: Value, reach: int, a: float) -> Value:
    """A triangle, or Keys' cubic."""
    tf, d = cx.tf, cx.tf.abs(distance)
    if reach == 1:
        return tf.relu(tf.sub(1, d))
    near = tf.add(tf.mul(tf.sub(tf.mul(d, a + 2), a + 3), tf.square(d)), 1)
    far = tf.mul(tf.mul(tf.sub(d, 1), tf.square(tf.relu(tf.sub(2, d)))), a)
    return tf.where(tf.cmp_le(d, 1), near, far)


def _sources(cx: Call, mode: str, old: Int, new: Int, scale: Value, roi: Sequence[Value]) -> Value:
    """Where along the operand each element of the result lies."""
    tf, at = cx.tf, cx.ramp(new, dtype=DType.f32)
    length, count = (cx.cast(size, DType.f32) for size in (old, new))
    centre, is_single = tf.div(tf.add(at, 0.5), scale), tf.cmp_eq(count, 1)
    aligned = tf.div(tf.mul(at, tf.sub(length, 1)), tf.maximum(tf.sub(count, 1), 1))
    if mode == _CROP:
        along = tf.where(is_single, tf.mul(tf.sub(length, 1), 0.5), aligned)
        return tf.add(tf.mul(along, tf.sub(roi[1], roi[0])), tf.mul(roi[0], tf.sub(length, 1)))
    spare = tf.mul(tf.sub(length, tf.div(count, scale)), 0.5)
    modes = {
        "asymmetric": tf.div(at, scale),
        "align_corners": aligned,
        "half_pixel": tf.sub(centre, 0.5),
        "half_pixel_symmetric": tf.add(tf.sub(centre, 0.5), spare),
        "pytorch_half_pixel": tf.where(is_single, 0, tf.sub(centre, 0.5)),
        "tf_half_pixel_for_nn": centre,
    }
    return modes[one_of(modes, mode, "transformation of coordinates")]


def _nearest(cx: Call, points: Value, mode: str) -> Value:
    rounding, shift = {
        "floor": ("floor", 0.0),
        "ceil": ("ceil", 0.0),
        "round_prefer_floor": ("ceil", -0.5),
        "round_prefer_ceil": ("floor", 0.5),
    }[mode]
    return cx.tf.unary(cx.tf.add(points, shift), rounding)


def _clamped(cx: Call, points: Value, size: Int) -> Value:
    has_room = sym.maximum(sym.less(0, size), sym.equal(points.type.elements, 0))
    cx.b.require(has_room, f"`{cx.op}` samples an empty axis", help="check the input's shape")
    return cx.tf.clamp(cx.cast(points, DType.i32), 0, size - 1)


def _new_sizes(
    cx: Call, old: Sequence[Int], scales: Any, sizes: Any, policy: str
) -> list[tuple[Int, Int, Int]]:
    """For each axis, its size and its scale as a quotient."""
    if sizes is None or sizes.type.elements == 0:
        ratios = [Ratio.of(float(scale)) for scale in cx.numbers(scales, "scale")]
        pairs = zip(ratios, old, strict=True)
        return [((ratio * Ratio(n)).floor(), ratio.top, ratio.bottom) for ratio, n in pairs]
    if policy == "stretch":
        return [(n, n, own) for n, own in zip(cx.sizes(sizes, "size"), old, strict=True)]
    olds, choose = cx.numbers(old, "size"), {"not_larger": min, "not_smaller": max}[policy]
    scale = choose(map(Fraction, cx.numbers(sizes, "size"), olds))
    return [(math.floor(scale * n + Fraction(1, 2)), *scale.as_integer_ratio()) for n in olds]


@rule("Resize Upsample")
def _resize(
    cx: Call,
    x: Value,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    tf, dtype, rank = cx.tf, x.type.dtype, x.type.rank
    transform, reach = coordinate_transformation_mode, _REACH[one_of(_REACH, mode, "mode")]
    if cx.opset < 11 or cx.op == "Upsample":
        scales, transform, nearest_mode = scales or roi, "asymmetric", "floor"
    dims = cx.axes(axes, rank)
    olds = [x.type.shape[dim] for dim in dims]
    news = _new_sizes(cx, olds, scales, sizes, keep_aspect_ratio_policy)
    is_centred = "round" in nearest_mode and "half_pixel" in transform and "tf" not in transform
    repeats = not reach and (is_centred or (transform, nearest_mode) == ("asymmetric", "floor"))
    outside = []
    for at, (dim, old, (new, top, bottom)) in reversed(
        [*enumerate(zip(dims, olds, news, strict=True))]
    ):
        times = sym.floordiv(top, bottom)
        is_multiple = isinstance(times, int) and (times * bottom, times * old) == (top, new)
        if is_multiple and (repeats or (times == 1 and "tf" not in transform)):
            x = tf.repeat_interleave(x, times, dim) if times != 1 else x
            continue
        scale = tf.div(cx.cast(top, DType.f32), cx.cast(bottom, DType.f32))
        ends = (at, at + len(dims)) if transform == _CROP else ()
        window = [cx.wide(cx.item(roi, 0, end)) for end in ends]
        points = _sources(cx, transform, old, new, scale, window)
        if window:
            outside.append(cx.along(tf.cmp_ne(points, tf.clamp(points, 0, old - 1)), dim, rank))
        if not reach:
            rounding = "ceil" if cx.opset < 11 and sym.less(top, bottom) == 1 else nearest_mode
            x = gather.lookup(cx.b, x, _clamped(cx, _nearest(cx, points, rounding), old), dim)
            continue
        narrowing = min(1, *cx.numbers(scale, "scale")) if antialias else 1
        most = math.ceil(reach / narrowing)
        taps = [tf.add(tf.floor(points), offset) for offset in range(1 - most, most + 1)]
        distances = (tf.mul(tf.sub(tap, points), narrowing) for tap in taps)
        weights = [_kernel(cx, distance, reach, cubic_coeff_a) for distance in distances]
        if exclude_outside:
            inside = (tf.cmp_eq(tap, tf.clamp(tap, 0, old - 1)) for tap in taps)
            weights = [tf.where(*pair, 0) for pair in zip(inside, weights, strict=True)]
        if exclude_outside or antialias:
            total = functools.reduce(tf.add, weights)
            weights = [tf.div(weight, total) for weight in weights]
        rows = (cx.cast(gather.lookup(cx.b, x, _clamped(cx, t, old), dim), DType.f32) for t in taps)
        terms = map(tf.mul, rows, [cx.along(weight, dim, rank) for weight in weights])
        x = functools.reduce(tf.add, [*terms])
    for is_outside in outside:
        x = tf.where(is_outside, extrapolation_value, x)
    return cx.cast(tf.round(x) if x.type.dtype.is_float and not dtype.is_float else x, dtype)


@rule("GridSample")
def _grid_sample(
    cx: Call,
    x: Value,
    grid: Value,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    tf, (batch, channels, *plane) = cx.tf, x.type.shape
    reach, shape = _REACH[one_of(_REACH, mode.removeprefix("bi"), "mode")], grid.type.shape[1:-1]
    one_of(("zeros", "border", "reflection"), padding_mode, "padding")
    grid = cx.reshape(
        cx.wide(cx.resized(grid, 0, batch)), [batch, 1, sym.product(shape), len(plane)]
    )

    def taps(dim: int, size: Int) -> list[tuple[Value, Value]]:
        """Along one axis, the place and the weight of each neighbour of each point."""
        low, span = 0.0 if align_corners else -0.5, cx.cast(size - bool(align_corners), DType.f32)

        def padded(point: Value) -> Value:
            if padding_mode == "reflection":
                turns = tf.mul(tf.div(tf.sub(point, low), tf.maximum(span, 1)), 0.5)
                whole = tf.mul(tf.mul(tf.round(turns), 2), span)
                point = tf.add(tf.abs(tf.sub(tf.sub(point, low), whole)), low)
            return point if padding_mode == "zeros" else tf.clamp(point, 0, size - 1)

        unit = cx.item(grid, 3, len(plane) - 1 - dim)
        point = tf.add(tf.mul(tf.mul(tf.add(unit, 1), 0.5), span), low)
        point = padded(point) if reach < 2 else point
        near = [tf.add(tf.floor(point), at) for at in range(1 - reach, reach + 1)]
        found = []
        for tap in near or [tf.round(point)]:
            weight = _kernel(cx, tf.sub(tap, point), reach, -0.75) if reach else 1.0
            tap = padded(tap) if reach == 2 else tap
            place = tf.mul(_clamped(cx, tap, size), sym.product(plane[dim + 1 :]))
            found.append((place, tf.where(tf.cmp_eq(tap, tf.clamp(tap, 0, size - 1)), weight, 0.0)))
        return found

    flat, terms = cx.reshape(x, [batch, channels, sym.product(plane)]), []
    for corner in itertools.product(*itertools.starmap(taps, enumerate(plane))):
        places, weights = zip(*corner, strict=True)
        found = cx.cast(
            gather.lookup_along(cx.b, flat, functools.reduce(tf.add, places), 2), DType.f32
        )
        terms.append(tf.mul(found, functools.reduce(tf.mul, weights)))
    return cx.reshape(
        cx.cast(functools.reduce(tf.add, terms), x.type.dtype), [batch, channels, *shape]
    )
