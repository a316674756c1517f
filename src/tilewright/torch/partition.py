"""Cuts an ATen graph into segments that we compile, and the nodes that stay in PyTorch.

Each node that we take joins the earliest segment that it can, so an op that we lack ends a segment
only for what depends on it. Views and constants belong to no segment: each that needs one has a
copy, and a view that PyTorch needs is made by PyTorch, so it aliases what eager's would.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.frontend.dims import EntryDims
from tilewright.torch.releases import segment_starts
from tilewright.torch.rules.random import DRAW
from tilewright.torch.rules.shapes import CONSTANTS
from tilewright.torch.rules.table import overloads
from tilewright.torch.scalars import boxed_floats
from tilewright.torch.strides import dense_order, is_view, readers
from tilewright.torch.translate import Translator, example, tensors_in, tensors_of
from tilewright.torch.types import Declined, SymSizes

_CONSTANTS = frozenset(overloads(CONSTANTS))
COPY = torch.ops.aten.copy_.default
"""At the end of a graph, it gives an input its new value."""


@dataclass
class Partition:
    stage: str
    """One of "inference", "forward" or "backward"."""
    segments: dict[Any, int] = field(default_factory=dict)
    """The segment of each node that we compute."""
    floating: set[Any] = field(default_factory=set)
    """The views and constants that we can compute."""
    sizes: set[Any] = field(default_factory=set)
    """The integers that a segment can work out from the shapes of the graph's inputs."""
    left: dict[Any, str] = field(default_factory=dict)
    """Why each op stays in PyTorch."""
    ready: dict[Any, int] = field(default_factory=dict)
    """How many segments must have run before PyTorch has, or can compute, each node."""
    writes: dict[Any, Any] = field(default_factory=dict)
    """The nodes that their segment computes in the memory of an input, and that input."""
    spans: set[Any] = field(default_factory=set)
    """The inputs with gaps or repeats that segments read where they lie."""


def partition(graph: Any, stage: str = "inference") -> Partition:
    parts, probe = Partition(stage), _Probe(graph)
    if stage != "backward":  # whose inputs' strides no guard checks
        parts.spans = {*filter(probe.has_known_gaps, graph.find_nodes(op="placeholder"))}
    copies = graph.find_nodes(op="call_function", target=COPY)
    copied = {node.args[1] for node in copies}
    usable: dict[Any, int] = {}  # the first segment that can read each node
    starts = segment_starts(graph) if stage == "backward" else set()
    boxed = boxed_floats(graph)
    last_effect = earliest = 0
    for node in graph.nodes:
        if node in starts:
            earliest = max(parts.ready.values())
        inputs = node.all_input_nodes
        if node.target is operator.getitem:
            (whole,) = inputs
            usable[node], parts.ready[node] = usable[whole], parts.ready[whole]
            if whole in parts.segments:
                parts.segments[node] = parts.segments[whole]
            elif whole in parts.floating:
                parts.floating.add(node)
            continue
        usable[node] = parts.ready[node] = max((parts.ready[x] for x in inputs), default=0)
        if node.op != "call_function":
            continue
        if _writes_input(node):  # after everything that reads the old value
            usable[node] = parts.ready[node] = last_effect = max(parts.ready.values())
            continue
        if probe.is_known_size(example(node)):
            usable[node] = 0
            parts.sizes.add(node)
            continue
        reason = probe.refusal(node) if tensors_in(example(node)) else "its result is no tensor"
        if reason or node in boxed:
            if tensors_of(node) and not (node in boxed or _is_bookkeeping(node)):
                parts.left[node] = reason
            if _has_effect(node):
                usable[node] = parts.ready[node] = last_effect = max(last_effect, usable[node])
            continue
        usable[node] = max((usable[x] for x in inputs), default=0)
        is_constant = node.target in _CONSTANTS and not tensors_in([*map(example, inputs)])
        if (is_view(node) or is_constant) and node not in copied:
            parts.floating.add(node)
        else:
            usable[node] = probe.first_on_its_device(node, max(earliest, usable[node]))
            parts.segments[node], parts.ready[node] = usable[node], usable[node] + 1
    for copy in copies if not probe.reads_strides else ():
        if _may_write_early(parts, copy):
            parts.writes[copy.args[1]] = copy.args[0]
    return parts


def _writes_input(node: Any) -> bool:
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.is_mutable and getattr(node.args[0], "op", "") == "placeholder")


def _may_write_early(parts: Partition, copy: Any) -> bool:
    """Whether the segment that computes an input's new value may overwrite the old one."""
    target, new = copy.args[:2]
    if new not in parts.segments or new in parts.writes or target.op != "placeholder":
        return False
    if example(new).dtype != example(target).dtype or example(new).device != example(target).device:
        return False
    # Without gradients, an output that is a view of the new value is meant to alias the input.
    if parts.stage != "inference" and any(reader.op == "output" for reader in readers(new)):
        return False
    return all(
        parts.segments.get(reader, parts.ready[reader]) <= parts.segments[new]
        for reader in readers(target)
        if reader is not copy and reader.op != "output" and reader not in parts.sizes
    )


def is_random(node: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _has_effect(node: Any) -> bool:
    return is_random(node) or bool(node.is_impure())


def _is_bookkeeping(node: Any) -> bool:
    """It reads a size, checks something, or draws a seed."""
    if any(user.target is DRAW for user in node.users):
        return True
    return str(node.target).startswith(("aten.sym_", "aten._assert_", "aten.is_"))


def symbol_sources(graph: Any) -> dict[Any, tuple[Any, int | None]]:
    """For each symbol, the first node that is it, or else has it as the size of this axis."""
    sources: dict[Any, tuple[Any, int | None]] = {}
    for node in graph.nodes:
        value = example(node)
        sizes = [*enumerate(value.shape)] if isinstance(value, torch.Tensor) else [(None, value)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                sources.setdefault(size.node.expr, (node, dim))
    return sources


class _Probe:
    """Tries each node by itself."""

    def __init__(self, graph: Any) -> None:
        self.inputs = {
            symbol
            for symbol, (node, _) in symbol_sources(graph).items()
            if node.op == "placeholder"
        }
        self.reads_strides = any("as_strided" in str(node.target) for node in graph.nodes)
        self.segment_devices: dict[int, Any] = {}

    def is_known_size(self, value: Any) -> bool:
        if not isinstance(value, torch.SymInt):
            return False
        sizes = SymSizes(EntryDims({}).lookup)
        try:
            sizes.size(value)
        except Declined:
            return False
        return sizes.symbols.keys() <= self.inputs

    def has_known_gaps(self, node: Any) -> bool:
        tensor = example(node)
        if not isinstance(tensor, torch.Tensor) or tensor.is_nested:
            return False
        if tensor.layout is not torch.strided or dense_order(tensor) is not None:
            return False
        return all(isinstance(n, int) or self.is_known_size(n) for n in tensor.stride())

    def refusal(self, node: Any) -> str:
        translator = Translator(SymSizes(EntryDims({}).lookup))
        try:
            translator.translate(node)
        except Declined as reason:
            return str(reason)
        if not translator.sizes.symbols.keys() <= self.inputs:
            return "one of its sizes depends on the data"
        results = tensors_in(example(node))
        places = {x.device for x in tensors_of(node)}
        if len(places) > 1 or results[0].device.type not in ("cpu", "cuda"):
            return f"its tensors are on {' and '.join(sorted(map(str, places)))}"
        if self.reads_strides and not is_view(node) and None in map(dense_order, results):
            return "its result has gaps that `as_strided` may read"
        return ""

    def first_on_its_device(self, node: Any, segment: int) -> int:
        device = tensors_in(example(node))[0].device
        while self.segment_devices.setdefault(segment, device) != device:
            segment += 1
        return segment
