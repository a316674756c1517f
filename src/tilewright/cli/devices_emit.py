"""`emit --devices N`: the host program that each rank runs."""

from __future__ import annotations

import argparse
from collections.abc import Mapping

from tilewright import frontend
from tilewright.cli import common, options
from tilewright.cli.common import UsageError
from tilewright.distributed.options import chunking, sized_for
from tilewright.distributed.program import PASS_NAMES, build
from tilewright.errors import choose_from
from tilewright.ir import Function, print_function
from tilewright.pipeline.workload import warn_about
from tilewright.schedule.strategy import apply_strategy


def emit(args: argparse.Namespace, dims: Mapping[str, int]) -> int:
    for option in ("format", "dispatches", "steps", "schedule"):
        if getattr(args, option):
            raise UsageError(
                f"--{option} is for the code of one device, and --devices prints the host program",
                help="leave out one or the other",
            )
    wanted = [name for names in args.after for name in names.split(",")] or [PASS_NAMES[-1]]
    for name in set(wanted).difference(PASS_NAMES, ["all"]):
        raise UsageError(f"there is no pass `{name}`", help=choose_from(name, [*PASS_NAMES, "all"]))
    program, source = common.load_program(args)
    sizes = sized_for(program, dims, args.devices)
    function = frontend.trace(program, sizes)
    warn_about(function)
    stages = []

    def observe(name: str, result: Function) -> None:
        if name in wanted or "all" in wanted:
            text = print_function(result, with_source=not args.no_source)
            stages.append({"pass": name, "ir": text})

    chunks = chunking(options.overlap(args), options.backend(args, runs=False).target.is_gpu)
    build(apply_strategy(function, args.matmul_strategy), args.devices, chunks, observe=observe)
    content = "\n".join(f"# after {stage['pass']}\n{stage['ir']}" for stage in stages)
    if args.passes:
        content = "".join(f"{name}\n" for name in PASS_NAMES)
    if args.json is not None:
        fields = {"function": function.name, "dims": sizes, "passes": PASS_NAMES, "stages": stages}
        content = options.to_json("emit", args, **fields)
    path = args.output if args.json in (None, "-") else args.json
    common.write_output(path, content, protect=[source])
    return 0
