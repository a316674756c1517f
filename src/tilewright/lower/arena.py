"""Places a frame's temporaries in one arena, where those that are never live together overlap."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.lower import host
from tilewright.lower.buffers import Buffer, Frame
from tilewright.sym import Int


class Arena(NamedTuple):
    offsets: dict[Buffer, int]
    """Of the temporaries whose size is a constant."""
    fixed_bytes: int
    slots: list[list[Buffer]]
    """The rest follow those. The temporaries of a slot take turns in it."""


def plan_arena(frame: Frame, body: Sequence[host.Statement], room: Callable[[int], int]) -> Arena:
    """`room` gives the bytes that a temporary takes, with its padding."""
    lives = _lifetimes(frame, body)
    offsets: dict[Buffer, int] = {}
    slots: list[list[Buffer]] = []
    live: list[tuple[int, int, int]] = []
    end = 0
    for buffer, (first, last) in sorted(lives.items(), key=lambda item: item[1]):
        size = buffer.bytes
        if isinstance(size, int):
            live = sorted(place for place in live if place[2] >= first)
            offsets[buffer] = start = _first_gap(live, room(size))
            live.append((start, start + room(size), last))
            end = max(end, start + room(size))
            continue
        free = [slot for slot in slots if lives[slot[-1]][1] < first]
        if not free:
            slots.append([buffer])
        else:
            min(free, key=lambda slot: _misfit(slot, buffer)).append(buffer)
    return Arena(offsets, end, slots)


def share_slots(program: host.HostProgram) -> host.HostProgram:
    """For a back end that allocates each slot by itself: temporaries take turns in fewer."""
    slots: dict[Buffer, Buffer] = {}

    def shared(frame: Frame, body: Sequence[host.Statement]) -> Frame:
        new, busy = Frame(), list[tuple[int, Buffer]]()
        for buffer, (first, last) in sorted(_lifetimes(frame, body).items(), key=lambda x: x[1][0]):
            new.free += [slot for end, slot in busy if end < first]
            slots[buffer] = new.take(buffer.bytes)
            busy = [*(held for held in busy if held[0] >= first), (last, slots[buffer])]
        return new

    def renamed(body: Sequence[host.Statement]) -> list[host.Statement]:
        new = []
        for statement in body:
            if isinstance(statement, host.For) and statement.frame:
                statement = statement._replace(frame=shared(statement.frame, statement.body))
            new.append(host.with_blocks(host.with_buffers(statement, slots), renamed))
        return new

    frame = shared(program.frame, program.body)
    return program._replace(frame=frame, body=renamed(program.body))


def _first_gap(taken: Sequence[tuple[int, int, int]], size: int) -> int:
    start = 0
    for low, high, _ in taken:
        if start + size <= low:
            break
        start = max(start, high)
    return start


def _misfit(slot: Sequence[Buffer], buffer: Buffer) -> tuple[bool, int]:
    sizes, (size, *_) = [size for other in slot for size in other.sizes], buffer.sizes
    return size not in sizes, abs(max(map(sym.upper_bound, sizes)) - sym.upper_bound(size))


def _lifetimes(frame: Frame, body: Sequence[host.Statement]) -> dict[Buffer, tuple[int, int]]:
    """Numbers the statements in order, and finds the first and the last that need each temporary.
    One that a loop inside its own block mentions is needed for all of that loop."""
    own, clock = set(frame.slots), itertools.count()
    lives: dict[Buffer, tuple[int, int]] = {}

    def scan(body: Sequence[host.Statement], depth: int) -> dict[Buffer, None]:
        """Gives the temporaries of outer blocks that these statements mention."""
        outer: dict[Buffer, None] = {}
        for statement in body:
            first = next(clock)
            inner = [x for block in host.blocks(statement) for x in scan(block, depth + 1)]
            last = next(clock)
            for buffer in filter(own.__contains__, [*host.buffers_of(statement), *inner]):
                if buffer.depth < depth:
                    outer[buffer] = None
                else:
                    lives[buffer] = lives.get(buffer, (first,))[0], last
        return outer

    scan(body, 0)
    return lives


def workspace_bytes(program: host.HostProgram, threads: int) -> Int:
    """Without padding. Each of the `threads` has its own frame of the largest parallel loop."""

    def frame_bytes(frame: Frame, body: Sequence[host.Statement]) -> Int:
        arena = plan_arena(frame, body, lambda size: size)
        slots = (sym.maximum(*(buffer.bytes for buffer in slot)) for slot in arena.slots)
        return sum(slots, arena.fixed_bytes)

    statements = (
        x.kernel.body if isinstance(x, host.Launch) else x for x in host.walk(program.body)
    )
    own = (
        frame_bytes(loop.frame, loop.body) * (threads if loop.is_parallel else 1)
        for loop in statements
        if isinstance(loop, host.For) and loop.frame
    )
    return frame_bytes(program.frame, program.body) + sym.maximum(0, *own)
