"""Chooses what each trip of a loop keeps for the reverse pass. All else is computed again.

What follows from the loop's variable and from tensors that do not change costs no memory. Between
the carried tensors and the values that the reverse pass reads, a minimum cut finds the fewest bytes
to keep. So a tensor that is carried and read by windows is never copied whole: the windows are.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tilewright.ir import READ_INDEX, Function, Node, Region, Value
from tilewright.ir.graph import reachable
from tilewright.sym import Var

_Item: TypeAlias = Value | Var | Node


class Plan(NamedTuple):
    kept: set[Value]
    recomputed: set[Node]


def _within(nodes: Iterable[Node]) -> list[Node]:
    return [*Function("", (), Region((), tuple(nodes), ())).walk()]


def plan(
    forward: Sequence[Node],
    backward: Region,
    sources: Collection[Value],
    cost: Callable[[Value], int],
) -> Plan:
    """`sources` can only be kept. Any other value from outside `forward` is there for free."""
    needs: dict[_Item, list[_Item]] = defaultdict(list)
    for node in forward:
        inside = _within([node])
        needs[node] += [*node.inputs, *(var for each in inside for var in each.variables)]
        reads = [] if node.regions else [x.attrs["var"] for x in inside if x.op is READ_INDEX]
        needs.update({made: [node] for made in (*node.results, *reads)})
    wanted: list[_Item] = [*backward.captures]
    wanted += (var for node in _within(backward.nodes) for var in node.variables)
    items = reachable(wanted, needs.__getitem__)
    wanted += (item for item in items if isinstance(item, Var))  # a kept value's extents
    order = [*sources, *(x for node in forward for x in (node, *node.results))]
    order += sorted((item for item in items if isinstance(item, Var)), key=lambda var: var.key)
    graph = _Network()
    for item in (item for item in order if item in items):
        graph.link((item, 0), (item, 1), cost(item) if isinstance(item, Value) else math.inf)
        for earlier in needs[item]:
            graph.link((earlier, 1), (item, 0), math.inf)
        if item in sources:
            graph.link("source", (item, 0), math.inf)
    for item in wanted:
        graph.link((item, 1), "sink", math.inf)
    after = graph.sink_side()
    kept = {x for x in items if isinstance(x, Value) and (x, 1) in after and (x, 0) not in after}
    used = reachable(wanted, lambda item: () if item in kept else needs[item])
    return Plan(kept & used, {item for item in used if isinstance(item, Node)})


class _Network:
    """A maximum flow, by shortest augmenting paths."""

    def __init__(self) -> None:
        self.room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def link(self, start: Hashable, end: Hashable, capacity: float) -> None:
        self.room[start][end] = capacity
        self.room[end].setdefault(start, 0)

    def sink_side(self) -> set[Hashable]:
        """That of the minimum cut which lies nearest to the sink."""
        room = self.room
        while path := self._path():
            flow = min(room[start][end] for start, end in path)
            for start, end in path:
                room[start][end] -= flow
                room[end][start] += flow
        return reachable(["sink"], lambda end: [x for x in room[end] if room[x][end] > 0])

    def _path(self) -> list[tuple[Hashable, Hashable]]:
        came: dict[Hashable, Hashable] = {"source": None}
        pending = deque[Hashable](["source"])
        while pending and "sink" not in came:
            for end, left in self.room[start := pending.popleft()].items():
                if left > 0 and end not in came:
                    came[end] = start
                    pending.append(end)
        path: list[tuple[Hashable, Hashable]] = []
        end = "sink"
        while came.get(end) is not None:
            path.append((came[end], end))
            end = came[end]
        return path
