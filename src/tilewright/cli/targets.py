"""`tilewright targets`."""

from __future__ import annotations

import argparse
import json

HELP = "list the targets, or show one target's figures with their sources"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", nargs="?", help="a name, `cuda` or a TOML file")
    parser.add_argument("--json", action="store_true", help="write JSON instead of text")


def run(args: argparse.Namespace) -> int:
    from tilewright.backends import target_of
    from tilewright.report.targets import target_list, target_sheet
    from tilewright.target import load_target, target_names
    from tilewright.target.spec import VERSION

    if args.target is not None:
        target = target_of(args.target)
        data, text = target.to_dict(), target_sheet(target)
    else:
        targets = [*map(load_target, target_names())]
        data = {"version": VERSION, "targets": [target.to_dict() for target in targets]}
        text = target_list(targets)
    print(json.dumps(data, indent=1) if args.json else text)
    return 0
