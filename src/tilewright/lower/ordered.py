"""Scans and sorts as loop nests. The order of one loop matters, so no pass may cut it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir import Attrs, DType, Node
from tilewright.ir.indexing import AxisKind
from tilewright.lower.buffers import View
from tilewright.lower.nest import LOAD, Access, Nest, Term
from tilewright.ops.scan import SCAN


@dataclass(frozen=True, eq=False, kw_only=True)
class OrderedNest(Nest):
    """Each result of the op is a term, whose `value` is the result's number, and whose `access` is
    the position along the ordered loop. A sort's stores have a guard if it keeps only `k`."""

    attrs: Attrs

    @property
    def ordered(self) -> list[Term]:
        """The op's results that are needed."""
        return [term for term in self.terms if term.op.along is AxisKind.SCANNED]

    @property
    def is_plain(self) -> bool:
        """Whether the op reads its operands, and its results are stored, as they are."""
        is_read = all(x.op is LOAD for x in self.ordered[0].args)
        return is_read and all(term in self.ordered for term, _ in self.stores)

    @property
    def axis(self) -> int:
        position = self.ordered[0].access
        assert position is not None
        return position.strides.index(1)


def result_number(term: Term) -> int:
    assert isinstance(term.value, int)
    return term.value


def ordered_nest(node: Node, inputs: Sequence[View], outputs: Mapping[int, View]) -> OrderedNest:
    """`outputs` has the place of each result that is needed. A reversed scan walks its views
    backwards."""
    type, dim, attrs = node.operands[0].type, node.attrs["dim"], {**node.attrs}
    dims = [at for at in range(type.rank) if at == dim or not type.is_unit(at)]
    position = Access(None, DType.i64, 0, tuple(1 if at == dim else None for at in dims))
    length, is_reversed = type.extents[dim], attrs.pop("reverse", False)

    def access(view: View) -> Access:
        offset, strides = view.offset, [*view.strides]
        if is_reversed:
            offset, strides[dim] = offset + (length - 1) * strides[dim], -strides[dim]
        return Access(view.buffer, view.dtype, offset, tuple(strides[at] for at in dims))

    args = [Term(LOAD, view.dtype, access=access(view)) for view in inputs]
    dtypes = [result.type.dtype for result in node.results]
    if node.op is SCAN:
        dtypes = attrs["combine"].dtypes
        args = [*map(Term.cast, args, dtypes)]
    kept = node.results[0].type.extents[dim]
    guards = ((position, kept),) if kept != length else ()
    stores = [
        (
            Term(node.op, dtypes[at], (*args,), position, at).cast(view.dtype),
            access(view)._replace(guards=guards),
        )
        for at, view in outputs.items()
    ]
    extents = tuple(type.extents[at] for at in dims)
    return OrderedNest(extents, (), *stores[0], attrs=attrs).storing(stores)
