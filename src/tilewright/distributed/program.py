"""The passes from a traced function to the host program of each device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tilewright.distributed.chunks import Chunking, chunk_matmuls
from tilewright.distributed.mesh import inner_axes, mesh_axes
from tilewright.distributed.outline import outline
from tilewright.distributed.overlap import overlap, write_in_place
from tilewright.distributed.partition import Deliver, as_placed, partition
from tilewright.distributed.shards import Sharding
from tilewright.ir import MESH, Function
from tilewright.layout import MeshAxis, MeshView
from tilewright.schedule.distribute import distribute
from tilewright.schedule.inline import inline

PASS_NAMES = ("partition", "chunk", "write_in_place", "overlap", "outline")


class DeviceProgram(NamedTuple):
    """The same on every rank."""

    function: Function
    """As written: its shapes are global."""
    host: Function
    devices: int
    axes: tuple[MeshAxis, ...]
    meshes: tuple[MeshView, ...]
    """Those inside a device."""
    params: tuple[Sharding, ...]
    results: tuple[Sharding, ...]


def build(
    function: Function,
    count: int,
    chunking: Chunking | None,
    given: Mapping[int, Sharding] | None = None,
    deliver: Deliver = as_placed,
    observe: Callable[[str, Function], None] = lambda name, function: None,
) -> DeviceProgram:
    """With no `chunking`, nothing is done while a collective is under way."""
    flat = inline(function)
    axes = mesh_axes(flat, count)
    if any(set(axes) & node.attrs.get("shared", set()) for node in flat.body.walk()):
        distribute(flat)  # refuses ranks whose windows overlap
    host, params, results = partition(flat, given, deliver)
    steps: tuple[Callable[[Function], Function], ...] = (
        lambda host: host,
        lambda host: chunk_matmuls(host, chunking or Chunking(1)),
        write_in_place,
        lambda host: overlap(host, hides=chunking is not None),
        outline,
    )
    for name, step in zip(PASS_NAMES, steps, strict=True):
        host = step(host)
        observe(name, host)
    views = (node.attrs["mesh"].axes for node in flat.body.walk() if node.op is MESH)
    inner = (tuple(axis for axis in own if inner_axes([axis])) for own in views)
    meshes = tuple(map(MeshView, filter(None, dict.fromkeys(inner))))
    placed = (cut.axis for own in params for cut in own.cuts)
    partial = (axis for own in params for axis in own.partial)
    every = tuple(dict.fromkeys((*axes, *placed, *partial)))
    return DeviceProgram(function, host, count, every, meshes, params, results)
