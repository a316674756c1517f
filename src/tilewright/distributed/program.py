"""The passes from a traced function to the program of one rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.distributed.chunks import Chunking, chunk_matmuls
from tilewright.distributed.mesh import coordinates, mesh_axes
from tilewright.distributed.options import Devices
from tilewright.distributed.overlap import overlap, write_in_place
from tilewright.distributed.partition import partition
from tilewright.distributed.substitute import RankSubstituter
from tilewright.distributed.traffic import group_bytes, group_size
from tilewright.ir import Builder, Function, Node, Value
from tilewright.ops.collectives import START, Collective
from tilewright.schedule.distribute import distribute
from tilewright.schedule.inline import inline


def passes(devices: Devices) -> dict[str, Callable[[Function], Function]]:
    """Their results are the same on all ranks. `fix_rank` follows them."""

    def on_shards(function: Function) -> Function:
        flat = inline(function)
        axes = set(mesh_axes(flat, devices.count))
        if any(axes & node.attrs.get("shared", set()) for node in flat.body.walk()):
            distribute(flat)  # refuses ranks whose windows overlap
        return partition(flat, devices.params, devices.results)

    return {
        "partition": on_shards,
        "chunk": lambda function: chunk_matmuls(function, devices.chunking or Chunking(1)),
        "write_in_place": write_in_place,
        "overlap": lambda function: overlap(function, hides=bool(devices.chunking)),
    }


def partitioned(function: Function, devices: Devices) -> Function:
    return functools.reduce(lambda before, step: step(before), passes(devices).values(), function)


def fix_rank(function: Function, rank: int) -> Function:
    """Puts one rank's numbers in the place of the device coordinates."""
    variables = sym.free_vars(param.type.extents for param in function.body.params)
    variables = variables.union(*(node.variables for node in function.body.walk()))
    fixer = _Fixer(Builder(), coordinates(variables, rank))
    return replace(function, body=fixer.region(function.body))


class _Fixer(RankSubstituter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is not START:
            return super().rewrite(node, operands)
        attrs, combine = node.attrs, node.attrs["combine"]
        boxes = attrs["held"], node.operands[1].type.extents, attrs["wanted"], attrs["size"]
        mentioned = sym.free_vars(boxes)
        others = sorted(mentioned.difference(coordinates(mentioned, 0)), key=lambda var: var.key)
        own = {
            "collective": Collective(
                attrs["kind"], attrs["axes"], combine and combine.name, *boxes, tuple(others)
            ),
            "values": self.changed(tuple(others)),
            "offsets": self.changed(attrs["offsets"]),
            "sent": self.changed(sym.floordiv(group_bytes(node), group_size(node))),
        }
        return self.b.append(START, operands, own, [self.retype(node.result.type)]).results
