"""Lays bound weights out in panels before the first call. They keep their own dtype.

A panel is one register tile wide and holds the whole depth, so a kernel reads it in order. A scale
that repeats along the depth keeps one row for each group. A stack of matrices, of which a loop
reads one in each trip, becomes a stack of panels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright import sym
from tilewright.backends.cpu.matmul.product import Product, loads, plain_load
from tilewright.ir import DType
from tilewright.lower.buffers import Buffer
from tilewright.lower.nest import LOAD, Access, Jump, Nest, Term
from tilewright.sym import Int


class Panels(Buffer):
    """The buffer of a packed weight."""


@dataclass(frozen=True)
class _Stack:
    """An access is to matrix number `index` of `count`, which are `stride` apart from `first`."""

    first: Int
    count: int
    stride: int
    index: Int


class PanelPacker:
    """The packed weights of one program."""

    def __init__(self) -> None:
        self.copies: dict[Buffer, Nest] = {}
        """What fills each packed buffer."""
        self._buffers: dict[object, Buffer] = {}

    def bind(self, product: Product, width: int) -> Product:
        """The same product, reading its weights from panels of `width` columns."""
        if product.nest.slides:
            packed = {
                x: self._evaluated(x, product, width)
                for x in product.rights
                if is_fixed(x) and _is_matrix(x, product)
            }
            return replace(product, nest=product.nest.replacing(packed))
        reads = (term for right in product.rights for term in loads(right))
        packed = {
            term: replace(term, access=self._packed(access, stack, product, width))
            for term in reads
            if (access := plain_load(term, term.dtype))
            and _is_weight(access, product)
            and (stack := _stack(access, product))
        }
        return replace(product, nest=product.nest.replacing(packed))

    def _evaluated(self, operand: Term, product: Product, width: int) -> Term:
        """The panels hold the operand itself, such as a convolution's filters times their norm."""
        nest, sides = product.nest, (product.column, product.depth)
        batch = [axis for axis in product.batch if axis in nest.axes[operand]]
        sizes = [*map(sym.upper_bound, nest.extents)]
        access = in_panels(operand.dtype, sizes, batch, *sides, width)
        assert access.buffer is not None
        copy = Nest(nest.extents, (), operand, access).with_loops([*batch, *sides[::-1]])
        self.copies[access.buffer] = copy
        return Term(LOAD, operand.dtype, access=access)

    def _packed(self, access: Access, stack: _Stack, product: Product, width: int) -> Access:
        column, depth, loops = product.column, product.depth, len(access.strides)
        axes = [*(axis for axis in product.batch if axis in access.axes), column, depth]
        group, step = (access.jumps[0].size, access.jumps[0].stride) if access.jumps else (1, None)
        sizes = [*map(product.most, axes[:-1]), -(-product.most(depth) // group)]
        steps = [*map(access.step, axes[:-1]), access.step(depth) if step is None else step]
        sizes, steps = [stack.count, *sizes], [stack.stride, *steps]
        places, size = _places(sizes, width)
        key = (access.buffer, access.dtype, stack.first, *sizes, *steps, width)
        buffer = self._buffers.setdefault(key, Panels("packed", [size * access.dtype.itemsize]))

        def panels(axis: int, loops: int) -> Jump:
            return Jump.along(axis, loops, width, width * (sizes[-1] - 1))

        source = Access(access.buffer, access.dtype, stack.first, tuple(steps))
        target = Access(
            buffer, access.dtype, 0, tuple(places), jumps=(panels(len(sizes) - 2, len(sizes)),)
        )
        copy = Nest(tuple(sizes), (), Term(LOAD, access.dtype, access=source), target)
        self.copies.setdefault(buffer, copy)

        strides, jumps = dict(zip(axes, places[1:], strict=True)), [panels(column, loops)]
        if access.jumps:
            strides[depth] = 0
            jumps.append(Jump.along(depth, loops, group, width))
        own = tuple(map(strides.get, range(loops)))
        return target._replace(offset=stack.index * places[0], strides=own, jumps=tuple(jumps))


def _places(sizes: Sequence[Int], width: int) -> tuple[list[Int], Int]:
    """The strides in a panel of any batch axes, the columns and the depth; and all the elements."""
    size = sym.ceildiv(sizes[-2], width) * width * sizes[-1]
    places: list[Int] = [1, width]
    for count in reversed(sizes[:-2]):
        places, size = [size, *places], size * count
    return places, size


def in_panels(
    dtype: DType, extents: Sequence[Int], batch: Sequence[int], column: int, depth: int, width: int
) -> Access:
    """Room for a right operand that runs along these of a nest's loops."""
    axes = (*batch, column, depth)
    places, size = _places([extents[axis] for axis in axes], width)
    strides = tuple(map(dict(zip(axes, places, strict=True)).get, range(len(extents))))
    jump = Jump.along(column, len(extents), width, width * (extents[depth] - 1))
    return Access(Panels("packed", [size * dtype.itemsize]), dtype, 0, strides, jumps=(jump,))


def is_fixed(operand: Term) -> bool:
    """Whether it is computed from constant weights alone, the same in each call."""
    terms = operand.walk()
    accesses = [term.access for term in terms if term.access]
    if any(x.guards or (x.buffer and not x.buffer.is_constant) for x in accesses):
        return False
    numbers = [[x.offset, x.strides, x.jumps] for x in accesses]
    return not any(term.check for term in terms) and not sym.free_vars(numbers)


def _is_matrix(operand: Term, product: Product) -> bool:
    axes = product.nest.axes[operand]
    is_sized = not sym.free_vars([product.nest.extents[axis] for axis in axes])
    return is_sized and axes >= {product.column, product.depth}


def _stack(access: Access, product: Product) -> _Stack | None:
    """None unless the access stays in one place, or each trip of a loop has its own matrix."""
    if isinstance(access.offset, int):
        return _Stack(access.offset, 1, 0, 0)
    var, *others = access.offset.vars
    stride = sym.terms_of(access.offset).get((var,), 0)
    first, last = access.offset - stride * var, sym.upper_bound(var)
    if others or var.kind is not sym.VarKind.LOOP or var.lo != 0 or not isinstance(first, int):
        return None
    moves = [(product.most(axis) - 1) * access.step(axis) for axis in access.axes]
    moves += [(product.most(product.depth) - 1) // j.size * j.stride for j in access.jumps]
    reach = sum(map(sym.upper_bound, moves))
    if first < 0 or min(map(sym.lower_bound, moves)) < 0 or reach >= stride:
        return None
    assert access.buffer is not None
    end = (first + last * stride + reach + 1) * access.dtype.itemsize
    # The loop's bounds may allow trips that never run, whose matrices do not exist.
    return (
        _Stack(first, last + 1, stride, var) if sym.proves_le(end, *access.buffer.sizes) else None
    )


def _is_weight(access: Access, product: Product) -> bool:
    """Whether it is a constant matrix of a fixed size, or one that repeats along the depth."""
    depth, extents = product.depth, [product.nest.extents[axis] for axis in access.axes]
    counters = [(jump.counter.axes, jump.counter.offset) for jump in access.jumps]
    only_repeats = counters == [(frozenset({depth}), 0)] and access.step(depth) == 0
    return (
        access.is_constant
        and access.step(product.column) != 0
        and (only_repeats if access.jumps else access.step(depth) != 0)
        and not sym.free_vars((access.strides, extents))
    )


def is_in_panels(access: Access | None) -> bool:
    return access is not None and isinstance(access.buffer, Panels)
