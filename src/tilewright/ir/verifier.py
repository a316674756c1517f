"""Checks what every pass may rely on: scopes, and types that follow from the operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright import sym
from tilewright.errors import InternalError, TilewrightError
from tilewright.ir.control import BRANCH, CALL, LOOP, MESH, READ_INDEX
from tilewright.ir.nodes import Function, Node, Region, Value
from tilewright.layout import MeshAxis
from tilewright.sym import Var


def verify(function: Function, free: Iterable[Var] = ()) -> None:
    """Raises `InternalError` if the function is malformed. It need not bind `free`."""
    _Verifier().region(function.body, set(), {*function.dims, *free})


class _Verifier:
    def __init__(self) -> None:
        self.callees: set[Function] = set()

    def region(self, region: Region, outer: set[Value], known: set[Var]) -> None:
        """`known` gains the variables that the region binds."""
        visible = {value for value in region.captures if value in outer}
        visible.update(region.params)
        for node in region.nodes:
            for value in node.operands:
                _expect(value in visible, node, f"{value!r} is not in scope")
            self.node(node, visible, known)
            for result in node.results:
                _expect(result not in visible, node, f"{result!r} is defined twice")
                _expect(all(map(sym.is_static, result.type.shape)), node, "a capacity can change")
                visible.add(result)
        for value in region.results:
            _expect(value in visible, None, f"the result {value!r} is not in scope")

    def node(self, node: Node, visible: set[Value], known: set[Var]) -> None:
        own = {node.attrs["var"]} if node.op in (LOOP, READ_INDEX) else set()
        if node.op is READ_INDEX:
            known |= own
        elif node.op is MESH:
            known.update(node.attrs["mesh"].axes)
            self.region(node.regions[0], visible, known)
            _match(node, node.regions[0].results, node.results)
        elif node.op is CALL:
            callee = node.attrs["callee"]
            if callee not in self.callees:
                self.callees.add(callee)
                self.region(callee.body, set(), known)
            _match(node, node.operands, callee.body.params)
            _match(node, callee.body.results, node.results)
        elif node.op in (LOOP, BRANCH):
            _match(node, node.operands, node.results)
            for region in node.regions:
                self.region(region, visible, inside := known | own)
                own |= inside & sym.free_vars([node.attrs.get("until")])
                _match(node, node.operands, region.params)
                _match(node, region.results, node.results)
        else:
            for region in node.regions:
                self.region(region, set(), set(known))
            try:
                types = node.op.infer([operand.type for operand in node.operands], node.attrs)
            except TilewrightError as error:
                raise InternalError(f"invalid IR at {node!r}: {error.message}") from error
            _match(node, [*map(Value, types)], node.results)
        unbound = {var for var in node.variables - known - own if not _is_view(var, known)}
        _expect(not unbound, node, f"unbound variables {sorted(map(str, unbound))}")


def _is_view(var: Var, known: set[Var]) -> bool:
    """A unit of an open level has a coordinate along any axis of that level."""
    levels = (axis.level for axis in known if isinstance(axis, MeshAxis))
    return isinstance(var, MeshAxis) and var.level in levels


def _match(node: Node, left: Sequence[Value], right: Sequence[Value]) -> None:
    agree = len(left) == len(right) and all(
        a.type.same_elements(b.type) for a, b in zip(left, right, strict=True)
    )
    _expect(agree, node, f"{list(left)} does not match {list(right)}")


def _expect(condition: bool, node: Node | None, problem: str) -> None:
    if not condition:
        raise InternalError(f"invalid IR{f' at {node!r}' if node else ''}: {problem}")
