"""Moves tiles between registers, shared memory and global memory, in the widest safe accesses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.backends.cuda import spelling
from tilewright.backends.cuda.code import KernelCode
from tilewright.backends.cuda.indices import Indices
from tilewright.backends.cuda.lowering.tile_sizes import usual
from tilewright.backends.cuda.lowering.tiles import capacity, split_room, split_view
from tilewright.backends.cuda.shared import SharedTile
from tilewright.cost.work import Load
from tilewright.ir import Node, TensorType
from tilewright.layout.threads import LANE_DIGITS, ThreadLayout, blocked
from tilewright.lower.buffers import Guard, View
from tilewright.sym import Int

WIDEST, SECTOR = 16, 32


class Place(NamedTuple):
    view: View
    stage: Int = 0
    """Which stage of a ring."""

    @property
    def is_shared(self) -> bool:
        return isinstance(self.view.buffer, SharedTile)


def order_of(view: View, shape: Sequence[int]) -> list[int]:
    """The axes, innermost in memory first."""

    def distance(dim: int) -> float:
        stride = view.strides[dim]
        return math.inf if shape[dim] == 1 or stride == 0 else usual(sym.maximum(stride, -stride))

    return sorted(range(len(shape) - 1, -1, -1), key=distance)


def aligned_run(indices: Indices, view: View, shape: Sequence[int], dim: int | None) -> int:
    """The most elements along `dim` that one access can take."""
    if dim is None or view.strides[dim] != 1:
        return 1
    run = min(WIDEST // view.dtype.itemsize, 1 << (shape[dim] - 1).bit_length())
    others = (stride for at, stride in enumerate(view.strides) if at != dim and shape[at] > 1)
    for step in (view.offset, *others):
        run = indices.divisor(step, run)
    return run


def natural_layout(code: KernelCode, view: View, shape: Sequence[int]) -> ThreadLayout:
    order = order_of(view, shape)
    run = aligned_run(code.indices, view, shape, order[0] if order else None)
    return blocked(shape, order, run, code.threads)


def is_coalesced(view: View, shape: Sequence[int], layout: ThreadLayout) -> bool:
    """Whether a warp uses whole sectors, as far as the tile has any."""
    dims = [dim for dim, stride in enumerate(view.strides) if stride == 1 and shape[dim] > 1]
    lanes = layout.threads[:LANE_DIGITS]
    if not dims or not lanes or any(d.dim is None or view.strides[d.dim] == 0 for d in lanes):
        return True
    run = layout.run(dims[0], tuple(d for d in lanes if d.dim == dims[0]), layout.run(dims[0]))
    return run >= min(shape[dims[0]], SECTOR // view.dtype.itemsize)


def along(type: TensorType, dim: int, start: Int, limit: Int) -> Guard:
    return Guard(start, tuple(int(at == dim) for at in range(type.rank)), limit)


def guarded(code: KernelCode, guard: Guard, layout: ThreadLayout, register: Int) -> Int:
    moves = (code.position(layout, register, d) * s for d, s in enumerate(guard.steps) if s != 0)
    return sum(moves, guard.start)


def tests_of(
    code: KernelCode, guards: Sequence[Guard], layout: ThreadLayout, register: Int
) -> list[str]:
    tests = []
    for guard in guards:
        number = guarded(code, guard, layout, register)
        tests += [f"{code.text(number)} >= 0"] * (sym.lower_bound(number) < 0)
        tests += code.indices.below(number, guard.limit)
    return tests


class TileAccess:
    """The accesses with which a thread covers its part of a tile in memory."""

    def __init__(
        self,
        code: KernelCode,
        place: Place,
        type: TensorType,
        layout: ThreadLayout,
        guards: Sequence[Guard] = (),
    ) -> None:
        self.code, self.layout, self.view, self.stage = code, layout, place.view, place.stage
        self.guards = [*(along(type, dim, 0, n) for dim, n in enumerate(type.extents)), *guards]
        self.loaded = Load(place.view, type, guards)
        self.dim = layout.registers[0].dim if layout.registers else None
        self.width = 1 if self.dim is None else self._widest(capacity(type), self.dim)
        self.cutting = [guard for guard in self.guards if self._may_cut(guard)]
        """The guards whose limit may fall inside an access."""
        self.around: Callable[[Int, str], str] = lambda register, text: text
        """Puts a read in the scope of what its address needs."""

    def _widest(self, shape: Sequence[int], dim: int) -> int:
        indices = self.code.indices
        shape = [max(n, self.layout.cover(at)) if n > 1 else 1 for at, n in enumerate(shape)]
        width = math.gcd(self.layout.run(dim), aligned_run(indices, self.view, shape, dim))
        for guard in self.guards:
            if guard.steps[dim] not in (0, 1):
                return 1
            if guard.steps[dim] == 1 and sym.lower_bound(guard.start) < 0:
                width = self._divisor(guard, width)
        return width

    def _divisor(self, guard: Guard, width: int) -> int:
        for step in (guard.start, *(s for dim, s in enumerate(guard.steps) if dim != self.dim)):
            width = self.code.indices.divisor(step, width)
        return width

    def _may_cut(self, guard: Guard) -> bool:
        if self.dim is None or guard.steps[self.dim] == 0:
            return False
        return self._divisor(guard, self.code.indices.divisor(guard.limit, self.width)) < self.width

    @property
    def count(self) -> int:
        return self.layout.size // self.width

    def one_by_one(self) -> TileAccess:
        self.width, self.cutting = 1, []
        return self

    def valid(self, register: Int, more: Sequence[str] = ()) -> str | None:
        """How many of an access's elements exist, or whether they do; None if all do."""
        code, tests, lefts = self.code, list(more), []
        for guard in self.guards:
            if guard in self.cutting:
                number = guarded(code, guard, self.layout, register)
                tests += [f"{code.text(number)} >= 0"] * (sym.lower_bound(number) < 0)
                lefts.append(guard.limit - number)
            else:
                tests += tests_of(code, [guard], self.layout, register)
        test = " && ".join(tests)
        if not lefts:
            return test or None
        count = f"tw_count({code.text(sym.minimum(*lefts))}, {self.width})"
        return f"{test} ? {count} : 0" if test else count

    def shared_offset(self, register: Int) -> str:
        tile = self.view.buffer
        assert isinstance(tile, SharedTile)
        stage = [f"{self.code.text(self.stage)} * {tile.stage_stride}"] * (self.stage != 0)
        inside = tile.offset_of(self.code, self.view, self.layout, register)
        return " + ".join([self.code.name(tile), *stage, inside])

    def pointer(self, register: Int) -> str:
        code, view = self.code, self.view
        type = spelling.stored_type(view.dtype)
        if isinstance(view.buffer, SharedTile):
            return f"shared + {self.shared_offset(register)}"
        first = sum(code.position(self.layout, 0, d) * s for d, s in enumerate(view.strides))
        own = sum(code.position(self.layout, register, d) * s for d, s in enumerate(view.strides))
        steps = [f"({code.text(step)})" for step in (view.offset + first, own - first) if step != 0]
        return " + ".join([f"tw_as<{type}>({code.name(view.buffer)})", *steps])

    def call(self, function: str, first: str, second: str, valid: str | None) -> str:
        form = f"{self.width}, {spelling.stored_type(self.view.dtype)}"
        arguments = ", ".join([first, second, *([valid] if valid else [])])
        return f"tw_{function}{'_part' * bool(self.cutting)}<{form}>({arguments});"

    def load(self, array: str, first: Int = 0, size: int | None = None) -> None:
        """Fills `array` with `size` registers from `first` on. What is not valid becomes 0."""

        def statement(i: Int) -> str:
            register = first + i * self.width
            target = at(self.code, array, i * self.width)
            text = self.call("load", target, self.pointer(register), self.valid(register))
            return self.around(register, text)

        if not isinstance(self.view.buffer, SharedTile):
            self.code.loads.note(self.loaded, self.layout)
        count = self.count if size is None else size // self.width
        self.code.line(self.code.each(count, statement), reads=[self.view.buffer])

    def store(self, array: str, *, once: bool = False) -> None:
        def statement(i: Int) -> str:
            register = i * self.width
            valid = self.valid(register, self.code.owns(self.layout.threads))
            return self.call("store", self.pointer(register), at(self.code, array, register), valid)

        text = self.code.each(self.count, statement)
        self.code.line(text, writes=[self.view.buffer], is_final=once)


def at(code: KernelCode, array: str, index: Int) -> str:
    return array if index == 0 else f"{array} + {code.text(index)}"


def copy_layout(
    code: KernelCode, source: View, type: TensorType, target: View, room: Sequence[int]
) -> ThreadLayout:
    order = order_of(target, room)
    run = aligned_run(code.indices, source, capacity(type), order[0] if order else None)
    return blocked(room, order, run, code.threads)


def copy_in(read: TileAccess, target: Place, room: Sequence[int]) -> None:
    """Copies from global to shared memory, and fills the rest of `room` with zeros. `read` has the
    `copy_layout`."""
    code, layout, source, type = read.code, read.layout, read.view, read.loaded.type
    padded = [n + -n % read.width * (dim == read.dim) for dim, n in enumerate(room)]
    write = TileAccess(code, target, TensorType.whole(type.dtype, padded), layout)
    size = read.width * type.dtype.itemsize
    if size < 4 or read.width != write.width or code.threads == 1:
        array = code.indices.fresh("staged")
        code.line(f"{spelling.stored_type(type.dtype)} {array}[{layout.size}];")
        read.load(array)
        write.store(array)
        return

    def statement(i: Int) -> str:
        register = i * read.width
        arguments = [write.pointer(register), read.pointer(register)]
        if valid := read.valid(register):
            each = type.dtype.itemsize if read.cutting else size
            arguments.append(f"({valid}) * {each}" if read.cutting else f"{valid} ? {each} : 0")
        copy = f"tw_copy<{size}>({', '.join(arguments)});"
        guard = write.valid(register, code.owns(layout.threads))
        return read.around(register, f"if ({guard}) {copy}" if guard else copy)

    code.loads.note(read.loaded)
    text = code.each(read.count, statement)
    code.line(text, reads=[source.buffer], writes=[target.view.buffer], is_async=True)


def copy_box(code: KernelCode, box: Node, target: Place, room: Sequence[int]) -> None:
    """As `copy_in`, along the box's own axes."""
    view, part, sizes = (box.attrs[key] for key in ("view", "part", "box"))
    room, target = split_room(room, sizes), target._replace(view=split_view(target.view, sizes))
    layout = copy_layout(code, view, part, target.view, room)
    copy_in(TileAccess(code, Place(view), part, layout, box.attrs["guards"]), target, room)
