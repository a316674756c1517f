"""What the two forms of a kernel without a matmul share: passes, vector loops and reductions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from tilewright import sym
from tilewright.backends import c_text
from tilewright.backends.cpu import spelling
from tilewright.backends.cpu.body import FULL, Body, KernelText
from tilewright.backends.cpu.choices import SweepChoices
from tilewright.backends.cpu.costs import is_costly, vector_cycles
from tilewright.backends.cpu.indices import Beyond
from tilewright.backends.cpu.isa import Isa
from tilewright.ir import DType
from tilewright.ir.graph import reachable
from tilewright.lower.contraction import merged_loops
from tilewright.lower.nest import LOAD, Access, Nest, Term
from tilewright.lower.sweeps import sweeps
from tilewright.ops import elementwise as ew
from tilewright.ops.reduce import ABS_MAX, MEAN, Reduction

LONG_UNIT = 1 << 24
"""A unit of work that may have more elements than this polls for an interrupt on its way."""
_LONG_CHAIN, _MOST_INTERLEAVED, _WORTH_INTERLEAVING = 14, 48, 1 << 14


def poll(body: Body, cycles: str) -> None:
    body.add(f"if (TW_POLL(cx, {cycles})) return 1;")


class Accumulator:
    """The running value of one reduction. Floats of any width run in f32."""

    def __init__(self, body: Body, term: Term) -> None:
        assert isinstance(term.op, Reduction)
        self.body, self.term, self.op = body, term, term.op
        self.dtype = term.dtype.wide
        self.type = spelling.vector_type(self.dtype)
        self.identity = spelling.constant(self.dtype, self.op.identity(term.dtype))
        self.name = body.name("total")
        self.rounds = term.dtype.is_float and self.op.combine is ew.ADD
        """Whether its error grows with the number of elements."""

    def combine(self, total: str, value: str) -> str:
        return spelling.compute(self.op.combine, self.dtype, [total, value])

    def element(self) -> str:
        value = self.body.value(self.term.args[0])
        if self.op is not ABS_MAX:
            return value
        return spelling.apply(ew.ABS, self.dtype, self.dtype, [value])

    def result(self, total: str) -> str:
        if self.op is MEAN:
            total = f"{total} / tw_float({self.body.points(self.body.nest.reduced, 'double')})"
        return spelling.narrowed(self.term.dtype, total)


def most_summed(nest: Nest) -> int:
    return sym.upper_bound(sym.product(nest.extents[axis] for axis in nest.reduced))


@contextmanager
def loops(body: Body, axes: Sequence[int], unrolls: bool = False) -> Iterator[None]:
    with ExitStack() as stack:
        for axis in axes:
            header = f"for (int64_t i{axis} = 0; i{axis} < {body.extent(axis)}; i{axis}++)"
            is_unrolled = unrolls and isinstance(body.nest.extents[axis], int)
            stack.enter_context(body.block("TW_UNROLL " * is_unrolled + header, {axis: f"i{axis}"}))
        yield


def computed(body: Body, roots: Sequence[Term]) -> set[Term]:
    """What a vector loop computes for these terms."""
    terms = reachable(roots, lambda term: () if term in body.overrides else term.args)
    return {term for term in terms if body.vector_axis in body.nest.axes[term]}


def interleaved(body: Body, roots: Sequence[Term]) -> int:
    """How many vectors should take turns in a loop. A processor finds too little to overlap in one
    long chain of ops, but each vector more is as much again for the C compiler."""
    nest, terms = body.nest, computed(body, roots)
    is_chain = len(terms) >= _LONG_CHAIN or any(map(is_costly, terms))
    is_large = nest.most_points >= _WORTH_INTERLEAVING
    is_plain = not (nest.scatter or any(x.guards or x.jumps for x in nest.accesses))
    return 4 if is_chain and is_large and is_plain and len(terms) <= _MOST_INTERLEAVED else 1


def vectors(
    body: Body,
    start: str,
    stop: str,
    emit: Callable[[int], None],
    ways: int = 1,
    *,
    interleaves: bool = False,
) -> None:
    """Runs `emit(way)` for each vector of a range that starts at a multiple of `ways` vectors. A
    trip of the main loop takes that many; those left over, and the partial one, are all way 0."""
    axis, lanes = body.vector_axis, body.isa.lanes
    extent, index = body.nest.extents[axis], f"i{axis}"
    most = sym.upper_bound(extent)
    ways = ways if most >= ways * lanes else 1
    with body.block():
        body.add(f"int64_t {index} = {start};")
        if ways > 1:
            with body.block(
                f"for (; {index} + {ways * lanes} <= {stop}; {index} += {ways * lanes})"
            ):
                places = [{axis: Beyond(index, ways * lanes, at * lanes)} for at in range(ways)]
                if interleaves:
                    body.interleave(places, emit)
                for way, place in enumerate(() if interleaves else places):
                    with body.block("", place, FULL):
                        emit(way)
        if most >= lanes and (ways == 1 or not sym.is_multiple(extent, ways * lanes)):
            header = f"for (; {index} + {lanes} <= {stop}; {index} += {lanes})"
            with body.block(header, {axis: index}, FULL):
                emit(0)
        if not sym.is_multiple(extent, lanes):
            left = (
                str(extent % lanes) if isinstance(extent, int) else f"({stop} - {index}) % {lanes}"
            )
            with body.block(f"if ({index} < {stop})", {axis: index}, left):
                emit(0)


def with_longer_rows(nest: Nest, axis: int, isa: Isa) -> tuple[Nest, int] | None:
    """Where the result's rows are shorter than a vector, one loop may take several of them: if all
    that it reads goes on from row to row, or repeats along each. Gives the nest and that loop."""
    loops = {nest.out.step(at): at for at in nest.kept}
    size = nest.extents[loops[1]] if 1 in loops else 0
    if not (isinstance(size, int) and 1 < size < isa.lanes and size in loops):
        return None
    outer, inner = loops[size], loops[1]
    is_plain = not (nest.slides or nest.gathers or any(x.jumps for x in nest.accesses))
    if axis not in (outer, inner) or nest.parts != 0 or not is_plain:
        return None
    merged, axis = merged_loops(nest, [(outer, inner)]), inner - (outer < inner)
    outs = [out for _, out in merged.stores]
    loads = [x.access for x in merged.terms if x.op is LOAD and x.access and not x.access.guards]

    def suits(access: Access) -> bool:
        moves = access.step(axis), *(jump.stride for jump in access.jumps)
        if access in outs:
            return moves == (1,)
        is_repeated = moves == (0, 1) and isa.lanes % size == 0 and access in loads
        return is_repeated or moves in ((0,), (1,))

    return (merged, axis) if all(map(suits, merged.accesses)) else None


def streamable(nest: Nest, choices: SweepChoices) -> list[Access]:
    """The large f32 results that are written in order, and that the kernel need not read back."""
    if not 0 < choices.stream_bytes <= 4 * nest.most_points:
        return []
    if not nest.written.isdisjoint(nest.loaded):
        return []
    early = (store for sweep in sweeps(nest)[:-1] for store in sweep.stores)
    reread = [out for term, out in early if any(map(is_costly, term.walk()))]
    return [
        out
        for _, out in nest.stores
        if out.dtype is DType.f32 and len(out.axes) == len(nest.extents) and out not in reread
    ]


def share(body: Body, start: str, stop: str, part: str, parts: str, whole: str, tile: int) -> None:
    """Declares the ends of one part of a loop, which is cut between its tiles."""
    tiles = f"tw_ceildiv({whole}, {tile})"
    first, last = (f"tw_share({tiles}, {at}, {parts}) * {tile}" for at in (part, f"{part} + 1"))
    body.add(f"const int64_t {start} = {first}, {stop} = tw_min({whole}, {last});")


def carve(areas: Mapping[str, str], word: str) -> tuple[list[str], str]:
    """The lines that find each area in `scratch`, given its 32-bit words, and all their bytes."""
    lines, sizes = [], ["0"]
    for name, words in areas.items():
        lines.append(f"{word} *const {name} = ({word} *)(scratch + {' + '.join(sizes)});")
        sizes.append(f"tw_slot(4 * (int64_t)({words}))")
    return lines, " + ".join(sizes)


def launch(
    body: Body,
    choices: SweepChoices,
    counts: Sequence[str],
    scratch: str,
    cut: Sequence[str] = (),
    fields: Sequence[str] = (),
) -> KernelText:
    """`cut` sets the extra `fields`, once `threads` is known."""
    nest, units = body.nest, c_text.product(f"(int64_t){count}" for count in counts)
    elements = body.points(range(len(nest.extents)), "double")
    if body.streamed:
        body.begin_with(f"const int streams = 4 * {elements} >= {choices.stream_bytes};")
        body.add("tw_end_streams(streams);")
    cycles = f"{elements} * {vector_cycles(nest)} / {FULL}"
    setup = [f"const int threads = tw_threads(cx, {cycles}, {choices.thread_cycles});", *cut]
    if scratch == "0":  # a direct call lets the C compiler inline a tiny kernel into its loop
        direct = f"@_task(cx, args, 0, {units}, 0)"
        setup.append(f"if (threads == 1 && cx->credit >= 0) return {direct};")
    return body.finish(setup, units, scratch, fields)
