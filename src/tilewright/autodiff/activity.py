"""Which values have a gradient: the floats on a path from a chosen argument to a result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tilewright.ir import LOOP, Node, Region, Value
from tilewright.ir.graph import reachable
from tilewright.ops import elementwise as ew
from tilewright.ops.bits import BITCAST
from tilewright.ops.stop_gradient import STOP_GRADIENT

CONSTANT = (STOP_GRADIENT, BITCAST, ew.SIGN, ew.CEIL, ew.FLOOR, ew.ROUND, ew.TRUNC)
"""No gradient flows through them."""


class Activity(NamedTuple):
    values: Collection[Value]
    first_writes: Collection[Node] = ()
    """The inserts that replace nothing that has a gradient."""


def active_values(
    body: Region,
    wrt: Collection[Value],
    results: Collection[Value],
    stopped: Collection[Value] = (),
) -> set[Value]:
    onwards: dict[Value, list[Value]] = defaultdict(list)
    backwards: dict[Value, list[Value]] = defaultdict(list)
    for node in body.walk():
        for source, target in _flows(node):
            if source.type.dtype.is_float and target.type.dtype.is_float and target not in stopped:
                onwards[source].append(target)
                backwards[target].append(source)
    return reachable(wrt, onwards.__getitem__) & reachable(results, backwards.__getitem__)


def _flows(node: Node) -> Iterator[tuple[Value, Value]]:
    for region in node.regions:
        yield from zip(node.operands, region.params, strict=True)
        yield from zip(region.results, node.results, strict=True)
        if node.op is LOOP:
            yield from zip(region.results, region.params, strict=True)
            yield from zip(node.operands, node.results, strict=True)
    retypes = node.op is ew.REINTERPRET and node.operands[0].type.dtype != node.result.type.dtype
    if not (node.regions or retypes or node.op in CONSTANT):
        yield from ((x, result) for x in node.operands for result in node.results)
