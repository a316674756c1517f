"""Runs neighbouring layers band by band, so that what passes between them stays in one core.

A chain is a run of nests, one of them a convolution or a pool, whose results nothing else reads but
for the last. Each trip of a parallel loop takes a band of the last nest's outermost loop, and first
computes the rows of the others that the band reads, in temporaries of its thread. Rows that the
windows of two bands reach are computed by both. A batch of large images, or one of an open size, is
cut image by image, and any other as one tall image.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cpu.costs import vector_cycles
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.matmul.product import find_product
from tilewright.lower import host
from tilewright.lower.buffers import Buffer, Frame
from tilewright.lower.contraction import by_stride, find_contraction, merged_loops
from tilewright.lower.kernels import site_identity
from tilewright.lower.nest import LOAD, STORE, Access, Nest
from tilewright.lower.ordered import OrderedNest
from tilewright.schedule.decisions import Decisions, Picker
from tilewright.sym import Int, Var, VarKind

_LONGEST = 7
_BARRIER_CYCLES = 2000
_FETCHED, _SPILLED, _SHARED = 0.05, 0.1, 0.4
"""The cycles for a byte of weights, which is fetched ahead; for one that leaves the L2 cache; and
for one that threads pass to each other."""


class _Reach(NamedTuple):
    """In trip `i` of the banded loop, an access stays between `low` and `high` plus `i * step`."""

    step: int
    low: int
    high: int


class _Link(NamedTuple):
    """A nest that can be cut into bands along the loop `axis`."""

    compute: host.Compute
    axis: int
    rows: int
    writes: Mapping[Buffer, _Reach]
    reads: Sequence[tuple[Buffer, _Reach | None]]
    cycles: float
    """For each row."""
    fixed_bytes: int
    """What every band reads, such as weights."""
    batch: Nest | None = None
    """If the link is for one image: the nest of them all, whose last loop counts them."""

    @property
    def images(self) -> Int:
        return self.batch.extents[-1] if self.batch else 1


def _reach(nest: Nest, access: Access, axis: int) -> _Reach | None:
    """A guard bounds what its loops add, unless it is along `axis`."""
    steps = {at: sym.upper_bound(access.step(at)) for at in access.axes}
    low = high = sym.upper_bound(access.offset)
    for index, limit in access.guards:
        own = {at: sym.upper_bound(index.step(at)) for at in index.moving}
        pitch = min((steps.get(at, 0) // step for at, step in own.items()), default=0)
        if axis not in own and pitch > 0 and all(steps.get(at) == pitch * own[at] for at in own):
            low -= pitch * sym.upper_bound(index.offset)
            high += pitch * (sym.upper_bound(limit) - 1 - sym.upper_bound(index.offset))
            steps = {at: step for at, step in steps.items() if at not in own}
    step = steps.pop(axis, 0)
    moves = [step * (sym.upper_bound(nest.extents[at]) - 1) for at, step in steps.items()]
    reach = _Reach(step, low + sum(min(0, x) for x in moves), high + sum(max(0, x) for x in moves))
    return reach if step > 0 and not access.jumps else None


def _stacked(nest: Nest, loops: Sequence[int]) -> Nest:
    tall = merged_loops(nest, [loops[:2]])
    is_product = find_product(nest.coalesced(), 1) is not None
    direct = [tall.out, *(term.access for term in tall.terms if term.access)]
    return nest if any(x.jumps for x in (tall.accesses if is_product else direct)) else tall


def _link(statement: host.Statement, isa: Isa) -> _Link | None:
    if not isinstance(statement, host.Compute) or isinstance(statement.nest, OrderedNest):
        return None
    nest = statement.nest
    numbers = [[x.offset, x.strides, [limit for _, limit in x.guards]] for x in nest.accesses]
    if nest.scatter or not nest.kept or sym.free_vars(numbers) or 0 in nest.extents:
        return None
    loops = by_stride(nest.out, nest.kept)
    guards = (index for access in nest.accesses for index, _ in access.guards)
    if (
        len(loops) < 4
        or any(x.jumps for x in nest.accesses)
        or any(x.step(loops[0]) for x in guards)
    ):
        return _link_of(statement, nest, isa)
    others = [axis for axis in range(len(nest.extents)) if axis != loops[0]]
    image = _link_of(statement, nest.with_loops(others), isa)
    if image and image.rows * _row_bytes(image) > image.fixed_bytes:
        return image._replace(batch=nest.with_loops([*others, loops[0]]))
    return _link_of(statement, _stacked(nest, loops), isa)


def _link_of(statement: host.Compute, nest: Nest, isa: Isa) -> _Link | None:
    if sym.free_vars(nest.extents):
        return None
    axis = max(nest.kept, key=lambda at: sym.upper_bound(nest.out.step(at)))
    writes, reads, fixed = {}, [], 0
    for out in (nest.out, *(x.access for x in nest.terms if x.op is STORE and x.access)):
        own = _reach(nest, out, axis)
        if not own or not out.buffer or out.buffer in writes or own.high - own.low >= own.step:
            return None
        writes[out.buffer] = own
    for term in nest.terms:
        if term.op is LOAD and (access := term.access) and access.buffer:
            reads.append((access.buffer, None if term.args else _reach(nest, access, axis)))
            size = math.prod(sym.upper_bound(nest.extents[at]) for at in access.axes)
            fixed += size * access.dtype.itemsize * (axis not in access.axes)
    rows, points = sym.upper_bound(nest.extents[axis]), nest.most_points
    each = 0.6 if find_contraction(nest) else 1 if nest.slides else vector_cycles(nest) / 2
    return _Link(
        statement._replace(nest=nest),
        axis,
        rows,
        writes,
        reads,
        each * points / rows / isa.lanes,
        fixed,
    )


def _needed(
    chain: Sequence[_Link], starts: Sequence[Int], counts: Sequence[int]
) -> tuple[Int, Int]:
    """The first and the last row of `chain[0]` that these bands of the other links read."""
    lows, highs = [], []
    for link, start, count in zip(chain[1:], starts, counts, strict=True):
        for buffer, read in link.reads:
            if read and (written := chain[0].writes.get(buffer)):
                first = start * read.step + read.low - written.low
                last = (start + count - 1) * read.step + read.high - written.low
                lows.append(sym.floordiv(first, written.step))
                highs.append(sym.floordiv(last, written.step))
    return sym.minimum(*lows), sym.maximum(*highs)


def _bands(
    chain: Sequence[_Link], size: int, trips: Sequence[Int], counts: Sequence[int] = ()
) -> tuple[list[list[Int]], list[int]]:
    """Where each link's band starts in each trip, and its rows, which are the same in all."""
    starts, found = [[trip * size] for trip in trips], [size]
    for at in reversed(range(len(chain) - 1)):
        rows, needs = chain[at].rows, [_needed(chain[at:], own, found) for own in starts]
        lengths = (sym.minimum(rows - 1, last) - sym.maximum(0, first) + 1 for first, last in needs)
        found.insert(0, counts[at] if counts else max(1, *map(sym.upper_bound, lengths)))
        for own, (first, _) in zip(starts, needs, strict=True):
            own.insert(0, sym.maximum(0, sym.minimum(first, rows - found[0])))
    return starts, found


def _row_bytes(link: _Link) -> int:
    return sum(x.step for x in link.writes.values()) * link.compute.nest.out.dtype.itemsize


def _gain(chain: Sequence[_Link], size: int, isa: Isa, threads: int) -> float:
    """The cycles that bands of this size save."""
    trips, room = -(-chain[-1].rows // size), isa.cache_bytes[1] / 2
    counts = _bands(chain, size, sorted({0, trips // 2, trips - 1}))[1]
    apart, band, held, images = 0.0, 0.0, 0.0, max(1, sym.lower_bound(chain[0].images))
    for link, count in zip(chain, counts, strict=True):
        passed = _row_bytes(link) * (link is not chain[-1])
        way = _SHARED if threads > 1 else _SPILLED * (passed * images * link.rows > room)
        whole = images * link.rows * (link.cycles + passed * way)
        apart += (whole + link.fixed_bytes * _FETCHED) / threads
        band += count * link.cycles + link.fixed_bytes * _FETCHED
        held += count * passed
    band += held * _SPILLED * (held > room) + len(chain) * _BARRIER_CYCLES / 4
    barriers = (len(chain) - 1) * _BARRIER_CYCLES * (threads > 1)
    return apart + barriers - band * -(-images * trips // threads)


def chain_layers(
    program: host.HostProgram, decisions: Decisions, isa: Isa, threads: int
) -> host.HostProgram:
    """The site `chain` chooses the rows of a band, of which 0 leaves the layers apart."""
    body = program.body
    if not any(isinstance(x, host.Compute) and x.nest.slides for x in body):
        return program
    links, temporaries = [_link(x, isa) for x in body], {*program.frame.slots}
    users: dict[Buffer, list[int]] = defaultdict(list)
    for at, statement in enumerate(body):
        for buffer in (x for each in host.walk([statement]) for x in host.buffers_of(each)):
            users[buffer].append(at)

    def chains(stop: int) -> Iterator[list[_Link]]:
        chain: list[_Link] = []
        for at in range(stop - 1, max(-1, stop - 1 - _LONGEST), -1):
            if (link := links[at]) is None:
                return
            is_own = all(
                x in temporaries and at == users[x][0] < users[x][-1] < stop for x in link.writes
            )
            if chain and not (is_own and _passes_on(link, chain)):
                return
            chain = [link, *chain]
            if chain[1:] and any(x.compute.nest.slides for x in chain):
                yield chain

    best: list[tuple[float, list[_Link], int]] = [(0.0, [], 0)]
    """For the statements before each position: the most gain, and the chain that ends there."""
    for stop in range(1, len(body) + 1):
        options = [(best[-1][0], list[_Link](), 0)]
        for chain in chains(stop):
            gains = ((_gain(chain, size, isa, threads), size) for size in _sizes(chain, threads))
            options += [(best[-len(chain)][0] + gain, chain, size) for gain, size in gains]
        best.append(max(options, key=lambda option: option[0]))
    found: list[tuple[int, list[_Link], int]] = []
    stop = len(body)
    while stop:
        _, chain, size = best[stop]
        stop -= len(chain) or 1
        found += [(stop, chain, size)] * bool(chain)
    chosen = [
        (at, chain, _decide(decisions, chain, size, threads)) for at, chain, size in found[::-1]
    ]
    body = [*body]
    for at, chain, size in reversed(chosen):
        if size:
            body[at : at + len(chain)] = [_loop(chain, size)]
            temporaries.difference_update(x for link in chain[:-1] for x in link.writes)
    frame = replace(program.frame, slots=[x for x in program.frame.slots if x in temporaries])
    return program._replace(body=body, frame=frame)


def _passes_on(link: _Link, chain: Sequence[_Link]) -> bool:
    """Whether the chain only reads its results, and each of its bands some rows of them, in
    elements of the size that was written."""
    reads = (read for later in chain for buffer, read in later.reads if buffer in link.writes)
    written = {buffer for later in chain for buffer in later.writes}
    accesses = (x for each in (link, *chain) for x in each.compute.nest.accesses)
    sizes = {(x.buffer, x.dtype.itemsize) for x in accesses if x.buffer in link.writes}
    is_alike = len(sizes) == len(link.writes)
    is_apart = written.isdisjoint(link.compute.nest.buffers)
    return all(reads) and is_alike and is_apart and all(_keeps_to_image(link, x) for x in chain)


def _keeps_to_image(link: _Link, later: _Link) -> bool:
    """Whether each image of `later` reads only what `link` writes for the same one."""
    if not (link.batch and later.batch and link.images == later.images):
        return link.batch is later.batch
    written, read = (
        [(x.buffer, _reach(nest, x, len(nest.extents) - 1)) for x in nest.accesses if x.buffer]
        for nest in (link.batch, later.batch)
    )
    return all(
        own and its and own.step == its.step and own.low <= its.low and its.high <= own.high
        for buffer, own in written
        for other, its in read
        if buffer is other and buffer in link.writes
    )


def _sizes(chain: Sequence[_Link], threads: int) -> list[int]:
    rows = chain[-1].rows
    return sorted({-(-rows // (threads * n)) for n in (1, 2, 3, 4, 7, 14, 28, 56, 112)} - {rows})


def _decide(decisions: Decisions, chain: Sequence[_Link], size: int, threads: int) -> int:
    def define(pick: Picker) -> int:
        return pick.option("rows", size, range(chain[-1].rows), [0, *_sizes(chain, threads)])

    identity = tuple(site_identity(link.compute.nest) for link in chain)
    return decisions.decide(
        "chain", identity, f"{len(chain)} layers, {chain[-1].rows} rows", define
    )


def _loop(chain: Sequence[_Link], size: int) -> host.For:
    trips, frame = -(-chain[-1].rows // size), Frame()
    var, images = Var("band", 0, trips - 1, VarKind.LOOP), chain[0].images
    image = Var("image", 0, sym.upper_bound(images) - 1, VarKind.LOOP)
    counts = _bands(chain, size, range(trips))[1]
    (starts,), _ = _bands(chain, size, [var], counts)
    places: dict[Buffer | None, tuple[Buffer, Int]] = {}
    for link, start, count in zip(chain[:-1], starts, counts, strict=False):
        sizes = {x.buffer: x.dtype.itemsize for x in link.compute.nest.accesses}
        for buffer, (step, low, _) in link.writes.items():
            places[buffer] = frame.reserve(count * step * sizes[buffer]), start * step + low
    body: list[host.Statement] = []
    for link, start, count in zip(chain, starts, counts, strict=True):

        def moved(access: Access, axis: int = link.axis, start: Int = start) -> Access:
            buffer, first = places.get(access.buffer, (access.buffer, 0))
            offset = access.offset + start * access.step(axis) - first
            if chain[0].batch and buffer is access.buffer:
                offset += image * access.step(-1)
            return access._replace(buffer=buffer, offset=offset)

        nest = (link.batch or link.compute.nest).with_accesses(moved)
        nest = nest.with_loops(range(len(link.compute.nest.extents)))
        extents = [*nest.extents]
        is_ragged = link is chain[-1] and link.rows % size
        extents[link.axis] = sym.minimum(count, link.rows - start) if is_ragged else count
        body.append(link.compute._replace(nest=replace(nest, extents=tuple(extents))))
    bands = host.For(var, 0, trips, 1, body, True)
    loop = host.For(image, 0, images, 1, [bands], True) if chain[0].batch else bands
    return loop._replace(frame=frame)
