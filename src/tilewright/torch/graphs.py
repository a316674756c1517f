"""Replaces the nodes that we can compute with calls of compiled segments."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from tilewright.ir.graph import reachable
from tilewright.torch.eager_writes import write_in_place
from tilewright.torch.partition import COPY, Partition, symbol_sources
from tilewright.torch.runner import SegmentRunner
from tilewright.torch.segment import Segment
from tilewright.torch.translate import example

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten._unsafe_view.default)


def with_segments(
    module: Any, parts: Partition, frozen: Collection[Any], options: Mapping[str, Any]
) -> Any:
    """A module that does what `module` does. `frozen` are the nodes to bind as weights, and
    `options` are those of `compile`."""
    nodes = [*module.graph.nodes]
    on_demand = parts.floating | parts.sizes
    outside = _with_inputs(set(nodes) - on_demand - parts.segments.keys(), on_demand)
    wanted = {x for node in outside for x in node.all_input_nodes}
    stages, members = defaultdict(list), defaultdict(list)
    for node in nodes[:-1]:
        if node in outside:
            stages[parts.ready[node]].append(node)
        elif node in parts.segments:
            members[parts.segments[node]].append(node)
    insides = {at: _with_inputs(own, parts.floating) for at, own in members.items()}
    for inside in insides.values():
        wanted |= {x for node in inside for x in node.all_input_nodes} - inside

    graph, symbols = torch.fx.Graph(), symbol_sources(module.graph)
    new: dict[Any, Any] = {}
    for at in range(max(parts.ready.values()) + 1):
        for node in stages[at]:
            if node.target is COPY and parts.writes.get(node.args[1]) is node.args[0]:
                new[node] = new[node.args[0]]
                continue
            new[node] = graph.node_copy(node, new.__getitem__)
            if node.target in _VIEWS:  # we close the gaps that a few of eager's results have
                new[node].target = _aten.reshape.default
        if outputs := [node for node in members[at] if node in wanted]:
            ordered = [node for node in nodes if node in insides[at]]
            segment = Segment(f"segment{at}", ordered, outputs, parts)
            args = [new[node] for node in segment.inputs]
            for x, dim in map(symbols.__getitem__, segment.symbols):
                args.append(new[x] if dim is None else graph.call_method("size", (new[x], dim)))
            runner = SegmentRunner(segment, frozen, options)
            results = graph.call_function(runner, tuple(args), name=segment.name)
            for position, node in enumerate(segment.outputs):
                new[node] = graph.call_function(operator.getitem, (results, position))
                new[node].meta["val"] = example(node)
    graph.node_copy(nodes[-1], new.__getitem__)
    write_in_place(graph)
    return torch.fx.GraphModule(module, graph)


def _with_inputs(nodes: Iterable[Any], among: set[Any]) -> set[Any]:
    """These nodes, and those of `among` that they need."""
    return reachable(nodes, lambda node: among.intersection(node.all_input_nodes))
