"""What a workload is filed under in the database, and which schedule it gets."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TypeVar

from tilewright import frontend, sym
from tilewright.errors import TilewrightError, TilewrightWarning, render
from tilewright.ir import print_function
from tilewright.pipeline.workload import BUILDING, Workload
from tilewright.runtime import cache
from tilewright.schedule import trace as traces
from tilewright.schedule.trace import Trace
from tilewright.tuning.location import default_path
from tilewright.tuning.records import Task

DEFAULT = "default"
"""As a `schedule`, it keeps the database out."""

_T = TypeVar("_T")


def task_of(workload: Workload) -> Task:
    """Programs of one family differ only in sizes and constants. Stored records rely on this."""
    function, options = workload.function, workload.options
    types = [value.type for value in function.body.params]
    shapes = [[sym.upper_bound(size) for size in type.shape] for type in types]
    dtypes = [type.dtype.name for type in types]
    target, bound = options.backend.identity(options)
    setting = (target, dtypes, sorted(options.donated), bound)
    ops = sorted({node.op.name for node in function.walk() if not node.attrs.get("implied")})
    family = cache.key_of(ops, [*map(len, shapes)], setting)
    key = cache.key_of(print_function(function, with_implied=False), function.choices, setting)
    return Task(key, family, function.name, shapes, dtypes, target)


def under_schedule(workload: Workload, schedule: object, make: Callable[[Trace], _T]) -> _T:
    """`make` of the given schedule; with none, of the database's or else of the default one."""
    if schedule is not None:
        return make(Trace() if schedule == DEFAULT else traces.load(schedule))
    if tuned := _tuned(workload):
        try:
            return make(tuned)
        except TilewrightError as error:
            _warn(f"the tuned schedule of `{workload.function.name}`", error)
    return make(Trace())


def _tuned(workload: Workload) -> Trace | None:
    if workload.options.matmul_strategy or workload.options.devices or workload.function.dims:
        return None
    if not (path := default_path()).is_file():
        return None
    from tilewright.tuning.database import Database

    try:
        with Database(path, writes=False) as database:
            record = database.record((task := task_of(workload)).key)
            if not record and workload.traced.axes and database.near(task):
                record = database.record(task_of(_traced_again(workload)).key)
        return record and traces.parse(record.schedule, str(path))
    except TilewrightError as error:
        _warn("the tuning database", error)
        return None


def _traced_again(workload: Workload) -> Workload:
    """Its mesh axes are now older than its loops, which reorders the terms of its indices.
    The `tune` command of 0.1.0 filed records under that text."""
    traced = workload.traced
    with BUILDING:
        function = frontend.trace(traced.program, traced.dims, traced.axes)
    return Workload(traced._replace(function=function), workload.options)


def _warn(what: str, error: TilewrightError) -> None:
    text = f"{what} cannot be used, so the default schedule is: {error.message}"
    warnings.warn(render("warning", text, help=error.help), TilewrightWarning, stacklevel=5)
