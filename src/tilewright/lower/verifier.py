"""Checks what every pass on a host program, and every back end, may rely on."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.errors import InternalError
from tilewright.lower import host
from tilewright.lower.buffers import Buffer
from tilewright.lower.nest import Nest
from tilewright.sym import Var


def verify_host(program: host.HostProgram, *, is_final: bool = False) -> None:
    """Raises `InternalError` if it is malformed. In a final one, all work has a kernel."""
    buffers = {*program.arguments, *filter(None, [program.status])}
    for statement in program.preparation:
        written = host.written_by(statement)
        read = set(host.buffers_of(statement)) - written
        _expect(all(x.is_constant for x in read), statement, "it is prepared from a variable input")
        buffers |= written
    _verify(program.body, buffers | {*program.frame.slots}, set(program.dims), is_final)
    if host.communication(program.body):
        _verify_flights(program.body, {})


def _verify_flights(body: Sequence[host.Statement], flying: dict[Buffer, host.Start]) -> None:
    """Nothing overwrites the place that a collective under way reads, or uses the one that it
    writes. `flying` has those collectives by their targets. A view that moves from trip to trip
    is taken to be a slot that the trips use in turn."""
    for statement in body:
        if isinstance(statement, host.Wait):
            flying.pop(statement.target, None)
            continue
        for _, source, target, *_ in flying.values():
            uses = (source, host.written_by(statement)), (target, host.buffers_of(statement))
            for view, buffers in uses:
                is_apart = view.buffer not in buffers or not sym.is_static(view.offset)
                _expect(is_apart, statement, f"`{view.buffer}` is in flight")
        if isinstance(statement, host.Start):
            flying[statement.target.buffer] = statement
        for block in host.blocks(statement) * (1 + isinstance(statement, host.For)):
            _verify_flights(block, flying)


def _verify(
    body: Sequence[host.Statement], buffers: set[Buffer], outer: set[Var], is_final: bool
) -> None:
    known = set(outer)
    for statement in body:
        is_work = isinstance(statement, host.Compute | host.Grid)
        _expect(not (is_final and is_work), statement, "it has no kernel")
        missing = [x.name for x in host.buffers_of(statement) if x not in buffers]
        _expect(not missing, statement, f"the buffers {missing} are not in scope")
        _expect(
            not any(x.is_constant for x in host.written_by(statement)),
            statement,
            "it writes a weight",
        )
        unbound = sym.free_vars(_expressions(statement)) - known
        _expect(not unbound, statement, f"unbound variables {sorted(map(str, unbound))}")
        inner, scope = known, buffers
        if isinstance(statement, host.Read):
            known.add(statement.var)
        elif isinstance(statement, host.Compute):
            _expect(
                _is_whole(statement.nest), statement, "an access does not have the nest's loops"
            )
        elif isinstance(statement, host.For):
            inner = known | {statement.var}
            read = {x.var for x in statement.body if isinstance(x, host.Read)}
            _expect(
                sym.free_vars([statement.until]) <= inner | read, statement, "its end is unbound"
            )
            scope = buffers.union(statement.frame.slots) if statement.frame else buffers
        for block in host.blocks(statement):
            _verify(block, scope, inner, is_final)


def _expressions(statement: host.Statement) -> Sequence[object]:
    if isinstance(statement, host.Compute):
        nest = statement.nest
        return [nest.extents, nest.accesses, nest.scatter, [term.value for term in nest.terms]]
    if isinstance(statement, host.Grid):
        return [*statement.inputs.values(), *statement.outputs, statement.loop.attrs["stop"]]
    if isinstance(statement, host.Launch):
        return [statement.blocks]
    if isinstance(statement, host.For):
        return statement[1:4]
    if isinstance(statement, host.Start | host.Wait):
        return [*statement.variables] if isinstance(statement, host.Start) else []
    if isinstance(statement, host.Check | host.Print):
        return [*statement[0].variables]
    return [statement.condition if isinstance(statement, host.If) else statement.source]


def _is_whole(nest: Nest) -> bool:
    loops = len(nest.extents)
    has_loops = all(len(access.strides) == loops for access in nest.accesses)
    return has_loops and all(0 <= axis < loops for axis in nest.reduced)


def _expect(condition: bool, statement: host.Statement, problem: str) -> None:
    if not condition:
        where = f"{type(statement).__name__} at {getattr(statement, 'span', None)}"
        raise InternalError(f"invalid host program: {where}: {problem}")
