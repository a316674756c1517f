"""Which weights `freeze` binds, and how a write to one of them is noticed.

PyTorch's version counter misses fused optimizers, batch norm's running statistics, `.data`, NumPy
and inference tensors. So each call also compares contents: all of a small weight, and an element
of each row and column of a large one. Reading all of that would cost what packing it saves.
"""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilewright.torch.rules.table import overloads
from tilewright.torch.strides import is_view, readers, span_length
from tilewright.torch.translate import example

_SMALL_BYTES = 1 << 16
_GATHERS = frozenset(overloads("embedding index_select index.Tensor gather"))
_PRODUCTS = frozenset(overloads("mm addmm"))
_SNAPSHOTS: weakref.WeakSet[Snapshot] = weakref.WeakSet()


def weights_to_bind(graph: Any, arguments: Sequence[Any]) -> set[Any]:
    """The parameters and buffers that the graph does not write, and that may gain from a copy.
    A misaligned one would be copied at each call. Nothing is packed for a GPU."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    inputs = graph.find_nodes(op="placeholder")
    if len(inputs) != len(metadata.input_info):  # tokens and subclasses renumber the inputs
        return set()
    kept = (at for at in metadata.static_input_indices if not metadata.input_info[at].mutates_data)
    pairs = zip(inputs, arguments, strict=False)
    misaligned = {node for node, x in pairs if type(x) is torch.nn.Parameter and _is_misaligned(x)}
    return {
        node
        for node in map(inputs.__getitem__, kept)
        if example(node).is_cpu
        and all(isinstance(size, int) for size in example(node).shape)
        and (node in misaligned or any(map(_may_gain, readers(node))))
    }


def _is_misaligned(weight: Any) -> bool:
    return bool(weight.data_ptr() % weight.element_size())


def _may_gain(reader: Any) -> bool:
    """A gather, or a product with a single row, reads a weight as fast where it lies."""
    if reader.target in _PRODUCTS:
        return not statically_known_true(example(reader).shape[0] == 1)
    return not is_view(reader) and reader.target not in _GATHERS


class Snapshot:
    """The state of some weights on the CPU. It keeps none of them alive."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._stamps = [*map(_stamp, weights)]
        self._readers = [*map(_reader, weights)]
        self._contents = [read() for read in self._readers]
        self.ids, self.was_optimized = {*map(id, weights)}, False
        if weights:
            _watch_optimizers()
            _SNAPSHOTS.add(self)

    def matches(self, weights: Sequence[Any]) -> bool:
        return (
            not self.was_optimized
            and self._stamps == [*map(_stamp, weights)]  # so the readers' addresses are valid
            and self._contents == [read() for read in self._readers]
        )


def _stamp(weight: Any) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def _reader(weight: Any) -> Callable[[], bytes]:
    width = weight.element_size()
    size = span_length(weight) * width
    # As numbers, `take` would first copy all of a weight that its file leaves misaligned.
    memory = np.frombuffer((ctypes.c_char * size).from_address(weight.data_ptr()), f"V{width}")
    if size <= _SMALL_BYTES:
        return memory.tobytes
    places = _diagonal(tuple(weight.shape), weight.stride())
    return lambda: memory.take(places).tobytes()


@functools.lru_cache(maxsize=256)
def _diagonal(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """The offsets of elements that meet every row and column. Later axes count as columns."""
    rows, columns = shape[0], math.prod(shape[1:])
    steps = np.arange(count := max(rows, columns))  # neighbours in a row share a cache line
    places = steps * rows // count * columns + steps * columns // count
    coordinates = np.unravel_index(places, shape)
    return np.sort(np.dot(strides, coordinates))


@functools.cache
def _watch_optimizers() -> None:
    """A step may change too few elements for a sample to show it."""

    def mark(optimizer: Any, *_: Any) -> None:
        groups = optimizer.param_groups
        stepped = {id(x) for group in groups for x in group["params"] if x.grad is not None}
        for snapshot in [*_SNAPSHOTS]:
            snapshot.was_optimized |= not stepped.isdisjoint(snapshot.ids)

    register_optimizer_step_post_hook(torch.compiler.disable(mark))
