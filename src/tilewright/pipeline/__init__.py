"""The one route from a traced function to a lowered program.

`compile`, `analyze`, `emit`, `tune` and `export` all take it, so an option of one works for all.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright.backends.base import Options, Pass
from tilewright.ir import Function, print_function, verify
from tilewright.layout import MeshAxis
from tilewright.lower.host import HostProgram
from tilewright.lower.printer import print_host
from tilewright.lower.verifier import verify_host
from tilewright.schedule.decisions import Decisions, Picker
from tilewright.schedule.strategy import STRATEGIES, apply_strategy, has_unplaced_product

Stage: TypeAlias = Function | HostProgram
Observer: TypeAlias = Callable[[str, Stage], None]
"""Sees the name and the result of each pass."""


def run(
    function: Function,
    options: Options,
    decisions: Decisions | None = None,
    observe: Observer | None = None,
) -> HostProgram:
    """Each choice is put to `decisions`. Without them, each takes its default."""
    decisions = decisions or Decisions()
    program: Stage = _with_strategy(function, options.matmul_strategy, decisions)
    steps = _passes(function, options, decisions)
    for step in steps:
        program = step.run(program)
        if os.environ.get("TILEWRIGHT_VERIFY"):
            if isinstance(program, Function):  # `partition` leaves the meshes open
                verify(program, _coordinates(program) if options.devices else ())
            else:
                verify_host(program, is_final=step is steps[-1])
        if observe:
            observe(step.name, program)
    assert isinstance(program, HostProgram)
    return program


def _passes(function: Function, options: Options, decisions: Decisions) -> Sequence[Pass]:
    own = options.backend.passes(function, options, decisions)
    if not (devices := options.devices):
        return own
    from tilewright.distributed import program

    shared = (Pass(*named) for named in program.passes(devices).items())
    return *shared, Pass.of(program.fix_rank, devices.rank), *own


def pass_names(function: Function, options: Options) -> list[str]:
    return [step.name for step in _passes(function, options, Decisions())]


def _coordinates(function: Function) -> set[MeshAxis]:
    return {x for node in function.body.walk() for x in node.variables if isinstance(x, MeshAxis)}


def print_stage(program: Stage, *, with_source: bool = False) -> str:
    if isinstance(program, Function):
        return print_function(program, with_source=with_source)
    return print_host(program, with_source=with_source)


def _with_strategy(function: Function, forced: str | None, decisions: Decisions) -> Function:
    def define(pick: Picker) -> str:
        return str(pick.option("strategy", forced or STRATEGIES[0], STRATEGIES))

    if not has_unplaced_product(function):
        return function
    return apply_strategy(function, decisions.decide("edges", None, "tiles that overhang", define))
