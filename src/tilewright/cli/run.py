"""`tilewright run`: a program on arrays from files."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.cli import common, options
from tilewright.cli.common import UsageError
from tilewright.errors import ToolchainError

if TYPE_CHECKING:
    from tilewright.lazy import Array

HELP = "run a program on .npy, .npz or safetensors files"

_FOR_CODE = ("target", "simulate", "devices", "schedule", "threads", "isa", "matmul_strategy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_execution(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="PATH",
        help="a .npy, .npz or .safetensors file for the results (default: print them)",
    )
    parser.add_argument(
        "--interpret", action="store_true", help="use the interpreter, which needs no C compiler"
    )


def run(args: argparse.Namespace) -> int:
    common.require_one_size(args, "run", "run it once for each size")
    given = [name for name in _FOR_CODE if getattr(args, name) not in (None, False, "cpu")]
    if args.interpret and given:
        raise UsageError(
            f"--interpret runs no generated code, so it takes no --{given[0].replace('_', '-')}",
            help="leave out one or the other",
        )

    from tilewright.checking.inputs import Inputs
    from tilewright.cli import tensor_files
    from tilewright.cli.invocation import Invocation
    from tilewright.driver.compile import interpret
    from tilewright.runtime.nested import flattened

    options.backend(args)
    if args.output:  # its suffix, before any file is read
        tensor_files.check_format(args.output, 1)
    invocation = Invocation(args, random_by_default=False)
    program, protect = invocation.program, invocation.files
    count = len(invocation.entry.body.results)
    if args.output:
        tensor_files.check_format(args.output, count)
    common.check_outputs(args, "output", "json", protect=protect)
    function, sizes = invocation.trace(*invocation.combinations)
    counted: dict[str, Any] = {}

    def execute(arguments: dict[str, Array]) -> list[Array]:
        if args.interpret:
            return options.as_list(flattened(interpret(program, sizes))(*arguments.values()))
        try:
            compiled, inputs = options.compile_for(args, program, function, sizes, arguments)
        except ToolchainError as error:
            error.notes.append("--interpret runs the program with no compiler")
            raise
        results = options.as_list(compiled(*inputs))
        counted.update(options.counted(compiled))
        return results

    _, results = Inputs(function, invocation.arrays, args.seed).in_range(execute)
    named = {f"output_{at}" if count > 1 else "output": x for at, x in enumerate(results)}
    if args.output:
        tensor_files.write(args.output, named, protect=protect)
    summaries = [_summary(name, array) for name, array in named.items()]
    fields = {"function": function.name, "dims": sizes, "outputs": summaries, **counted}
    options.write_report("run", args, protect, **fields)
    if args.json != "-":
        for summary, array in zip(summaries, results, strict=True):
            print(_describe(summary))
            if not args.output:
                print(array if array.dtype.isbuiltin == 1 else array.astype("float32"))
        print(options.describe_counts(counted), end="")
    return 0


def _summary(name: str, array: Array) -> dict[str, Any]:
    import numpy as np

    from tilewright.checking.compare import chunks

    parts = (x[np.isfinite(x)].astype(np.float64) for _, x in chunks(array))
    rows = np.array([(x.size, x.min(), x.sum(), x.max()) for x in parts if x.size])
    count, figures = 0, dict.fromkeys(("min", "mean", "max"))
    if rows.size:
        counts, lows, sums, highs = rows.T
        count = int(counts.sum())
        figures = {"min": lows.min(), "mean": sums.sum() / count, "max": highs.max()}
    return {
        "name": name,
        "dtype": options.dtype_name(array),
        "shape": [*array.shape],
        **figures,
        "not_finite": array.size - count,
    }


def _describe(summary: dict[str, Any]) -> str:
    words = [f"{summary['name']}: {summary['dtype']}{summary['shape']}"]
    words += [
        f"{key} {summary[key]:.6g}" for key in ("min", "mean", "max") if summary[key] is not None
    ]
    if summary["not_finite"]:
        words.append(f"{summary['not_finite']:,} not finite")
    return ", ".join(words)
