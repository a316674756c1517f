"""The floats of a safetensors file, where they lie."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from tilewright.ir import DType
from tilewright.lazy import Array

FLOATS = {
    **{dtype.name.upper(): dtype for dtype in (DType.f32, DType.f16, DType.bf16)},
    **{"F8_E4M3": DType.fp8e4m3, "F8_E5M2": DType.fp8e5m2, "F8_E8M0": DType.f8e8m0},
}


def mapped_floats(path: Path) -> dict[str, Array]:
    """The library checks the file. Its own NumPy reader would copy, and knows no 8-bit floats."""
    from safetensors import safe_open

    with safe_open(path, framework="np") as file:
        names = file.keys()
    raw = np.asarray(np.memmap(path, np.uint8, "r"))
    end = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    header, arrays = json.loads(raw[8:end].tobytes()), {}
    for name in names:
        if dtype := FLOATS.get(header[name]["dtype"]):
            data = raw[end:][slice(*header[name]["data_offsets"])]
            arrays[name] = data.view(dtype.numpy).reshape(header[name]["shape"])
    return arrays
