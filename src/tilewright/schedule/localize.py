"""Rewrites work on on-chip tensors that are split over blocks as each block's work on its own part.

Afterwards such work varies along the mesh axes, as if the program had sliced by coordinates. Parts
stay apart until something needs the whole tensor; the blocks then write it together.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.ir import Function, Node, Op, Region, Storage, TensorType, Value
from tilewright.ir.control import control_axes
from tilewright.ir.indexing import AxisKind, IndexingMaps
from tilewright.ir.rewrite import Rewriter
from tilewright.layout import Layout, MeshAxis, varying_axes
from tilewright.ops import reduce
from tilewright.ops.blocks import ASSEMBLE
from tilewright.ops.composite import Composite, expansion
from tilewright.ops.generate import EMPTY, FILL
from tilewright.ops.reshard import RESHARD
from tilewright.ops.slicing import INSERT
from tilewright.ops.views import PERMUTE, WINDOW
from tilewright.schedule.cuts import (
    Cut,
    Cuts,
    along,
    even_cuts,
    moved,
    numbered,
    part_starts,
    part_type,
    reduced_in_parts,
)
from tilewright.schedule.inline import open_meshes
from tilewright.schedule.prune import prune
from tilewright.sym import Int

ON_CHIP = (Storage.smem, Storage.tmem, Storage.rmem)


class _Part(NamedTuple):
    value: Value
    cuts: Cuts = ()


def localize(function: Function) -> Function:
    return prune(_Localizer().run(open_meshes(function)))


def _declared(type: TensorType) -> Cuts:
    splits = type.layout.splits if type.storage in ON_CHIP else ()
    own = (split for split in splits if split.axis.level == "cta" and split.axis not in type.varies)
    return even_cuts(type.shape, own)


class _Localizer(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.parts: ChainMap[Value, _Part] = ChainMap()
        self.wholes: ChainMap[Value, Value] = ChainMap()
        self.axes: frozenset[MeshAxis] = frozenset()
        """The axes along which the node in hand varied before this pass."""

    def region(self, region: Region) -> Region:
        self.parts, self.wholes = self.parts.new_child(), self.wholes.new_child()
        cuts = [_declared(param.type) for param in region.params]
        params = [Value(part_type(x.type, _declared(x.type)), x.name) for x in region.params]
        self.parts.update(zip(region.params, map(_Part, params, cuts), strict=True))
        with self.b.region(params) as scope:
            self.nodes(region)
            self.axes = frozenset()
            if len(self.b.scopes) == 2:  # the function's own results
                closed = scope.close([self.fit(result, ()) for result in region.results])
            else:
                closed = scope.close([*map(self.carried, region.results, region.params)])
        self.parts, self.wholes = self.parts.parents, self.wholes.parents
        return closed

    def visit(self, node: Node) -> None:
        self.b.span, self.axes = node.span, node.axes
        if node.regions:
            parts = self.control(node)
        elif isinstance(node.op, Composite) and any(_declared(r.type) for r in node.results):
            self.nodes(primitives := expansion(node))
            parts = [self.parts[result] for result in primitives.results]
        elif node.op.along is AxisKind.SCANNED and not isinstance(node.op, Composite):
            parts = self.ordered(node)
        elif len(node.results) == 1 and (part := self.on_parts(node)):
            parts = [part]
        else:
            operands = [self.fit(operand, ()) for operand in node.operands]
            parts = [*map(_Part, self.rewrite(node, operands))]
        for old, part in zip(node.results, parts, strict=True):
            part.value.name = part.value.name or old.name
            self.parts[old] = part

    def emit(self, op: Op, *operands: Value, **attrs: Any) -> Value:
        node = self.b.append(op, operands, attrs, op.infer([x.type for x in operands], attrs))
        varies = (
            self.axes.union(varying_axes(node.variables), *(x.type.varies for x in operands))
        ) - op.merges(attrs)
        node.result.type = replace(node.result.type, layout=Layout(varies=varies))
        return node.result

    def window(self, x: Value, like: TensorType, starts: Sequence[Int] | None = None) -> Value:
        if starts is None and x.type.same_elements(like) and like.varies <= x.type.varies:
            return x
        starts, steps = tuple(starts or (0,) * like.rank), (1,) * like.rank
        attrs = {"starts": starts, "steps": steps, "shape": like.shape, "extents": like.extents}
        result = self.emit(WINDOW, x, **attrs)
        result.type = result.type.varying(like.varies)
        return result

    # From one cutting to another.

    def fit(self, old: Value, cuts: Cuts) -> Value:
        value, held = self.parts[old]
        dims = range(old.type.rank)
        if any(along(cuts, dim)[: len(along(held, dim))] != along(held, dim) for dim in dims):
            if old not in self.wholes:
                self.wholes[old] = self.assemble(_Part(value, held), old.type)
                self.wholes[old].name = old.name
            value, held = self.wholes[old], ()
        if more := tuple(cut for cut in cuts if cut not in held):
            value = self.window(value, part_type(value.type, more), part_starts(more, len(dims)))
        return value

    def assemble(self, part: _Part, type: TensorType) -> Value:
        axes = frozenset(cut.axis for cut in part.cuts)
        layout = Layout(varies=part.value.type.varies - axes)
        whole = replace(type, storage=Storage.gmem, layout=layout)
        empty = self.b.emit(EMPTY, type=whole)
        attrs = {"offsets": tuple(part_starts(part.cuts, type.rank)), "shared": axes}
        result = self.b.append(INSERT, (empty, part.value), attrs, [whole]).result
        # Writing the parts as soon as they exist lets one kernel write all that it has made.
        nodes = self.b.scope.nodes
        if part.value.node in nodes and all(map(sym.is_static, type.extents)):
            at = nodes.index(part.value.node) + 1
            nodes[at:] = nodes[-2:] + nodes[at:-2]
        return result

    def carried(self, old: Value, param: Value) -> Value:
        cuts = _declared(param.type)
        return self.window(self.fit(old, cuts), part_type(param.type, cuts))

    # The nodes.

    def control(self, node: Node) -> list[_Part]:
        self.axes = frozenset()
        for value in node.captures:  # units that take different paths cannot assemble
            if control_axes(node).intersection(cut.axis for cut in self.parts[value].cuts):
                self.parts[value] = _Part(self.fit(value, ()))
        params = node.regions[0].params
        inits = [*map(self.carried, node.operands, params)]
        regions = [self.region(region) for region in node.regions]
        cuts = [_declared(param.type) for param in params]
        types = [part_type(r.type, own) for r, own in zip(node.results, cuts, strict=True)]
        self.b.span = node.span
        results = self.b.append(node.op, inits, node.attrs, types, regions).results
        return [*map(_Part, results, cuts)]

    def ordered(self, node: Node) -> list[_Part]:
        """A scan or a sort keeps the cuts of its other axes."""
        cuts = tuple(cut for cut in _declared(node.results[0].type) if cut.dim != node.attrs["dim"])
        operands = [self.fit(operand, cuts) for operand in node.operands]
        varies = self.axes.union(*(x.type.varies for x in operands))
        types = node.op.infer([x.type for x in operands], node.attrs)
        types = tuple(replace(type, layout=Layout(varies=varies)) for type in types)
        return [_Part(x, cuts) for x in self.b.append(node.op, operands, node.attrs, types).results]

    def on_parts(self, node: Node) -> _Part | None:
        """The node as each unit's work on its part, or None if it needs whole operands."""
        op, type = node.op, node.result.type
        cuts = _declared(type)
        if op in (FILL, EMPTY) and cuts:
            return _Part(self.emit(op, **node.attrs_for(part_type(type, cuts))), cuts)
        if op is ASSEMBLE:
            block, (value, held) = node.attrs["block"], self.parts[node.operands[0]]
            length = sym.ceildiv(block.capacity, block.axis.size)
            is_lazy = block.axis.level == "cta"
            return _Part(value, (Cut(block.axis, block.dim, length), *held)) if is_lazy else None
        if op is RESHARD:
            return self.reshard(node, cuts)
        if op is WINDOW and (part := self.own_block(node)):
            return part
        is_cut = cuts or any(self.parts[x].cuts for x in node.operands)
        if not is_cut or not (maps := op.indexing(node)):
            return None
        return self.insert(node, maps) if op is INSERT else self.indexed(node, maps, cuts)

    def indexed(self, node: Node, maps: IndexingMaps, cuts: Cuts) -> _Part | None:
        """A view or a reduction keeps the cuts of its operand. Any other op takes those that its
        result declares, and those that an operand has along a reduced axis."""
        op, type, loops = node.op, node.result.type, maps.cut_by
        held = [
            moved(self.parts[x].cuts, own.__getitem__)
            for x, own in zip(node.operands, loops, strict=True)
        ]
        if op.is_view or isinstance(op, reduce.Reduction):
            cuts, source = held[0], node.operands[0]
            if len(cuts) < len(self.parts[source].cuts):
                return None
            pairs = zip(cuts, self.parts[source].cuts, strict=True)
            if op.is_view and any(type.shape[a.dim] != source.type.shape[b.dim] for a, b in pairs):
                return None
        else:
            summed = next(filter(None, (along(own, type.rank) for own in held)), ())
            cuts += tuple(cut for cut in summed if all(cut.axis is not c.axis for c in cuts))
        if not cuts or any(all(cut.dim not in own for own in loops) for cut in cuts):
            return None
        operands = [*map(self.fit, node.operands, (numbered(cuts, own) for own in loops))]
        kept = numbered(cuts, range(type.rank))
        if across := tuple(cut for cut in cuts if cut not in kept):
            merge = functools.partial(self.finish, kept, across, type)
            return _Part(reduced_in_parts(self.emit, node, operands, merge))
        attrs = node.attrs_for(part_type(type, cuts))
        attrs.pop("block", None)
        return _Part(self.emit(op, *operands, **attrs), cuts)

    def reshard(self, node: Node, cuts: Cuts) -> _Part:
        (source,), type = node.operands, node.result.type
        if type.storage not in ON_CHIP and type.shape == source.type.shape:
            cuts = self.parts[source].cuts
        value, shape = self.fit(source, cuts), part_type(type, cuts).shape
        return _Part(self.emit(RESHARD, value, shape=shape, splits=(), storage=type.storage), cuts)

    def own_block(self, node: Node) -> _Part | None:
        """A window that is the part which each unit holds already."""
        (value, cuts), type = self.parts[node.operands[0]], node.result.type
        block = node.attrs.get("block")
        own = block and Cut(block.axis, block.dim, type.shape[block.dim])
        if not own or along(cuts, own.dim)[:1] != (own,):
            return None
        rest = tuple(cut for cut in cuts if cut != own)
        return _Part(self.window(value, part_type(type, rest)), rest)

    def insert(self, node: Node, maps: IndexingMaps) -> _Part | None:
        target, update = node.operands
        (value, cuts), offsets = self.parts[target], node.attrs["offsets"]
        if cuts:
            if any(maps.cut_by[0][cut.dim] is None for cut in cuts) or node.attrs.get("shared"):
                return None
            return _Part(self.emit(INSERT, value, self.fit(update, cuts), **node.attrs), cuts)
        part = self.parts[update]
        axes = frozenset(cut.axis for cut in part.cuts)
        if not axes or axes & node.axes or target.type.storage in ON_CHIP:
            return None
        starts = part_starts(part.cuts, len(offsets))
        attrs = {
            "offsets": tuple(offset + start for offset, start in zip(offsets, starts, strict=True)),
            "shared": axes.union(node.attrs.get("shared", ())),
        }
        return _Part(self.b.append(INSERT, (value, part.value), attrs, [node.result.type]).result)

    def finish(self, kept: Cuts, across: Cuts, type: TensorType, partial: Value, op: Op) -> Value:
        """Reduces the partial results of the units along `across` to one tensor of `type`."""
        lead = len(across)
        dims = (*[None] * lead, *range(type.rank))
        cuts = tuple(Cut(cut.axis, at, 1) for at, cut in enumerate(across))
        cuts += moved(kept, lambda dim: dim + lead)
        all_terms = replace(type.taking(dims), dtype=partial.type.dtype)
        for at, cut in enumerate(across):
            all_terms = all_terms.resized(at, *[sym.maximum(0, cut.axis.size)] * 2)
        terms = self.assemble(_Part(self.emit(PERMUTE, partial, dims=dims), cuts), all_terms)
        total = self.emit(op, terms, dims=tuple(range(lead)))
        return self.emit(PERMUTE, total, dims=tuple(range(lead, lead + type.rank)))
