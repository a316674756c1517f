"""Whole arrays, to a GPU and from it."""

from __future__ import annotations

from typing import Any

from tilewright.backends.cuda.runtime.api import LEGACY_STREAM
from tilewright.backends.cuda.runtime.arrays import DeviceArray, kind_of, view_of
from tilewright.backends.cuda.runtime.device import Device, device
from tilewright.backends.cuda.runtime.stream import Stream
from tilewright.lazy import Array
from tilewright.runtime import memory


def to_device(array: Array, device: Device) -> DeviceArray:
    dense = array if memory.is_dense(array) else memory.dense_copy(array)
    copy = DeviceArray(device, dense.shape, dense.dtype, LEGACY_STREAM)
    with Stream(device, LEGACY_STREAM) as stream:
        stream.write(copy.address, dense)
    return copy


def to_host(value: Any, label: str) -> Any:
    """A NumPy copy of an array on a GPU. Any other value comes back as it is."""
    kind = kind_of(value)
    if kind is None:
        return value
    with Stream(device(kind.ordinal(value)), kind.stream(value) or LEGACY_STREAM, kind) as stream:
        view = view_of(kind, value, stream.handle, label)
        array = memory.allocate(view.shape, view.dtype)
        stream.download((view if view.is_dense else stream.dense_copy(view)).address, array)
    return array
