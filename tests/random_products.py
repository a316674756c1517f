"""Seeded random matmuls of fixed sizes, with prologues, siblings and epilogues.

All values are small whole numbers, so results are exact.
"""

import random
import re
from pathlib import Path

import numpy as np

import tilewright as tw

_SIZES = (1, 1, 2, 3, 4, 6, 7, 8, 12, 13, 16, 24, 33, 64, 70, 130)
_DEPTHS = (1, 2, 8, 9, 32, 48, 100, 288, 600)
_LONG_PRIME = 4099
_TEMPLATE = """
from tilewright import Tensor, func, tf


@func
def main({parameters}):
    {body}
"""


def _write(rng):
    """The shape and dtype of each parameter, and lines that serve as NumPy too."""
    m, n, k = rng.choice(_SIZES), rng.choice(_SIZES), rng.choice(_DEPTHS)
    k = _LONG_PRIME if k == 100 and m * n <= 256 else k
    total, dtypes = rng.choice([("f32", ("f32", "f32", "bf16", "i8")), ("i32", ("i8", "i32"))])
    batches = rng.choice([((), ()), ((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2,), (2,))])
    tensors = {}

    def tensor(*shape):
        name, is_turned = f"x{len(tensors)}", rng.random() < 0.4
        stored = (*shape[:-2], shape[-1], shape[-2]) if is_turned else shape
        tensors[name] = stored, rng.choice(dtypes)
        order = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
        wide = f'tf.cast({name}, "{total}")'
        return f"tf.transpose({wide}, {order})" if is_turned else wide

    def operand(batch, rows, columns):
        x, form = tensor(*batch, rows, columns), rng.randrange(6)
        group = rng.choice([g for g in (1, 2, 3, 8, 16, 32) if rows % g == 0])
        if form == 0:
            return f"({x} * tf.repeat_interleave({tensor(rows // group, columns)}, {group}, 0))"
        if form == 1:
            return f"({x} + {tensor(*rng.choice([(1, columns), (rows, 1), (rows, columns)]))})"
        return x

    lines = [f"a = {operand(batches[0], m, k)}", f"b = {operand(batches[1], k, n)}", "y = a @ b"]
    lines += rng.choice(
        [
            lambda: [],
            lambda: [f"y = tf.maximum(y, a @ {operand(batches[1], k, n)})"],
            lambda: [f"y = y - {operand(batches[0], m, k)} @ b"],
            lambda: [f"y = tf.abs(y + {tensor(m, n)})"],
        ]
    )()
    rank = 2 + max(map(len, batches))
    turned = f"tf.transpose(y, {(*range(rank - 2), rank - 1, rank - 2)})"
    result, half = rng.choice(["y", "y", turned]), n // 2
    if n % 2 == 0:
        halves = f"y[..., :{half}] - tf.abs(y[..., {half}:])", "y[..., 1::2] - y[..., ::2]"
        flat = f"tf.abs(tf.reshape(y, (-1, 2, {half})))"
        lines += [f"y = {rng.choice(['y', 'y', *halves])}"]
        result = flat if lines[-1] == "y = y" and rng.random() < 0.3 else result
    return tensors, [*lines, f"result = {result}"]


def _write_quantized(rng):
    """Likewise, for a weight whose codes are fields of wider integers."""
    m, n = rng.choice((1, 1, 2, 3, 7, 13)), rng.choice((1, 5, 8, 16, 24, 70))
    k, total = rng.choice((32, 48, 96, 128, 320, 512)), rng.choice(["f32", "f32", "i32"])
    experts, tensors = rng.choice([(), (), (3,)]), {}

    def tensor(dtype, *shape, stem="x"):
        tensors[name := f"{stem}{len(tensors)}"] = shape, dtype
        return name

    def stored(dtype, *shape, stem="x"):
        """It may be transposed in memory, and be one of a stack."""
        order = [*range(len(experts) + 2)]
        if is_turned:
            order[-2:], shape = order[:-3:-1], shape[::-1]
        picked = f"[{chosen}]" if experts else ""
        return f"tf.transpose({tensor(dtype, *experts, *shape, stem=stem)}{picked}, {order})"

    def factor(rows, make):
        group = rng.choice([g for g in (8, 16, 32, 64, 128, k, k) if k % g == 0])
        wide = f'tf.cast({make(rng.choice(["i8", total]), rows, k // group)}, "{total}")'
        return f"tf.repeat_interleave({wide}, {group}, -1)"

    def weight():
        dtype, size = rng.choice([("u8", 8), ("u8", 8), ("i8", 8), ("u16", 16), ("i32", 32)])
        width = rng.choice([w for w in (1, 2, 4, 4, 4, 8) if size // w <= 8])
        bits, count = rng.choice([width, width, max(1, width - 1)]), size // width
        is_across = n % count == 0 and rng.random() < 0.2
        rows, words = (n // count, k) if is_across else (n, k // count)
        run = k if is_across else rng.choice([r for r in (1, 1, 4, 16, words) if words % r == 0])
        flat = stored(dtype, rows, words, stem="w")
        w = f"tf.reshape({flat}, {(*batch, rows, -1, 1, run)})"
        fields = [f"({w} >> {at * width} & {min((1 << bits) - 1, 127)})" for at in range(count)]
        shifts = f'tf.cast(tf.arange({count}) * {width}, "{dtype}")[:, None]'
        mask = (1 << bits) - 1 if dtype != "i8" else 15
        codes = rng.choice([f"tf.concat([{', '.join(fields)}], -2)", f"({w} >> {shifts} & {mask})"])
        if run == words and not is_across and count <= 4:
            codes = f"tf.concat([{', '.join(x.replace(w, flat) for x in fields)}], -1)"
        value = f"tf.reshape({codes}, {(*batch, n, k)})"
        if bits <= 4 and rng.random() < 0.15:
            value = f'{tensor("i8", 16)}[tf.cast({value}, "i32")]'
        value = f'tf.cast({value}, "{total}")'
        for sign in rng.choice(["", "-*", "-*", "*", "*+", "+*-", "**"]):
            value = f"({value} {sign} {rng.choice([2, factor(n, stored), factor(n, stored)])})"
        return value

    x = tensor(rng.choice([total, "i8", "i8"]), m, k)
    a = f'tf.cast({x}, "{total}")' + rng.choice(["", f" * {factor(m, tensor)}"])
    chosen, batch = f"{tensor('i32', 2)} % 3" if experts else "", (2,) * len(experts)
    is_turned, turn = rng.random() < 0.3, (*range(len(batch)), len(batch) + 1, len(batch))
    products = [f"a @ tf.transpose({weight()}, {turn})" for _ in range(rng.choice([1, 1, 2]))]
    result = rng.choice([" - ".join(products)] * 3 + [f"{weight()} @ tf.transpose(a, (1, 0))"])
    lines = [f"a = {a}", f"result = {result}"]
    used = re.findall(r"\w+", " ".join(lines))
    return {name: type for name, type in tensors.items() if name in used}, lines


class _InNumpy:
    transpose, repeat_interleave = map(staticmethod, (np.transpose, np.repeat))
    maximum, abs = np.maximum, np.abs
    reshape, concat, arange = map(staticmethod, (np.reshape, np.concatenate, np.arange))
    cast = staticmethod(lambda x, dtype: x.astype(np.float64 if dtype == "f32" else np.int64))


def random_product(seed, directory, is_quantized=False):
    """The program, its arguments by name, and the result that NumPy finds."""
    tensors, lines = (_write_quantized if is_quantized else _write)(random.Random(seed))
    parameters = ", ".join(f"{name}: Tensor{[*type]}" for name, type in tensors.items())
    body = "\n    ".join([*lines, "return result"])
    path = Path(directory) / f"product_{seed}.py"
    path.write_text(_TEMPLATE.format(parameters=parameters, body=body))
    values = np.random.default_rng(seed)
    arrays = {
        name: values.integers(-3, 4, shape).astype(tw.DType.from_name(dtype).numpy)
        for name, (shape, dtype) in tensors.items()
    }
    for name in (name for name in arrays if name.startswith("w")):  # every bit of a word counts
        arrays[name] = values.integers(0, 1 << 32, arrays[name].shape).astype(arrays[name].dtype)
    twin = {"tf": _InNumpy, **arrays}
    exec("\n".join(lines), twin)
    return tw.load(path), arrays, twin["result"]
