"""`analyze`: what a program costs on a target, without running it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tilewright import frontend
from tilewright.analysis import Analysis
from tilewright.analysis.result import collector_paused
from tilewright.errors import ArgumentError, Span, choose_from
from tilewright.target import Target, load_target

STAGES = ("written", "scheduled")


def any_target(target: str | os.PathLike[str] | Target) -> Target:
    """As `load_target`, and `cuda` is the GPU that code would be generated for."""
    if not isinstance(target, str) or target != "cuda":
        return load_target(target)
    from tilewright.backends.cuda.compiled import find_target

    return find_target(target, needs_gpu=False)


def _declared(name: str | None, span: Span | None) -> Target:
    try:
        return any_target(name or "cpu")
    except ArgumentError as error:
        if name and not error.span:
            error.span = span
            error.notes.append("this function, or its module, declares that target")
        raise


@collector_paused()
def analyze(
    program: Any,
    dims: Mapping[str, int] | None = None,
    target: str | os.PathLike[str] | Target | None = None,
    stage: str = "written",
) -> Analysis:
    """Counts, memory, roofline and predicted time. A dimension that `dims` leaves out stays open,
    and counts are then formulas. The target defaults to the program's own, and else to this CPU."""
    if stage not in STAGES:
        raise ArgumentError(f"unknown stage {stage!r}", help=choose_from(stage, STAGES))
    info = frontend.describe(program)
    function = frontend.trace(program, dims)
    chip = _declared(info.target, function.span) if target is None else any_target(target)
    count = next((level.size for level in function.topologies if level.level == "gpu"), 1)
    devices = None
    if isinstance(count, int) and count > 1 and not function.dims:
        from tilewright.distributed.analyze import analyze_devices

        devices = analyze_devices(function, count, chip, stage)
    if stage == "scheduled":
        from tilewright.analysis.scheduled import as_scheduled

        function = as_scheduled(function, chip)
    sizes = {getattr(name, "name", name): int(size) for name, size in (dims or {}).items()}
    return Analysis(
        function, chip, module=info.module or "", dims=sizes, stage=stage, devices=devices
    )
