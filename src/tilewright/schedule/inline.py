"""Replaces calls, or mesh scopes, by their bodies, and `tf.empty` by the zeros that it means."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import ProgramError
from tilewright.ir import CALL, MESH, Function, Node, Op, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.generate import FILL, UNWRITTEN

_MOST_NODES = 1_000_000


def inline(function: Function) -> Function:
    check_inlined_size(function)
    return _Inliner(CALL).run(function)


def check_inlined_size(function: Function) -> None:
    if (size := _inlined_size(function, {})) > _MOST_NODES:
        raise ProgramError(
            f"`{function.name}` has {size:,} ops once its calls are written out, and at most "
            f"{_MOST_NODES:,} can be compiled",
            span=function.span,
            help="repeat calls with a `for` loop, whose body is compiled once",
        )


def _inlined_size(function: Function, known: dict[Function, int]) -> int:
    """An empty callee counts as one op, for it too takes time to write out."""
    if function not in known:
        known[function] = sum(
            max(1, _inlined_size(node.attrs["callee"], known)) if node.op is CALL else 1
            for node in function.body.walk()
        )
    return known[function]


def open_meshes(function: Function) -> Function:
    """Leaves the mesh coordinates unbound. Types still say what varies along each."""
    return _Inliner(MESH).run(function)


class _Inliner(Rewriter):
    def __init__(self, op: Op) -> None:
        super().__init__()
        self.op = op

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is UNWRITTEN:
            attrs = {**node.attrs, "value": 0, "empty": True}
            return self.b.append(FILL, (), attrs, [node.result.type]).results
        if node.op is not self.op:
            return super().rewrite(node, operands)
        return self.splice(node.regions[0] if node.regions else node.attrs["callee"].body, operands)
