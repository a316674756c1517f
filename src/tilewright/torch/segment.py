"""One segment of a graph, as a program."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tilewright.frontend.dims import EntryDims
from tilewright.frontend.imported import Imported
from tilewright.ir import DType, Function, TensorType, Value
from tilewright.ops import views
from tilewright.runtime.tensors import span_length
from tilewright.schedule.narrow import narrow
from tilewright.schedule.reshapes import merge_rows
from tilewright.torch.partition import Partition
from tilewright.torch.reinplace import put_back
from tilewright.torch.strides import dense_order, inverse, order_of
from tilewright.torch.translate import Translator, example, tensors_in
from tilewright.torch.types import SymSizes


class _Oriented(Translator):
    """Takes each tensor as it lies: with its axes in that order, or as its span."""

    def __init__(self, sizes: SymSizes, spans: Collection[Any]) -> None:
        super().__init__(sizes)
        self.spans = spans
        self.latest: dict[Any, Any] = {}

    def take(self, node: Any) -> Any:
        if node in self.spans:
            return self.take_span(node)
        order = order_of(example(node))
        if order is None:
            return super().take(node)
        stored = self.parameter(node.name, self.sizes.type(example(node)).taking(order))
        return views.permute(self.b, stored, inverse(order))

    def take_span(self, node: Any) -> Value:
        type, strides = self.sizes.type(example(node)), example(node).stride()
        steps = tuple(map(self.sizes.size, strides))
        shape = tuple(1 if step == 0 else n for n, step in zip(type.shape, steps, strict=True))
        length = self.sizes.size(span_length(example(node)))
        span = self.parameter(node.name, TensorType.whole(type.dtype, [length]))
        distinct = self.b.emit(views.STRIDED, span, shape=shape, strides=steps)
        return views.expand(self.b, distinct, type)

    def store(self, input: Any, node: Any) -> Value | None:
        """The span of `input` with `node` in its place, if that is an update of its latest value.
        Later nodes read it there."""
        old, new = self.latest.get(input, self.values[input]), self.values[node]
        span = put_back(self.b, old, new) if isinstance(new, Value) else None
        if span:
            self.values[node] = self.b.emit(views.STRIDED, span, **old.node.attrs)
            self.latest[input] = self.values[node]
        return span


class Write(NamedTuple):
    """A result that is the new value of an input, by their positions."""

    result: int
    input: int
    is_donated: bool
    """If so, the result crosses as the input does."""


class Segment(Imported):
    """Its parameters are those of `inputs`, then an empty tensor for each of `symbols`, whose
    size tells the program the symbol's value."""

    def __init__(
        self, name: str, nodes: Sequence[Any], outputs: Sequence[Any], parts: Partition
    ) -> None:
        self.name, self._nodes, self.spans, targets = name, nodes, parts.spans, parts.writes
        self._has_gradients = parts.stage != "inference"
        # A donated parameter goes to the first result of its type.
        self.outputs = sorted(outputs, key=lambda node: node not in targets)
        self._targets = {node: targets[node] for node in self.outputs if node in targets}
        self.device = tensors_in(example(outputs[0]))[0].device
        self.inputs: list[Any] = []
        self.symbols: list[Any] = []
        self.writes: list[Write] = []
        self._open = self._translate(EntryDims({}))

    def build(self, dims: EntryDims) -> Function:
        return self._translate(dims) if dims.given else self._open

    def _translate(self, dims: EntryDims) -> Function:
        translator = _Oriented(SymSizes(dims.lookup), self.spans)
        versions = {}  # of each written span, by the nodes that lead to its new value
        for node, target in self._targets.items():
            translator.operand(target)
            while target in self.spans and node in self._nodes and node.all_input_nodes:
                versions[node], node = target, node.all_input_nodes[0]
        spans = {}
        for node in self._nodes:
            translator.translate(node)
            if node in versions and (span := translator.store(versions[node], node)):
                spans[versions[node], node] = span
        results, self.writes = [], []
        for at, node in enumerate(self.outputs):
            value, target = translator.values[node], self._targets.get(node)
            order = order_of(example(target or node))
            ordered = views.permute(translator.b, value, order) if order else value
            results.append(spans.get((target, node), ordered))
            if target:
                is_donated = (target, node) in spans or dense_order(example(target)) is not None
                self.writes.append(Write(at, translator.sources.index(target), is_donated))
        axes = {size for _, value in translator.params for size in value.type.shape}
        self.inputs = translator.sources
        self.symbols = [s for s, var in translator.sizes.symbols.items() if var not in axes]
        for symbol in self.symbols:
            shape = (translator.sizes.symbols[symbol], 0)
            translator.parameter(f"size.{symbol}", TensorType.whole(DType.u8, shape))
        function = translator.function(self.name, results, returns_tuple=True, dims=dims.open)
        return narrow(merge_rows(function) if self._has_gradients else function)
