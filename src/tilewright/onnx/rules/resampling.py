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
from tilewright.ops.composite import repeat
from tilewright.ops.indices import index_of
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


@rule("RoiAlign")
def _regions(
    cx: Call,
    x: Value,
    boxes: Value,
    images: Value,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """Each trip of a loop takes one sample of each bin, as `[boxes, height, width, channels]`.
    `max` is over the weighted corners of the samples."""
    tf, (batch, channels, *plane) = cx.tf, x.type.shape
    transform = coordinate_transformation_mode or "output_" * (cx.opset < 16) + "half_pixel"
    is_centred = one_of(("half_pixel", "output_half_pixel"), transform, "mode") == "half_pixel"
    combine = tf.add if one_of(("avg", "max"), mode, "mode") == "avg" else tf.maximum
    bins, count = (output_height, output_width), boxes.type.shape[0]
    pixels = cx.reshape(cx.moved(x, 1, 3), [batch * sym.product(plane), channels])
    pixels = tf.concat([pixels, cx.full([1, channels], 0, x.type.dtype)])  # for those outside
    images = gather.checked(cx.b, cx.cast(cx.resized(images, 0, count), DType.i64), batch)
    scaled = tf.sub(tf.mul(cx.wide(cx.resized(boxes, 1, 4)), spatial_scale), 0.5 * is_centred)
    left, top, right, bottom = (cx.along(cx.item(scaled, 1, at), 0, 3) for at in range(4))
    sides = [tf.sub(bottom, top), tf.sub(right, left)]
    steps = [
        tf.div(y if is_centred else tf.maximum(y, 1), n) for y, n in zip(sides, bins, strict=True)
    ]
    counts = [
        cx.cast(sampling_ratio, DType.f32) if sampling_ratio > 0 else tf.ceil(y) for y in steps
    ]
    samples = tf.relu(tf.mul(tf.relu(counts[0]), counts[1]))

    def taps(dim: int, sample: Value) -> list[tuple[Value, Value, Value]]:
        """Along one axis, the place and the weight of each neighbour, and whether it counts."""
        size, step = plane[dim], steps[dim]
        point = tf.add((top, left)[dim], tf.mul(cx.ramp(bins[dim], dim + 1, 3, DType.f32), step))
        point = tf.add(point, tf.div(tf.mul(tf.add(sample, 0.5), step), counts[dim]))
        is_near = tf.cmp_eq(point, tf.clamp(point, -1, size))
        low = tf.floor(point := tf.where(is_near, tf.clamp(point, 0, size - 1), 0))
        pairs = (low, tf.sub(1, tf.sub(point, low))), (tf.add(low, 1), tf.sub(point, low))
        return [(cx.cast(_clamped(cx, at, size), DType.i64), w, is_near) for at, w in pairs]

    def sample(trip: Int, total: Value) -> list[Value]:
        at = cx.cast(trip, DType.f32)
        row, terms = tf.floor(tf.div(at, counts[1])), []
        column = tf.sub(at, tf.mul(row, counts[1]))
        for corner in itertools.product(taps(0, row), taps(1, column)):
            (down, across), weights, is_near = zip(*corner, strict=True)
            line = tf.add(tf.mul(cx.along(images, 0, 3), plane[0]), down)
            place = tf.add(tf.mul(line, plane[1]), across)
            place = tf.where(tf.logical_and(*is_near), place, batch * sym.product(plane))
            found = cx.wide(gather.gather_axis(cx.b, pixels, place, 0))
            terms.append(tf.mul(found, tf.unsqueeze(tf.mul(*weights), 3)))
        new = functools.reduce(combine, terms, total)
        return [tf.where(tf.unsqueeze(tf.cmp_lt(at, each), 3), new, total)]

    each = cx.expand(samples, [count, 1, 1])
    y = cx.full([count, *bins, channels], 0 if mode == "avg" else -math.inf, DType.f32)
    if sampling_ratio > 0:
        trips: Int = sampling_ratio**2
    else:
        most = tf.concat(
            [cx.reshape(cx.cast(each, DType.i32), [count]), cx.full([1], 0, DType.i32)]
        )
        trips = index_of(cx.b, tf.reduce(most, [0], False, "max"))
    message = "`RoiAlign` would take {} samples of each bin of a box"
    cx.b.require(sym.less(trips, 1 << 24), message, trips, help="clip the boxes to the image")
    (y,) = repeat(cx.b, trips, [y], sample)
    each = tf.unsqueeze(each, 3)
    y = tf.where(tf.cmp_gt(each, 0), tf.div(y, each) if mode == "avg" else y, 0)
    return cx.cast(cx.moved(y, 3, 1), x.type.dtype)
