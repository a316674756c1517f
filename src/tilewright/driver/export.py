"""`export`: from a program to the files that a C program builds with."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

from tilewright.backends.abi.weights import MAGIC, Weights
from tilewright.backends.abi.wrapper import Sources
from tilewright.backends.c_text import identifier
from tilewright.frontend.imported import constants_of
from tilewright.pipeline.workload import Workload
from tilewright.runtime import toolchain
from tilewright.tuning.lookup import under_schedule

_MARK = b"_abi_version"


class Exported(NamedTuple):
    name: str
    sources: Sources

    @property
    def library(self) -> str:
        return f"lib{self.name}.{'dylib' if sys.platform == 'darwin' else 'so'}"

    def files(self, with_library: bool) -> dict[str, bytes]:
        header, source, suffix, flags, build, weights = self.sources
        files = {f"{self.name}.h": header.encode(), f"{self.name}{suffix}": source.encode()}
        files |= {f"{self.name}.weights": weights.content()} if weights else {}
        if with_library and not build:
            whole = source.replace(f'#include "{self.name}.h"', header, 1)
            files[self.library] = toolchain.build_library(
                whole, [*flags, *self._linking]
            ).read_bytes()
        return files

    def command(self, folder: Path) -> list[str]:
        """What builds the library from the files in `folder`."""
        _, _, suffix, flags, build, _ = self.sources
        paths = [str(folder / f"{self.name}{suffix}"), "-o", str(folder / self.library)]
        if build:
            return [*build, *paths]
        return ["cc", *flags, "-shared", "-fPIC", *paths, *self._linking, "-lm"]

    @property
    def _linking(self) -> list[str]:
        """The library is known by its name alone."""
        if sys.platform == "darwin":
            return [f"-Wl,-install_name,@rpath/{self.library}"]
        return [f"-Wl,-soname,{self.library}"]


def is_exported(content: bytes) -> bool:
    """Whether a header, a source, a library or a file of weights came from `export`."""
    if content.startswith(MAGIC):
        return True
    return _MARK in content and (b"TILEWRIGHT_ABI_VERSION" in content or b"\0" in content)


def export(workload: Workload, name: str | None, schedule: object, with_library: bool) -> Exported:
    """The weights go in a file, if there is an array for each."""
    function, backend = workload.function, workload.backend
    name = name or identifier(function.name)
    code = backend.generate(under_schedule(workload, schedule, workload.replay).program)
    arrays, weights = workload.traced.weights, None
    if arrays and arrays.keys() == {
        at for at, param in enumerate(function.params) if param.is_const
    }:
        are_own = bool(constants_of(workload.traced.program, function))
        weights = Weights(arrays, are_own, may_pack=with_library)
    return Exported(name, backend.export(name, function, workload.options, code, weights))
