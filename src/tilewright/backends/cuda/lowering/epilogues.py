"""Moves elementwise work into the convolutions and matmuls whose results it reads.

Fusion stops at a reshape, a crop, a change of layout, and where several kernels each write one
phase of a transposed convolution. Here those are only strides and guards of the store.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.lowering.tile_sizes import usual
from tilewright.backends.cuda.lowering.tiles import Chip
from tilewright.backends.cuda.lowering.tilings import tiling_of
from tilewright.ir import DType
from tilewright.lower import host
from tilewright.lower.buffers import Buffer
from tilewright.lower.contraction import by_stride, find_matmul
from tilewright.lower.join import MOST_TERMS, commute, is_movable
from tilewright.lower.loops import is_below, refined, substituted, writer_indices
from tilewright.lower.nest import Access, Nest
from tilewright.lower.ordered import OrderedNest
from tilewright.sym import Int
from tilewright.sym.bounds import exact_quotient

_FARTHEST = 64
"""The most statements that work is moved past."""
_LEAST_RUN, _FEW_RESULTS = 7, 1 << 16
"""Shorter runs are stored too slowly, unless there are so few that a launch costs more."""


def fuse_epilogues(program: host.HostProgram, chip: Chip) -> host.HostProgram:
    """No two values may share a temporary yet."""
    if not any(isinstance(x, host.Compute) and _takes(x.nest) for x in host.walk(program.body)):
        return program
    uses = host.use_counts(program.body)
    temporaries, gone = {*program.frame.slots}, set[Buffer]()

    def absorbs(reader: host.Compute, buffer: Buffer, done: list[host.Statement]) -> bool:
        writers: dict[int, host.Compute] = {}
        for at, earlier in reversed([*enumerate(done)][-_FARTHEST:]):
            if len(writers) == uses[buffer] - 1 or not isinstance(earlier, host.Compute):
                break
            if buffer in earlier.nest.written:
                writers[at] = earlier
            elif not commute(earlier.nest, reader.nest):
                break
        if len(writers) < uses[buffer] - 1 or not any(_takes(x.nest) for x in writers.values()):
            return False
        if len(writers) > 1 and reader.nest.out.buffer in reader.nest.loaded:
            return False
        nests = [*filter(None, (_followed(x.nest, reader.nest, chip) for x in writers.values()))]
        if len(nests) < len(writers):
            return False
        uses.subtract(b for x in (reader, *writers.values()) for b in {*x.nest.buffers})
        uses.update(b for nest in nests for b in {*nest.buffers})
        for (at, writer), nest in zip(writers.items(), nests, strict=True):
            summary = host.joined_summary(writer, reader)
            done[at] = writer._replace(nest=nest, summary=summary, boundary=reader.boundary)
        gone.add(buffer)
        return True

    def block(body: Sequence[host.Statement]) -> list[host.Statement]:
        done: list[host.Statement] = []
        for x in body:
            if not (isinstance(x, host.Compute) and _is_elementwise(x.nest)):
                done.append(host.with_host_blocks(x, block))
            elif not any(absorbs(x, b, done) for b in x.nest.buffers if b in temporaries):
                done.append(x)
        return done

    body = block(program.body)
    return host.without_slots(program._replace(body=body), gone)


def _takes(nest: Nest) -> bool:
    return nest.slides or find_matmul(nest) is not None


def _is_elementwise(nest: Nest) -> bool:
    is_plain = not (nest.reduced or nest.scatter or isinstance(nest, OrderedNest))
    return is_plain and len(nest.stores) == 1 and is_movable(nest) and not nest.gathers


def _followed(writer: Nest, reader: Nest, chip: Chip) -> Nest | None:
    """`writer`, which then stores what `reader` makes of its result."""
    out, matmul = writer.out, not writer.slides and find_matmul(writer)
    reader = reader.coalesced() if matmul else reader.with_loops(_long_loops(reader))
    loads = {term.access for term in reader.reads(out.buffer)}
    is_plain = len(writer.stores) == 1 and not (writer.scatter or isinstance(writer, OrderedNest))
    if not is_plain or len(loads) != 1 or not out.axes.isdisjoint(writer.reduced):
        return None
    (load,) = loads
    assert load is not None
    is_apart = out.buffer not in writer.loaded | reader.written
    if not is_apart or reader.out.buffer in writer.loaded or load.dtype is not out.dtype:
        return None
    if out.jumps or len(writer.terms) + len(reader.terms) > MOST_TERMS:
        return None
    before = writer
    if matmul and is_movable(writer):  # a reshape may take its rows apart
        writer = refined(writer, out, load, reader.extents)
    if (indices := _reader_indices(writer, load, reader.extents)) is None:
        return None
    pairs = zip(indices, reader.extents, strict=True)
    bounds = [x for x in pairs if not is_below(x[0], writer.extents, x[1])] + [*out.guards]

    def guarded(access: Access) -> Access:
        own = tuple(bound for bound in bounds if not bound[0].axes.isdisjoint(access.axes))
        return access._replace(guards=own) if access.buffer else access

    moved = substituted(reader, indices, writer.extents).with_accesses(guarded)
    moved = moved.replacing(dict.fromkeys(moved.reads(out.buffer), writer.root))
    runs = (usual(writer.extents[axis]) for axis in moved.out.axes if moved.out.step(axis) == 1)
    is_quick = max(runs, default=1) >= _LEAST_RUN
    is_quick = is_quick or sym.upper_bound(writer.results) <= _FEW_RESULTS
    if not is_quick or len(moved.out.guards) < len(bounds):
        return None
    made = replace(writer, root=moved.root, out=moved.out)
    return made if not matmul or _is_as_quick(made, before, chip) else None


def _is_as_quick(new: Nest, old: Nest, chip: Chip) -> bool:
    """Whether a matmul keeps its tile and about as many of them, and writes whole lines of no more
    bytes."""
    after, before = tiling_of(new, chip), tiling_of(old, chip)
    runs = (axis for axis in after.nest.kept if after.nest.out.step(axis) == 1)
    if new.out.guards or new.out.dtype.bits > old.out.dtype.bits or after.tile != before.tile:
        return False
    is_along = any(after.sizes[axis] >= _LEAST_RUN for axis in runs)
    return is_along and sym.proves_le(8 * after.count, 9 * before.count)


def _long_loops(nest: Nest) -> list[int]:
    return [axis for axis, extent in enumerate(nest.extents) if extent != 1]


def _reader_indices(writer: Nest, load: Access, extents: Sequence[Int]) -> list[Access] | None:
    """The trip of the reader that takes what each trip of the writer stores. It may lie outside
    the reader's loops, if those crop the tensor."""
    order = by_stride(load, range(len(extents)))
    if not order or any(
        sym.lower_bound(load.step(axis)) < 0 or load.step(axis) == 0 for axis in order
    ):
        return None
    room: list[Int] = [1 << 62] * len(order)
    for outer, inner in itertools.pairwise(order):
        if (size := exact_quotient(load.step(outer), load.step(inner))) is None:
            return None
        room[inner] = size
    whole = load._replace(offset=0)
    read = writer_indices(whole, room, load, extents)
    written = writer_indices(whole, room, writer.out._replace(guards=()), writer.extents)
    if not (read and written) or any(x.axes != {at} for at, x in enumerate(read)):
        return None
    pairs = zip(written, read, strict=True)
    return [Access(None, DType.i64, x.offset - first.offset, x.strides) for x, first in pairs]
