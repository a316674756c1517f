"""`tilewright emit`: the generated code, or the IR on its way there."""

from __future__ import annotations

import argparse
import functools
import os
from typing import TYPE_CHECKING, Any

from tilewright.cli import common, options
from tilewright.cli.common import UsageError
from tilewright.errors import choose_from, plural

if TYPE_CHECKING:
    from tilewright.backends.base import Backend
    from tilewright.lower.host import Launch

HELP = "print the generated C, CUDA, PTX or SASS, or the IR after any pass"

_FIRST, _EVERY = "frontend", "all"
_FORMATS = ("source", "plan", "ptx", "sass", "cubin", "resources", "schedule")
_SUFFIXES = {".c": "source", ".cu": "source", ".ptx": "ptx", ".sass": "sass", ".cubin": "cubin"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_build(parser)
    parser.add_argument(
        "--format",
        choices=_FORMATS,
        help="what to give; all but `source` and `schedule` are for a GPU (default: by the "
        "output's suffix, or else `source`; with --devices, the first rank's host program)",
    )
    parser.add_argument(
        "--after",
        action="append",
        default=[],
        metavar="PASS",
        help=f"print the IR after this pass, not the code: `{_FIRST}` is the program as written, "
        f"and `{_EVERY}` is every pass; it may be repeated",
    )
    parser.add_argument(
        "--dispatches",
        action="store_true",
        help="list each kernel, what it holds, and why it is not fused into its reader",
    )
    parser.add_argument(
        "--steps",
        action="store_true",
        help="replay the schedule a step at a time, and show the IR and the code after each",
    )
    parser.add_argument("--passes", action="store_true", help="list the passes in order")
    parser.add_argument(
        "--no-source", action="store_true", help="leave the program's own lines out of the IR"
    )
    parser.add_argument(
        "-o", "--output", default="-", metavar="PATH", help="write to a file (default: print)"
    )


def run(args: argparse.Namespace) -> int:
    common.require_one_size(args, "emit", "run it once for each size")
    if args.json not in (None, "-") and args.output != "-":
        raise UsageError("--json and --output both name a file", help="give one path")

    from tilewright import pipeline
    from tilewright.tuning.lookup import under_schedule

    format = _format(args, options.backend(args, runs=False))
    workload, protect = options.workload(args)
    function, backend = workload.function, workload.backend
    passes = [_FIRST, *pipeline.pass_names(function, workload.options)]
    wanted = [name for names in args.after for name in names.split(",")]
    if args.devices and not (wanted or args.dispatches or args.steps or _asked_format(args)):
        wanted = passes[-1:]
    for name in wanted:
        if name not in (*passes, _EVERY):
            raise UsageError(
                f"there is no pass `{name}`", help=choose_from(name, [*passes, _EVERY])
            )
    stages: dict[str, str] = {}

    def observe(name: str, result: pipeline.Stage) -> None:
        if name in wanted or _EVERY in wanted:
            stages[name] = pipeline.print_stage(result, with_source=not args.no_source)

    observe(_FIRST, function)
    sizes = dict(workload.traced.dims)
    fields: dict[str, object] = {"function": function.name, "dims": sizes, "passes": passes}
    content: str | bytes = "".join(f"{name}\n" for name in passes)
    if args.steps or format == "schedule":
        from tilewright.cli import replay

        show = functools.partial(replay.step_by_step if args.steps else replay.in_full, workload)
        content = under_schedule(workload, args.schedule, show)
        fields["steps" if args.steps else "schedule"] = content
    elif not args.passes and set(wanted) != {_FIRST}:
        lower = functools.partial(workload.replay, observe=observe)
        code = backend.generate(under_schedule(workload, args.schedule, lower).program)
        launches = [*map(_dispatch, code.launches)]
        content = code.source if format == "source" else backend.listing(code, format)
        if args.json is not None:
            fields |= {backend.language: code.source, "kernels": launches, **backend.report(code)}
            fields |= {format: content} if format in ("ptx", "sass") else {}
        if args.dispatches:
            content = _dispatches(launches)
    if stages and not args.passes:
        content = _listing(stages)
    if args.json is not None:
        listed = [{"pass": name, "ir": text} for name, text in stages.items()]
        content = options.to_json("emit", args, **fields, stages=listed)
    path = args.output if args.json in (None, "-") else args.json
    if isinstance(content, str):
        common.write_output(path, content, protect=protect)
    else:
        with common.open_output(path, protect=protect) as file:
            file.write(content)
    return 0


def _asked_format(args: argparse.Namespace) -> str | None:
    return args.format or _SUFFIXES.get(os.path.splitext(args.output)[1].lower())


def _format(args: argparse.Namespace, backend: Backend) -> str:
    shows_ir = args.after or args.passes
    if args.format and shows_ir:
        raise UsageError("--format is for the code, not the IR", help="leave out one or the other")
    if sum(map(bool, (args.format or shows_ir, args.steps, args.dispatches))) > 1:
        option = "--steps" if args.steps else "--dispatches"
        raise UsageError(f"{option} is a listing of its own", help="leave out one or the other")
    format = "source" if shows_ir or args.dispatches else _asked_format(args) or "source"
    if format not in ("source", "schedule", *backend.formats):
        raise UsageError(
            f"the format `{format}` is for a GPU", help="add one, as in --target nvidia.a100_sxm"
        )
    if format == "cubin" and (args.output == "-" or args.json is not None):
        raise UsageError("a cubin is not text", help="write it with -o PATH, and without --json")
    return format


def _dispatch(launch: Launch) -> dict[str, Any]:
    return {
        "name": launch.name,
        "at": launch.span and str(launch.span),
        "summary": launch.summary,
        "boundary": launch.boundary,
        "steps": [step.summary for step in launch.steps],
    }


def _dispatches(kernels: list[dict[str, Any]]) -> str:
    lines = [plural(len(kernels), "dispatch")]
    for number, kernel in enumerate(kernels, 1):
        place = f" at {kernel['at']}" if kernel["at"] else ""
        lines.append(f"{number}. {kernel['name']}{place}: {kernel['summary']}")
        lines += [f"   on each tile: {step}" for step in kernel["steps"]]
        if kernel["boundary"]:
            lines.append(f"   stored because {kernel['boundary']}")
    return "".join(f"{line}\n" for line in lines)


def _listing(stages: dict[str, str]) -> str:
    sections, last = [], None
    for name, text in stages.items():
        body = ": no change\n" if text == last else f"\n{text}"
        sections.append(f"# after {name}{body}")
        last = text
    return "\n".join(sections)
