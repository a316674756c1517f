"""The nodes of a tile program that an address follows from, for whoever loads ahead of the rest."""

from __future__ import annotations

from collections.abc import Container, Iterable

from tilewright.backends.cuda.lowering.tiles import BOX, GLOBAL, LET, RAMP, global_view, renaming
from tilewright.ir import READ_INDEX, REQUIRE, Node, Region, Value
from tilewright.ir.graph import reachable
from tilewright.lower.buffers import Buffer
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.gather import GATHER
from tilewright.ops.generate import FILL
from tilewright.sym import Var


def address_slice(
    roots: Iterable[Node | Var | Value], region: Region, written: Container[Buffer]
) -> set[Node] | None:
    """What the roots need within `region`, with the checks that go on and need no more. None if
    one thread cannot compute that alone, at any time: it needs a carry, or what others hold."""
    nodes = [*region.walk()]
    makers: dict[object, Node] = {x: node for node in nodes for x in node.results}
    makers |= {node.attrs["var"]: node for node in nodes if node.op in (LET, READ_INDEX)}
    carries = {x for each in (region, *(r for n in nodes for r in n.regions)) for x in each.params}

    def needs(item: Node | Var | Value) -> Iterable[Node | Var | Value]:
        if isinstance(item, Node):
            return *item.operands, *item.variables
        return [makers[item]] if item in makers else []

    found = reachable(roots, needs)
    own = {node for node in nodes if node in found}
    if not carries.isdisjoint(found) or not all(_is_local(node, written) for node in own):
        return None
    checks = (node for node in nodes if "goes_on" in node.attrs)
    return own | {x for x in checks if all(v in found or v not in makers for v in x.variables)}


def _is_local(node: Node, written: Container[Buffer]) -> bool:
    if node.op in (GLOBAL, BOX):
        return node.attrs["view"].buffer not in written
    if node.op is GATHER:
        table = global_view(node.operands[0])
        return table is not None and table.buffer not in written
    is_plain = node.op in (FILL, RAMP, LET, READ_INDEX, REQUIRE) or isinstance(node.op, Elementwise)
    return is_plain or (node.op.is_view and renaming(node) is not None)
