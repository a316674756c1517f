"""A segment as a function of PyTorch's tensors."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.driver.compile import compile
from tilewright.ranks.tensors import overlap
from tilewright.runtime.arrays import Repeat
from tilewright.runtime.call import CachedCall, Runnable
from tilewright.runtime.tensors import TENSORS, allocator, numpy_dtype, repeater, span_length
from tilewright.torch.frozen import Snapshot
from tilewright.torch.segment import Segment, Write
from tilewright.torch.strides import inverse, order_of
from tilewright.torch.translate import example

_PLAIN = {torch.Tensor, torch.nn.Parameter}


@dataclass
class _Binding:
    function: Any
    snapshot: Snapshot
    watchers: list[Any]
    latest: CachedCall | None = None
    shortcut: tuple[tuple[int, ...], list[Any], Repeat] | None = None
    """For sizes that came twice in a row: the symbols' values, their tensors, and a call that takes
    and gives tensors as PyTorch lays them out."""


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
            if node not in frozen and (cross := _crossing(example(node), node in segment.spans))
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
        weights = [*map(args.__getitem__, self._frozen)]
        binding = self._bindings.get(key := tuple(map(id, weights)))
        if binding is None or (weights and not binding.snapshot.matches(weights)):
            binding = self._bindings[key] = self._bind(key, weights)
        if binding.shortcut:
            sizes, empties, repeat = binding.shortcut
            if sizes == args[len(self._segment.inputs) :] and (
                results := repeat([*map(args.__getitem__, self._open), *empties])
            ):
                return results
        return self._run(binding, args)

    def _run(self, binding: _Binding, args: tuple[Any, ...]) -> Sequence[Any]:
        stored = [*args]
        for at in self._donated:  # AOTAutograd counts the write, where autograd is to see it
            stored[at] = stored[at].data
        for at, cross in self._crossings.items():
            stored[at] = cross(stored[at])
        for at in self._donated_spans:
            for other in self._donated:
                if other != at and overlap(stored[at], stored[other]):  # interleaved views
                    stored[at] = stored[at].clone()
        arrays = [*map(stored.__getitem__, self._open)]
        for size in args[len(self._segment.inputs) :]:
            arrays.append(torch.empty((size, 0), dtype=torch.uint8, device=self._segment.device))
        results = [*binding.function(*arrays)]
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
        if not late and isinstance(binding.function, Runnable):
            self._make_shortcut(binding, args, arrays, results)
        return results

    def _make_shortcut(
        self, binding: _Binding, args: tuple[Any, ...], arrays: list[Any], results: list[Any]
    ) -> None:
        """A tensor has the address of the array that it crosses as."""
        previous, cached = binding.latest, binding.function.cached_call(arrays)
        binding.latest, empties = cached, arrays[len(self._open) :]
        if cached is not previous or cached is None:
            return
        given = [*map(args.__getitem__, self._open), *empties]
        if _PLAIN.issuperset(map(type, given)):
            makers = [allocator((*x.shape,), numpy_dtype(x.dtype), x.stride()) for x in results]
            for write in self._segment.writes:
                makers[write.result] = self._open.index(write.input)
            sizes = args[len(self._segment.inputs) :]
            binding.shortcut = sizes, empties, repeater(given, cached.run, makers)

    def _write_late(
        self, late: Sequence[Write], args: Sequence[Any], stored: list[Any], results: list[Any]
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

    def _bind(self, key: tuple[int, ...], weights: Sequence[Any]) -> _Binding:
        segment, options = self._segment, dict(self._options)
        if segment.device.type == "cuda":
            options.setdefault("target", "cuda")
        elif not options.get("simulate"):
            options.setdefault("threads", torch.get_num_threads())
        options["weights"] = {}
        for node, weight in zip(
            map(segment.inputs.__getitem__, self._frozen), weights, strict=True
        ):
            cross = _crossing(example(node), node in segment.spans)
            options["weights"][node.name] = cross(weight) if cross else weight
        options["donate"] = [segment.inputs[at].name for at in self._donated]
        bindings = self._bindings
        watchers = [weakref.ref(weight, lambda _: bindings.pop(key, None)) for weight in weights]
        build = options.pop("report").compile if "report" in options else compile
        function = build(segment, **options)  # first, since it refuses a weight with no memory
        return _Binding(function, Snapshot(weights), watchers)
