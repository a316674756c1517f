"""A program at its sizes on its target: what a schedule is for, and what it is filed under."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright import frontend, sym
from tilewright.errors import ArgumentError, TilewrightError, TilewrightWarning, render
from tilewright.ir import Function, print_function
from tilewright.lower import sites as spaces
from tilewright.lower.sites import Observer
from tilewright.runtime import cache
from tilewright.schedule import trace as traces
from tilewright.schedule.decisions import Answer, Decisions, Picker, Replay, Site
from tilewright.schedule.strategy import STRATEGIES, apply_strategy, has_unplaced_product
from tilewright.schedule.trace import Trace
from tilewright.target.host import host_cpu
from tilewright.tuning.records import Task, default_path

if TYPE_CHECKING:
    from tilewright.target import Target

DEFAULT = "default"
"""As a `schedule`, it keeps the database out."""


class Lowered(NamedTuple):
    code: Any
    """A `Build` for the CPU, or a `Plan`."""
    sites: list[Site]


@dataclass(eq=False)
class Workload:
    program: Any
    dims: Mapping[str, int]
    function: Function
    """The program at `dims`, with the default for each choice that it declares."""
    bound: frozenset[int] = frozenset()
    donated: frozenset[int] = frozenset()
    gpu: Target | None = None
    isa: str | None = None
    threads: int | None = None
    strategy: str | None = None

    def build(self, schedule: object = None, observe: Observer | None = None) -> Any:
        """The code under a schedule; with none, under the database's or else the default one."""
        trace = self.trace(schedule)
        if trace is not None:
            try:
                return self.replay(trace, observe).code
            except TilewrightError as error:
                if schedule is not None:
                    raise
                _warn(f"the tuned schedule of `{self.function.name}`", error)
        function = apply_strategy(self.function, self.strategy)
        if self.gpu:
            from tilewright.backends.cuda import backend

            aligns = self.strategy is None
            return backend.build(
                function, self.gpu, donated=self.donated, observe=observe, aligns=aligns
            )
        from tilewright.backends.cpu import backend

        return backend.build(function, **self._cpu_options, observe=observe)

    def trace(self, schedule: object = None) -> Trace | None:
        if schedule is not None:
            return None if schedule == DEFAULT else traces.load(schedule)
        path = default_path()
        if self.strategy or self.function.dims or not path.is_file():
            return None
        from tilewright.tuning.database import Database

        try:
            with Database(path, writes=False) as database:
                record = database.record(self.task.key)
            return record and traces.parse(record.schedule, str(path))
        except TilewrightError as error:
            _warn("the tuning database", error)
            return None

    def replay(self, trace: Trace, observe: Observer | None = None) -> Lowered:
        replay = Replay(trace)
        lowered = self.lower(replay, observe)
        replay.finish(lowered.sites)
        return lowered

    def lower(self, answer: Answer, observe: Observer | None = None) -> Lowered:
        decisions = Decisions(answer)
        function = self._chosen(decisions)
        strategy = self.strategy
        if has_unplaced_product(function):
            strategy = decisions.decide("edges", None, "tiles that overhang", self._pick_strategy)
        function = apply_strategy(function, strategy)
        code: Any
        if self.gpu:
            options: dict[str, Any] = {"donated": self.donated, "observe": observe}
            options["aligns"] = self.strategy is None
            code = spaces.build_for_gpu(function, decisions, self.gpu, **options)
        else:
            options = {**self._cpu_options, "observe": observe}
            code = spaces.build_for_cpu(function, decisions, self.cores, **options)
        return Lowered(code, decisions.sites)

    @property
    def cores(self) -> int:
        return self.threads or host_cpu().cores

    @property
    def _cpu_options(self) -> dict[str, Any]:
        return {"bound": self.bound, "donated": self.donated, "isa": self.isa}

    def _pick_strategy(self, pick: Picker) -> str:
        return str(pick.option("strategy", self.strategy or STRATEGIES[0], STRATEGIES))

    def _chosen(self, decisions: Decisions) -> Function:
        """The function under the values of the choices that the program declares."""
        declared = self.function.choices
        if not declared:
            return self.function

        def define(pick: Picker) -> dict[str, int]:
            why = "the program does not list it"
            return {name: pick.number(name, own[0], own, why=why) for name, own in declared}

        values = decisions.decide("program", None, "what the program declares", define)
        if all(values[name] == own[0] for name, own in declared):
            return self.function
        function = frontend.trace(self.program, {**self.dims, **values})
        if _signature(function) != _signature(self.function):
            raise ArgumentError(
                f"a choice changes the parameters or the results of `{function.name}`",
                span=function.span,
                help="a Choice may shape the work alone; use a DimVar for the size of a tensor",
            )
        return function

    @functools.cached_property
    def task(self) -> Task:
        """Programs of one family differ only in sizes and constants."""
        function = self.function
        types = [value.type for value in function.body.params]
        shapes = [[sym.upper_bound(size) for size in type.shape] for type in types]
        dtypes = [type.dtype.name for type in types]
        if self.gpu:
            limits = ("chip.capability", "chip.units", "chip.block_threads", "smem.bytes")
            target = "{}, sm_{:.0f}, {:.0f} SMs, {:.0f} threads, {:.0f} bytes".format(
                self.gpu.description or self.gpu.name, *map(self.gpu.get, limits)
            )
        else:
            target = f"{host_cpu().name}, {self.isa or host_cpu().isa}, {self.cores} threads"
        setting = (target, dtypes, sorted(self.donated), [] if self.gpu else sorted(self.bound))
        family = cache.key_of(_ops(function), [*map(len, shapes)], setting)
        key = cache.key_of(print_function(function, with_implied=False), function.choices, setting)
        return Task(key, family, function.name, shapes, dtypes, target)


def _signature(function: Function) -> list[str]:
    values = (*function.body.params, *function.body.results)
    return [*(p.name for p in function.params), *(f"{x.type.dtype}{x.type.shape}" for x in values)]


def _ops(function: Function) -> list[str]:
    """The kinds of op in a function and in all that it calls."""
    return sorted({node.op.name for node in function.walk() if not node.attrs.get("implied")})


def _warn(what: str, error: TilewrightError) -> None:
    text = f"{what} cannot be used, so the default schedule is: {error.message}"
    warnings.warn(render("warning", text, help=error.help), TilewrightWarning, stacklevel=5)
