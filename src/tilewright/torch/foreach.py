"""The `_foreach` ops of optimizers and gradient clipping, as one op for each tensor. Fusion then
gathers all that happens to a parameter, across the ops."""

from __future__ import annotations

import functools
from typing import Any

import torch

_aten = torch.ops.aten
_SAME_NAME = """
    abs add addcdiv addcmul ceil clamp_max clamp_min clone copy cos cosh div erf exp expm1 floor
    frac lerp log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh
    sqrt sub tan tanh trunc
"""
_SINGLE = {name: getattr(_aten, name) for name in _SAME_NAME.split()} | {
    "addcdiv": lambda x, top, bottom, value=1: x + value * (top / bottom),
    "addcmul": lambda x, first, second, value=1: x + value * first * second,
    "maximum": _aten.clamp_min,
    "minimum": _aten.clamp_max,
    "norm": lambda x, order=2, dtype=None: _aten.linalg_vector_norm(x, order, dtype=dtype),
    "zero": _aten.zeros_like,
}


def _for_each(op: Any, single: Any, *args: Any, **options: Any) -> list[Any]:
    if op._schema.arguments[-1].name == "scalars":
        args = (*args[:-1], [*args[-1]])  # they may come as one vector
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    columns = (x if isinstance(x, list | tuple) else [x] * count for x in args)
    return [single(*row, **options) for row in zip(*columns, strict=True)]


def foreach_decompositions() -> dict[Any, Any]:
    packets = {getattr(_aten, f"_foreach_{name}"): single for name, single in _SINGLE.items()}
    return {
        op: functools.partial(_for_each, op, single)
        for packet, single in packets.items()
        for op in (getattr(packet, name) for name in packet.overloads())
        if not op._schema.is_mutable
    }
