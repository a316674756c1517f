"""The type of a variable that a loop carries or a branch yields, and how values are fitted to it.

A slot starts as the type of one value and takes in the others. It may come to vary along more mesh
axes, be held as blocks, or be narrowed to extents that are the same on every trip. Where the valid
extent changes from trip to trip or from branch to branch, there are two cases. An accumulation
(`acc = acc + x[t]`) updates the valid part and keeps the rest. Anything else carries its extent
along, as one more scalar.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.frontend.tensor_types import show
from tilewright.frontend.values import Index, Tracer, lift
from tilewright.ir import Builder, DType, Storage, TensorType, Value, trees
from tilewright.layout import Layout, MeshAxis, Split, varying_axes
from tilewright.ops import blocks, shapes, views
from tilewright.ops import elementwise as ew
from tilewright.ops.generate import EMPTY, constant, default_dtype, fill
from tilewright.ops.reshape import stretch
from tilewright.ops.slicing import INSERT
from tilewright.sym import Apply, Int

Key: TypeAlias = tuple[str, int]
"""A variable, and a position among its leaves."""


@dataclass(frozen=True)
class Unbound:
    """Stands for a variable that has no value here."""

    reason: str
    help: str


def leaves_of(variables: Mapping[str, Any]) -> dict[Key, Any]:
    return {(name, at): x for name, t in variables.items() for at, x in enumerate(trees.leaves(t))}


def unpacked(
    b: Builder, variables: Mapping[str, Any], slots: Mapping[Key, Carry], values: Iterable[Value]
) -> dict[str, Any]:
    """The variables, with the parameters or the results of a region in their slots."""
    rest, leaves = iter(values), leaves_of(variables)
    for key, slot in slots.items():
        own = [next(rest) for _ in slot.types]
        own[0].name = key[0]
        leaves[key] = Tracer(slot.unpack(b, own))
    return dict(trees.rebuild(dict(variables), leaves.values()))


def is_data(value: object) -> bool:
    """Whether a slot can hold it."""
    return isinstance(lift(value), Tracer | Index | int | float)


def is_same(left: Any, right: Any) -> bool:
    """Whether two Python values are interchangeable."""
    if isinstance(left, Tracer) and isinstance(right, Tracer):
        return left.value is right.value
    plain = type(left) is type(right) and isinstance(left, str | int | float | range)
    return left is right or (plain and repr(left) == repr(right))


def _cuts(type: TensorType) -> tuple[Split, ...]:
    return tuple(Split(block.axis, block.dim) for block in type.layout.blocks)


@dataclass(frozen=True)
class Carry:
    type: TensorType
    """As the program sees it: the global type."""
    cuts: tuple[Split, ...] = ()
    """The splits along which each unit holds only its own block."""
    dynamic: tuple[int, ...] = ()
    """The axes whose extents travel with the value. In `type`, they are whole."""
    adopts: bool = False
    """It began as a number, so it takes its dtype and shape from the tensors that it meets."""

    @staticmethod
    def of(operand: Any) -> Carry:
        if isinstance(operand, Value):
            type = operand.type
        else:
            type = TensorType.whole(default_dtype(operand), (), Storage.umat)
            type = type.varying(varying_axes([getattr(operand, "holds", operand)]))
        return Carry(blocks.global_type(type), _cuts(type), adopts=type.is_weak)

    @property
    def types(self) -> list[TensorType]:
        """The tensor as a region holds it, then its dynamic extents."""
        local = self.type
        for axis, dim in self.cuts:
            local = blocks.block_type(local, axis, dim)
        extent = TensorType.whole(DType.i64, (), Storage.umat).varying(local.varies)
        return [local, *[extent] * len(self.dynamic)]

    def varying(self, axes: frozenset[MeshAxis]) -> Carry:
        axes = self.type.varies | axes.difference(cut.axis for cut in self.cuts)
        splits = tuple(split for split in self.type.layout.splits if split.axis not in axes)
        layout = replace(self.type.layout, varies=axes, splits=splits)
        return replace(self, type=replace(self.type, layout=layout))

    def carrying(
        self, b: Builder, other: Carry, accumulates: Callable[[Int], bool]
    ) -> Carry | None:
        """The slot once it also holds what a trip yields; None if it cannot. `b` is outside the
        loop, and `accumulates` tells whether an axis of some capacity comes from the carry."""
        if (pair := _aligned(self, other)) is None:
            return None
        slot, other = pair
        for dim, (capacity, now, new) in enumerate(
            zip(slot.type.shape, slot.type.extents, other.type.extents, strict=True)
        ):
            if new == now or dim in slot.dynamic:
                continue
            shrinks = now == capacity or sym.minimum(new, now) == new or sym.proves_le(new, now)
            if shrinks and not slot.dynamic and (b.knows(new) or accumulates(capacity)):
                extent = new if b.knows(new) else sym.minimum(now, _invariant_part(b, new, now))
                slot = replace(slot, type=slot.type.resized(dim, capacity, extent))
            else:
                slot = slot._with_dynamic(dim)
        return slot._placed_with(other)

    def joining(self, b: Builder, other: Carry) -> Carry | None:
        """The slot for the results of two branches; None if there is none."""
        pair = _aligned(self, other) or _aligned(other, self)
        if pair is None:
            return None
        slot, other = pair
        if slot.adopts:  # a number has no extents of its own to keep
            slot = replace(slot, type=replace(slot.type, extents=other.type.extents))
        for dim, (one, two) in enumerate(zip(slot.type.extents, other.type.extents, strict=True)):
            if one != two or not b.knows(one):
                slot = slot._with_dynamic(dim)
        return replace(slot._placed_with(other), adopts=False)

    def _with_dynamic(self, dim: int) -> Carry:
        whole = self.type.resized(dim, self.type.shape[dim], self.type.shape[dim])
        return replace(self, type=whole, dynamic=tuple(sorted({*self.dynamic, dim})))

    def _placed_with(self, other: Carry) -> Carry:
        held = {cut.axis for cut in self.cuts}
        cuts = (*self.cuts, *(cut for cut in other.cuts if cut.axis not in held))
        cuts = tuple(cut for cut in cuts if cut.dim not in self.dynamic)
        layout = Layout.join([self.type.layout, other.type.layout])
        storage = Storage.nearest([self.type.storage, other.type.storage])
        type = replace(self.type, storage=storage, layout=replace(layout, varies=frozenset()))
        return replace(self, type=type, cuts=cuts).varying(
            layout.varies | varying_axes(type.extents)
        )

    def pack(self, b: Builder, operand: Any, rest: Value | None = None) -> list[Value]:
        """A value in the form of `types`. Elements that it lacks are those of `rest`."""
        local, *_ = self.types
        if not isinstance(operand, Value):
            x = fill(b, local, operand)
        elif operand.type.is_weak or self.adopts:
            x = ew.as_dtype(b, operand, local.dtype)
            if blocks.global_type(x.type).shape != self.type.shape:
                x = blocks.settle(b, x)
                x = stretch(b, x, shapes.broadcast("a carry", [self.type, x.type]))
            x = self._cut(b, x)
        else:
            x = self._cut(b, operand)
        extents = [constant(b, x.type.extents[dim], DType.i64) for dim in self.dynamic]
        valid = tuple(
            own if dim in self.dynamic or not _covers(own, wanted) else wanted
            for dim, (own, wanted) in enumerate(zip(x.type.extents, local.extents, strict=True))
        )
        if valid != local.extents and (rest is not None or self.dynamic):
            x = views.narrow(b, x, [*map(sym.minimum, valid, local.extents)])
            rest = rest or b.emit(EMPTY, type=local)
            x = b.emit(INSERT, rest, x, offsets=(0,) * local.rank, masks=True)
        return [views.window(b, x, local), *extents]

    def _cut(self, b: Builder, x: Value) -> Value:
        held = _cuts(x.type)
        in_order = all(
            own == [cut for cut in self.cuts if cut.dim == dim][: len(own)]
            for dim in range(x.type.rank)
            if (own := [cut for cut in held if cut.dim == dim])
        )
        if not in_order or blocks.global_type(x.type).shape != self.type.shape:
            x, held = blocks.settle(b, x), ()
            x = views.window(b, x, replace(x.type, shape=self.type.shape))
        for axis, dim in self.cuts:
            if (axis, dim) not in held:
                x = blocks.take(b, x, axis, dim)
        return x

    def unpack(self, b: Builder, values: Sequence[Value]) -> Value:
        x, *scalars = values
        extents = list(x.type.extents)
        for dim, scalar in zip(self.dynamic, scalars, strict=True):
            scalar.name = f"{x.name}_size"
            extents[dim] = b.read_index(scalar, 0, x.type.shape[dim])
        return views.narrow(b, x, extents)

    def __str__(self) -> str:
        return show(self.type)


def _covers(own: Int, wanted: Int) -> bool:
    return sym.minimum(own, wanted) == wanted or sym.proves_le(wanted, own)


def _aligned(slot: Carry, other: Carry) -> tuple[Carry, Carry] | None:
    """The two with one dtype and rank, and with axes that can meet."""
    own, new = slot.type, other.type
    if new.is_weak:
        widest = max(own.dtype, new.dtype, key=lambda dtype: (dtype.is_float, dtype.is_integer))
        if not own.is_weak and widest is not own.dtype:
            return None
        own = replace(own, dtype=widest)
        new = replace(own, layout=own.layout.varying(new.varies))
    elif slot.adopts:
        try:
            shape = shapes.broadcast("a carry", [own, new]).shape
        except ProgramError:
            return None
        if own.is_weak or shape != own.shape:
            own = TensorType.whole(new.dtype, shape, new.storage).varying(own.varies)
        if shape != new.shape:
            new = replace(own, dtype=new.dtype, layout=own.layout.varying(new.varies))
            other = replace(other, cuts=())
    agree = (own.dtype, own.rank) == (new.dtype, new.rank) and all(
        shapes.intersect(shapes.axis_of(own, dim), shapes.axis_of(new, dim))
        for dim in range(own.rank)
    )
    return (replace(slot, type=own), replace(other, type=new)) if agree else None


def _invariant_part(b: Builder, extent: Int, default: Int) -> Int:
    """An upper bound on an extent that is the same on every trip."""
    if b.knows(extent):
        return extent
    if isinstance(extent, Apply) and extent.function in ("min", "max"):
        parts = (_invariant_part(b, arg, default) for arg in extent.args)
        return (sym.minimum if extent.function == "min" else sym.maximum)(*parts)
    return default
