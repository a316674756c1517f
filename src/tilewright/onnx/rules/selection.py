"""Ops that keep as many elements as the data says."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright import sym
from tilewright.ir import DType, Value
from tilewright.onnx.rules.control import loop
from tilewright.onnx.rules.table import Call, Unknown, rule
from tilewright.ops import gather, slicing
from tilewright.sym import Int

_LOWEST = -3.4e38


def _true_places(cx: Call, mask: Value) -> Value:
    """Where a tensor is not 0, counted in row-major order."""
    tf, b, size = cx.tf, cx.b, mask.type.elements
    flat = cx.reshape(cx.cast(mask, DType.bool), [size])
    ones = cx.cast(flat, gather.index_dtype(size))
    if (count := b.known_index(key := ("true elements", mask))) is None:
        if (total := tf.sum(ones)) not in b.known and not b.may_measure:
            raise Unknown(total, f"the size of `{cx.op}` depends on data, in a branch or a loop")
        count = b.scope.indices[key] = b.measure(total).item()
    slots = tf.where(flat, tf.sub(tf.cumsum(ones), 1), count)  # the others share a spare one
    places = tf.index_copy(cx.full([count + 1], 0, DType.i64), slots, cx.ramp(size))
    return cx.part(places, 0, 0, count)


def _coordinates(cx: Call, places: Value, shape: Sequence[Int]) -> list[Value]:
    strides = (sym.product(shape[dim + 1 :]) for dim in range(len(shape)))
    return [cx.tf.mod(cx.tf.floor_div(places, s), n) for s, n in zip(strides, shape, strict=True)]


@rule("NonZero")
def _non_zero(cx: Call, x: Value) -> Value:
    places = _true_places(cx, x)
    rows = _coordinates(cx, places, x.type.shape)
    return cx.tf.stack(rows) if rows else cx.full([0, places.type.elements], 0, DType.i64)


@rule("Compress")
def _compress(cx: Call, x: Value, condition: Value, axis: int | None = None) -> Value:
    x = cx.reshape(x, [x.type.elements]) if axis is None else x
    return cx.tf.index_select(x, _true_places(cx, condition), axis or 0)


@rule("NonMaxSuppression")
def _suppress(
    cx: Call,
    boxes: Value,
    scores: Value,
    most: Any = None,
    overlap: Any = None,
    least: Any = None,
    center_point_box: int = 0,
) -> Value:
    """Each trip takes the best box that is left in each class, and drops those that it covers."""
    tf, (batch, _, count) = cx.tf, scores.type.shape
    boxes = tf.unsqueeze(cx.resized(cx.resized(boxes, 0, batch), 1, count), 1)
    sides = []
    for one, other in ((cx.item(boxes, 3, at), cx.item(boxes, 3, at + 2)) for at in range(2)):
        if center_point_box:
            one, other = tf.sub(one, tf.mul(other, 0.5)), tf.add(one, tf.mul(other, 0.5))
        sides += [tf.minimum(one, other), tf.maximum(one, other)]

    def area(low: Value, high: Value, left: Value, right: Value) -> Value:
        return tf.mul(tf.relu(tf.sub(high, low)), tf.relu(tf.sub(right, left)))

    def step(trip: Int, carried: Sequence[Value]) -> Any:
        is_left, picks = carried
        best = tf.argmax(tf.where(is_left, tf.maximum(scores, _LOWEST), -math.inf), 2, True)
        pick = tf.where(tf.any(is_left, 2, True), best, -1)
        own = [tf.take_along_axis(side, best, 2) for side in sides]
        shared = area(
            *(f(x, y) for f, x, y in zip([tf.maximum, tf.minimum] * 2, own, sides, strict=True))
        )
        ratio = tf.div(shared, tf.sub(tf.add(area(*own), area(*sides)), shared))
        is_covered = tf.cmp_gt(ratio, cx.reshape(overlap, ()) if overlap else 0)
        is_gone = tf.logical_or(is_covered, tf.cmp_eq(cx.ramp(count, 2, 3), best))
        is_left = tf.logical_and(is_left, tf.logical_not(is_gone))
        is_last = 1 - cx.b.read(tf.any(is_left)).item()
        return [is_left, slicing.insert(cx.b, picks, pick, (0, 0, trip))], [], is_last

    is_left = tf.cmp_gt(scores, cx.reshape(least, ())) if least else tf.cmp_eq(scores, scores)
    trips = sym.maximum(0, sym.minimum(count, cx.b.read(most).item() if most else 0))
    _, picks = loop(cx, trips, [is_left, cx.full(scores.type.shape, -1, DType.i64)], step)
    places = _true_places(cx, tf.cmp_ge(picks, 0))
    chosen = gather.lookup(cx.b, cx.reshape(picks, [picks.type.elements]), places, 0)
    return tf.stack([*_coordinates(cx, places, picks.type.shape)[:2], chosen], 1)
