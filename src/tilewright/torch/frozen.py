"""Which weights `freeze` binds, and how a write to one of them is noticed.

PyTorch's version counter misses fused optimizers, batch norm's running statistics, `.data`, NumPy
and inference tensors. So each call also hashes contents: all of a small weight, and an element
of each row and column of a large one. Reading all of that would cost what packing it saves.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import operator
import weakref
from array import array
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilewright.runtime.tensors import span_length
from tilewright.runtime.toolchain import load_library
from tilewright.torch.rules.table import overloads
from tilewright.torch.strides import is_view, readers
from tilewright.torch.translate import example

_SMALL_BYTES = 1 << 16
_VERSION = operator.attrgetter("_version")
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
        self._places, self._has_version, watched = [], [], array("q")
        for weight in weights:
            width, length, address = weight.element_size(), span_length(weight), weight.data_ptr()
            is_large = width * length > _SMALL_BYTES
            self._has_version.append(is_large and not weight.is_inference())
            if is_large:
                self._places.append(places := _diagonal(tuple(weight.shape), weight.stride()))
                watched.extend((address, places.ctypes.data, len(places), width))
            else:
                watched.extend((address, 0, length, width))
        self._watched, self._stamps = watched.tobytes(), self._stamp(weights)
        self.ids, self.was_optimized = {*map(id, weights)}, False
        if weights:
            self._contents = _digest()(self._watched, len(weights))
            _watch_optimizers()
            _SNAPSHOTS.add(self)

    def matches(self, weights: Sequence[Any]) -> bool:
        return (
            not self.was_optimized
            and self._stamps == self._stamp(weights)  # so the addresses are valid
            and self._contents == _digest()(self._watched, len(weights))
        )

    def _stamp(self, weights: Sequence[Any]) -> tuple[list[int], list[int] | None]:
        """A model has hundreds of weights, so no Python runs for each."""
        addresses = [*map(torch.Tensor.data_ptr, weights)]
        try:
            return addresses, [*map(_VERSION, itertools.compress(weights, self._has_version))]
        except RuntimeError:  # an inference tensor has taken the place of another
            return addresses, None


@functools.cache
def _digest() -> Any:
    source = (files(__package__) / "digest.c").read_text("utf-8")
    signature = ctypes.PYFUNCTYPE(ctypes.c_uint64, ctypes.c_char_p, ctypes.c_int64)
    return signature(("tw_digest", load_library(source, ["-O2"])))


@functools.lru_cache(maxsize=256)
def _diagonal(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """The offsets of elements that meet every row and column. Later axes count as columns."""
    rows, columns = shape[0], math.prod(shape[1:])
    steps = np.arange(count := max(rows, columns))  # neighbours in a row share a cache line
    places = steps * rows // count * columns + steps * columns // count
    coordinates = np.unravel_index(places, shape)
    return np.sort(np.dot(strides, coordinates)).astype(np.int64)


@functools.cache
def _watch_optimizers() -> None:
    """A step may change too few elements for a sample to show it."""

    def mark(optimizer: Any, *_: Any) -> None:
        groups = optimizer.param_groups
        stepped = {id(x) for group in groups for x in group["params"] if x.grad is not None}
        for snapshot in [*_SNAPSHOTS]:
            snapshot.was_optimized |= not stepped.isdisjoint(snapshot.ids)

    register_optimizer_step_post_hook(torch.compiler.disable(mark))
