"""`tune`: from a program to a schedule in the database."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tilewright import backends
from tilewright.errors import ArgumentError, one_of
from tilewright.lazy import Array
from tilewright.pipeline.workload import Workload, check_named, prepare, warn_about
from tilewright.runtime import signature
from tilewright.runtime.memory import dense_copy
from tilewright.sym.memo import BUILDING
from tilewright.target.host import host_cpu
from tilewright.tuning.bench import Bench
from tilewright.tuning.database import Database
from tilewright.tuning.location import default_path
from tilewright.tuning.outcome import Progress, Tuned
from tilewright.tuning.proposals import METHODS
from tilewright.tuning.search import Budget, Search
from tilewright.tuning.space import Space
from tilewright.tuning.worker import Failure

_USUAL_TRIALS = 64
_MOST_WORKERS = 16


def tune(
    program: Any,
    target: Any = None,
    dims: Mapping[str, int] | None = None,
    weights: Mapping[str, Any] | None = None,
    donate: Iterable[str] = (),
    threads: int | None = None,
    isa: str | None = None,
    simulate: bool = False,
    inputs: Mapping[str, Any] | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    db: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    method: str = "evolution",
    progress: Callable[[Progress], None] | None = None,
) -> Tuned:
    """Searches for the fastest schedule, and files it where `compile` finds it.

    The options up to `simulate` are `compile`'s. `inputs` are arrays by name, for the parameters
    that random ones do not suit; no array is ever written. The search ends once the database has
    `trials` trials of this workload, or after `seconds`. `timeout` is for one run of a candidate.
    """
    start = time.monotonic()
    _check_options(trials, seconds, seed, timeout, method, db)
    chip = backends.target_of("cpu") if not simulate and target in (None, "cpu") else target
    backend = backends.find(chip, threads, isa, simulate)
    workload = prepare(program, backend, dims, weights, donate)
    if found := signature.dims_from(_views(workload, inputs)):
        sizes = {**workload.traced.dims, **{var.name: size for var, size in found.items()}}
        workload = prepare(program, backend, sizes, weights, donate)
    function = workload.function
    warn_about(function, 2)
    for var in function.dims:
        raise ArgumentError(
            f"the dimension `{var}` has no size, and a schedule is tuned for one",
            span=function.span,
            help=f"give it one from {var.lo} to {var.hi} in `dims`, or with --dim {var}=SIZE",
        )
    given = {parameter.name: dense_copy(view) for parameter, view in _views(workload, inputs)}
    given |= {function.params[at].name: dense_copy(x) for at, x in workload.traced.weights.items()}

    if not (is_predicted := backend.is_predicted()):
        backend.require_device()
    workers = min(host_cpu().cores, _MOST_WORKERS)
    most = trials or (math.inf if seconds else _USUAL_TRIALS)
    budget = Budget(most, seconds or math.inf, start, max(4, workers))
    path = default_path() if db is None else Path(db).expanduser()
    bench = Bench(workload, is_predicted, given, workers, timeout)
    with BUILDING, contextlib.closing(bench):
        space = Space(workload)
        with Database(path) as database:
            search = Search(space, bench, database, budget, progress or (lambda _: None))
            try:
                return search.run(method, seed)
            except Failure as failure:
                raise bench.unusable(failure) from None


def _views(workload: Workload, inputs: Any) -> list[tuple[signature.Parameter, Array]]:
    check_named(inputs=inputs)
    to_host = workload.backend.to_host
    inputs = {name: to_host(x, f"argument `{name}`") for name, x in (inputs or {}).items()}
    parameters = signature.named(workload.function, inputs, "to give an input to")
    return [(parameter, parameter.view(inputs[parameter.name])[0]) for parameter in parameters]


def _check_options(
    trials: Any, seconds: Any, seed: Any, timeout: Any, method: Any, db: Any
) -> None:
    def is_time(value: Any) -> bool:
        return value is None or (type(value) in (int, float) and 0 < value < 1e9)

    for name, value, is_right, wanted in (
        ("trials", trials, trials is None or (type(trials) is int and trials > 0), "1 or more"),
        ("seconds", seconds, is_time(seconds), "a positive number"),
        ("timeout", timeout, is_time(timeout), "a positive number"),
        ("seed", seed, type(seed) is int, "an integer"),
        ("db", db, isinstance(db, str | os.PathLike | None), "a path"),
    ):
        if not is_right:
            raise ArgumentError(f"`{name}` must be {wanted}, not {value!r}", help="or leave it out")
    one_of(METHODS, method, "method", ArgumentError)
