"""The ops that PyTorch rewrites into others before they reach the rules."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from tilewright.torch.foreach import foreach_decompositions
from tilewright.torch.rules import RULES

_BEYOND_CORE = """
    _batch_norm_no_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_batch_norm native_group_norm
    elu fmax fmin leaky_relu linalg_vector_norm upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""


@functools.cache
def decompositions() -> dict[Any, Any]:
    """Ops that draw random numbers stay whole, so that they draw the same ones as in eager."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split()])
    more |= foreach_decompositions()
    return {
        op: rewrite
        for op, rewrite in {**_core_aten_decompositions_post_autograd(), **more}.items()
        if op not in RULES and torch.Tag.nondeterministic_seeded not in op.tags
    }
