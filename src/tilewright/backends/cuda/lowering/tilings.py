"""A loop nest with the size of its tile along each loop."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cuda.architectures import TCGEN05
from tilewright.backends.cuda.lowering.block_scales import likely_scaling
from tilewright.backends.cuda.lowering.matvecs import WARPS, find_matvec
from tilewright.backends.cuda.lowering.stencils import Stencil, find_stencil
from tilewright.backends.cuda.lowering.tile_sizes import (
    box_tile,
    elementwise_tile,
    matmul_tile,
    ordered_tile,
    runs_along_memory,
    scaled_tile,
    spanned_loop,
    usual,
)
from tilewright.backends.cuda.lowering.tiles import Chip, Choices
from tilewright.lower.contraction import Contraction, by_stride, find_contraction, find_matmul
from tilewright.lower.nest import LOAD, Nest
from tilewright.lower.ordered import OrderedNest
from tilewright.ops.scan import SCAN
from tilewright.sym import Int

_DEFAULTS = Choices()


class NestTiling(NamedTuple):
    nest: Nest
    sizes: list[int]
    product: tuple[int, int] | None = None
    """The loops along the rows and the columns of a tile of its `matmul`."""
    matmul: Contraction | None = None
    boxes: tuple[tuple[int, ...], ...] = ()
    """For an implicit GEMM, the loops along M, N and K, outermost first: see `boxes.py`."""
    stencil: Stencil | None = None
    is_matvec: bool = False
    unscaled: tuple[int, int, int] | None = None
    """If its tile counts on tensor cores to apply block scales, the one for when they cannot."""

    def settled(self, choices: Choices) -> Choices:
        if not self.is_matvec:
            return choices
        return replace(choices, warps=choices.warps or WARPS, along_rows=True)

    @property
    def sides(self) -> tuple[tuple[int, ...], ...]:
        """The loops along M, N and K."""
        return self.boxes or tuple((axis,) for axis in (*(self.product or ()), *self.nest.reduced))

    @property
    def spans(self) -> list[list[int]]:
        """Of those, the ones that are axes of a tile."""
        return [[x for x in side if self.sizes[x] > 1] or [side[-1]] for side in self.sides]

    @property
    def tile(self) -> list[int]:
        return [math.prod(self.sizes[axis] for axis in side) for side in self.sides]

    @property
    def lengths(self) -> list[Int]:
        return [sym.product(self.nest.extents[axis] for axis in side) for side in self.sides]

    def tiles(self, axis: int) -> Int:
        return sym.maximum(0, sym.ceildiv(self.nest.extents[axis], self.sizes[axis]))

    @property
    def count(self) -> Int:  # type: ignore[override]
        own = (self.tiles(axis) for axis in self.nest.kept if axis not in self.nest.dealt)
        return sym.product(own) * (self.nest.parts if self.nest.dealt else 1)

    def needs_loop(self, chip: Chip) -> bool:
        """Whether its matmul is a loop even if that has one trip. Only loops have tensor memory,
        with which a persistent block multiplies one tile while it stores another."""
        if not (self.matmul and chip.architecture.has_tensor_memory):
            return False
        is_narrow = all(x.dtype.bits <= 16 for x in self.matmul.operands)
        is_high = self.tile[0] >= TCGEN05.rows
        return is_narrow and is_high and not sym.proves_le(self.count, chip.units)

    def __str__(self) -> str:
        return "tiles of " + " × ".join(map(str, self.sizes))


def _decodes_right_only(matmul: Contraction) -> bool:
    """Only the left operand of `wgmma` can stay in the registers that it is unpacked into."""
    return all(
        left.op is LOAD and any(x.access and x.access.jumps for x in right.walk())
        for left, right in matmul.factors.values()
    )


def tiling_of(nest: Nest, chip: Chip, choices: Choices = _DEFAULTS) -> NestTiling:
    """A tile of a matmul spans one loop of each group, and one trip of the others."""
    nest = nest.coalesced()
    if isinstance(nest, OrderedNest):  # a block walks along a scan, as it does along a reduction
        walked = (nest.axis,) * (nest.ordered[0].op is SCAN)
        sizes = [*(choices.sizes if nest.reduced and choices.sizes else ordered_tile(nest))]
        return NestTiling(replace(nest, reduced=walked), sizes)
    if boxed := _in_boxes(nest, chip, choices):
        return boxed
    if (matmul := find_matmul(nest)) is None:
        if matvec := find_matvec(nest):
            return NestTiling(nest, [*(choices.sizes or matvec.tile(nest))], is_matvec=True)
        stencil = find_stencil(nest)
        sizes = [*(choices.sizes or (stencil and stencil.tile(nest)) or elementwise_tile(nest))]
        return NestTiling(nest, sizes, stencil=stencil if stencil and stencil.fits(sizes) else None)
    if chip.architecture.warpgroup_mma and _decodes_right_only(matmul):
        factors = {term: (right, left) for term, (left, right) in matmul.factors.items()}
        matmul = matmul._replace(factors=factors, rows=matmul.columns, columns=matmul.rows)
    axes = [spanned_loop(nest, matmul.rows), spanned_loop(nest, matmul.columns), *matmul.depth]
    m, n, k = (nest.extents[axis] for axis in axes)
    batches = sym.product(size for axis, size in enumerate(nest.extents) if axis not in axes)
    dtype = max((operand.dtype for operand in matmul.operands), key=lambda dtype: dtype.bits)
    tile = choices.tile or matmul_tile((m, n, k), batches, dtype, chip, len(matmul.factors))
    scaling = (
        not choices.tile and chip.architecture.takes_scales and likely_scaling(matmul, axes[2])
    )
    larger = scaling and scaled_tile((m, n, k), batches, scaling, chip, len(matmul.factors))
    along = dict(zip(axes, larger or tile, strict=True))
    sizes = [along.get(axis, 1) for axis in range(len(nest.extents))]
    return NestTiling(nest, sizes, (axes[0], axes[1]), matmul, unscaled=tile if larger else None)


def _cuts_lines(nest: Nest, group: tuple[int, ...]) -> bool:
    """Whether a tile along one loop of the group would take one element of each line it reads."""
    along = [axis for axis in group if runs_along_memory(nest, axis)]
    return bool(along) and spanned_loop(nest, group) not in along


def _in_boxes(nest: Nest, chip: Chip, choices: Choices) -> NestTiling | None:
    """For a product of windows, unless it is a plain matmul, and for a batch of narrow matrices."""
    found = find_contraction(nest) if nest.slides else find_matmul(nest)
    if not (found and found.rows and found.columns and len(found.factors) == 1):
        return None
    if not (nest.slides or _cuts_lines(nest, found.rows) or _cuts_lines(nest, found.columns)):
        return None
    plain = (x for x in found.operands if x.op is LOAD and not x.args and x.value == 0)
    loads = [x.access for x in plain if x.access and not x.access.jumps]
    groups = (found.rows, found.columns, found.depth)
    if len(loads) != 2 or not (any(x.guards for x in loads) or any(x[1:] for x in groups)):
        return None
    sides = tuple(tuple(by_stride(loads[at % 2], group)) for at, group in enumerate(groups))
    dtype = max((x.dtype for x in loads), key=lambda dtype: dtype.bits)
    m, n, k = (math.prod(usual(nest.extents[axis]) for axis in side) for side in sides)
    batches = sym.product(nest.extents[axis] for axis in found.batch)
    tile = choices.tile or matmul_tile((m, n, k), batches, dtype, chip)
    sizes = box_tile(nest, sides, tile, loads, may_shrink=not choices.tile)
    return NestTiling(nest, sizes, (sides[0][-1], sides[1][-1]), found, sides)
