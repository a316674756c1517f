"""Spells the load of a vector whose lanes are evenly spaced, and may leave their tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from tilewright import sym
from tilewright.backends.cpu import spelling
from tilewright.lower.nest import LOAD, Access, Jump, Nest, Term
from tilewright.ops import elementwise as ew
from tilewright.sym import Int


class _Place(Protocol):
    """A point in a kernel's body."""

    vector_axis: int

    @property
    def lanes(self) -> str: ...
    def number(self, value: Int) -> str: ...
    def position(self, access: Access, at: Mapping[int, str] | None = None) -> str: ...
    def in_lane(self, access: Access) -> str: ...
    def jumps_inside(self, access: Access) -> list[Jump] | None: ...


def load(bits: int, address: str, step: str, lanes: str) -> str:
    """Stored bits that lie `step` elements apart."""
    if step == "0":
        return f"tw_splat(tw_v{bits}, *({address}))"
    if step == "1" and not (bits == 64 and lanes.isdigit()):
        return f"tw_load{bits}({address}, {lanes})"
    if (bits, step, lanes) == (32, "2", "TW_LANES"):
        return f"tw_load_even({address})"
    if (step, lanes) == ("-1", "TW_LANES"):
        return f"tw_reversed(tw_load{bits}({address} + 1 - {lanes}, {lanes}))"
    if is_constant(lanes) and bits != 16:  # GCC inserts those from memory only in a loop
        return f"tw_load_spaced(tw_v{bits}, {address}, {step}, {lanes})"
    gather = "tw_gather_whole" if is_constant(lanes) else "tw_gather"
    return f"{gather}(tw_v{bits}, {address} + lane * (int64_t){step}, {lanes})"


def shared_indices(nest: Nest, load: Term, axis: int) -> Access | None:
    """Where the lanes of a gather find their positions, if many rows take the same. Those often
    count up, as in a pad or a roll, and then a test for that is well predicted."""
    if not load.access or load.access.jumps or load.access.step(axis) != 0:
        return None
    (index,) = load.args
    while index.check or index.op is ew.ADD or (index.op is ew.CAST and index.dtype.bits == 64):
        index, *others = [arg for arg in index.args if axis in nest.axes[arg]]
        if others:
            return None
    access = index.access if index.op is LOAD and not index.args else None
    if not access or access.guards or access.jumps or access.step(axis) != 1:
        return None
    is_wide = index.dtype.is_integer and index.dtype.bits >= 32
    return access if is_wide and load.value == 1 and access.axes < nest.axes[load] else None


def is_constant(lanes: str) -> bool:
    return lanes == "TW_LANES" or lanes.isdigit()


def holds(
    body: _Place, guards: Sequence[tuple[Access, Int]], at: Mapping[int, str] | None = None
) -> str:
    """Whether the first lane meets these guards, at the present indices or those of `at`."""
    return " && ".join(_is_below(body.position(x, at), body.number(limit)) for x, limit in guards)


def _is_below(index: str, limit: str) -> str:
    return f"(uint64_t)({index}) < (uint64_t){limit}"


def lane_range(body: _Place, access: Access) -> tuple[str, str]:
    """The first lane that meets every guard, and the one after the last."""
    first, end = "0", body.lanes
    for index, limit in access.guards:
        at, size = body.position(index), body.number(limit)
        if (stride := index.step(body.vector_axis)) == 0:
            end = f"({_is_below(at, size)} ? {end} : 0)"
            continue
        step = body.number(stride)
        end = f"tw_min({end}, tw_steps_within({size} - ({at}), {step}))"
        if not sym.proves_le(0, index.offset):
            first = f"tw_max({first}, tw_steps_within(-({at}), {step}))"
    return first, end


def guarded_load(body: _Place, term: Term) -> str:
    """Unless it jumps, the lanes that are inside its tensor are one range."""
    access, dtype = term.access, term.dtype
    assert access is not None and isinstance(term.value, int | float)
    bits, address = spelling.stored_bits(dtype), body.position(access)
    step, fill = body.number(access.step(body.vector_axis)), spelling.constant(dtype, term.value)
    indices = [index for index, _ in access.guards]
    if any(body.jumps_inside(x) != [] for x in (access, *indices)):
        tests = (_is_below(body.in_lane(x), body.number(limit)) for x, limit in access.guards)
        read = f"raw_[lane] = *({body.in_lane(access)}), inside_[lane] = -1;"
        return (
            f"({{ tw_v{bits} raw_ = {{0}}; tw_vi inside_ = {{0}}; "
            f"for (int lane = 0; lane < {body.lanes}; lane++) if ({' && '.join(tests)}) {read} "
            f"{spelling.select(dtype, 'inside_', spelling.decode(dtype, 'raw_'), fill)}; }})"
        )
    whole = spelling.decode(dtype, load(bits, address, step, body.lanes))
    if all(index.step(body.vector_axis) == 0 for index in indices):
        return f"(__builtin_expect({holds(body, access.guards)}, 1) ? {whole} : {fill})"
    first, end = lane_range(body, access)
    if first == "0":
        some = load(bits, address, step, "to_")
    elif bits == 32 and step == "1":
        some = f"tw_load_between({address}, from_, to_)"
    else:
        some = f"tw_gather_between(tw_v{bits}, {address} + lane * (int64_t){step}, from_, to_)"
    mixed = spelling.select(dtype, "tw_between(from_, to_)", spelling.decode(dtype, some), fill)
    return (
        f"({{ const int64_t from_ = {first}, to_ = {end}; "
        f"to_ - from_ == {body.lanes} ? {whole} : to_ <= from_ ? {fill} : {mixed}; }})"
    )
