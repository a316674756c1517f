"""Lets a matmul unpack, scale and gather its operands as it reads them, however that is spelled.

An operand's indices are pulled back through reshapes, slices, repeats, concatenations and gathers,
to the tensors that are in memory. What is left is one elementwise expression over `reindex` reads
of those. Its ops are marked `decodes`, and all fuse into the matmul, so the wide matrix is never
written.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import Builder, DType, Function, Node, Op, Region, TensorType, Value
from tilewright.ir.control import is_parallel
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.bits import JOIN, SPREAD
from tilewright.ops.digits import DIGITS, REINDEX, Digit, Position, flattened
from tilewright.ops.gather import GATHER
from tilewright.ops.generate import FILL, IOTA, filled_with
from tilewright.ops.join import concatenated
from tilewright.ops.matmul import MATMUL
from tilewright.ops.slicing import INSERT
from tilewright.schedule.prune import prune
from tilewright.sym import Int
from tilewright.sym.bounds import known_divisor

_MOST_OPS = 400
_MOST_PARTS = 32
_BLOCK, _SHORTEST_RUN = 256, 32
"""A kernel decodes up to that much of the depth at once."""
_MOST_TABLE = 256
"""Elements of a table that each element of an operand may be looked up in."""


def fuse_decoding(function: Function, *, on_chip: bool = False) -> Function:
    """If tiles are `on_chip`, it takes in any decoding, but leaves the loops that are tiled."""
    coded = coded_values(function.body)
    if not any(x in coded for n in function.body.walk() if n.op is MATMUL for x in n.operands):
        return function
    fuser = _Fuser(coded, on_chip)
    rewritten = fuser.run(function)
    return prune(rewritten) if fuser.has_changed else function


def coded_values(region: Region) -> set[Value]:
    """The values that may be decoded from codes, or gathered from a stack of matrices."""
    coded: set[Value] = set()
    for node in region.walk():
        op, operands = node.op, node.operands
        if op is GATHER and operands[0].type.rank == 2:
            operands = operands[:1]
        if op in _SOURCES or op in (GATHER, INSERT, JOIN) or isinstance(op, ew.Elementwise):
            is_stored = (_is_code(x.type) and not (x.node and x.node.op is IOTA) for x in operands)
            if not coded.isdisjoint(operands) or any(is_stored):
                coded.add(node.result)
    return coded


def _is_code(type: TensorType) -> bool:
    """Whether it may hold quantized elements, or the indices of a gather."""
    is_narrow = type.dtype.bits <= 8 and type.dtype is not DType.bool
    return type.rank > 0 and (type.dtype.is_integer or is_narrow)


class _Fuser(Rewriter):
    def __init__(self, coded: set[Value], on_chip: bool) -> None:
        super().__init__()
        self.coded, self.on_chip, self.has_changed = coded, on_chip, False
        self.outermost = 0
        """The first of the scopes whose nodes are computed again. A parallel loop starts anew."""

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is MATMUL:
            for at, side in self.decoded(node, operands).items():
                self.b.scope.nodes += side.b.scope.nodes
                operands[at], self.has_changed = side.value, True
        if not is_parallel(node):
            return super().rewrite(node, operands)
        outer, self.outermost = self.outermost, len(self.b.scopes)
        results = (
            self.copier.rewrite(node, operands) if self.on_chip else super().rewrite(node, operands)
        )
        self.outermost = outer
        return results

    def decoded(self, node: Node, operands: Sequence[Value]) -> dict[int, _Operand]:
        """The operands that gain by it."""
        coded = [at for at, x in enumerate(node.operands) if x in self.coded]
        near = {x for scope in self.b.scopes[self.outermost :] if coded for x in scope.nodes}
        sides = {at: _Operand(operands[at], at, near, self.b) for at in coded}
        if not self.on_chip and (order := _interleaved(operands, sides.values())):
            return {
                at: _Operand(x, at, near if at in coded else set(), self.b, order)
                for at, x in enumerate(operands)
            }
        # Each matmul of two quantized operands needs to see the integers in both.
        takes_all = self.on_chip or sum(side.is_expanded for side in sides.values()) == 2
        return {
            at: side
            for at, side in sides.items()
            if side.is_gathered or (side.is_expanded and (side.has_moves or takes_all))
        }


def _interleaved(operands: Sequence[Value], sides: Iterable[_Operand]) -> Position | None:
    """An order for the depth, if an operand's is made of a few long parts, such as the low nibbles
    of all its bytes and then the high ones. It takes a run of each in turn, so that one read
    serves them all."""
    depth = operands[0].type.extents[-1]
    for count, size in (parts for side in sides if side.is_narrow for parts in side.long_parts):
        run = math.gcd(known_divisor(size), _BLOCK // count) if _BLOCK % count == 0 else 1
        if run >= _SHORTEST_RUN and count * size == depth == operands[1].type.extents[-2]:
            rest = Digit(0, run * count, sym.floordiv(size, run), run)
            return Position(
                0, (Digit(0, 1, run, 1, False), Digit(0, run, count, size, False), rest)
            )
    return None


class _Index(NamedTuple):
    """Where a tensor is read for each element of the operand. `data` is added along `dim`."""

    positions: tuple[Position, ...]
    dim: int | None = None
    data: Value | None = None

    def moved(self, positions: Sequence[Position], dims: dict[int, int]) -> _Index | None:
        """For a tensor that has some of these axes as they are, under the numbers in `dims`."""
        if self.dim is None:
            return _Index(tuple(positions))
        return _Index(tuple(positions), dims[self.dim], self.data) if self.dim in dims else None

    def but(self, dim: int, position: Position) -> _Index | None:
        positions = [position if at == dim else old for at, old in enumerate(self.positions)]
        return self.moved(positions, {at: at for at in range(len(positions)) if at != dim})


class _Operand:
    """One operand as an elementwise expression, in a builder of its own."""

    def __init__(
        self,
        operand: Value,
        side: int,
        near: set[Node],
        outer: Builder,
        order: Position | None = None,
    ) -> None:
        """`side` is 0 for the left. `order` is the position along the depth for each index."""
        self.like, self.near, self.b = operand.type, near, Builder()
        self.b.span = outer.span
        self.known: dict[tuple[Value, _Index], Value] = {}
        self.reads: list[tuple[TensorType, int]] = []
        """Each tensor that it reads, and at most how many of its bits."""
        self.long_parts: list[tuple[int, Int]] = []
        """The number and the size of the parts of each long concatenation."""
        self.has_moves = self.has_gather = False
        whole = [
            Position(0, (Digit(dim, 1, extent),) * (not self.like.is_unit(dim)))
            for dim, extent in enumerate(self.like.extents)
        ]
        self.depth = depth = self.like.rank - 1 - side
        if order:
            whole[depth] = Position(0, tuple(x._replace(axis=depth) for x in order.digits))
        self.value = self.pull(operand, _Index(tuple(whole)))
        if self.value.type.extents != self.like.extents:
            self.value = views.expand(self.b, self.value, self.like)
        own = math.prod(map(sym.upper_bound, self.like.extents)) * self.like.dtype.bits
        read, is_small = sum(bits for _, bits in self.reads), len(self.known) <= _MOST_OPS
        self.is_narrow = is_small and read <= own and any(_is_code(x) for x, _ in self.reads)
        self.is_expanded = self.is_narrow and read < own
        self.is_gathered = is_small and read < 2 * own and self.has_gather

    def pull(self, value: Value, index: _Index) -> Value:
        if (value, index) not in self.known:
            is_open = value.node in self.near and len(self.known) < _MOST_OPS
            made = value.node and is_open and self.through(value.node, index)
            self.known[value, index] = made or self.read(value, index)
        return self.known[value, index]

    def type(self, dtype: DType, positions: Sequence[Position], *more: Value) -> TensorType:
        axes = {digit.axis for position in positions for digit in position.digits}
        axes.update(dim for x in more for dim in range(x.type.rank) if not x.type.is_unit(dim))
        dims = [dim if dim in axes else None for dim in range(self.like.rank)]
        return replace(self.like.taking(dims), dtype=dtype)

    def read(self, value: Value, index: _Index) -> Value:
        positions, dim, data = index
        counts = [sym.upper_bound(x.count) for position in positions for x in position.digits]
        more = [data] if data else []
        type = self.type(value.type.dtype, positions, *more)
        if data and counts:
            counts += map(sym.upper_bound, data.type.extents)
        self.reads.append((value.type, math.prod(counts) * type.dtype.bits))
        return self.b.emit(REINDEX, value, *more, index=positions, dim=dim, type=type, decodes=True)

    def emit(self, op: Op, *operands: Value | int, **attrs: object) -> Value:
        dtype = next(x.type.dtype for x in reversed(operands) if isinstance(x, Value))
        values = (x if isinstance(x, Value) else self.constant(dtype, x) for x in operands)
        return self.b.emit(op, *values, **attrs, decodes=True)

    def constant(self, dtype: DType, value: object) -> Value:
        return self.b.emit(FILL, type=self.type(dtype, ()), value=value, decodes=True)

    def number(self, dtype: DType, position: Position) -> Value:
        type = self.type(dtype, [position])
        return self.b.emit(DIGITS, type=type, position=position, decodes=True)

    def through(self, node: Node, index: _Index) -> Value | None:
        """The node's result from its operands. None leaves it in memory."""
        op, attrs = node.op, node.attrs
        if op is FILL:
            return self.constant(node.result.type.dtype, attrs["value"])
        if op is IOTA and not index.data:
            ramp = index.positions[0].times(attrs["step"]).plus(Position(attrs["start"]))
            return self.number(node.result.type.dtype, ramp)
        if isinstance(op, ew.Elementwise):
            return self.elementwise(node, index)
        rule = {GATHER: self.gather, INSERT: self.concat, JOIN: self.join}.get(op)
        if rule:
            made = rule(node, index)
        else:
            source = _SOURCES[op](node, index) if op in _SOURCES else None
            made = source and self.pull(node.operands[0], source)
        self.has_moves |= made is not None and op not in (views.PERMUTE, views.EXPAND, JOIN)
        return made

    def elementwise(self, node: Node, index: _Index) -> Value | None:
        op, type, last = node.op, node.result.type, node.operands[-1]
        assert isinstance(op, ew.Elementwise)

        def operand(x: Value) -> Value:
            return self.pull(x, _broadcast(x.type, index))

        is_quantized = op is ew.CAST and last.type.dtype.is_float and _is_code(type)
        drops_check = index.dim is not None and type.shape[index.dim] == 1
        if is_quantized or drops_check:
            return None
        number = filled_with(last)
        if op in (ew.FLOOR_DIV, ew.MOD) and isinstance(number, int) and number.bit_count() == 1:
            shift = ew.SHIFT_RIGHT, number.bit_length() - 1
            cheap, by = shift if op is ew.FLOOR_DIV else (ew.BIT_AND, number - 1)
            return self.emit(cheap, operand(node.operands[0]), by) if number > 0 else None
        is_scaling = op is ew.DIV and last.type.elements != type.elements
        if op.is_costly and not is_scaling:
            return None
        return self.emit(op, *map(operand, node.operands), **node.attrs)

    def gather(self, node: Node, index: _Index) -> Value | None:
        """Of whole matrices, or from a small table."""
        (table, indices), dim = node.operands, node.attrs["dim"]
        end = dim + indices.type.rank
        own = index.positions[dim:end]
        is_batch = all(x.axis < self.like.rank - 2 for position in own for x in position.digits)
        is_small = table.type.rank == 1 and sym.upper_bound(table.type.elements) <= _MOST_TABLE
        if index.data or not (is_batch or is_small):
            return None
        self.has_gather |= not is_small
        positions = (*index.positions[:dim], Position(), *index.positions[end:])
        return self.pull(table, _Index(positions, dim, self.pull(indices, _Index(own))))

    def concat(self, node: Node, index: _Index) -> Value | None:
        """A chain of inserts that fill a new tensor along one axis is a choice among its parts."""
        if not (found := concatenated(node.result, _MOST_PARTS + 1)):
            return None
        (dim, parts), whole = found, node.result.type.extents
        sizes = [part.type.extents[dim] for part in parts]
        unit = sizes[0] if len({*sizes}) == 1 else math.gcd(*map(sym.upper_bound, sizes))
        counts = [sym.floordiv(size, unit) if unit != 0 else 0 for size in sizes]
        is_depth = {digit.axis for digit in index.positions[dim].digits} == {self.depth}
        if is_depth and sym.upper_bound(whole[dim]) > _BLOCK and len({*sizes}) == 1:
            self.long_parts.append((len(parts), unit))
        split = index.positions[dim].divided(unit)
        if not split or index.dim == dim or sum(map(sym.upper_bound, counts)) > _MOST_PARTS:
            return None
        if [count * unit for count in counts] != sizes or sym.free_vars(counts):
            return None
        which, rest = split
        pieces = [
            (part, index.but(dim, rest.plus(Position(at * unit))))
            for part, count in zip(parts, counts, strict=True)
            for at in range(sym.upper_bound(count))
        ]
        if isinstance(which.start, int) and not which.digits:
            pieces = pieces[which.start : which.start + 1]
        made, *others = (self.pull(part, own) for part, own in pieces if own)
        for at, other in enumerate(others, 1):
            is_chosen = self.emit(ew.CMP_EQ, self.number(DType.i32, which), at)
            made = self.emit(ew.WHERE, is_chosen, other, made)
        return made

    def join(self, node: Node, index: _Index) -> Value | None:
        """Neighbours in a tensor that is in memory, or in a slice or a reshape of one."""
        (source,), dim, count = node.operands, node.attrs["dim"], node.attrs["count"]
        first = index.positions[dim].times(count)
        ends = [index.but(dim, first.plus(Position(at))) for at in (0, count - 1)]
        low, high = (own and self.pull(source, own).node for own in ends)
        if (
            not (low and high)
            or not (low.op is high.op is REINDEX)
            or low.operands != high.operands
        ):
            return None
        *outer, last = low.attrs["index"]
        if high.attrs["index"] != (*outer, last.plus(Position(count - 1))):
            return None
        if low.result.type.dtype is not low.operands[0].type.dtype:
            return None
        type = replace(low.result.type, dtype=node.result.type.dtype)
        return self.b.emit(REINDEX, *low.operands, **{**low.attrs, "type": type})


def _broadcast(source: TensorType, index: _Index) -> _Index:
    skipped = len(index.positions) - source.rank
    own = {dim + skipped: dim for dim in range(source.rank) if source.shape[dim] != 1}
    positions = [x if at in own else Position() for at, x in enumerate(index.positions)][skipped:]
    return index.moved(positions, own) or _Index(tuple(positions))


def _permuted(node: Node, index: _Index) -> _Index | None:
    dims = {at: dim for at, dim in enumerate(node.attrs["dims"]) if dim is not None}
    positions = {dim: index.positions[at] for at, dim in dims.items()}
    rank = node.operands[0].type.rank
    return index.moved([positions.get(dim, Position()) for dim in range(rank)], dims)


def _windowed(node: Node, index: _Index) -> _Index | None:
    moves = [*zip(index.positions, node.attrs["starts"], node.attrs["steps"], strict=True)]
    positions = [position.times(step).plus(Position(start)) for position, start, step in moves]
    dims = {dim: dim for dim, (_, _, step) in enumerate(moves) if step == 1}
    return None if node.attrs.get("resident") else index.moved(positions, dims)


def _reshaped(node: Node, index: _Index) -> _Index | None:
    source, result = node.operands[0].type, node.result.type
    positions, kept = [Position()] * source.rank, {}
    for group in node.attrs["groups"]:
        olds, news = source.long_dims(group[0]), result.long_dims(group[1])
        strides = sym.row_major([result.extents[dim] for dim in news])
        flat = flattened([index.positions[dim] for dim in news], strides)
        for dim in reversed(olds[1:]):
            if (split := flat.divided(source.extents[dim])) is None:
                return None
            flat, positions[dim] = split
        if olds:
            positions[olds[0]] = flat
        if len(olds) == len(news) == 1:
            kept[news[0]] = olds[0]
    return index.moved(positions, kept)


def _repeated(node: Node, index: _Index) -> _Index | None:
    split = index.positions[node.attrs["dim"]].divided(node.attrs["count"])
    return split and index.but(node.attrs["dim"], split[0])


_SOURCES = {
    views.PERMUTE: _permuted,
    views.WINDOW: _windowed,
    views.RESHAPE: _reshaped,
    views.EXPAND: lambda node, index: _broadcast(node.operands[0].type, index),
    SPREAD: _repeated,
}
"""For each op that only moves elements, where its result's come from."""
