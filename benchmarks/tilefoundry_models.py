"""Analyzes the models that TileFoundry ships with both tools, and compares counts and wall time.

Run it with a Python that has both installed, which for TileFoundry means 3.12 or later:

    pip install tilefoundry==0.0.3 .
    python benchmarks/tilefoundry_models.py [MODEL...]

This process first makes the imports that a model's file makes. Each measurement is then a fork of
it that imports one tool and runs its `analyze` command, with all four analyses, to a JSON file.
"""

import argparse
import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

OURS, PEER = "tilewright", "tilefoundry"
FLAGS = ("--compute-cost", "--memory", "--roofline", "--performance", "--json")


class Case(NamedTuple):
    selector: str
    dims: list[str]
    is_method: bool


class Measured(NamedTuple):
    start_s: float
    """Importing the command."""
    run_s: float
    """Loading the model, analyzing it and writing the report."""
    counts: tuple[int, int, int] | None
    """FLOPs, and the bytes read from and written to `gmem`. None if the tool refused."""

    @property
    def seconds(self) -> float:
        return self.start_s + self.run_s


def forked(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def survey(file):
    """A model's functions and `forward` methods, and the modules that its file imports."""
    from tilewright.errors import ProgramError
    from tilewright.frontend import Module, trace
    from tilewright.frontend.programs import Method
    from tilewright.loader import files as loader
    from tilewright.loader import selection

    before = set(sys.modules)
    names = loader.run_file(file)
    imported = [name for name in sys.modules if name not in before and OURS not in name]
    cases = {}
    for selector in sorted(selection.selectors(names), key=lambda name: name.count(".")):
        program = selection.select(file, names, selector)
        if isinstance(program, Module):
            continue
        is_method = isinstance(program, Method)
        with contextlib.suppress(*[ProgramError] * is_method):  # a layer's may need annotations
            dims = [dim.name for dim in trace(program).dims]
            cases.setdefault(program.definition, Case(selector, dims, is_method))
    return list(cases.values()), imported


def measure(tool, words):
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as silence:
        report = Path(folder, "report.json")
        start = time.perf_counter()
        main = importlib.import_module(f"{tool}.cli").main
        started = time.perf_counter()
        with contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
            status = main(["analyze", words[0], str(report), *FLAGS, *words[1:]])
        seconds = started - start, time.perf_counter() - started
        if status != 0:
            return Measured(*seconds, None)
        name = words[0].rpartition(".")[2]
        functions = json.loads(report.read_text(encoding="utf-8"))["functions"]
    totals = next(f["totals"] for f in functions if f["function"].endswith(f".{name}"))
    traffic = totals["traffic"]["gmem"]
    return Measured(*seconds, (sum(totals["flops"].values()), traffic["read"], traffic["write"]))


def compare(file, context):
    """Prints a row for each function, and gives the pairs of measurements."""
    cases, imported = forked(survey, file)
    for name in imported:
        with contextlib.suppress(Exception):  # some entries of `sys.modules` are only aliases
            importlib.import_module(name)
    gc.freeze()  # or a collection in a fork would copy every page of these
    pairs = []
    for case in cases:
        words = [f"{file}:{case.selector}", *(f"--dim={dim}={context}" for dim in case.dims)]
        ours = forked(measure, OURS, words)
        if ours.counts is None:
            raise SystemExit(f"{OURS} refused {' '.join(words)}")
        peer = None if case.is_method else forked(measure, PEER, words)
        cells = [f"{count:,}" for count in ours.counts] + [f"{ours.seconds:.2f}"]
        if peer and peer.counts:
            pairs.append((ours, peer))
            theirs = [f"{count:,}" for count in peer.counts] + [f"{peer.seconds:.2f}"]
            cells = [a if a == b else f"{a} / {b}" for a, b in zip(cells, theirs, strict=True)]
        else:
            cells[-1] += " / refused" if peer else " / cannot"
        print(f"| {case.selector} | {' | '.join(cells)} |", flush=True)
    return pairs


def summarize(pairs):
    print(f"\nBoth tools analyze {len(pairs)} functions.")
    for at, count in enumerate(("FLOPs", "Bytes read", "Bytes written")):
        ratios = [ours.counts[at] / peer.counts[at] for ours, peer in pairs if peer.counts[at]]
        equal = sum(ours.counts[at] == peer.counts[at] for ours, peer in pairs)
        print(f"{count}: equal in {equal}; ours over theirs {min(ratios):.4f} to {max(ratios):.4f}")
    for label, field in (("With each tool's own start", "seconds"), ("Without it", "run_s")):
        times = [(getattr(ours, field), getattr(peer, field)) for ours, peer in pairs]
        ours, peer = map(sum, zip(*times, strict=True))
        gains = [theirs / mine for mine, theirs in times]
        print(
            f"{label}: {ours:.1f} s against {peer:.1f} s, {peer / ours:.1f}x; "
            f"median {statistics.median(gains):.1f}x, least {min(gains):.1f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help="names of folders (default: all)")
    parser.add_argument("--folder", type=Path, default=Path(sys.prefix, "share/tilefoundry/models"))
    parser.add_argument("--context", type=int, default=100, help="the size of each DimVar")
    args = parser.parse_args()
    files = [args.folder / name / "model.py" for name in args.models]
    files = files or sorted(args.folder.glob("*/model.py"))
    if not files or not all(file.is_file() for file in files):
        parser.error(f"no such models in {args.folder}; install tilefoundry, or pass --folder")
    # The peer's solver crashes if it is loaded after conda's PyTorch. So its import is not timed.
    importlib.import_module("ortools.sat.python.cp_model")
    print(f"Python {platform.python_version()}. A cell with two figures is ours / theirs.\n")
    print("| Function | FLOPs | Bytes read | Bytes written | Seconds |\n|---|---|---|---|---|")
    summarize([pair for file in files for pair in compare(file, args.context)])


if __name__ == "__main__":
    main()
