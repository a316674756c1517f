"""`tilewright export`: a program as a header, source and a library that need no Python."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
from pathlib import Path

from tilewright.cli import common, options
from tilewright.cli.common import UsageError
from tilewright.errors import ArgumentError

HELP = "write a C header, source and a shared library that need no Python"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_build(parser)
    parser.add_argument(
        "-o", "--output", default=".", metavar="DIR", help="the folder for the files (default: .)"
    )
    parser.add_argument(
        "--name", help="the files' stem and the functions' prefix (default: the function's name)"
    )
    parser.add_argument(
        "--no-library", action="store_true", help="build no library, and leave the weights unpacked"
    )


def run(args: argparse.Namespace) -> int:
    common.require_one_size(args, "export", "leave the size open")
    if args.devices:
        raise UsageError(
            "a program cannot be exported for several devices: its collectives need PyTorch",
            help="leave out --devices, and the library runs all of the program on one device",
        )
    if args.name is not None and not re.fullmatch(
        r"(?!(?:tw|abi)(?:_|$))[A-Za-z]\w*", args.name, re.ASCII
    ):
        raise UsageError(
            f"`{args.name}` cannot start the name of a C function",
            help="use a letter and then letters, digits or `_`; `tw` and `abi` are taken",
        )

    from tilewright.driver.export import export

    workload, protect = options.workload(args)
    exported = export(workload, args.name, args.schedule, not args.no_library)
    folder = Path(args.output)
    contents = exported.files(with_library=not args.no_library)
    _write(folder, contents, protect)

    paths = [str(folder / name) for name in contents]
    command = exported.command(folder)
    if args.json is None:
        print("".join(f"wrote {path}\n" for path in paths), end="")
        again = " again" * (exported.library in contents)
        print(f"to build the library{again}: {shlex.join(command)}")
    protect += map(Path, paths)
    options.write_report("export", args, protect, name=exported.name, files=paths, build=command)
    return 0


def _write(folder: Path, contents: dict[str, bytes], protect: list[Path]) -> None:
    """Writes no file unless each may be written, and replaces only files that were exported."""
    from tilewright.driver.export import is_exported

    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ArgumentError(
            f"cannot make the folder {folder}: {error.strerror}", help="choose another with -o"
        ) from None
    for name in contents:
        path = folder / name
        common.check_output(path, protect=protect)
        if path.is_file() and not is_exported(path.read_bytes()):
            raise ArgumentError(
                f"refusing to overwrite {path}: `export` did not write it",
                help="move it away, or choose another --name or folder",
            )
    with contextlib.ExitStack() as stack:
        for name, content in contents.items():
            stack.enter_context(common.open_output(folder / name, protect=protect)).write(content)
