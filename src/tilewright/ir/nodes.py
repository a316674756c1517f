"""Ops, values, nodes, regions and functions. Passes build new ones and never change the old."""

from __future__ import annotations

import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tilewright import sym
from tilewright.errors import InternalError, Span
from tilewright.ir.graph import reachable
from tilewright.ir.indexing import AxisKind, IndexingMaps, OperandAxis, aligned
from tilewright.ir.interface import Interface
from tilewright.ir.numerics import convert
from tilewright.ir.types import TensorType
from tilewright.ir.work import Work
from tilewright.layout import MeshAxis, Topology, varying_axes
from tilewright.lazy import Array
from tilewright.sym import Int, Var

Attrs: TypeAlias = Mapping[str, Any]
Evaluate: TypeAlias = Callable[[Int], int]
EVERY_OPERAND = range(sys.maxsize)


class Op:
    """What every operation provides: its types, meaning, cost, indexing and linearity."""

    is_view = False
    """Its result names elements of its first operand, and takes no memory."""
    is_update = False
    """Its result is its first operand with some elements changed, and may take over its memory."""
    has_effect = False
    """It must run even if nothing uses its results."""
    along: AxisKind | None = None
    """If its operands broadcast against its results: the kind of the axes that its attribute `dim`
    or `dims` names, if any. That is then all of its `indexing`."""
    positions: Sequence[int] = ()
    """The results that are positions along the axis `dim` of its first operand."""
    linear: Sequence[Container[int]] = ()
    """Groups of operands. With the others fixed, it is linear in those of a group together."""

    def __init__(self, name: str) -> None:
        self.name = name

    def infer(self, operands: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        """The result types. The builder adds the mesh axes along which they vary."""
        raise InternalError(f"`{self.name}` takes its types from its regions")

    def evaluate(
        self, node: Node, operands: Sequence[Array], number: Evaluate
    ) -> tuple[Array, ...]:
        """The results for one unit. Arrays hold exactly the valid elements."""
        return (convert(self.compute(node, operands, number), node.result.type.dtype),)

    def compute(self, node: Node, operands: Sequence[Array], number: Evaluate) -> Array:
        """The only result of an op that has one, before it is rounded to its dtype."""
        raise InternalError(f"`{self.name}` is run by the interpreter itself")

    def work(self, node: Node) -> Work:
        return Work()

    def indexing(self, node: Node) -> IndexingMaps | None:
        """None if it needs all of each operand, or if only its expansion can tell."""
        if self.along is None:
            return None
        dims = node.attrs.get("dims", [node.attrs["dim"]] if "dim" in node.attrs else ())
        others, result = dict.fromkeys(dims, OperandAxis(self.along)), node.results[0].type
        return IndexingMaps([aligned(x.type, result, others) for x in node.operands])

    def ratio(self, node: Node) -> tuple[int, int] | None:
        """`(m, n)`, if each `m` elements along the axis `dim` of its operand give the next `n`."""
        return None

    def linear_with(self, operand: int, attrs: Attrs) -> Container[int]:
        """The group of `linear` that has this operand, or an empty one."""
        return next((group for group in self.linear if operand in group), ())

    def merges(self, attrs: Attrs) -> frozenset[MeshAxis]:
        """The mesh axes whose units all contribute to one result."""
        return frozenset()

    def __repr__(self) -> str:
        return self.name


class Value:
    """A tensor, defined once: by a node, or as a parameter of a region."""

    __slots__ = ("name", "node", "type")

    def __init__(self, type: TensorType, name: str = "") -> None:
        self.type = type
        self.name = name
        self.node: Node | None = None

    @property
    def base(self) -> Value:
        """The tensor behind any views."""
        value = self
        while value.node and value.node.op.is_view:
            value = value.node.operands[0]
        return value

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"


class Node:
    def __init__(
        self,
        op: Op,
        operands: Sequence[Value],
        attrs: Attrs,
        types: Sequence[TensorType],
        regions: Sequence[Region] = (),
        span: Span | None = None,
    ) -> None:
        self.op = op
        self.operands = tuple(operands)
        self.attrs = attrs
        self.regions = tuple(regions)
        self.span = span
        self.results = tuple(map(Value, types))
        for result in self.results:
            result.node = self

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def attrs_for(self, part: TensorType) -> dict[str, Any]:
        """The attributes under which its op gives this part of the result."""
        sizes = {"shape": part.shape, "extents": part.extents, "type": part}
        return {key: sizes.get(key, value) for key, value in self.attrs.items()}

    @functools.cached_property
    def captures(self) -> tuple[Value, ...]:
        """The outer values that its regions read."""
        return tuple(dict.fromkeys(value for region in self.regions for value in region.captures))

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.operands + self.captures if self.regions else self.operands

    @functools.cached_property
    def variables(self) -> frozenset[Var]:
        """The variables in its attributes and in the extents of its operands and results."""
        expressions = [
            (a.shape, a.extents) if isinstance(a, TensorType) else a
            for key, a in self.attrs.items()
            if key != "splits"  # a placement names mesh axes, and reads no coordinate
        ]
        extents = [value.type.extents for value in self.operands + self.results]
        return sym.free_vars(expressions + extents)

    @functools.cached_property
    def axes(self) -> frozenset[MeshAxis]:
        """The mesh axes along which its operands, results or attributes vary."""
        values = self.operands + self.results
        return varying_axes(self.variables).union(*(value.type.varies for value in values))

    def walk(self) -> Iterator[Node]:
        """It, and the nodes of its regions at any depth."""
        yield self
        for region in self.regions:
            yield from region.walk()

    def __repr__(self) -> str:
        return f"<{self.op.name} at {self.span}>"


@dataclass(frozen=True, eq=False)
class Region:
    """Nodes in order. It may read outer values; its own leave it only as its results."""

    params: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    @functools.cached_property
    def last_uses(self) -> dict[Value, int]:
        """The position of the last node that reads each value; `len(nodes)` for a result."""
        uses = {value: at for at, node in enumerate(self.nodes) for value in node.inputs}
        uses.update(dict.fromkeys(self.results, len(self.nodes)))
        return uses

    @functools.cached_property
    def use_counts(self) -> Counter[Value]:
        """How often each value is an operand, a capture or a result here."""
        return Counter([*(value for node in self.nodes for value in node.inputs), *self.results])

    def is_private(self, value: Value) -> bool:
        """Whether it is defined here, and used once."""
        return value in self.defined and self.use_counts[value] == 1

    @functools.cached_property
    def positions(self) -> dict[Node, int]:
        return {node: at for at, node in enumerate(self.nodes)}

    @functools.cached_property
    def users(self) -> Mapping[Value, Sequence[Node | None]]:
        """The nodes here that read or capture each value. None stands for the region's results."""
        users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        for value in self.results:
            users[value].append(None)
        return users

    def readers(self, node: Node) -> list[Node | None]:
        return [user for value in node.results for user in self.users[value]]

    def downstream(self, roots: Iterable[Node], last: int) -> set[Node]:
        """The roots, and the nodes up to position `last` that depend on them."""
        return reachable(
            roots, lambda node: (x for x in self.readers(node) if x and self.positions[x] <= last)
        )

    @functools.cached_property
    def inner_users(self) -> Mapping[Value, Sequence[Node | None]]:
        """As `users`, at any depth. A node that only captures a value is not among them."""
        users: dict[Value, list[Node | None]] = defaultdict(list)
        regions = [self]
        for node in self.walk():
            regions += node.regions
            for operand in node.operands:
                users[operand].append(node)
        for value in (value for region in regions for value in region.results):
            users[value].append(None)
        return users

    @functools.cached_property
    def defined(self) -> frozenset[Value]:
        return frozenset(self.params).union(*(node.results for node in self.nodes))

    @functools.cached_property
    def captures(self) -> tuple[Value, ...]:
        return tuple(value for value in self.last_uses if value not in self.defined)

    def walk(self) -> Iterator[Node]:
        """Its nodes and those of nested regions, in order. It does not enter callees."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


@dataclass(frozen=True)
class Param:
    """What a caller must know of a parameter, beside its type."""

    name: str
    is_const: bool = False
    span: Span | None = None


class Doubts(NamedTuple):
    """Mistakes that only data can show, so that a simulator blames the program for them. The
    tables give the line of an insert."""

    overlaps: dict[Span | None, Span | None]
    """By the line of a grid whose windows are not proved apart."""
    gaps: dict[Span | None, Span | None]
    """By the line of a `tf.empty` that a grid may leave part of."""
    promises: tuple[Span | None, ...] = ()
    """The lines of the `tf.empty` tensors that are not zeroed."""


class Backward(NamedTuple):
    """The gradient that a function names for itself."""

    function: Function
    """It takes a cotangent for each float result, the arguments, and perhaps the results."""
    gives: tuple[int | None, ...]
    """For each argument, the position of its gradient, if it has one."""


@dataclass(frozen=True, eq=False)
class Function:
    """A callee is typed for its call site, so it may use its caller's variables and mesh."""

    name: str
    params: tuple[Param, ...]
    body: Region
    span: Span | None = None
    returns_tuple: bool = False
    dims: tuple[Var, ...] = ()
    """The dimensions that an entry function leaves open."""
    topologies: tuple[Topology, ...] = ()
    warnings: tuple[tuple[str, Span | None], ...] = field(default=(), repr=False)
    interface: Interface | None = field(default=None, repr=False)
    """How callers nest the arguments and results of an entry function, if they do."""
    choices: tuple[tuple[str, tuple[int, ...]], ...] = field(default=(), repr=False)
    """The name and the values of each Choice that was left open, and so took its first."""
    doubts: Doubts = field(default=Doubts({}, {}), repr=False)
    backward: Backward | None = field(default=None, repr=False)

    def walk(self) -> Iterator[Node]:
        """Its nodes, then those of each function that it calls, once."""
        functions, seen = [self], {self}
        for function in functions:
            for node in function.body.walk():
                yield node
                if (callee := node.attrs.get("callee", self)) not in seen:
                    seen.add(callee)
                    functions.append(callee)
