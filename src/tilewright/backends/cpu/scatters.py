"""A kernel that stores where its indices say.

If they may repeat a position, each thread goes through all of them in order, and takes the slices
whose positions it owns. So the result does not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tilewright import sym
from tilewright.backends.cpu import spelling, sweep
from tilewright.backends.cpu.body import FULL, Body, KernelText
from tilewright.backends.cpu.choices import SweepChoices
from tilewright.backends.cpu.isa import LINE_BYTES, Isa
from tilewright.backends.cpu.loads import load
from tilewright.backends.cpu.strips import StripKernel
from tilewright.ir import DType
from tilewright.lower.nest import LOAD, Nest
from tilewright.ops import elementwise as ew
from tilewright.schedule.scatters import OWNED_WIDTH

_LONG_SLICE, _IN_CACHE = 256, 1 << 20
"""So few elements, in shorter slices, are quicker for one core than their lines are to share."""
_LEAST_AHEAD, _MOST_AHEAD = 1 << 10, 1 << 13
"""The elements to fetch ahead by. A longer slice would leave the cache before its turn."""
_NEAR = 1 << 16
"""Fewer elements in all are likely in the L2 cache, and not worth fetching ahead."""
_BATCH = 256
_HASH, _UNEVEN = "0x9e3779b1u", 1.2


def scatter_kernel(nest: Nest, isa: Isa, choices: SweepChoices) -> KernelText:
    body, vector = _ScatterBody(nest, isa, choices.vector_axis), choices.vector_axis
    indexed = [axis for axis, stride in enumerate(nest.out.strides) if stride == 0]
    if body.how.order == "unique" or not indexed:
        return StripKernel(body, choices).write()
    outer = [axis for axis in range(indexed[0]) if axis != vector]
    inner = [axis for axis in nest.kept if axis not in (*outer, *indexed, vector)]
    width = sym.product(nest.extents[axis] for axis in (*inner, vector))
    has_owners = vector not in indexed and sym.upper_bound(width) >= OWNED_WIDTH
    if sym.upper_bound(width) < _LONG_SLICE and sym.upper_bound(nest.results) <= _IN_CACHE:
        has_owners = False
    owners = {"owner": "args->owners"} if has_owners else {}
    polls = nest.most_points > sweep.LONG_UNIT
    slices, size = [x for x in indexed if x != vector], body.points([*inner, vector])
    listed = slices.pop() if has_owners else None
    with body.units(outer, **owners):
        if listed is not None:
            body.deal(listed, may_sample=not slices)
        each = nullcontext() if listed is None else body.owned(listed, size, polls)
        with sweep.loops(body, slices), each:
            if polls:
                sweep.poll(body, size)
            with sweep.loops(body, inner):
                body.row(listed)
    counts = [*map(body.extent, outer), *owners.values()]
    cut = [f"args->owners = {body.points(outer)} >= 4 * threads ? 1 : threads;"] * has_owners
    return sweep.launch(body, choices, counts, "0", cut, ["int64_t owners;"] * has_owners)


class _ScatterBody(Body):
    def __init__(self, nest: Nest, isa: Isa, vector_axis: int) -> None:
        super().__init__(nest, isa, vector_axis)
        assert nest.scatter is not None
        self.how = nest.scatter
        self.update, *self.indices = nest.root.args

    def owner(self) -> str:
        key = " + ".join(map(self.element, self.indices))
        return f"((uint32_t)(({key}) * dealer) * args->owners >> 32)"

    def deal(self, axis: int, may_sample: bool) -> None:
        """Owners take ranges of positions, which their cores likely hold from the kernel before.
        If the first slices show that those would be uneven, a hash deals out the positions."""
        if not may_sample:
            return self.add(f"const uint32_t dealer = {_HASH};")
        span, count = " + ".join(map(self.number, self.how.limits)), self.extent(axis)
        self.add(f"uint32_t dealer = UINT32_MAX / tw_max(1, {span});")
        with self.block("if (args->owners > 1)"):
            self.add(
                f"const int64_t sample = tw_min({count}, {_BATCH} * args->owners);",
                "int64_t loads[args->owners], most = 0;",
                "__builtin_memset(loads, 0, sizeof loads);",
            )
            with self.block("for (int64_t at = 0; at < sample; at++)", {axis: "at"}):
                self.add(f"most = tw_max(most, ++loads[{self.owner()}]);")
            self.add(f"if (most * args->owners > {_UNEVEN} * sample) dealer = {_HASH};")

    @contextmanager
    def owned(self, axis: int, size: str, polls: bool) -> Iterator[None]:
        """The loop over the owner's slices, each of `size` elements. It lists a batch at a time,
        and so knows which comes `soon`."""
        count, index = self.extent(axis), f"i{axis}"
        is_futile = f"{size} > {_MOST_AHEAD} || {size} * {count} < {_NEAR}"
        lead = f"{is_futile} ? 0 : tw_ceildiv({_LEAST_AHEAD}, {size})"
        with self.block(f"for (int64_t first = 0; first < {count}; first += {_BATCH})"):
            if polls:
                sweep.poll(self, str(_BATCH))
            self.add(
                f"const int64_t stop = tw_min(first + {_BATCH}, {count}), lead = {lead};",
                f"int64_t slices[{_BATCH}], moves[{_BATCH}], listed = 0;",
            )
            with self.block("for (int64_t at = first; at < stop; at++)", {axis: "at"}):
                found = map(self.element, self.indices)
                moves = map("{} * {}".format, found, map(self.number, self.how.strides))
                self.add(
                    f"slices[listed] = at, moves[listed] = {' + '.join(moves)};",
                    f"listed += {self.owner()} == owner;",
                )
            with self.block("for (int64_t turn = 0; turn < listed; turn++)", {axis: index}):
                self.add(
                    f"const int64_t {index} = slices[turn];",
                    "const int64_t later = tw_min(turn + lead, listed - 1);",
                    "const int64_t soon = slices[later], move = moves[later];",
                )
                yield

    def row(self, listed: int | None) -> None:
        """If slices are `listed` along a loop, it fetches the same row of the one that comes soon:
        a processor cannot foresee where that lies."""
        out, vector = self.nest.out, self.vector_axis
        if listed is None or out.step(vector) != 1:
            return sweep.vectors(self, "0", self.extent(vector), lambda _: self.store())
        loads = (x.access for x in self.update.walk() if x.op is LOAD and not x.args)
        sources = [x for x in loads if x and x.step(vector) == 1 and listed in x.axes]

        def emit(way: int) -> None:
            if way == 0:
                ahead = [self.position(x, {listed: "soon"}) for x in sources]
                ahead.append(f"{self.position(out)} + move")
                self.add(f"if (lead) {', '.join(f'__builtin_prefetch({x})' for x in ahead)};")
            self.store()

        ways = max(1, LINE_BYTES // (self.isa.lanes * max(4, out.dtype.itemsize)))
        sweep.vectors(self, "0", self.extent(vector), emit, ways)

    def store(self, stores: object = None) -> None:
        out, how, value = self.nest.out, self.how, self.value(self.update)
        names = [f"at{number}" for number in range(len(self.indices))]
        sides = [*zip(names, self.indices, how.strides, how.limits, strict=True)]
        found = [f"const int64_t {name} = {self.element(index)};" for name, index, *_ in sides]
        tests = [f"(uint64_t){name} < (uint64_t){self.number(limit)}" for name, *_, limit in sides]
        moves = [f"{name} * {self.number(stride)}" for name, _, stride, _ in sides]
        address, step = " + ".join([self.position(out), *moves]), out.step(self.vector_axis)
        bits, raw = spelling.stored_bits(out.dtype), self.name("raw")

        def stored(step: str, lanes: str) -> str:
            if not how.combine:
                return spelling.encode(out.dtype, value)
            old = spelling.decode(out.dtype, load(bits, address, step, lanes))
            new = spelling.apply(how.combine, out.dtype, self.update.dtype, [old, value])
            return spelling.encode(out.dtype, f"({new})")

        if step == 0 and how.combine is ew.ADD and bits >= 32:
            pointer = "(float *)" * (out.dtype is DType.f32)
            line = f"*{pointer}({address}) += {value}[lane];"
        elif step == 0:
            line = f"*({address}) = ({stored('0', '1')})[lane];"
        else:
            line = f"const tw_v{bits} {raw} = {stored(self.number(step), self.lanes)}; "
            if step == 1:
                line += f"tw_store{bits}({address}, {raw}, {self.lanes});"
            else:
                each = f"{address} + lane * (int64_t){self.number(step)}"
                line += f"tw_scatter({each}, {raw}, {self.lanes});"
        unroll = "TW_UNROLL " * (self.lanes == FULL)
        lanes = f"{unroll}for (int lane = 0; lane < {self.lanes}; lane++) " * (step == 0)
        self.add(f"{lanes}{{ {' '.join(found)} if ({' && '.join(tests) or 1}) {{ {line} }} }}")
