"""Decides which nodes are computed together, tile by tile.

A group starts from an op that needs whole tiles: a reader of a cone, a product of gathered
operands, or a sort. It takes in the cone's other readers that can share its sweep, and then the
work along rows that follows them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import DType, Node, Region, Value
from tilewright.ir.graph import reachable
from tilewright.ops import reduce
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.gather import GATHER
from tilewright.ops.matmul import MATMUL
from tilewright.ops.ranking import Sort
from tilewright.ops.views import PERMUTE, RESHAPE
from tilewright.schedule.decoding import coded_values
from tilewright.schedule.tiling.blocking import WIDEST, Blocking, Demand, Tiles
from tilewright.schedule.tiling.chunks import Chunks, chunked
from tilewright.schedule.tiling.cones import Cone, bytes_of, cones
from tilewright.schedule.tiling.labels import (
    Block,
    Label,
    Labels,
    LoopIndex,
    Refused,
    Space,
    axis_along,
    fitted,
    pushed,
    start_of,
)
from tilewright.schedule.tiling.masks import common_masks
from tilewright.schedule.tiling.members import Members, members
from tilewright.schedule.tiling.online import Online
from tilewright.schedule.tiling.windows import Puller, Slice, gathers_behind
from tilewright.sym import Var

_MOST_SWEEPS = 4
_LEAST_GAIN = 8
_MOST_IMBALANCE = 1.34
_LONGEST_EPILOGUE = 96
"""In nodes of the region, whether they are taken in or not."""


class Group(NamedTuple):
    space: Space
    order: list[Slice]
    online: Online
    outputs: list[Slice]
    """What other nodes may read."""
    demand: Demand
    anchor: Node
    members: Members | None = None

    @property
    def nodes(self) -> set[Node]:
        """Those that it replaces."""
        return {window.node for window in (*self.outputs, *self.online.late) if window.node}

    @property
    def blocks(self) -> list[Block]:
        """The labels that take blocks, those of whole pages first."""
        found = (x for window in self.order for x in window.labels if isinstance(x, Block))
        return sorted(found, key=lambda label: label.per == 1)


class Root(NamedTuple):
    node: Node
    labels: Labels
    summed: Label = None


def has_effect(node: Node) -> bool:
    return node.op.has_effect or bool(node.regions)


class Planner:
    def __init__(self, region: Region, blocking: Blocking) -> None:
        self.region, self.blocking = region, blocking
        self.groups: list[Group] = []
        self.reasons: dict[Node, str] = {}
        """Why a product that is reduced is stored first."""
        self.claimed: set[Node] = set()
        self.chunks: list[Chunks] = []
        for cone in sorted(cones(region), key=lambda cone: (not _has_peak(cone), -cone.bytes)):
            if self.claimed.isdisjoint(cone.nodes + cone.readers):
                try:
                    self.accept(self.sweeps(cone), cone.nodes)
                except Refused as refusal:
                    is_large = cone.bytes >= blocking.least_bytes
                    self.reasons.update(dict.fromkeys(cone.products * is_large, str(refusal)))
                    if chunks := chunked(region, cone, blocking):
                        self.chunks.append(chunks)
                        self.claimed.update(cone.nodes, cone.readers)
        for node in region.nodes if blocking.is_on_chip else ():
            if node not in self.claimed and (node.op is MATMUL or isinstance(node.op, Sort)):
                with suppress(Refused):
                    self.accept(self.gathering(node) if node.op is MATMUL else self.sorting(node))

    def accept(self, groups: Sequence[Group], others: Iterable[Node] = ()) -> None:
        self.groups += groups
        self.claimed.update(others, *(group.nodes for group in groups))

    def is_decoded(self, cone: Cone) -> bool:
        weights = (node.operands[1] for node in cone.products if node.operands[1].type.rank == 2)
        return not coded_values(self.region).isdisjoint(weights)

    # Where a group starts.

    def sweeps(self, cone: Cone) -> list[Group]:
        """Between them they compute all its readers, and each makes the cone anew."""
        is_small = cone.bytes < self.blocking.least_bytes
        if cone.escape or (is_small and not _has_peak(cone)):
            raise Refused(cone.escape or "it is small enough to stay in the cache")
        wide = [_width(reader, cone) for reader in cone.readers if reader.op is MATMUL]
        if not (self.blocking.is_on_chip or (wide and _has_peak(cone))) and self.is_decoded(cone):
            raise Refused("its quantized weight is packed whole, for a kernel of its own")
        if max(wide, default=0) > self.blocking.widest:
            raise Refused("the product that reads it is too wide for a tile to hold its sums")
        at, depth = cone.positions(), cone.depth
        deepest = max(WIDEST, 2 * max(wide, default=0))
        pending: dict[Space, list[Root]] = {}
        for reader in cone.readers:
            space, root = _rooted(reader, cone, at)
            pending.setdefault(space, []).append(root)
        longest = max(sym.upper_bound(space.keys or 0) + 1 for space in pending)
        is_held = self.blocking.is_on_chip and max(depth, *wide, 0) <= WIDEST
        if wide and not (_has_peak(cone) or is_held or longest >= _LEAST_GAIN * max(depth, *wide)):
            raise Refused("it is not much larger than its operands, which each tile reads again")
        groups: list[Group] = []
        for space, roots in pending.items():
            while roots:
                if groups and (is_small or depth > WIDEST or len(groups) == _MOST_SWEEPS):
                    raise Refused("its readers would each compute it again, which costs more")
                puller = Puller(self.region, space, self.blocking)
                puller.cone, puller.inside = {*cone.nodes}, {*cone.nodes, *cone.readers}
                puller.deepest = deepest if self.blocking.is_on_chip else 1 << 62
                across = pending.get(space.turned, []) if self.takes_whole_items(space) else []
                taken = {node for group in groups for node in group.nodes}
                groups.append(self.grown(puller, [*roots, *across], taken))
                for each in (roots, across):
                    each[:] = [root for root in each if root.node not in groups[-1].nodes]
        if is_small and depth > deepest:
            raise Refused("it is small enough to stay in the cache")
        return groups

    def takes_whole_items(self, space: Space) -> bool:
        """Whether a unit may take all rows of an item, and so sum along them in the same sweep."""
        items, units = (
            sym.lower_bound(sym.product(x.length for x in space.items)),
            self.blocking.units,
        )
        is_even = items > 0 and -(-items // units) * units <= _MOST_IMBALANCE * items
        return is_even and bool(space.rows) and not (space.columns or self.blocking.is_on_chip)

    def gathering(self, product: Node) -> list[Group]:
        """A product that reads its operands through their indices, with no copy. Those that
        share its left operand go with it."""
        space, labels = _tiled(product.result, 2)
        keys = LoopIndex(product.operands[0].type.shape[-1], "key")
        puller = Puller(self.region, space._replace(keys=keys), self.blocking)
        siblings = [
            node
            for node in self.region.users[product.operands[0]]
            if node and node.op is MATMUL and node is not product and node not in self.claimed
            if (node.operands[0], node.result.type) == (product.operands[0], product.result.type)
        ]
        products = [product, *siblings[:1]]
        puller.inside = {*products}
        gathers = (node for each in products for x in each.operands for node in gathers_behind(x))
        large = [x for x in gathers if bytes_of(x.result) >= self.blocking.least_bytes]
        if keys.hi == 0 or not any(map(puller.is_private, large)):
            return []
        group = self.grown(puller, [Root(x, labels, Block(keys, keys)) for x in products])
        inside = [window for window in group.order if window.node in large]
        for window in (window for window in inside if not window.operands[1].index):
            others = (var for var in space.blocks if var not in window.loops)
            if math.prod(sym.upper_bound(var) + 1 for var in others) > self.blocking.most_gathers:
                return []
        return [group] if inside else []

    def sorting(self, sort: Node) -> list[Group]:
        """A sort of short rows, with the work before and after it."""
        source, dim = sort.operands[0], sort.attrs["dim"]
        if sym.upper_bound(source.type.shape[dim]) > self.blocking.widest:
            return []
        space, labels = _tiled(source, 1, dim)
        group = self.grown(Puller(self.region, space, self.blocking), [Root(sort, labels)])
        is_wider = any(x.node is not sort and x in group.online.late for x in group.outputs)
        return (
            [group]
            if is_wider or any(isinstance(x.op, reduce.Reduction) for x in group.order)
            else []
        )

    # How it grows.

    def grown(self, puller: Puller, roots: Sequence[Root], others: Iterable[Node] = ()) -> Group:
        """The group of the first root, and of those that can join it."""
        at = self.region.positions
        horizon = max(at[root.node] for root in roots) + _LONGEST_EPILOGUE

        def join(root: Root) -> None:
            count = len(puller.order)
            if any(has_effect(node) and at[node] < at[root.node] for node in puller.after):
                raise Refused("a check or a loop needs a part of it first")
            try:
                puller.add(*root)
                if not self.blocking.tiles(_demand(puller, Online(puller.order, puller.space))):
                    raise Refused("its tiles are too large for the chip")
            except Refused:
                puller.forget(count)
                raise
            puller.after |= self.region.downstream([root.node], horizon)

        join(roots[0])
        for root in roots[1:]:
            with suppress(Refused):
                join(root)
        space, online = puller.space, Online(puller.order, puller.space)
        if found := members(self.region, space, online, self.blocking):
            order = [*puller.order, *(window for chain in found.chains for window in chain)]
            ends, demand = [chain[-1] for chain in found.chains], _demand(puller, online)
            return Group(space, order, Online(order, space), ends, demand, roots[0].node, found)
        self.add_epilogue(puller, {*others, *(root.node for root in roots)})
        online = Online(puller.order, puller.space)
        order = self.trimmed(puller.order, online)
        online = Online(order, puller.space)
        outputs = [window for window in order if window in online.late] + online.across
        return Group(puller.space, order, online, outputs, _demand(puller, online), roots[0].node)

    def add_epilogue(self, puller: Puller, others: set[Node]) -> None:
        at = self.region.positions
        late = {window.value: window for window in Online(puller.order, puller.space).late}
        end = min((at[node] for node in puller.after if has_effect(node)), default=len(at))
        for node in sorted((node for node in puller.after if at[node] < end), key=at.__getitem__):
            if node in puller.cone or node in others or node in self.claimed:
                continue
            found = (_onward(node, late[x]) for x in node.operands if x in late)
            labels = next((each for each in found if each is not None), None)
            if labels is None or node.results[0] in late:
                continue
            count = len(puller.order)
            try:
                puller.add(node, labels)
            except Refused:
                puller.forget(count)
            late.update((x.value, x) for x in puller.order[count:] if x.node in puller.after)

    def trimmed(self, order: list[Slice], online: Online) -> list[Slice]:
        """Without the ends of the epilogue that would only store more."""
        kept = [*order]
        for window in reversed(order):
            if window not in online.late or window.over or isinstance(window.op, Sort):
                continue
            if any(window in each.operands for each in kept):
                continue
            nodes = {each.node for each in kept} - {None}
            late = (x for x in window.operands if x in online.late)
            stored = (x for x in late if not nodes.issuperset(self.region.users[x.value]))
            is_view = window.op is not None and window.op.is_view
            if any(is_view or (x.whole_sizes() and window.whole_sizes()) for x in stored):
                kept.remove(window)
        needed = reachable([*online.late.intersection(kept), *online.across], lambda x: x.operands)
        return [window for window in kept if window in needed]


def _has_peak(cone: Cone) -> bool:
    """Whether it looks like the scores of attention, which are worth streaming at any size."""
    return {reduce.MAX, MATMUL} <= {reader.op for reader in cone.readers}


def _width(reader: Node, cone: Cone) -> int:
    """Of the sums that a product keeps for each row of the cone."""
    is_left = reader.operands[0].node in cone.nodes
    return sym.upper_bound(reader.result.type.shape[-1 if is_left else -2])


def _tiled(value: Value, blocks: int, whole: int | None = None) -> tuple[Space, Labels]:
    """Loops over a value: by blocks along its last axes, and one by one along the others."""
    type = value.type
    loops = [None if n == 1 or d == whole else LoopIndex(n, "at") for d, n in enumerate(type.shape)]
    cut = [var for var in (loops[-2:] if blocks == 2 else [*filter(None, loops)][-1:]) if var]
    labels = tuple(Block(var, var) if var and var in cut else var for var in loops)
    return Space(tuple(var for var in loops if var and var not in cut), *cut), labels


def _rooted(reader: Node, cone: Cone, at: dict[Value, Labels]) -> tuple[Space, Root]:
    """The loops of a reader's sweep. Those along the rows and columns of a product take blocks."""
    variables = [var for var in next(iter(at.values())) if isinstance(var, LoopIndex)]
    matrices = {
        tuple(var for x in at[product.result][-2:] for var in variables if _runs_along(x, var))
        for product in cone.products
    }
    blocked = [*dict.fromkeys(var for pair in matrices for var in pair)]
    place = next(place for place, x in enumerate(reader.operands) if x in at)
    source = reader.operands[place]
    labels = tuple(
        next((Block(var, start_of(x)) for var in blocked if _runs_along(x, var)), x)
        for x in at[source]
    )
    after = pushed(reader, place, fitted(source.type, labels)) if reader.op is not GATHER else None
    if after is None or len(after[1]) != 1 or len(blocked) > 2:
        raise Refused(f"`{reader.op.name}` does not run along one axis of it")
    (own, (summed,)) = after
    keys = summed.start if isinstance(summed, Block) else summed
    is_whole = all(axis_along(var, labels) is not None for var in blocked)
    if keys not in variables or not is_whole or (reader.op is MATMUL and keys not in blocked):
        raise Refused(f"`{reader.op.name}` does not run along one axis of it")
    assert isinstance(keys, LoopIndex)
    items = tuple(var for var in variables if var is not keys and var not in blocked)
    cut = sorted((var for var in blocked if var is not keys), key=variables.index)
    return Space(items, *cut)._replace(keys=keys), Root(reader, own, summed)


def _runs_along(label: Label, var: Var) -> bool:
    """Whether a step of the variable is a step to the next element."""
    start = start_of(label)
    return var in sym.free_vars([start]) and var not in sym.free_vars([start - var])


def _onward(node: Node, operand: Slice) -> Labels | None:
    """The window of a node that can follow a finished tile."""
    op, source = node.op, operand.value.type
    if isinstance(op, Elementwise):
        if source.padded(node.result.type.rank).shape != node.result.type.shape:
            return None
    elif op not in (PERMUTE, RESHAPE) and not isinstance(op, reduce.Reduction | Sort):
        return None
    after = pushed(node, node.operands.index(operand.value), operand.labels)
    if after is None or any(label is not None for label in after[1]):
        return None
    if op is RESHAPE and sum(n != 1 for n in source.shape) != sum(
        n != 1 for n in node.result.type.shape
    ):
        return None
    return after[0]


def _demand(puller: Puller, online: Online) -> Demand:
    space, order = puller.space, puller.order
    products = [window for window in order if window.op is MATMUL]
    inner = [window for window in products if window.node in puller.cone]
    outer = [window for window in products if window in online.totals]
    tables = {x.operands[0] for x in order if x.op is GATHER and not x.operands[1].index}
    operands = {x.shown for window in products for x in window.operands}
    operands = {x for x in operands if x.node not in puller.cone and x.loops <= space.loops}

    def size(windows: Iterable[Slice]) -> int:
        return sum(math.prod(x.whole_sizes()) * x.value.type.dtype.itemsize for x in windows)

    depths = (window.over for window in inner if window.over)
    loops = (space.rows, space.keys, space.columns, next(depths, None))
    is_stepwise = any(axis_along(space.keys, x.labels) is not None for x in order)
    sizes = Tiles(*(sym.upper_bound(var) + 1 if var else 0 for var in loops))
    masks = common_masks(order, online) if space.keys and not space.columns else ()
    return Demand(
        [*outer, *inner][0].operands[0].value.type.dtype if products else DType.f32,
        sizes if is_stepwise else sizes._replace(keys=0),
        math.prod(sym.upper_bound(var) + 1 for var in space.items),
        max((n for x in order if x not in tables for n in x.whole_sizes()), default=1),
        len(inner),
        sum(math.prod(window.whole_sizes()) for window in outer),
        size(x for x in operands if space.keys not in x.loops),
        size(x for x in operands if space.keys in x.loops),
        any(space.rows in mask.window.loops for mask in masks),
    )
