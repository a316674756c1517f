"""Seeded random placed programs, in which each block works on tiles of awkward sizes and dtypes.

Every value is a whole number that its dtype holds exactly, so any order of summing gives the same
bits. The writer tracks a bound on each value, and folds it modulo 5 before it can grow too large.
"""

from __future__ import annotations

import math
import random
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy the names below)
import numpy as np

from tilewright.loader import load

_EXACT_UP_TO = {"f32": 1 << 24, "f16": 2048, "bf16": 256, "fp8e4m3": 16, "fp8e5m2": 8}
_EXACT_UP_TO |= {"i8": 127, "i16": 32767, "i32": 1 << 24, "i64": 1 << 24}
_NUMPY = {"bf16": "bfloat16", "fp8e4m3": "float8_e4m3fn", "fp8e5m2": "float8_e5m2"}
_FACTORS = ["f16"] * 7 + ["bf16", "bf16", "fp8e4m3", "fp8e5m2", "i8", "f32"]
_SMALL, _ROUND = (1, 2, 3, 4, 5, 8), (16, 32, 48, 64, 64, 80, 96, 128, 192)
_FOLDED, _MOST_OFFSET, _MOST_ELEMENTS = 2, 3, 12288


class Case(NamedTuple):
    program: object
    arrays: list[np.ndarray]
    largest: int
    """The elements of the largest tile."""
    is_tidy: bool
    """It is mostly aligned products in loops, which Hopper's engines take."""


def random_tiles(seed: int, directory: Path) -> Case:
    writer = _Writer(seed)
    path = Path(directory) / f"tiles_{seed}.py"
    path.write_text(writer.program())
    return Case(load(path), writer.arrays, writer.largest, writer.is_tidy)


class _Axis(NamedTuple):
    """With a `window`, one of the tiles that cover `total`, which is `given` in this call."""

    size: int
    window: str = ""
    start: str = "0"
    total: str = ""
    given: int = 0


class _Tile(NamedTuple):
    name: str
    axes: tuple[_Axis, ...]
    dtype: str
    bound: int


class _Counter(NamedTuple):
    """An index that is below `count`. It numbers the tiles of `axis`, if there is one."""

    text: str
    count: int
    axis: _Axis | None = None


def _sizes(axes):
    return tuple(axis.size for axis in axes)


def _listed(items):
    return "(" + "".join(f"{item}, " for item in items) + ")"


def _put(items, at, item):
    return (*items[:at], item, *items[at + 1 :])


class _Writer:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.is_tidy = self.chance(0.5)
        self.dims, self.params, self.arrays, self.outputs = [], [], [], {}
        self.lines, self.indent, self.names, self.largest = [], 2, 0, 1
        self.tiles, self.counters = [], []
        self.axes = [_Axis(self.size()) for _ in range(2)]

    def program(self):
        grid = [self.tiled(f"g.{name}") for name in "ab"[: self.random.randint(1, 2)]]
        self.counters += grid
        for _ in range(self.random.choice([1, 1, 2])):
            self.store(self.random.randint(1, 4 - self.is_tidy))
        layout, names = _listed(c.count for c in grid), tuple("ab"[: len(grid)])
        return "\n".join([
            "from tilewright import DimVar, Mesh, Tensor, func, tf, tile",
            *self.dims,
            "@func",
            f"def main({', '.join(self.params)}):",
            *(f"    {name} = tf.full({type}, 7)" for name, type in self.outputs.items()),
            f'    with Mesh(("cta",), {layout}, {names}) as g:',
            *self.lines,
            f"    return {_listed(self.outputs)}\n",
        ])  # fmt: skip

    # Small choices.

    def chance(self, odds):
        return self.random.random() < odds

    def size(self, most=200):
        kinds = [_ROUND, _ROUND[3:]] * 4 if self.is_tidy else [_ROUND, _SMALL, range(1, 41)]
        return self.random.choice(
            [n for n in self.random.choice([*kinds, range(1, 201)]) if n <= most] or [most]
        )

    def room(self, *others):
        return max(1, min(200, _MOST_ELEMENTS // max(math.prod(_sizes(x)) for x in others)))

    def axis(self, *others):
        """One that makes a tile of a bearable size with each of `others`."""
        known = [*self.axes, *(c.axis for c in self.counters if c.axis)]
        known = [axis for axis in known if axis.size <= self.room(*others)]
        if known and self.chance(0.75):
            return self.random.choice(known)
        return _Axis(self.size(self.room(*others)))

    def tiled(self, index, most=200):
        size, count = self.size(most), self.random.choice([1, 2, 2, 3, 5][: 3 + 2 * (index == "")])
        given = self.random.choice(
            [size * count, *self.random.choices(range(size * count + 1), k=2)]
        )
        grain = 16 if self.is_tidy else 1
        given = given // grain * grain
        if self.chance(0.4):
            name, most = self.fresh("n"), max(2, size * count // grain)
            self.dims.append(f'{name} = DimVar("{name}", {min(1, given)}, {most})')
            self.argument([name], [given // grain], "i8")
            total, count = f"{name} * {grain}", -(-most * grain // size)
        else:
            total = str(given)
        if index:
            start = f"{index} * {size}"
            return _Counter(
                index, count, _Axis(size, f"{start} : {start} + {size}", start, total, given)
            )
        window = self.fresh("t")
        return _Counter(f"{window} // {size}", count, _Axis(size, window, window, total, given))

    # Writing.

    def fresh(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def line(self, text):
        self.lines.append("    " * self.indent + text)

    @contextmanager
    def under(self, header, *counters):
        self.line(header)
        outside = self.tiles, self.counters
        self.tiles, self.counters = [*self.tiles], [*self.counters, *counters]
        self.indent += 1
        yield
        self.indent -= 1
        self.tiles, self.counters = outside

    def define(self, text, axes, dtype, bound):
        tile = _Tile(self.fresh("v"), tuple(axes), dtype, bound)
        self.line(f"{tile.name} = {text}")
        self.tiles.append(tile)
        self.largest = max(self.largest, math.prod(_sizes(axes)))
        return tile

    def argument(self, shape, given, dtype, values=range(-_FOLDED, _FOLDED + 1)):
        name = self.fresh("x")
        self.params.append(f'{name}: Tensor[{_listed(shape)}, "{dtype}"]')
        own = _NUMPY.get(dtype) or f"{dtype[0]}{int(dtype[1:]) // 8}"
        self.arrays.append(self.numbers.choice(values, given).astype(own))
        return name

    def offset(self):
        """An index from 0 to `_MOST_OFFSET`."""
        counter = self.random.choice(self.counters).text
        if self.chance(0.6):
            return self.random.choice(["1", "2", f"({counter}) % {_MOST_OFFSET + 1}"])
        table = self.argument([32], [32], "i64", range(_MOST_OFFSET + 1))
        name = self.fresh("at")
        self.line(f"{name} = {table}[{counter}]")
        return name

    def fit(self, x, dtype, most=math.inf):
        """`x` as `dtype`, and no larger than `most`."""
        if x.bound > min(most, _EXACT_UP_TO[dtype]):
            text = f'tf.cast(tf.cast({x.name}, "i32") % 5 - 2, "{dtype}")'
            return self.define(text, x.axes, dtype, _FOLDED)
        if x.dtype == dtype:
            return x
        return self.define(f'tf.cast({x.name}, "{dtype}")', x.axes, dtype, x.bound)

    def whole(self, x):
        """`x` with every element valid."""
        blank = f'tf.ones(Tensor[{_sizes(x.axes)}, "{x.dtype}", "rmem"])'
        text = f"tf.insert_slice({blank}, {x.name}, {(0,) * len(x.axes)})"
        return self.define(text, x.axes, x.dtype, max(1, x.bound))

    # Tiles of given axes. Each of these may give another dtype than the one that it is asked for.

    def tile(self, axes, dtype, depth, most=math.inf):
        axes = tuple(axes)
        known = [x for x in self.tiles if sorted(x.axes) == sorted(axes)]
        if known and self.chance(0.5 if depth <= 0 else 0.1):
            return self.fit(self.transposed(self.random.choice(known), axes), dtype, most)
        if depth <= 0 or not axes:
            is_part = axes and self.chance(0.1)
            return self.fit((self.sliced if is_part else self.loaded)(axes, dtype), dtype, most)
        kinds = [self.combined, self.reduced, self.looped] * 2 + [self.branched, self.turned]
        kinds += [self.ordered]
        kinds += [self.cut, self.reshaped, self.inserted, self.gathered, self.masked, self.joined]
        kinds += [self.unpacked, self.padded] + [self.product] * (len(axes) > 1) * (
            8 if self.is_tidy else 4
        )
        kinds += [self.looped] * self.is_tidy * (2 if self.indent > 2 else 24)
        return self.fit(self.random.choice(kinds)(axes, dtype, depth - 1), dtype, most)

    def transposed(self, x, axes):
        order, left = [], list(range(len(axes)))
        self.random.shuffle(left)
        for axis in axes:
            order.append(next(at for at in left if x.axes[at] == axis and at not in order))
        if order == sorted(order):
            return x
        return self.define(f"tf.transpose({x.name}, {tuple(order)})", axes, x.dtype, x.bound)

    def loaded(self, axes, dtype):
        stored = self.random.sample(axes, len(axes)) if self.chance(0.3) else axes
        parts = [self.subscript(axis) for axis in stored]
        is_common = not any(axis.window.startswith("g.") for axis in axes)
        if self.chance(0.8 if is_common else 0.2):  # what all blocks share is computed before them
            counter = self.random.choice(self.counters[: 2 if is_common else None])
            index, count = (self.offset(), _MOST_OFFSET + 1) if self.chance(0.1) else counter[:2]
            last = max(0, len(parts) - self.is_tidy)
            parts.insert(self.random.randint(0, last), (count, count, index))
        shape, given, index = zip(*parts, strict=True) if parts else ((), (), ("...",))
        source = self.argument(shape, given, dtype)
        if parts and self.chance(0.02 if self.is_tidy else 0.15):
            source = f"tf.flip({source}, {self.random.randrange(len(parts))})"
        text = f"{source}[{', '.join(index)}]"
        if self.chance(0.3):
            text = f'tf.reshard({text}, "{self.random.choice(["smem", "rmem"])}")'
        return self.transposed(self.define(text, stored, dtype, _FOLDED), axes)

    def subscript(self, axis):
        """The size of an argument's axis, as written and as given, and an index into it."""
        if axis.window:
            return axis.total, axis.given, axis.window
        size, kind = axis.size, self.random.randrange(24 if self.is_tidy else 7)
        if kind == 0:
            return 2 * size + 1, 2 * size + 1, "1::2"
        if kind == 1:
            return size + 16, size + 16, f"8:{size + 8}"
        if kind == 2 and size > 1:
            start, total = self.offset(), size + self.random.randint(2, _MOST_OFFSET)
            return total, total, f"{start} : {start} + {size}"
        return size, size, ":"

    def combined(self, axes, dtype, depth):
        dtype = dtype if _EXACT_UP_TO[dtype] > 100 else "f32"
        most, other = math.isqrt(_EXACT_UP_TO[dtype]), axes
        if self.chance(0.5):
            other = [axis if self.chance(0.5) else _Axis(1) for axis in axes]
        a, b = self.tile(axes, dtype, depth, most), self.tile(other, dtype, depth - 1, most)
        form = self.random.choice(["{} + {}", "{} - {}", "{} * {}", "tf.maximum({}, {})"])
        bound = a.bound * b.bound if "*" in form else a.bound + b.bound
        return self.define(form.format(a.name, b.name), axes, dtype, bound)

    def masked(self, axes, dtype, depth):
        x, ramps = self.tile(axes, dtype, depth), []
        for at in self.random.choices(range(len(axes)), k=2):
            ramps.append(f"tf.arange({axes[at].size})[:{', None' * (len(axes) - 1 - at)}]")
        text = f"tf.where({ramps[0]} * 2 + {self.offset()} > {ramps[1]} + 3, {x.name}, 1)"
        return self.define(text, axes, dtype, x.bound)

    def product(self, axes, dtype, depth, inner=None):
        *batch, rows, columns = axes
        inner = inner or self.axis([*batch, rows], [*batch, columns])
        factor, names, layouts = self.random.choice(_FACTORS), [], []
        for pair, layout in (((rows, inner), "MK"), ((inner, columns), "KN")):
            step = self.random.choice([1, -1])
            own = batch if layout == "MK" or self.chance(0.6) else []
            is_loaded = self.chance(0.8 if self.is_tidy and layout == "KN" else 0.5)
            x = self.tile([*own, *pair[::step]], factor, 0 if is_loaded else depth, _FOLDED)
            names.append(x.name)
            layouts.append(layout[::step])
        dtype = "i32" if factor == "i8" else "f32"
        text = f"tf.matmul({', '.join(names)}, {', '.join(map(repr, [*layouts, dtype]))})"
        return self.define(text, axes, dtype, inner.size * _FOLDED**2)

    def reduced(self, axes, dtype, depth):
        """Over new axes, or over some of its own, to be taken from each element."""
        source, dims = list(axes), self.random.sample(range(len(axes)), 1)
        keeps = len(axes) > 2 or self.chance(0.3 * len(axes))
        if keeps:
            dims = self.random.sample(range(len(axes)), self.random.randint(1, len(axes)))
        else:
            dims = [self.random.randint(0, len(axes))]
            source.insert(dims[0], self.axis(axes))
        dtype = "f32" if dtype[0] != "i" else "i32"
        x, op = self.tile(source, dtype, depth, 512), self.random.choice(["sum", "amax", "amin"])
        bound = x.bound * (math.prod(source[dim].size for dim in dims) if op == "sum" else 1)
        text = f"tf.{op}({x.name}, {tuple(dims)}, {keeps})"
        text = text if op == "sum" else f"tf.clamp({text}, -{bound}, {bound})"
        return self.define(f"{x.name} - {text}" if keeps else text, axes, dtype, bound + x.bound)

    def ordered(self, axes, dtype, depth):
        at, backward = self.random.randrange(len(axes)), self.chance(0.5)
        dtype = "f32" if dtype[0] != "i" else "i32"
        x = self.tile(axes, dtype, depth, 512)
        text, bound = self.random.choice([
            (f"tf.cumsum({x.name}, {at})", x.bound * axes[at].size),
            (f"tf.scan(tf.maximum, {x.name}, {at}, {backward})", x.bound),
            (f"tf.sort({x.name}, {at}, {backward})[0]", x.bound),
            (f'tf.cast(tf.sort({x.name}, {at}, {backward})[1], "{dtype}")', axes[at].size),
        ])  # fmt: skip
        return self.define(text, axes, dtype, bound)

    def unpacked(self, axes, dtype, depth):
        *outer, last = axes
        if last.window or last.size % 2:
            return self.loaded(axes, dtype)
        group, wide = (
            self.random.choice([2, 6, 16, 32]),
            dtype if "16" in dtype[:4] and dtype[0] != "i" else "f32",
        )
        packed = self.tile([*outer, _Axis(last.size // 2)], "i8", depth - 1)
        scales = self.tile([*outer, _Axis(-(-last.size // group))], wide, 0, _FOLDED)
        nibbles = f'tf.bitcast({packed.name}, "{self.random.choice(["i4", "u4"])}")'
        text = f'tf.dequant({nibbles}, {scales.name}, group={group}, dtype="{wide}")'
        return self.define(text, axes, wide, 15 * _FOLDED)

    def turned(self, axes, dtype, depth):
        x = self.tile(self.random.sample(axes, len(axes)), dtype, depth)
        return self.transposed(x, axes)

    def cut(self, axes, dtype, depth):
        at = self.random.randrange(len(axes))
        size, kind = axes[at].size, self.random.choice(["flip", "shift", "stride"])
        if kind == "flip" or size == 1:
            x = self.whole(self.tile(axes, dtype, depth))
            return self.define(f"tf.flip({x.name}, {at})", axes, dtype, x.bound)
        start, strides = self.offset(), kind == "stride" and size < 50
        total = 2 * size if strides else size + 2
        x = self.tile(_put(axes, at, _Axis(total)), dtype, depth)
        index = "1::2" if strides else f"{start} : {start} + {size}"
        return self.define(f"{x.name}[{':, ' * at}{index}]", axes, dtype, x.bound)

    def sliced(self, axes, dtype):
        """A part of a tile in shared memory, which a store reads too."""
        at, start = self.random.randrange(len(axes)), self.random.choice([0, 3, 16, 32, 64])
        if axes[at].window:
            return self.loaded(axes, dtype)
        stop = start + axes[at].size
        x = self.loaded(_put(axes, at, _Axis(stop + self.random.choice([0, 5, 64]))), dtype)
        x = self.define(f'tf.reshard({x.name}, "smem")', x.axes, dtype, x.bound)
        self.store(0, x)
        return self.define(f"{x.name}[{':, ' * at}{start}:{stop}]", axes, dtype, x.bound)

    def padded(self, axes, dtype, depth):
        at = self.random.randrange(len(axes))
        size = self.random.randint(1, axes[at].size)
        before = self.random.randint(0, axes[at].size - size)
        x = self.tile(_put(axes, at, _Axis(size)), dtype, depth)
        widths = _put([(0, 0)] * len(axes), at, (before, axes[at].size - size - before))
        text = f"tf.pad({x.name}, {widths}, {self.random.randint(0, 1)})"
        return self.define(text, axes, dtype, max(1, x.bound))

    def reshaped(self, axes, dtype, depth):
        count = math.prod(_sizes(axes))
        rows = self.random.choice([n for n in range(1, 201) if count % n == 0])
        x = self.whole(self.tile([_Axis(rows), _Axis(count // rows)], dtype, min(depth, 1)))
        return self.define(f"tf.reshape({x.name}, {_sizes(axes)})", axes, dtype, x.bound)

    def inserted(self, axes, dtype, depth):
        part = [a if self.chance(0.4) else _Axis(self.random.randint(1, a.size)) for a in axes]
        x, update = self.tile(axes, dtype, depth), self.tile(part, dtype, depth - 1)
        offsets = [
            self.offset() if a.size + _MOST_OFFSET <= b.size and self.chance(0.7) else 0
            for a, b in zip(part, axes, strict=True)
        ]
        is_fixed = all(str(offset).isdigit() for offset in offsets)
        if any(str(offset).startswith("at") for offset in offsets):
            x = self.whole(x)  # a write at an offset from data must fit
        own = x.name if is_fixed else f'tf.reshard({x.name}, "rmem")'  # blocks would share `gmem`
        text = f"tf.insert_slice({own}, {update.name}, {_listed(offsets)})"
        return self.define(text, axes, dtype, max(x.bound, update.bound))

    def joined(self, axes, dtype, depth):
        at = self.random.randrange(len(axes))
        if (size := axes[at].size) == 1:
            return self.turned(axes, dtype, depth)
        first = self.random.randrange(1, size)
        a, b = (
            self.whole(self.tile(_put(axes, at, _Axis(n)), dtype, depth - 1))
            for n in (first, size - first)
        )
        text = f"tf.concat([{a.name}, {b.name}], {at})"
        return self.define(text, axes, dtype, max(a.bound, b.bound))

    def gathered(self, axes, dtype, depth):
        at = self.random.randrange(len(axes))
        rows = _Axis(self.size(self.room(_put(axes, at, _Axis(1)))))
        x = self.whole(self.tile(_put(axes, at, rows), dtype, depth))
        if self.chance(0.4):
            shape = _sizes(x.axes)
            x = x._replace(name=self.argument(shape, shape, dtype), bound=_FOLDED)
        size, given, window = self.subscript(axes[at])
        index = self.argument([size], [given], "i64", range(rows.size))
        return self.define(
            f"tf.index_select({x.name}, {index}[{window}], {at})", axes, dtype, x.bound
        )

    # Control flow.

    def carry(self, axes, dtype, depth):
        if self.chance(0.5):
            return self.define(
                f'tf.zeros(Tensor[{_sizes(axes)}, "{dtype}", "rmem"])', axes, dtype, 2
            )
        return self.whole(self.tile(axes, dtype, depth - 1, _FOLDED))

    def replace(self, carry, depth):
        x = self.tile(carry.axes, carry.dtype, depth, _FOLDED)
        zeros = (0,) * len(carry.axes)
        self.line(f"{carry.name} = tf.insert_slice({carry.name}, {x.name}, {zeros})")

    def looped(self, axes, dtype, depth):
        if len(self.counters) > 3:
            return self.combined(axes, dtype, depth)
        others = [axes[:-1], (*axes[:-2], axes[-1])]
        counter = self.tiled("", self.room(*others))
        inner, total = counter.axis, self.carry(axes, "f32", depth)
        state = self.carry(axes, dtype, depth) if self.chance(0.25) else None
        self.tiles.remove(total)
        stop = inner.total
        if self.chance(0.15):
            stop = f"{stop} - {self.offset()} * {inner.size}"
        with self.under(f"for {inner.window} in tile({stop}, {inner.size}):", counter):
            if len(axes) > 1 and self.chance(0.85):
                term = self.product(axes, dtype, depth, inner)
            else:
                x = self.tile([*axes[:-1], inner], "f32", depth, 512)
                axes_left = (*axes[:-1], _Axis(1))
                term = self.define(
                    f"tf.sum({x.name}, -1, True)", axes_left, "f32", 512 * inner.size
                )
            if self.chance(0.2):
                self.line(f"{total.name} = -{total.name}")
            self.line(f"{total.name} = {total.name} + {self.fit(term, 'f32').name}")
            if state:
                self.replace(state, depth - 1)
            if self.chance(0.15):
                self.store(depth - 1)
        bound = term.bound * counter.count + 2 * _FOLDED
        text = total.name + (f' + tf.cast({state.name}, "f32")' if state else "")
        return self.define(text, axes, "f32", bound)

    def branched(self, axes, dtype, depth):
        carry = self.carry(axes, dtype, depth)
        condition = f"({self.random.choice(self.counters).text} + {self.offset()}) % 2 == 0"
        if self.chance(0.3):
            condition = f"tf.sum({self.fit(carry, 'f32').name}) > 0"
        self.tiles = [x for x in self.tiles if x != carry] + [carry._replace(bound=_FOLDED)]
        for header in [f"if {condition}:", "else:"][: self.random.randint(1, 2)]:
            with self.under(header):
                self.replace(carry, depth)
                if self.chance(0.3):
                    self.store(depth - 1)
        return carry._replace(bound=_FOLDED)

    def store(self, depth, x=None):
        """A new result, in which each block and trip has a place of its own."""
        axes = []
        for _ in range(self.random.choice([2] * (12 if self.is_tidy else 4) + [1, 3])):
            axes.insert(0, self.axis(axes))
        x = x or self.tile(axes, self.random.choice([*_EXACT_UP_TO, "f32", "f16", "f16"]), depth)
        axes = x.axes
        places = [(c.count, c.text) for c in self.counters if c.axis not in axes]
        places += [(axis.total or axis.size, axis.start) for axis in axes]
        shape, offsets = zip(*places, strict=True)
        name = self.fresh("out")
        self.outputs[name] = f'Tensor[{_listed(shape)}, "{x.dtype}"]'
        self.line(f"{name} = tf.insert_slice({name}, {x.name}, {_listed(offsets)})")
