"""The bytes that are live at each op, and their peak, by storage.

A value takes its capacity from the op that makes it to the last op that reads it or a view of
it. An update of a window is made in place if nothing else needs the old value. A loop or a branch
keeps each carried value in memory of its own, and holds what it captures until it ends. A callee
borrows its arguments, so its peak is the same at every call and is found once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright import sym
from tilewright.analysis.cost import in_bytes
from tilewright.analysis.nest import copies, number
from tilewright.analysis.sites import OpSite, SiteBody
from tilewright.cost.usage import Key
from tilewright.errors import Span
from tilewright.ir import CALL, MESH, Storage, TensorType, Value
from tilewright.layout import MeshView
from tilewright.sym import Int

Bytes = dict[str, int]


def shard_shape(type: TensorType, levels: Sequence[str]) -> list[int]:
    """The largest part that one unit of these levels stores."""
    shape = list(type.stored_shape)
    for axis, dim in type.layout.splits:
        if axis.level in levels:
            shape[dim] = sym.ceildiv(shape[dim], axis.size)
    return [*map(number, shape)]


def held_bytes(type: TensorType, mesh: MeshView) -> int:
    """What one device holds of a tensor in `gmem`, or one block of a tensor on chip."""
    if type.storage is Storage.umat:
        return 0
    owners = {Storage.host: (), Storage.gmem: ("gpu",)}.get(type.storage, ("gpu", "cta"))
    several: Int = sym.product(axis.size for axis in type.varies if axis.level not in owners)
    if type.storage is Storage.rmem:
        several *= copies(type, mesh, type.varies, ("thread",))
    return number(in_bytes(sym.product(shard_shape(type, owners)) * several, type.dtype))


def _gathers(site: OpSite) -> bool:
    """Whether each device is sent more of a tensor than it held."""
    node, mesh = site.node, site.body.mesh
    return Key("sent", "gpu") in site.price.cost and (
        held_bytes(node.result.type, mesh) > held_bytes(node.operands[0].type, mesh)
    )


@dataclass(eq=False, slots=True)
class LiveValue:
    value: Value
    span: Span | None
    bytes: int
    born: int
    died: int | None = None
    holds: int = 0
    """The reads of it that are still to come."""
    param: int | None = None
    """For memory that is borrowed from a caller: which argument."""


class Peak(NamedTuple):
    bytes: int
    moment: int = 0
    site: OpSite | None = None
    inner: Lifetimes | None = None


class Liveness:
    def __init__(self, entry: SiteBody, stored: Sequence[TensorType]) -> None:
        self.stored = stored
        """The types of the entry's parameters, as the devices hold them."""
        self.scopes: dict[SiteBody, Lifetimes] = {}
        self.live: dict[OpSite, Bytes] = {}
        """While an op runs, or beside the regions of any other node; within its own scope."""
        self.mesh_peaks: dict[OpSite, Bytes] = {}
        self.entry = Lifetimes(self, entry, entry.frame.function.span, "entry")

    def scope(self, body: SiteBody, site: OpSite) -> Lifetimes:
        if body not in self.scopes:
            role = "callee" if site.node.op is CALL else "carrier"
            self.scopes[body] = Lifetimes(self, body, site.node.span, role)
        return self.scopes[body]


class Lifetimes:
    """The memory of a function, or of a region of a loop or a branch, with the meshes in it."""

    def __init__(self, liveness: Liveness, body: SiteBody, span: Span | None, role: str) -> None:
        self.liveness = liveness
        self.tiles: list[LiveValue] = []
        self.homes: dict[Value, LiveValue] = {}
        self.now: Bytes = {}
        self.high: Bytes = {}
        self.peaks: dict[str, Peak] = {}
        self.moment = 0
        region = body.region
        for at, param in enumerate(region.params):
            if role == "callee":
                tile = LiveValue(param, span, 0, 0, holds=1, param=at)
            else:
                place = body.frame.function.params[at].span if role == "entry" else None
                type = liveness.stored[at] if role == "entry" else param.type
                tile = self.allocate(param, place or span, held_bytes(type, body.mesh))
                tile.holds = role == "entry"
            self.bind(param, tile, body)
        self.persistent = dict(self.now)
        self.note(None)
        self.free_unused(region.params)
        self.run(body)
        self.results = [self.homes.get(value) for value in region.results]

    def run(self, body: SiteBody) -> None:
        for site in body.sites:
            if site.node.op is MESH:
                self.mesh(site)
            elif site.node.op is CALL:
                self.call(site)
            elif site.inner:
                self.carrier(site)
            else:
                self.op(site)
            self.free_unused(site.node.results)

    def op(self, site: OpSite) -> None:
        node = site.node
        first = self.homes.get(node.operands[0]) if node.operands else None
        for result in node.results:
            if site.is_alias and not _gathers(site):
                self.bind(result, first, site.body)
                continue
            size = held_bytes(result.type, site.body.mesh)
            reuses = site.is_update and first and first.holds == 1 and first.bytes == size
            tile = first if reuses else self.allocate(result, node.span, size)
            self.bind(result, tile, site.body)
        self.note(site)
        self.release(node.operands)

    def mesh(self, site: OpSite) -> None:
        (body,), node = site.inner, site.node
        outer, self.high = self.high, dict(self.now)
        for value in node.captures:
            if tile := self.homes.get(value):
                tile.holds += body.region.use_counts[value] - 1
        self.run(body)
        for result, value in zip(node.results, body.region.results, strict=True):
            self.bind(result, self.homes.get(value), site.body)
        self.release(body.region.results)
        inner = self.liveness.mesh_peaks[site] = self.high
        self.high = {name: max(outer.get(name, 0), inner.get(name, 0)) for name in outer | inner}

    def carrier(self, site: OpSite) -> None:
        node = site.node
        self.release(node.operands)
        self.note(site, [self.liveness.scope(body, site) for body in site.inner if body.runs])
        self.release(node.captures)
        for result in node.results:
            size = held_bytes(result.type, site.body.mesh)
            self.bind(result, self.allocate(result, node.span, size), site.body)
        self.note(site, record=False)

    def call(self, site: OpSite) -> None:
        node = site.node
        callee = self.liveness.scope(site.inner[0], site)
        self.note(site, [callee])
        returned: dict[LiveValue, LiveValue | None] = {}
        for result, theirs in zip(node.results, callee.results, strict=True):
            if theirs and theirs not in returned:
                returned[theirs] = (
                    self.allocate(result, node.span, theirs.bytes)
                    if theirs.param is None
                    else self.homes.get(node.operands[theirs.param])
                )
            self.bind(result, theirs and returned[theirs], site.body)
        self.release(node.operands)

    def allocate(self, value: Value, span: Span | None, size: int) -> LiveValue:
        self.tiles.append(tile := LiveValue(value, span, size, self.moment))
        if size:
            storage = value.type.storage.value
            self.now[storage] = self.now.get(storage, 0) + size
        return tile

    def bind(self, value: Value, tile: LiveValue | None, body: SiteBody) -> None:
        if tile:
            self.homes[value] = tile
            tile.holds += body.region.use_counts.get(value, 0)

    def release(self, values: Sequence[Value]) -> None:
        for value in values:
            if tile := self.homes.get(value):
                tile.holds -= 1
        self.free_unused(values)

    def free_unused(self, values: Sequence[Value]) -> None:
        for value in values:
            tile = self.homes.get(value)
            if tile and tile.bytes and not tile.holds and tile.died is None:
                tile.died = self.moment
                self.now[tile.value.type.storage.value] -= tile.bytes

    def note(
        self, site: OpSite | None, inner: Iterable[Lifetimes] = (), record: bool = True
    ) -> None:
        """Looks for a new peak, and moves on to the next moment."""
        if site and record:
            self.liveness.live[site] = dict(self.now)
        for scope in (None, *inner):
            for storage in scope.peaks if scope else self.now:
                size = self.now.get(storage, 0) + (scope.peaks[storage].bytes if scope else 0)
                self.high[storage] = max(self.high.get(storage, 0), size)
                if storage not in self.peaks or size > self.peaks[storage].bytes:
                    self.peaks[storage] = Peak(size, self.moment, site, scope)
        self.moment += 1

    def at_peak(self, storage: str) -> Iterator[tuple[Lifetimes, Peak]]:
        """This scope and those inside it that are open at its peak."""
        scope: Lifetimes | None = self
        while scope:
            yield scope, scope.peaks[storage]
            scope = scope.peaks[storage].inner

    def peak_tiles(self, storage: str) -> list[LiveValue]:
        """The tiles that are live at the peak, largest first."""
        tiles = [
            tile
            for scope, peak in self.at_peak(storage)
            for tile in scope.tiles
            if tile.bytes and tile.value.type.storage == storage
            if tile.born <= peak.moment and (tile.died is None or peak.moment < tile.died)
        ]
        return sorted(tiles, key=lambda tile: -tile.bytes)

    def peak_span(self, storage: str) -> Span | None:
        sites = [peak.site for _, peak in self.at_peak(storage) if peak.site]
        return sites[-1].node.span if sites else None
