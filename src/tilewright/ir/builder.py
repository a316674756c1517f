"""Appends nodes to nested regions."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError, Span
from tilewright.ir.control import READ_INDEX, REQUIRE
from tilewright.ir.nodes import Attrs, Node, Op, Region, Value
from tilewright.ir.types import TensorType
from tilewright.layout import MeshAxis, MeshView, varying_axes
from tilewright.sym import Int, Var, VarKind


@dataclass
class Scope:
    """A region under construction."""

    params: tuple[Value, ...]
    mesh: MeshView
    control: frozenset[MeshAxis]
    """The mesh axes whose units do not all reach this region together."""
    nodes: list[Node] = field(default_factory=list)
    indices: dict[Hashable, Int] = field(default_factory=dict)
    """The scalars whose values are known here as index expressions."""
    bound: set[Var] = field(default_factory=set)
    """The loop and data variables that it binds."""
    is_conditional: bool = False
    """It is an arm of a branch, so a check that always fails in it may never be reached."""

    def close(self, results: Sequence[Value]) -> Region:
        return Region(self.params, tuple(self.nodes), tuple(results))


class Builder:
    def __init__(self) -> None:
        self.scopes = [Scope((), MeshView(), frozenset())]
        self.span: Span | None = None
        """Where the nodes that are emitted next come from."""
        self.warnings: dict[tuple[str, Span | None], None] = {}

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def knows(self, value: Int) -> bool:
        """Whether every variable of an expression has a value in the current scope."""
        return isinstance(value, int) or all(map(self._is_bound, value.vars))

    def _is_bound(self, var: Var) -> bool:
        if isinstance(var, MeshAxis):
            return var.level in self.scope.mesh.levels
        return var.kind is VarKind.DIM or any(var in scope.bound for scope in self.scopes)

    @contextmanager
    def region(
        self,
        params: Sequence[Value] = (),
        *,
        mesh: MeshView | None = None,
        control: frozenset[MeshAxis] = frozenset(),
    ) -> Iterator[Scope]:
        outer = self.scope
        inside = outer.mesh if mesh is None else outer.mesh.enter(mesh)
        with self.resume(Scope(tuple(params), inside, outer.control | control)) as scope:
            yield scope

    @contextmanager
    def resume(self, scope: Scope) -> Iterator[Scope]:
        """Goes on adding to a region that is not closed yet."""
        self.scopes.append(scope)
        span = self.span
        try:
            yield scope
        finally:
            self.scopes.pop()
            self.span = span

    def append(
        self,
        op: Op,
        operands: Sequence[Value],
        attrs: Attrs,
        types: Sequence[TensorType],
        regions: Sequence[Region] = (),
    ) -> Node:
        """Adds a node whose result types are known."""
        node = Node(op, operands, attrs, types, regions, self.span)
        self.scope.nodes.append(node)
        return node

    def emit_all(self, op: Op, *operands: Value, **attrs: Any) -> tuple[Value, ...]:
        """Adds a node and infers its types."""
        types = op.infer([operand.type for operand in operands], attrs)
        node = self.append(op, operands, attrs, types)
        if self.scope.mesh.axes:
            axes = node.axes | self.scope.control
            self._check_axes(axes)
            merged = op.merges(attrs)
            if op.is_update:
                self._check_writers(merged)
            for result in node.results:
                layout = replace(result.type.layout, varies=axes - merged)
                result.type = replace(result.type, layout=layout)
            node.axes = axes
        return node.results

    def emit(self, op: Op, *operands: Value, **attrs: Any) -> Value:
        (result,) = self.emit_all(op, *operands, **attrs)
        return result

    def _check_axes(self, axes: frozenset[MeshAxis]) -> None:
        for first in axes:
            for second in axes:
                if first.key < second.key and first.overlaps(second):
                    raise ProgramError(
                        f"this mixes coordinates `{first}` and `{second}`, from two views of the "
                        f"same {first.level} units",
                        help="compute both from the coordinates of one mesh",
                    )

    def _check_writers(self, axes: frozenset[MeshAxis]) -> None:
        """Each unit along these axes writes, so none may be one that a selection has narrowed."""
        for axis, part in itertools.product(axes, self.scope.mesh.axes):
            if part.is_part_of(axis):
                raise ProgramError(
                    f"this write follows all {axis.size} units along `{axis}`, and only "
                    f"{part.size} are selected here",
                    help=f"write `with mesh[...] as part`, and compute it from `part.{axis.name}`, "
                    "which counts from 0",
                )

    def read_index(self, scalar: Value, lo: Int | None = None, hi: Int | None = None) -> Var:
        """The value of an integer or bool scalar, as a variable."""
        if isinstance(known := self.known_index(scalar), Var):
            return known
        dtype = scalar.type.dtype
        var = self.scope.indices[scalar] = Var(
            scalar.name or "index",
            int(dtype.lowest) if lo is None else lo,
            int(dtype.highest) if hi is None else hi,
            VarKind.DATA,
            follows=frozenset(scalar.type.varies | varying_axes((lo, hi))),
        )
        self.scope.bound.add(var)
        self.append(READ_INDEX, (scalar,), {"var": var}, ())
        return var

    def known_index(self, key: Hashable) -> Int | None:
        return next((s.indices[key] for s in reversed(self.scopes) if key in s.indices), None)

    def require(self, condition: Int, message: str, *values: Int, help: str, **attrs: Any) -> None:
        """Checks a condition: not at all if it is proved, now if it fails on constants, and
        otherwise when the program runs. `attrs` are further attributes of the check."""
        if condition == 1:
            return
        if condition == 0 and not sym.free_vars(values):
            if not any(scope.is_conditional for scope in self.scopes):
                raise ProgramError(message.format(*values), help=help)
            self.warn(f"if this line is reached, it fails: {message.format(*values)}")
        check = {"condition": condition, "message": message, "values": values, "help": help}
        self.append(REQUIRE, (), check | attrs, ())

    def warn(self, message: str) -> None:
        self.warnings[message, self.span] = None
