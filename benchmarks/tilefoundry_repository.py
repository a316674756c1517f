"""Analyzes every program in a checkout of TileFoundry, and checks those of moderate size.

    git clone https://github.com/tile-ai/TileFoundry && git -C TileFoundry checkout 77af814
    python benchmarks/tilefoundry_repository.py TileFoundry

A program is a function, a variant, a converter or a method of a file in tests/fixtures, or of a
model.py in tests/models or examples. Each goes through the `analyze` and `check` commands as it
stands. One that is too large to check is checked with smaller sizes in its config.json. The files
import PyTorch and `transformers`, and TileFoundry need not be installed.
"""

import argparse
import contextlib
import io
import json
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import timing  # noqa: F401  (it hides the tuning database)
from tilefoundry_models import forked

from tilewright import cli
from tilewright.errors import TilewrightError
from tilewright.frontend import Func, Module, ModuleList, trace
from tilewright.loader import files as loader
from tilewright.loader import selection

FILES = ("tests/fixtures/**/*.py", "tests/models/**/model.py", "examples/**/model.py")
HOST_METHODS = ("init_caches", "append_cache", "prepare_inputs_for_generation")
"""These are PyTorch code around a step, and call no function of the language."""
COLUMNS = ("Programs", "Analyzed", "Pass `check`", "Pass when shrunk")
SMALL = {
    "num_hidden_layers": 6,  # enough for both kinds of layer in each hybrid
    "vocab_size": 512,
    "hidden_size": 512,
    "mamba_n_heads": 16,
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 8),
    "max_position_embeddings": 1024,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 256),
    **dict.fromkeys(("q_lora_rank", "o_lora_rank"), 256),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 12),
}
"""The most that each size of a config.json may be in a shrunk model."""


def programs(owner, prefix, seen):
    """The selector of each program under `owner`."""
    for name, member in selection.members(owner).items():
        if isinstance(member, Func) and member.definition not in seen and name not in HOST_METHODS:
            seen.add(member.definition)
            yield prefix + name
        if isinstance(member, Func | Module | ModuleList):
            yield from programs(member, f"{prefix}{name}.", seen)


def command(*words):
    """Runs a command, and gives its JSON report. If it fails, `Failed` has the reason."""
    with tempfile.TemporaryDirectory() as folder:
        report, said = Path(folder, "report.json"), io.StringIO()
        where = [str(report), "--json"] if words[0] == "analyze" else ["--json", str(report)]
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            status = cli.main([*words[:2], *where, *words[2:]])
        if status != 0:
            lines = said.getvalue().splitlines()
            reasons = [line for line in lines if "error: " in line or " FAIL " in line]
            raise Failed(f"{words[0]}: {(reasons or lines)[0].split('error: ')[-1].strip()}")
        return json.loads(report.read_text(encoding="utf-8"))


class Failed(Exception):
    pass


def analyze(source, args):
    """Whether a program is of moderate size, and the options that fix its sizes."""
    with contextlib.redirect_stdout(sys.stderr):
        open_dims = trace(loader.load(source)).dims
    dims = [f"--dim={dim.name}={min(max(args.size, dim.lo), dim.hi)}" for dim in open_dims]
    peak = command("analyze", source, *dims)["totals"]["peak_bytes"].get("gmem", 0)
    return peak <= args.megabytes * 1e6, dims


def shrunk(file, folder):
    """A copy of a model's file, beside a config.json with smaller sizes. None if it has none."""
    if not file.with_name("config.json").is_file():
        return None
    whole = json.loads(file.with_name("config.json").read_text(encoding="utf-8"))
    config = whole.get("text_config", whole)
    config |= {key: min(config[key], most) for key, most in SMALL.items() if config.get(key)}
    for key in ("layer_types", "compress_ratios"):
        if key in config:
            config[key] = config[key][: config["num_hidden_layers"]]
    Path(folder, "config.json").write_text(json.dumps(whole), encoding="utf-8")
    return shutil.copy(file, folder)


def try_program(file, small, selector, args):
    """Yields each column that the program counts in."""
    yield "Programs"
    is_moderate, dims = analyze(source := f"{file}:{selector}", args)
    yield "Analyzed"
    column = "Pass `check`"
    if small and not is_moderate:
        is_moderate, dims = analyze(source := f"{small}:{selector}", args)
        column = "Pass when shrunk"
    if not is_moderate:
        raise Failed(f"not checked: it needs more than {args.megabytes:g} MB")
    command("check", source, *dims)
    yield column


def try_file(file, args):
    """A count for each column, and a line for each program that is left."""
    counts, left = Counter(), []
    try:
        names = loader.run_file(file)
    except TilewrightError as error:
        return counts, [f" does not load: {error.message}"]
    with tempfile.TemporaryDirectory() as folder:
        small = shrunk(file, folder)
        for selector in programs(names, "", set()):
            try:
                for column in try_program(file, small, selector, args):
                    counts[column] += 1
            except (Failed, TilewrightError) as error:
                left.append(f"{selector}: {getattr(error, 'message', error)}")
    return counts, left


def row(name, counts):
    print(f"| {name} | {' | '.join(str(counts[column]) for column in COLUMNS)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", default="", help="take the files whose path holds this text")
    parser.add_argument("--size", type=int, default=64, help="of each DimVar, or its nearest bound")
    parser.add_argument("--megabytes", type=float, default=200, help="the largest peak to check")
    args = parser.parse_args()
    files = [file for pattern in FILES for file in sorted(args.checkout.glob(pattern))]
    files = [file for file in files if args.only in str(file)]
    if not files:
        parser.error(f"{args.checkout} has no such files; give the root of TileFoundry's checkout")
    print(f"| File | {' | '.join(COLUMNS)} |\n|---{'|---' * len(COLUMNS)}|")
    total, left = Counter(), []
    for file in files:
        name = file.relative_to(args.checkout).as_posix()
        counts, own = forked(try_file, file, args)
        total += counts
        left += [f"- {name}:{line}" for line in own]
        if counts:
            row(name, counts)
    row("All", total)
    print("\nLeft:", *left or ["nothing"], sep="\n")


if __name__ == "__main__":
    main()
