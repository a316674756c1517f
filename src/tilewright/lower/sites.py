"""The pipelines with each of their choices put to a `Decisions`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tilewright import sym
from tilewright.errors import Span
from tilewright.ir import DType, Function
from tilewright.lower import host
from tilewright.lower.nest import Nest
from tilewright.lower.parts import cut_into_parts, legal_parts
from tilewright.schedule.decisions import Decisions, Picker, ladder
from tilewright.schedule.streaming import Tiles

if TYPE_CHECKING:
    from tilewright.backends.cpu.backend import Build
    from tilewright.backends.cuda.plan import Plan
    from tilewright.target import Target

Observer: TypeAlias = Callable[[str, Function], None]


class _Place(NamedTuple):
    runs: float = 0.0
    is_threaded: bool = False
    span: Span | None = None
    summary: str = ""


def _identity(nest: Nest) -> Hashable:
    """Equal for two kernels that do the same work, wherever their operands lie."""
    numbers = {term: at for at, term in enumerate(nest.terms)}
    terms = tuple((t.op, t.dtype, *map(numbers.get, t.args)) for t in nest.terms)
    accesses = tuple(
        (a.dtype, str(a.strides), len(a.guards), a.buffer and a.buffer.is_constant)
        for a in nest.accesses
    )
    return tuple(map(sym.upper_bound, nest.extents)), nest.reduced, terms, accesses


def _extents(nest: Nest) -> str:
    return " × ".join(str(sym.upper_bound(extent)) for extent in nest.extents)


class _Hooks:
    """What the two pipelines ask alike."""

    def __init__(self, decisions: Decisions, sides: Sequence[int], grain: int) -> None:
        """`sides` are the usual ones for a streamed product's tile."""
        self.decisions, self.sides, self.grain = decisions, sides, grain
        self.places: dict[object, _Place] = {}

    def tiles(self, default: Tiles, dtype: DType, width: int) -> Tiles:
        def define(pick: Picker) -> Tiles:
            legal = range(self.grain, self.sides[-1] + 1, self.grain)
            pairs = default._asdict().items()
            return Tiles(*(pick.number(name, size, legal, self.sides) for name, size in pairs))

        title = f"a streamed product of {dtype}, {width} wide"
        return self.decisions.decide("attention", (dtype, width), title, define)

    def arrange(
        self, program: host.HostProgram, default_parts: Callable[[Nest], int] = lambda nest: 1
    ) -> host.HostProgram:
        def count(nest: Nest) -> int:
            def define(pick: Picker) -> int:
                why = f"the parts must divide {nest.extents[nest.reduced[0]]}, and be long"
                return pick.number(
                    "parts", default_parts(nest), legal_parts(nest), ladder(1, 32), why
                )

            title = f"the reduction of {_extents(nest)}"
            return self.decisions.decide("split", _identity(nest), title, define)

        program = cut_into_parts(program, count)
        self._survey(program.body, _Place(1.0))
        return program

    def _survey(self, body: Sequence[host.Statement], place: _Place) -> None:
        for statement in body:
            inner = place
            if isinstance(statement, host.Launch):
                own = place._replace(span=statement.span, summary=statement.summary)
                self.places[statement.nest] = self.places[statement.nest.out.buffer] = own
            elif isinstance(statement, host.Grid):
                self.places[statement.loop] = place._replace(span=statement.loop.span)
            elif isinstance(statement, host.For):
                self.places[statement.var] = place
                trips = sym.ceildiv(statement.stop - statement.start, statement.step)
                usual = (max(0, sym.lower_bound(trips)) + sym.upper_bound(trips)) / 2
                inner = _Place(place.runs * usual, place.is_threaded or statement.is_parallel)
            for block in host.blocks(statement):
                self._survey(block, inner)

    def kernel(
        self,
        subject: Any,
        nest: Nest | None,
        place: _Place,
        kind: str,
        define: Callable[[Picker], Any],
    ) -> Any:
        identity = (_identity(nest), place.is_threaded) if nest else len(self.decisions.sites)
        title = f"{place.summary or kind} over {_extents(nest)}" if nest else "a grid of blocks"
        title += f", line {place.span.line}" if place.span else ""
        site = self.decisions.site(kind, identity, title, define, subject)
        site.runs += place.runs
        site.span, site.is_threaded = site.span or place.span, place.is_threaded
        return site.result


def _kind(nest: Nest, is_product: bool) -> str:
    return "matmul" if is_product else "reduce" if nest.reduced else "map"


def build_for_cpu(function: Function, decisions: Decisions, threads: int, **options: Any) -> Build:
    """The `options` are those of `cpu.build`."""
    from tilewright.backends.cpu import backend
    from tilewright.backends.cpu.isa import Isa
    from tilewright.backends.cpu.matmul.product import Product
    from tilewright.backends.cpu.space import pick_choices

    hooks = _Hooks(decisions, ladder(32, 2048), 1)

    def choose(kernel: Nest | Product, isa: Isa) -> Any:
        nest = kernel.nest if isinstance(kernel, Product) else kernel
        place = hooks.places.get(nest.out.buffer, _Place())
        own = 1 if place.is_threaded else threads
        define = functools.partial(pick_choices, kernel=kernel, isa=isa, threads=own)
        return hooks.kernel(kernel, nest, place, _kind(nest, nest is not kernel), define)

    return backend.build(
        function, choose=choose, tiles=hooks.tiles, arrange=hooks.arrange, **options
    )


def build_for_gpu(function: Function, decisions: Decisions, target: Target, **options: Any) -> Plan:
    """The `options` are those of `cuda.build`."""
    from tilewright.backends.cuda import backend, space
    from tilewright.backends.cuda.lowering.tiles import Choices

    hooks, chip = _Hooks(decisions, (16, 32, 64, 128, 256), 16), backend.chip_of(target)

    def choose(statement: host.Statement, base: Choices) -> Any:
        if isinstance(statement, host.Launch):
            tiling = space.default_tiling(statement.nest, chip)
            define = functools.partial(space.pick_for_nest, tiling=tiling, chip=chip, base=base)
            kind = _kind(tiling.nest, bool(tiling.product))
            return hooks.kernel(tiling, tiling.nest, hooks.places[statement.nest], kind, define)
        assert isinstance(statement, host.Grid | host.For)
        loop = statement.loop if isinstance(statement, host.Grid) else None
        place = hooks.places[statement.var if isinstance(statement, host.For) else loop]
        define = functools.partial(space.pick_for_mesh, loop=loop, chip=chip, base=base)
        return hooks.kernel(statement, None, place, "mesh", define)

    return backend.build(
        function, target, choose=choose, tiles=hooks.tiles, arrange=hooks.arrange, **options
    )
