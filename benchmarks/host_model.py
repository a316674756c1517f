"""The error of `predicted_ns` on this CPU, against kernels that Tilewright compiles.

It calibrates the machine, without touching the stored calibration. Then it times each kind of
kernel at sizes drawn from `--seed`, from a few microseconds to far beyond the caches.
"""

import argparse
import functools
import math
import random
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from timing import duration, machine, print_header, print_row

import tilewright as tw
from tilewright.calibration.measure import calibrate
from tilewright.calibration.timing import settle
from tilewright.target import load_target

DTYPES = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "f16": np.float16, "i32": np.int32}
SWEEPS = (
    ("x * y", "f32"),
    ("x - row", "f32"),
    ("tf.maximum(x, y)", "i32"),
    ("x + y", "bf16"),
    ("tf.relu(x)", "f32"),
    ("x / y", "f32"),
    ('tf.cast(x, "f16")', "f32"),
    ("tf.log(x)", "f32"),
    ("tf.tanh(x)", "f32"),
    ("tf.silu(x)", "f32"),
    ("tf.gelu(x)", "bf16"),
    ('tf.reduce(x, (1,), True, "max")', "f32"),
    ('tf.reduce(x, (0,), True, "mean")', "f32"),
    ("tf.softmax(x, axis=-1)", "f32"),
    ("tf.rms_norm(x, row)", "f32"),
    ("tf.layer_norm(x, row, row)", "f32"),
    ("tf.concat([x, y], 1)", "f32"),
    ("tf.transpose(x, (1, 0))", "f32"),
)
FUSED = ("tf.silu(x) * y", "tf.relu(x + row)", "tf.rms_norm(x + y, row)")
"""Each compiles to one kernel, but is priced as written, op by op."""
ELEMENTS = ((1 << 12, 1 << 17), (1 << 17, 1 << 21), (1 << 21, 1 << 24))
PRODUCTS = (
    ("f32", (1, 1), (24, 128), (24, 128), (24, 128)),
    ("f32", (1, 1), (128, 512), (128, 512), (128, 512)),
    ("f32", (1, 1), (512, 1500), (512, 1500), (512, 1500)),
    ("f32", (1, 1), (1, 1), (512, 4096), (512, 4096)),
    ("f32", (1, 1), (4, 32), (512, 4096), (512, 4096)),
    ("f32", (4, 32), (32, 256), (32, 256), (32, 128)),
    ("bf16", (1, 1), (128, 1024), (128, 1024), (128, 1024)),
)
"""A dtype, then the ranges of the batch, M, N and K."""


class Case(NamedTuple):
    expression: str
    dtype: str
    shapes: dict[str, tuple[int, ...]]

    def __str__(self) -> str:
        shapes = dict.fromkeys(" × ".join(map(str, shape)) for shape in self.shapes.values())
        return f"`{self.expression}`, {self.dtype} {', '.join(shapes)}"


def cases(seed: int) -> Iterator[Case]:
    draw = random.Random(seed)

    def between(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    for expression, dtype in (*SWEEPS, *((fused, "f32") for fused in FUSED)):
        for elements in ELEMENTS:
            columns = between(128, 4096)
            shape = (max(2, between(*elements) // columns), columns)
            shapes = {"x": shape, "y": shape, "row": shape[1:]}
            used = compile(expression, "", "eval").co_names
            yield Case(expression, dtype, {name: shapes[name] for name in shapes if name in used})
    for dtype, *ranges in PRODUCTS * 2:
        batch, m, n, k = (between(*limits) for limits in ranges)
        outer = (batch,) if batch > 1 else ()
        yield Case("x @ y", dtype, {"x": (*outer, m, k), "y": (*outer, k, n)})


def load(case: Case, path: Path) -> object:
    typed = (f'{name}: Tensor[{shape}, "{case.dtype}"]' for name, shape in case.shapes.items())
    header = f"from tilewright import Tensor, func, tf\n@func\ndef kernel({', '.join(typed)}):"
    path.write_text(f"{header}\n    return {case.expression}\n")
    return tw.load(path)


def repeatable(case: Case, program: object) -> Callable[[], object]:
    rng, compiled = np.random.default_rng(0), tw.compile(program)
    arrays = [
        (rng.random(shape, np.float32) + 0.5).astype(DTYPES[case.dtype])
        for shape in case.shapes.values()
    ]
    return functools.partial(compiled, *arrays, out=compiled(*arrays))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", help="`cpu` or a file, instead of a fresh calibration")
    args = parser.parse_args()
    chosen = list(cases(args.seed))
    with tempfile.TemporaryDirectory() as folder:
        programs = [load(case, Path(folder, f"case{at}.py")) for at, case in enumerate(chosen)]
        calls = [*map(repeatable, chosen, programs)]
        target = load_target(args.target) if args.target else calibrate()
        analyses = [tw.analyze(program, target=target) for program in programs]
    measured = settle(calls)
    print(f"{machine(target.units)}; seed {args.seed}\n")
    print_header(["Kernel", "Measured", "Predicted", "Error"])
    groups: dict[str, list[float]] = defaultdict(list)
    for case, analysis, (ns, _) in zip(chosen, analyses, measured, strict=True):
        predicted, roofline = analysis.totals["predicted_ns"], analysis.totals["roofline_ns"]
        times = duration(ns / 1e9), duration(predicted / 1e9)
        print_row([case, *times, f"{predicted / ns - 1:+.0%}"])
        kind = "Fused ops" if case.expression in FUSED else "Other single ops"
        for name in ("All", "Matmuls" if "@" in case.expression else kind):
            groups[name].append(abs(predicted / ns - 1))
        groups["All, by the roofline alone"].append(abs(roofline / ns - 1))
    print()
    print_header(["Kernels", "Count", "Median error", "90th percentile"])
    for name, errors in sorted(groups.items()):
        median, worst_tenth = statistics.median(errors), statistics.quantiles(errors, n=10)[-1]
        print_row([name, len(errors), f"{median:.1%}", f"{worst_tenth:.1%}"])
    if disturbed := sum(time.is_disturbed for time in measured):
        print(f"\nOther work held some of the cores throughout {disturbed} of the timings.")


if __name__ == "__main__":
    main()
