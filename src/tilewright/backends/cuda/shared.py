"""Shared memory: how a tile lies in it, and where.

A tile is rows of `pitch` bytes, cut into panels at most 128 bytes wide. Within a panel, bits 7 to 9
of an offset are XORed into bits 4 to 6, so that eight rows of one 16-byte column fall in different
banks. These are the swizzles that TMA and Hopper's tensor cores know too.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cuda.code import CudaStatement, KernelCode, Line, lines_of
from tilewright.errors import Span
from tilewright.ir import DType
from tilewright.layout.threads import Digit, ThreadLayout, reachable, weighted
from tilewright.lower.buffers import Buffer, View
from tilewright.sym import Int

_CHUNK, _LINE = 16, 128
SWIZZLE_ALIGNMENT = 1024
"""TMA and `wgmma` swizzle addresses, not offsets, so a tile must start where the pattern does."""
_SWIZZLED_BITS = 0x3FF
_REUSE_ABOVE = 16384
"""Reusing an address costs a barrier, which so little memory is not worth."""


@dataclass(eq=False)
class SharedTile(Buffer):
    rows: int = 1
    pitch: int = _CHUNK
    stages: int = 1
    """With several, it is a ring that a pipelined loop fills ahead, and synchronizes itself."""
    alignment: int = _LINE
    span: Span | None = None
    offset: int = 0
    serial: int = field(default_factory=itertools.count().__next__)
    """Orders tiles of one name, so that a program always gives the same source."""
    within: tuple[SharedTile, int] | None = None
    """The ring that it is a part of, and where in each stage."""
    widest_panel: int = _LINE
    """TMA fills a panel from one run of memory, which may be only a piece of a row."""

    @staticmethod
    def holding(
        name: str, dtype: DType, shape: Sequence[int], order: Sequence[int], span: Span | None
    ) -> tuple[SharedTile, View]:
        """A tile for this shape, whose axes are in `order`, innermost first."""
        pitch = -(-(shape[order[0]] if order else 1) * dtype.itemsize // _CHUNK) * _CHUNK
        strides, step = [1] * len(shape), pitch // dtype.itemsize
        for dim in order[1:]:
            strides[dim], step = step, step * shape[dim]
        tile = SharedTile(name, rows=step * dtype.itemsize // pitch, pitch=pitch, span=span)
        return tile, View(tile, dtype, 0, tuple(strides))

    @property
    def panel(self) -> int:
        return math.gcd(self.pitch, self.widest_panel, _LINE)

    @property
    def stage_bytes(self) -> int:
        return -(-self.rows * self.pitch // self.alignment) * self.alignment

    @property
    def stage_stride(self) -> int:
        return (self.within[0] if self.within else self).stage_bytes

    @property
    def bytes(self) -> int:
        return self.stage_bytes * self.stages

    def in_panels(self, offset: Int) -> Int:
        """Where a byte of the plain rows goes, before the swizzle."""
        if self.panel == self.pitch or self.rows == 1:
            return offset
        row, column = sym.floordiv(offset, self.pitch), sym.mod(offset, self.pitch)
        panels = sym.floordiv(column, self.panel)
        return (panels * self.rows + row) * self.panel + sym.mod(offset, self.panel)

    def offset_of(self, code: KernelCode, view: View, layout: ThreadLayout, register: Int) -> str:
        """The byte at which a register's element lies. Where it can, it swizzles the thread's
        part and the register's apart, so that the second becomes a constant."""
        size, mask = view.dtype.itemsize, (self.panel - _CHUNK) * (self.rows > 1)
        parts = self._apart(code, view, layout, register)
        if parts is None:
            moves = (code.position(layout, register, d) * s for d, s in enumerate(view.strides))
            parts = self.in_panels(sum(moves, view.offset) * size), 0
        if not mask or not (code.choices.swizzles or self.alignment == SWIZZLE_ALIGNMENT):
            return code.text(parts[0] + parts[1])
        return f"tw_swizzle({mask:#x}, {code.text(parts[0])}, {code.text(parts[1])})"

    def _apart(
        self, code: KernelCode, view: View, layout: ThreadLayout, register: Int
    ) -> tuple[Int, Int] | None:
        strides = [stride for stride in view.strides if isinstance(stride, int) and stride >= 0]
        if len(strides) < len(view.strides) or view.offset != 0:
            return None

        def plain(digit: Digit) -> int:
            return (
                0 if digit.dim is None else digit.stride * strides[digit.dim] * view.dtype.itemsize
            )

        def placed(digit: Digit) -> int:
            return sym.upper_bound(self.in_panels(plain(digit)))

        digits = layout.threads + layout.registers
        for width in (self.pitch, self.panel) if self.panel < self.pitch and self.rows > 1 else ():
            if sum((digit.size - 1) * (plain(digit) % width) for digit in digits) >= width:
                return None
        used = (functools.reduce(operator.or_, reachable(side, placed)) for side in layout)
        if functools.reduce(operator.and_, used) & _SWIZZLED_BITS:
            return None
        own = code.of_thread(weighted(layout.threads, code.tid, placed))
        return own, weighted(layout.registers, register, placed)


class Lifetime(NamedTuple):
    first: int
    last: int


def allocate(body: Sequence[CudaStatement], lasting: Sequence[SharedTile] = ()) -> list[SharedTile]:
    """Sets the offset of each tile. Two that are never live together may overlap."""
    lives: dict[SharedTile, Lifetime] = {}
    end = _scan(body, lives, 0)
    lives.update(dict.fromkeys(lasting, Lifetime(0, end)))
    reuses = sum(tile.bytes for tile in lives) > _REUSE_ABOVE
    placed: list[SharedTile] = []
    for tile in sorted((tile for tile in lives if not tile.within), key=lambda tile: -tile.bytes):
        tile.offset, life = 0, lives[tile]
        for other in sorted(placed, key=lambda other: other.offset):
            is_apart = lives[other].last < life.first or life.last < lives[other].first
            if not (reuses and is_apart) and overlap(tile, other):
                tile.offset = -(-(other.offset + other.bytes) // tile.alignment) * tile.alignment
        placed.append(tile)
    for tile in lives:
        if tile.within:
            tile.offset = tile.within[0].offset + tile.within[1]
    return list(lives)


def _tiles(line: Line) -> list[SharedTile]:
    tiles = (buffer for buffer in line.reads | line.writes if isinstance(buffer, SharedTile))
    return sorted(tiles, key=lambda tile: (tile.name, tile.serial))


def _scan(body: Sequence[CudaStatement], lives: dict[SharedTile, Lifetime], at: int) -> int:
    for statement in body:
        if isinstance(statement, Line):
            at += 1
            for tile in _tiles(statement):
                lives[tile] = Lifetime(lives.get(tile, (at,))[0], at)
            continue
        start, at = at, _scan(statement.body, lives, at)
        for line in lines_of(statement.body) if statement.repeats else ():
            for tile in _tiles(line):
                if lives[tile].first <= start:
                    lives[tile] = lives[tile]._replace(last=at)
    return at


def overlap(first: Buffer, second: Buffer) -> bool:
    if isinstance(first, SharedTile) and isinstance(second, SharedTile):
        return -first.bytes < first.offset - second.offset < second.bytes
    return first is second
