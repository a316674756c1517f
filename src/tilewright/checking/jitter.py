"""Random perturbation of roundings (Monte Carlo arithmetic), to find ill-conditioned results."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from tilewright.checking.blockwise import blockwise
from tilewright.checking.compare import is_float
from tilewright.checking.rounding import inner_roundings, unit_roundoff
from tilewright.ir import DType, Function, Node
from tilewright.lazy import Array


def jittered(function: Function, seed: int) -> Function:
    """A copy for the interpreter alone, which rounds differently each time that it is run. An op's
    float operands first move by as much as its own roundings could, or by a last bit."""
    rng = np.random.default_rng(seed)

    def moved(array: Array, share: float) -> Array:
        share = max(share, float(ml_dtypes.finfo(array.dtype).eps))
        steps = rng.integers(-1, 2, array.shape, np.int8) * np.float32(share)
        return np.asarray(array.astype(np.float32) * (1 + steps)).astype(array.dtype)

    def perturb(node: Node, operands: list[Array]) -> list[Array]:
        share = unit_roundoff(DType.f32) * math.sqrt(inner_roundings(node) or 0)
        return [moved(x, share) if is_float(x) else x for x in operands]

    return blockwise(function, perturb)
