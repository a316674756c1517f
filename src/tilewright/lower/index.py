"""Builds the loop nest of a kernel node, once the place of each operand is known."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright import sym
from tilewright.ir import DType, Node, TensorType, Value
from tilewright.lower.buffers import View, walked
from tilewright.lower.nest import CONSTANT, INDEX, LOAD, Access, Jump, Nest, Scattering, Term
from tilewright.ops import elementwise as ew
from tilewright.ops.bits import JOIN, NIBBLE, SPREAD, unsigned
from tilewright.ops.digits import DIGITS, REINDEX, Position, flattened
from tilewright.ops.gather import GATHER, IndexCheck
from tilewright.ops.generate import FILL, IOTA
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import SUM
from tilewright.ops.scatter import SCATTER, Scatter
from tilewright.ops.slicing import INSERT
from tilewright.ops.unfold import FOLD, UNFOLD
from tilewright.ops.views import RESHAPE
from tilewright.schedule.kernel import AxisMap, Domain, operand_maps
from tilewright.sym import Int
from tilewright.sym.bounds import alignment, exact_quotient


def copy_nest(source: View, target: View, type: TensorType) -> Nest:
    dims = type.long_dims()
    axes = tuple(dims.index(dim) if dim in dims else None for dim in range(type.rank))
    read, write = (_access(view, type, axes, len(dims)) for view in (source, target))
    extents = tuple(type.extents[dim] for dim in dims)
    return Nest(extents, (), Term(LOAD, type.dtype, access=read), write)


def kernel_nest(kernel: Node, inputs: Sequence[View], out: View) -> Nest:
    """`out` is where the result goes; for a kernel that ends in an insert, the update."""
    space: Domain = kernel.attrs["space"]
    (body,) = kernel.regions
    views = dict(zip(body.params, inputs, strict=True))
    loops = len(space.extents)
    terms: dict[tuple[Value, AxisMap], Term] = {}

    def term(value: Value, axes: AxisMap) -> Term:
        if (value, axes) not in terms:
            access = _access(views[value], value.type, axes, loops)
            terms[value, axes] = Term(LOAD, value.type.dtype, access=access)
        return terms[value, axes]

    @functools.cache
    def scaled(index: Term, times: Int) -> Term:
        wide, factor = index.cast(DType.i64), _index(times, [None] * loops, DType.i64)
        return wide if times == 1 else Term(ew.MUL, DType.i64, (wide, factor))

    for node, own in zip(body.nodes, space.maps, strict=True):
        maps = operand_maps(node, own, space.reduced)
        args = [term(operand, axes) for operand, axes in zip(node.operands, maps, strict=True)]
        dtype = node.result.type.dtype
        if node.op is RESHAPE:
            made = Term(LOAD, dtype, access=_merged(node, views[node.operands[0]], own, loops))
        elif node.op in (INSERT, FOLD) or node.op.is_view:
            made = args[-1]
        elif node.op is UNFOLD:
            access = _walked(node, views[node.operands[0]], own, loops)
            made = Term(
                LOAD, dtype, access=access, value=node.attrs["fill"] if access.guards else 0
            )
        elif node.op is SPREAD:
            made = _spread(node, args[0], views[node.operands[0]], own[node.attrs["dim"]])
        elif node.op is REINDEX:
            made = _reindexed(node, views[node.operands[0]], args[1:], own, space)
        elif node.op is DIGITS:
            made = _ramp(_at(node.attrs["position"], own, space.extents), dtype)
        elif node.op is NIBBLE:
            made = Term(NIBBLE, dtype, (args[0], _in_words(args[0], args[1], space.extents)))
        elif node.op is JOIN:
            view = views[node.operands[0]]
            *outer, step = view.strides
            view = view._replace(strides=(*outer, step * node.attrs["count"]))
            access = _access(view, node.result.type, own, loops)
            made = _joined(Term(LOAD, view.dtype, access=access), step, dtype)
        elif node.op is ew.REINTERPRET and _is_read_as(args[0], dtype):
            made = replace(args[0], dtype=dtype, access=args[0].access._replace(dtype=dtype))  # type: ignore[union-attr]
        elif node.op is GATHER:
            view = views[node.result] = views[node.operands[0]]  # for a gather of this one
            made = _gathered(args[0], args[1], view.strides[node.attrs["dim"]], scaled)
        elif node.op is FILL and not isinstance(node.attrs["value"], sym.Sym):
            made = Term(CONSTANT, dtype, value=node.attrs["value"])
        elif node.op is FILL:
            made = _index(node.attrs["value"], [None] * loops, dtype)
        elif node.op is IOTA:
            step = 0 if node.result.type.shape == (1,) else node.attrs["step"]
            made = _index(
                node.attrs["start"], [step if a in own else None for a in range(loops)], dtype
            )
        elif node.op is SCATTER:
            view, how = scattering(Scatter.of(node), out)
            access = _access(view, node.operands[1].type, own, loops)
            return Nest(space.extents, (), Term(SCATTER, dtype, (*args[1:],)), access, scatter=how)
        elif isinstance(node.op, IndexCheck):
            made = Term(
                node.op, dtype, (*args,), None, node.attrs["extent"], node.op.failure(node.span)
            )
        elif node.op is MATMUL:
            made = _product(args, dtype)
        else:
            made = Term(node.op, dtype, tuple(args))
        terms[node.result, own] = made
    if node.op is FOLD:
        return Nest(space.extents, space.reduced, made, _walked(node, out, own, loops))
    stored = (node.operands[1] if node.op is INSERT else node.result).type
    sides = (
        own[-2:] for node, own in zip(body.nodes, space.maps, strict=True) if node.op is MATMUL
    )
    from_matrices = any(None not in axes for axes in sides)
    slides = any(node.op is UNFOLD and "slides" in node.attrs for node in body.nodes)
    access = _access(out, stored, own, loops)
    return Nest(space.extents, space.reduced, made, access, from_matrices, slides=slides)


def _gathered(load: Term, index: Term, stride: Int, scaled: Callable[[Term, Int], Term]) -> Term:
    """If the load has an index already, the two become one, in the largest unit that they share."""
    if not load.args:
        return replace(load, args=(index,), value=stride)
    assert not isinstance(load.value, float)
    moves = ((load.args[0], load.value), (index, stride))
    units = (x for _, x in moves if sym.proves_le(1, x))
    unit = next((x for x in units if all(exact_quotient(n, x) is not None for _, n in moves)), 1)
    parts = (scaled(term, sym.floordiv(step, unit)) for term, step in moves)
    return replace(load, args=(Term(ew.ADD, DType.i64, (*parts,)),), value=unit)


def scattering(scatter: Scatter, target: View) -> tuple[View, Scattering]:
    """Where the update goes if the indices are 0, and the rest. `target` starts at the offsets."""
    pairs = enumerate(zip(target.strides, scatter.steps, strict=True))
    strides = tuple(0 if dim in scatter.dims else stride * step for dim, (stride, step) in pairs)
    order = "unique" if scatter.unique else "atomic" if scatter.atomic else "kept"
    moves = tuple(target.strides[dim] for dim in scatter.dims)
    return target._replace(strides=strides), Scattering(
        moves, scatter.limits, scatter.combine, order
    )


def _access(view: View, type: TensorType, axes: AxisMap, loops: int) -> Access:
    strides: list[Int | None] = [None] * loops
    for axis, stride, capacity in zip(axes, view.strides, type.shape, strict=True):
        if axis is not None:
            strides[axis] = 0 if capacity == 1 else stride
    return Access(view.buffer, view.dtype, view.offset, tuple(strides))


def _merged(node: Node, view: View, axes: AxisMap, loops: int) -> Access:
    """What a reshape reads, each of whose axes is at most two of its operand's."""
    source, result = node.operands[0].type, node.result.type
    strides: list[Int] = [0] * result.rank
    jumps = []
    for sources, targets in node.attrs["groups"]:
        long = source.long_dims(sources)
        for target in result.long_dims(targets) if long else ():
            strides[target], size = view.strides[long[-1]], source.extents[long[-1]]
            rest = view.strides[long[0]] - size * strides[target]
            if len(long) == 2 and rest != 0 and (axis := axes[target]) is not None:
                jumps.append(Jump.along(axis, loops, sym.upper_bound(size), rest))
    access = _access(view._replace(strides=tuple(strides)), result, axes, loops)
    return access._replace(jumps=tuple(jumps))


def _at(position: Position, axes: AxisMap, extents: Sequence[Int]) -> Access:
    used = {axes[digit.axis] for digit in position.digits}
    strides: list[Int | None] = [0 if axis in used else None for axis in range(len(extents))]
    jumps = []
    for (dim, size), move in position.moves().items():
        if (axis := axes[dim]) is not None and size == 1:
            strides[axis] = move
        elif axis is not None and size < sym.upper_bound(extents[axis]):
            jumps.append(Jump.along(axis, len(extents), size, move))
    return Access(None, DType.i64, position.start, tuple(strides), jumps=tuple(jumps))


def _spread(node: Node, load: Term, view: View, axis: int | None) -> Term:
    if axis is None or (access := load.access) is None:
        return load
    jump = Jump.along(
        axis, len(access.strides), node.attrs["count"], view.strides[node.attrs["dim"]]
    )
    strides = tuple(0 if at == axis else stride for at, stride in enumerate(access.strides))
    return replace(load, access=access._replace(strides=strides, jumps=(jump,)))


def _in_words(position: Term, load: Term, extents: Sequence[Int]) -> Term:
    """Bytes that repeat for their nibbles, as whole words that do, which need no shuffle."""
    access, counter = load.access, position.access
    if load.dtype is not DType.u8 or not access or len(access.jumps) != 1 or load.args:
        return load
    ((own, count, stride),), steps = access.jumps, (access.offset, *map(access.step, access.axes))
    is_whole = all(sym.is_multiple(extents[axis], 8) for axis in own.axes)
    counts_alike = counter and counter._replace(dtype=own.dtype) == own
    if (
        (count, stride) != (2, 1)
        or access.step(min(own.axes)) != 0
        or not (is_whole and counts_alike)
        or any(alignment(x) % 4 for x in steps)
    ):
        return load
    strides = tuple(x if x is None else sym.floordiv(x, 4) for x in access.strides)
    words = Access(access.buffer, DType.u32, sym.floordiv(access.offset, 4), strides)
    return Term(LOAD, DType.u32, access=words._replace(jumps=(Jump(own, 8, 1),)))


def _reindexed(node: Node, view: View, index: Sequence[Term], axes: AxisMap, space: Domain) -> Term:
    position = flattened(node.attrs["index"], view.strides).plus(Position(view.offset))
    access = _at(position, axes, space.extents)._replace(buffer=view.buffer, dtype=view.dtype)
    stride = view.strides[node.attrs["dim"]] if index else 0
    first, dtype = Term(LOAD, view.dtype, tuple(index), access, stride), node.result.type.dtype
    return first if dtype is view.dtype else _joined(first, view.strides[-1], dtype)


def _joined(first: Term, step: Int, dtype: DType) -> Term:
    """A load and those after it, `step` apart, as one unsigned. That is one load if the parts are
    adjacent and aligned."""
    access, count, stride = first.access, dtype.bits // (8 * first.dtype.itemsize), first.value
    assert access is not None and not isinstance(stride, float)
    moves = (access.offset, stride, *map(access.step, access.axes), *(x[2] for x in access.jumps))
    if step == 1 and not any(alignment(move) % count for move in moves):
        strides = tuple(x if x is None else sym.floordiv(x, count) for x in access.strides)
        jumps = tuple(x._replace(stride=sym.floordiv(x.stride, count)) for x in access.jumps)
        wide = Access(access.buffer, dtype, sym.floordiv(access.offset, count), strides, (), jumps)
        return Term(LOAD, dtype, first.args, wide, sym.floordiv(stride, count))
    own, whole = unsigned(dtype.bits // count), Term(CONSTANT, dtype)
    for at in range(count):
        place = access._replace(dtype=own, offset=access.offset + at * step)
        part = replace(first, dtype=own, access=place).cast(dtype)
        part = Term(ew.SHIFT_LEFT, dtype, (part, Term(CONSTANT, dtype, value=at * own.bits)))
        whole = Term(ew.BIT_OR, dtype, (whole, part))
    return whole


def _is_read_as(term: Term, dtype: DType) -> bool:
    """A register would hold a narrow float as an f32, which loses the payload of a NaN."""
    is_plain = term.op is LOAD and term.access is not None and not term.access.guards
    return is_plain and dtype.bits < 32


def _walked(node: Node, view: View, axes: AxisMap, loops: int) -> Access:
    """What an unfold reads, or a fold writes. `axes` are the loops of its unfolded side."""
    unfolded = (node.operands[0] if node.op is FOLD else node.result).type
    view, guards = walked(node, view)

    def counter(start: Int, steps: tuple[Int, ...]) -> Access:
        strides = _access(view._replace(strides=steps), unfolded, axes, loops).strides
        return Access(None, DType.i64, start, strides)

    tests = tuple((counter(start, steps), limit) for start, steps, limit in guards)
    return _access(view, unfolded, axes, loops)._replace(guards=tests)


def _index(start: Int, steps: Sequence[Int | None], dtype: DType) -> Term:
    return _ramp(Access(None, dtype, start, tuple(steps)), dtype)


def _ramp(number: Access, dtype: DType) -> Term:
    wide = DType.i32 if dtype is DType.i32 else DType.i64
    return Term(INDEX, wide, access=number._replace(dtype=wide)).cast(dtype)


def _product(operands: Sequence[Term], dtype: DType) -> Term:
    wide = dtype.wide
    products = Term(ew.MUL, wide, tuple(term.cast(wide) for term in operands))
    return Term(SUM, wide, (products,)).cast(dtype)
