"""Seeded random programs: nests of loops, calls, meshes and branches over f32 matrices.

Each comes with a twin in plain NumPy. Every result passes through `tanh` or an average, so
rounding errors stay small however deep the nest, and any finite inputs will do.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tilewright.loader import load

_PRELUDE = """\
from tilewright import ConstTensor, DimVar, Mesh, Tensor, Topology, func, module, tf, tile

N = DimVar("n", 1, 64)
R = DimVar("r", 0, 64)
W = {width}


@module(entry="main", topologies=(Topology("cta", 6), Topology("thread", 4)))
class Random:
"""
_SHARED = 'w: ConstTensor[(W, W), "f32"], signs: Tensor[(4,), "f32"]'


def random_program(seed: int, directory: Path):
    """A module written to `directory`, and sizes for its dimensions."""
    writer = _Writer(seed)
    path = Path(directory) / f"random_{seed}.py"
    path.write_text(writer.program())
    return load(path), {"n": writer.rows}


def random_reference(seed: int) -> Callable[..., tuple[np.ndarray, ...]]:
    """What that module computes, in NumPy. It takes the same arrays, and gives a tuple."""
    writer = _Writer(seed)
    names = {"np": np, "W": writer.width, "tile": _tile, "put": _put, "softmax": _softmax}
    exec(writer.twin(), names)
    return lambda *arrays: names["main"](*(np.asarray(a, np.float64) for a in arrays))


def _tile(stop, step):
    return [slice(start, min(start + step, stop)) for start in range(0, stop, step)]


def _put(array, index, value):
    result = array.copy()
    result[index] = value
    return result


def _softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class _Place:
    """Where a statement goes."""

    names: tuple[str, ...]
    """Variables of one shape, (rows, W), any of which it may read or assign."""
    depth: int
    counters: tuple[str, ...] = ()
    meshes: tuple[str, ...] = ()
    """`placed`, `threads` or `coordinates`, for each mesh around it."""


@dataclass
class _Text:
    program: list[str] = field(default_factory=list)
    twin: list[str] = field(default_factory=list)
    indent: int = 0


class _Writer:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.width = self.random.choice([3, 4, 8, 10, 17])
        self.rows = self.random.choice([1, 2, 5, 7, 8, 12, 13, 19, 24])
        self.serial = 0
        self.functions: list[_Text] = []
        self.text = _Text()
        matrix = 'Tensor[(N, W), "f32"]'
        with self.function("main", f"x: {matrix}, y: {matrix}", "x, y"):
            self.block(_Place(("x", "y"), 0), self.random.randint(2, 4))
            self.line("return x, y")

    def program(self) -> str:
        lines = [f"    {line}".rstrip() for text in self.functions for line in (*text.program, "")]
        return _PRELUDE.format(width=self.width) + "\n".join(lines)

    def twin(self) -> str:
        return "\n".join(line for text in self.functions for line in text.twin)

    def fresh(self, stem: str) -> str:
        self.serial += 1
        return f"{stem}{self.serial}"

    def line(self, program: str, twin: str | None = None) -> None:
        margin = "    " * self.text.indent
        self.text.program.append(margin + program)
        self.text.twin.append(margin + (program.replace("tf.", "np.") if twin is None else twin))

    @contextmanager
    def under(self, program: str, twin: str | None = None) -> Iterator[None]:
        self.line(program, twin)
        self.text.indent += 1
        yield
        self.text.indent -= 1

    @contextmanager
    def function(self, name: str, typed: str, plain: str) -> Iterator[None]:
        outer, self.text = self.text, _Text()
        self.line("@func", "")
        with self.under(f"def {name}({typed}, {_SHARED}):", f"def {name}({plain}, w, signs):"):
            yield
        self.functions.append(self.text)
        self.text = outer

    def block(self, place: _Place, count: int | None = None) -> None:
        simple = [self.elementwise, self.product, self.reduction, self.rearrangement]
        nests = [self.counted, self.tiled, self.tiled, self.branch, self.call, self.accumulation]
        nests.append(self.jumping)
        if "coordinates" not in place.meshes:
            nests.append(self.placed)
        if not place.meshes:
            nests += [self.coordinates, self.split_state]
        for _ in range(count or self.random.randint(1, 2)):
            is_nest = self.random.random() < (0.85, 0.6, 0.35, 0)[place.depth]
            target, a, b = (self.random.choice(place.names) for _ in range(3))
            inside = replace(place, depth=place.depth + 1)
            self.random.choice(nests if is_nest else simple)(inside, target, a, b)

    def pick(self, target: str, *forms: str | tuple[str, str]) -> None:
        form = self.random.choice(forms)
        texts = (form,) if isinstance(form, str) else form
        self.line(*(f"{target} = {text}" for text in texts))

    def store(self, target: str, start: str, index: str, value: str) -> None:
        spellings = [
            f"{target}[{index}] = {value}",
            f"{target} = tf.insert_slice({target}, {value}, ({start}, 0))",
        ]
        self.line(
            self.random.choice(spellings), f"{target} = put({target}, np.s_[{index}], {value})"
        )

    def elementwise(self, place: _Place, target: str, a: str, b: str) -> None:
        counter = self.random.choice(place.counters or ("1",))
        self.pick(
            target,
            f"tf.tanh({a} + {b} * 0.25)",
            f"({a} + tf.tanh({b})) / 2",
            f"tf.tanh(tf.maximum({a}, {b}) - 0.5)",
            f"tf.tanh({a}) * tf.exp(-tf.abs({b}))",
            f"tf.tanh({a} - {counter} * 0.125)",
            f"tf.tanh(tf.where({a} > 0, {a}, {a} * 0.5) + w[1] * 0.25)",
        )

    def product(self, place: _Place, target: str, a: str, b: str) -> None:
        self.pick(
            target,
            f"tf.tanh({a} @ w / W)",
            (f'tf.tanh(tf.matmul({a}, w, b_layout="NK") / W)', f"np.tanh({a} @ w.T / W)"),
            f"tf.tanh(tf.tanh({a} @ {b}.T / W) @ {a} / 32)",
        )

    def reduction(self, place: _Place, target: str, a: str, b: str) -> None:
        axis = self.random.randint(0, 1)
        kind, twin = self.random.choice(
            [
                ("sum", f"{b}.sum({axis}, keepdims=True)"),
                ("mean", f"{b}.sum({axis}, keepdims=True) / max({b}.shape[{axis}], 1)"),
                ("max", f"{b}.max({axis}, keepdims=True, initial=-np.inf)"),
            ]
        )
        reduced = f'tf.reduce({b}, ({axis},), kind="{kind}")'
        rms = f"{a} / np.sqrt(({a} ** 2).mean(1, keepdims=True) + 1) * w[0]"
        self.pick(
            target,
            *[(f"tf.tanh({a} - {reduced} * 0.125)", f"np.tanh({a} - {twin} * 0.125)")] * 3,
            (f"tf.softmax({a}, axis=1)", f"softmax({a})"),
            (f"tf.tanh(tf.rms_norm({a}, w[0], eps=1.0))", f"np.tanh({rms})"),
        )

    def rearrangement(self, place: _Place, target: str, a: str, b: str) -> None:
        joined = f"([{a}[:, 2:], {b}[:, :2]], axis=1)"
        form = self.random.randrange(4)
        if form == 0:
            self.store(target, "1", "1:", f"{a}[:-1]")
        elif form == 1:
            self.line(
                f"{target}[:, 0] = {a}[:, -1]", f"{target} = put({target}, np.s_[:, 0], {a}[:, -1])"
            )
        else:
            self.pick(
                target,
                f"({a}[:, ::-1] + {b}) / 2",
                (f"tf.concat{joined}", f"np.concatenate{joined}"),
            )

    def counted(self, place: _Place, target: str, a: str, b: str) -> None:
        counter = self.fresh("i")
        outer = self.random.choice(place.counters or ("2",))
        bounds = ["2", "3", "1, 6, 2", "2, 0, -1", "0", f"{outer} % 3", f"{a}.shape[0] % 3"]
        with self.under(f"for {counter} in range({self.random.choice(bounds)}):"):
            self.block(replace(place, counters=(*place.counters, counter)))

    def jumping(self, place: _Place, target: str, a: str, b: str) -> None:
        """A `while`, or a `for` that may leave a trip early."""
        counter, form = self.fresh("i"), self.random.randrange(4)
        sign = f"signs[({counter} + {self.random.randrange(4)}) % 4] > 0"
        headers = [f"while {counter} < 3:", f"while {counter} < 3 and {sign}:"]
        headers += [f"while {counter} * {counter} < 5:", f"for {counter} in range(3):"]
        if form < 3:
            self.line(f"{counter} = {a}.shape[1] % 2")
        with self.under(headers[form]):
            if form < 3:
                self.line(f"{counter} += 1")
            self.block(place, 1)
            with self.under(f"if {self.random.choice([sign, f'{counter} == 1'])}:"):
                self.line(self.random.choice(["break", "continue"]))
            self.elementwise(replace(place, counters=(counter,)), target, a, b)

    def part(self, place: _Place, a: str, b: str, index: str) -> str:
        """Works on some rows of `a` and `b`, and names the result."""
        names = self.fresh("p"), self.fresh("q")
        self.line(f"{names[0]}, {names[1]} = {a}[{index}], {b}[{index}]")
        self.block(replace(place, names=names))
        self.line(f"{names[0]} = ({names[0]} + {names[1]}) / 2")
        return names[0]

    def tiled(self, place: _Place, target: str, a: str, b: str) -> None:
        window, step = self.fresh("t"), self.random.choice([2, 3, 4, 5, 8])
        with self.under(f"for {window} in tile({a}.shape[0], {step}):"):
            self.store(target, window, window, self.part(place, a, b, window))

    def accumulation(self, place: _Place, target: str, a: str, b: str) -> None:
        total, window = self.fresh("total"), self.fresh("t")
        step, form = self.random.choice([2, 3, 4]), self.random.randrange(3)
        if form == 0:
            self.line(f"{total} = tf.zeros_like({a})")
            with self.under(f"for {window} in tile(W, {step}):"):
                self.line(f"{total} += {a}[:, {window}] @ w[{window}, :]")
            self.line(f"{target} = tf.tanh({total} / W)")
            return
        self.line(f"{total} = tf.zeros(({step if form == 1 else 1}, W))")
        with self.under(f"for {window} in tile({a}.shape[0], {step}):"):
            rows = self.part(place, a, b, window)
            if form == 1:  # the last tile updates only some rows of the total
                self.line(f"{total} += {rows}", f"{total}[: len({rows})] += {rows}")
            else:
                self.line(f"{total} = {total} + tf.sum({rows}, 0)")
        self.line(f"{target} = tf.tanh({b} + tf.sum({total}, 0) / 16)")

    def branch(self, place: _Place, target: str, a: str, b: str) -> None:
        counter = self.random.choice(place.counters or (f"{a}.shape[0]",))
        sign = f"signs[{self.random.randrange(4)}] > 0"
        tests = [sign, f"{counter} % 2 == 0", f"{a}.shape[0] > 3", f"{counter} > 0 and {sign}"]
        with self.under(f"if {self.random.choice(tests)}:"):
            self.block(place)
        if self.random.random() < 0.5:
            with self.under("else:"):
                self.block(place)

    def call(self, place: _Place, target: str, a: str, b: str) -> None:
        name, matrix = self.fresh("step"), 'Tensor[(R, W), "f32"]'
        with self.function(name, f"u: {matrix}, v: {matrix}", "u, v"):
            self.block(replace(place, names=("u", "v"), counters=()))
            self.line("return (u + v) / 2")
        for _ in range(self.random.randint(1, 2)):
            self.line(f"{target} = {name}({a}, {b}, w, signs)")

    def placed(self, place: _Place, target: str, a: str, b: str) -> None:
        mesh, names = self.fresh("g"), (self.fresh("p"), self.fresh("q"))
        kind = "threads" if place.meshes and self.random.random() < 0.6 else "placed"
        level, layout = (
            ("thread", self.random.choice([(4, 1), (2, 2)]))
            if kind == "threads"
            else ("cta", self.random.choice([(6, 1), (2, 3), (3, 2)]))
        )
        rows = f"{a}.shape[0]"
        placement = self.random.choice(
            [
                f"{rows} @ {mesh}.a, W",
                f"{rows} @ {mesh}.a, W @ {mesh}.b",
                f"{rows} @ ({mesh}.a, {mesh}.b), W",
            ]
        )
        storage = "rmem" if kind == "threads" else self.random.choice(["smem", "gmem"])
        header = f'with Mesh(("{level}",), layout={layout}, names=("a", "b")) as {mesh}:'
        with self.under(header, "if True:"):
            for name, source in zip(names, (a, b), strict=True):
                moved = f'tf.reshard({source}, ({placement}), "{storage}")'
                self.line(f"{name} = {moved}", f"{name} = {source}")
            self.block(replace(place, names=names, meshes=(*place.meshes, kind)))
            mean = f"({names[0]} + {names[1]}) / 2"
            self.line(f'{target} = tf.reshard({mean}, ({rows}, W), "gmem")', f"{target} = {mean}")

    @contextmanager
    def units(self, count: int) -> Iterator[tuple[str, str]]:
        """A mesh of one axis, which the twin loops over. Gives the coordinate and the axis."""
        mesh, unit = self.fresh("g"), self.fresh("unit")
        header = f'with Mesh(("cta",), layout=({count},), names=("unit",)) as {mesh}:'
        with self.under(header, f"for {unit} in range({count}):"):
            self.line(f"{unit} = {mesh}.unit", "pass")
            yield unit, f"{mesh}.unit"

    def coordinates(self, place: _Place, target: str, a: str, b: str) -> None:
        count, step = self.random.choice([2, 3, 6]), self.random.choice([1, 2, 4])
        first, sweep, rows = self.fresh("first"), self.fresh("sweep"), f"{a}.shape[0]"
        index = f"{first} : {first} + {step}"
        with self.units(count) as (unit, _):
            inside = replace(place, counters=(*place.counters, unit), meshes=("coordinates",))
            is_persistent = self.random.random() < 0.5
            with self.under(
                f"for {first} in range({unit} * {step}, {rows}, {count * step}):"
                if is_persistent
                else f"for {sweep} in range(0, {rows}, {count * step}):"
            ):
                if not is_persistent:
                    self.line(f"{first} = {sweep} + {unit} * {step}")
                self.store(target, first, index, self.part(inside, a, b, index))

    def split_state(self, place: _Place, target: str, a: str, b: str) -> None:
        """Each unit sums its own rows into its row of a split tensor."""
        count, step = self.random.choice([2, 3]), self.random.choice([2, 3])
        state, first, sweep = self.fresh("state"), self.fresh("first"), self.fresh("sweep")
        self.line(f"{state} = tf.zeros(({count}, W))")
        with self.units(count) as (unit, axis):
            self.line(f'{state} = tf.reshard({state}, ({count} @ {axis}, W), "smem")', "pass")
            with self.under(f"for {sweep} in range(0, {a}.shape[0], {count * step}):"):
                self.line(f"{first} = {sweep} + {unit} * {step}")
                inside = replace(place, meshes=("coordinates",))
                total = f"tf.sum({self.part(inside, a, b, f'{first} : {first} + {step}')}, 0)"
                twin = f"{state}[{unit}] = {state}[{unit}] / 2 + {total.replace('tf.', 'np.')}"
                self.line(f"{state} = {state} / 2 + {total}", twin)
            self.line(f'{state} = tf.reshard({state}, ({count}, W), "gmem")', "pass")
        self.line(f"{target} = tf.tanh({b} + ({state}[0] - {state}[-1] / 2) / 8)")
