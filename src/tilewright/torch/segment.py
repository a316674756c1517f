"""One segment of a graph: a program to the compiler, and a function of tensors to PyTorch."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.driver.compile import compile
from tilewright.frontend.dims import EntryDims
from tilewright.frontend.imported import Imported
from tilewright.ir import DType, Function, TensorType, Value
from tilewright.ops import views
from tilewright.ranks.tensors import overlap
from tilewright.runtime.tensors import TENSORS
from tilewright.schedule.narrow import narrow
from tilewright.schedule.reshapes import merge_rows
from tilewright.torch.frozen import Snapshot
from tilewright.torch.partition import Partition
from tilewright.torch.reinplace import put_back
from tilewright.torch.strides import dense_order, inverse, order_of, span_length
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


class _Write(NamedTuple):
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
        self.writes: list[_Write] = []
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
                self.writes.append(_Write(at, translator.sources.index(target), is_donated))
        axes = {size for _, value in translator.params for size in value.type.shape}
        self.inputs = translator.sources
        self.symbols = [s for s, var in translator.sizes.symbols.items() if var not in axes]
        for symbol in self.symbols:
            shape = (translator.sizes.symbols[symbol], 0)
            translator.parameter(f"size.{symbol}", TensorType.whole(DType.u8, shape))
        function = translator.function(self.name, results, returns_tuple=True, dims=dims.open)
        return narrow(merge_rows(function) if self._has_gradients else function)


class _Binding(NamedTuple):
    function: Any
    snapshot: Snapshot
    watchers: list[Any]


def _crossing(tensor: Any, is_span: bool) -> Callable[[Any], Any] | None:
    """What makes a row-major array of a tensor that is laid out as this fake one."""
    if not is_span:
        order = order_of(tensor)
        return operator.methodcaller("permute", order) if order else None
    if isinstance(length := span_length(tensor), int):
        return operator.methodcaller("as_strided", (length,), (1,))
    return lambda x: x.as_strided((span_length(x),), (1,))


class SegmentRunner:
    """Compiles a segment at its first call. `frozen` are the inputs that are bound as weights.

    Modules of one class share a graph, so each set of weights has a binding, until one of them is
    freed. A weight that has been written since is bound again.
    """

    def __init__(self, segment: Segment, frozen: Collection[Any], options: Mapping[str, Any]):
        self.__name__ = segment.name
        self._segment, self._options = segment, options
        self._frozen = [at for at, node in enumerate(segment.inputs) if node in frozen]
        self._open = [at for at, node in enumerate(segment.inputs) if node not in frozen]
        self._crossings = {
            at: cross
            for at, node in enumerate(segment.inputs)
            if (cross := _crossing(example(node), node in segment.spans))
        }
        self._restorations = [
            (at, inverse(order))
            for at, node in enumerate(segment.outputs)
            if at >= len(segment.writes) and (order := order_of(example(node)))
        ]
        self._donated = [write.input for write in segment.writes if write.is_donated]
        self._donated_spans = [at for at in self._donated if segment.inputs[at] in segment.spans]
        self._bindings: dict[tuple[int, ...], _Binding] = {}

    def __call__(self, *args: Any) -> Sequence[Any]:
        stored = [*args]
        for at in self._donated:  # AOTAutograd counts the write, where autograd is to see it
            stored[at] = stored[at].data
        for at, cross in self._crossings.items():
            stored[at] = cross(stored[at])
        for at in self._donated_spans:
            for other in self._donated:
                if other != at and overlap(stored[at], stored[other]):  # interleaved views
                    stored[at] = stored[at].clone()
        arrays = [stored[at] for at in self._open] if self._frozen else stored[: len(self._open)]
        for size in args[len(self._segment.inputs) :]:
            arrays.append(torch.empty((size, 0), dtype=torch.uint8, device=self._segment.device))
        results = [*self._function(args, stored)(*arrays)]
        if not isinstance(results[0], torch.Tensor):  # the program was given no tensor
            results = [TENSORS.wrap(x).to(self._segment.device) for x in results]
        late = []
        for write in self._segment.writes:
            new, donor = results[write.result], stored[write.input]
            is_span = write.input in self._donated_spans
            if new is not donor or (is_span and new.data_ptr() != args[write.input].data_ptr()):
                late.append(write)
            else:
                results[write.result] = args[write.input]
        if late:
            self._write_late(late, args, stored, results)
        for at, order in self._restorations:
            results[at] = results[at].permute(order).detach()
        return results

    def _function(self, args: Sequence[Any], stored: list[Any]) -> Any:
        if not self._frozen and self._bindings:
            return self._bindings[()].function
        weights = [args[at] for at in self._frozen]
        key = tuple(map(id, weights))
        binding = self._bindings.get(key)
        if binding is None or not binding.snapshot.matches(weights):
            binding = self._bindings[key] = self._bind(key, stored, weights)
        return binding.function

    def _write_late(
        self, late: Sequence[_Write], args: Sequence[Any], stored: list[Any], results: list[Any]
    ) -> None:
        """Copies the new values that the program left anywhere but in their inputs, whose memory
        may then hold other results."""
        taken = {id(stored[write.input]) for write in late}
        results[:] = [x.clone() if id(x) in taken else x for x in results]
        for at, input, is_donated in late:
            new, target = results[at], args[input].data
            if input in self._donated_spans:
                new = new.as_strided(target.shape, target.stride())
            elif is_donated and input in self._crossings:
                target = self._crossings[input](target)
            target.copy_(new)
            results[at] = args[input]

    def _bind(self, key: tuple[int, ...], stored: list[Any], weights: Sequence[Any]) -> _Binding:
        segment, options = self._segment, dict(self._options)
        if segment.device.type == "cuda":
            options.setdefault("target", "cuda")
        elif not options.get("simulate"):
            options.setdefault("threads", torch.get_num_threads())
        options["weights"] = {segment.inputs[at].name: stored[at] for at in self._frozen}
        options["donate"] = [segment.inputs[at].name for at in self._donated]
        bindings = self._bindings
        watchers = [weakref.ref(weight, lambda _: bindings.pop(key, None)) for weight in weights]
        build = options.pop("report").compile if "report" in options else compile
        function = build(segment, **options)  # first, since it refuses a weight with no memory
        return _Binding(function, Snapshot(weights), watchers)
