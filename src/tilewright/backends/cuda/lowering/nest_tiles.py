"""Cuts loop nests into tiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.backends.cuda.lowering import digits
from tilewright.backends.cuda.lowering.tile_sizes import (
    usual,
)
from tilewright.backends.cuda.lowering.tiles import GUARDED, TAKE, Choices, TileBuilder, elements
from tilewright.backends.cuda.lowering.tilings import NestTiling, tiling_of
from tilewright.errors import InternalError
from tilewright.ir import BRANCH, LOOP, Attrs, DType, TensorType, Value
from tilewright.lower import host
from tilewright.lower.buffers import Buffer, Guard, View
from tilewright.lower.nest import (
    AFTER,
    CONSTANT,
    INDEX,
    LOAD,
    STORE,
    Access,
    Scattering,
    Term,
)
from tilewright.lower.ordered import OrderedNest, result_number
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce, shapes
from tilewright.ops.slicing import INSERT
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


class _Tile:
    def __init__(self, tiler: NestTiler, tiling: NestTiling, number: Int) -> None:
        self.tiler, self.b = tiler, tiler.b
        self.tiling, self.nest, self.sizes = tiling, tiling.nest, tiling.sizes
        self.dims = list(tiling.product or (a for a, size in enumerate(self.sizes) if size > 1))
        """The loop along each axis of a tile."""
        self.starts: dict[int, Int] = dict.fromkeys(self.nest.reduced, 0)
        self.walked = [
            axis
            for axis in self.nest.reduced
            if self.sizes[axis] == 1 or not sym.proves_le(self.nest.extents[axis], self.sizes[axis])
        ]
        self.values: dict[Term, Value] = {}
        self.locate(number)

    def start(self, axis: int, name: str, kind: VarKind) -> Var:
        size = self.sizes[axis]
        last = sym.floordiv(self.nest.extents[axis] - 1, size) * size
        self.starts[axis] = var = Var(name, 0, last, kind, multiple_of=size)
        return var

    def locate(self, number: Int) -> None:
        tiles, product = self.tiling.tiles, self.tiling.product or ()
        places: dict[int, Int] = {}
        for axis in reversed([*(a for a in self.nest.kept if a not in product), *product]):
            places[axis], number = sym.mod(number, tiles(axis)), sym.floordiv(number, tiles(axis))
        group = self.tiler.choices.group
        if product and min(map(usual, map(tiles, product))) > group:
            rows, columns = product
            first = sym.floordiv(places[rows], group) * group
            inside = sym.mod(places[rows], group) * tiles(columns) + places[columns]
            height = sym.minimum(group, tiles(rows) - first)
            places[rows] = first + sym.mod(inside, height)
            places[columns] = sym.floordiv(inside, height)
        names = dict(zip(product, ("row", "column"), strict=False))
        for axis in self.nest.kept:
            if tiles(axis) == 1:
                self.starts[axis] = 0
            else:
                var = self.start(axis, names.get(axis, "start"), VarKind.COORDINATE)
                self.b.let(var, places[axis] * self.sizes[axis])

    def type(self, dtype: DType, axes: frozenset[int], dims: Sequence[int]) -> TensorType:
        def extent(axis: int) -> Int:
            return sym.minimum(self.sizes[axis], self.nest.extents[axis] - self.starts[axis])

        shape = tuple(self.sizes[axis] if axis in axes else 1 for axis in dims)
        return TensorType(dtype, shape, tuple(extent(axis) if axis in axes else 1 for axis in dims))

    def place(self, access: Access, dims: Sequence[int]) -> tuple[Int, tuple[Int, ...]]:
        strides = [0 if stride is None else stride for stride in access.strides]
        moves = (self.starts[axis] * strides[axis] for axis in access.axes)
        return sum(moves, access.offset), tuple(strides[axis] for axis in dims)

    def view(self, access: Access, dims: Sequence[int]) -> View:
        assert access.buffer is not None
        return self.tiler.view(View(access.buffer, access.dtype, *self.place(access, dims)))

    def guards(self, access: Access, dims: Sequence[int]) -> tuple[Guard, ...]:
        return tuple(Guard(*self.place(index, dims), limit) for index, limit in access.guards)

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
        if matmul:
            self.multiply(matmul.factors)
        pending = [] if matmul else nest.reductions
        while pending and self.walked:
            ready = [term for term in pending if not self.awaits(term, pending)]
            self.reduce_in_passes(ready)
            pending = [term for term in pending if term not in ready]

        def store(_: Sequence[Value]) -> list[Value]:
            value = self.value(nest.root)
            if nest.root.op is not STORE or len(nest.root.args) == 1:
                self.store(value, nest.out)
            return []

        self.walk([axis for axis in self.walked if axis in nest.out.axes], [], store)

    def scan(self, nest: OrderedNest) -> None:
        args, attrs = nest.ordered[0].args, {**nest.attrs, "dim": self.dims.index(nest.axis)}

        def step(carries: Sequence[Value]) -> Sequence[Value]:
            operands = [*map(self.value, args), *carries]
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
        self.store(self.value(nest.root), nest.out)
        return results

    def store(self, value: Value, out: Access) -> None:
        type = self.type(out.dtype, out.axes | {*self.nest.kept}, self.dims)
        view, guards = self.view(out, self.dims), self.guards(out, self.dims)
        self.b.store(value, view, type, guards, once=self.tiler.bases is None)

    def awaits(self, term: Term, pending: Sequence[Term]) -> bool:
        needed = {*term.args}
        for earlier in reversed(self.nest.terms):
            needed.update(earlier.args if earlier in needed else ())
        return not needed.isdisjoint(pending)

    def walk(
        self,
        axes: Sequence[int],
        inits: Sequence[Value],
        step: Callable[[Sequence[Value]], Sequence[Value]],
    ) -> Sequence[Value]:
        """Applies `step` to the carries at each tile along `axes`."""
        if not axes:
            return step(inits)
        axis, outside = axes[0], dict(self.values)
        var = self.start(axis, "depth" if self.tiling.matmul else "at", VarKind.LOOP)
        params = [Value(init.type, init.name) for init in inits]
        with self.b.region(params) as scope:
            body = scope.close(self.walk(axes[1:], params, step))
        self.values, self.starts[axis] = outside, 0
        attrs = {"var": var, "start": 0, "stop": self.nest.extents[axis], "step": self.sizes[axis]}
        attrs["prefetches"] = bool(self.tiling.matmul)
        results = self.b.append(LOOP, inits, attrs, [init.type for init in inits], [body]).results
        for result, init in zip(results, inits, strict=True):
            result.name = init.name
        return results

    def multiply(self, factors: Mapping[Term, tuple[Term, Term]]) -> None:
        """Sibling products share one loop, and the tiles that they have in common."""
        rows, columns = self.dims
        (depth,) = self.nest.reduced

        def step(totals: Sequence[Value]) -> list[Value]:
            sides = []
            for side, dims in enumerate(([rows, depth], [depth, columns])):
                self.values, self.dims, whole = {}, dims, frozenset(dims)
                own = {x: self.value(x) for x in dict.fromkeys(xs[side] for xs in factors.values())}
                types = {x: self.type(x.dtype, whole, dims) for x in own}
                sides.append({x: self.b.stretch(own[x], types[x]) for x in own})
            self.values, self.dims = {}, [rows, columns]
            return [
                self.b.product(sides[0][left], sides[1][right], total.type, total)
                for (left, right), total in zip(factors.values(), totals, strict=True)
            ]

        totals = [
            self.b.fill(0, self.type(t.dtype, frozenset(self.dims), self.dims)) for t in factors
        ]
        for total in totals:
            total.name = "total"
        totals = list(self.walk(self.walked, totals, step))
        self.values = dict(zip(factors, totals, strict=True))

    def reduce_in_passes(self, terms: Sequence[Term]) -> None:
        """Each thread keeps running values of its own, and they meet once, at the end."""
        b, nest = self.b, self.nest
        ops = [term.op for term in terms if isinstance(term.op, reduce.Reduction)]
        inits = []
        for term, op in zip(terms, ops, strict=True):
            dtype = DType.f32 if term.dtype.is_float else term.dtype
            type = self.type(dtype, nest.axes[term.args[0]] | {*nest.reduced}, self.dims)
            for dim in self.reduced_dims:
                type = type.resized(dim, type.shape[dim], type.shape[dim])
            inits.append(b.fill(op.identity(dtype), type))

        def step(totals: Sequence[Value]) -> list[Value]:
            results = []
            for term, op, total in zip(terms, ops, totals, strict=True):
                x = b.cast(self.spread(term), total.type.dtype)
                both = b.emit(op.combine, total, ew.ABS(b, x) if op is reduce.ABS_MAX else x)
                results.append(b.emit(INSERT, total, both, offsets=(0,) * both.type.rank))
            return results

        for term, op, total in zip(terms, ops, self.walk(self.walked, inits, step), strict=True):
            total = b.emit(reduce.SUM if op is reduce.MEAN else op, total, dims=self.reduced_dims)
            if op is reduce.MEAN:
                count = sym.product(nest.extents[axis] for axis in nest.reduced)
                total = b.emit(ew.DIV, total, b.fill(count, TensorType.whole(DType.f32, ())))
            self.values[term] = b.cast(total, term.dtype)

    @property
    def reduced_dims(self) -> tuple[int, ...]:
        return tuple(dim for dim, axis in enumerate(self.dims) if axis in self.nest.reduced)

    def spread(self, reduction: Term) -> Value:
        """The operand of a reduction, along all the reduced loops."""
        x = self.value(reduction.args[0])
        along = self.type(x.type.dtype, frozenset(self.nest.reduced), self.dims)
        return self.b.stretch(x, shapes.broadcast("reduce", [x.type, along]))

    def load(self, term: Term, dims: Sequence[int], axes: frozenset[int]) -> Value:
        assert term.access is not None and term.access.buffer is not None
        view, type = self.view(term.access, dims), self.type(term.dtype, axes, dims)
        if guards := self.guards(term.access, dims):
            value = self.b.add(GUARDED, (), type, view=view, guards=guards, fill=term.value)
        else:
            value = self.b.load(view, type)
        value.name = term.access.buffer.name + "_tile"
        return value

    def moves(self, access: Access) -> list[digits.Move]:
        return [digits.Move(*self.place(x.counter, self.dims), *x[1:]) for x in access.jumps]

    def jumping(self, term: Term, access: Access, operands: Sequence[Value]) -> Value:
        """An index that is the same for the whole tile only moves it, so it can be loaded ahead."""
        b, view = self.b, self.view(access, self.dims)
        for index in operands:
            assert not isinstance(term.value, float)
            most = term.args[0].value - 1 if term.args[0].check else index.type.dtype.highest
            assert not isinstance(most, float)
            at = b.read_index(permute(b, index, ()), 0, most)
            view = view._replace(offset=view.offset + at * term.value)
        type = self.type(access.dtype, access.axes, self.dims)
        return digits.load(b, view, type, self.moves(access))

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
            return b.emit(op, self.spread(term), dims=self.reduced_dims)
        operands = [*map(self.value, term.args)]
        if op is STORE and access and len(operands) > 1:
            assert not isinstance(term.value, float)
            how = Scattering((term.value,), (int(term.args[1].dtype.highest),), None, "unique")
            value = b.stretch(operands[0], operands[1].type)
            b.scatter(self.view(access, self.dims), how, value, operands[1])
            return value
        if op is STORE and access:
            self.store(operands[0], access)
        if op in (STORE, AFTER):
            return operands[-1]
        is_moved = self.tiling.matmul and operands and elements(operands[0].type) == 1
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
        return b.emit(op, *operands, dtype=term.dtype)
