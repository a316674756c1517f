"""The ops that PyTorch rewrites into others before they reach the rules."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._decomp.decompositions import _grid_sampler_2d, pw_cast_for_opmath
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.torch.foreach import foreach_decompositions
from tilewright.torch.rules import RULES

_BEYOND_CORE = """
    _batch_norm_no_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_batch_norm native_group_norm
    elu fmax fmin leaky_relu linalg_vector_norm
    upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_BILINEAR, _BORDER, _REFLECTION = 0, 1, 2
_OF_PADDING = 1
"""The `mask_type` of a mask that has a row for each sequence."""


@functools.cache
def decompositions() -> dict[Any, Any]:
    """Ops that draw random numbers stay whole, so that they draw the same ones as in eager."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split()])
    more |= foreach_decompositions()
    more[torch.ops.aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    more[torch.ops.aten.grid_sampler_2d.default] = pw_cast_for_opmath(_grid_sample)
    more[torch.ops.aten._cdist_forward.default] = _distances
    return {
        op: rewrite
        for op, rewrite in {**_core_aten_decompositions_post_autograd(), **more}.items()
        if op not in RULES and torch.Tag.nondeterministic_seeded not in op.tags
    }


def _distances(x: Any, y: Any, power: float, _: Any = None) -> Any:
    if x.numel() == 0 or y.numel() == 0:  # a norm may refuse those
        return NotImplemented
    return torch.linalg.vector_norm(x[..., :, None, :] - y[..., None, :, :], power, -1)


def _grid_sample(x: Any, grid: Any, mode: int, padding: int, is_aligned: bool) -> Any:
    """The channels share a point's arithmetic. The usual mode also reads them as one row."""
    if mode != _BILINEAR or padding == _REFLECTION:
        return _grid_sampler_2d(x, grid, mode, padding, is_aligned, _expand_grid=False)

    def taps(unit: Any, size: Any) -> Iterator[tuple[Any, Any]]:
        point = (unit + 1) / 2 * (size - 1) if is_aligned else ((unit + 1) * size - 1) / 2
        point = point.clamp(0, size - 1) if padding == _BORDER else point
        for tap in (point.floor(), point.floor() + 1):
            is_inside = (tap >= 0) & (tap < size)
            place = tap.where(is_inside, 0).int().clamp(0, size - 1)  # which proves the checks
            yield place.to(dtype), (1 - (point - tap).abs()).where(is_inside, 0)

    count, _, height, width = x.shape
    rows = x.permute(0, 2, 3, 1).flatten(0, 2)
    dtype = torch.int32 if statically_known_true(rows.shape[0] < 1 << 31) else torch.int64
    first = torch.arange(count, dtype=dtype, device=x.device).view(-1, 1, 1) * (height * width)
    corners = itertools.product(taps(grid[..., 1], height), taps(grid[..., 0], width))
    terms = (
        torch.embedding(rows, first + row * width + column) * (tall * wide)[..., None]
        for (row, tall), (column, wide) in corners
    )
    total = functools.reduce(torch.add, terms).permute(0, 3, 1, 2)
    return total.clone(memory_format=torch.contiguous_format)


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    """The fused op that `nn.TransformerEncoderLayer` calls for inference. It hides a key wherever
    its mask is not 0, even if that is of floats."""
    functional, (has_gelu, norms_first, eps) = torch.nn.functional, rest[4:7]
    qkv, out, norm_1, norm_2, up, down = (rest[at : at + 2] for at in (0, 2, 7, 9, 11, 13))
    mask, kind = (*rest[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        q, k, v = functional.linear(x, *qkv).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * (width // heads) ** -0.5
        if mask is not None:
            is_hidden = (mask[:, None, None] if kind == _OF_PADDING else mask) != 0
            scores = scores.masked_fill(is_hidden, -math.inf)
        return functional.linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), *out)

    def feed(x: Any) -> Any:
        activate: Any = functional.gelu if has_gelu else functional.relu
        return functional.linear(activate(functional.linear(x, *up)), *down)

    for block, gains in ((attend, norm_1), (feed, norm_2)):
        x = x + block(functional.layer_norm(x, (width,), *gains, eps) if norms_first else x)
        x = x if norms_first else functional.layer_norm(x, (width,), *gains, eps)
    return x
