"""Restates the readers of a cone that do not run along one of its axes, as ones that do."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.ir import DType, Function, Node, Region, TensorType, Value
from tilewright.ir.control import is_parallel
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import elementwise as ew
from tilewright.ops import reduce, views
from tilewright.ops.gather import GATHER, index_dtype
from tilewright.ops.generate import FILL, positions
from tilewright.schedule.tiling.blocking import WIDEST, Blocking
from tilewright.schedule.tiling.cones import Cone, cones
from tilewright.schedule.tiling.labels import LoopIndex, Refused, Space, start_of
from tilewright.schedule.tiling.masks import Formulas
from tilewright.schedule.tiling.windows import Puller


def restate_readers(function: Function, blocking: Blocking) -> Function:
    """One element that is picked from each row is a sum under a mask. A reduction of several axes
    takes the last one first. It leaves the old ops for `simplify` to remove."""
    found = [cone for cone in cones(function.body) if cone.bytes >= blocking.least_bytes]
    if not any(node.regions for node in function.body.nodes) and all(x.escape for x in found):
        return function
    restater = _Restater(blocking)
    result = restater.run(function)
    return result if restater.has_changed else function


def _has_several_axes(node: Node) -> bool:
    return isinstance(node.op, reduce.Reduction) and len(reduce.reduced_dims(node)) > 1


class _Restater(Rewriter):
    def __init__(self, blocking: Blocking) -> None:
        super().__init__()
        self.blocking, self.has_changed = blocking, False
        self.readers: dict[Node, Cone] = {}

    def nodes(self, region: Region) -> None:
        for cone in cones(region):
            if not cone.escape and cone.bytes >= self.blocking.least_bytes:
                self.readers.update(dict.fromkeys(cone.readers, cone))
        super().nodes(region)

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if is_parallel(node):
            return self.copier.rewrite(node, operands)
        found = None
        if node in self.readers and node.op is GATHER:
            found = self.pick(node, self.old_region, self.readers[node])
        elif node in self.readers and _has_several_axes(node):
            found = self.in_two_steps(node, operands[0])
        elif node in self.readers and node.op in (reduce.SUM, reduce.MEAN):
            found = self.distributed(node, self.old_region, self.readers[node])
        self.has_changed |= found is not None
        return [found] if found else super().rewrite(node, operands)

    def in_two_steps(self, node: Node, x: Value) -> Value:
        b, op, (*others, last) = self.b, node.op, reduce.reduced_dims(node)
        assert isinstance(op, reduce.Reduction)
        rows = op.over(b, ew.as_dtype(b, x, x.type.dtype.wide), (last,))
        return ew.as_dtype(b, op.over(b, rows, tuple(others)), x.type.dtype)

    def distributed(self, total: Node, region: Region, cone: Cone) -> Value | None:
        """`sum(w * (x - c))` is `sum(w * x) - c * sum(w)`, where `c` is a statistic of the row.
        That spares a deep product its second sweep."""
        (x,), b, dims, op = total.operands, self.b, total.attrs["dims"], total.op
        assert isinstance(op, reduce.Reduction)
        if x.type.dtype is not DType.f32 or cone.depth <= WIDEST or dims != (x.type.rank - 1,):
            return None
        after = cone.after(region)

        def parts(value: Value) -> tuple[Value, Value | None]:
            """What varies along the row, and what is taken from all of it."""
            node = value.node
            if not node or node not in after or node.op is not ew.SUB:
                return self.new[value], None
            (first, shift), second = parts(node.operands[0]), node.operands[1]
            other: Value | None = None
            more: Value | None = self.new[second]
            if second.type.shape[-1:] != (1,):
                other, more = parts(second)
                more = more and ew.NEG(b, more)
            both = ew.ADD(b, shift, more) if shift and more else shift or more
            return ew.SUB(b, first, other) if other else first, both

        factors = x.node.operands if x.node and x.node.op is ew.MUL else (x,)
        for at, factor in enumerate(factors):
            weights = [self.new[y] for y in factors[:at] + factors[at + 1 :]]
            varying, shift = parts(factor) if factor.type.shape == x.type.shape else (x, None)
            if shift and all(w.type.shape == x.type.shape for w in weights):
                if not weights and op is reduce.SUM:
                    count = b.emit(
                        FILL, type=TensorType.whole(DType.f32, ()), value=x.type.shape[-1]
                    )
                    shift = ew.MUL(b, shift, count)
                for weight in weights:
                    varying, shift = (
                        ew.MUL(b, weight, varying),
                        ew.MUL(b, shift, op.over(b, weight, dims)),
                    )
                return ew.SUB(b, op.over(b, varying, dims), shift)
        return None

    def pick(self, gather: Node, region: Region, cone: Cone) -> Value | None:
        flat, index = gather.operands
        if not flat.node or flat.node.op is not views.RESHAPE:
            return None
        x, b = flat.node.operands[0], self.b
        *rows, length = x.type.shape
        column = self.column(region, index, length) if x.type.dtype.is_float else None
        if not column or index.type.elements != sym.product(rows):
            return None
        dtype, last = index_dtype(length), len(rows)
        wanted = views.regroup(
            b, ew.as_dtype(b, self.new[column], dtype), 0, column.type.rank, [*rows, 1]
        )
        hit = ew.CMP_EQ(b, positions(b, x.type, last, dtype), wanted)
        after = cone.after(region)

        def picked(value: Value) -> Value:
            """The ops that need a whole row's statistics are applied to the one element."""
            node = value.node
            if value.type.rank == 0 or value.type.shape[-1] == 1:
                return self.new[value]
            if node and node in after and isinstance(node.op, ew.Elementwise):
                return b.emit(node.op, *map(picked, node.operands), **node.attrs)
            if value.type.dtype is DType.bool:
                return reduce.MAX.over(b, ew.AND(b, hit, self.new[value]), (last,))
            chosen = ew.where(b, hit, ew.as_dtype(b, self.new[value], value.type.dtype.wide), 0)
            return ew.as_dtype(b, reduce.SUM.over(b, chosen, (last,)), value.type.dtype)

        return views.regroup(b, picked(x), 0, x.type.rank, gather.result.type.shape)

    def column(self, region: Region, index: Value, length: sym.Int) -> Value | None:
        """If each of these places is in the row of its own number, where it is in that row."""
        at = [None if n == 1 else LoopIndex(n, "row") for n in index.type.shape]
        row: sym.Int = 0
        for size, var in zip(index.type.shape, at, strict=True):
            row = row * size + (var or 0)
        space = Space(tuple(filter(None, at)))
        formulas = Formulas(space)
        try:
            place = formulas.number(
                Puller(region, space, self.blocking).pull(index, at), checked=True
            )
        except Refused:
            return None
        for checked, window in formulas.data.items():
            own: sym.Int = 0
            for size, label in zip(window.value.type.shape, window.labels, strict=True):
                own = own * size + start_of(label)
            is_each = own == row and window.value.type.elements == index.type.elements
            if is_each and place == row * length + checked and checked.hi == length - 1:
                return window.value
        return None
