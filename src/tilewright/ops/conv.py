"""Convolution in two dimensions: a matmul of the weights with the patches of the image."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, TensorType, Value
from tilewright.ir.indexing import IndexingMaps, keeping
from tilewright.ir.numerics import widen
from tilewright.ir.types import show_shape
from tilewright.lazy import Array, np
from tilewright.ops import blocks, shapes, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite
from tilewright.ops.matmul import matmul
from tilewright.ops.packing import pad
from tilewright.ops.unfold import UNFOLD, Walk
from tilewright.sym import Int

_MOST_TAPS = 49
"""A depthwise filter of up to this many taps is written out as a sum."""


class _Conv2d(Composite):
    """`[N, C, H, W]` by `[O, C / groups, kh, kw]`, and an optional bias of `[O]`."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        type, weight = operands[:2]
        type = replace(type, layout=type.layout.moved({0: 0}.get))
        for at in (0, 1):
            reach = attrs["dilation"][at] * (weight.extents[2 + at] - 1) - 2 * attrs["padding"][at]
            steps = (
                sym.maximum(0, sym.ceildiv(size - reach, attrs["stride"][at]))
                for size in shapes.axis_of(type, 2 + at)
            )
            type = type.resized(2 + at, *steps)
        channels = weight.taking([None, 0, None, None])
        layout = type.layout.join([type.layout, channels.layout])
        return (replace(type.resized(1, *shapes.axis_of(weight, 0)), layout=layout),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        x, weight, *bias = map(widen, operands)
        attrs, type = node.attrs, node.result.type
        batch, channels, *size = map(number, type.extents)
        groups, depth = attrs["groups"], weight.shape[1]
        x = np.pad(x, [(0, 0), (0, 0), *((width, width) for width in attrs["padding"])])
        total = np.zeros((batch, groups, channels // groups, size[0] * size[1]))
        for tap in np.ndindex(weight.shape[2:]):
            seen = x
            for at in (0, 1):
                places = tap[at] * attrs["dilation"][at] + np.arange(size[at]) * attrs["stride"][at]
                seen = seen.take(places, 2 + at)
            filters = weight[(..., *tap)].reshape(groups, channels // groups, depth)
            total += filters @ seen.reshape(batch, groups, depth, total.shape[-1])
        total = total.reshape(batch, channels, *size)
        return total + bias[0][:, None, None] if bias else total

    def indexing(self, node: Node) -> IndexingMaps:
        image, *others = (operand.type for operand in node.operands)
        return IndexingMaps([keeping(image, {0: 0}), *(keeping(type, {}) for type in others)])

    def counts(self, node: Node) -> tuple[Count, ...]:
        result, weight = node.result.type, node.operands[1].type

        def products(out: Sequence[Int], filters: Sequence[Int]) -> tuple[Int, ...]:
            return out[0] * out[2] * out[3], out[1], sym.product(filters[1:])

        space = replace(
            result,
            shape=products(result.shape, weight.shape),
            extents=products(result.extents, weight.extents),
        )
        return (Count("matmul", space, 2),)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        x, weight, *bias = operands
        (type,) = self.infer([operand.type for operand in operands], attrs)
        channels, depth, *taps = weight.type.extents
        is_depthwise = depth == 1 and channels == attrs["groups"]
        if is_depthwise and sym.proves_le(sym.product(taps), _MOST_TAPS):
            total, per_channel = _tap_by_tap(b, x, weight, type, attrs), [channels, 1, 1]
        else:
            total = _by_patches(b, x, weight, type, attrs)
            per_channel = [*total.type.extents[1:-1], 1]
        for term in bias:
            total = ew.ADD(b, total, ew.widened(b, views.regroup(b, term, 0, 1, per_channel)))
        total = views.regroup(b, ew.as_dtype(b, total, type.dtype), 1, 3, type.extents[1:])
        return [views.window(b, total, type)]


def _by_patches(b: Builder, x: Value, weight: Value, type: TensorType, attrs: Attrs) -> Value:
    """The sums, as `[N, groups, O / groups, pixels]`."""
    groups, (channels, depth, *taps) = attrs["groups"], weight.type.extents
    if taps == [1, 1] and attrs["stride"] == (1, 1) and attrs["padding"] == (0, 0):
        patches = x
    else:
        like = type.resized(1, *shapes.axis_of(x.type, 1)).taking([0, 1, None, None, 2, 3])
        like = like.resized(2, taps[0], taps[0]).resized(3, taps[1], taps[1])
        walks = [Walk(2 + at, attrs[key][at]) for key in ("dilation", "stride") for at in (0, 1)]
        starts = [0, 0, *(-width for width in attrs["padding"])]
        patches = UNFOLD(b, x, like, [Walk(0), Walk(1), *walks], starts)
    length, rank = depth * sym.product(taps), patches.type.rank
    patches = views.regroup(b, patches, rank - 2, 2, [sym.product(type.extents[2:])])
    patches = views.regroup(b, patches, 1, rank - 3, [groups, length])
    filters = views.regroup(b, weight, 0, 4, [groups, sym.floordiv(channels, groups), length])
    return matmul(b, filters, patches, out_dtype=DType.f32)


def _tap_by_tap(b: Builder, x: Value, weight: Value, type: TensorType, attrs: Attrs) -> Value:
    """The sums, as `[N, O, rows, columns]`."""
    x = pad(b, x, [(0, 0), (0, 0), *((width, width) for width in attrs["padding"])])
    weight = views.permute(b, weight, [1, 0, 2, 3])
    one_tap = weight.type.resized(2, 1, 1).resized(3, 1, 1)
    products = []
    for tap in itertools.product(*(range(sym.upper_bound(n)) for n in weight.type.extents[2:])):
        starts = [0, 0, *(at * step for at, step in zip(tap, attrs["dilation"], strict=True))]
        seen = views.window(b, x, type, starts, [1, 1, *attrs["stride"]])
        factor = views.window(b, weight, one_tap, [0, 0, *tap])
        products.append(ew.MUL(b, ew.widened(b, seen), ew.widened(b, factor)))
    return functools.reduce(functools.partial(ew.ADD, b), products)


CONV2D = _Conv2d("conv2d")


def conv2d(
    b: Builder,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: int = 1,
) -> Value:
    """As PyTorch's. `stride`, `padding` and `dilation` are each one integer or a pair."""
    given = (input, weight) if bias is None else (input, weight, bias)
    operands = [blocks.settle(b, specs.tensor(x, "conv2d")) for x in given]
    types = [x.type for x in operands]
    shapes.check_kind(
        "conv2d", shapes.same_dtype("conv2d", [t.dtype for t in types]), shapes.FLOATS
    )
    count = _pair(specs.integer(groups, "`groups`"), "groups", 1)[0]
    image, filters, *terms = (type.extents for type in types)
    fits = (
        len(image) == len(filters) == 4
        and image[1] == filters[1] * count
        and sym.is_multiple(filters[0], count)
        and all(term == filters[:1] for term in terms)
        and all(isinstance(taps, int) and taps > 0 for taps in filters[2:])
    )
    if not fits:
        raise ProgramError(
            f"`conv2d` with groups={count} cannot take shapes "
            + ", ".join(show_shape(type.extents) for type in types),
            help="give the input as (N, C, H, W), the weight as (O, C // groups, kh, kw) with "
            "constant kh and kw, and the bias as (O,); `groups` must divide O",
        )
    return b.emit(
        CONV2D,
        *operands,
        stride=_pair(stride, "stride", 1),
        padding=_pair(padding, "padding", 0),
        dilation=_pair(dilation, "dilation", 1),
        groups=count,
    )


def _pair(given: Any, name: str, least: int) -> tuple[int, ...]:
    values = tuple(specs.integer(value, f"`{name}`") for value in specs.listed(given))
    if len(values) not in (1, 2) or min(values) < least:
        raise ProgramError(
            f"`{name}` cannot be {specs.describe(given)}",
            help=f"use integers of at least {least}, at most one for each of height and width",
        )
    return values * (2 // len(values))
