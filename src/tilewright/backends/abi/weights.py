"""The file of weights that an exported program maps with `include/weights.h`, or the cache keeps.

It starts with 64-bit words in the machine's byte order: the magic, the version, the program's key,
the file's size, and Fletcher's two sums of all that follows the header. Then come the sections.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import mmap
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import BinaryIO, NamedTuple

from tilewright.files import replacing
from tilewright.lazy import Array, np
from tilewright.runtime import cache
from tilewright.runtime.memory import address, advise_huge_pages, allocate, as_bytes

MAGIC = b"TWWEIGHT"
VERSION = 1
_ALIGNMENT = 256
"""Of each section. The header takes as much."""
_WORDS_AT_ONCE = 1 << 16
_ROW = 1 << 12


class Weights(NamedTuple):
    """What `export` is to store."""

    arrays: Mapping[int, Array]
    """By position, one for each `ConstTensor`."""
    are_own: bool
    """The program brought them, so its caller has none to pass."""
    may_pack: bool
    """This machine may build and run the code that packs them."""


class Sections:
    """Where sections of these sizes start. `identity` tells its content from any other."""

    def __init__(self, identity: str, sizes: Iterable[int]) -> None:
        rooms = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)
        *self.starts, self.size = itertools.accumulate(rooms, initial=_ALIGNMENT)
        digest = hashlib.sha256(f"{identity}{self.starts}{self.size}".encode()).digest()
        self.key = int.from_bytes(digest[:8], "little")
        self._title = MAGIC + np.array([VERSION, self.key, self.size], np.uint64).tobytes()

    def header(self, data: Array) -> bytes:
        """The second sum counts each word once for each from it to the end. Sums along the rows
        and the columns of a block give that at the speed of memory."""
        words, first, second = data[_ALIGNMENT:].view(np.uint64), 0, 0
        counts = np.arange(_ROW, 0, -1, dtype=np.uint64)
        for at in range(0, len(words), _WORDS_AT_ONCE):
            block = words[at : at + _WORDS_AT_ONCE]
            rows = np.pad(block, (-len(block) % _ROW, 0)) if len(block) % _ROW else block
            rows = rows.reshape(-1, _ROW)
            sums = rows.sum(1).tolist()
            second += first * len(block) + int(rows.sum(0) @ counts)
            second += _ROW * sum(n * x for n, x in enumerate(reversed(sums)))
            first += sum(sums)
        return self._title + np.array([x % (1 << 64) for x in (first, second)], np.uint64).tobytes()

    def cached(self, key: str, pieces: Callable[[], Iterable[tuple[int, Array]]]) -> Array:
        """The file's bytes, mapped from the cache's entry `key`. If that is not this file, whole,
        it is written from `pieces` at their offsets. Failing that, they go in memory."""
        path = cache.find_weights(key)
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            if file.read(len(self._title)) == self._title and len(data := _map(file)) == self.size:
                header = self.header(data)
                if data[: len(header)].tobytes() == header:
                    return data
        data = None
        with contextlib.suppress(OSError):  # a mapping outlives a draft that cannot be renamed
            cache.make_room(path, self.size)
            with replacing(path) as file:
                file.truncate(self.size)
                for start, piece in pieces():
                    file.seek(start)
                    file.write(as_bytes(piece))
                    del piece
                file.seek(0)
                written = _map(file)
                file.write(self.header(written))
                data = written
        if data is None:
            data = allocate((self.size,), np.dtype(np.uint8), np.zeros)
            for start, piece in pieces():
                data[start : start + piece.nbytes] = as_bytes(piece)
                del piece
        return data


def _map(file: BinaryIO) -> Array:
    file.flush()
    data = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    advise_huge_pages(address(data), len(data))
    return data


class WeightsFile(Sections):
    """It has a section for each weight, which is empty if only its packed form is read, and then
    one for each packed buffer, unless the library is to pack them as it loads."""

    def __init__(
        self, weights: Weights, source: str, unread: frozenset[int], packed: Sequence[Array] = ()
    ) -> None:
        self.are_own, self.is_packed = weights.are_own, bool(packed)
        plain = sorted(weights.arrays.items())
        sections = [np.empty(0) if packed and at in unread else x for at, x in plain]
        self._sections = [*sections, *packed]
        super().__init__(re.sub(r"(?s)/\*.*?\*/", "", source), (x.nbytes for x in self._sections))

    def tables(self) -> list[str]:
        """The C that `weights.h` needs. A section that is empty starts at 0."""
        pairs = zip(self.starts, self._sections, strict=True)
        starts = ", ".join(str(start if x.nbytes else 0) for start, x in pairs)
        facts = {"version": VERSION, "key": self.key, "bytes": self.size}
        return [
            *(f"#define ABI_FILE_{name.upper()} {value}ull" for name, value in facts.items()),
            f"#define ABI_FILE_IS_PACKED {int(self.is_packed)}",
            f"static const size_t abi_sections[] = {{{starts}}};",
        ]

    def content(self) -> Array:
        data = np.zeros(self.size, np.uint8)
        for start, x in zip(self.starts, self._sections, strict=True):
            np.ndarray(x.shape, x.dtype.newbyteorder("="), data, start)[...] = x
        header = self.header(data)
        data[: len(header)] = [*header]
        return data
