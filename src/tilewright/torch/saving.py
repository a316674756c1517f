"""Splits a graph with gradients into its forward and backward passes, and chooses what to save.

PyTorch's minimum cut saves the fewest bytes from which cheap ops can compute the rest again. Here
it may do so for the operands of products too, such as a norm's result: the backward pass reads
what they are made of anyway. The rewrites before the cut show it what is cheap.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.torch.nodes import add_before, replace
from tilewright.torch.partition import COPY, is_random
from tilewright.torch.strides import is_view
from tilewright.torch.translate import example, tensors_in

_aten = torch.ops.aten
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def forward_and_backward(
    joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[Any, Any]:
    for node in [*joint.graph.nodes]:
        if rewrite := _REWRITES.get(node.target):
            rewrite(node)
        elif is_random(node):
            _save(node)
    with config.patch(ban_recompute_materialized_backward=False):
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
        )
    output = forward.graph.output_node()
    results, saved = output.args[0][:num_fwd_outputs], output.args[0][num_fwd_outputs:]
    saved = _with_channels_last(forward.graph, backward.graph, saved, results)
    output.args = ((*results, *_before_writes(forward.graph, backward.graph, saved)),)
    forward.recompile()
    return forward, backward


def _save(node: Any) -> None:
    """Unless the user's checkpoint says otherwise."""
    node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _drop(node: Any) -> None:
    replace(node, node.args[0])


def _as_permute(node: Any) -> None:
    """The cut knows that a `permute` is free, and not that a `transpose` is."""
    x, first, second = node.args
    if dims := [*range(example(x).ndim)]:
        dims[first], dims[second] = dims[second], dims[first]
        node.target, node.args = _aten.permute.default, (x, dims)


def _keep_residual(node: Any) -> None:
    """To compute a sum of two whole tensors again would read all of the layers before it."""
    terms, total = tensors_in([*map(example, node.all_input_nodes)]), example(node)
    if len(terms) == 2 and all(statically_known_true(x.numel() == total.numel()) for x in terms):
        _save(node)


def _open_log_softmax(node: Any) -> None:
    """A loss then picks from the logits, and only they and two numbers a row are ever stored."""
    (x, dim, _), new = node.args, partial(add_before, node)
    value = example(x)
    if value.dtype is not torch.float32 or not statically_known_true(value.numel() > 1):
        return
    picks = [
        user
        for user in node.users
        if user.target is _aten.gather.default
        and user.args[1] % value.ndim == dim % value.ndim
        and statically_known_true(example(user).numel() * value.shape[dim] == value.numel())
        and statically_known_true(example(user).shape[dim] == 1)
    ]
    if not picks:
        return
    peak = new(_aten.amax.default, x, [dim], True)
    shifted = new(_aten.sub.Tensor, x, peak)
    total = new(_aten.sum.dim_IntList, new(_aten.exp.default, shifted), [dim], True)
    log_total = new(_aten.log.default, total)
    for pick in picks:
        picked = add_before(pick, pick.target, x, *pick.args[1:], **pick.kwargs)
        for term in (peak, log_total):
            picked = add_before(pick, _aten.sub.Tensor, picked, term)
        replace(pick, picked)
    if value.is_contiguous():
        replace(node, new(_aten.sub.Tensor, shifted, log_total))


_REWRITES = {
    _aten.detach.default: _drop,
    _aten.transpose.int: _as_permute,
    _aten.add.Tensor: _keep_residual,
    _aten._log_softmax.default: _open_log_softmax,
}


def _with_channels_last(
    forward: Any, backward: Any, saved: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """Both passes keep what convolutions give in that order, so neither need transpose it."""
    images: set[Any] = set()
    for node in forward.nodes:
        ranks = {x.ndim for x in tensors_in(example(node))}
        follows = not is_view(node) and not images.isdisjoint(node.all_input_nodes)
        if (follows or node.target is _aten.convolution.default) and ranks & _CHANNELS_LAST.keys():
            images.add(node)
    inputs = {node.name: node for node in backward.find_nodes(op="placeholder")}

    def kept(node: Any) -> Any:
        if node not in images or node in results or node.name not in inputs:
            return node
        order = _CHANNELS_LAST[example(node).ndim]
        clone = add_before(node.next, _aten.clone.default, node, memory_format=order)
        inputs[node.name].meta["val"] = example(clone)
        return clone

    return [*map(kept, saved)]


def _before_writes(forward: Any, backward: Any, saved: Sequence[Any]) -> list[Any]:
    """PyTorch may save an input for the backward pass though the forward pass overwrites it, and
    then computes gradients from the new value. This saves a copy of the old one."""
    written, written_later = (
        {node.args[0].name for node in graph.find_nodes(op="call_function", target=COPY)}
        for graph in (forward, backward)
    )

    def kept(node: Any) -> Any:
        base = node
        while is_view(base):
            base = base.args[0]
        if base.name not in written - written_later:
            return node
        place = max(node, *forward.find_nodes(op="placeholder")).next
        return add_before(place, _aten.clone.default, node)

    return [*map(kept, saved)]
