"""The `tilewright` command.

A command is a module of this package with `HELP`, `add_arguments(parser)` and `run(args) -> int`.
Only the one that is named gets imported.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import itertools
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from tilewright._version import __version__
from tilewright.cli.common import UsageError, printing_to_stderr
from tilewright.errors import TilewrightError, TilewrightWarning, choose_from, nearest

COMMANDS = (
    *("analyze", "plan", "check", "run", "bench", "profile", "compare"),
    *("emit", "tune", "export", "chat", "calibrate", "targets"),
)

_FAILED, _BAD_USAGE, _OUR_BUG, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 70, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and gives its exit status. It never raises."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", TilewrightWarning)
            warnings.showwarning = _show_warning
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        if sys.stdout is not None:
            sys.stdout.flush()
        return status
    except TilewrightError as error:
        _complain(str(error) if error.span else f"tilewright: {error}")
        return _BAD_USAGE if isinstance(error, UsageError) else _FAILED
    except KeyboardInterrupt:
        _complain("tilewright: interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        _abandon_stdout()
        return _PIPE_CLOSED
    except MemoryError as error:
        _complain(f"tilewright: error: out of memory. {error}\n  help: try smaller sizes")
        return _FAILED
    except OSError as error:
        _abandon_stdout()
        _complain(f"tilewright: error: {error}")
        return _FAILED
    except Exception as error:
        if os.environ.get("TILEWRIGHT_TRACEBACK"):
            import traceback

            traceback.print_exc()
        _complain(
            f"tilewright: internal error: {type(error).__name__}: {error}\n"
            f"  note: this is a bug in Tilewright {__version__}, not in your program\n"
            "  help: please report it, with the output under TILEWRIGHT_TRACEBACK=1"
        )
        return _OUR_BUG


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, help=f"see `{self.prog} --help`")


def _dispatch(words: list[str]) -> int:
    name = words[0] if words else ""
    try:
        if name not in COMMANDS:
            return _no_command(words)
        command = importlib.import_module(f"{__name__}.{name}")
        parser = _Parser(prog=f"tilewright {name}", description=command.HELP, allow_abbrev=False)
        command.add_arguments(parser)
        args, left = parser.parse_known_intermixed_args(_json_last(words[1:]))
        if left:
            raise _unrecognized(left, parser)
    except SystemExit:  # argparse has printed the help
        return 0
    with contextlib.ExitStack() as stack:
        if getattr(args, "devices", None):  # its ranks have files to remove
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        if getattr(args, "json", None) == "-":
            stack.enter_context(printing_to_stderr())
        status: int = command.run(args)
    return status


def _unrecognized(left: list[str], parser: _Parser) -> UsageError:
    options = re.findall(r"--[\w-]+", parser.format_usage())
    remedy = f"see `{parser.prog} --help`"
    if left[0].startswith("--") and (near := nearest(left[0].partition("=")[0], options)):
        remedy = f"did you mean {near}? Otherwise {remedy}"
    elif "--dim" in options and re.fullmatch(r"(.*=)?\d+", left[-1]):
        remedy = f"write sizes as --dim m=512,n=64, with no space between them, or {remedy}"
    return UsageError(f"unrecognized arguments: {' '.join(left)}", help=remedy)


def _json_last(words: list[str]) -> list[str]:
    """Keeps `--json`, whose path is optional, from taking the source for its path."""
    for at, (word, following) in enumerate(itertools.pairwise(words)):
        if word == "--json" and (following.endswith(".py") or ".py:" in following):
            return [*words[:at], *words[at + 1 :], word]
    return words


def _no_command(words: list[str]) -> int:
    if words[:1] == ["--version"]:
        print(f"tilewright {__version__}")
        return 0
    if words and words[0] not in ("-h", "--help", "help"):
        raise UsageError(f"unknown command `{words[0]}`", help=choose_from(words[0], COMMANDS))
    if words[1:2] and words[1] in COMMANDS:
        return _dispatch([words[1], "--help"])
    rows = [
        "usage: tilewright [--version] COMMAND [SOURCE[:Selector]] [options]\n",
        "Write a tensor program once, see what it costs, and run it as native code.\n",
        "commands:",
        *(f"  {name:11}{importlib.import_module(f'{__name__}.{name}').HELP}" for name in COMMANDS),
        "\n`tilewright COMMAND --help` lists the options of a command.",
    ]
    print("\n".join(rows), file=sys.stdout if words else sys.stderr)
    return 0 if words else _BAD_USAGE


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    ours = issubclass(category, TilewrightWarning)
    _complain(str(message) if ours else f"tilewright: warning: {message}")


def _complain(text: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(text, file=sys.stderr)


def _abandon_stdout() -> None:
    """Drops output that cannot be written, or Python would try again at exit and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
