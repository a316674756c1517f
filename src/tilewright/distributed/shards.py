"""A device's shard of a tensor, and the collectives that turn one sharding into another."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright import sym
from tilewright.distributed.emitter import Emitter
from tilewright.distributed.mesh import (
    Axes,
    device_axes,
    in_order,
    inner_axes,
    meets,
    with_layout_of,
)
from tilewright.errors import ProgramError
from tilewright.ir import DType, Storage, TensorType, Value
from tilewright.layout import MeshAxis
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce
from tilewright.ops.collectives import COLLECTIVE, CollectiveKind
from tilewright.ops.generate import EMPTY, FILL, filled_with
from tilewright.ops.scatter import zero
from tilewright.ops.views import window
from tilewright.schedule.cuts import Cut, Cuts, along, even_cuts, part_starts, part_type
from tilewright.sym import Int


class Sharding(NamedTuple):
    """Along an axis that it does not mention, each device has a copy, or a tensor of its own."""

    cuts: Cuts = ()
    partial: Axes = frozenset()

    def without(self, axes: Iterable[MeshAxis]) -> Sharding:
        """With nothing divided along these axes. A cut inside one that goes, goes too."""
        taken = [*axes]
        partial = frozenset(axis for axis in self.partial if not meets(axis, taken))
        return Sharding(joined([self.cuts], taken), partial)


WHOLE = Sharding()


def axes_of(cuts: Cuts) -> Axes:
    return frozenset(cut.axis for cut in cuts)


def joined(choices: Iterable[Cuts], taken: Iterable[MeshAxis] = ()) -> Cuts:
    """The cuts that can all be made, the earlier winning, and none along `taken`."""
    result: Cuts = ()
    for cuts in choices:
        for at, cut in enumerate(cuts):
            is_next = along(result, cut.dim) == along(cuts[:at], cut.dim)
            if is_next and not meets(cut.axis, [*taken, *axes_of(result)]):
                result += (cut,)
    return result


def declared(type: TensorType) -> Sharding:
    taken, splits = [*device_axes(type.varies)], []
    for split in type.layout.splits:
        if device_axes([split.axis]) and not meets(split.axis, taken):
            taken.append(split.axis)
            splits.append(split)
    partial = []
    for axis in in_order(device_axes(type.layout.partial)):
        if not meets(axis, taken):
            taken.append(axis)
            partial.append(axis)
    return Sharding(even_cuts(type.shape, splits), frozenset(partial))


def shard_type(type: TensorType, cuts: Cuts) -> TensorType:
    return with_layout_of(part_type(type, cuts), type)


def _shared_cuts(held: Cuts, wanted: Cuts) -> Cuts:
    """The cuts that both make, and make first."""

    def is_shared(cut: Cut) -> bool:
        own = along(held, cut.dim)
        count = own.index(cut) + 1
        return along(wanted, cut.dim)[:count] == own[:count]

    return tuple(filter(is_shared, held))


class Route(NamedTuple):
    """From one sharding to another: an all-reduce, a collective of `kind` along `axes`, and
    another all-reduce. Each is left out if it has no axes."""

    first: Axes
    kind: CollectiveKind
    axes: Axes
    last: Axes
    added: Cuts


def route(held: Sharding, wanted: Sharding) -> Route:
    first, unfinished = Axes(), held.partial - wanted.partial
    kept = _shared_cuts(held.cuts, wanted.cuts)
    added = tuple(cut for cut in wanted.cuts if cut not in kept)
    dropped = axes_of(tuple(cut for cut in held.cuts if cut not in kept))
    scattered = unfinished & axes_of(added)
    if dropped or any(meets(axis, axes_of(added)) for axis in unfinished - scattered):
        first, unfinished, scattered = unfinished, Axes(), Axes()
    kind = CollectiveKind.REDUCE_SCATTER
    if dropped:
        is_gather = not any(meets(axis, dropped) for axis in axes_of(added))
        kind = CollectiveKind.ALL_GATHER if is_gather else CollectiveKind.ALL_TO_ALL
    return Route(first, kind, dropped or scattered, unfinished - scattered, added)


class Shard(NamedTuple):
    value: Value
    sharding: Sharding = WHOLE


class Resharder(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self.shards: ChainMap[Value, Shard] = ChainMap()
        self.fitted: ChainMap[tuple[Value, Sharding], Value] = ChainMap()
        self.control: Axes = frozenset()
        """The axes whose units do not all get to the node in hand."""

    def fit(self, old: Value, wanted: Sharding = WHOLE) -> Value:
        """This device's shard of a value, under another sharding than it has."""
        if (old, wanted) not in self.fitted:
            value = self.fitted[old, wanted] = self.reshard(self.shards[old], old.type, wanted)
            value.name = value.name or old.name
        return self.fitted[old, wanted]

    def reshard(self, shard: Shard, type: TensorType, wanted: Sharding) -> Value:
        value, held = shard
        first, kind, axes, last, added = route(held, wanted)
        value, like = self.all_reduce(value, first), shard_type(type, wanted.cuts)
        if axes:
            boxes = (part_starts(held.cuts, type.rank), part_starts(wanted.cuts, type.rank), like)
            combine = reduce.SUM if kind is CollectiveKind.REDUCE_SCATTER else None
            value = self.collective(kind, axes, value, *boxes, combine)
        elif added and value.node and value.node.op in (FILL, EMPTY):  # only the shard is made
            value = self.resized(value.node, (), [like])[0]
        else:
            value = window(self.b, value, like, part_starts(added, type.rank))
        return self.as_term(self.all_reduce(value, last), wanted.partial - held.partial)

    def as_term(self, x: Value, axes: Axes) -> Value:
        """A whole value as a sum: the first device has all of it."""
        if not axes or filled_with(x) == 0:
            return x
        is_first = self.scalar(sym.equal(sum(axes), 0), DType.bool)
        return self.emit(ew.WHERE, is_first, x, self.scalar(zero(x.type.dtype), x.type.dtype))

    def scalar(self, value: float | Int, dtype: DType) -> Value:
        return self.emit(FILL, type=TensorType.whole(dtype, (), Storage.umat), value=value)

    def all_reduce(self, x: Value, axes: Axes, combine: reduce.Reduction = reduce.SUM) -> Value:
        origin = [0] * x.type.rank
        if not axes:
            return x
        return self.collective(CollectiveKind.ALL_REDUCE, axes, x, origin, origin, x.type, combine)

    def collective(
        self,
        kind: CollectiveKind,
        axes: Axes,
        source: Value,
        held: Sequence[Int],
        wanted: Sequence[Int],
        like: TensorType,
        combine: reduce.Reduction | None = None,
        into: Value | None = None,
    ) -> Value:
        apart = self.control | source.type.varies
        for axis in in_order(apart):
            if axis in inner_axes(apart) or meets(axis, axes):
                raise ProgramError(
                    f"this needs {kind.replace('_', '-')} between the devices along "
                    f"`{in_order(axes)[0]}`, but the units along `{axis}` go their own ways here",
                    span=self.b.span,
                    help=f"reshard outside the loop, the `if` or the work that depends on `{axis}`",
                )
        return self.emit(
            COLLECTIVE,
            into or self.empty(replace(like.unplaced(), dtype=source.type.dtype)),
            source,
            kind=kind,
            axes=in_order(axes),
            held=tuple(held),
            wanted=tuple(wanted),
            size=like.extents,
            offsets=(0,) * like.rank,
            combine=combine,
        )
