"""Moves reshapes out of the way of fusion.

Frameworks flatten the operands of each matmul and restore the result's shape, and the scheduler
ends a kernel at a reshape. So a reshape moves down past elementwise ops, until it cancels with
the next, and a batched matmul gets back the batch axes that were merged for it.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import Function, Node, TensorType, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import views
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.generate import FILL
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import Reduction
from tilewright.ops.reshape import reshape
from tilewright.schedule.prune import prune
from tilewright.sym import Int, equal, product


def move_reshapes(function: Function) -> Function:
    return prune(_Mover().run(function))


def merge_rows(function: Function) -> Function:
    """Computes in two axes all that a matmul reads or gives in two. A backward pass mixes such
    results with saved tensors and with sums, which `move_reshapes` leaves as they are."""
    pairs = (
        sorted((node.operands[0].type.shape, node.result.type.shape), key=len)
        for node in function.body.nodes
        if node.op is views.RESHAPE
    )
    rows = {wide[:-1] for flat, wide in pairs if len(flat) == 2 and wide[-1] == flat[-1]}
    rows = {shape for shape in rows if len(_long_axes(shape)) > 1 and 0 not in shape}
    return prune(_RowMerger(rows).run(function)) if rows else function


def _source(x: Value) -> Value:
    """What `x` has the elements of, in the same order."""
    while x.node and (x.node.op is views.RESHAPE or _only_moves_units(x.node)):
        x = x.node.operands[0]
    return x


def _only_moves_units(node: Node) -> bool:
    if node.op is not views.PERMUTE:
        return False
    type = node.operands[0].type
    kept = [dim for dim in node.attrs["dims"] if dim is not None and not type.is_unit(dim)]
    return kept == _long_axes(type.shape)


def _long_axes(shape: Sequence[Int]) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size != 1]


class _Mover(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.products: set[Value] = set()
        """Matmuls, and the elementwise ops after them."""

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        values = (*node.operands, *node.results)
        if any(x.type.shape != x.type.extents or x.type.elements == 0 for x in values):
            return super().rewrite(node, operands)
        if node.op is views.RESHAPE:
            return [self.reshape(operands[0], node.result.type.shape)]
        if node.op is MATMUL:
            operands = self.unmerged(*operands)
        elif isinstance(node.op, Elementwise) and (moved := self.before_reshape(node, operands)):
            operands = moved
        else:
            return super().rewrite(node, operands)
        result = self.b.emit(node.op, *operands, **node.attrs)
        result.name = node.result.name
        self.products.add(result)
        return [self.reshape(result, node.result.type.shape)]

    def reshape(self, x: Value, shape: Sequence[Int]) -> Value:
        source = _source(x)
        x = source if equal(source.type.elements, product(shape)) == 1 else x
        old, new = _long_axes(x.type.shape), _long_axes(shape)
        if [x.type.shape[dim] for dim in old] != [shape[dim] for dim in new]:
            return reshape(self.b, x, shape)
        if x.type.shape == tuple(shape):
            return x
        behind = dict(zip(new, old, strict=True))
        return views.permute(self.b, x, [*map(behind.get, range(len(shape)))])

    def unmerged(self, left: Value, right: Value) -> list[Value]:
        """The operands of a matmul. A transposed one cannot merge its batch axes without a copy."""
        if left.type.rank == right.type.rank == 3 and left.type.shape[0] == right.type.shape[0]:
            for x in (left, right):
                shape = _source(x).type.shape
                if len(shape) > 3 and shape[-2:] == x.type.shape[-2:]:
                    batch = shape[:-2]
                    return [self.reshape(y, (*batch, *y.type.shape[-2:])) for y in (left, right)]
        return [left, right]

    def before_reshape(self, node: Node, operands: list[Value]) -> list[Value] | None:
        """The operands of an elementwise op, in the shape of the last product among them."""
        shape = node.result.type.shape
        products = [
            source
            for x in operands
            if x.type.shape == shape and (source := _source(x)) in self.products
        ]
        if not products:
            return None
        wanted = products[-1].type.shape
        if wanted == shape:
            return operands
        shapes = [_regrouped(x, shape, wanted) for x in operands]
        if None in shapes:
            return None
        return [self.reshape(x, own or ()) for x, own in zip(operands, shapes, strict=True)]


class _RowMerger(_Mover):
    """Its `products` are those of batched matmuls, which keep their axes."""

    def __init__(self, rows: set[tuple[Int, ...]]) -> None:
        super().__init__()
        self.rows = rows

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        is_simple = isinstance(node.op, Elementwise | Reduction) or node.op is views.EXPAND
        is_whole = all(x.type.shape == x.type.extents for x in (*node.operands, *node.results))
        if is_whole and node.op is views.RESHAPE and node.result.type.elements != 0:
            return [self.reshape(operands[0], node.result.type.shape)]
        is_batched = is_simple and not self.products.isdisjoint(operands)
        if is_whole and is_simple and not is_batched and (merged := self.merged(node, operands)):
            merged.name = node.result.name
            return [self.reshape(merged, node.result.type.shape)]
        results = Rewriter.rewrite(self, node, operands)
        if is_batched or (node.op is MATMUL and node.result.type.rank > 2):
            self.products.update(results)
        return results

    def merged(self, node: Node, operands: list[Value]) -> Value | None:
        shape = (operands[0] if isinstance(node.op, Reduction) else node.result).type.shape
        if shape[:-1] not in self.rows:
            return None
        wanted, last = (product(shape[:-1]), shape[-1]), len(shape) - 1
        shapes = [_regrouped(x, shape, wanted) for x in operands]
        dims = node.attrs["dims"] if isinstance(node.op, Reduction) else ()
        sums_rows = {dim in dims for dim in range(last)}
        if None in shapes or len(sums_rows) > 1 or shape[-1] == 0:
            return None
        own = [self.reshape(x, each or ()) for x, each in zip(operands, shapes, strict=True)]
        if node.op is views.EXPAND:
            return views.expand(self.b, own[0], TensorType.whole(own[0].type.dtype, wanted))
        summed = {"dims": tuple(sorted({int(dim == last) for dim in dims}))} if dims else {}
        return self.b.emit(node.op, *own, **{**node.attrs, **summed})


def _regrouped(x: Value, shape: Sequence[Int], wanted: Sequence[Int]) -> Sequence[Int] | None:
    """The shape in which `x`, which broadcasts to `shape`, does so to `wanted`. None if there is
    none, or if it would take a copy."""
    source = _source(x)
    if source.node and source.node.op.is_view and x.type.elements != 1:
        is_renamed = [n for n in shape if n != 1] == [n for n in wanted if n != 1]
        if not is_renamed and len(_long_axes(x.type.shape)) > 1:
            return None
    if source.node and source.node.op is FILL and not x.type.rank:
        return ()
    own = x.type.padded(len(shape)).shape
    sizes: list[Int] = []
    start = 0
    for stop in range(len(shape) + 1):
        for end in range(len(wanted), len(sizes), -1):
            if product(shape[:stop]) == product(wanted[:end]):
                run = wanted[len(sizes) : end]
                if product(own[start:stop]) == 1:
                    run = [1] * len(run)
                elif own[start:stop] != tuple(shape[start:stop]):
                    return None
                sizes += run
                start = stop
                break
    return sizes if len(sizes) == len(wanted) else None
