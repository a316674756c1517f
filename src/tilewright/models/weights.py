"""A checkpoint's tensors as a program's weights: converted, joined and stacked."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from tilewright.driver.compile import compile
from tilewright.errors import ArgumentError
from tilewright.ir import DType
from tilewright.lazy import Array, np
from tilewright.models.checkpoint import Checkpoint, Stored, library
from tilewright.models.formats import FORMATS
from tilewright.models.layers.basic import rounding
from tilewright.models.layers.decoder import rotaries
from tilewright.models.storage import FLOATS, Source, Storage

_LARGEST_FP8 = 448


def assemble(checkpoint: Checkpoint, sources: Mapping[str, Source]) -> dict[str, Array]:
    for name, shape in (tensor for source in sources.values() for tensor in source.tensors):
        found = checkpoint.tensors.get(name)
        if found is None or found.shape != shape:
            has = f"has the shape {found.shape} for" if found else "has no floats named"
            raise ArgumentError(
                f"{checkpoint.path} {has} `{name}`, where its config calls for {shape}",
                help="the config and the weights must be those of one model",
            )
    arrays = {
        f"rotary.{at}.speeds": np.outer([-1, 1], rotary.speeds).astype(np.float32)
        for at, rotary in enumerate(rotaries(checkpoint.config))
    }
    for name, source in sources.items():
        parts = [checkpoint.tensors[x] for x, _ in source.tensors]
        names = name, name.removesuffix("weight") + "scale.values"
        arrays.update(zip(names, _stacked(parts, source), strict=False))
    return arrays


def _stacked(parts: list[Stored], source: Source) -> list[Array]:
    """The values, and any scales. A lone tensor stays where it lies in its file."""
    (*rows, columns), storage = source.shape, source.storage
    if len(parts) == 1:
        stacks = [np.require(x, requirements="A") for x in _converted(parts[0], storage)]
    else:
        types = (storage.length(columns), storage.dtype), (storage.scales(columns), "f32")
        stacks = [np.empty(math.prod(rows) * n, DType.from_name(x).numpy) for n, x in types if n]
        ends = [0] * len(stacks)
        for part in parts:
            for at, own in enumerate(_converted(part, storage)):
                stacks[at][ends[at] : ends[at] + own.size] = own.ravel()
                ends[at] += own.size
            part.evict()
    return [(x + source.offset if source.offset else x).reshape(*rows, -1) for x in stacks]


def _converted(tensor: Stored, storage: Storage) -> list[Array]:
    if tensor.storage == storage:
        return [tensor.read(), *([tensor.scales()] if tensor.scales else [])]
    values, dtype = _floats(tensor), DType.from_name(storage.dtype).numpy
    if storage.name in FLOATS:
        return [values.astype(dtype, copy=False)]
    if storage.name in FORMATS:
        return [_encoder(storage.name)(values.reshape(-1, 32))]
    scales = np.abs(values).max(-1, keepdims=True) / _LARGEST_FP8
    scales[scales == 0] = 1
    return [(values / scales).astype(dtype), scales]


def _floats(tensor: Stored) -> Array:
    if tensor.storage.name in FORMATS:
        gguf = library("gguf")
        return gguf.dequantize(tensor.read(), gguf.GGMLQuantizationType[tensor.storage.name])
    values, columns = tensor.read().astype(np.float32), tensor.shape[-1]
    if tensor.scales:
        values *= tensor.scales().repeat(tensor.storage.group or columns, 1)[:, :columns]
    return values


@functools.cache
def _encoder(name: str) -> Any:
    if (encode := FORMATS[name].encode) is None:
        raise ArgumentError(
            f"weights cannot be rounded to {name}",
            help="choose `i8` or `i4`, or load a GGUF file that has this format",
        )
    return compile(rounding(encode))
