"""`torch.compile(model, backend="tilewright")`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from tilewright.errors import ArgumentError, ProgramError, one_of
from tilewright.torch.coverage import Report
from tilewright.torch.custom import KERNELS
from tilewright.torch.decompose import decompositions
from tilewright.torch.eager_writes import drop_whole_slices
from tilewright.torch.frozen import weights_to_bind
from tilewright.torch.graphs import with_segments
from tilewright.torch.partition import COPY, Partition, partition
from tilewright.torch.strides import is_view
from tilewright.torch.translate import example

_OWN_OPTIONS = ("freeze", "strict", "report")
_COMPILE_OPTIONS = ("threads", "isa", "matmul_strategy", "target", "simulate", "checks")


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """Compiles a graph of Dynamo's. docs/pytorch.md has the options."""
    options = dict(options or {})
    if mode is not None:
        raise ArgumentError(f"Tilewright has no mode {mode!r}", help="use `options` instead")
    for name in options:
        one_of(_OWN_OPTIONS + _COMPILE_OPTIONS, name, "option", ArgumentError)
    if not isinstance(options.get("report", Report()), Report):
        raise ArgumentError(
            "the option `report` must be a Report", help="make one with `tilewright.torch.Report()`"
        )

    def compiler(stage: str, graph: Any, _: Sequence[Any]) -> Any:
        freezes = stage == "inference" and options.get("freeze")
        frozen = weights_to_bind(graph.graph, example_inputs) if freezes else set()
        return make_boxed_func(compile_graph(graph, options, frozen, stage).forward)

    return aot_autograd(
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=functools.partial(compiler, "backward"),
        inference_compiler=functools.partial(compiler, "inference"),
        decompositions=decompositions(),
        partition_fn=_forward_and_backward,
        keep_inference_input_mutations=True,
    )(module, example_inputs)


def _forward_and_backward(
    joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[Any, Any]:
    """PyTorch may save an input for the backward pass though the forward pass overwrites it, and
    then computes gradients from the new value. This saves a copy of the old one."""
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
    )
    graph, output = forward.graph, forward.graph.output_node()
    written, written_later = (
        {node.args[0].name for node in each.graph.find_nodes(op="call_function", target=COPY)}
        for each in (forward, backward)
    )

    def kept(node: Any) -> Any:
        base = node
        while is_view(base):
            base = base.args[0]
        if base.name not in written - written_later:
            return node
        with graph.inserting_before(max(node, *graph.find_nodes(op="placeholder")).next):
            clone = graph.call_function(torch.ops.aten.clone.default, (node,))
        clone.meta["val"] = example(node).clone()
        return clone

    (results,) = output.args
    output.args = ((*results[:num_fwd_outputs], *map(kept, results[num_fwd_outputs:])),)
    forward.recompile()
    return forward, backward


def compile_graph(
    module: Any, options: Mapping[str, Any], frozen: set[Any], stage: str = "inference"
) -> Any:
    """Takes an ATen graph whose nodes have their fake values. It is functional, but for writes to
    its inputs at the end."""
    drop_whole_slices(module.graph)
    module.graph.eliminate_dead_code()
    parts = partition(module.graph, stage)
    for node in [node for node in parts.left if node.target in KERNELS]:
        del parts.left[node]
    if options.get("strict") and parts.left:
        raise _refusal(parts)
    if "report" in options:
        options["report"].add(parts)
    passed = {
        name: value for name, value in options.items() if name in ("report", *_COMPILE_OPTIONS)
    }
    return with_segments(module, parts, frozen, passed)


def _refusal(parts: Partition) -> ProgramError:
    report = Report()
    report.add(parts)
    first = report.fallbacks[0]
    return ProgramError(
        f"`{first.op}` would stay in PyTorch: {first.reason}",
        span=first.span,
        notes=report.lines(),
        help="leave out the option `strict`, or write these with other ops",
    )
