"""Windows that slide over the last axes of a tensor: what convolution and pooling share.

Forward, `patches` reads what each window holds, as an unfold that is never stored. Backward,
`overlap_add` gives each element the sum over the windows that hold it. With a stride `s`, the
elements fall into `s` phases, each of which meets its own taps, so no product is of an inserted 0.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.ir import Builder, Evaluate, TensorType, Value
from tilewright.lazy import Array, np
from tilewright.ops import shapes, specs, views
from tilewright.ops.generate import EMPTY, fill
from tilewright.ops.reduce import SUM
from tilewright.ops.slicing import INSERT
from tilewright.ops.unfold import UNFOLD, Walk
from tilewright.sym import Int


class Slide(NamedTuple):
    """Along one axis, tap `t` of window `i` is element `i * stride + t * dilation - before`."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: Int = 0
    after: Int = 0
    """The padding at either end."""

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def windows(self, size: Int) -> Int:
        """The windows that fit."""
        room = size + self.before + self.after - self.reach + 1
        return sym.maximum(0, sym.ceildiv(room, self.stride))

    def fitting(self, size: Int, count: Int) -> Slide:
        """With the padding after the end at which this many windows fit."""
        return self._replace(after=(count - 1) * self.stride + self.reach - self.before - size)


class Leg(NamedTuple):
    """An axis of an unfold, with its capacity and its extent."""

    walk: Walk
    size: shapes.Axis = (1, 1)


def legs_of(type: TensorType, count: int) -> list[Leg]:
    """The first axes of a tensor, as they are."""
    return [Leg(Walk(dim), shapes.axis_of(type, dim)) for dim in range(count)]


def spatial(type: TensorType, slides: Sequence[Slide]) -> tuple[shapes.Axis, ...]:
    return tuple(shapes.axis_of(type, dim) for dim in range(type.rank - len(slides), type.rank))


def with_spatial(type: TensorType, sizes: Sequence[shapes.Axis]) -> TensorType:
    for dim, size in enumerate(sizes, type.rank - len(sizes)):
        type = type.resized(dim, *size)
    return type


def counted(type: TensorType, slides: Sequence[Slide]) -> list[shapes.Axis]:
    """The windows along each axis."""
    pairs = zip(slides, spatial(type, slides), strict=True)
    counts = [
        (slide.windows(capacity), slide.windows(extent)) for slide, (capacity, extent) in pairs
    ]
    return [(sym.static_bound(capacity), extent) for capacity, extent in counts]


def unfolded(
    b: Builder,
    x: Value,
    legs: Sequence[Leg],
    starts: Sequence[Int] = (),
    value: float = 0,
    **hints: int,
) -> Value:
    """`starts` are those of the last axes. The hint `innermost` names the axis of `x` that had best
    be last in memory."""
    walks, sizes = zip(*legs, strict=True)
    shape, extents = zip(*sizes, strict=True)
    starts = (*[0] * (x.type.rank - len(starts)), *starts)
    attrs = {"walks": walks, "starts": starts, "shape": shape, "extents": extents, "fill": value}
    return b.emit(UNFOLD, x, **attrs, slides=True, **hints)


def in_memory(b: Builder, x: Value) -> Value:
    """`x`, which its reader's kernel then loads, and does not compute."""
    return unfolded(b, x, legs_of(x.type, x.type.rank))


def patches(
    b: Builder,
    x: Value,
    lead: Sequence[Leg],
    slides: Sequence[Slide],
    counts: Sequence[shapes.Axis],
    value: float = 0,
    **hints: int,
) -> Value:
    """`[*lead, *windows, *taps]`, with `value` for the padding."""
    axes = [*enumerate(slides, x.type.rank - len(slides))]
    windows = [Leg(Walk(dim, s.stride), n) for (dim, s), n in zip(axes, counts, strict=True)]
    taps = [Leg(Walk(dim, s.dilation), (s.taps, s.taps)) for dim, s in axes]
    return unfolded(
        b, x, [*lead, *windows, *taps], [-slide.before for slide in slides], value, **hints
    )


class Phases(NamedTuple):
    """Along one axis, `width` phases from `first` on, which meet equally many taps. Each method
    gives a start, and legs for the steps of one stride, the phases and the taps."""

    slide: Slide
    size: shapes.Axis
    first: int
    width: int
    taps: tuple[int, ...]
    """Those of the first phase, from the last down."""

    @property
    def skipped(self) -> int:
        """Steps start in the padding. 1 if all of these phases of the first step lie there."""
        return int(sym.proves_le(self.first + self.width, self.slide.before % self.slide.stride))

    @property
    def steps(self) -> shapes.Axis:
        stride, start = self.slide.stride, self.first - self.slide.before % self.slide.stride
        capacity, extent = (
            sym.maximum(0, sym.ceildiv(n - start, stride) - self.skipped) for n in self.size
        )
        return sym.static_bound(capacity), extent

    def windows(self, dim: int) -> tuple[Int, list[Leg]]:
        _, stride, dilation, before, _ = self.slide
        start = sym.floordiv(before, stride) + self.skipped - self.taps[0] * dilation // stride
        taps = Leg(Walk(dim, dilation // math.gcd(stride, dilation)), (len(self.taps),) * 2)
        return start, [Leg(Walk(dim), self.steps), Leg(Walk(dim)), taps]

    def weights(self, dim: int) -> tuple[Int, list[Leg]]:
        step = self.taps[1] - self.taps[0] if self.taps[1:] else 1
        taps = Leg(Walk(dim, step), (len(self.taps),) * 2)
        return self.taps[0], [Leg(Walk(dim)), Leg(Walk(dim), (self.width,) * 2), taps]

    def elements(self, dim: int) -> tuple[Int, list[Leg]]:
        steps = Leg(Walk(dim, self.slide.stride), self.steps)
        start = (
            self.first + self.skipped * self.slide.stride - self.slide.before % self.slide.stride
        )
        return start, [steps, Leg(Walk(dim), (self.width,) * 2), Leg(Walk(dim))]


def _phases(slide: Slide, size: shapes.Axis) -> list[Phases]:
    found: list[Phases] = []
    for phase in range(slide.stride):
        taps = tuple(t for t in range(slide.taps) if t * slide.dilation % slide.stride == phase)
        if found and slide.dilation == 1 and len(taps) == len(found[-1].taps):
            found[-1] = found[-1]._replace(width=found[-1].width + 1)
        elif taps:
            found.append(Phases(slide, size, phase, 1, taps[::-1]))
    return found


def in_phases(
    b: Builder,
    x: Value,
    lead: Sequence[Leg],
    phases: Sequence[Phases],
    role: Callable[..., Any],
    **hints: int,
) -> Value:
    """`[*lead, steps, phases, taps, steps, ...]`. `role` is one of the methods of `Phases`."""
    parts = [role(each, dim) for dim, each in enumerate(phases, x.type.rank - len(phases))]
    legs = [*lead, *(leg for _, own in parts for leg in own)]
    return unfolded(b, x, legs, [start for start, _ in parts], **hints)


def overlap_add(
    b: Builder,
    slides: Sequence[Slide],
    sizes: Sequence[shapes.Axis],
    terms: Callable[[Sequence[Phases]], Value],
    summed: Sequence[int] = (),
) -> Value:
    """Sums `terms`, which are f32 and `in_phases`, over their taps and the leading axes `summed`.
    The other leading axes come first in the result, and then those of `sizes`."""
    runs = [*itertools.starmap(_phases, zip(slides, sizes, strict=True))]
    whole = None
    for phases in itertools.product(*runs):
        x = terms(phases)
        taps = range(x.type.rank - 3 * len(slides) + 2, x.type.rank, 3)
        part = SUM(b, x, [*summed, *taps])
        first = part.type.rank - 2 * len(slides)
        type, offsets = part.type, [0] * part.type.rank
        for dim, each in zip(range(first + 1, type.rank, 2), phases, strict=True):
            part = views.expand(b, part, part.type.resized(dim, each.width, each.width))
            stride, offsets[dim - 1 : dim + 1] = each.slide.stride, (each.skipped, each.first)
            steps = each._replace(first=0, width=stride).steps
            type = type.resized(dim - 1, *steps).resized(dim, stride, stride)
        if whole is None and type != part.type:
            is_covered = all(sum(p.width for p in own) == own[0].slide.stride for own in runs)
            whole = b.emit(EMPTY, type=type) if is_covered else fill(b, type, 0)
        whole = part if whole is None else b.emit(INSERT, whole, part, offsets=tuple(offsets))
    assert whole is not None
    for dim in range(first, first + len(slides)):
        whole = merged(b, whole, dim)
    starts = [*[0] * first, *(slide.before % slide.stride for slide in slides)]
    return views.window(b, whole, with_spatial(whole.type, sizes), starts)


def merged(b: Builder, x: Value, dim: int) -> Value:
    """Two axes as one. Dropping a unit axis keeps the ops around it in one kernel."""
    for unit in (dim + 1, dim):
        if x.type.is_unit(unit):
            return views.permute(b, x, [at for at in range(x.type.rank) if at != unit])
    return views.regroup(b, x, dim, 2, [sym.product(x.type.extents[dim : dim + 2])])


def meetings(
    slides: Sequence[Slide], counts: Sequence[int], sizes: Sequence[int], number: Evaluate
) -> Iterator[tuple[Any, Any, Any]]:
    """NumPy indices of each tap, of the windows in which it is no padding, and of its elements."""
    for tap in np.ndindex(*(slide.taps for slide in slides)):
        windows, elements = [], []
        for at, slide, count, size in zip(tap, slides, counts, sizes, strict=True):
            start, step = at * slide.dilation - number(slide.before), slide.stride
            first = max(0, -(start // step))
            stop = max(first, min(count, -((start - size) // step)))
            windows.append(slice(first, stop))
            elements.append(slice(start + first * step, start + stop * step, step))
        yield (..., *tap), (..., *windows), (..., *elements)


def held(
    x: Array, slides: Sequence[Slide], counts: Sequence[int], number: Evaluate, value: Any = 0
) -> Iterator[tuple[Any, Array]]:
    """Each tap, and what all the windows hold there."""
    lead = x.ndim - len(slides)
    for tap, windows, elements in meetings(slides, counts, x.shape[lead:], number):
        seen = np.full((*x.shape[:lead], *counts), value, x.dtype)
        seen[windows] = x[elements]
        yield tap, seen


def per_axis(given: Any, name: str, least: int, count: int) -> tuple[int, ...]:
    values = tuple(specs.integer(value, f"`{name}`") for value in specs.listed(given))
    if len(values) not in (1, count) or min(values) < least:
        raise ProgramError(
            f"`{name}` cannot be {specs.describe(given)}",
            help=f"use integers of at least {least}: one, or one for each of the {count} axes",
        )
    return values * (count // len(values))


def slides_of(taps: Sequence[int], stride: Any, padding: Any, dilation: Any) -> tuple[Slide, ...]:
    """From a user's arguments. An axis's padding may be a pair, of sizes that need not be fixed."""
    count, given = len(taps), specs.listed(padding)
    is_pair = [isinstance(each, tuple | list) and len(each) == 2 for each in given]
    per_axis(
        [0 if pair else x for x, pair in zip(given, is_pair, strict=True)], "padding", 0, count
    )
    pairs = [
        [*map(specs.size, each if pair else (each, each))]
        for each, pair in zip(given, is_pair, strict=True)
    ]
    steps = per_axis(stride, "stride", 1, count), per_axis(dilation, "dilation", 1, count)
    axes = zip(taps, *steps, pairs * (count // len(pairs)), strict=True)
    return tuple(Slide(*sizes, *pair) for *sizes, pair in axes)
