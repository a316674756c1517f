"""Compiles a program, and restates its dispatches in the form that the analyses take."""

from __future__ import annotations

from tilewright.ir import Function
from tilewright.target import Target


def as_scheduled(function: Function, target: Target) -> Function:
    """It generates the kernels' source, and needs no compiler for that."""
    if target.is_gpu:
        from tilewright.backends.cuda.work import restate
    else:
        from tilewright.backends.cpu.work import restate
    return restate(function, target)
