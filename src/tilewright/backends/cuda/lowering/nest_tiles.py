"""Cuts loop nests into tiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.lowering import digits, totals
from tilewright.backends.cuda.lowering.boxes import multiply_boxes
from tilewright.backends.cuda.lowering.stencils import Stencil
from tilewright.backends.cuda.lowering.tile_places import TilePlace
from tilewright.backends.cuda.lowering.tiles import GUARDED, TAKE, Choices, TileBuilder, elements
from tilewright.backends.cuda.lowering.tilings import NestTiling, tiling_of
from tilewright.errors import InternalError
from tilewright.ir import BRANCH, Attrs, DType, TensorType, Value
from tilewright.lower import host
from tilewright.lower.buffers import Buffer, View
from tilewright.lower.nest import (
    AFTER,
    CONSTANT,
    INDEX,
    LOAD,
    STORE,
    Access,
    Partial,
    Scattering,
    Store,
    Term,
)
from tilewright.lower.ordered import OrderedNest, result_number
from tilewright.lower.sweeps import Sweep, row_stores, sweeps, with_rounded_products
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce, shapes
from tilewright.ops.composite import carried
from tilewright.ops.views import permute
from tilewright.sym import Int, Var, VarKind
from tilewright.sym.sums import Range


class NestTiler:
    def __init__(
        self, b: TileBuilder, choices: Choices, bases: Mapping[Buffer, Int] | None = None
    ) -> None:
        """`bases` moves a buffer's start, in units of 16 bytes. With it, one block runs many
        nests, and may read what it wrote."""
        self.b = b
        self.choices = choices
        self.bases = bases

    def view(self, view: View) -> View:
        base = (self.bases or {}).get(view.buffer, 0)
        return view._replace(offset=view.offset + base * (16 // view.dtype.itemsize))

    def tile(self, tiling: NestTiling, number: Int) -> None:
        """Computes and stores one of a nest's tiles."""
        _Tile(self, tiling, number).run()

    def statements(self, body: Sequence[host.Statement]) -> None:
        """What a host program would launch, done by one block."""
        b = self.b
        for statement in body:
            if isinstance(statement, host.Compute):
                b.span = statement.span
                tiling = tiling_of(statement.nest, b.chip, self.choices)
                var = Var("tile", 0, tiling.count - 1, VarKind.LOOP)
                b.loop(Range(var, 0, tiling.count), b.enclosed(self.tile, tiling, var))
            elif isinstance(statement, host.For):
                trip = b.enclosed(self.statements, statement.body)
                b.loop(Range(*statement[:4]), trip, statement.until)
            elif isinstance(statement, host.If):
                arms = [b.enclosed(self.statements, arm) for arm in host.blocks(statement)]
                b.append(BRANCH, (), {"condition": statement.condition}, (), arms)
            elif isinstance(statement, host.Read):
                b.read(statement.var, self.view(statement.source))
            else:
                assert isinstance(statement, host.Check | host.Print)
                (node,) = statement
                b.span = node.span
                b.append(node.op, (), node.attrs, ())


class _Tile(TilePlace):
    def __init__(self, tiler: NestTiler, tiling: NestTiling, number: Int) -> None:
        super().__init__(tiler.b, tiling, tiler.view)
        self.tiler = tiler
        self.walked = [
            axis
            for axis in self.nest.reduced
            if self.sizes[axis] == 1 or not sym.proves_le(self.nest.extents[axis], self.sizes[axis])
        ]
        if not self.walked and tiling.needs_loop(self.b.chip):
            self.walked = [*self.nest.reduced]
        if self.walked and not (tiling.matmul or isinstance(self.nest, OrderedNest)):
            self.nest = with_rounded_products(self.nest)
        self.prefetches = bool(tiling.matmul or (self.nest.dealt and self.nest.reduced))
        """Its loop's trips end in barriers, and few blocks are resident to fill the waits."""
        self.values: dict[Term, Value] = {}
        self.halos: dict[tuple[Access, object], tuple[Stencil, Value]] = {}
        self.locate(number, tiler.choices.group)

    def run(self) -> None:
        nest, matmul = self.nest, self.tiling.matmul
        if nest.scatter:
            value, *indices = map(self.value, nest.root.args)
            value = self.b.stretch(
                value, self.type(value.type.dtype, frozenset(nest.kept), self.dims)
            )
            return self.b.scatter(self.view(nest.out, self.dims), nest.scatter, value, *indices)
        if isinstance(nest, OrderedNest):
            return self.scan(nest) if nest.reduced else self.sort(nest)
        if self.tiling.boxes:
            self.values = multiply_boxes(self)
        elif matmul:
            self.multiply(matmul.factors)
        if nest.dealt:
            return self.run_part()
        if matmul or not self.walked:
            return self.store_all(nest.stores)
        for stencil in self.tiling.stencil.with_weights(nest) if self.tiling.stencil else ():
            access, dims = stencil.access, self.dims
            first = self.view(access, dims), self.guards(access, dims)
            halo = stencil.halo(self.b, *first, self.type(access.dtype, access.axes, dims), dims)
            self.halos[access, stencil.load.value] = stencil, halo
        for each in sweeps(nest):
            self.sweep(each)
        self.store_all(row_stores(nest))

    def run_part(self) -> None:
        """A block takes every so manyth tile along the dealt loops."""
        b, nest, dealt = self.b, self.nest, self.nest.dealt
        partials = [(x, x.op.reduction, out) for x, out in nest.stores if isinstance(x.op, Partial)]
        whole = frozenset(range(len(self.sizes)))
        dims = [dim for dim, axis in enumerate(self.dims) if axis in dealt]
        inits = [
            totals.started(b, op, self.type(x.dtype, whole, self.dims), dims)
            for x, op, _ in partials
        ]
        count = sym.product(map(self.tiling.tiles, dealt))
        var = Var("tile", 0, sym.maximum(0, count - 1), VarKind.LOOP)

        def step(carries: Sequence[Value]) -> list[Value]:
            self.place_tile(self.places(dealt, var))
            results = [
                totals.continued(b, op, total, self.along(x.args[0], whole))
                for (x, op, _), total in zip(partials, carries, strict=True)
            ]
            self.store_all([store for store in nest.stores if not isinstance(store[0].op, Partial)])
            return results

        running = self.loop(Range(var, self.part, count, nest.parts), inits, step)
        for (term, op, out), total in zip(partials, running, strict=True):
            assert not isinstance(term.value, float)
            place = out._replace(offset=out.offset + self.part * term.value)
            self.store(totals.finished(b, op, total, dims), place)

    def scan(self, nest: OrderedNest) -> None:
        args, attrs = nest.ordered[0].args, {**nest.attrs, "dim": self.dims.index(nest.axis)}

        def step(carries: Sequence[Value]) -> Sequence[Value]:
            operands = [*(self.along(x, frozenset(range(len(self.sizes)))) for x in args), *carries]
            own = attrs | {"resumes": sym.positive(self.starts[nest.axis])}
            return self.finish(nest, operands, own, [x.type for x in operands])[len(args) :]

        types = (self.type(x.dtype, frozenset(nest.kept), self.dims) for x in args if self.walked)
        self.walk(self.walked, [self.b.fill(0, type) for type in types], step)

    def sort(self, nest: OrderedNest) -> None:
        """Each tile of a long row is sorted by itself."""
        x, axis, start = self.value(*nest.ordered[0].args), nest.axis, self.starts[nest.axis]
        if (k := nest.attrs.get("k")) is not None:
            self.sizes = [*self.sizes]
            self.sizes[axis] = max(1, min(self.sizes[axis], sym.upper_bound(k)))
            extents = (
                sym.minimum(n, start + k) if at == axis else n for at, n in enumerate(nest.extents)
            )
            self.nest = replace(nest, extents=tuple(extents))
        types = [self.type(to, frozenset(nest.kept), self.dims) for to in (x.type.dtype, DType.i64)]
        self.finish(nest, [x], {**nest.attrs, "dim": self.dims.index(axis), "start": start}, types)

    def finish(
        self, nest: OrderedNest, operands: Sequence[Value], attrs: Attrs, types: list[TensorType]
    ) -> Sequence[Value]:
        results = self.b.append(nest.ordered[0].op, operands, attrs, types).results
        self.values.update((term, results[result_number(term)]) for term in nest.ordered)
        self.store_all(nest.stores)
        return results

    def store(self, value: Value, out: Access) -> None:
        type = self.type(out.dtype, out.axes | ({*self.nest.kept} - {*self.nest.dealt}), self.dims)
        view, guards = self.view(out, self.dims), self.guards(out, self.dims)
        self.b.store(value, view, type, guards, once=self.tiler.bases is None)

    def store_all(self, stores: Sequence[Store]) -> None:
        """One may overwrite what another's value is made of, so then all values come first."""
        for term, _ in stores if not self.nest.written.isdisjoint(self.nest.loaded) else ():
            self.value(term)
        for term, out in stores:
            value = self.value(term)
            if term.op is not STORE:
                self.store(value, out)

    def walk(
        self,
        axes: Sequence[int],
        inits: Sequence[Value],
        step: Callable[[Sequence[Value]], Sequence[Value]],
    ) -> Sequence[Value]:
        """Applies `step` to the carries at each tile along `axes`."""
        if not axes:
            return step(inits)
        axis = axes[0]
        var = self.start(axis, "depth" if self.tiling.matmul else "at", VarKind.LOOP)
        over = Range(var, 0, self.nest.extents[axis], self.sizes[axis])
        results = self.loop(over, inits, lambda carries: self.walk(axes[1:], carries, step))
        self.starts[axis] = 0
        return results

    def loop(
        self,
        over: Range,
        inits: Sequence[Value],
        step: Callable[[Sequence[Value]], Sequence[Value]],
    ) -> Sequence[Value]:
        outside = dict(self.values)
        results = carried(self.b, over, inits, step, prefetches=self.prefetches)
        self.values = outside
        for result, init in zip(results, inits, strict=True):
            result.name = init.name
        return results

    def multiply(self, factors: Mapping[Term, tuple[Term, Term]]) -> None:
        """Sibling products share one loop, and the tiles that they have in common."""
        rows, columns = self.dims
        (depth,) = self.nest.reduced

        def step(sums: Sequence[Value]) -> list[Value]:
            sides = []
            for side, dims in enumerate(([rows, depth], [depth, columns])):
                self.values, self.dims, whole = {}, dims, frozenset(dims)
                own = {x: self.value(x) for x in dict.fromkeys(xs[side] for xs in factors.values())}
                types = {x: self.type(x.dtype, whole, dims) for x in own}
                sides.append({x: self.b.stretch(own[x], types[x]) for x in own})
            self.values, self.dims = {}, [rows, columns]
            return [
                self.b.product(sides[0][left], sides[1][right], total.type, total)
                for (left, right), total in zip(factors.values(), sums, strict=True)
            ]

        sums = [
            self.b.fill(0, self.type(t.dtype, frozenset(self.dims), self.dims)) for t in factors
        ]
        for total in sums:
            total.name = "total"
        sums = list(self.walk(self.walked, sums, step))
        self.values = dict(zip(factors, sums, strict=True))

    def sweep(self, each: Sweep) -> None:
        b, nest, dims, along = self.b, self.nest, self.reduced_dims, frozenset(self.nest.reduced)
        terms = [(x, x.op) for x in each.reductions if isinstance(x.op, reduce.Reduction)]
        inits = [
            totals.started(b, op, self.type(x.dtype, nest.axes[x.args[0]] | along, self.dims), dims)
            for x, op in terms
        ]

        def step(carries: Sequence[Value]) -> list[Value]:
            results = [
                totals.continued(b, op, total, self.along(x.args[0], along))
                for (x, op), total in zip(terms, carries, strict=True)
            ]
            self.store_all(each.stores)
            return results

        for (term, op), total in zip(terms, self.walk(self.walked, inits, step), strict=True):
            total = totals.finished(b, op, total, dims)
            if op is reduce.MEAN:
                count = sym.product(nest.extents[axis] for axis in nest.reduced)
                total = b.emit(ew.DIV, total, b.fill(count, TensorType.whole(DType.f32, ())))
            self.values[term] = b.cast(total, term.dtype)

    @property
    def reduced_dims(self) -> tuple[int, ...]:
        return tuple(dim for dim, axis in enumerate(self.dims) if axis in self.nest.reduced)

    def along(self, term: Term, axes: frozenset[int]) -> Value:
        """Its value, repeated along those of these loops that it does not depend on."""
        x = self.value(term)
        whole = self.type(x.type.dtype, axes, self.dims)
        return self.b.stretch(x, shapes.broadcast("reduce", [x.type, whole]))

    def load(self, term: Term, dims: Sequence[int], axes: frozenset[int]) -> Value:
        assert term.access is not None and term.access.buffer is not None
        view, type = self.view(term.access, dims), self.type(term.dtype, axes, dims)
        if held := self.halos.get((term.access, term.value)):
            stencil, halo = held
            return stencil.window(self.b, halo, type, dims, self.starts)
        if guards := self.guards(term.access, dims):
            value = self.b.add(GUARDED, (), type, view=view, guards=guards, fill=term.value)
        else:
            value = self.b.load(view, type)
        value.name = term.access.buffer.name + "_tile"
        return value

    def moves(self, access: Access) -> list[digits.Move]:
        return [
            digits.Move(*self.place(x.counter, self.dims), x.size, x.stride) for x in access.jumps
        ]

    def jumping(self, term: Term, access: Access, operands: Sequence[Value]) -> Value:
        """An index that is the same for the whole tile only moves it, so it can be loaded ahead."""
        b, view = self.b, self.view(access, self.dims)
        type, moves = self.type(access.dtype, access.axes, self.dims), self.moves(access)
        for index in operands:
            assert not isinstance(term.value, float)
            if elements(index.type) > 1:
                stride = b.fill(term.value, TensorType.whole(DType.i64, ()))
                start = b.emit(ew.MUL, b.cast(index, DType.i64), stride)
                within = digits.distance(b, moves, replace(type, dtype=DType.i64))
                return digits.gather(b, view, type, b.emit(ew.ADD, start, within))
            most = term.args[0].value - 1 if term.args[0].check else index.type.dtype.highest
            assert not isinstance(most, float)
            at = b.read_index(permute(b, index, ()), 0, most)
            view = view._replace(offset=view.offset + at * term.value)
        return digits.load(b, view, type, moves)

    def value(self, term: Term) -> Value:
        if term not in self.values:
            self.values[term] = self.compute(term)
        return self.values[term]

    def compute(self, term: Term) -> Value:
        b, op, access = self.b, term.op, term.access
        if op is CONSTANT:
            return b.fill(term.value, self.type(term.dtype, frozenset(), self.dims))
        if op is INDEX and access:
            type = self.type(term.dtype, access.axes, self.dims)
            ramp = b.ramp(*self.place(access, self.dims), type)
            jumps = [digits.distance(b, self.moves(access), type)] if access.jumps else []
            return b.emit(ew.ADD, ramp, *jumps) if jumps else ramp
        if op is ew.CAST and term.dtype.is_float and (nibbles := digits.as_nibbles(*term.args)):
            return b.cast(self.value(nibbles), term.dtype)
        if isinstance(op, reduce.Reduction):
            return b.emit(
                op, self.along(term.args[0], frozenset(self.nest.reduced)), dims=self.reduced_dims
            )
        operands = [*map(self.value, term.args)]
        if op is STORE and access:
            assert not isinstance(term.value, float)
            how = Scattering((term.value,), (int(term.args[1].dtype.highest),), None, "unique")
            value = b.stretch(operands[0], operands[1].type)
            b.scatter(self.view(access, self.dims), how, value, operands[1])
            return value
        if op is AFTER:
            return operands[-1]
        is_product = self.tiling.matmul or self.tiling.is_matvec
        is_moved = is_product and operands and elements(operands[0].type) == 1
        if op is LOAD and access and (access.jumps or is_moved):
            return self.jumping(term, access, operands)
        if op is LOAD and access:
            table = self.load(term, self.dims, access.axes)
            if not operands:
                return table
            type = shapes.broadcast("take", [table.type, operands[0].type])
            return b.add(TAKE, [table, operands[0]], type, stride=term.value)
        if term.check:
            checked = b.add(op, operands, operands[0].type, extent=term.value)
            b.scope.nodes[-1].span = term.check.span
            return checked
        if not isinstance(op, ew.Elementwise):
            raise InternalError(f"`{op.name}` has no tile form")
        return b.emit(
            op, *operands, dtype=term.dtype, **({"is_rounded": True} if term.value else {})
        )
