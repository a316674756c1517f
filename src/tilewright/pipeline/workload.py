"""A program under the options of `compile`, and its code under a schedule."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright import frontend, pipeline
from tilewright.backends.base import Backend, Code, Options
from tilewright.errors import ArgumentError, TilewrightWarning, render
from tilewright.frontend.imported import Imported, NeedsValues, constants_of
from tilewright.ir import Function
from tilewright.layout.mesh import Axes
from tilewright.lazy import Array
from tilewright.lower.host import HostProgram
from tilewright.pipeline.cache import cached
from tilewright.runtime import arrays, signature
from tilewright.schedule.decisions import Answer, Decisions, Picker, Replay, Site
from tilewright.schedule.realign import has_moved, is_listing, names_lines_of, realigned
from tilewright.schedule.trace import Trace
from tilewright.sym.memo import BUILDING, clear_memos


class Traced(NamedTuple):
    """A program at the sizes that its options and its weights give."""

    program: Any
    dims: Mapping[str, int]
    function: Function
    """With the default for each choice that it declares."""
    weights: dict[int, Array]
    """Views of the caller's arrays, by parameter position."""
    kind: arrays.ArrayKind
    axes: Axes


class Lowered(NamedTuple):
    program: HostProgram
    sites: list[Site]


def trace(
    program: Any, dims: Mapping[str, int] | None, weights: Mapping[str, Any] | None = None
) -> Traced:
    check_named(dims=dims, weights=weights)
    weights = weights or {}
    with BUILDING:
        clear_memos()
        axes: Axes = {}
        try:
            function = frontend.trace(program, dims, axes)
        except NeedsValues as need:
            if not weights.keys() >= {*need.names}:
                raise
            rest = {name: x for name, x in weights.items() if name not in need.names}
            return trace(program.given({name: weights[name] for name in need.names}), dims, rest)
        given, weights = weights, _with_constants(program, function, weights)
        parameters = signature.named(function, weights, "to bind a weight to")
        views = [(p, *p.view(weights[p.name])) for p in parameters]
        if found := signature.dims_from((p, view) for p, view, _ in views):
            dims = {**(dims or {}), **{var.name: size for var, size in found.items()}}
            function = frontend.trace(program, dims, axes)
            weights = _with_constants(program, function, given)
            parameters = signature.named(function, weights, "at the sizes of these weights")
            views = [(p, *p.view(weights[p.name])) for p in parameters]
    kind = next((kind for _, _, kind in views if kind), arrays.NUMPY)
    return Traced(program, dims or {}, function, {p.position: x for p, x, _ in views}, kind, axes)


def _with_constants(program: Any, function: Function, given: Mapping[str, Any]) -> dict[str, Any]:
    own = program.constants if isinstance(program, Imported) else {}
    for name in (name for name in given if name in own and given[name] is not own[name]):
        raise ArgumentError(
            f"`{name}` is a constant of `{function.name}`, and cannot be bound to another array",
            help="leave it out: the model's own weights are bound already",
        )
    others = {name: x for name, x in given.items() if name not in own}
    return others | constants_of(program, function)


def check_named(**options: object) -> None:
    for option, value in options.items():
        if value is not None and not isinstance(value, Mapping):
            raise ArgumentError(
                f"`{option}` must be a dict by name, but it is a {type(value).__name__}",
                help=f'write it as {option}={{"name": value}}',
            )


def warn_about(function: Function, stacklevel: int = 1) -> None:
    for message, span in function.warnings:
        warnings.warn(render("warning", message, span), TilewrightWarning, stacklevel + 1)


def prepare(
    program: Any,
    backend: Backend,
    dims: Mapping[str, int] | None = None,
    weights: Mapping[str, Any] | None = None,
    donate: Any = (),
    matmul_strategy: str | None = None,
    *,
    bound: Iterable[str] = (),
    devices: int | None = None,
    overlap: bool | int = True,
) -> Workload:
    """Checks the options of `compile`, and traces the program under them. `bound` names more
    weights, for code that is not going to run here, and so needs no arrays. With a number of
    `devices`, the code is the first one's."""
    check_named(dims=dims, weights=weights)
    spread = None
    if devices is not None:
        from tilewright.distributed.options import Devices, chunking, sized_for

        with BUILDING:
            dims = sized_for(program, dims, devices)
        spread = Devices(devices, chunking(overlap, backend.target.is_gpu))
    on_host = {
        name: backend.to_host(x, f"argument `{name}`") for name, x in (weights or {}).items()
    }
    traced = trace(program, dims, on_host)
    named = signature.named(traced.function, bound, "to bind a weight to")
    fixed = frozenset(traced.weights).union(parameter.position for parameter in named)
    names = donate if isinstance(donate, Iterable) and not isinstance(donate, str) else [donate]
    donated = signature.named(traced.function, names, "to donate")
    for parameter in (parameter for parameter in donated if parameter.position in fixed):
        raise ArgumentError(
            f"`{parameter.name}` is both bound as a weight and donated",
            span=parameter.span,
            help="it is a weight, which never changes: name it in only one of the two",
        )
    positions = frozenset(parameter.position for parameter in donated)
    return Workload(traced, Options(backend, fixed, positions, matmul_strategy, spread))


@dataclass(frozen=True, eq=False)
class Workload:
    traced: Traced
    options: Options

    @property
    def function(self) -> Function:
        return self.traced.function

    @property
    def backend(self) -> Backend:
        return self.options.backend

    def lower(self, answer: Answer, observe: pipeline.Observer | None = None) -> Lowered:
        decisions = Decisions(answer)
        with BUILDING:
            program = pipeline.run(self._chosen(decisions), self.options, decisions, observe)
        return Lowered(program, decisions.sites)

    def replay(self, trace: Trace, observe: pipeline.Observer | None = None) -> Lowered:
        """The default schedule is the empty trace."""
        if not is_listing(trace):
            return self._replay(trace, observe)
        refusal = None
        try:
            if not has_moved(trace, (lowered := self._replay(trace)).sites):
                return self._replay(trace, observe) if observe else lowered
        except ArgumentError as error:
            refusal = error
        found = Trace()
        for _ in range(2):  # the splits decide which kernels there are
            found = realigned(trace, self.lower(Replay(found)).sites)
        if refusal and not found.steps:
            if not names_lines_of(trace, self.function):
                raise refusal
            message = "none of this schedule's kernels is made, so the default schedule is used"
            remedy = "tune the program again, or print its schedule with `emit --format schedule`"
            text = render("warning", message, trace.steps[0].span, help=remedy)
            warnings.warn(text, TilewrightWarning, stacklevel=2)
        return self._replay(found, observe)

    def _replay(self, trace: Trace, observe: pipeline.Observer | None = None) -> Lowered:
        replay = Replay(trace)
        lowered = self.lower(replay, observe)
        replay.finish(lowered.sites)
        return lowered

    def code(self, trace: Trace) -> Code:
        """It has what it takes to run, and comes from the cache if any process has made it."""
        with BUILDING:
            text = str(trace), [step.comment for step in trace.steps]
            key = (self._chosen(Decisions(Replay(trace))), self.options, text)
            return cached(key, lambda: self.backend.generate(self.replay(trace).program))

    def _chosen(self, decisions: Decisions) -> Function:
        """The function under the values of the choices that the program declares."""
        declared = self.function.choices
        if not declared:
            return self.function

        def define(pick: Picker) -> dict[str, int]:
            why = "the program does not list it"
            return {name: pick.option(name, own[0], own, why=why) for name, own in declared}

        values = decisions.decide("program", None, "what the program declares", define)
        if all(values[name] == own[0] for name, own in declared):
            return self.function
        traced = self.traced
        function = frontend.trace(traced.program, {**traced.dims, **values}, traced.axes)
        if _signature(function) != _signature(self.function):
            raise ArgumentError(
                f"a choice changes the parameters or the results of `{function.name}`",
                span=function.span,
                help="a Choice may shape the work alone; use a DimVar for the size of a tensor",
            )
        return function


def _signature(function: Function) -> list[str]:
    values = (*function.body.params, *function.body.results)
    return [*(p.name for p in function.params), *(f"{x.type.dtype}{x.type.shape}" for x in values)]
