"""The FLOPs of ATen ops, whether or not they have a translation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from tilewright.torch.rules.attention import ATTENTION_BACKWARDS, ATTENTION_KERNELS
from tilewright.torch.rules.table import overloads
from tilewright.torch.translate import example

_Formula = Callable[..., Any]


def met(size: Any) -> int:
    """The value that a size had when the graph was traced. If data decides it, the most that it
    can be, or 1 if nothing bounds it."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.has_hint():
        return int(size.node.hint)
    env = size.node.shape_env
    most = env.bound_sympy(size.node.expr.xreplace(env.backed_var_to_val)).upper
    return int(most) if most.is_Integer else 1


def _depth(left: Any) -> Any:
    return left.shape[-1] * (2 if left.dtype is torch.float4_e2m1fn_x2 else 1)


def _matmul(left: Any, *_: Any, out_val: Any, **__: Any) -> Any:
    return 2 * out_val.numel() * _depth(left)


def _grouped_matmul(left: Any, right: Any, *_: Any, **__: Any) -> Any:
    """An operand of rank 2 is cut into groups, so only two of rank 3 repeat the product."""
    groups = left.shape[0] if left.ndim == right.ndim == 3 else 1
    return 2 * groups * left.shape[-2] * _depth(left) * right.shape[-1]


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])


def _attention_backward(grad: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
    """It computes the scores again, and two gradients for each of the forward's products."""
    return 2 * _attention(query, key, value) + 2 * query.numel() * key.shape[-2]


def _distances(left: Any, *_: Any, out_val: Any, **__: Any) -> Any:
    """A difference, a power and a sum for each coordinate of each pair."""
    return 3 * out_val.numel() * left.shape[-1]


_GROUPED = "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2"
_QUANTIZED = """
    _int_mm _scaled_mm _scaled_mm_v2
    _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu
"""
_FORMULAS: dict[Any, _Formula] = {
    op: formula
    for names, formula in (
        (_QUANTIZED, _matmul),
        (_GROUPED, _grouped_matmul),
        (f"scaled_dot_product_attention {ATTENTION_KERNELS}", _attention),
        (ATTENTION_BACKWARDS, _attention_backward),
        ("_cdist_forward _pdist_forward", _distances),
    )
    for op in overloads(names)
}
"""Those that PyTorch's `flop_registry` lacks, or counts for some operands only."""
_LIBRARY_FORMULAS: dict[str, _Formula] = {
    "transformers.grouped_mm_fallback": _grouped_matmul,
    "transformers.grouped_mm_fallback_backward": lambda *args, **_: 2 * _grouped_matmul(*args),
}
_GROUPED_OPS = frozenset(overloads(_GROUPED))


def product_flops(node: Any) -> Any:
    """The FLOPs of a matmul, a convolution, an attention, or an op whose formula is registered
    with PyTorch. None for any other op."""
    packet = getattr(node.target, "overloadpacket", None)
    formula: _Formula | None = _FORMULAS.get(node.target) or flop_registry.get(packet)
    formula = formula or _LIBRARY_FORMULAS.get(str(packet))
    args, options = torch.fx.node.map_arg((node.args, node.kwargs), example)
    return formula(*args, **options, out_val=example(node)) if formula else None


def is_ragged(node: Any) -> bool:
    """Whether offsets in its data may leave out rows that `product_flops` counts."""
    return node.target in _GROUPED_OPS and any(example(x).ndim == 2 for x in node.args[:2])
