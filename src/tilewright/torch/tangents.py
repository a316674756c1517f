"""The gradients of results that the loss does not depend on, such as logits beside a loss.

Autograd would fill a tensor of zeros for each, and the backward pass would read and add it. Here
it passes None, and the backward pass is compiled for each set of gradients that it meets.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from tilewright.torch.nodes import replace
from tilewright.torch.strides import is_view
from tilewright.torch.translate import example

_aten = torch.ops.aten


def may_leave_out(backward: Any) -> bool:
    """Whether it has several gradients, and knows the size of each without seeing it."""
    nodes = backward.graph.find_nodes(op="placeholder")
    tangents = [example(node) for node in nodes if node.name.startswith("tangents")]
    return len(tangents) > 1 and all(isinstance(x.numel(), int) for x in tangents)


def leaving_out(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Tells autograd to pass None. A subclass of Tensor and compiled autograd need the zeros."""

    def call(*args: Any) -> Any:
        first = torch.autograd._get_sequence_nr()
        results = forward(*args)
        tensors = [x for x in results if isinstance(x, torch.Tensor)]
        if torch._dynamo.config.compiled_autograd or {*map(type, tensors)} != {torch.Tensor}:
            return results
        for step in {x.grad_fn for x in tensors}:
            if (
                isinstance(step, torch.autograd.function.FunctionCtx)
                and step._sequence_nr() >= first
            ):
                step.set_materialize_grads(False)
        return results

    return call


def taking_none(module: Any, compile: Callable[[Any], Any]) -> Any:
    """A backward pass, of a list of arguments, that takes None for a gradient of zeros."""
    form = functools.cache(lambda missing: compile(_with_zeros(module, missing)))
    return lambda args: form(tuple(at for at, x in enumerate(args) if x is None))(args)


def _with_zeros(module: Any, positions: tuple[int, ...]) -> Any:
    graph = copy.deepcopy(module.graph)
    inputs = graph.find_nodes(op="placeholder")
    zeros = set()
    for node in map(inputs.__getitem__, positions):
        if isinstance(value := example(node), torch.Tensor):
            with graph.inserting_after(inputs[-1]):
                described = {"dtype": value.dtype, "device": value.device}
                zero = graph.call_function(_aten.zeros.default, ([*value.shape],), described)
            zero.meta["val"] = value
            node.replace_all_uses_with(zero)
            zeros.add(zero)
    for node in [*graph.nodes]:
        if is_view(node) and node.args[0] in zeros:
            zeros.add(node)
        elif node.target is _aten.add.Tensor and not node.kwargs:
            rest = [x for x in node.args if x not in zeros]
            if len(rest) == 1 and rest[0] in node.all_input_nodes and _is_alike(node, rest[0]):
                replace(node, rest[0])
    return torch.fx.GraphModule(module, graph)


def _is_alike(*nodes: Any) -> bool:
    return len({str((x.dtype, x.shape, x.stride())) for x in map(example, nodes)}) == 1
