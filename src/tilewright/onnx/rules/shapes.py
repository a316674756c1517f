"""Shapes, views, joins, new tensors and sequences."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import DType, TensorType, Value
from tilewright.ir.types import show_shape
from tilewright.onnx.folding import uniform_element
from tilewright.onnx.model import Constant, dtype_of
from tilewright.onnx.rules.table import RULES, Call, rule
from tilewright.ops import derived, gather, generate, specs, views
from tilewright.ops.unfold import UNFOLD, Walk
from tilewright.sym import Int


@rule("Constant")
def _constant(
    cx: Call,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> Constant:
    """The translator takes one that has a tensor as its `value`."""
    given = (value_int, value_ints, value_float, value_floats)
    at = next(at for at, value in enumerate(given) if value is not None)
    dtype = DType.i64 if at < 2 else DType.f32
    return Constant("", dtype, np.array(given[at], dtype.numpy))


def _extents(cx: Call, given: Any, what: str = "shape") -> list[Int]:
    return [_not_negative(cx, size) for size in cx.sizes(given, what)]


def _not_negative(cx: Call, size: Int) -> Int:
    message = f"`{cx.op}` would give an axis of {{}} elements"
    cx.b.require(sym.less_equal(0, size), message, size, help="check the shapes of the inputs")
    return sym.maximum(0, size)


@rule("Shape")
def _shape(cx: Call, x: Value, start: int = 0, end: int | None = None) -> Value:
    sizes = [cx.full((1,), size, DType.i64) for size in x.type.shape[start:end]]
    return cx.tf.concat(sizes) if sizes else cx.full((0,), 0, DType.i64)


RULES["Size"] = lambda cx, x: cx.full((), x.type.elements, DType.i64)


@rule("ConstantOfShape")
def _filled(cx: Call, shape: Value, value: Constant | None = None) -> Value:
    element, dtype = (uniform_element(value.array), value.dtype) if value else (0, DType.f32)
    return cx.full(_extents(cx, shape), element, dtype)


@rule("Range")
def _range(cx: Call, start: Value, limit: Value, delta: Value, stash_type: int = 1) -> Value:
    tf, dtype = cx.tf, start.type.dtype
    (step,) = cx.numbers(delta, "step")
    if dtype.is_float:
        steps = tf.ceil(tf.div(tf.sub(cx.wide(limit), cx.wide(start)), step))
        (count,) = cx.sizes(cx.cast(steps, DType.i64), "length")
        ramp = tf.mul(cx.ramp(sym.maximum(0, count), dtype=DType.f32), step)
        return cx.cast(tf.add(ramp, cx.wide(start)), dtype)
    first, stop = (cx.b.read(x).item() for x in (start, limit))
    if not sym.is_static(stop - first):
        (first,), (stop,) = cx.sizes(start, "start"), cx.sizes(limit, "limit")
    type = TensorType.whole(dtype, [sym.maximum(0, sym.ceildiv(stop - first, step))])
    return cx.b.emit(generate.IOTA, type=type, start=first, step=step)


@rule("Reshape")
def _reshape(cx: Call, x: Value, shape: Any, allowzero: int = 0) -> Value:
    sizes = cx.sizes(shape, "shape")
    kept = [x.type.shape[at] if n == 0 and not allowzero else n for at, n in enumerate(sizes)]
    return cx.reshape(x, kept)


@rule("Flatten")
def _flatten(cx: Call, x: Value, axis: int = 1) -> Value:
    return cx.reshape(x, [sym.product(x.type.shape[:axis]), sym.product(x.type.shape[axis:])])


@rule("Squeeze")
def _squeeze(cx: Call, x: Value, axes: Any = None) -> Value:
    if axes is None:
        axes = [dim for dim, size in enumerate(x.type.shape) if size == 1]
        for size in (size for size in x.type.shape if size != 1):
            message = "this `Squeeze` names no axes, so it would drop an open size that is {}"
            help = "fix that size, with `dims` or --dim"
            cx.b.require(1 - sym.equal(size, 1), message, size, help=help)
    return cx.tf.squeeze(x, cx.axes(axes, x.type.rank))


@rule("Unsqueeze")
def _unsqueeze(cx: Call, x: Value, axes: Any) -> Value:
    rank, old = x.type.rank + len(cx.numbers(axes, "list of axes")), itertools.count()
    new = specs.dimensions(cx.axes(axes, rank), rank)
    return views.permute(cx.b, x, [None if dim in new else next(old) for dim in range(rank)])


@rule("Transpose")
def _transpose(cx: Call, x: Value, perm: Sequence[int] | None = None) -> Value:
    dims = [*reversed(range(x.type.rank))] if perm is None else cx.axes(perm, x.type.rank)
    if sorted(dims) != [*range(x.type.rank)]:
        raise ValueError(f"{perm} does not list each axis of {show_shape(x.type.shape)} once")
    return views.permute(cx.b, x, dims)


@rule("Expand")
def _expand(cx: Call, x: Value, shape: Value) -> Value:
    x, like = cx.meet(x, cx.full(_extents(cx, shape), 0, x.type.dtype))
    rank = max(x.type.rank, like.type.rank)
    pairs = zip(x.type.padded(rank).shape, like.type.padded(rank).shape, strict=True)
    return cx.expand(x, [size if own == 1 else own for own, size in pairs])


RULES["Tile"] = lambda cx, x, repeats: derived.tiled(cx.b, x, _extents(cx, repeats, "count"))


@rule("Concat")
def _concat(cx: Call, *tensors: Value, axis: int) -> Value:
    parts = [x for x in tensors if x.type.elements != 0] or [*tensors]
    dim = cx.axis(axis, parts[0].type.rank)
    for at in (at for at in range(parts[0].type.rank) if at != dim):
        size = functools.reduce(cx.same_size, (x.type.shape[at] for x in parts))
        parts = [cx.part(x, at, 0, size) for x in parts]
    return cx.tf.concat(parts, dim) if len(parts) > 1 else parts[0]


def _pieces(cx: Call, x: Value, dim: int, sizes: Sequence[Int]) -> list[Value]:
    cx.same_size(sum(sizes), x.type.shape[dim])
    starts = itertools.accumulate([0, *sizes])
    return [cx.part(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


def _chunks(total: Int, size: Int, count: int) -> list[Int]:
    return [sym.maximum(0, sym.minimum(size, total - at * size)) for at in range(count)]


@rule("Split")
def _split(
    cx: Call, x: Value, split: Any = None, axis: int = 0, num_outputs: int = 0
) -> tuple[Value, ...]:
    dim, count = cx.axis(axis, x.type.rank), len(cx.outputs)
    total = x.type.shape[dim]
    if split is not None:
        return (*_pieces(cx, x, dim, _extents(cx, split, "list of sizes")),)
    return (*_pieces(cx, x, dim, _chunks(total, sym.ceildiv(total, count), count)),)


@rule("Slice")
def _slice(
    cx: Call, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Value:
    firsts, lasts = ((cx.b.read(y).tolist() if isinstance(y, Value) else y) for y in (starts, ends))
    dims = cx.axes(range(len(firsts)) if axes is None else axes, x.type.rank)
    strides = [1] * len(dims) if steps is None else cx.numbers(steps, "step")
    for at, (dim, first, last, step) in enumerate(zip(dims, firsts, lasts, strides, strict=True)):
        extent = x.type.shape[dim]
        if not sym.is_static(first + last) and sym.is_static(last - first) and step == 1:
            size = sym.maximum(0, last - first)
            first, last = (derived.from_either_end(index, extent) for index in (first, last))
            fits = sym.minimum(sym.less_equal(0, first), sym.less_equal(first + size, extent))
            fits = sym.minimum(fits, sym.equal(sym.maximum(0, last - first), size))
            message = "a slice of {} elements from {} leaves an axis of {}"
            cx.b.require(fits, message, size, first, extent, help="keep it inside the tensor")
        else:
            first, last = (cx.sizes(y, "window")[at] for y in (starts, ends))
            first, last = (derived.from_either_end(index, extent) for index in (first, last))
            low, high = (0, extent) if step > 0 else (-1, extent - 1)
            first, last = sym.minimum(sym.maximum(first, 0), high), sym.maximum(last, low)
            size = sym.maximum(0, sym.ceildiv(sym.minimum(last, high) - first, step))
        x = cx.part(x, dim, 0 if size == 0 else first, size, 1 if size in (0, 1) else step)
    return x


@rule("Pad")
def _pad(
    cx: Call, x: Value, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant"
) -> Value:
    """A width below 0 crops."""
    tf, rank, widths = cx.tf, x.type.rank, cx.sizes(pads, "padding")
    dims = cx.axes(axes, rank)
    pairs = dict(zip(dims, zip(widths[: len(dims)], widths[len(dims) :], strict=True), strict=True))
    if mode == "constant":
        sizes = [_not_negative(cx, n + sum(pairs.get(at, ()))) for at, n in enumerate(x.type.shape)]
        like, walks = TensorType.whole(x.type.dtype, sizes), [*map(Walk, range(rank))]
        starts = [-pairs.get(dim, (0,))[0] for dim in range(rank)]
        fill = value or 0
        fill = uniform_element(cx.b.known[fill]) if fill in cx.b.known else fill
        if isinstance(fill, int | float):
            return UNFOLD(cx.b, x, like, walks, starts, fill) if {*widths} - {0} else x
        inside = UNFOLD(cx.b, cx.full(x.type.shape, True, DType.bool), like, walks, starts)
        return tf.where(inside, UNFOLD(cx.b, x, like, walks, starts), value)
    for dim, (before, after) in ((dim, pair) for dim, pair in pairs.items() if pair != (0, 0)):
        start = sym.maximum(0, -before)
        size = x.type.shape[dim] - start - sym.maximum(0, -after)
        length = _not_negative(cx, x.type.shape[dim] + before + after)
        _not_negative(cx, size - sym.minimum(length, 1))
        at = tf.sub(cx.ramp(length), before + start)
        if mode == "reflect":
            at = tf.sub(size - 1, tf.abs(tf.sub(tf.mod(at, 2 * size - 2), size - 1)))
        else:
            at = {"edge": tf.clamp(at, 0, size - 1), "wrap": tf.mod(at, size)}[mode]
        x = gather.lookup(cx.b, x, tf.add(at, start), dim)
    return x


@rule("DepthToSpace")
def _depth_to_space(cx: Call, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (batch, depth, height, width), side = x.type.shape, blocksize
    channels = sym.floordiv(depth, side * side)
    split, order = {
        "DCR": ((side, side, channels), (0, 3, 4, 1, 5, 2)),
        "CRD": ((channels, side, side), (0, 1, 4, 2, 5, 3)),
    }[mode]
    x = views.permute(cx.b, cx.reshape(x, [batch, *split, height, width]), order)
    return cx.reshape(x, [batch, channels, height * side, width * side])


@rule("SpaceToDepth")
def _space_to_depth(cx: Call, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, *plane), side = x.type.shape, blocksize
    height, width = (sym.floordiv(size, side) for size in plane)
    x = cx.reshape(x, [batch, channels, height, side, width, side])
    x = views.permute(cx.b, x, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode])
    return cx.reshape(x, [batch, channels * side * side, height, width])


def _diagonals(cx: Call, x: Value) -> Value:
    rows, columns = x.type.shape[-2:]
    return cx.tf.sub(cx.ramp(columns, 1, 2), cx.ramp(rows, 0, 2))


@rule("Trilu")
def _triangle(cx: Call, x: Value, k: Value | None = None, upper: int = 1) -> Value:
    is_kept = (cx.tf.cmp_ge if upper else cx.tf.cmp_le)(_diagonals(cx, x), k or 0)
    return cx.tf.where(is_kept, x, cx.cast(0, x.type.dtype))


@rule("EyeLike")
def _eye(cx: Call, x: Value, dtype: int | None = None, k: int = 0) -> Value:
    return cx.cast(cx.tf.cmp_eq(_diagonals(cx, x), k), dtype_of(dtype) if dtype else x.type.dtype)


@rule("SplitToSequence")
def _split_to_sequence(
    cx: Call, x: Value, split: Value | None = None, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    dim = cx.axis(axis, x.type.rank)
    if split and split.type.rank:
        return _pieces(cx, x, dim, _extents(cx, split, "list of sizes"))
    (size,), total = cx.sizes(split or 1, "size"), x.type.shape[dim]
    (count,) = cx.numbers(sym.ceildiv(total, size), "number of pieces")
    pieces = _pieces(cx, x, dim, _chunks(total, size, count))
    return pieces if split or keepdims else [cx.item(piece, dim, 0) for piece in pieces]


@rule("SequenceInsert SequenceErase")
def _edit_sequence(cx: Call, items: list[Value], *rest: Value) -> list[Value]:
    edited, count = [*items], int(cx.op == "SequenceInsert")
    at = cx.numbers(rest[count], "position")[0] if any(rest[count:]) else len(items) + count - 1
    if not -len(items) <= at < len(items) + count:
        raise ProgramError(
            f"a sequence of {len(items)} has no position {at}", help="check the model"
        )
    if count:
        edited.insert(at, rest[0])
    else:
        del edited[at]
    return edited


@rule("ConcatFromSequence")
def _join_sequence(cx: Call, items: list[Value], axis: int, new_axis: int = 0) -> Value:
    return _concat(cx, *(cx.tf.unsqueeze(x, axis) if new_axis else x for x in items), axis=axis)


RULES["SequenceEmpty"] = lambda cx, dtype=1: []
RULES["SequenceConstruct"] = lambda cx, *items: [*items]
RULES["SequenceLength"] = lambda cx, items: cx.full((), len(items), DType.i64)
RULES["SequenceAt"] = lambda cx, items, at: items[cx.numbers(at, "position")[0]]
