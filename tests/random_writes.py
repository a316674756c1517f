"""Seeded random programs in which the units of a mesh write into tensors at their coordinates.

A tensor so comes to be shared along some axes and to differ along others, and is read again, in
loops and branches. Values are small whole numbers, so any order of summing gives the same bits.
"""

import random
from pathlib import Path

import numpy as np

from tilewright.loader import load

_SIDE = 5


def random_writes(seed, directory):
    """The program and its arguments."""
    writer = _Writer(seed)
    path = Path(directory) / f"writes_{seed}.py"
    path.write_text(writer.program())
    arrays = np.random.default_rng(seed).integers(-3, 4, (2, *writer.shape)).astype(np.float32)
    return load(path), [array.copy() for array in arrays]


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.shape = (_SIDE, _SIDE, self.pick([1, 4, 7]))
        self.sizes = tuple(self.pick([1, 2, 2, 3, 3]) for _ in range(self.pick([1, 2, 2, 2, 3])))
        self.axes = [f"m.{name}" for name in "abc"[: len(self.sizes)]]
        self.tensors = [f"t{at}" for at in range(self.random.randint(1, 3))]
        self.trips = []

    def program(self):
        type = f'Tensor[{self.shape}, "f32"]'
        levels = self.pick([("cta",), ("cta", "thread")][: 1 + (len(self.sizes) == 2)])
        names, places = tuple(axis[2:] for axis in self.axes), ", ".join(self.axes)
        outputs = {name: f"{name}_out" for name in self.tensors}
        whole = f'Tensor[{self.sizes + self.shape}, "f32"]'
        blanks = [f"tf.empty({whole})", f"tf.full({whole}, 1)", f"tf.full({whole}, 7)"]
        inside = [f"{name} = {self.start(type)}" for name in self.tensors]
        inside += self.block(2)
        inside += [f"{out}[{places}] = {name}" for name, out in outputs.items()]
        return "\n".join([
            "from tilewright import Mesh, Tensor, func, tf",
            "@func",
            f"def main(x: {type}, y: {type}):",
            *(f"    {out} = {self.pick(blanks)}" for out in outputs.values()),
            f"    with Mesh({levels}, {self.sizes}, {names}) as m:",
            *(f"        {line}" for line in inside),
            f"    return {', '.join(outputs.values())},\n",
        ])  # fmt: skip

    def start(self, type):
        filled = f"tf.full({type}, {self.pick([0, 1])})"
        return self.pick([filled, filled, "x", "x * y", f"y + x[{self.pick(self.axes)}]"])

    def block(self, depth):
        kinds = [self.write] * 5 + [self.update] + [self.loop, self.branch] * (depth > 0)
        return [line for _ in range(self.random.randint(1, 3)) for line in self.pick(kinds)(depth)]

    def indices(self, count):
        """No coordinate is used twice, so the windows of two units never partly overlap."""
        free = self.random.sample([*self.axes, *self.axes[:1], "0", "1"], count)
        free = ["2" if axis in free[:at] else axis for at, axis in enumerate(free)]
        return [f"{axis} + {self.pick([0, 0, 1, 2, *self.trips])}" for axis in free]

    def value(self, count):
        """One that fits a window of `count` indices."""
        source = self.pick([*self.tensors, "x", "y"])
        if count and self.random.random() < 0.25:
            return f"tf.sum({source}, {tuple(range(count))})"
        return f"{source}[{', '.join(self.indices(count)) or ':'}]"

    def mixed(self, count):
        first = self.value(count)
        return self.pick([first, f"tf.clamp({first} - {self.value(count)}, -9, 9)"])

    def write(self, depth):
        count = self.pick([1, 2])
        return [
            f"{self.pick(self.tensors)}[{', '.join(self.indices(count))}] = {self.mixed(count)}"
        ]

    def update(self, depth):
        return [f"{self.pick(self.tensors)} = {self.mixed(0)}"]

    def loop(self, depth):
        self.trips.append(f"i{depth}")
        body = self.block(depth - 1)
        return [f"for {self.trips.pop()} in range({self.pick([2, 3])}):", *_indented(body)]

    def branch(self, depth):
        """At most one unit along an axis takes it, so no two write one place."""
        test = f"{self.pick([*self.axes, *self.trips])} == {self.pick([0, 1])}"
        return [f"if {test}:", *_indented(self.block(depth - 1))]


def _indented(lines):
    return [f"    {line}" for line in lines]
