"""A gradient is taken with the meshes open, where types alone say what varies, and then closed.

Coordinates stay, and so do splits over devices. A storage, or a split over blocks or threads, is
sized for the forward pass, and is left to the compiler.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.autodiff.algebra import off_chip
from tilewright.ir import MESH, Function, Node, Region, Storage, TensorType, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.layout import MeshAxis
from tilewright.ops import views
from tilewright.ops.generate import Generator
from tilewright.ops.reshard import RESHARD


class MeshOpener(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.path: tuple[Node, ...] = ()
        self.paths: list[tuple[Node, ...]] = []
        """Each mesh, after those around it."""

    def retype(self, type: TensorType) -> TensorType:
        return off_chip(type, type.varies)

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is MESH:
            outer, self.path = self.path, (*self.path, node)
            self.paths.append(self.path)
            results = self.splice(node.regions[0], operands)
            self.path = outer
            return results
        if isinstance(node.op, Generator):
            return self.clone(node, (), {**node.attrs, "type": self.retype(node.attrs["type"])})
        if node.op is not RESHARD:
            return super().rewrite(node, operands)
        type, source = self.retype(node.result.type), operands[0].type
        if type.layout.splits or source.layout.splits or source.layout.partial:
            placed = {"splits": type.layout.splits, "partial": type.layout.partial}
            return self.clone(
                node, operands, {"shape": type.shape, "storage": Storage.gmem} | placed
            )
        if type.same_elements(source) and type.varies == source.varies:
            return operands
        origin = {"starts": (0,) * type.rank, "steps": (1,) * type.rank}
        attrs = {**origin, "shape": type.shape, "extents": type.extents}
        return self.b.append(views.WINDOW, operands, attrs, [type]).results


def close_meshes(function: Function, paths: Sequence[tuple[Node, ...]]) -> Function:
    """Puts each run of nodes that use a mesh's axes back into that mesh."""
    return _MeshCloser(paths).run(function) if paths else function


def _is_free(node: Node) -> bool:
    return node.op.is_view or isinstance(node.op, Generator) or not node.results


def _axes(node: Node) -> frozenset[MeshAxis]:
    """A loop or a branch lies in the meshes that all of its work does."""
    types = [x.type for x in (*node.inputs, *node.results)]
    axes = node.axes.union(node.op.merges(node.attrs), *(type.varies for type in types))
    axes = axes.union(split.axis for type in types for split in type.layout.splits)
    inner = [_axes(x) for region in node.regions for x in region.nodes if not _is_free(x)]
    return axes | frozenset.intersection(*inner) if inner else axes


class _MeshCloser(Rewriter):
    def __init__(self, paths: Sequence[tuple[Node, ...]]) -> None:
        super().__init__()
        self.paths = [
            (path, {x for node in path for x in node.attrs["mesh"].axes}) for path in paths
        ]
        self.open: frozenset[MeshAxis] = frozenset()

    def mesh_for(self, node: Node) -> Node | None:
        """The outermost mesh that the node needs and that is not open."""
        needed = _axes(node) - self.open
        path, axes = max(self.paths, key=lambda each: len(each[1] & needed))
        closed = (x for x in path if not self.open.issuperset(x.attrs["mesh"].axes))
        return next(closed) if axes & needed else None

    def nodes(self, region: Region) -> None:
        runs: list[tuple[Node | None, list[Node]]] = []
        for node in region.nodes:
            mesh = self.mesh_for(node)
            if not runs or not (mesh is runs[-1][0] or (mesh is None and _is_free(node))):
                runs.append((mesh, []))
            runs[-1][1].append(node)
        end = 0
        for mesh, nodes in runs:
            end += len(nodes)
            if mesh is None:
                super().nodes(replace(region, nodes=tuple(nodes)))
                continue
            made = [x for node in nodes for x in node.results if region.last_uses.get(x, 0) >= end]
            outer, self.open = self.open, self.open.union(mesh.attrs["mesh"].axes)
            body = self.region(Region((), tuple(nodes), tuple(made)))
            self.open, self.b.span = outer, mesh.span
            results = self.b.append(MESH, (), mesh.attrs, [x.type for x in made], [body]).results
            for old, new in zip(made, results, strict=True):
                new.name, self.new[old] = old.name, new
