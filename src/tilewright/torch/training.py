"""The decompositions that training needs: those that PyTorch lacks, or that fuse better."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.torch.rules.random import DRAW
from tilewright.torch.strides import dense_order, inverse

_aten = torch.ops.aten
_MEAN = 1


def _nll_loss_backward(
    grad: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: Any, total: Any
) -> Any:
    """A comparison fuses with its readers, where a scatter into zeros would not. The forward
    pass has checked the targets."""
    dim = min(1, x.ndim - 1)
    target = target.unsqueeze(dim) if dim else target.flatten()[:1]
    along = [-1 if at == dim else 1 for at in range(x.ndim)]
    grad = grad / total if reduction == _MEAN else grad
    grad = grad.unsqueeze(dim) if x.ndim > grad.ndim > 0 else grad
    grad = torch.where(target != ignored, -grad, 0)
    classes = torch.arange(x.shape[dim], dtype=torch.int32, device=x.device).view(along)
    grad = grad if weight is None else grad * weight.view(along)
    return torch.where(classes == target.to(torch.int32), grad, 0)


def _slice_backward(grad: Any, shape: Any, dim: int, start: Any, end: Any, step: Any) -> Any:
    """Padding fuses with its readers too."""
    dim %= grad.ndim
    first = start + shape[dim] if statically_known_true(start < 0) else start
    rest = shape[dim] - first - grad.shape[dim]
    if not all(map(statically_known_true, (step == 1, first >= 0, rest >= 0))):
        return torch.slice_scatter(grad.new_zeros(shape), grad, dim, start, end, step)
    return _aten.constant_pad_nd(grad, [0, 0] * (grad.ndim - 1 - dim) + [first, rest]).contiguous()


def _replication_pad_backward(grad: Any, x: Any, widths: Any) -> Any:
    for dim, before in zip(reversed(range(x.ndim)), widths[::2], strict=False):
        sources = torch.arange(grad.shape[dim], device=x.device) - before
        zeros = grad.new_zeros([*grad.shape[:dim], *x.shape[dim:]])
        grad = zeros.index_add(dim, sources.clamp(0, x.shape[dim] - 1), grad)
    return grad


def _weight_norm_backward(grad: Any, v: Any, gain: Any, norms: Any, dim: int) -> Any:
    others = [at for at in range(v.ndim) if at != dim]
    if not others:
        return NotImplemented
    of_gain = (grad.to(norms.dtype) * v).sum(others, keepdim=True) / norms
    of_v = gain / norms * (grad - v * of_gain / norms)
    return of_v.to(v.dtype), of_gain.to(gain.dtype)


def _own_bernoulli(x: Any, chance: float, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    seed = _aten.randint(2**63 - 1, [], device=x.device)
    return _aten.copy(x, DRAW([*x.shape], seed, "rand") < chance)


def _dropout(x: Any, rate: float, is_training: bool | None, *, draws: bool = False) -> Any:
    """Only the draw may stay in PyTorch, and it waits for nothing. A GPU draws another way."""
    order = dense_order(torch.empty_like(x))  # eager draws in the order of its mask's memory
    if is_training is False or not 0 < rate < 1 or not (draws or x.is_cpu) or order is None:
        return NotImplemented
    like = torch.empty([x.shape[dim] for dim in order], dtype=torch.bool, device=x.device)
    kept = _aten.bernoulli.p(like, 1 - rate).permute(inverse(order))
    return x * kept * (1 / (1 - rate)), kept


TRAINING = {
    _aten.nll_loss_backward.default: _nll_loss_backward,
    _aten.nll_loss2d_backward.default: _nll_loss_backward,
    _aten.slice_backward.default: _slice_backward,
    _aten.replication_pad1d_backward.default: _replication_pad_backward,
    _aten.replication_pad2d_backward.default: _replication_pad_backward,
    _aten.replication_pad3d_backward.default: _replication_pad_backward,
    _aten._weight_norm_interface_backward.default: _weight_norm_backward,
    _aten.native_dropout.default: _dropout,
}
OWN_DRAWS = {
    _aten.native_dropout.default: partial(_dropout, draws=True),
    _aten.bernoulli.p: _own_bernoulli,
}
"""Masks are drawn in our kernels, each from a seed of PyTorch's generator."""
