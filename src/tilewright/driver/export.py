"""`export`: from a program to the files that a C program builds with."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tilewright import frontend
from tilewright.backends.abi.wrapper import Sources
from tilewright.backends.c_text import identifier
from tilewright.backends.cpu import export as cpu
from tilewright.backends.cuda import export as cuda
from tilewright.driver.compile import warn_about
from tilewright.errors import ArgumentError
from tilewright.pipeline.workload import Workload
from tilewright.runtime import signature, toolchain
from tilewright.target import Target

_MARK = b"_abi_version"


class Exported(NamedTuple):
    name: str
    sources: Sources

    @property
    def library(self) -> str:
        return f"lib{self.name}.{'dylib' if sys.platform == 'darwin' else 'so'}"

    def files(self, with_library: bool) -> dict[str, bytes]:
        header, source, suffix, flags = self.sources
        files = {f"{self.name}.h": header.encode(), f"{self.name}{suffix}": source.encode()}
        if with_library:
            whole = source.replace(f'#include "{self.name}.h"', header, 1)
            files[self.library] = toolchain.build_library(
                whole, [*flags, *self._linking]
            ).read_bytes()
        return files

    def command(self, folder: Path) -> list[str]:
        """What builds the library from the files in `folder`."""
        _, _, suffix, flags = self.sources
        paths = [str(folder / f"{self.name}{suffix}"), "-o", str(folder / self.library)]
        if suffix == ".cu":
            return ["nvcc", *flags, "-shared", "-Xcompiler=-fPIC", *paths]
        return ["cc", *flags, "-shared", "-fPIC", *paths, *self._linking, "-lm"]

    @property
    def _linking(self) -> list[str]:
        """The library is known by its name alone."""
        if sys.platform == "darwin":
            return [f"-Wl,-install_name,@rpath/{self.library}"]
        return [f"-Wl,-soname,{self.library}"]


def is_exported(content: bytes) -> bool:
    """Whether a header, a source or a library came from `export`."""
    return _MARK in content and (b"TILEWRIGHT_ABI_VERSION" in content or b"\0" in content)


def export(
    program: Any,
    name: str | None,
    gpu: Target | None,
    dims: Mapping[str, int],
    donate: Iterable[str],
    isa: str | None,
    schedule: object,
) -> Exported:
    function = frontend.trace(program, dims)
    warn_about(function)
    name = name or identifier(function.name)
    weights = frozenset(at for at, param in enumerate(function.params) if param.is_const)
    donated = signature.named(function, donate, "to donate")
    for parameter in donated:
        if parameter.is_const:
            raise ArgumentError(
                f"`{parameter.name}` is a weight, and cannot be donated",
                span=parameter.span,
                help="declare it as a Tensor, not a ConstTensor",
            )
    positions = frozenset(parameter.position for parameter in donated)
    code = Workload(program, dims, function, weights, positions, gpu, isa).build(schedule)
    if gpu:
        return Exported(name, cuda.sources(name, function, positions, code))
    return Exported(name, cpu.sources(name, function, positions, code.host, code.code, code.isa))
