"""Finds the ops around a collective that can run on a chunk of rows at a time.

A *band* is a run of ops that all pass one axis through, so that a chunk of its results needs only
that chunk of its operands.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import READ_INDEX, Node, Region, Storage, Value
from tilewright.layout import Layout, MeshAxis
from tilewright.ops.collectives import COLLECTIVE, CollectiveKind, fills_new_tensor
from tilewright.ops.matmul import MATMUL
from tilewright.ops.slicing import INSERT
from tilewright.sym import Int


class _Dealt(NamedTuple):
    """The devices along `axis` each have `length` rows."""

    axis: MeshAxis
    length: Int


@dataclass
class Band:
    dealt: _Dealt | None
    nodes: dict[Node, int] = field(default_factory=dict)
    """Each op, and the axis of its result that is cut."""

    def dim(self, value: Value) -> int | None:
        return self.nodes.get(value.node) if value.node else None

    @property
    def flops(self) -> Int:
        products = (node for node in self.nodes if node.op is MATMUL)
        return sum(
            2 * sym.product(n.result.type.shape) * n.operands[0].type.shape[-1] for n in products
        )


def bands_at(node: Node, nodes: Sequence[Node], region: Region) -> Iterator[Band]:
    """The longest band along each axis on which this node, if it is a collective, can be cut."""
    for dim, dealt in _ways(node).items():
        band = Band(dealt, {node: dim})
        if node.attrs["combine"]:
            _before(node, band, nodes, region)
        else:
            _after(node, band, nodes)
        yield band


def _ways(node: Node) -> dict[int, _Dealt | None]:
    """The axes along which a collective can be chunked."""
    if not fills_new_tensor(node) or node.attrs["kind"] is CollectiveKind.ALL_TO_ALL:
        return {}
    attrs, source, type = node.attrs, node.operands[1].type, node.result.type
    ways: dict[int, _Dealt | None] = {}
    for dim, (held, wanted) in enumerate(zip(attrs["held"], attrs["wanted"], strict=True)):
        shard = source if attrs["kind"] is CollectiveKind.ALL_GATHER else type
        whole = type if shard is source else source
        (axis, *others), length = attrs["axes"], shard.shape[dim]
        apart = held - wanted if shard is source else wanted - held
        own = sym.maximum(0, sym.minimum(length, whole.extents[dim] - axis * length))
        if held == wanted and source.extents[dim] == type.extents[dim]:
            ways[dim] = None
        elif not others and (apart, shard.extents[dim]) == (axis * length, own):
            ways[dim] = _Dealt(axis, length)
    return ways


def _is_plain(node: Node) -> bool:
    types = (value.type for value in (*node.operands, *node.results))
    return len(node.results) == 1 and all(
        type.layout == Layout() and type.storage in (Storage.gmem, Storage.umat) for type in types
    )


def operand_dims(node: Node, dim: int) -> list[int | None] | None:
    """The axis of each operand that goes with this axis of the result, if the op passes it on."""
    maps = node.op.indexing(node) if _is_plain(node) and node.op is not INSERT else None
    if maps is None:
        return None
    dims = [own.index(dim) if dim in own else None for own in maps.cut_by]
    pairs = zip(node.operands, dims, strict=True)
    extents = {x.type.extents[at] for x, at in pairs if at is not None}
    return dims if extents == {node.result.type.extents[dim]} else None


def _reads(node: Node) -> list[object]:
    return [*node.inputs, *(var for each in node.walk() for var in each.variables)]


def _defines(node: Node) -> Sequence[object]:
    return (node.attrs["var"],) if node.op is READ_INDEX else node.results


def dependents(band: Band, nodes: Sequence[Node]) -> set[Node]:
    """The nodes outside a band that need its results."""
    later: set[Node] = set()
    tainted: set[object] = set()
    for node in nodes:
        if node in band.nodes or not tainted.isdisjoint(_reads(node)):
            tainted.update(_defines(node))
            later.add(node)
    return later.difference(band.nodes)


def _after(gather: Node, band: Band, nodes: Sequence[Node]) -> None:
    """Adds what can be computed from a chunk of a collective's result."""
    waiting: set[object] = set()
    for node in nodes[nodes.index(gather) + 1 :]:
        reads = _reads(node)
        if not waiting.isdisjoint(reads):
            waiting.update(_defines(node))
        elif any(band.dim(value) is not None for value in node.inputs):
            dim = _continued(node, band)
            if dim is None:
                waiting.update(_defines(node))
            else:
                band.nodes[node] = dim
            if dim is not None and node.op is COLLECTIVE:
                waiting.update(node.results)


def _continued(node: Node, band: Band) -> int | None:
    held = [band.dim(x) for x in node.operands]
    if node.op is COLLECTIVE:
        fits = node.attrs["combine"] and (held[1], band.dealt) in _ways(node).items()
        return held[1] if fits else None
    for dim in range(node.results[0].type.rank if node.results else 0):
        needed = operand_dims(node, dim)
        if needed and all(own in (None, at) for own, at in zip(held, needed, strict=True)):
            return dim
    return None


def _before(reduction: Node, band: Band, nodes: Sequence[Node], region: Region) -> None:
    """Adds what only a chunk of a collective's operand needs."""
    needs: dict[Value, list[int | None]] = {reduction.operands[1]: [band.nodes[reduction]]}
    for node in reversed(nodes[: nodes.index(reduction)]):
        wanted = needs.get(node.results[0], []) if node.results else []
        if not wanted or len(wanted) != region.use_counts[node.results[0]]:
            continue
        dim = wanted[0] if len(set(wanted)) == 1 else None
        if dim is not None and (dims := operand_dims(node, dim)):
            band.nodes[node] = dim
            for operand, at in zip(node.operands, dims, strict=True):
                needs.setdefault(operand, []).append(at)


def worth(band: Band) -> int:
    """Its matmuls whose rows are cut count most, since those keep a weight whole."""
    products = [(node, dim) for node, dim in band.nodes.items() if node.op is MATMUL]
    return sum(1 + (dim != node.result.type.rank - 1) for node, dim in products)
