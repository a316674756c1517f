"""`tilewright tune`: the search for a fast schedule, and the upkeep of its database."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.cli import common, options
from tilewright.cli.common import UsageError

if TYPE_CHECKING:
    from tilewright.cli.invocation import Invocation
    from tilewright.tuning.outcome import Tuned

HELP = "search for the fastest schedule, and keep it for later compiles"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_execution(parser, is_scheduled=False)
    parser.add_argument(
        "--trials",
        type=options.positive,
        help="stop once the database has this many trials of the program (default: 64)",
    )
    parser.add_argument("--time", type=_seconds, metavar="S", help="stop after this many seconds")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        metavar="S",
        help="the limit for one run of a candidate (default: by the default schedule's time)",
    )
    parser.add_argument("--db", metavar="PATH", help="default: the one that `compile` reads")
    parser.add_argument(
        "-o", "--output", metavar="PATH", help="write the winning schedule here too"
    )
    parser.add_argument("--plot", metavar="PATH", help="draw the convergence as SVG")
    parser.add_argument(
        "--merge",
        action="append",
        default=[],
        metavar="FILE",
        help="first add an export to the database; it may be repeated",
    )
    parser.add_argument("--export", metavar="PATH", help="last write the database as JSON lines")


def _seconds(text: str) -> float:
    if not 0 < (value := options.real(text)) < 1e9:
        raise argparse.ArgumentTypeError("expected a positive number of seconds")
    return value


def run(args: argparse.Namespace) -> int:
    _check_usage(args, len(common.each_dims(args)))

    from tilewright.tuning import exchange
    from tilewright.tuning.database import Database
    from tilewright.tuning.location import default_path

    database = args.db = Path(args.db).expanduser() if args.db else default_path()
    protect = [database, *map(Path, args.merge)]
    if args.source:
        from tilewright.cli.invocation import Invocation

        options.backend(args, runs=False)
        invocation = Invocation(args)
        protect += invocation.files
    common.check_outputs(args, "output", "plot", "json", "export", protect=protect)
    if entries := [entry for path in args.merge for entry in exchange.read(Path(path))]:
        with Database(database) as into:
            exchange.merge(into, entries)
        print(f"merged {len(entries):,} entries into {database}", file=sys.stderr)
    if args.source:
        runs = [_tune(args, invocation, dims, database) for dims in invocation.combinations]
        _write(args, runs, protect)
    if args.export:
        with Database(database, writes=False) as whole:
            common.write_output(args.export, "".join(exchange.export(whole)), protect=protect)
    return 0


def _check_usage(args: argparse.Namespace, sizes: int) -> None:
    if not args.source and not (args.merge or args.export):
        raise UsageError("there is nothing to do", help="give a SOURCE, --merge or --export")
    if (args.output or args.plot) and (sizes > 1 or not args.source):
        raise UsageError(
            "--output and --plot are for one search", help="give a SOURCE, at one size"
        )


def _tune(
    args: argparse.Namespace, invocation: Invocation, dims: dict[str, int], database: Path
) -> tuple[dict[str, int], Tuned]:
    from tilewright.checking.inputs import Inputs
    from tilewright.report import tuning
    from tilewright.tuning.tune import tune

    function, sizes = invocation.trace(dims)
    names = [param.name for param in function.params if param.is_const]
    drawn = Inputs(function, invocation.arrays, args.seed).draw() if names else {}
    with tuning.Bar(sys.stderr) as bar:
        try:
            tuned = tune(
                invocation.program,
                args.target,
                sizes,
                weights={name: drawn[name] for name in names},
                donate=args.donate,
                inputs={name: x for name, x in invocation.arrays.items() if name not in names},
                seconds=args.time,
                db=database,
                progress=bar.show,
                **{name: getattr(args, name) for name in _AS_GIVEN},
            )
        except KeyboardInterrupt:
            bar.say(f"{database} has every finished trial; the same command goes on from there")
            raise
    if "-" not in (args.json, args.output, args.export, args.plot):
        print(tuning.closing_text(options.title(function, sizes), tuned), flush=True)
    return sizes, tuned


_AS_GIVEN = ("threads", "isa", "simulate", "trials", "seed", "timeout")


def _write(
    args: argparse.Namespace, runs: Sequence[tuple[dict[str, int], Tuned]], protect: Sequence[Path]
) -> None:
    from tilewright.report.convergence import convergence_svg

    _, last = runs[-1]
    if args.output:
        common.write_output(args.output, last.schedule, protect=protect)
    if args.plot:
        common.write_output(args.plot, convergence_svg(last), protect=protect)
    rows = [{"dims": dims, **tuned.to_dict()} for dims, tuned in runs]
    options.write_report("tune", args, protect, runs=rows)
