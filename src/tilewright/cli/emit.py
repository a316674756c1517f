"""`tilewright emit`: the generated code, or the IR on its way there."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright.cli import common, options
from tilewright.cli.common import UsageError
from tilewright.errors import choose_from, plural

if TYPE_CHECKING:
    from tilewright.backends.cpu.backend import Build
    from tilewright.backends.cuda.plan import Plan
    from tilewright.ir import Function
    from tilewright.target import Target

HELP = "print the generated C, CUDA, PTX or SASS, or the IR after any pass"

_FIRST, _EVERY = "frontend", "all"
_FORMATS = ("source", "plan", "ptx", "sass", "cubin", "resources", "schedule")
_SUFFIXES = {".ptx": "ptx", ".sass": "sass", ".cubin": "cubin"}

_Emitted: TypeAlias = tuple[str | bytes, dict[str, Any]]
"""What to write, and the fields of the JSON report."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_build(parser)
    parser.add_argument(
        "--format",
        choices=_FORMATS,
        help="what to give; all but `source` and `schedule` are for a GPU (default: by the "
        "output's suffix, or else `source`)",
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
    dims, *more = common.each_dims(args)
    if more:
        raise UsageError("`emit` takes one size for each --dim", help="run it once for each size")
    if args.json not in (None, "-") and args.output != "-":
        raise UsageError("--json and --output both name a file", help="give one path")
    if args.devices:
        from tilewright.cli import devices_emit

        return devices_emit.emit(args, dims)

    from tilewright import frontend
    from tilewright.driver.compile import warn_about
    from tilewright.ir import print_function
    from tilewright.pipeline.workload import Workload

    gpu = options.gpu_target(args, runs=False)
    format = _format(args, gpu)
    passes = [_FIRST, *_pass_names(gpu)]
    wanted = [name for names in args.after for name in names.split(",")]
    for name in wanted:
        if name not in (*passes, _EVERY):
            raise UsageError(
                f"there is no pass `{name}`", help=choose_from(name, [*passes, _EVERY])
            )
    program, source = common.load_program(args)
    function = frontend.trace(program, dims)
    warn_about(function)
    stages: list[dict[str, str]] = []

    def observe(name: str, result: Function) -> None:
        if name in wanted or _EVERY in wanted:
            text = print_function(result, with_source=not args.no_source)
            stages.append({"pass": name, "ir": text})

    observe(_FIRST, function)
    fields: dict[str, object] = {"function": function.name, "dims": dims, "passes": passes}
    content: str | bytes = "".join(f"{name}\n" for name in passes)
    weights = frozenset(at for at, param in enumerate(function.params) if param.is_const)
    workload = Workload(
        program, dims, function, weights, gpu=gpu, isa=args.isa, strategy=args.matmul_strategy
    )
    if args.steps or format == "schedule":
        from tilewright.cli import replay

        show = replay.step_by_step if args.steps else replay.in_full
        content = fields["steps" if args.steps else "schedule"] = show(workload, args.schedule)
    elif not args.passes and set(wanted) != {_FIRST}:
        build = workload.build(args.schedule, observe)
        if gpu:
            content, code = _for_gpu(build, gpu, format, args.json is not None)
        else:
            content, code = _for_cpu(build)
        fields |= code
        if args.dispatches:
            content = _dispatches([*map(_dispatch, build.kernels)])
    if stages and not args.passes:
        content = _listing(stages)
    if args.json is not None:
        content = options.to_json("emit", args, **fields, stages=stages)
    path = args.output if args.json in (None, "-") else args.json
    protect = [source, *map(Path, filter(None, [args.schedule]))]
    if isinstance(content, str):
        common.write_output(path, content, protect=protect)
    else:
        with common.open_output(path, protect=protect) as file:
            file.write(content)
    return 0


def _format(args: argparse.Namespace, gpu: Target | None) -> str:
    shows_ir = args.after or args.passes
    if args.format and shows_ir:
        raise UsageError("--format is for the code, not the IR", help="leave out one or the other")
    if args.steps and (args.format or shows_ir or args.dispatches):
        raise UsageError("--steps is a listing of its own", help="leave out one or the other")
    if args.dispatches:
        if args.format or shows_ir:
            raise UsageError(
                "--dispatches is a listing of its own", help="leave out one or the other"
            )
        return "source"
    by_name = None if shows_ir else _SUFFIXES.get(os.path.splitext(args.output)[1].lower())
    format: str = args.format or by_name or "source"
    if format not in ("source", "schedule") and not gpu:
        raise UsageError(
            f"the format `{format}` is for a GPU", help="add one, as in --target nvidia.a100_sxm"
        )
    if format == "cubin" and (args.output == "-" or args.json is not None):
        raise UsageError("a cubin is not text", help="write it with -o PATH, and without --json")
    return format


def _pass_names(gpu: Target | None) -> tuple[str, ...]:
    if gpu:
        from tilewright.backends.cuda import backend

        return backend.PASS_NAMES
    from tilewright.backends.cpu import backend

    return backend.PASS_NAMES


def _dispatch(kernel: Any) -> dict[str, Any]:
    """Of either back end. Only a CPU's kernel has steps."""
    return {
        "name": kernel.name,
        "at": kernel.span and str(kernel.span),
        "summary": kernel.summary,
        "boundary": kernel.boundary,
        "steps": [step.summary for step in getattr(kernel, "steps", ())],
    }


def _for_cpu(build: Build) -> _Emitted:
    return build.source, {"c": build.source, "kernels": [*map(_dispatch, build.kernels)]}


def _for_gpu(plan: Plan, target: Target, format: str, is_json: bool) -> _Emitted:
    from tilewright.backends.cuda import listing as gpu_text
    from tilewright.backends.cuda.compiled import GpuCode

    code = GpuCode(plan, target)
    makers: dict[str, Callable[[], str | bytes]] = {
        "source": lambda: plan.source,
        "plan": lambda: gpu_text.plan_text(plan),
        "ptx": lambda: code.binary.ptx,
        "sass": lambda: code.sass,
        "cubin": lambda: code.binary.cubin,
        "resources": lambda: gpu_text.resources_text(code),
    }
    if not is_json:
        return makers[format](), {}
    fields = {
        "target": target.name,
        "architecture": plan.architecture,
        "cuda": plan.source,
        "plan": gpu_text.plan_text(plan),
        "kernels": gpu_text.kernel_records(code),
    }
    return "", fields | ({format: makers[format]()} if format in ("ptx", "sass") else {})


def _dispatches(kernels: list[dict[str, Any]]) -> str:
    lines = [plural(len(kernels), "dispatch")]
    for number, kernel in enumerate(kernels, 1):
        place = f" at {kernel['at']}" if kernel["at"] else ""
        lines.append(f"{number}. {kernel['name']}{place}: {kernel['summary']}")
        lines += [f"   on each tile: {step}" for step in kernel["steps"]]
        if kernel["boundary"]:
            lines.append(f"   stored because {kernel['boundary']}")
    return "".join(f"{line}\n" for line in lines)


def _listing(stages: list[dict[str, str]]) -> str:
    sections, last = [], None
    for stage in stages:
        body = ": no change\n" if stage["ir"] == last else f"\n{stage['ir']}"
        sections.append(f"# after {stage['pass']}{body}")
        last = stage["ir"]
    return "\n".join(sections)
