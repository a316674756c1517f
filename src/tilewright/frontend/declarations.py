"""The decorators `@func` and `@module`, and what a program declares through them."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.errors import ArgumentError, ProgramError
from tilewright.frontend.imported import Imported
from tilewright.frontend.mesh import Mesh
from tilewright.frontend.programs import (
    Func,
    Method,
    Module,
    Program,
    as_target,
    as_topologies,
    definition_of,
    topologies_of,
)
from tilewright.frontend.source import Definition
from tilewright.layout import Topology
from tilewright.ops.specs import describe as describe_value


def func(
    function: Any = None,
    /,
    *,
    target: Any = None,
    topologies: Sequence[Topology] = (),
    mesh: Mesh | None = None,
) -> Any:
    """Declares a tensor function. Its body is read from its source when it is first traced."""
    if function is None:
        return lambda f: func(f, target=target, topologies=topologies, mesh=mesh)
    return Func(definition_of(function), as_target(target), as_topologies(topologies), mesh)


def module(
    cls: Any = None,
    /,
    *,
    entry: str | None = None,
    target: Any = None,
    topologies: Sequence[Topology] = (),
) -> Any:
    """Turns a class of @funcs into a module. `entry` names the function that running it runs."""
    if cls is None:
        target, topologies = as_target(target), as_topologies(topologies)
        return lambda c: module(c, entry=entry, target=target, topologies=topologies)
    if not isinstance(cls, type):
        raise ProgramError(
            f"@module cannot decorate {describe_value(cls)}",
            help="put it on a class; options go by keyword, as in `@module(entry=...)`",
        )
    members = {
        name: _member(name, member)
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if not name.startswith("__")
    }
    result = Module(cls.__name__, members, entry, target, as_topologies(topologies))
    if entry is not None:
        result.lookup(entry)
    return result


def _member(name: str, member: Any) -> Any:
    if isinstance(member, staticmethod):
        return member.__func__
    function = inspect.unwrap(member) if isinstance(member, FunctionType) else member
    if not isinstance(function, FunctionType):
        return member
    definition = Definition(function)
    definition.name = name
    takes_self = next(iter(definition.signature.parameters), None) == "self"
    return Method(definition, decorated=member) if takes_self else member


def entry_of(program: object) -> Func:
    if isinstance(program, Module):
        return program.entry_function()
    if not isinstance(program, Func):
        raise ArgumentError(
            f"{describe_value(program)} is not a program",
            help="pass a function decorated with @func, a class decorated with @module, or "
            'what `tilewright.load("file.py:Name")` returns',
        )
    return program


class ProgramInfo(NamedTuple):
    module: str | None
    function: str
    target: str | None
    device_count: int
    file: str | None


def describe(program: Program) -> ProgramInfo:
    """What a program declares, without tracing it."""
    if isinstance(program, Imported):
        own = ProgramInfo(None, program.name, None, 1, None)
        return (
            describe(program.original)._replace(function=program.name) if program.original else own
        )
    function = entry_of(program)
    owner = function.module
    target = function.target or (owner.target if owner else None)
    gpus = [t.size for t in topologies_of(function) if t.level == "gpu"]
    counts = [size for size in gpus if not isinstance(size, sym.Sym)]
    file = function.definition.file
    return ProgramInfo(
        owner.name if owner else None,
        function.name,
        target.name if target else None,
        max([target.device_count if target else 1, *counts]),
        None if file.startswith("<") else file,
    )
