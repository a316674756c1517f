"""Rewrites a program over a mesh of devices as one device's work on its own shards.

Shardings flow forward from the parameters and from each `reshard`. An op runs on the shards of its
operands wherever its indexing allows, and a collective goes in wherever it does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.distributed import rules
from tilewright.distributed.mesh import Axes, device_axes, inner_axes
from tilewright.distributed.shards import (
    WHOLE,
    Resharder,
    Shard,
    Sharding,
    axes_of,
    declared,
    shard_type,
)
from tilewright.errors import ProgramError
from tilewright.ir import Builder, DType, Function, Node, Region, TensorType, Value
from tilewright.ir.control import control_axes
from tilewright.ir.indexing import IndexingMaps
from tilewright.layout import varying_axes
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce
from tilewright.ops.blocks import ASSEMBLE
from tilewright.ops.collectives import CollectiveKind
from tilewright.ops.composite import Composite, expansion
from tilewright.ops.gather import CHECK_READ, CHECK_WRITE, Indexed
from tilewright.ops.generate import EMPTY, FILL
from tilewright.ops.norms import Normalization
from tilewright.ops.reshard import RESHARD
from tilewright.ops.scatter import SCATTER, Scatter, zero
from tilewright.ops.slicing import INSERT
from tilewright.ops.views import WINDOW, permute, window
from tilewright.schedule.cuts import (
    Cut,
    Cuts,
    along,
    moved,
    numbered,
    part_starts,
    reduced_in_parts,
)
from tilewright.schedule.inline import open_meshes
from tilewright.schedule.prune import prune
from tilewright.sym import Int, VarKind


def partition(
    function: Function, params: Sequence[Sharding] = (), results: Sequence[Cuts] = ()
) -> Function:
    """It takes and gives shards, and reads the device's coordinates. By default, each is held
    as the program places it."""
    function = prune(open_meshes(function))
    body = function.body
    params = params or [_held(param, body) for param in body.params]
    results = results or [declared(x.type).cuts for x in body.results]
    local = _Partitioner(body).placed(body, params, [*map(Sharding, results)])
    return prune(replace(function, body=local))


def held_params(function: Function) -> list[Sharding]:
    """How the devices hold each parameter of a function with no calls."""
    body = prune(open_meshes(function)).body
    return [_held(param, body) for param in body.params]


def _held(param: Value, body: Region) -> Sharding:
    """As its annotation says; or else as the program reshards it, if it does nothing else."""
    if cuts := declared(param.type).cuts:
        return Sharding(cuts)
    readers = [node for node in body.walk() if param in node.operands]
    if param in body.results or any(node.op is not RESHARD for node in readers):
        return WHOLE
    choices = {declared(node.result.type).cuts for node in readers}
    return Sharding(choices.pop()) if len(choices) == 1 else WHOLE


class _Partitioner(Resharder):
    def __init__(self, body: Region) -> None:
        super().__init__()
        self.products = rules.picked_products(body)
        self.owners: dict[Value, tuple[Value, Axes]] = {}
        """For a sum along these axes in which one device has all of each element: a mask of those
        that this device has. It counts as a value of the old function."""

    def placed(
        self, region: Region, params: Sequence[Sharding], results: Sequence[Sharding]
    ) -> Region:
        self.shards, self.fitted = self.shards.new_child(), self.fitted.new_child()
        pairs = [*zip(region.params, params, strict=True)]
        values = [Value(shard_type(param.type, own.cuts), param.name) for param, own in pairs]
        self.shards.update(zip(region.params, map(Shard, values, params), strict=True))
        with self.b.region(values) as scope:
            self.nodes(region)
            closed = scope.close([*map(self.fit, region.results, results)])
        self.shards, self.fitted = self.shards.parents, self.fitted.parents
        return closed

    def visit(self, node: Node) -> None:
        self.b.span = node.span
        for old, shard in zip(node.results, self.on_shards(node), strict=True):
            shard.value.name = shard.value.name or old.name
            self.shards[old] = shard

    def apart(self, node: Node) -> Axes:
        """The axes along which the devices do different things, so that none can be cut."""
        return device_axes(node.axes | self.control)

    def on_shards(self, node: Node) -> Sequence[Shard]:
        op = node.op
        if node.regions:
            return self.structured(node)
        if op in (FILL, EMPTY):
            cuts = declared(node.result.type).without(self.apart(node)).cuts
            return self.apply(node, (), Sharding(cuts))
        if op is RESHARD:
            return [self.resharded(node)]
        if op is INSERT:
            return [self.inserted(node)]
        if op is SCATTER and device_axes(shared := node.attrs["shared"]):
            return [Shard(self.written_together(node, shared))]
        if op is SCATTER and not node.axes:
            return [self.scattered(node)]
        if op is ASSEMBLE and not inner_axes([node.attrs["block"].axis]):
            return [self.assembled(node)]
        if op is WINDOW and (shard := self.own_window(node)):
            return [shard]
        if rules.regroups(node):
            return self.reshaped(node)
        held = [self.shards[x].sharding for x in node.operands]
        maps = op.indexing(node)
        if isinstance(op, Composite) and any(own != WHOLE for own in held):
            is_cut_across = isinstance(op, Normalization) and any(
                cut.dim in node.attrs["dims"] for cut in held[0].cuts
            )
            if maps is None or is_cut_across:
                return self.expanded(node)
        if maps is None:
            return [*map(Shard, self.rewrite(node, [*map(self.fit, node.operands)]))]
        return self.indexed(node, maps, held)

    def retype(self, type: TensorType) -> TensorType:
        return shard_type(type, ())

    def apply(
        self, node: Node, operands: Sequence[Value], sharding: Sharding, **changes: object
    ) -> list[Shard]:
        types = [shard_type(result.type, sharding.cuts) for result in node.results]
        return [Shard(x, sharding) for x in self.resized(node, operands, types, **changes)]

    def expanded(self, node: Node) -> list[Shard]:
        primitives = expansion(node)
        self.nodes(primitives)
        return [self.shards[result] for result in primitives.results]

    def indexed(self, node: Node, maps: IndexingMaps, held: Sequence[Sharding]) -> list[Shard]:
        cuts = rules.chosen_cuts(node, maps, held, self.apart(node))
        if isinstance(op := node.op, Indexed) and not node.axes:
            own = along(held[0].without(self.apart(node) | axes_of(cuts)).cuts, node.attrs["dim"])
            if rules.searches_shards(node, own, self.products.get(node)):
                return [self.looked_up(node, maps, cuts, own)]
        terms = rules.kept_terms(node, held, self.apart(node) | axes_of(cuts))
        operands = [
            self.fit(x, Sharding(numbered(cuts, own), partial))
            for x, own, partial in zip(node.operands, maps.cut_by, terms, strict=True)
        ]
        kept = numbered(cuts, range(node.results[0].type.rank))
        across, partial = axes_of(cuts) - axes_of(kept), Axes().union(*terms)
        if across and isinstance(op, reduce.Reduction):
            total = reduced_in_parts(
                self.emit, node, operands, lambda x, how: self.all_reduce(x, across, how)
            )
            return [Shard(total, Sharding(kept, partial))]
        shards = self.apply(node, operands, Sharding(kept, partial | across))
        if self.passes_owners(node, terms) and len(operands) > 1:  # 0 times infinity is not 0
            return [self.selected(node.result, shards[0])]
        return shards

    def passes_owners(self, node: Node, terms: Sequence[Axes]) -> bool:
        """Notes the owners of the result, if its one operand that is a term has any."""
        places = [at for at, axes in enumerate(terms) if axes]
        if len(places) != 1 or self.control or node.operands[at := places[0]] not in self.owners:
            return False
        (before, axes), b = self.owners[node.operands[at]], Builder()
        b.span = node.span
        if not (axes <= terms[at] and (mask := rules.mask_after(b, node, at, before))):
            return False
        self.nodes(b.scope.close(()))
        self.owners[node.result] = mask, axes
        return True

    def selected(self, old: Value, shard: Shard) -> Shard:
        """With zeros for the elements that other devices own."""
        (mask, _), (value, sharding) = self.owners[old], shard
        cuts = moved(sharding.cuts, lambda dim: None if mask.type.is_unit(dim) else dim)
        blank = self.scalar(zero(value.type.dtype), value.type.dtype)
        chosen = self.emit(ew.WHERE, self.fit(mask, Sharding(cuts)), value, blank)
        return Shard(window(self.b, chosen, value.type), sharding)

    def looked_up(self, node: Node, maps: IndexingMaps, cuts: Cuts, rows: Cuts) -> Shard:
        """Each device gives the elements that lie in its `rows` of the table, and else zeros."""
        (whole, _), dim, b = node.operands, node.attrs["dim"], self.b
        wanted = (numbered(cuts, maps.cut_by[0]) + rows, numbered(cuts, maps.cut_by[1]))
        table, index = map(self.fit, node.operands, map(Sharding, wanted))
        index = self.emit(CHECK_READ, index, extent=whole.type.extents[dim])
        index = self.shifted(index, part_starts(rows, whole.type.rank)[dim])
        last = self.scalar(table.type.extents[dim] - 1, DType.i64)
        nearest = self.emit(
            ew.MINIMUM, self.emit(ew.MAXIMUM, index, self.scalar(0, DType.i64)), last
        )
        (found,) = self.apply(node, [table, nearest], Sharding(cuts, axes_of(rows)))
        loops = [axis.loop if axis.loop is not None else dim for axis in maps.operands[1]]
        dims = [loops.index(at) if at in loops else None for at in range(found.value.type.rank)]
        inside = permute(b, self.emit(ew.CMP_EQ, index, nearest), dims)
        mask = Value(replace(node.operands[1].type.unplaced().taking(dims), dtype=DType.bool))
        self.shards[mask] = Shard(inside, Sharding(numbered(wanted[1], dims)))
        self.owners[node.result] = mask, axes_of(rows)
        return self.selected(node.result, found)

    def shifted(self, index: Value, start: Int) -> Value:
        wide = self.emit(ew.CAST, index, dtype=DType.i64)
        return self.emit(ew.SUB, wide, self.scalar(start, DType.i64))

    def scattered(self, node: Node) -> Shard:
        """Each device writes what falls in its shard of the target."""
        own, apart, spanned = Scatter.of(node), self.apart(node), rules.spanned(node)
        held = self.shards[own.target].sharding.without(apart).cuts
        cuts = moved(held, lambda dim: dim if dim in (*spanned, *own.dims) else None)
        slices: Cuts = ()
        if rules.adds_terms(node):
            theirs = self.shards[own.update].sharding.without(apart | axes_of(cuts))
            slices = along(theirs.cuts, own.dims[0])
        sharding = Sharding(cuts, axes_of(slices))
        aligned = moved(cuts, lambda dim: dim if dim in spanned else None)
        operands = [
            self.fit(own.target, sharding),
            self.fit(own.update, Sharding(aligned + slices)),
        ]
        starts = part_starts(cuts, own.target.type.rank)
        for whole, dim, limit in zip(own.indices, own.dims, own.limits, strict=True):
            index = self.fit(whole, Sharding(moved(slices, lambda _: 0)))
            if aligned != cuts and own.checked:
                index = self.emit(CHECK_WRITE, index, extent=limit)
            operands.append(self.shifted(index, starts[dim]) if along(cuts, dim) else index)
        return self.apply(node, operands, sharding, checked=own.checked and aligned == cuts)[0]

    def resharded(self, node: Node) -> Shard:
        (source,), type = node.operands, node.result.type
        wanted = declared(type).without(self.apart(node))
        wanted = wanted._replace(partial=wanted.partial & self.shards[source].sharding.partial)
        if node.attrs.get("again"):
            self.fitted.pop((source, wanted), None)
        value, like = self.fit(source, wanted), shard_type(type, wanted.cuts)
        if (value.type.storage, value.type.layout) == (like.storage, like.layout):
            return Shard(window(self.b, value, like), wanted)
        inner = {"splits": like.layout.splits, "partial": like.layout.partial}
        return self.apply(node, [value], wanted, **inner)[0]

    def assembled(self, node: Node) -> Shard:
        block, (value, held) = node.attrs["block"], self.shards[node.operands[0]]
        own = Cut(block.axis, block.dim, sym.ceildiv(block.capacity, block.axis.size))
        cuts = (own, *held.cuts) if block.axis.size != 1 else held.cuts
        like = shard_type(node.result.type, cuts)
        return Shard(window(self.b, value, like), held._replace(cuts=cuts))

    def own_window(self, node: Node) -> Shard | None:
        """A window that lies in the shard of each device that takes it, as `x[m.rank]` may."""
        (source,), type = node.operands, node.result.type
        block, apart = node.attrs.get("block"), self.apart(node)
        is_taken = block is not None and not inner_axes([block.axis])
        held = self.shards[source].sharding
        starts, cuts = [*node.attrs["starts"]], held.cuts
        for dim, step in enumerate(node.attrs["steps"]):
            own = along(cuts, dim)[:1]
            if own and own[0].axis in apart and step == 1:
                start = starts[dim] - own[0].axis * own[0].length
                fits = start == 0 and type.shape[dim] == own[0].length
                fits |= sym.proves_le(0, start) and sym.proves_le(
                    start + type.extents[dim], own[0].length
                )
                if fits:
                    starts[dim], cuts = start, tuple(cut for cut in cuts if cut != own[0])
        if cuts == held.cuts and not is_taken:
            return None
        still = [
            dim for dim, step in enumerate(node.attrs["steps"]) if (starts[dim], step) == (0, 1)
        ]
        rest = Sharding(moved(cuts, lambda dim: dim if dim in still else None), held.partial)
        rest = rest.without(apart)
        fitted = tuple(cut for cut in held.cuts if cut not in cuts or cut in rest.cuts)
        value = self.fit(source, rest._replace(cuts=fitted))
        kept = None if is_taken else block
        return self.apply(node, [value], rest, starts=tuple(starts), block=kept)[0]

    def reshaped(self, node: Node) -> list[Shard]:
        (source,) = node.operands
        held = self.shards[source].sharding.without(self.apart(node))
        held = held if node.op.linear else Sharding(held.cuts)
        before, after = rules.regrouped(node, held.cuts)
        self.passes_owners(node, [held.partial])
        return self.apply(
            node, [self.fit(source, held._replace(cuts=before))], held._replace(cuts=after)
        )

    def inserted(self, node: Node) -> Shard:
        target, update = node.operands
        shared = frozenset(node.attrs.get("shared", ()))
        if device_axes(shared):
            return Shard(self.written_together(node, shared))
        sharding = self.shards[target].sharding.without(self.apart(node))
        value, offsets = self.fit(target, sharding), [*node.attrs["offsets"]]
        aligned = moved(sharding.cuts, lambda dim: dim if dim in rules.spanned(node) else None)
        part = self.fit(update, sharding._replace(cuts=aligned))
        like, skips = part.type, list[Int]([0] * len(offsets))
        for dim, start in enumerate(part_starts(sharding.cuts, len(offsets))):
            if along(sharding.cuts, dim) and offsets[dim] != 0:  # what falls in this shard
                at = offsets[dim] - start
                offsets[dim], skips[dim] = sym.maximum(0, at), sym.maximum(0, -at)
                stop = sym.minimum(at + like.extents[dim], value.type.extents[dim])
                like = like.resized(dim, like.shape[dim], sym.maximum(0, stop - offsets[dim]))
        operands = [value, window(self.b, part, like, skips)]
        inner = inner_axes(shared)
        return self.apply(node, operands, sharding, offsets=tuple(offsets), shared=inner)[0]

    def written_together(self, node: Node, shared: Axes) -> Value:
        """One tensor with every device's window in it."""
        target, update, *indices = map(self.fit, node.operands)
        axes, offsets, type = device_axes(shared), node.attrs["offsets"], target.type
        read = [var for var in node.variables if var.kind is VarKind.DATA]
        if node.op is INSERT and not inner_axes(shared) and not device_axes(varying_axes(read)):
            origin = [0] * type.rank
            return self.collective(
                CollectiveKind.ALL_GATHER, axes, update, offsets, origin, type, into=target
            )

        def merged(values: Value, combine: reduce.Reduction) -> Value:
            dtype = values.type.dtype  # only a device itself knows where it writes
            blank = self.emit(FILL, type=replace(type, dtype=dtype), value=zero(dtype))
            attrs = {**node.attrs, "shared": inner_axes(shared)}
            return self.all_reduce(
                self.emit(node.op, blank, values, *indices, **attrs), axes, combine
            )

        if node.attrs.get("combine"):
            return self.emit(ew.ADD, target, merged(update, reduce.SUM))
        marks = self.emit(FILL, type=replace(update.type, dtype=DType.bool), value=1)
        values = merged(update, reduce.MAX if type.dtype is DType.bool else reduce.SUM)
        return self.emit(ew.WHERE, merged(marks, reduce.MAX), values, target)

    def structured(self, node: Node) -> list[Shard]:
        outer, control = self.control, control_axes(node)
        for axis in device_axes(control):
            if any(axis not in result.type.varies for result in node.results):
                raise ProgramError(
                    f"the devices along `{axis}` take different paths, and write one tensor",
                    span=node.span,
                    help="give each device its own part in the loop or the `if`, and join the "
                    "parts after it with `tf.insert_slice`",
                )
        apart = device_axes(outer | control)
        before = {value: self.shards[value] for value in node.captures}
        for value, (_, held) in before.items():
            self.shards[value] = Shard(self.fit(value, held.without(apart)), held.without(apart))
        carried = [declared(param.type).without(apart) for param in node.regions[0].params]
        inits = [*map(self.fit, node.operands, carried)]
        self.control = outer | control
        regions = [self.placed(region, carried, carried) for region in node.regions]
        self.control = outer
        self.shards.update(before)
        self.b.span = node.span
        types = [shard_type(r.type, own.cuts) for r, own in zip(node.results, carried, strict=True)]
        results = self.b.append(node.op, inits, node.attrs, types, regions).results
        return [*map(Shard, results, carried)]
