"""`tilewright calibrate`."""

from __future__ import annotations

import argparse
import json
import sys

from tilewright.cli.common import UsageError, check_output, write_output
from tilewright.errors import ArgumentError

HELP = "measure this CPU, so that `--target cpu` predicts from measured figures"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", "-o", metavar="PATH", help="write this TOML file, and leave `cpu` as it is"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(args: argparse.Namespace) -> int:
    from tilewright.calibration.measure import calibrate, to_toml
    from tilewright.report.targets import target_sheet
    from tilewright.target import calibration_path

    path = calibration_path() if args.output is None else args.output
    if args.output is None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(
                f"cannot create {path.parent}: {error.strerror}",
                help="set XDG_CONFIG_HOME to a folder that you can write, or give --output",
            ) from None
    elif not args.output.lower().endswith(".toml"):
        raise UsageError(f"--output names a TOML file, not `{path}`", help="end it in .toml")
    check_output(path, protect=())
    print("Measuring this CPU. Keep it otherwise idle.", file=sys.stderr)
    target = calibrate()
    write_output(path, to_toml(target), protect=())
    if args.json:
        print(json.dumps(target.to_dict() | {"file": str(path)}, indent=1))
    else:
        use = "`--target cpu` now uses it" if args.output is None else "Give it to --target"
        print(f"{target_sheet(target)}\n\nWrote {path}. {use}.")
    return 0
