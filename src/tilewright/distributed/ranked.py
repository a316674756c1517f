"""The functions that one rank compiles."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.distributed.mesh import coordinates, inner_axes
from tilewright.distributed.outline import variables_of, walk_all
from tilewright.distributed.substitute import Substituter
from tilewright.ir import (
    LOOP,
    MESH,
    READ_INDEX,
    Builder,
    DType,
    Function,
    Node,
    Op,
    Param,
    Region,
    TensorType,
    Value,
)
from tilewright.layout import LEVELS, MeshAxis, MeshView
from tilewright.ops.elementwise import as_dtype
from tilewright.ops.reduce import Reduction
from tilewright.ops.slicing import INSERT
from tilewright.sym import Int, Var, VarKind


def free_variables(callee: Function) -> list[Var]:
    """The sizes, indices and device coordinates that a call gives it."""
    nodes, values = callee.body.nodes, (*callee.body.params, *callee.body.results)
    own = {node.attrs["var"] for node in walk_all(nodes) if node.op in (LOOP, READ_INDEX)}
    types = [value.type for node in walk_all(nodes) for value in node.results]
    types += [value.type for value in values]
    found = variables_of(nodes) | sym.free_vars((type.shape, type.extents) for type in types)
    outer = (var for var in found - own if not isinstance(var, MeshAxis) or not inner_axes([var]))
    return sorted(outer, key=lambda var: var.key)


def for_rank(
    callee: Function, rank: int, meshes: Sequence[MeshView], fixed: Mapping[Var, Int] | None = None
) -> tuple[Function, list[Var]]:
    """A call's function as a program for one device, and the host's variables that are its
    dimensions. `meshes` are opened around it again."""
    free = free_variables(callee)
    bindings = coordinates(free, rank) | dict(fixed or {})
    given = [var for var in free if var not in bindings]
    dims = [var if var.kind is VarKind.DIM else _as_dimension(var) for var in given]
    b = Builder()
    copier = Substituter(b, bindings | dict(zip(given, dims, strict=True)))
    params = [Value(copier.retype(x.type.unplaced()), x.name) for x in callee.body.params]
    with b.region() as scope:
        body = scope.close(copier.splice(callee.body, params))
    used = inner_axes(axis for node in body.walk() for axis in _mentioned(node))
    for mesh in sorted(meshes, key=lambda mesh: -LEVELS.index(mesh.levels[0])):
        if not used.isdisjoint(mesh.axes):
            node = Node(
                MESH, (), {"mesh": mesh}, [x.type for x in body.results], [body], callee.span
            )
            body = Region((), (node,), node.results)
    body = replace(body, params=tuple(params))
    return replace(callee, body=body, dims=tuple(dims), returns_tuple=True), given


def _mentioned(node: Node) -> frozenset[MeshAxis]:
    return node.axes.union(split.axis for x in node.results for split in x.type.layout.splits)


def _as_dimension(var: Var) -> Var:
    limits = sym.lower_bound(var), sym.upper_bound(var)
    return Var(var.name, *limits, VarKind.DIM, multiple_of=var.multiple_of)


def donations(callee: Function) -> dict[int, int]:
    """Each result that updates a parameter, and that parameter, whose memory could hold it."""
    found, params = {}, callee.body.params
    for position, result in enumerate(callee.body.results):
        value = result
        while (node := value.node) and (node.op is INSERT or node.regions):
            at = node.results.index(value)
            value = node.regions[0].results[at] if node.op is MESH else node.operands[at]
        if value in params and value is not result:
            found[position] = params.index(value)
    return found


def merging(op: Op, dtype: DType, count: int) -> Function:
    """Reduces `count` vectors element by element. Floats are rounded once."""
    assert isinstance(op, Reduction)
    length = Var("length", 1, 1 << 40, VarKind.DIM)
    terms = [Value(TensorType.whole(dtype, (length,)), f"term_{at}") for at in range(count)]
    b = Builder()
    with b.region(terms) as scope:
        wide = (as_dtype(b, term, DType.f32 if dtype.is_float else dtype) for term in terms)
        total = functools.reduce(functools.partial(op.combine, b), wide)
        body = scope.close([as_dtype(b, total, dtype)])
    return Function("merge", tuple(Param(term.name) for term in terms), body, dims=(length,))
