"""The host program: launches, and the control flow around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewright.errors import Span
from tilewright.ir import Node, Value
from tilewright.lower.buffers import Buffer, Frame, View
from tilewright.lower.nest import Nest
from tilewright.sym import Int, Var


class Launch(NamedTuple):
    nest: Nest
    span: Span | None
    summary: str
    boundary: str = ""
    """Why its result is stored, and not fused into what reads it."""


class For(NamedTuple):
    var: Var
    start: Int
    stop: Int
    step: Int
    body: list[Statement]
    is_parallel: bool
    frame: Frame | None
    """The outermost parallel loop gives each thread temporaries of its own."""


class If(NamedTuple):
    condition: Int
    then: list[Statement]
    otherwise: list[Statement]


class Read(NamedTuple):
    var: Var
    source: View


class Check(NamedTuple):
    require: Node


class Grid(NamedTuple):
    """A parallel loop that is marked `tiles`: its body needs no buffers. Only a GPU has these."""

    loop: Node
    inputs: Mapping[Value, View]
    outputs: Sequence[View]


Statement: TypeAlias = Launch | For | If | Read | Check | Grid


class HostProgram(NamedTuple):
    arguments: tuple[Buffer, ...]
    """One per parameter, then one per result."""
    dims: tuple[Var, ...]
    frame: Frame
    body: list[Statement]
    aliases: Mapping[int, int]
    """Each result that is left in the memory of a donated parameter, and that parameter."""
    preparation: Sequence[Launch] = ()
    """Launches to run before the first call. Each fills a new buffer from bound weights alone."""


def blocks(statement: Statement) -> list[list[Statement]]:
    if isinstance(statement, If):
        return [statement.then, statement.otherwise]
    return [statement.body] if isinstance(statement, For) else []


def with_blocks(
    statement: Statement, change: Callable[[list[Statement]], list[Statement]]
) -> Statement:
    if isinstance(statement, If):
        return If(statement.condition, change(statement.then), change(statement.otherwise))
    return (
        statement._replace(body=change(statement.body)) if isinstance(statement, For) else statement
    )


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        for block in blocks(statement):
            yield from walk(block)
