"""DLPack capsules of arrays on a GPU, read and made."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright.ir import DType
from tilewright.runtime.dlpack import contents

CUDA = 2
DEVICES = (CUDA, 13)
"""DLPack's numbers for device memory and for managed memory."""
NO_WAIT = -1
"""The stream of a consumer that asks for no synchronization."""

_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_SPECIAL = {6: DType.bool, 10: DType.fp8e4m3, 12: DType.fp8e5m2, 14: DType.f8e8m0}
_CODES = {
    **{f"{family}{bits}": code for code, family in _FAMILIES.items() for bits in (8, 16, 32, 64)},
    **{dtype.numpy_name: code for code, dtype in _SPECIAL.items()},
}
_READ_ONLY_OR_COPIED = 0b11


def describe(producer: Any, stream: int) -> tuple[int, Any, Any, Any, Any, bool]:
    """The fields of a `DeviceView`. The producer makes the array ready for work on the stream."""
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = producer.__dlpack__(stream=stream)
    tensor, flags = contents(capsule)
    if (tensor.bits, tensor.lanes) == (4, 2):  # a pair of 4-bit numbers is the byte that holds it
        tensor.code, tensor.bits, tensor.lanes = _CODES["uint8"], 8, 1
    if tensor.lanes != 1 or tensor.code not in _CODES.values():
        raise ValueError(f"its DLPack type is code {tensor.code}, with a width of {tensor.lanes}")
    if tensor.code in _SPECIAL:
        dtype = _SPECIAL[tensor.code].numpy
    else:
        name = f"{_FAMILIES[tensor.code]}{tensor.bits}"
        dtype = DType.bf16.numpy if name == "bfloat16" else np.dtype(name)
    shape = tuple(tensor.shape[: tensor.ndim])
    dense = [math.prod(shape[at + 1 :]) for at in range(tensor.ndim)]
    steps = tensor.strides[: tensor.ndim] if tensor.strides else dense
    strides = tuple(step * dtype.itemsize for step in steps)
    address = (tensor.data or 0) + tensor.byte_offset
    return address, shape, strides, dtype, capsule, not flags & _READ_ONLY_OR_COPIED


def can_describe(dtype: Any) -> bool:
    return dtype.name in _CODES


def capsule_of(outline: Any, dtype: Any, ordinal: int, max_version: Any) -> Any:
    """NumPy makes the capsule and manages its life. Only the device and the type are changed."""
    if not can_describe(dtype):
        raise BufferError(f"DLPack has no type for {dtype.name}, one to a byte")
    capsule = outline.__dlpack__(**({"max_version": max_version} if max_version else {}))
    tensor, _ = contents(capsule)
    tensor.device[:], tensor.code = (CUDA, ordinal), _CODES[dtype.name]
    return capsule
