"""Seeded random graphs of the discrete ops in every dtype, with loops and branches around them.

They add casts, bit operations, scans, ranking, gathers, scatters and convolutions to the views of
`random_graphs`. Integers take any value and wrap. Floats are whole numbers, NaN or infinite, and
are folded before an op could round them, so every result is exact.
"""

import math
import re
from contextlib import contextmanager

import numpy as np
from random_graphs import MOST_ELEMENTS, ONE, GraphWriter, Size, elements, show

from tilewright.ir import DType

_EXACT_UP_TO = {"f32": 1 << 24, "f16": 2048, "bf16": 256}
_TINY = ("fp8e4m3", "fp8e5m2", "f4e2m1")
_INTEGERS = ("i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64")
_DTYPES = (*_EXACT_UP_TO, "f32", "f32", *_TINY, *_INTEGERS, "i32", "bool")
_FOLDED = 4

_UNARY = {
    "bool": ("tf.logical_not({0})",),
    "float": (
        *("-{0}", "tf.abs({0})", "tf.relu({0})", "tf.sign({0})", "tf.clamp({0}, -2, 3)"),
        *("tf.floor({0} * 0.5)", "tf.ceil({0} * 0.5)", "tf.round({0} * 0.5)"),
        *("tf.trunc({0} * 0.5)", "tf.where(tf.isnan({0}), 1, {0})"),
        "tf.where(tf.isfinite({0}), {0}, 0)",
    ),
    "integer": (
        *("-{0}", "~{0}", "tf.abs({0})", "tf.sign({0})", "tf.square({0})", "{0} ** 3"),
        *("{0} // 3", "{0} % 7", "{0} // 4", "{0} % 8", "{0} >> 2", "{0} << 5", "{0} * 77 + 101"),
        *("tf.clamp({0}, 1, 100)", "tf.relu({0})"),
    ),
}
_EXTREMES = ("tf.maximum({0}, {1})", "tf.minimum({0}, {1})")
_BINARY = {
    "bool": (*_EXTREMES, "{0} & {1}", "{0} | {1}", "{0} ^ {1}"),
    "float": (*_EXTREMES, "{0} + {1}", "{0} - {1}", "{0} * {1}"),
    "integer": (
        *(*_EXTREMES, "{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} // {1}", "{0} % {1}"),
        *("{0} & {1}", "{0} | {1}", "{0} ^ {1}", "{0} << {1}", "{0} >> {1}", "{0} >> ({1} & 7)"),
    ),
}
_ANY_SCAN = (
    "tf.scan(tf.maximum, {0}, {1})",
    "tf.scan(lambda a, b: (tf.minimum(a[0], b[0]), a[1]), ({0}, {0}), {1})[1]",
)
_SCANS = {
    "bool": (*_ANY_SCAN, "tf.scan(lambda a, b: a ^ b, {0}, {1})"),
    "float": (*_ANY_SCAN, "tf.scan(lambda a, b: tf.where(b == 0, a, b), {0}, {1})"),
    "integer": (
        *_ANY_SCAN,
        "tf.scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), ({0} | 1, {0}), {1})[1]",
    ),
}


def random_ops(seed):
    return _OpsWriter(seed).graph()


def _kind(dtype):
    return "bool" if dtype == "bool" else "integer" if dtype in _INTEGERS else "float"


class _OpsWriter(GraphWriter):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtypes = self.draw.sample(_DTYPES, 3)
        self.numbers = np.random.default_rng(seed)
        self.has_specials = self.chance(0.2)
        self.bounds, self.arrays, self.counters, self.depth = {}, [], [], 0
        self.has_open_trips = False  # data may say how far some loop goes

    def graph(self):
        draw = self.draw
        for size in self.open:
            self.input((size,), "i8")
        self.values = [self.input(self.shape(draw.randint(1, 3)), self.dtypes[0])]
        last = self.steps(self.values[0], draw.randint(2, 6))
        results = [last, *draw.sample(self.values, draw.choice((0, 1, 1)))]
        if self.chance(0.03):
            results.append(self.let(f'tf.cast({last}, "f8e8m0")', last.shape, "f8e8m0"))
        return self.finished(results, self.arrays, 0.0)

    def steps(self, x, count):
        steps = [self.unary, self.binary, self.binary, self.select, self.cast, self.cast]
        steps += [self.reduce, self.reduce, self.scan, self.rank, self.ramp, self.matmul]
        steps += [self.transpose, self.slice, self.reshape, self.join, self.pad, self.pack]
        steps += [self.gather, self.scatter, self.insert, self.restack, self.convolve]
        steps += [self.noise, self.einsum, self.bitcast, self.bitcast]
        steps += [self.loop, self.loop, self.tiled, self.branch] * (self.depth < 2)
        for _ in range(count):
            source = x if self.chance(0.8) else self.draw.choice(self.values)
            result = self.draw.choice(steps)(source)
            if result and elements(result.shape) <= MOST_ELEMENTS and len(result.shape) <= 5:
                self.values.append(x := result)
        return x

    # Writing.

    def chance(self, odds):
        return self.draw.random() < odds

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def let(self, text, shape, dtype, bound=None):
        """By default, the result is no larger than what the text names."""
        result = super().let(text, shape, dtype)
        self.line(self.lines.pop())
        named = (self.bounds.get(name, 0) for name in re.findall(r"\w+", text))
        own = math.inf if dtype in _INTEGERS else max(_FOLDED, bound or max(named))
        self.bounds[result.name] = own
        return result

    @contextmanager
    def under(self, header, *counters):
        self.line(header)
        outside = self.values, self.counters
        self.values, self.counters = [*self.values], [*self.counters, *counters]
        self.depth += 1
        yield
        self.depth -= 1
        self.values, self.counters = outside

    def input(self, shape, dtype, span=None):
        x, sizes, own = super().input(shape, dtype), [n.value for n in shape], DType[dtype].numpy
        array = self.numbers.integers(*(span or (-_FOLDED, _FOLDED + 1)), sizes)
        array = np.asarray(array > 0 if dtype == "bool" else array).astype(own)
        is_rare = self.numbers.random(sizes) < self.draw.choice((0.01, 0.3))
        if dtype in _INTEGERS and not span and self.chance(0.6):
            limits = np.iinfo(own)
            wild = self.numbers.integers(limits.min, limits.max, sizes, own, endpoint=True)
            edges = self.numbers.choice(np.array([limits.min, limits.max], own), sizes)
            array = np.where(is_rare, edges, wild if self.chance(0.5) else array)
        elif dtype in _EXACT_UP_TO and self.has_specials:
            specials = self.numbers.choice([np.nan, np.inf, -np.inf, -0.0], sizes).astype(own)
            array = np.where(is_rare & (self.numbers.random(sizes) < 0.2), specials, array)
        self.arrays.append(array)
        self.bounds[x.name] = math.inf if dtype in _INTEGERS else _FOLDED
        return x

    def filler(self, x, value=None):
        return self.draw.choice((False, True) if x.dtype == "bool" else (0, 1, 3))

    def indices(self, shape, size):
        dtype = self.draw.choice(("i64", "i32", "u8")[: 2 + (size.value < 256)])
        return self.input(shape, dtype, (0, size.value))

    def offset(self):
        """A small index. One that is computed may be negative."""
        if self.counters and self.chance(0.6):
            return f"{self.draw.choice(self.counters)} * 2 - 1"
        if self.chance(0.4):
            return self.input((), self.draw.choice(("i32", "i64")), (-2, 6)).name
        return str(self.draw.choice((0, 0, 1, 3)))

    # Keeping floats exact.

    def converted(self, x, dtype):
        if x.dtype == dtype:
            return x
        bound = self.bounds[x.name]
        is_exact = bound <= _EXACT_UP_TO.get(dtype, _FOLDED)
        return self.let(
            f'tf.cast({x}, "{dtype}")', x.shape, dtype, bound if is_exact else 2 * bound
        )

    def number(self, x):
        """`x` in a dtype that arithmetic suits."""
        other = "i32" if x.dtype == "bool" else "f32" if x.dtype in _TINY else x.dtype
        return self.converted(x, other)

    def small(self, x, most=_FOLDED):
        if _kind(x.dtype) != "float" or self.bounds[x.name] <= most:
            return x
        wide = self.number(x)
        folded = self.let(f"{wide} - tf.floor({wide} / 8) * 8 - 4", x.shape, wide.dtype, _FOLDED)
        return self.converted(folded, x.dtype)

    def summable(self, x, terms):
        """`x` such that sums of that many elements are exact, and a bound on those."""
        x, terms = self.number(x), max(1, int(terms))
        if _FOLDED * terms > _EXACT_UP_TO.get(x.dtype, math.inf):
            x = self.converted(x, "f32")
        x = self.small(x, _EXACT_UP_TO.get(x.dtype, 0) // terms)
        return x, self.bounds[x.name] * terms

    # Steps that need no other tensor, and so suit a clipped tile.

    def unary(self, x):
        wide = self.number(x) if x.dtype in _TINY else x
        text = self.draw.choice(_UNARY[_kind(x.dtype)]).format(wide)
        return self.converted(self.like(wide, text), x.dtype)

    def cast(self, x):
        if x.dtype in ("i32", "u32") and self.chance(0.2):
            other = "u32" if x.dtype == "i32" else "i32"
            return self.let(f'tf.bitcast({x}, "{other}")', x.shape, other)
        return self.converted(x, self.draw.choice(self.dtypes if self.chance(0.7) else _DTYPES))

    def bitcast(self, x):
        """Between integers of any widths, or through nibbles and their scales."""
        if x.dtype not in _INTEGERS:
            return None
        *outer, last = x.shape
        dtype = self.draw.choice((*_INTEGERS, *["i4", "u4", "f4e2m1"] * 3))
        old, new = DType[x.dtype].bits, DType[dtype].bits
        if new <= old:
            last = last.combined("*", Size.fixed(old // new))
        elif last.is_fixed and last.value % (new // old) == 0:
            last = Size.fixed(last.value * old // new)
        else:
            return None
        text = f'tf.bitcast({x}, "{dtype}")'
        if new > 4:
            return self.let(text, (*outer, last), dtype)
        if not last.is_fixed or self.chance(0.2):
            return self.let(
                f'tf.bitcast({text}, "i8")',
                (*outer, x.shape[-1].combined("*", Size.fixed(old // 8))),
                "i8",
            )
        group, wide = self.draw.choice((2, 3, 8, 16, 32)), self.draw.choice([*_EXACT_UP_TO])
        scales = self.input((*outer, Size.fixed(-(-last.value // group))), wide)
        text = f'tf.dequant({text}, {scales}, group={group}, dtype="{wide}") * 2'
        return self.let(text, (*outer, last), wide, 30 * _FOLDED)

    def scan(self, x):
        axis = self.axis(x)
        if self.chance(0.5):
            form, reverse = self.draw.choice(_SCANS[_kind(x.dtype)]), self.chance(0.3)
            return self.like(x, form.format(x, f"{axis}, {reverse}"))
        x, bound = self.summable(x, x.shape[axis].value)
        return self.let(f"tf.cumsum({x}, {axis})", x.shape, x.dtype, bound)

    def flip(self, x):
        return self.like(x, f"tf.flip({x}, {self.axis(x)})")

    def reduce(self, x, keeps=None):
        axes = sorted({self.axis(x) for _ in range(self.draw.choice((1, 1, 2)))})
        keeps = keeps or len(axes) == len(x.shape) or self.chance(0.5)
        shape = [ONE if a in axes else n for a, n in enumerate(x.shape) if keeps or a not in axes]
        kinds = ["sum", "sum", "amax", "amin", "any", "all"] + ["prod"] * (x.dtype in _INTEGERS)
        kind, bound = self.draw.choice(kinds), None
        if kind == "sum":
            x, bound = self.summable(x, elements([x.shape[axis] for axis in axes]))
        elif kind in ("amax", "amin"):
            x = self.number(x)
        dtype = "bool" if kind in ("any", "all") else x.dtype
        return self.let(f"tf.{kind}({x}, {axes}, {keeps})", shape, dtype, bound)

    def centre(self, x):
        return self.combine(x, self.converted(self.reduce(x, keeps=True), x.dtype))

    def combine(self, x, other):
        if x.dtype in _TINY:
            x, other = self.number(x), self.number(other)
        pair = [self.small(y, math.isqrt(_EXACT_UP_TO.get(x.dtype, 0))) for y in (x, other)]
        text = self.draw.choice(_BINARY[_kind(x.dtype)]).format(*self.draw.sample(pair, 2))
        return self.let(text, x.shape, x.dtype, math.prod(self.bounds[y.name] for y in pair))

    # Other steps.

    def partner(self, x, dtype):
        """A tensor that broadcasts to the shape of `x`."""
        shape = x.shape
        if self.chance(0.5):
            shape = [self.draw.choice((n, n, ONE)) for n in shape[self.axis(x) :]]
        return self.operand(shape, dtype)

    def binary(self, x):
        return self.combine(x, self.partner(x, x.dtype))

    def select(self, x):
        if x.dtype == "bool":
            dtype = self.draw.choice(self.dtypes)
            text = f"tf.where({x}, {self.partner(x, dtype)}, {self.partner(x, dtype)})"
            return self.let(text, x.shape, dtype)
        other = self.partner(x, x.dtype)
        test = f"{x} {self.draw.choice(('<', '<=', '==', '!=', '>', '>='))} {other}"
        if self.chance(0.4):
            return self.let(test, x.shape, "bool", _FOLDED)
        return self.like(x, f"tf.where({test}, {other}, {self.partner(x, x.dtype)})")

    def ramp(self, x):
        axis, dtype = self.axis(x), self.draw.choice(("i32", "i64"))
        shape = (x.shape[axis], *[ONE] * (len(x.shape) - 1 - axis))
        start, step = self.draw.choice(self.counters or ("0", "-5")), self.draw.choice((1, 3, -2))
        text = f'tf.arange(Tensor[({shape[0]},), "{dtype}"], {start}, {step})'
        ramp = self.let(f"{text}[:{', None' * (len(shape) - 1)}]", shape, dtype)
        return self.combine(x, self.converted(ramp, x.dtype))

    def noise(self, x):
        given = f"{x}.shape, {self.offset()}, {self.offset()}"
        if self.chance(0.5):
            drawn = self.let(f"tf.floor(tf.uniform({given}) * 4)", x.shape, "f32", _FOLDED)
        else:
            drawn = self.let(f'tf.cast(tf.random_bits({given}) >> 30, "i32")', x.shape, "i32")
        return self.combine(x, self.small_as(drawn, x))

    def einsum(self, x):
        x = self.small(self.converted(x, x.dtype if x.dtype in _INTEGERS else "f32"))
        sizes = dict(zip("abcde", x.shape, strict=False)) | {"z": self.size(5)}
        labels = "".join(sizes)
        other = self.draw.sample(labels, self.draw.randint(1, min(3, len(labels))))
        w = self.small(self.operand([sizes[label] for label in other], x.dtype))
        known = [*dict.fromkeys([*labels[:-1], *other])]
        kept = self.draw.sample(known, self.draw.randint(1, len(known)))
        text = f'tf.einsum("{labels[:-1]},{"".join(other)}->{"".join(kept)}", {x}, {w})'
        bound = elements([sizes[label] for label in known if label not in kept]) * _FOLDED**2
        return self.let(text, [sizes[label] for label in kept], x.dtype, bound)

    def rank(self, x):
        axis, x = self.axis(x), self.number(x)
        if (length := x.shape[axis].value) == 0:
            return None
        if self.chance(0.3):
            name = self.draw.choice(("argmax", "argmin"))
            text, size, dtype = f"tf.{name}({x}, {axis}, True)", ONE, "i64"
        elif self.chance(0.5):
            size, part = x.shape[axis], self.draw.randrange(2)
            text, dtype = (
                f"tf.sort({x}, {axis}, {self.chance(0.5)})[{part}]",
                (x.dtype, "i64")[part],
            )
        else:
            size = Size.fixed(min(length, self.draw.choice((1, 2, 3, 8, 20, 70))))
            part = self.draw.randrange(2)
            text = f"tf.topk({x}, {size}, {axis}, {self.chance(0.7)})[{part}]"
            dtype = (x.dtype, "i64")[part]
        return self.resized(x._replace(dtype=dtype), axis, size, text)

    def gather(self, x):
        axis, count = self.axis(x), self.size(40)
        if (size := x.shape[axis]).value == 0 or self.chance(0.2):
            index = self.input((count,), "i32", (-3, size.value + 3))
            text = f"tf.index_select({x}, {index}, {axis}, {self.filler(x)})"
        elif axis and x.shape[0].value and self.chance(0.4):
            first, second = (self.indices((count,), n) for n in (x.shape[0], size))
            shape = (count, *x.shape[1:axis], *x.shape[axis + 1 :])
            return self.let(f"{x}[{first}, {':, ' * (axis - 1)}{second}]", shape, x.dtype)
        elif self.chance(0.5):
            text = f"{x}[{':, ' * axis}{self.indices((count,), size)}]"
        else:
            index = self.indices((*x.shape[:axis], count, *x.shape[axis + 1 :]), size)
            text = f"tf.take_along_axis({x}, {index}, {axis})"
        found = self.resized(x, axis, count, text)
        return self.gather(found) if "[" in text and self.chance(0.7) else found

    def scatter(self, x):
        axis, count, name, bound = self.axis(x), self.size(8), "index_copy", None
        if x.shape[axis].value == 0:
            return None
        if self.chance(0.5):
            name, (x, bound) = "index_add", self.summable(x, count.value + 1)
        source = self.input((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype)
        index = self.indices((count,), x.shape[axis])
        text = f"tf.{name}({x}, {index}, {source}, {axis})"
        if self.chance(0.5):
            items = [f"slice(None, None, {self.draw.choice((1, 1, -1))})" for _ in x.shape]
            items[axis] = str(index)
            if axis + 1 < len(x.shape) and x.shape[axis + 1].value and self.chance(0.6):
                items[axis + 1] = str(self.indices((count,), x.shape[axis + 1]))
                source = self.input((*x.shape[:axis], count, *x.shape[axis + 2 :]), x.dtype)
            name = "add_at" if name == "index_add" else "set_at"
            text = f"tf.{name}({x}, ({', '.join(items)},), {source})"
        return self.let(text, x.shape, x.dtype, bound)

    def insert(self, x):
        """Moves a window within `x`, where the two places may overlap, or brings in a new one."""
        axis, length = self.axis(x), self.draw.choice((1, 2, 5, 16))
        if self.chance(0.6):
            start = f"max({self.offset()}, 0)"
            update = f"{x}[{':, ' * axis}{start} : {start} + {length}]"
        else:
            update = self.input([self.size(min(n.value, 17)) for n in x.shape], x.dtype)
        offset = self.offset()
        if not offset.isdigit() and (self.has_open_trips or "*" not in offset):  # it must fit
            offset = offset if "*" in offset else f"max({offset}, 0)"
            update = f"{update}[{':, ' * axis}: max({x}.shape[{axis}] - ({offset}), 0)]"
        offsets = [offset if at == axis else 0 for at in range(len(x.shape))]
        return self.like(x, f"tf.insert_slice({x}, {update}, {show(offsets)})")

    def restack(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        if size.is_fixed and size.value % 2 == 0 and size.value:
            half, text = Size.fixed(size.value // 2), f"tf.split({x}, {axis}, 2)"
            return self.combine(*(self.resized(x, axis, half, f"{text}[{at}]") for at in (1, 0)))
        shape = (*x.shape[:axis], Size.fixed(3), *x.shape[axis:])
        other = f"tf.broadcast_to({self.partner(x, x.dtype)}, {show(x.shape)})"
        return self.let(f"tf.stack([{x}, {other}, {x}], {axis})", shape, x.dtype)

    def matmul(self, x):
        x = self.small(self.number(x) if x.dtype in ("bool", "f4e2m1") else x)
        *outer, depth = x.shape
        columns = self.size(MOST_ELEMENTS // max(elements(outer), depth.value))
        w = self.small(self.operand((depth, columns), x.dtype))
        wider = "i64" if x.dtype[1:] == "64" else "i32"
        dtype = self.draw.choice((x.dtype, wider)) if x.dtype in _INTEGERS else "f32"
        text = f'tf.matmul({x}, {w}, out_dtype="{dtype}")'
        return self.let(text, (*outer, columns), dtype, depth.value * _FOLDED**2)

    def convolve(self, x):
        draw = self.draw
        shape = [*[ONE] * (4 - len(x.shape)), *x.shape]
        channels = shape[1].value
        if len(shape) > 4 or not all(n.is_fixed and n.value for n in shape[1:]) or channels > 65:
            return None
        stride, padding, dilation = (draw.choice(own) for own in ((1, 1, 2), (0, 1, 2), (1, 1, 2)))
        groups = draw.choice([n for n in (1, 1, 2, channels) if channels % n == 0])
        window, sides = [], []
        for side in (n.value + 2 * padding for n in shape[2:]):
            window.append(draw.choice([n for n in (1, 2, 3, 3, 5) if (n - 1) * dilation < side]))
            sides.append((side - (window[-1] - 1) * dilation - 1) // stride + 1)
        filters = groups * draw.choice((1, 2, 5, 8) if groups < 3 else (1, 2))
        x = self.small(self.converted(x, "f32"))
        w = self.input([*map(Size.fixed, (filters, channels // groups, *window))], "f32")
        bias = self.input((Size.fixed(filters),), "f32") if self.chance(0.5) else None
        image = f"tf.reshape({x}, {show(shape)})"
        dtype = "f16" if padding == 1 else "f32"  # a sum is exact until it is rounded, once
        operands = ", ".join(f'tf.cast({y}, "{dtype}")' if y else "None" for y in (image, w, bias))
        text = f'tf.cast(tf.conv2d({operands}, {stride}, {padding}, {dilation}, {groups}), "f32")'
        result = (shape[0], *map(Size.fixed, (filters, *sides)))
        return self.let(text, result, "f32", (channels * 25 + 1) * _FOLDED**2)

    # Control flow. A variable that is assigned again always holds small values.

    def variable(self, x):
        small = self.small(x)
        return self.like(small, f"{small}")

    def update(self, variable):
        """Some steps from `variable`, and their result brought back to its type."""
        y = self.steps(variable, self.draw.randint(1, 2))
        if len(y.shape) != len(variable.shape):
            y, bound = self.summable(y, elements(y.shape))
            y = self.let(f"tf.sum({y})", (), y.dtype, bound)
            return self.small_as(
                self.combine(variable, self.converted(y, variable.dtype)), variable
            )
        y = self.small_as(y, variable)
        if y.shape == variable.shape:
            return y
        corner = f"{y}[{', '.join(f':{n}' for n in variable.shape)}]"
        return self.like(variable, f"tf.insert_slice({variable}, {corner}, {(0,) * len(y.shape)})")

    def small_as(self, x, other):
        return self.small(self.converted(x, other.dtype))

    def loop(self, x):
        first, counter = self.variable(x), f"i{len(self.lines)}"
        second = self.variable(self.operand(x.shape, x.dtype)) if self.chance(0.5) else None
        trips = self.draw.choice(("0", "1", "2", "3", "3", None)) or self.offset()
        self.has_open_trips |= not trips.isdigit()
        with self.under(f"for {counter} in range({trips}):", counter):
            self.values += [first, second] if second else [first]
            new = self.update(first)
            if second:
                values = self.draw.choice(
                    ((second, new), (new, first), (new, new), (second, first))
                )
                self.line("{}, {} = {}, {}".format(first, second, *values))
            else:
                self.line(f"{first} = {new}")
            if self.chance(0.25):
                self.has_open_trips = True
                self.line(f"if tf.any({self.number(first)} == {counter}): break")
        self.values += [second] if second else []
        return first

    def branch(self, x):
        variable = self.variable(x)
        test = f"{self.offset()} > 1" if self.chance(0.6) else f"tf.all({self.number(x)} != 2)"
        for header in (f"if {test}:", "else:")[: self.draw.randint(1, 2)]:
            with self.under(header):
                self.line(f"{variable} = {self.update(variable)}")
        return variable

    def tiled(self, x):
        """Rewrites `x` window by window. A trip may read what the one before it wrote."""
        variable, axis, window = self.variable(x), self.axis(x), f"t{len(self.lines)}"
        step = max(self.draw.choice((2, 3, 8, 16, 48)), x.shape[axis].value // 12)
        index = f"{':, ' * axis}{window}"
        with self.under(f"for {window} in tile({x.shape[axis]}, {step}):"):
            shift = self.draw.choice(("", "", " - 1", " + 2"))
            read = f"{self.draw.choice((x, variable))}[{index}{shift}]"
            part = self.resized(x, axis, Size.fixed(step), read)
            for _ in range(self.draw.randint(1, 3)):
                flips = (self.flip,) * (shift != " - 1")
                steps = (self.unary, self.cast, self.scan, *flips, self.centre)
                part = self.draw.choice(steps)(part)
            offsets = [window if at == axis else 0 for at in range(len(x.shape))]
            update = self.small_as(part, variable)
            self.line(
                f"{variable}[{index}{shift}] = {update}"  # what lost its start must keep its place
                if shift == " - 1"
                else f"{variable} = tf.insert_slice({variable}, {update}, {show(offsets)})"
            )
        return variable
