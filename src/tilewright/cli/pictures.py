"""The `--html` and `--perfetto` options of `analyze` and `profile`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilewright.cli.common import UsageError, check_outputs, write_output

_OPTIONS = {
    "html": "also write one self-contained page: roofline, timeline, memory and source",
    "perfetto": "also write the timeline as a trace for ui.perfetto.dev",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, meaning in _OPTIONS.items():
        parser.add_argument(f"--{name}", metavar="PATH", help=meaning)


def wanted(args: argparse.Namespace) -> dict[str, str]:
    """The path of each picture that was asked for."""
    return {name: getattr(args, name) for name in _OPTIONS if getattr(args, name) is not None}


def check_paths(args: argparse.Namespace, protect: Sequence[Path], report: str = "path") -> None:
    """Those of the pictures, and that of the option `report`."""
    for name, path in wanted(args).items():
        if path in ("", "-"):
            raise UsageError(f"--{name} needs a file", help=f"write --{name} PATH")
    check_outputs(args, report, *_OPTIONS, protect=protect)
    for path in (getattr(args, report) or "", *wanted(args).values()):
        if path.lower().endswith(".py") or ".py:" in path:
            raise UsageError(
                f"`{path}` names a program, where the path of an output goes",
                help="analyze one program at a time, and give the output another suffix",
            )


def write(
    args: argparse.Namespace,
    reports: Sequence[dict[str, Any]],
    protect: Sequence[Path],
    report: str = "path",
) -> None:
    """Writes nothing unless every picture can be made, and has a path that it may take."""
    if not (paths := wanted(args)):
        return
    from tilewright.report.html import html_report
    from tilewright.report.perfetto import perfetto_trace

    check_paths(args, protect, report)
    makers = {"html": html_report, "perfetto": perfetto_trace}
    texts = {path: makers[name](reports) for name, path in paths.items()}
    for path, text in texts.items():
        write_output(path, text, protect=protect)
