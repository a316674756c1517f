"""`tilewright bench`: the time of one call, beside what the hardware allows."""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tilewright.cli import common, options
from tilewright.cli.common import UsageError
from tilewright.errors import plural

if TYPE_CHECKING:
    from tilewright.backends.base import Backend
    from tilewright.cli.invocation import Invocation
    from tilewright.lazy import Array
    from tilewright.target import Target

HELP = "time the compiled program, and compare that with the roofline"

_FEWEST_SAMPLES = 3
_SHORTEST_SAMPLE = 1e-4
"""Quicker calls are timed in batches, so that the clock's own cost does not count."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_execution(parser)
    parser.add_argument(
        "--seconds",
        type=options.real,
        default=0.5,
        help="how long to measure each size, after a warm-up (default: 0.5)",
    )


def check_arguments(args: argparse.Namespace) -> None:
    if args.seconds < 0:
        raise UsageError("--seconds cannot be negative", help="use 0 for the fewest calls")
    if args.simulate:
        raise UsageError(
            "a simulated kernel has no time that says anything of a GPU",
            help="`run --simulate` counts what the kernels do, and `analyze` predicts their time",
        )


def run(args: argparse.Namespace) -> int:
    check_arguments(args)

    from tilewright import backends
    from tilewright.cli.invocation import Invocation

    backend = options.backend(args)
    target = backends.target_of("cuda" if backend.target.is_gpu else "cpu")
    invocation = Invocation(args)
    common.check_outputs(args, "json", protect=invocation.files)
    runs = []
    for dims in invocation.combinations:
        runs.append(_measure(args, invocation, dims, backend, target))
        if args.json != "-":
            title = options.title(invocation.entry, runs[-1]["dims"])
            print(f"bench {title} on {target.description}")
            print(_describe(runs[-1]), flush=True)
    fields = {"function": invocation.entry.name, target.kind: target.description, "runs": runs}
    options.write_report("bench", args, invocation.files, **fields)
    return 0


def _measure(
    args: argparse.Namespace,
    invocation: Invocation,
    dims: Mapping[str, int],
    backend: Backend,
    target: Target,
) -> dict[str, Any]:
    from tilewright.checking.inputs import Inputs
    from tilewright.driver.analyze import analyze

    function, sizes = invocation.trace(dims)
    compiled: Any = None
    inputs: list[Array] = []
    compile_seconds = 0.0

    def first_call(arguments: dict[str, Array]) -> list[Array]:
        nonlocal compiled, inputs, compile_seconds
        start = time.perf_counter()
        compiled, inputs = options.compile_for(args, invocation.program, function, sizes, arguments)
        compile_seconds += time.perf_counter() - start
        return options.as_list(compiled(*inputs))

    arguments, results = Inputs(function, invocation.arrays, args.seed).in_range(first_call)
    keyword = "out_" if any(p.name == "out" and not p.is_const for p in function.params) else "out"
    fresh = [at for at, result in enumerate(results) if not any(result is x for x in inputs)]

    def bind(*arrays: Any) -> Callable[[], object]:
        """From the inputs, then an array for each result that is not left in one of those."""
        outs = [*map(dict(zip(fresh, arrays[len(inputs) :], strict=True)).get, range(len(results)))]
        out = {keyword: outs[0] if len(outs) == 1 else outs}
        return functools.partial(compiled, *arrays[: len(inputs)], **out)

    arrays = [*inputs, *(results[at] for at in fresh)]
    samples = (
        compiled.sample(args.seconds)
        if args.devices
        else backend.sample(bind, arrays, args.seconds)
    )
    samples, calls = (samples, len(samples)) if samples else sample(bind(*arrays), args.seconds)
    seconds = samples[len(samples) // 2]

    analysis = analyze(invocation.program, dims=sizes, target=target).to_dict()
    totals = analysis["totals"]
    once = sum(array.nbytes for array in (*arguments.values(), *results))
    moved = min(once, totals["gmem_read_bytes"] + totals["gmem_write_bytes"])
    threads = None if target.is_gpu else (args.threads or 0) * (args.devices or 1) or target.units
    if threads:
        limits = roofline(target, totals["flops"], moved, threads)
    else:
        compute = analysis["roofline"]["compute_ns"] / 1e9
        limits = {"compute": compute, "memory": moved / target.get("gmem.bandwidth")}
        limits["memory"] /= args.devices or 1
    bound_by = max(limits, key=limits.__getitem__)
    return {
        "dims": sizes,
        "threads": threads,
        "kernels": len(compiled.kernels),
        "compile_ns": round(compile_seconds * 1e9),
        "calls": calls,
        "median_ns": round(seconds * 1e9),
        "best_ns": round(samples[0] * 1e9),
        "flops": totals["flops"],
        "bytes": moved,
        "gflops_per_s": totals["flops"] / seconds / 1e9,
        "gb_per_s": moved / seconds / 1e9,
        "roofline_ns": round(limits[bound_by] * 1e9),
        "roofline_share": limits[bound_by] / seconds,
        "bound_by": bound_by,
        **options.counted(compiled),
    }


def sample(
    call: Callable[[], object], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> tuple[list[float], int]:
    """The seconds per call of each sample, least first, and how many calls were timed."""

    def timed(count: int) -> float:
        start = clock()
        for _ in range(count):
            call()
        return clock() - start

    batch, warm = 1, clock() + seconds / 5
    while (too_short := timed(batch) < _SHORTEST_SAMPLE) or clock() < warm:
        batch *= 2 if too_short else 1
    samples: list[float] = []
    end = clock() + seconds
    while len(samples) < _FEWEST_SAMPLES or clock() < end:
        samples.append(timed(batch) / batch)
    return sorted(samples), len(samples) * batch


def roofline(target: Target, flops: int, moved: int, threads: int) -> dict[str, float]:
    """The least seconds that the arithmetic and the bytes each need. A repeated call finds its
    data in the cache, if that can hold it."""
    share = min(1.0, threads / target.units)
    compute = flops / (target.rate("flop", "matrix", "f32") * share)
    if moved <= target.get("cache.bytes"):
        return {"compute": compute, "cache": moved / target.get("cache.bandwidth")}
    return {"compute": compute, "memory": moved / target.get("gmem.bandwidth")}


def _describe(run: Mapping[str, Any]) -> str:
    from tilewright.analysis.units import show_time

    threads = run["threads"]
    how = f"on {plural(threads, 'thread')}" if threads else "with the L2 cache flushed"
    if sent := run.get("sent_bytes"):
        how = f"on {plural(len(sent), 'rank')}, which sent {sum(sent):,} bytes in each"
    rows = {
        "time": f"{show_time(run['median_ns'])} median, {show_time(run['best_ns'])} best, "
        f"over {run['calls']:,} calls {how}",
        "compute": f"{run['gflops_per_s']:,.1f} GFLOP/s ({run['flops']:,} flops)",
        "memory": f"{run['gb_per_s']:,.1f} GB/s ({run['bytes']:,} bytes of arguments and results)",
        "roofline": f"{run['roofline_share']:.0%} of it: a predicted "
        f"{show_time(run['roofline_ns'])} at best, bound by {run['bound_by']}",
        "compile": f"{show_time(run['compile_ns'])}, {plural(run['kernels'], 'kernel')}",
    }
    return "\n".join(f"  {name:10}{text}" for name, text in rows.items())
