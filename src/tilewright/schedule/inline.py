"""Replaces calls, or mesh scopes, by their bodies, and `tf.empty` by the zeros that it means."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.errors import ProgramError
from tilewright.ir import CALL, MESH, Function, Node, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops.generate import FILL, UNWRITTEN

_MOST_NODES = 1_000_000


def inline(function: Function) -> Function:
    """The span of each node gains its scope, after which kernels are named."""
    return inline_except(function, lambda callee: False)


def inline_except(function: Function, keeps: Callable[[Function], bool]) -> Function:
    check_inlined_size(function)
    return _CallInliner(function.name, keeps).run(function)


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
    return _MeshInliner().run(function)


class _MeshInliner(Rewriter):
    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op is MESH:
            return self.splice(node.regions[0], operands)
        return super().rewrite(node, operands)


class _CallInliner(Rewriter):
    def __init__(self, entry: str, keeps: Callable[[Function], bool]) -> None:
        super().__init__()
        self.entry, self.keeps = entry, keeps
        self.path: list[str] = []

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        own = [node.span.scope] if node.span and node.span.scope else []
        if node.op is CALL and not self.keeps(node.attrs["callee"]):
            outer, self.path = self.path, self.path + own
            results = self.splice(node.attrs["callee"].body, operands)
            self.path = outer
            return results
        self.b.span = node.span and node.span._replace(
            scope=".".join(self.path + own) or self.entry
        )
        if node.op is UNWRITTEN:
            attrs = {**node.attrs, "value": 0, "empty": True}
            return self.b.append(FILL, (), attrs, [node.result.type]).results
        return super().rewrite(node, operands)
