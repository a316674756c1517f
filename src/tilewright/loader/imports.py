"""What a loaded file can import: its siblings, and the package that it lies in."""

from __future__ import annotations

import inspect
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import machinery
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


class _Siblings(machinery.FileFinder):
    """Finds the modules in a folder, but not for the imports that an installed package makes as
    it loads: a sibling named `kernels` is not the optional dependency of that name."""

    def find_spec(self, fullname: str, target: Any = None) -> ModuleSpec | None:
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        importer = Path(frame.f_code.co_filename if frame else self.path).resolve()
        for place in (*site.getsitepackages(), site.getusersitepackages()):
            installed = Path(place).resolve()
            if importer.is_relative_to(installed) and not Path(self.path).is_relative_to(installed):
                return None
        return super().find_spec(fullname, target)


class _OwnPackage:
    """Finds the outermost package around a folder, and nothing else that lies beside it."""

    def __init__(self, folder: Path) -> None:
        while (folder.parent / "__init__.py").is_file() and folder != folder.parent:
            folder = folder.parent
        self._root = folder
        self.found: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._root.name or not (self._root / "__init__.py").is_file():
            return None
        self.found.add(name)
        return PathFinder.find_spec(name, [str(self._root.parent)])


@contextmanager
def importing_beside(folder: Path) -> Iterator[None]:
    """Lets a file import its siblings, and forgets them, so that another folder's can follow."""
    before, wrote_none = set(sys.modules), sys.dont_write_bytecode
    package = _OwnPackage(folder)
    sys.path.insert(0, str(folder))
    sys.path_importer_cache[str(folder)] = _Siblings(str(folder), *_LOADERS)
    sys.meta_path.append(package)
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_none
        new = set(sys.modules) - before
        own = {name for name in new if "." not in name and _is_in(sys.modules[name], folder)}
        for name in new:
            if name.partition(".")[0] in own | package.found:
                del sys.modules[name]
        sys.meta_path.remove(package)
        sys.path_importer_cache.pop(str(folder), None)
        if str(folder) in sys.path:
            sys.path.remove(str(folder))


def _is_in(module: ModuleType | None, folder: Path) -> bool:
    spec = getattr(module, "__spec__", None)
    places = (spec.submodule_search_locations or [spec.origin]) if spec else []
    return any(place and Path(place).parent == folder for place in places)
