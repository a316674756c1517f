"""C source to a shared library, through the user's compiler and the cache."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tilewright.errors import InternalError, ToolchainError
from tilewright.runtime import cache
from tilewright.target.host import unbound

_VARIABLES = ("TILEWRIGHT_CC", "CC")
_DEFAULTS = ("cc", "gcc", "clang")
_ZIG = ("cc", "-mcpu=baseline", "-g0", "-fno-sanitize=undefined")
"""Zig's Clang would otherwise use every instruction of this processor, and add checks."""
_OUR_FLAGS = ("-shared", "-fPIC", "-pipe")
_QUICKER_GCC = (
    *("-fno-tree-vrp", "-fno-tree-pre", "-fno-tree-pta", "-fno-gcse", "-fno-code-hoisting"),
    *("-fno-thread-jumps", "-fno-rerun-cse-after-loop", "-fno-use-linker-plugin"),
    *("-fno-tree-bit-ccp", "-fno-ipa-bit-cp", "-fno-ipa-icf", "-fno-dse", "-fno-tree-dse"),
)
"""These passes take over a fifth of GCC's time on a kernel, and do not make it faster. Scheduling
takes 4% more, and stays: a skinny matmul is 3% slower without it."""
_PROBE = "#include <math.h>\n#include <pthread.h>\n#include <stdint.h>\nint probe(void){return 0;}"
_INSTALL = (
    "install GCC or Clang (`apt install gcc libc6-dev`, or `xcode-select --install` on macOS), "
    'or the extra that brings one (pip install ".[cc]"), or name one in TILEWRIGHT_CC'
)


def find_compiler() -> list[str]:
    """The command that compiles C: a program's absolute path, then any arguments."""
    for variable in _VARIABLES:
        if setting := os.environ.get(variable, "").strip():
            words = [setting]
            if not shutil.which(setting):
                with contextlib.suppress(ValueError):
                    words = shlex.split(setting)
            if program := shutil.which(words[0]):
                return [os.path.abspath(program), *words[1:]]
            raise ToolchainError(
                f"{variable} names the C compiler `{setting}`, which was not found",
                help=f"correct {variable}, or unset it to use cc, gcc or clang from PATH",
            )
    for name in _DEFAULTS:
        if program := shutil.which(name):
            return [os.path.abspath(program)]
    if (wheel := importlib.util.find_spec("ziglang")) and wheel.origin:
        return [str(Path(wheel.origin).with_name("zig")), *_ZIG]
    raise ToolchainError(
        "no C compiler was found: cc, gcc and clang are not on PATH", help=_INSTALL
    )


def for_kernels(flags: Sequence[str]) -> list[str]:
    """`flags`, and those that shorten this compiler's work on generated code."""
    is_gcc = "gcc" in Path(find_compiler()[0]).resolve().name and sys.platform == "linux"
    return [*flags, *(_QUICKER_GCC if is_gcc else ())]


def build_library(source: str, flags: Sequence[str], parts: Sequence[str] = ()) -> Path:
    """The shared library that `source` compiles to. A cache hit starts no process.

    With several `parts`, as many compilers run at once, each with one of them before the source.
    """
    compiler = find_compiler()
    key = cache.key_of(source, [*_OUR_FLAGS, *flags], _identity(compiler), _machine(flags))
    return cache.find(key) or cache.store(key, ".so", _compile(compiler, source, flags, parts))


def load_library(source: str, flags: Sequence[str], parts: Sequence[str] = ()) -> ctypes.CDLL:
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(build_library(source, flags, parts)))
    # The cache may have just been emptied, or lie on a file system that forbids running code.
    try:
        path = build_library(source, flags, parts)
        copy = cache.store(path.parent.name, ".so", path.read_bytes(), private=True)
        return ctypes.CDLL(str(copy))
    except OSError as error:
        raise ToolchainError(
            f"the code that `{shlex.join(find_compiler())}` built cannot be loaded: {error}",
            help="name a compiler for this machine in TILEWRIGHT_CC, and keep "
            "TILEWRIGHT_CACHE_DIR on a file system that is not mounted noexec",
        ) from None


def _identity(compiler: Sequence[str]) -> list[object]:
    """What changes when the compiler is replaced, behind a launcher such as ccache too."""
    identity: list[object] = [*compiler]
    for program in filter(None, map(shutil.which, compiler)):
        status = os.stat(program)
        identity += [os.path.realpath(program), status.st_size, status.st_mtime_ns]
    return identity


def _machine(flags: Sequence[str]) -> list[object]:
    """What must agree between two machines that share a cache."""
    import platform

    machine: list[object] = [sys.platform, platform.machine()]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        machine.append(os.confstr("CS_GNU_LIBC_VERSION"))
    if any(flag.endswith("=native") for flag in flags):
        machine.append(platform.node())
    return machine


def _compile(
    compiler: Sequence[str], source: str, flags: Sequence[str], parts: Sequence[str]
) -> bytes:
    library, complaint = _attempt(compiler, source, flags, parts)
    if library:
        return library
    name = shlex.join(compiler)
    probed, probe_complaint = _attempt(compiler, _PROBE, flags)
    if not probed:
        raise ToolchainError(
            f"`{name}` cannot build a small C library with the flags `{shlex.join(flags)}`",
            notes=probe_complaint[:5],
            help=_INSTALL,
        )
    if not any("error" in line for line in complaint) or any(
        "No space left" in line or "Killed" in line for line in complaint
    ):
        raise ToolchainError(
            f"`{name}` stopped before it finished",
            notes=complaint[:5],
            help="check that there is free memory, and free space in TMPDIR",
        )
    raise InternalError("\n".join([f"`{name}` refused the generated C:", *complaint[:30]]))


def _spelled(compiler: Sequence[str], flags: Sequence[str]) -> Sequence[str]:
    """Flags come as GCC and Clang spell them. To Zig, a version of Arm is one more feature."""
    if Path(compiler[0]).name != "zig":
        return flags
    return [re.sub(r"^-march=arm(v\d+)\.(\d+)-a", r"-mcpu=baseline+\1_\2a", flag) for flag in flags]


def _attempt(
    compiler: Sequence[str], source: str, flags: Sequence[str], parts: Sequence[str] = ()
) -> tuple[bytes, list[str]]:
    """The library, which is empty on failure, and the lines that the compiler printed."""
    flags = _spelled(compiler, flags)

    def run(*words: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(
            [*compiler, *_OUR_FLAGS, *words],
            cwd=folder,
            env={**os.environ, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def run_part(part: int) -> subprocess.CompletedProcess[bytes]:
        Path(folder, f"{part}.c").write_text(f'{parts[part]}\n#include "kernel.c"\n')
        return run("-c", f"{part}.c", "-o", f"{part}.o", *flags)

    try:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder, unbound():
            Path(folder, "kernel.c").write_bytes(source.encode(errors="backslashreplace"))
            inputs, failed = ["kernel.c"], []
            if (count := len(parts)) > 1:
                with ThreadPoolExecutor(count) as pool:
                    failed = [done for done in pool.map(run_part, range(count)) if done.returncode]
                inputs = [f"{part}.o" for part in range(count)]
            done = failed[0] if failed else run(*inputs, "-o", "kernel.so", *flags, "-lm")
            library = Path(folder, "kernel.so")
            if done.returncode == 0 and library.is_file():
                return library.read_bytes(), []
    except OSError as error:
        return b"", [str(error)]
    lines = done.stdout.decode(errors="replace").splitlines()
    return b"", lines or [f"it wrote no library, and its exit status was {done.returncode}"]
