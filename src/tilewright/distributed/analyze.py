"""The analysis of a program's host program, where it has a `gpu` level."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from tilewright.analysis.figures import Devices
from tilewright.distributed.cost import device_report
from tilewright.distributed.options import chunking
from tilewright.distributed.partition import held_params
from tilewright.distributed.program import build
from tilewright.errors import ProgramError
from tilewright.ir import Function, TensorType
from tilewright.layout import Layout, Split
from tilewright.schedule.inline import inline
from tilewright.target import Target


def analyze_devices(function: Function, count: int, target: Target, stage: str) -> Devices:
    def priced(call: Function) -> Function:
        if stage == "written":
            return call
        from tilewright import backends, pipeline
        from tilewright.backends.base import Options

        backend = backends.for_target(target, backends.Settings())
        return backend.work(call, pipeline.run(call, Options(backend)))

    @functools.cache
    def report() -> dict[str, Any]:
        try:
            program = build(function, count, chunking(True, target.is_gpu))
            return device_report(program, target, priced)
        except ProgramError as error:
            return {"count": count, "refused": f"{error.span}: {error.message}"}

    return Devices(_as_held(function), report)


def _as_held(function: Function) -> list[TensorType]:
    types = [param.type for param in function.body.params]
    try:
        held = held_params(inline(function))
    except ProgramError:  # the report gives the reason
        return types
    layouts = (Layout(tuple(Split(cut.axis, cut.dim) for cut in own.cuts)) for own in held)
    return [replace(type, layout=layout) for type, layout in zip(types, layouts, strict=True)]
