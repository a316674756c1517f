"""Pads the rows of a product's operands to whole lines, so that wide copies and TMA can load them.

An operand whose memory runs along the batch is copied into rows along K. With open sizes, each
call decides whether padding is needed and worth it.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cuda.lowering.tile_sizes import usual
from tilewright.errors import Span
from tilewright.ir import LOOP, Node, Value
from tilewright.lower import host
from tilewright.lower.buffers import Frame, View
from tilewright.lower.contraction import Contraction, find_matmul
from tilewright.lower.nest import LOAD, Access, Nest, Term
from tilewright.ops.matmul import MATMUL
from tilewright.ops.views import PERMUTE, WINDOW
from tilewright.sym import Int, VarKind
from tilewright.sym.sums import Range

_LEAST_REUSE = 256
"""An operand is worth an aligned copy if each element meets this many of the other."""
_LEAST_READS = 4
"""Or if a grid reads all of it this many times."""
_ROW_BYTES = 128


def pad_nest(launch: host.Compute, frame: Frame) -> list[host.Statement]:
    nest = launch.nest
    operands = matmul.operands if (matmul := find_matmul(nest)) and not nest.slides else ()
    turned = {x: matmul.depth for x in operands if matmul and _lies_across(nest, matmul, x)}
    needs = {x: need for x in operands if (need := 1 if x in turned else _need(nest, x)) != 0}
    if not needs:
        return [launch]
    condition = sym.maximum(*needs.values())
    copies = {
        x: _copy(nest.extents, x, condition, frame, launch.span, turned.get(x, ())) for x in needs
    }
    changes = {term: Term(LOAD, term.dtype, access=place) for term, (_, place) in copies.items()}
    padded: list[host.Statement] = [copy for copy, _ in copies.values()]
    padded.append(launch._replace(nest=nest.replacing(changes)))
    return padded if condition == 1 else [host.If(condition, padded, [launch])]


class PaddedGrid(NamedTuple):
    condition: Int
    copies: list[host.Compute]
    grid: host.Grid


def pad_grid(grid: host.Grid, frame: Frame) -> PaddedGrid | None:
    """None if no call needs it."""
    reads: dict[Value, Int] = {}
    for value, count in _operand_reads([grid.loop], grid.inputs, 1):
        reads[value] = reads.get(value, 0) + count
    loads, odd, worth = {}, list[Int](), list[Int]()
    for value, view in ((x, grid.inputs[x]) for x in reads if 1 in grid.inputs[x].strides):
        term = Term(LOAD, view.dtype, access=Access(*view))
        is_odd = _is_odd(value.type.extents, term)
        is_worth = sym.less_equal(_LEAST_READS * value.type.elements, reads[value])
        if is_odd != 0 and is_worth != 0:
            loads[value], odd, worth = term, [*odd, is_odd], [*worth, is_worth]
    if not loads:
        return None
    condition, inputs, copies = sym.minimum(sym.maximum(*odd), *worth), dict(grid.inputs), []
    for value, term in loads.items():
        copy, place = _copy(value.type.extents, term, condition, frame, grid.loop.span)
        assert place.buffer is not None
        inputs[value] = View(place.buffer, place.dtype, 0, (*map(place.step, sorted(place.axes)),))
        copies.append(copy)
    return PaddedGrid(condition, copies, grid._replace(inputs=inputs))


def _operand_reads(
    nodes: Sequence[Node], inputs: Container[Value], runs: Int
) -> Iterator[tuple[Value, Int]]:
    """The input behind each operand of a product, and about how many elements that reads of it."""
    for node in nodes:
        for region in node.regions:
            trips = Range.of(node.attrs).trips if node.op is LOOP else 1
            yield from _operand_reads(
                region.nodes, inputs, runs * trips if _is_known(trips) else runs
            )
        for x in node.operands if node.op is MATMUL else ():
            count = runs * sym.product(map(sym.static_bound, x.type.extents))
            while x not in inputs and x.node and x.node.op in (WINDOW, PERMUTE):
                x = x.node.operands[0]
            if x in inputs:
                yield x, count


def _copy(
    extents: Sequence[Int],
    load: Term,
    condition: Int,
    frame: Frame,
    span: Span | None,
    inner: Sequence[int] = (),
) -> tuple[host.Compute, Access]:
    """The copy, and where it leaves what `load` reads. Its rows run along `inner`, if given."""
    assert load.access is not None
    size, axes = load.dtype.itemsize, [*dict.fromkeys([*inner, *_innermost_first(load.access)])]
    pitch = sym.ceildiv(extents[axes[0]], _ROW_BYTES // size) * (_ROW_BYTES // size)
    copy, place = dense_copy(extents, load, axes, pitch, frame, condition)
    return host.Compute(copy, span, "pad", "a matmul needs its rows aligned"), place


def dense_copy(
    extents: Sequence[Int], term: Term, axes: Sequence[int], pitch: Int, frame: Frame, runs: Int = 1
) -> tuple[Nest, Access]:
    """Stores a term along `axes`, innermost first, in rows of `pitch`. Unless it `runs`, that takes
    no room."""
    room = [pitch, *(extents[axis] for axis in axes[1:])]
    strides: dict[int, Int] = {axis: sym.product(room[:at]) for at, axis in enumerate(axes)}
    buffer = frame.reserve(sym.product(room) * term.dtype.itemsize * runs)
    place = Access(buffer, term.dtype, 0, tuple(map(strides.get, range(len(extents)))))
    return Nest(tuple(extents), (), term, place).with_loops(axes[::-1]), place


def _innermost_first(access: Access) -> list[int]:
    return sorted(access.axes, key=lambda axis: (access.step(axis) != 1, usual(access.step(axis))))


def _lies_across(nest: Nest, matmul: Contraction, term: Term) -> bool:
    """Whether an operand's memory runs along the batch, so that a tile has no two neighbours."""
    access, depth = _plain(term), usual(nest.extents[matmul.depth[0]])
    if not access or not all(map(_is_known, nest.extents)) or depth * access.dtype.itemsize < 32:
        return False
    return matmul.depth[0] in access.axes and any(access.step(axis) == 1 for axis in matmul.batch)


def _plain(term: Term) -> Access | None:
    access = term.access if term.op is LOAD and not term.args else None
    return None if not access or access.guards or access.jumps else access


def _need(nest: Nest, term: Term) -> Int:
    """1 where an operand's rows are misaligned, and it is read often enough to repay a copy."""
    reuse = sym.product(n for axis, n in enumerate(nest.extents) if axis not in nest.axes[term])
    return sym.minimum(_is_odd(nest.extents, term), sym.less_equal(_LEAST_REUSE, reuse))


def _is_odd(extents: Sequence[Int], term: Term) -> Int:
    access, size = _plain(term), term.dtype.itemsize
    if not access or size > 2:
        return 0
    steps = [access.offset, *map(access.step, _innermost_first(access)[1:])]
    steps = [x for x in steps if _is_known(x) and not sym.is_multiple(x * size, 16)]
    if not steps or not all(map(_is_known, extents)):
        return 0
    return sym.maximum(*(sym.positive(sym.mod(step, 16 // size)) for step in steps))


def _is_known(size: Int) -> bool:
    """When a call starts."""
    return all(var.kind is VarKind.DIM for var in sym.free_vars([size]))
