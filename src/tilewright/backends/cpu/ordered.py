"""Kernels that scan or sort along one loop. Threads share the other loops."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright import sym
from tilewright.backends.cpu import spelling, sweep
from tilewright.backends.cpu.body import FULL, Body, KernelText
from tilewright.backends.cpu.choices import SweepChoices
from tilewright.backends.cpu.headers import header
from tilewright.backends.cpu.isa import Isa
from tilewright.ir import DType, Op
from tilewright.lower.nest import Access, Term
from tilewright.lower.ordered import OrderedNest, result_number
from tilewright.ops import elementwise as ew
from tilewright.ops.scan import SCAN, Combiner, Step

_RUN = 128
"""Floats are scanned in runs of this many steps, so that rounding errors do not pile up."""
_STRIP = 1024
_UNPOLLED = sweep.LONG_UNIT // _STRIP
_SHORT_CIRCUITS: dict[Op, str] = {ew.OR: "||", ew.AND: "&&"}
_SORT_WEIGHT = 16
"""About how many times longer a sort takes than a copy."""


def ordered_kernel(nest: OrderedNest, isa: Isa, choices: SweepChoices) -> KernelText:
    if nest.ordered[0].op is not SCAN:
        return _sort_kernel(Body(nest, isa, nest.axis), nest, choices)
    if nest.is_plain and suits_scalars(nest, choices.vector_axis, isa.lanes):
        kernel, across = _ScalarScanKernel(Body(nest, isa, nest.axis), nest), choices.vector_axis
        if across != nest.axis and nest.out.step(across) == 1:
            kernel.beside = [across]
        return kernel.write(choices)
    return _ScanKernel(Body(nest, isa, choices.vector_axis), nest).write(choices)


class _ScanKernel:
    """Vectors run across a strip of another loop, whose running values are in scratch; or along
    the scanned loop, where each is first scanned within itself."""

    has_vectors = True
    beside: Sequence[int] = ()
    """A short loop whose scalars advance together, so that each line is visited once."""

    def __init__(self, body: Body, nest: OrderedNest) -> None:
        self.body, self.nest, self.axis = body, nest, nest.axis
        self.combine: Combiner = nest.attrs["combine"]
        self.types = [*map(self.type, self.combine.dtypes)]
        self.lanes = body.isa.lanes if self.has_vectors and body.vector_axis == nest.axis else 1
        """The elements that a step advances by."""
        self.run = _RUN * self.lanes
        is_long = sym.upper_bound(nest.extents[nest.axis]) > self.run
        self.has_runs = is_long and self.combine.rounds

    @property
    def states(self) -> dict[str, str]:
        """The C type of each running value."""
        pairs = [*enumerate(self.types)]
        return {f"{name}{at}": type for name in ("carry", "base") for at, type in pairs}

    def write(self, choices: SweepChoices) -> KernelText:
        body, across = self.body, self.body.vector_axis
        outer = [axis for axis in self.nest.kept if axis not in (self.axis, across, *self.beside)]
        counts, length = [*map(body.extent, outer)], body.extent(across)
        states = self.states
        if across == self.axis:
            with body.units(outer):
                room = "".join(f"[{sym.upper_bound(self.nest.extents[x])}]" for x in self.beside)
                body.add(*(f"{type} {name}{room} = {{0}};" for name, type in states.items()))
                self.walk()
            return sweep.launch(body, choices, counts, "0")
        for at, (name, type) in enumerate(states.items()):
            body.add(f"{type} *const {name} = ({type} *)(scratch + {at * (8 * _STRIP + 384)});")
        with body.units(outer, strip="args->strips"), sweep.loops(body, [self.axis]):
            start, stop = "strip * args->width", f"tw_min(start + args->width, {length})"
            body.add(f"const int64_t start = {start}, stop = {stop};")
            slot = f"[(uint64_t)(i{across} - start) / {FULL}]"
            sweep.vectors(body, "start", "stop", lambda _: self.step(slot))
        cut = [
            f"args->width = tw_strip_width({length}, {_STRIP}, {body.points(outer)}, threads);",
            f"args->strips = tw_ceildiv({length}, args->width);",
        ]
        scratch, fields = str(len(states) * (8 * _STRIP + 384)), ["int64_t width, strips;"]
        return sweep.launch(body, choices, [*counts, "args->strips"], scratch, cut, fields)

    def step(self, slot: str, *, resumes: bool = False) -> None:
        """`carry` is the total of this run so far, and `base` that of the runs before."""
        body, at, places = self.body, self.body.index(self.axis), range(len(self.types))
        own = [body.name("x") for _ in places]
        carry, base = ([f"{name}{n}{slot}" for n in places] for name in ("carry", "base"))
        for type, name, term in zip(self.types, own, self.nest.ordered[0].args, strict=True):
            body.add(f"{type} {name} = {self.load(term)};")
        for power in range(self.lanes.bit_length() - 1):
            earlier = [f"tw_shuffle({x}, {x}, tw_earlier_lane, {1 << power})" for x in own]
            triples = zip(self.combine.dtypes, own, self.combined(earlier, own), strict=True)
            mask = f"tw_first({1 << power})"
            self.assign(own, [spelling.select(dtype, mask, x, y) for dtype, x, y in triples])
        follows = "1" if resumes else f"{at} & {self.run - 1}" if self.has_runs else at
        with body.block(f"if ({follows})"):
            self.assign(own, self.combined(carry, own))
        if self.has_runs:
            with body.block(f"else if ({at} > {self.run})"):
                self.assign(base, self.combined(base, carry))
            with body.block("else"):
                self.assign(base, carry)
        lasts = [f"tw_shuffle({x}, {x}, tw_last_lane, 0)" for x in own]
        self.assign(carry, lasts if self.lanes > 1 else own)
        if self.has_runs:
            with body.block(f"if ({at} >= {self.run})"):
                self.assign(own, self.combined(base, own))
        self.store(own)
        if self.has_vectors and sym.upper_bound(self.nest.extents[self.axis]) > _UNPOLLED:
            with body.block(f"if (!(({at} + {self.run}) & {32 * self.run - 1}))"):
                sweep.poll(body, str(32 * _RUN))

    def named(self, type: str, value: str) -> str:
        self.body.add(f"const {type} {(name := self.body.name('v'))} = {value};")
        return name

    def assign(self, targets: Sequence[str], values: Sequence[str]) -> None:
        """All at once."""
        pairs = zip(targets, [*map(self.named, self.types, values)], strict=True)
        self.body.add(*(f"{target} = {value};" for target, value in pairs))

    def combined(self, earlier: Sequence[str], later: Sequence[str]) -> list[str]:
        def apply(step: Step, args: list[str], source: DType) -> str:
            return self.named(self.type(step.dtype), self.spell(step, args, source))

        return self.combine([*map(self.named, self.types, earlier)], later, apply)

    def type(self, dtype: DType) -> str:
        return spelling.vector_type(dtype)

    def spell(self, step: Step, args: list[str], source: DType) -> str:
        if not args:
            return spelling.constant(step.dtype, step.value)
        return spelling.apply(step.op, step.dtype, source, args)

    def walk(self) -> None:
        sweep.vectors(self.body, "0", self.body.extent(self.axis), lambda _: self.step(""))

    def load(self, term: Term) -> str:
        return self.body.value(term)

    def provide(self, results: Sequence[str]) -> None:
        for term in self.nest.ordered:
            at = result_number(term)
            self.body.overrides[term] = functools.partial(results.__getitem__, at)

    def store(self, results: Sequence[str]) -> None:
        self.provide(results)
        self.body.store()


class RowScan(_ScanKernel):
    """A scan within a pass of a row's kernel, which takes the results of each `step`."""

    store = _ScanKernel.provide

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.body.block():
            self.body.add(*(f"{type} {name} = {{0}};" for name, type in self.states.items()))
            yield
        for term in self.nest.ordered:
            del self.body.overrides[term]


def suits_scalars(nest: OrderedNest, across: int, lanes: int) -> bool:
    """Where vectors would be short or strided. One of 64-bit lanes is also wider than a register,
    and compilers shuffle it in memory."""
    combine: Combiner = nest.attrs["combine"]
    dtypes = {term.dtype for term in nest.terms} | {step.dtype for step in combine.steps}
    is_plain_c = all(step.op in spelling.ON_SCALARS or not step.args for step in combine.steps)
    if not (is_plain_c and all(map(spelling.scalar_type, dtypes))):
        return False
    is_wide, most = any(x.bits > 32 for x in dtypes), sym.upper_bound(nest.extents[across])
    if across == nest.axis:
        return is_wide or most < 3 * lanes
    return nest.out.step(across) != 1 or most <= (2 * lanes if is_wide else lanes // 2)


class _ScalarScanKernel(_ScanKernel):
    has_vectors = False

    def type(self, dtype: DType) -> str:
        return str(spelling.scalar_type(dtype))

    def spell(self, step: Step, args: list[str], source: DType) -> str:
        if not args:
            return f"{spelling.constant(step.dtype, step.value)}[0]"
        return spelling.ON_SCALARS[step.op].format(*args)

    def combined(self, earlier: Sequence[str], later: Sequence[str]) -> list[str]:
        """If one test picks the later element's values, it is a branch that is seldom taken: a
        record, or the start of a segment."""
        picks: dict[str, list[str]] = {}

        def apply(step: Step, args: list[str], source: DType) -> str:
            if step.op in _SHORT_CIRCUITS:
                return f"({args[0]} {_SHORT_CIRCUITS[step.op]} {args[1]})"
            name = self.named(self.type(step.dtype), self.spell(step, args, source))
            if step.op is ew.WHERE and {*args[1:]} & {*later}:
                test, *arms = args
                picks[name] = args if arms[0] in later else [f"!{test}", *arms[::-1]]
            return name

        results = self.combine([*map(self.named, self.types, earlier)], later, apply)
        if {*results} - {*picks} or len(tests := {picks[x][0] for x in results}) > 1:
            return results
        own = [self.body.name("x") for _ in results]
        for type, name, result in zip(self.types, own, results, strict=True):
            self.body.add(f"{type} {name} = {picks[result][2]};")
        with self.body.block(f"if (__builtin_expect({tests.pop()}, 0))"):
            self.body.add('__asm__("");')  # it stays a branch
            self.assign(own, [picks[result][1] for result in results])
        return own

    def walk(self) -> None:
        """The first element of a run goes by itself, so that the inner loop tests nothing."""
        body, length = self.body, self.body.extent(self.axis)
        run = self.run if self.has_runs else _UNPOLLED
        slot = "".join(f"[i{axis}]" for axis in self.beside)
        with body.block(f"for (int64_t top = 0; top < {length}; top += {run})"):
            with body.block("", {self.axis: "top"}), sweep.loops(body, self.beside):
                self.step(slot)
            if sym.upper_bound(self.nest.extents[self.axis]) > _UNPOLLED:
                sweep.poll(body, str(run))
            rest = (
                f"for (int64_t at = top + 1, stop = tw_min(top + {run}, {length}); at < stop; at++)"
            )
            header = '_Pragma("GCC unroll 4") ' * (not slot) + rest
            with body.block(header, {self.axis: "at"}), sweep.loops(body, self.beside):
                self.step(slot, resumes=True)

    def place(self, access: Access | None) -> str:
        assert access is not None
        type = "uint8_t" if access.dtype is DType.bool else self.type(access.dtype)
        return f"*({type} *)({self.body.position(access)})"

    def load(self, term: Term) -> str:
        return self.place(term.access)

    def store(self, results: Sequence[str]) -> None:
        for term, out in self.nest.stores:
            self.body.add(f"{self.place(out)} = {results[result_number(term)]};")


def _sort_kernel(body: Body, nest: OrderedNest, choices: SweepChoices) -> KernelText:
    """A unit of work is one row. Its keys go to scratch, where `include/sort.h` ranks them."""
    axis, (source,) = nest.axis, nest.ordered[0].args
    assert source.access is not None
    length, outer = body.extent(axis), [at for at in nest.kept if at != axis]
    kept = body.number(nest.out.guards[0][1]) if nest.out.guards else length
    is_wide = source.dtype.bits > 32 or sym.upper_bound(nest.extents[axis]) >= 1 << 32
    key_dtype, bits = (DType.i64, 64) if is_wide else (DType.i32, 32)
    body.helpers[f"tw_rank{bits}"] = header("sort.h").replace("@", str(bits))
    words = f"({length} + 64) * {bits // 32}"
    starts, size = sweep.carve(
        {"keys": words, "from": f"2 * {words}", "to": f"2 * {words}"}, "void"
    )

    def store_keys(_: int) -> None:
        key, dtype = body.value(source), source.dtype
        if dtype.is_float:
            key, dtype = f"tw_float_key({key})", DType.i32
        key = f"({spelling.cast(dtype, key_dtype, key)})"
        if dtype.kind == "unsigned" and dtype.bits == bits:
            key = f"({key} ^ INT{bits}_MIN)"
        place = f"(int{bits}_t *)keys + {body.index(axis)}"
        body.add(f"*(tw_v{bits} *)({place}) = (tw_v{bits}){'~' * nest.attrs['largest']}{key};")

    body.add(*starts, f"if ({kept} <= 0) return 0;")
    with body.units(outer):
        sweep.vectors(body, "0", length, store_keys)
        rank = f"tw_rank{bits}(cx, keys, {length}, {kept}, from, to)"
        body.add(f"const tw_entry{bits} *const best = {rank};", "if (!best) return 1;")
        with body.block(f"for (int64_t at = 0; at < {kept}; at++)", {axis: "at"}):
            found = "(int64_t)best[at].at"
            for term, out in nest.stores:
                value = found if term.value else f"*({body.position(source.access, {axis: found})})"
                if not term.value and source.dtype.kind == "signed":  # the key is nearer
                    value = f"{'~' * nest.attrs['largest']}best[at].key"
                body.add(f"*({body.position(out)}) = {value};")
    eager = SweepChoices(axis, thread_cycles=choices.thread_cycles // _SORT_WEIGHT)
    return sweep.launch(body, eager, [*map(body.extent, outer)], size)
