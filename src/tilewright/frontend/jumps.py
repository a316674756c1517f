"""Rewrites `while`, `break` and `continue` as `for` loops, branches and flags.

A jump sets a flag, and what it would skip moves under an `if`. A loop ends after a trip that sets
its `stop` flag, and `while test: body` is an endless loop around `if test: body; else: break`.
The flags have names that no variable can have.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.frontend.liveness import VariableLiveness, reads

_DIRECTIONS = {ast.Lt: (1, 0), ast.LtE: (1, 1), ast.Gt: (-1, 0), ast.GtE: (-1, 1)}


class Counter(NamedTuple):
    """A variable that each trip of a `while` moves by `step`, towards a `bound` in its test."""

    name: str
    bound: ast.expr
    step: ast.expr
    direction: int
    includes_bound: int
    is_tested_first: bool


class While(ast.For):
    """Its `iter` is the test. With the variable `is_counted` set, trips do not test the counter."""

    counter: Counter | None
    unguarded: list[ast.stmt]
    """A trip that is known to take place."""
    breaks: bool


def stop_flag(loop: ast.stmt) -> str:
    return f"stop.{loop.lineno}"


def is_counted(loop: ast.stmt) -> str:
    return f"counted.{loop.lineno}"


def without_jumps(body: Sequence[ast.stmt], loop: ast.stmt | None = None) -> list[ast.stmt]:
    """`loop` is the one that the jumps of these statements leave."""
    new: list[ast.stmt] = []
    for at, statement in enumerate(body):
        if not _holds([statement], ast.While | ast.Break | ast.Continue, in_loops=True):
            new.append(statement)
        elif isinstance(statement, ast.For | ast.While):
            new += _loop(statement)
        elif isinstance(statement, ast.Break | ast.Continue):
            assert loop
            flags = [_skip_flag(loop), *[stop_flag(loop)] * isinstance(statement, ast.Break)]
            return [*new, *(_set(statement, flag, True) for flag in flags)]
        else:
            arms = {key: [*getattr(statement, key, ())] for key in ("body", "orelse")}
            rest = body[at + 1 :] if _holds([statement], ast.Break | ast.Continue) else ()
            onward = [arm for arm in arms.values() if not _always_jumps(arm)]
            if is_moved := rest and isinstance(statement, ast.If) and len(onward) < 2:
                for arm in onward:
                    arm += rest
            new.append(lowered := copy.copy(statement))
            vars(lowered).update({key: without_jumps(arm, loop) for key, arm in arms.items()})
            if rest and loop and not is_moved:
                new.append(_unless(rest[0], _skip_flag(loop), without_jumps(rest, loop)))
            if rest:
                break
    return new


def _loop(old: ast.For | ast.While) -> list[ast.stmt]:
    stop, breaks = stop_flag(old), _holds(old.body, ast.Break)
    trip = [_set(old, _skip_flag(old), False), *without_jumps(old.body, old)]
    if isinstance(old, ast.For):
        loop = copy.copy(old)
        loop.body = [_unless(old, stop, trip)] if breaks else trip
        return [*[_set(old, stop, False)] * breaks, loop]
    name = _at(old, ast.Name, f"trip.{old.lineno}", ast.Store())
    new: While = _at(old, While, name, old.test, [], old.orelse)
    new.counter, new.unguarded, new.breaks = None, trip, breaks
    is_and = isinstance(old.test, ast.BoolOp) and isinstance(old.test.op, ast.And)
    tests = [*getattr(old.test, "values", ())] if is_and else [old.test]
    for at, test in enumerate(tests):
        if new.counter is None and (counter := _counter(test, old.body, at == 0)):
            new.counter, flag = counter, _at(test, ast.Name, is_counted(old), ast.Load())
            tests[at] = _at(test, ast.BoolOp, ast.Or(), [flag, test])
    for test in reversed(tests):
        trip = [_at(old, ast.If, test, trip, [_set(old, stop, True)])]
    new.body = [_unless(old, stop, trip)]
    return [_set(old, stop, False), new]


def _counter(test: ast.expr, body: Sequence[ast.stmt], is_first: bool) -> Counter | None:
    """For `i < n`, where one statement that no `continue` skips is `i += step`, and the like."""
    match test:
        case ast.Compare(ast.Name(name), [op], [bound]) if type(op) in _DIRECTIONS:
            direction, includes_bound = _DIRECTIONS[type(op)]
        case _:
            return None
    assigned = VariableLiveness(()).assigned
    moves = [statement for statement in _walk(body, in_loops=True) if name in assigned(statement)]
    match moves:
        case [ast.AugAssign(ast.Name(), sign, step)]:
            pass
        case [ast.Assign([ast.Name()], ast.BinOp(ast.Name(same), sign, step))] if same == name:
            pass
        case _:
            return None
    changing = {x for statement in _walk(body, in_loops=True) for x in assigned(statement)}
    if (
        moves[0] not in body
        or _holds(body[: body.index(moves[0])], ast.Continue)
        or not isinstance(sign, ast.Add if direction > 0 else ast.Sub)
        or changing & (reads(bound) | reads(step))
    ):
        return None
    return Counter(name, bound, step, direction, includes_bound, is_first)


def _walk(body: Sequence[ast.stmt], *, in_loops: bool) -> Iterator[ast.stmt]:
    pending = [*body]
    while pending:
        yield (statement := pending.pop())
        is_loop = isinstance(statement, ast.For | ast.While)
        if isinstance(statement, ast.If | ast.With) or (is_loop and in_loops):
            pending += [*vars(statement)["body"], *getattr(statement, "orelse", ())]


def _holds(body: Sequence[ast.stmt], kinds: Any, *, in_loops: bool = False) -> bool:
    return any(isinstance(statement, kinds) for statement in _walk(body, in_loops=in_loops))


def _always_jumps(body: Sequence[ast.stmt]) -> bool:
    return any(
        isinstance(last, ast.Break | ast.Continue)
        or (isinstance(last, ast.If) and _always_jumps(last.body) and _always_jumps(last.orelse))
        for last in body[-1:]
    )


def _skip_flag(loop: ast.stmt) -> str:
    return f"skip.{loop.lineno}"


def _at(place: ast.AST, kind: Any, *fields: Any) -> Any:
    return ast.copy_location(kind(*fields), place)


def _set(place: ast.stmt, flag: str, value: bool) -> Any:
    name = _at(place, ast.Name, flag, ast.Store())
    return _at(place, ast.Assign, [name], _at(place, ast.Constant, value))


def _unless(place: ast.stmt, flag: str, body: Sequence[ast.stmt]) -> Any:
    test = _at(place, ast.UnaryOp, ast.Not(), _at(place, ast.Name, flag, ast.Load()))
    return _at(place, ast.If, test, body, [])
