"""Buffers, and strided views of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import DType, Node, TensorType
from tilewright.ops.unfold import FOLD, may_leave
from tilewright.ops.views import EXPAND, PERMUTE, RESHAPE, STRIDED, WINDOW
from tilewright.sym import Int
from tilewright.sym.bounds import alignment


@dataclass(eq=False)
class Buffer:
    """An argument, a result, or a slot of a frame that temporaries take turns in."""

    name: str
    sizes: list[Int] = field(default_factory=list)
    """For a slot, the bytes that its users need. It takes the largest. For an argument, its own."""
    is_constant: bool = False
    """Its contents are known before the first call."""
    depth: int = 0
    """For a slot with one user, the loops and branches between its frame and that user."""

    @property
    def bytes(self) -> Int:
        return sym.maximum(0, *self.sizes)

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False)
class Frame:
    """The temporaries of the entry function, or of one trip of a parallel loop."""

    slots: list[Buffer] = field(default_factory=list)
    free: list[Buffer] = field(default_factory=list)
    shares_slots: bool = True
    """If not, each temporary has a slot of its own, for `plan_arena` to place."""

    def reserve(self, size: Int, depth: int = 0) -> Buffer:
        """A slot that nothing else ever uses."""
        self.slots.append(Buffer("tmp", [size], depth=depth))
        return self.slots[-1]

    def take(self, size: Int, depth: int = 0) -> Buffer:
        """The free slot that is nearest in size, or a new one."""
        if not self.shares_slots:
            return self.reserve(size, depth)
        wanted = sym.upper_bound(size)
        if not self.free:
            self.slots.append(Buffer("tmp"))
            self.free.append(self.slots[-1])
        slot = min(
            reversed(self.free),
            key=lambda slot: (
                size not in slot.sizes,
                abs(max(map(sym.upper_bound, slot.sizes), default=wanted) - wanted),
            ),
        )
        self.free.remove(slot)
        if size not in slot.sizes:
            slot.sizes.append(size)
        return slot


class View(NamedTuple):
    """Where a value's elements are. The offset and the strides count elements."""

    buffer: Buffer
    dtype: DType
    offset: Int
    strides: tuple[Int, ...]

    @staticmethod
    def dense(buffer: Buffer, dtype: DType, shape: Sequence[Int]) -> View:
        return View(buffer, dtype, 0, sym.row_major(shape))

    def shifted(self, starts: Sequence[Int]) -> View:
        moves = (start * stride for start, stride in zip(starts, self.strides, strict=True))
        return self._replace(offset=sum(moves, self.offset))

    def widened(self, dtype: DType) -> View | None:
        """The same memory as wider elements along the last axis, if those are whole and aligned."""
        count, outer = dtype.itemsize // self.dtype.itemsize, (self.offset, *self.strides[:-1])
        if self.strides[-1] != 1 or any(alignment(step) % count for step in outer):
            return None
        offset, *strides = (sym.floordiv(step, count) for step in outer)
        return View(self.buffer, dtype, offset, (*strides, 1))

    def steps(self, type: TensorType) -> list[Int]:
        """The strides that matter: those of the axes that can hold several elements."""
        return [stride for stride, size in zip(self.strides, type.shape, strict=True) if size != 1]

    def coincides(self, other: View, type: TensorType) -> bool:
        return self[:3] == other[:3] and self.steps(type) == other.steps(type)


class Guard(NamedTuple):
    """`start` plus each coordinate times its step must be at least 0, and below `limit`."""

    start: Int
    steps: tuple[Int, ...]
    limit: Int


def apply_view(node: Node, source: View) -> View | None:
    """The result of a view op, or None for a reshape that strides cannot express."""
    attrs, type = node.attrs, node.operands[0].type
    if node.op is WINDOW:
        strides = [
            stride * step for stride, step in zip(source.strides, attrs["steps"], strict=True)
        ]
        return source.shifted(attrs["starts"])._replace(strides=tuple(strides))
    if node.op is PERMUTE:
        strides = [0 if dim is None else source.strides[dim] for dim in attrs["dims"]]
    elif node.op is EXPAND:
        strides = [0 if n == 1 else s for s, n in zip(source.strides, type.shape, strict=True)]
    elif node.op is STRIDED:
        strides = [stride * source.strides[0] for stride in attrs["strides"]]
    else:
        assert node.op is RESHAPE
        strides = [0] * node.result.type.rank
        for sources, targets in attrs["groups"]:
            step = _merged_stride(source, type, sources)
            if step is None:
                return None
            for dim in reversed(targets):
                strides[dim], step = step, step * attrs["extents"][dim]
    return source._replace(strides=tuple(strides))


def walked(node: Node, plain: View) -> tuple[View, list[Guard]]:
    """What an unfold reads or a fold writes, along its unfolded axes, and which of that exists."""
    source, result = node.operands[0].type, node.result.type
    whole, unfolded = (result, source) if node.op is FOLD else (source, result)
    walks, starts = node.attrs["walks"], node.attrs["starts"]
    strides = tuple(walk.step * plain.strides[walk.dim] for walk in walks)
    guards = [
        Guard(start, tuple(walk.step * (walk.dim == dim) for walk in walks), whole.extents[dim])
        for dim, start in enumerate(starts)
        if may_leave(node.attrs, unfolded, whole, dim)
    ]
    return plain.shifted(starts)._replace(strides=strides), guards


def _merged_stride(view: View, type: TensorType, dims: Sequence[int]) -> Int | None:
    """The stride of the one axis that these axes make up, if they are evenly spaced."""
    long = type.long_dims(dims)
    for outer, inner in itertools.pairwise(long):
        if view.strides[outer] != view.strides[inner] * type.extents[inner]:
            return None
    return view.strides[long[-1]] if long else 0


def invert_view(node: Node, wanted: View) -> View | None:
    """Where a view's operand must lie for its result to be `wanted`, if the view keeps all of it
    in the same order."""
    source, result = node.operands[0].type, node.result.type
    if node.op is PERMUTE:
        kept = [dim for dim in node.attrs["dims"] if dim is not None]
        if source.long_dims(kept) != source.long_dims():
            return None
    elif node.op is not RESHAPE:
        return None
    if _merged_stride(wanted, result, range(result.rank)) != 1:
        return None
    return View.dense(wanted.buffer, wanted.dtype, source.extents)._replace(offset=wanted.offset)
