"""The `devices` section of an analysis: the collectives, and the time and memory of the first
device, which has the largest shards."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.analysis.advice import peak_tiles
from tilewright.analysis.figures import DeviceFigures, Figures
from tilewright.analysis.nest import ControlNest
from tilewright.analysis.spans import Record, place, tidy
from tilewright.cost.links import way_between
from tilewright.distributed import options
from tilewright.distributed.mesh import device_axes, inner_axes
from tilewright.distributed.partition import held_params
from tilewright.distributed.program import fix_rank, partitioned
from tilewright.distributed.traffic import group_size, traffic
from tilewright.errors import ProgramError
from tilewright.ir import MESH, Function, Node, Region, TensorType
from tilewright.ir.control import control_axes
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.work import Precision
from tilewright.layout import LEVELS, Layout, MeshView, Split, varying_axes
from tilewright.ops.collectives import START, communicates
from tilewright.schedule.inline import inline
from tilewright.target import Target


def as_written(function: Function, count: int, overlap: object, target: Target) -> DeviceFigures:
    """Each op of the first device's program is priced alone."""
    devices = options.Devices(count, options.chunking(overlap, target.is_gpu))

    @functools.cache
    def report() -> Record:
        try:
            shared = partitioned(function, devices)
            own = _MeshCloser(function).run(fix_rank(shared, 0))
            return _report(shared, Figures(own, target), count)
        except ProgramError as error:
            return {"count": count, "refused": f"{error.span}: {error.message}"}

    return DeviceFigures(_as_held(function), report)


def as_scheduled(shared: Function, work: Function, count: int, target: Target) -> DeviceFigures:
    """`shared` is what all ranks run, and `work` states that of the first one's kernels."""
    report = functools.cache(lambda: _report(shared, Figures(work, target), count))
    precision = Precision.estimate if any(map(_differs, shared.walk())) else Precision.exact
    return DeviceFigures([param.type for param in work.body.params], report, precision)


def _differs(node: Node) -> bool:
    """Whether its work may differ from one device to another."""
    extents = [extent for x in node.results for extent in x.type.extents]
    return bool(device_axes(varying_axes(extents) | control_axes(node)))


def _report(shared: Function, figures: Figures, count: int) -> Record:
    lanes, scope, target = figures.lanes, figures.liveness.entry, figures.target
    rows: dict[tuple[object, ...], Record] = {}
    is_exact, received = True, {"name": "(received)", "type": "", **place(None), "bytes": 0}
    for node, runs, sent_bytes, exact in traffic(shared.body, count, ControlNest()):
        kind, axes = node.attrs["kind"], node.attrs["axes"]
        row = rows.setdefault(
            (node.span, kind, axes),
            {"kind": kind.value, **place(node.span), "axes": [axis.name for axis in axes]}
            | {"group": group_size(node), "over": way_between(axes, target).name}
            | {"runs": 0, "sent_bytes": 0, "ns": 0},
        )
        row["runs"] = tidy(row["runs"] + runs)
        row["sent_bytes"] += sent_bytes
        is_exact &= exact
    for site, ns in lanes.busy.items():
        if (node := site.node).op is START:
            own = node.attrs["collective"]
            row = rows[node.span, own.kind, own.axes]
            row["ns"] = tidy(row["ns"] + ns)
            terms = sym.upper_bound(node.attrs["sent"]) // own.kind.passes if own.combine else 0
            if terms > received["bytes"]:
                received |= {"bytes": terms, **place(node.span)}
    tiles = [*peak_tiles(figures, "gmem"), *[received] * bool(received["bytes"])]
    link = sum(ns for site, ns in lanes.busy.items() if site.node.op is START)
    exposed = round(min(link, sum(lanes.busy.values()) - link))
    return {
        "count": count,
        "collectives": [*rows.values()],
        "sent_bytes": sum(row["sent_bytes"] for row in rows.values()),
        "precision": "exact" if is_exact else "upper_bound",
        "argument_bytes": scope.persistent.get("gmem", 0),
        "peak_bytes": figures.peak_bytes["gmem"] + received["bytes"],
        "tiles": sorted(tiles, key=lambda x: -x["bytes"]),
        "capacity_bytes": target.capacity("gmem"),
        "compute_ns": figures.predicted_ns - exposed,
        "communication_ns": round(link),
        "exposed_ns": exposed,
        "hidden_ns": round(link) - exposed,
        "predicted_ns": figures.predicted_ns,
        "timeline": [
            {"lane": lane, "name": site.name, **place(site.node.span)}
            | {"start_ns": tidy(start), "end_ns": tidy(end)}
            for lane, site, start, end in lanes.intervals
        ],
    }


def _as_held(function: Function) -> list[TensorType]:
    types = [param.type for param in function.body.params]
    try:
        held = held_params(inline(function))
    except ProgramError:  # the report gives the reason
        return types
    layouts = (Layout(tuple(Split(cut.axis, cut.dim) for cut in own.cuts)) for own in held)
    return [replace(type, layout=layout) for type, layout in zip(types, layouts, strict=True)]


class _MeshCloser(Rewriter):
    """Puts the work between collectives back into the meshes of blocks and threads that it uses,
    since the analyses take a mesh for a kernel."""

    def __init__(self, written: Function) -> None:
        super().__init__()
        views = (node.attrs["mesh"].axes for node in written.walk() if node.op is MESH)
        inner = dict.fromkeys(tuple(x for x in axes if inner_axes([x])) for axes in views)
        meshes = map(MeshView, filter(None, inner))
        self.meshes = sorted(meshes, key=lambda mesh: LEVELS.index(mesh.levels[0]))

    def nodes(self, region: Region) -> None:
        end = 0
        for talks, group in itertools.groupby(region.nodes, communicates):
            end += len(nodes := tuple(group))
            every = [] if talks else [*Region((), nodes, ()).walk()]
            splits = (s.axis for node in every for x in node.results for s in x.type.layout.splits)
            used = inner_axes(splits).union(*(node.axes for node in every))
            self.enclosed(nodes, [x for x in self.meshes if used & set(x.axes)], region, end)

    def enclosed(
        self, nodes: Sequence[Node], meshes: Sequence[MeshView], region: Region, end: int
    ) -> None:
        if not meshes:
            for node in nodes:
                self.visit(node)
            return
        kept = [x for node in nodes for x in node.results if region.last_uses.get(x, 0) >= end]
        with self.b.region() as scope:
            self.enclosed(nodes, meshes[1:], region, end)
            body = scope.close(self.lookup(kept))
        self.b.span = nodes[0].span
        mesh = self.b.append(MESH, (), {"mesh": meshes[0]}, [x.type for x in kept], [body])
        self.new.update(zip(kept, mesh.results, strict=True))
