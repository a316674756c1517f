"""Pooling over the last axes of a tensor, and its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Attrs, Builder, Count, DType, Evaluate, Node, TensorType, Value
from tilewright.ir.indexing import IndexingMaps, keeping
from tilewright.ir.numerics import widen
from tilewright.lazy import Array, np
from tilewright.ops import blocks, generate, shapes, sliding, specs, views
from tilewright.ops import elementwise as ew
from tilewright.ops.composite import Composite
from tilewright.ops.gather import index_dtype, index_select, take_along_axis
from tilewright.ops.reduce import MAX, MEAN, SUM, Reduction
from tilewright.ops.sliding import Phases, Slide
from tilewright.sym import Int


class Pooling(Composite):
    """Its windows are the attribute `slides`."""

    def sizes(self, type: TensorType, attrs: Attrs) -> Sequence[shapes.Axis]:
        return sliding.counted(type, attrs["slides"])

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        type = operands[0]
        kept = {dim: dim for dim in range(type.rank - len(attrs["slides"]))}
        type = replace(type, layout=type.layout.moved(kept.get))
        return (sliding.with_spatial(type, self.sizes(type, attrs)),)

    def indexing(self, node: Node) -> IndexingMaps:
        kept = {dim: dim for dim in range(node.result.type.rank - len(node.attrs["slides"]))}
        return IndexingMaps([keeping(operand.type, kept) for operand in node.operands])

    def counts(self, node: Node) -> tuple[Count, ...]:
        windows = node.operands[0] if self is UNPOOL else node.result
        taps = math.prod(slide.taps for slide in node.attrs["slides"])
        return (Count.arithmetic(windows.type),) * taps


class _Reduced(Pooling):
    """Reduces each window. The padding counts for nothing."""

    def __init__(self, name: str, reduction: Reduction) -> None:
        super().__init__(name)
        self.reduction, self.linear = reduction, reduction.linear

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        type, slides = node.result.type, node.attrs["slides"]
        counts, nothing = _extents(type, slides, number), self.reduction.identity(type.dtype)
        taps = sliding.held(widen(operands[0]), slides, counts, number, nothing)
        return functools.reduce(self.reduction.combine.function, (seen for _, seen in taps))

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (x,), slides = operands, attrs["slides"]
        seen = _patches(b, x, slides, self.reduction.identity(x.type.dtype))
        return [self.reduction(b, seen, [*range(-len(slides), 0)])]


class _Argmax(Pooling):
    """Where in the flattened last axes each window has its second operand, the maximum. The first
    of equals wins, and the last NaN."""

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        return (replace(super().infer(operands, attrs)[0], dtype=DType.i64),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        (x, peak), slides = map(widen, operands), node.attrs["slides"]
        counts, sizes = peak.shape[-len(slides) :], x.shape[-len(slides) :]
        ramp, found = np.arange(math.prod(sizes)).reshape(sizes), np.full(peak.shape, -1)
        for _, windows, elements in sliding.meetings(slides, counts, sizes, number):
            seen = x[elements]
            wins = ((seen == peak[windows]) & (found[windows] < 0)) | np.isnan(seen)
            found[windows] = np.where(wins, ramp[elements], found[windows])
        return np.maximum(found, 0)

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (x, peak), slides = operands, attrs["slides"]
        seen, count = _patches(b, x, slides, x.type.dtype.lowest), len(slides)
        ramp = _ramp(b, sliding.spatial(x.type, slides))
        last = ramp.type.dtype.highest
        place = _patches(b, ramp, slides, last)
        peak = views.permute(b, peak, [*range(peak.type.rank), *[None] * count])
        key = ew.SUB(b, -1, ew.where(b, ew.CMP_EQ(b, seen, peak), place, last))
        key = ew.where(b, ew.isnan(b, seen), place, key)
        key = MAX(b, key, [*range(-count, 0)])
        found = ew.MAXIMUM(b, key, ew.SUB(b, -1, key))
        return [ew.as_dtype(b, ew.where(b, ew.CMP_EQ(b, found, last), 0, found), DType.i64)]


class _Unpool(Pooling):
    """Adds each element to all of its window, in a tensor whose last axes have the capacities and
    extents `sizes`. With a second operand, only to the place that this gives."""

    linear = ((0,),)

    def sizes(self, type: TensorType, attrs: Attrs) -> Sequence[shapes.Axis]:
        sizes: Sequence[shapes.Axis] = attrs["sizes"]
        return sizes

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        (y, *places), slides = operands, node.attrs["slides"]
        total = np.zeros([*map(number, node.result.type.extents)])
        counts, sizes = y.shape[-len(slides) :], total.shape[-len(slides) :]
        ramp = np.arange(math.prod(sizes)).reshape(sizes)
        for _, windows, elements in sliding.meetings(slides, counts, sizes, number):
            takes = places[0][windows] == ramp[elements] if places else True
            total[elements] += np.where(takes, widen(y[windows]), 0)
        return total

    def expand(self, b: Builder, operands: Sequence[Value], attrs: Attrs) -> Sequence[Value]:
        (y, *places), slides = operands, attrs["slides"]
        lead = sliding.legs_of(y.type, y.type.rank - len(slides))
        ramp = _ramp(b, attrs["sizes"])
        places = [ew.as_dtype(b, x, ramp.type.dtype) for x in places]

        def terms(phases: Sequence[Phases]) -> Value:
            term, *wanted = (
                sliding.in_phases(b, x, lead, phases, Phases.windows) for x in (y, *places)
            )
            if not wanted:
                return ew.widened(b, term)
            here = sliding.in_phases(b, ramp, [], phases, Phases.elements)
            return ew.where(b, ew.CMP_EQ(b, wanted[0], here), ew.widened(b, term), 0)

        return [ew.as_dtype(b, sliding.overlap_add(b, slides, attrs["sizes"], terms), y.type.dtype)]


MAX_POOL = _Reduced("max_pool", MAX)
SUM_POOL = _Reduced("sum_pool", SUM)
POOL_ARGMAX = _Argmax("pool_argmax")
UNPOOL = _Unpool("unpool")


def _extents(type: TensorType, slides: Sequence[Slide], number: Evaluate) -> list[int]:
    return [number(extent) for _, extent in sliding.spatial(type, slides)]


def _patches(b: Builder, x: Value, slides: Sequence[Slide], value: float) -> Value:
    lead = sliding.legs_of(x.type, x.type.rank - len(slides))
    return sliding.patches(b, x, lead, slides, sliding.counted(x.type, slides), value)


def _ramp(b: Builder, sizes: Sequence[shapes.Axis]) -> Value:
    """The position of each element of a tensor of these sizes."""
    shape, extents = zip(*sizes, strict=True)
    type = TensorType(index_dtype(sym.product(shape) + 1), shape, extents)
    ramp = generate.positions(b, type, 0, type.dtype)
    for dim, extent in enumerate(extents[1:], 1):
        ramp = ew.ADD(b, ew.MUL(b, ramp, extent), generate.positions(b, type, dim, type.dtype))
    return ramp


def _per_pooled_axis(x: TensorType, given: object, name: str) -> tuple[int, ...]:
    count = len(given) if isinstance(given, tuple | list) else x.rank - 2
    if not 1 <= count <= x.rank:
        raise ProgramError(
            f"a tensor of rank {x.rank} cannot be pooled with `{name}` {specs.describe(given)}",
            help="give a size for each of its last axes that is pooled, as in `(3, 3)`",
        )
    return sliding.per_axis(given, name, 1, count)


def pool_slides(
    x: TensorType, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False
) -> tuple[Slide, ...]:
    """A window that starts in the padding after the end is dropped, even in `ceil_mode`."""
    taps = _per_pooled_axis(x, kernel, "kernel")
    slides = sliding.slides_of(taps, taps if stride is None else stride, padding, dilation)

    def rounded_up(slide: Slide) -> Slide:
        return slide._replace(after=sym.minimum(slide.after + slide.stride, slide.reach) - 1)

    return tuple(map(rounded_up, slides)) if ceil_mode else slides


def max_pool(
    b: Builder,
    x: Value,
    kernel: object,
    stride: object = None,
    padding: object = 0,
    dilation: object = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value | tuple[Value, Value]:
    """As PyTorch's. One integer for `kernel` stands for every axis after the first two."""
    x = blocks.settle(b, specs.tensor(x, "max_pool"))
    shapes.check_kind("max_pool", x.type.dtype, shapes.NUMBERS)
    slides = pool_slides(x.type, kernel, stride, padding, dilation, ceil_mode)
    peak = b.emit(MAX_POOL, x, slides=slides)
    return (peak, b.emit(POOL_ARGMAX, x, peak, slides=slides)) if return_indices else peak


def avg_pool(
    b: Builder,
    x: Value,
    kernel: object,
    stride: object = None,
    padding: object = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    dilation: object = 1,
) -> Value:
    """As PyTorch's. One integer for `kernel` stands for every axis after the first two."""
    x = blocks.settle(b, specs.tensor(x, "avg_pool"))
    shapes.check_kind("avg_pool", x.type.dtype, shapes.FLOATS)
    options = (x.type, kernel, stride, padding, dilation, ceil_mode)
    total = b.emit(SUM_POOL, ew.widened(b, x), slides=pool_slides(*options))
    return ew.as_dtype(b, ew.DIV(b, total, divisor(b, *options, count_include_pad)), x.type.dtype)


def divisor(b: Builder, x: TensorType, *options: Any) -> Value | int:
    """The elements in each window of an average. `options` are those of `pool_slides`, and whether
    the padding counts."""
    *window, counts_padding = options
    slides, asked = pool_slides(x, *window), pool_slides(x, *window[:-1])
    sizes, inner = [], []
    for slide, own, size in zip(slides, asked, sliding.spatial(x, slides), strict=True):
        before, after = (own.before, own.after) if counts_padding else (0, 0)
        sizes.append((sym.static_bound(size[0] + before + after), size[1] + before + after))
        inner.append(slide._replace(before=slide.before - before, after=slide.after - after))
    if all(slide.before == slide.after == 0 for slide in inner):
        return math.prod(slide.taps for slide in inner)
    shape, extents = zip(*sizes, strict=True)
    ones = generate.fill(b, TensorType(DType.f32, shape, extents), 1)
    return b.emit(SUM_POOL, ones, slides=tuple(inner))


def gradient(
    b: Builder, node: Node, operands: Sequence[Value], result: Value, cotangent: Value
) -> Value:
    """That of the first operand of any of these ops but `pool_argmax`, from that of its result."""
    (x, *places), slides = operands, node.attrs["slides"]
    if node.op is not UNPOOL:
        places = [b.emit(POOL_ARGMAX, x, result, slides=slides)] if node.op is MAX_POOL else []
        return b.emit(
            UNPOOL, cotangent, *places, slides=slides, sizes=sliding.spatial(x.type, slides)
        )
    count, lead = len(slides), x.type.rank - len(slides)
    if not places:
        fitted = map(Slide.fitting, slides, result.type.extents[lead:], x.type.extents[lead:])
        return views.window(b, b.emit(SUM_POOL, cotangent, slides=tuple(fitted)), x.type)
    table, index = (
        views.regroup(b, y, lead, count, [sym.product(y.type.extents[lead:])])
        for y in (cotangent, *places)
    )
    taken = take_along_axis(b, table, index)
    return views.window(b, views.regroup(b, taken, lead, 1, x.type.extents[lead:]), x.type)


def _adaptive(b: Builder, op: str, x: Value, output_size: object) -> tuple[Value, Sequence[int]]:
    x = blocks.settle(b, specs.tensor(x, op))
    return x, _per_pooled_axis(x.type, output_size, "output_size")


def even_slides(type: TensorType, counts: Sequence[Int]) -> tuple[Slide, ...] | None:
    """The windows of an adaptive pool, if they are all alike."""
    slides = []
    for size, count in zip(type.extents[-len(counts) :], counts, strict=True):
        if (
            not (isinstance(size, int) and isinstance(count, int) and size and count)
            or size % count
        ):
            return None
        slides.append(Slide(size // count, size // count))
    return tuple(slides)


def _bounds(b: Builder, size: Int, count: int) -> tuple[Value, Value]:
    """Where each window of an adaptive pool starts and stops, as columns."""
    numbers = generate.positions(b, TensorType.whole(DType.i64, (count, 1)), 0, DType.i64)
    scaled = ew.MUL(b, numbers, size)
    return ew.FLOOR_DIV(b, scaled, count), ew.FLOOR_DIV(
        b, ew.ADD(b, scaled, size + count - 1), count
    )


def _adaptive_axis(b: Builder, x: Value, dim: int, count: int, reduction: Reduction) -> Value:
    """The maxima or the means along one axis, of windows that may differ in length."""
    size, rank = x.type.extents[dim], x.type.rank
    start, stop = _bounds(b, size, count)
    longest = sym.minimum(size, sym.ceildiv(size, count) + 1)
    type = TensorType(DType.i64, (count, sym.static_bound(longest)), (count, longest))
    places = ew.ADD(b, start, generate.positions(b, type, 1, DType.i64))
    index = views.regroup(b, ew.MINIMUM(b, places, ew.SUB(b, stop, 1)), 0, 2, [count * longest])
    seen = views.regroup(b, index_select(b, x, index, dim), dim, 1, [count, longest])
    if reduction is MAX:
        return MAX(b, seen, dim + 1)
    inside, length = ew.CMP_LT(b, places, stop), ew.as_dtype(b, ew.SUB(b, stop, start), DType.f32)
    trailing = [None] * (rank - 1 - dim)
    total = SUM(b, ew.where(b, views.permute(b, inside, [0, 1, *trailing]), seen, 0), dim + 1)
    return ew.DIV(b, total, views.permute(b, length, [0, *trailing]))


def adaptive_avg_pool(b: Builder, x: Value, output_size: object) -> Value:
    """As PyTorch's. One integer stands for every axis after the first two."""
    x, counts = _adaptive(b, "adaptive_avg_pool", x, output_size)
    shapes.check_kind("adaptive_avg_pool", x.type.dtype, shapes.FLOATS)
    if set(counts) == {1}:
        return MEAN(b, x, [*range(-len(counts), 0)], True)
    if slides := even_slides(x.type, counts):
        return avg_pool(b, x, [slide.taps for slide in slides])
    means = ew.widened(b, x)
    for dim, count in enumerate(counts, x.type.rank - len(counts)):
        means = _adaptive_axis(b, means, dim, count, SUM)
    return ew.as_dtype(b, means, x.type.dtype)


def adaptive_max_pool(b: Builder, x: Value, output_size: object) -> Value:
    """As PyTorch's. One integer stands for every axis after the first two."""
    x, counts = _adaptive(b, "adaptive_max_pool", x, output_size)
    shapes.check_kind("adaptive_max_pool", x.type.dtype, shapes.NUMBERS)
    if set(counts) == {1}:
        return MAX(b, x, [*range(-len(counts), 0)], True)
    if slides := even_slides(x.type, counts):
        return b.emit(MAX_POOL, x, slides=slides)
    for dim, count in enumerate(counts, x.type.rank - len(counts)):
        x = _adaptive_axis(b, x, dim, count, MAX)
    return x


def adaptive_avg_gradient(b: Builder, x: TensorType, cotangent: Value, count: int) -> Value:
    """That of a tensor whose last `count` axes were pooled."""
    total = ew.widened(b, cotangent)
    if slides := even_slides(x, cotangent.type.extents[-count:]):
        shares = ew.DIV(b, total, math.prod(slide.taps for slide in slides))
        return b.emit(UNPOOL, shares, slides=slides, sizes=sliding.spatial(x, slides))
    for dim in range(x.rank - count, x.rank):
        start, stop = _bounds(b, x.extents[dim], sym.upper_bound(total.type.extents[dim]))
        places = generate.positions(b, x.taking([None, dim]), 1, DType.i64)
        inside = ew.AND(b, ew.CMP_GE(b, places, start), ew.CMP_LT(b, places, stop))
        length = ew.as_dtype(b, ew.SUB(b, stop, start), DType.f32)
        trailing = [None] * (x.rank - 1 - dim)
        inside, length = (views.permute(b, y, [0, 1, *trailing]) for y in (inside, length))
        total = views.permute(b, total, [*range(dim + 1), None, *range(dim + 1, x.rank)])
        total = SUM(b, ew.where(b, inside, ew.DIV(b, total, length), 0), dim)
    return total
