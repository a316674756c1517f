"""What a workload is filed under in the database, and which schedule it gets."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from tilewright import frontend, sym
from tilewright.errors import TilewrightError, TilewrightWarning, render
from tilewright.ir import print_function
from tilewright.pipeline.workload import Workload
from tilewright.runtime import cache
from tilewright.schedule import trace as traces
from tilewright.schedule.trace import Trace
from tilewright.sym.memo import BUILDING
from tilewright.tuning.location import default_path
from tilewright.tuning.records import Task

if TYPE_CHECKING:
    from tilewright.tuning.database import Database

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


def filed_task(workload: Workload, database: Database) -> Task:
    """The `tune` command of 0.1.0 filed a placed program under the text of its second trace, in
    which mesh axes are older than loops, so that the terms of its indices are in another order."""
    task, traced = task_of(workload), workload.traced
    if not traced.axes or database.record(task.key) or not database.near(task):
        return task
    with BUILDING:
        function = frontend.trace(traced.program, traced.dims, traced.axes)
    older = task_of(Workload(traced._replace(function=function), workload.options))
    return older if database.record(older.key) else task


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
            record = database.record(filed_task(workload, database).key)
        return record and traces.parse(record.schedule, str(path))
    except TilewrightError as error:
        _warn("the tuning database", error)
        return None


def _warn(what: str, error: TilewrightError) -> None:
    text = f"{what} cannot be used, so the default schedule is: {error.message}"
    warnings.warn(render("warning", text, help=error.help), TilewrightWarning, stacklevel=5)
