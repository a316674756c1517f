"""How each ONNX op is written in the IR."""

from tilewright.onnx.rules import (  # noqa: F401
    attention,
    contrib,
    control,
    fourier,
    indexing,
    layers,
    pointwise,
    quantized,
    recurrent,
    reductions,
    resampling,
    selection,
    shapes,
    windows,
)
from tilewright.onnx.rules.table import BY_BODY, RULES, Call, Unknown

__all__ = ["BY_BODY", "RULES", "Call", "Unknown"]
