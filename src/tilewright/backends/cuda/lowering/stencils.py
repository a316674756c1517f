"""Windows that overlap and mix no channels, as those of a depthwise convolution or of a pool do.

A block loads its tile with a halo into shared memory once, and then walks over the taps, each of
which is a shifted slice of that.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cuda.lowering.tile_sizes import fitted, innermost_first
from tilewright.backends.cuda.lowering.tiles import GUARDED, TileBuilder
from tilewright.ir import TensorType, Value
from tilewright.lower.buffers import Guard, View
from tilewright.lower.nest import LOAD, Access, Nest, Term
from tilewright.ops import views
from tilewright.sym import Int
from tilewright.sym.bounds import exact_quotient

_MOST_TAPS, _MOST_BYTES = 1024, 40 * 1024
_ELEMENTS, _LINE_BYTES, _SIDE = 4096, 128, 14


class Taps(NamedTuple):
    """A reduced loop. In the halo, a window moves by `stride` elements and a tap by `dilation`."""

    axis: int
    count: int  # type: ignore[assignment]
    stride: int
    dilation: int
    pitch: Int
    """Of the halo's axis, in memory."""

    def reach(self, windows: Int) -> Int:
        return (windows - 1) * self.stride + (self.count - 1) * self.dilation + 1


class Stencil(NamedTuple):
    load: Term
    access: Access
    taps: Mapping[int, Taps]
    """By the kept loop of their windows."""

    def fits(self, sizes: Sequence[int]) -> bool:
        """Whether a tile of these sizes can have a halo."""
        kept = self.access.axes - {taps.axis for taps in self.taps.values()}
        sides = (self.taps[x].reach(sizes[x]) if x in self.taps else sizes[x] for x in kept)
        walks = all(sizes[own.axis] == 1 < sizes[axis] for axis, own in self.taps.items())
        return (
            walks and sym.upper_bound(sym.product(sides)) * self.load.dtype.itemsize <= _MOST_BYTES
        )

    def tile(self, nest: Nest) -> list[int] | None:
        inner, *outer = (axis for axis in innermost_first(self.access) if axis in nest.kept)
        line = _LINE_BYTES // self.load.dtype.itemsize * (1 + (inner in self.taps))
        for room in (_ELEMENTS >> halvings for halvings in range(5)):
            sizes = [1] * len(nest.extents)
            sizes[inner] = fitted(
                nest.extents[inner], min(line, room // 64 * (1 + (inner in self.taps)))
            )
            for axis in outer:
                left = room // math.prod(sizes)
                is_square = axis in self.taps and inner not in self.taps
                sizes[axis] = fitted(nest.extents[axis], min(left, _SIDE) if is_square else left)
            if self.fits(sizes):
                return sizes
        return None

    def with_weights(self, nest: Nest) -> Iterator[Stencil]:
        """It, and each load that has an element for each tap, as windows that do not move."""
        yield self
        along = {taps.axis for taps in self.taps.values()}
        for load in (term for term in nest.terms if term.op is LOAD and not term.args):
            own = load.access
            if not own or own.guards or own.jumps or own.buffer in nest.written:
                continue
            if own.axes & along and own.axes.isdisjoint(self.taps):
                pairs = self.taps.items()
                taps = {x: Taps(*t[:2], 0, 1, own.step(t.axis)) for x, t in pairs}
                yield Stencil(load, own, taps)

    def halo(
        self,
        b: TileBuilder,
        view: View,
        guards: Sequence[Guard],
        type: TensorType,
        dims: Sequence[int],
    ) -> Value:
        """From the first tap's tile, which has the loop `dims[at]` along axis `at`."""
        strides, steps = [*view.strides], [[*guard.steps] for guard in guards]
        for dim, taps in ((dim, self.taps[x]) for dim, x in enumerate(dims) if x in self.taps):
            type = type.resized(dim, taps.reach(type.shape[dim]), taps.reach(type.extents[dim]))
            strides[dim] = taps.pitch
            for own in steps:
                own[dim] = sym.floordiv(own[dim], taps.stride)
        guards = tuple(x._replace(steps=tuple(own)) for x, own in zip(guards, steps, strict=True))
        view = view._replace(strides=tuple(strides))
        halo = b.add(
            GUARDED, (), type, view=view, guards=guards, fill=self.load.value, resident=True
        )
        halo.name = view.buffer.name + "_halo"
        return halo

    def window(
        self,
        b: TileBuilder,
        halo: Value,
        type: TensorType,
        dims: Sequence[int],
        at: Mapping[int, Int],
    ) -> Value:
        """The tile of the tap that the reduced loops are `at`."""
        taps = [*map(self.taps.get, dims)]
        starts = [at[own.axis] * own.dilation if own else 0 for own in taps]
        return views.window(b, halo, type, starts, [own.stride or 1 if own else 1 for own in taps])


def find_stencil(nest: Nest) -> Stencil | None:
    counts = [nest.extents[axis] for axis in nest.reduced]
    if not (nest.slides and counts) or nest.parts != 0 or sym.free_vars(counts):
        return None
    if sym.upper_bound(sym.product(counts)) > _MOST_TAPS:
        return None
    for load in (term for term in nest.terms if term.op is LOAD and not term.args):
        access = load.access
        if not access or access.jumps or access.buffer in nest.written:
            continue
        found: dict[int, Taps] = {}
        for axis in nest.reduced:
            own = ((x, _taps(nest, access, x, axis)) for x in nest.kept if x not in found)
            pairs = [(x, taps) for x, taps in own if taps]
            found.update(sorted(pairs, key=lambda x: x[1].stride + x[1].dilation)[:1])
        if len(found) == len(counts) and all(x.axes <= access.axes for x, _ in access.guards):
            return Stencil(load, access, found)
    return None


def _taps(nest: Nest, access: Access, windows: int, axis: int) -> Taps | None:
    """If the two loops walk along one axis, and neighbouring windows overlap."""
    far, near = access.step(windows), access.step(axis)
    if min(map(sym.lower_bound, (far, near))) < 0 or 0 in (far, near):
        return None
    pitch = math.gcd(far, near) if isinstance(far, int) and isinstance(near, int) else None
    for each in (pitch,) if pitch else (near, far):
        stride, dilation = exact_quotient(far, each), exact_quotient(near, each)
        if isinstance(stride, int) and isinstance(dilation, int):
            taps = Taps(axis, sym.upper_bound(nest.extents[axis]), stride, dilation, each)
            agree = (x.step(windows) * dilation == x.step(axis) * stride for x, _ in access.guards)
            overlaps = stride < sym.upper_bound(taps.reach(1)) and dilation <= _SIDE
            return taps if overlaps and all(agree) else None
    return None
