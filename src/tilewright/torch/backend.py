"""`torch.compile(model, backend="tilewright")`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from tilewright.errors import ArgumentError, ProgramError, one_of
from tilewright.torch.coverage import Report
from tilewright.torch.custom import KERNELS
from tilewright.torch.decompose import decompositions
from tilewright.torch.eager_writes import drop_whole_slices
from tilewright.torch.frozen import weights_to_bind
from tilewright.torch.graphs import with_segments
from tilewright.torch.partition import Partition, partition
from tilewright.torch.saving import forward_and_backward
from tilewright.torch.scalars import sizes_from_inputs
from tilewright.torch.tangents import leaving_out, may_leave_out, taking_none
from tilewright.torch.training import OWN_DRAWS, TRAINING

_OWN_OPTIONS = ("freeze", "strict", "report", "fallback_random")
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

    draws = {} if options.get("fallback_random", True) else OWN_DRAWS
    leaves_out = False

    def split(*args: Any, **keywords: Any) -> tuple[Any, Any]:
        nonlocal leaves_out
        passes = forward_and_backward(*args, **keywords)
        leaves_out = may_leave_out(passes[1])
        return passes

    def compiler(stage: str, graph: Any, _: Sequence[Any] = ()) -> Any:
        freezes = stage == "inference" and options.get("freeze")
        frozen = weights_to_bind(graph.graph, example_inputs) if freezes else set()
        compiled = compile_graph(graph, options, frozen, stage)
        if stage != "backward":  # the caller keeps the arguments alive anyway
            return _boxed(lambda args: compiled.forward(*args))
        compiled.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
        compiled.recompile()
        return _boxed(compiled.forward)

    def backward(graph: Any, _: Sequence[Any]) -> Any:
        build = functools.partial(compiler, "backward")
        return _boxed(taking_none(graph, build)) if leaves_out else build(graph)

    forward = aot_autograd(
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=backward,
        inference_compiler=functools.partial(compiler, "inference"),
        decompositions=decompositions() | TRAINING | draws,
        partition_fn=split,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    return leaving_out(forward) if leaves_out else forward


def _boxed(forward: Callable[[list[Any]], Any]) -> Any:
    """It takes a list of arguments. If it empties that, each is freed after its last use."""
    call = functools.partial(forward)
    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def compile_graph(
    module: Any, options: Mapping[str, Any], frozen: set[Any], stage: str = "inference"
) -> Any:
    """Takes an ATen graph whose nodes have their fake values. It is functional, but for writes to
    its inputs at the end."""
    drop_whole_slices(module.graph)
    sizes_from_inputs(module.graph)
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
