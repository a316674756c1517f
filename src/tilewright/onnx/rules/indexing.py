"""Gathers and scatters. An index may count from the end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import sym
from tilewright.errors import one_of
from tilewright.ir import DType, Value
from tilewright.onnx.idioms import operands_of
from tilewright.onnx.rules.table import Call, rule
from tilewright.ops import assignment, gather, slicing, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import repeat
from tilewright.ops.quant import DEQUANT
from tilewright.sym import Int

_COMBINERS = {"none": None, "add": ew.ADD, "mul": ew.MUL, "max": ew.MAXIMUM, "min": ew.MINIMUM}


def _from_start(cx: Call, index: Value, extent: Int) -> Value:
    """One that is out of range stays as it is, for the error to show."""
    tf, known = cx.tf, cx.b.known.get(index)
    if known is not None and known.dtype != object and (known >= 0).all():
        return index
    index = cx.cast(index, DType.i64)
    is_from_end = tf.logical_and(tf.cmp_lt(index, 0), tf.cmp_ge(index, -extent))
    return tf.where(is_from_end, tf.add(index, extent), index)


@rule("Gather")
def _gather(cx: Call, x: Value, index: Value, axis: int = 0) -> Value:
    """Known indices in a row are a window. Of a quantized table, only the rows that are read are
    dequantized."""
    dim, shape = cx.axis(axis, x.type.rank), x.type.shape
    codes, *factors = operands_of(x, DEQUANT) or (x,)
    if factors and all(y.type.elements == 1 for y in factors) and not codes.type.dtype.is_packed:
        scalars = (cx.reshape(y, []) for y in factors)
        return cx.tf.dequant(_gather(cx, codes, index, axis), *scalars, dtype=x.type.dtype)
    index = _from_start(cx, index, shape[dim])
    known = cx.b.known.get(index, np.empty(0))
    if known.size and all(n == known.flat[0] + at for at, n in enumerate(known.ravel().tolist())):
        first = known.ravel().tolist()[0]
        if sym.proves_le(0, first) and sym.proves_le(first + known.size, shape[dim]):
            rows = cx.part(x, dim, first, known.size)
            new = [*range(dim), *[None] * (known.ndim - 1), *[dim] * bool(known.ndim)]
            rows = views.permute(cx.b, rows, [*new, *range(dim + 1, len(shape))])
            return cx.reshape(rows, (*shape[:dim], *known.shape, *shape[dim + 1 :]))
    return gather.gather_axis(cx.b, x, index, dim)


def _fitted(cx: Call, x: Value, index: Value, dim: int) -> Value:
    """As much of `x` as an index that is shorter along the other axes reaches."""
    for at, (own, size) in enumerate(zip(x.type.shape, index.type.shape, strict=True)):
        if at != dim:
            message = f"the index of `{cx.op}` has {{}} elements along an axis of {{}}"
            cx.b.require(sym.less_equal(size, own), message, size, own, help="check their shapes")
            x = cx.part(x, at, 0, size)
    return x


@rule("GatherElements")
def _gather_elements(cx: Call, x: Value, index: Value, axis: int = 0) -> Value:
    dim = cx.axis(axis, x.type.rank)
    index = _from_start(cx, index, x.type.shape[dim])
    return cx.tf.take_along_axis(_fitted(cx, x, index, dim), index, dim)


def _coordinates(cx: Call, x: Value, index: Value, batch: int = 0) -> list[Value]:
    """An index for each leading axis of `x`, from tuples along the last axis of `index`."""
    *shape, count = index.type.shape
    columns = (cx.item(index, len(shape), at) for at in range(*cx.numbers(count, "rank")))
    return [
        *(cx.ramp(cx.same_size(x.type.shape[d], shape[d]), d, len(shape)) for d in range(batch)),
        *(_from_start(cx, at, x.type.shape[dim]) for dim, at in enumerate(columns, batch)),
    ]


@rule("GatherND")
def _gather_tuples(cx: Call, x: Value, index: Value, batch_dims: int = 0) -> Value:
    flat = [_flat(cx, at, index.type.shape[:-1]) for at in _coordinates(cx, x, index, batch_dims)]
    rows = slicing.subscript(cx.b, x, tuple(flat))
    return cx.reshape(rows, (*index.type.shape[:-1], *x.type.shape[len(flat) :]))


def _flat(cx: Call, index: Value, shape: Sequence[Int]) -> Value:
    return cx.reshape(cx.expand(index, shape), [sym.product(shape)])


def _write(
    cx: Call, x: Value, indices: Sequence[Value], shape: Sequence[Int], new: Value, reduction: str
) -> Value:
    """The indices broadcast to `shape`. The IR's scatters replace or add, so other reductions
    take one index at a time."""
    if reduction == "mean":
        dtype = DType.f32 if x.type.dtype.is_float else DType.i64
        total = _write(cx, cx.cast(x, dtype), indices, shape, cx.cast(new, dtype), "add")
        ones = cx.full(x.type.shape, 1, dtype), cx.full(new.type.shape, 1, dtype)
        terms = _write(cx, ones[0], indices, shape, ones[1], "add")
        return cx.cast(
            (cx.tf.div if dtype.is_float else cx.tf.floor_div)(total, terms), x.type.dtype
        )
    b, combine = cx.b, _COMBINERS[one_of(_COMBINERS, reduction, "reduction")]
    flat, count = tuple(_flat(cx, index, shape) for index in indices), sym.product(shape)
    new = cx.reshape(new, [count, *x.type.shape[len(flat) :]])
    if combine in (None, ew.ADD):
        return assignment.write(b, x, flat, new, combine=combine)

    def update(trip: Int, x: Value) -> list[Value]:
        assert combine
        at = tuple(cx.part(index, 0, trip, 1) for index in flat)
        merged = combine(b, slicing.subscript(b, x, at), cx.part(new, 0, trip, 1))
        return [assignment.write(b, x, at, merged)]

    return repeat(b, count, [x], update)[0]


@rule("ScatterElements Scatter")
def _scatter_elements(
    cx: Call, x: Value, index: Value, new: Value, axis: int = 0, reduction: str = "none"
) -> Value:
    dim, shape = cx.axis(axis, x.type.rank), index.type.shape
    indices = [cx.ramp(size, at, len(shape)) for at, size in enumerate(shape)]
    indices[dim] = _from_start(cx, index, x.type.shape[dim])
    return _write(cx, x, indices, shape, new, reduction)


@rule("ScatterND")
def _scatter_tuples(cx: Call, x: Value, index: Value, new: Value, reduction: str = "none") -> Value:
    return _write(cx, x, _coordinates(cx, x, index), index.type.shape[:-1], new, reduction)


@rule("TensorScatter")
def _update_cache(
    cx: Call, cache: Value, new: Value, at: Any = None, axis: int = -2, mode: str = "linear"
) -> Value:
    dim = cx.axis(axis, cache.type.rank)
    shape = new.type.shape[: dim + 1]
    indices = [cx.ramp(size, own, dim + 1) for own, size in enumerate(shape)]
    if at:
        indices[dim] = cx.tf.add(*cx.meet(indices[dim], cx.along(at, 0, dim + 1)))
    if mode == "circular":
        indices[dim] = cx.tf.mod(indices[dim], cache.type.shape[dim])
    return _write(cx, cache, indices, shape, new, "none")


@rule("OneHot")
def _one_hot(cx: Call, index: Value, depth: Value, values: Value, axis: int = -1) -> Value:
    tf, rank = cx.tf, index.type.rank + 1
    (count,), dim = cx.sizes(cx.cast(depth, DType.i64), "depth"), cx.axis(axis, rank)
    index = tf.unsqueeze(_from_start(cx, cx.cast(index, DType.i64), count), dim)
    off, on = (cx.item(values, 0, at) for at in range(2))
    return tf.where(tf.cmp_eq(index, cx.ramp(count, dim, rank)), on, off)


@rule("ReverseSequence")
def _reverse(cx: Call, x: Value, lengths: Value, batch_axis: int = 1, time_axis: int = 0) -> Value:
    tf, rank = cx.tf, x.type.rank
    x, lengths = cx.meet(x, cx.along(lengths, batch_axis, rank))
    steps = cx.ramp(x.type.shape[time_axis], time_axis, rank)
    index = tf.where(tf.cmp_lt(steps, lengths), tf.sub(tf.sub(lengths, 1), steps), steps)
    return tf.take_along_axis(x, index, time_axis)
