"""Moves the launches that depend only on bound weights to before the first call.

They move last, as launches, so that they keep their sites in a schedule.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.program import arguments_of, kernel_of
from tilewright.ir import PRINT
from tilewright.lower import arena, host
from tilewright.lower.bufferize import is_worth_keeping
from tilewright.lower.buffers import Buffer


def share_slots(program: host.HostProgram, bound: Collection[int]) -> host.HostProgram:
    """A temporary that will be prepared keeps a slot to itself."""
    fixed = fixed_slots(program, bound)
    shared = arena.share_slots(host.without_slots(program, fixed))
    return shared._replace(frame=replace(shared.frame, slots=[*shared.frame.slots, *fixed]))


def prepare(program: host.HostProgram, bound: Collection[int]) -> host.HostProgram:
    if not (fixed := fixed_slots(program, bound)):
        return program
    constants = {x: Buffer("prepared", x.sizes, is_constant=True) for x in fixed}
    constants |= {x: replace(x, is_constant=True) for x in _weights(program, bound)}
    early: list[host.Statement] = []

    def rest(body: Sequence[host.Statement]) -> list[host.Statement]:
        new: list[host.Statement] = []
        for x in body:
            place = new if constants.keys().isdisjoint(host.written_by(x)) else early
            place.append(host.with_blocks(host.with_buffers(x, constants), rest))
        return new

    arguments = tuple(constants.get(x, x) for x in program.arguments)
    body = rest(program.body)
    return host.without_slots(program, fixed)._replace(
        arguments=arguments, body=body, preparation=early
    )


def _weights(program: host.HostProgram, bound: Collection[int]) -> set[Buffer]:
    return {program.arguments[at] for at in bound}


def fixed_slots(program: host.HostProgram, bound: Collection[int]) -> dict[Buffer, None]:
    """The temporaries that every call fills alike, before it reads them."""
    if not (weights := _weights(program, bound)):
        return {}
    statements, outermost = [*host.walk(program.body)], {*map(id, program.body)}
    writers: dict[Buffer, list[host.Statement]] = defaultdict(list)
    read, rewritten = set[Buffer](), set[Buffer]()
    for statement in statements:
        for buffer in (written := host.written_by(statement)):
            writers[buffer].append(statement)
        rewritten |= written & read
        read |= {*host.buffers_of(statement)} - written

    def may_be_fixed(slot: Buffer) -> bool:
        own = writers[slot]
        sources = {x for each in own for x in host.buffers_of(each)} - {slot}
        is_once = len(own) == 1 or all(id(x) in outermost for x in own)
        is_small = is_worth_keeping(slot.bytes, [x.bytes for x in sources])
        return bool(sources) and is_once and is_small and all(map(_is_steady, own))

    fixed = dict.fromkeys(x for x in program.frame.slots if x not in rewritten and may_be_fixed(x))
    while True:
        known = weights | {*fixed}
        still = [x for x in fixed if all(known >= {*host.buffers_of(w)} for w in writers[x])]
        if len(still) == len(fixed):
            return fixed
        fixed = dict.fromkeys(still)


def _is_steady(work: host.Statement) -> bool:
    """Whether all that it does follows from its buffers. A launch that checks has the status."""
    if isinstance(work, host.Compute):
        values = [term.value for term in work.nest.terms]
        return not sym.free_vars([work.nest.extents, work.nest.accesses, values])
    if not isinstance(work, host.Launch) or sym.free_vars([work.blocks, arguments_of(work)]):
        return False
    return all(node.op is not PRINT for node in kernel_of(work).body.walk())
