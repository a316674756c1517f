"""`analyze`: what a program costs on a target, without running it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from tilewright import backends, frontend
from tilewright.analysis import Analysis
from tilewright.analysis.result import collector_paused
from tilewright.errors import ArgumentError, Span, choose_from
from tilewright.target import Target

STAGES = ("written", "scheduled")


def _declared(name: str | None, span: Span | None) -> Target:
    try:
        return backends.target_of(name or "cpu")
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
    *,
    weights: Mapping[str, Any] | Iterable[str] | None = None,
    donate: Iterable[str] = (),
    threads: int | None = None,
    isa: str | None = None,
    simulate: bool = False,
    matmul_strategy: str | None = None,
    schedule: Any = None,
) -> Analysis:
    """Counts, memory, roofline and predicted time. A dimension that `dims` leaves out stays open,
    and counts are then formulas. The target defaults to the program's own, and else to this CPU.

    The other options are those of `compile`, and the scheduled stage prices the kernels that it
    makes under them. Names alone will do for `weights`.
    """
    if stage not in STAGES:
        raise ArgumentError(f"unknown stage {stage!r}", help=choose_from(stage, STAGES))
    info = frontend.describe(program)
    arrays, names = (weights, ()) if isinstance(weights, Mapping | None) else (None, weights)
    for_code = {"donate": donate, "threads": threads, "isa": isa, "schedule": schedule}
    for_code |= {"matmul_strategy": matmul_strategy, "weights": weights}
    for option in (name for name, value in for_code.items() if value and stage == "written"):
        raise ArgumentError(
            f"`{option}` is for the compiled kernels, and the stage `written` prices no kernel",
            help="analyze the stage `scheduled`, or leave the option out",
        )
    function = frontend.trace(program, dims)
    chip = _declared(info.target, function.span) if target is None else backends.target_of(target)
    priced = function
    if stage == "scheduled":
        from tilewright.pipeline.workload import prepare
        from tilewright.tuning.lookup import under_schedule

        backend = backends.for_target(chip, backends.Settings(threads, isa, simulate))
        workload = prepare(program, backend, dims, arrays, donate, matmul_strategy, bound=names)
        function, dims = workload.function, workload.traced.dims
        priced = backend.work(function, under_schedule(workload, schedule, workload.replay).program)
    count = next((level.size for level in function.topologies if level.level == "gpu"), 1)
    devices = None
    if isinstance(count, int) and count > 1 and not function.dims:
        from tilewright.distributed.analyze import analyze_devices

        devices = analyze_devices(function, count, chip, stage)
    sizes = {getattr(name, "name", name): int(size) for name, size in (dims or {}).items()}
    return Analysis(
        priced, chip, module=info.module or "", dims=sizes, stage=stage, devices=devices
    )
