"""Brings a model's weights into memory, and keeps the rest of it in the cache.

Parsing a file copies its weights twice, and takes longer than all else in a warm start. So a
model is pickled with the place of each weight in its stead, and is always loaded from that pickle.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import math
import mmap
import os
import pickle
import time
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewright.errors import ArgumentError, ProgramError
from tilewright.lazy import Array
from tilewright.onnx.model import DOUBLE, DTYPES, External, Graph, Model
from tilewright.pipeline.cache import cached
from tilewright.runtime.memory import ALIGNMENT, allocate

_LEAST_LEFT_IN_FILE = 4096
_MOST_MISSES = 8
"""Weights that a file holds in another form than memory's each cost a search of all of it."""


def _stamp(facts: os.stat_result) -> tuple[int, ...]:
    return facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


@functools.cache
def _package_stamp() -> tuple[int, ...]:
    spec = importlib.util.find_spec("onnx")
    assert spec and spec.origin
    return _stamp(os.stat(spec.origin))


def definition_of(*call: Any) -> Graph:
    """As `definitions.definition`."""

    def define() -> Graph:
        from tilewright.onnx.definitions import definition

        return definition(*call)

    return cached(("onnx op", _package_stamp(), call), define)


def load_model(path: Path) -> Model:
    try:
        with open(path, "rb") as file:
            facts = os.fstat(file.fileno())
            tick = 2e9 if facts.st_ctime_ns % 10**6 == 0 else 5e7  # of the file system's clock
            key = ("onnx file", _package_stamp(), str(path), _stamp(facts))
            dump = functools.partial(_dump, path, file)
            is_settled = time.time_ns() - facts.st_ctime_ns > tick
            content, room = cached(key, dump) if is_settled else dump()
            loader = _Loader(content, room, path, file)
            model: Model = loader.load()
    except OSError as error:
        raise ArgumentError(
            f"cannot read {error.filename or path}: {error.strerror}",
            help="give the path of an ONNX file that you may read",
        ) from None
    return model._replace(files={path: facts for path, (facts, _) in loader.mapped.items()})


def require_unchanged(model: Model) -> None:
    """A mapping outlives a file that is deleted or replaced, but shows a write to it."""
    for path, before in model.files.items():
        with contextlib.suppress(OSError):
            if (
                os.path.samestat(now := path.stat(), before)
                and _stamp(now)[:-1] != _stamp(before)[:-1]
            ):
                raise ProgramError(f"{path} has changed since it was loaded", help="load it again")


def _dump(path: Path, file: BinaryIO) -> tuple[bytes, int]:
    """The pickle, and the bytes of memory for the weights that it leaves in the file."""
    from tilewright.onnx.reader import read_model

    model, content = read_model(path, file), io.BytesIO()
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        (dumper := _Dumper(content, data)).dump(model)
    return content.getvalue(), dumper.room


class _Dumper(pickle.Pickler):
    def __init__(self, content: io.BytesIO, data: mmap.mmap) -> None:
        super().__init__(content)
        self._data, self._next, self._misses, self.room = data, 0, 0, 0

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, External):
            return [*obj]
        is_large = isinstance(obj, np.ndarray) and obj.nbytes >= _LEAST_LEFT_IN_FILE
        if not is_large or self._misses > _MOST_MISSES:
            return None
        own = obj.tobytes()
        start = self._data.find(own[:64], self._next)  # they come in the file's order
        if start < 0 or self._data[start : start + len(own)] != own:
            start = self._data.find(own, 0)
        if start < 0:
            self._misses += 1
            return None
        self._next, place = start + len(own), self.room
        self.room += -(-len(own) // ALIGNMENT) * ALIGNMENT
        return start, place, obj.shape, obj.dtype


class _Loader(pickle.Unpickler):
    """Weights in the model's own file are not aligned there, so they are read and not mapped."""

    def __init__(self, content: bytes, room: int, path: Path, file: BinaryIO) -> None:
        super().__init__(io.BytesIO(content))
        self._memory, self._path, self._file = allocate((room,), np.dtype(np.uint8)), path, file
        self.mapped: dict[Path, tuple[os.stat_result, Array]] = {}

    def persistent_load(self, pid: Any) -> Array:
        if isinstance(pid, list):
            return self._external(*pid)
        start, place, shape, dtype = pid
        array = np.ndarray(shape, dtype, self._memory, place)
        os.preadv(self._file.fileno(), [self._memory[place : place + array.nbytes]], start)
        return array

    def _external(self, name: str, fields: Any, code: int, shape: tuple[int, ...]) -> Array:
        location, dtype = str(fields.get("location", "")), DTYPES[code]
        path = self._path.parent / location.replace("\\", "/").replace("\0", "?")
        problem = f"the weight `{name}` of {self._path} is in {path}"
        allowed = self._path.parent.resolve(), self._path.resolve().parent  # a hub's cache links
        if not any(map(Path(os.path.realpath(path)).is_relative_to, allowed)):
            raise ProgramError(
                f"{problem}, which is outside the model's folder",
                help="a model may read only its own folder: save it with its data beside it",
            )
        if not path.is_file():
            raise ProgramError(
                f"{problem}, which is missing", help="keep that file beside the model"
            )
        count, facts = math.prod(shape), path.stat()
        size = -(-count * (64 if code == DOUBLE else dtype.bits) // 8)
        start, length = (str(fields.get(*pair)) for pair in (("offset", 0), ("length", size)))
        is_inside = start.isdecimal() and int(start) + size <= facts.st_size
        if not is_inside or length != str(size) or min(shape, default=0) < 0:
            raise ProgramError(
                f"{problem}, which does not have its {size:,} bytes from byte {start} on",
                help="export or download it again",
            )
        if size and path not in self.mapped:
            self.mapped[path] = facts, np.asarray(np.memmap(path, mode="r"))
        data = self.mapped[path][1][int(start) :][:size] if size else np.empty(0, np.uint8)
        if dtype.bits == 4:
            data = np.stack([data & 15, data >> 4], -1).ravel()[:count]
        stored = data.view(np.float64 if code == DOUBLE else dtype.numpy)
        return stored.astype(dtype.numpy, copy=False).reshape(shape)
