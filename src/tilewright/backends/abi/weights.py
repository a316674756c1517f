"""The file of weights that an exported program maps. `include/weights.h` reads it.

It starts with 64-bit words in the machine's byte order: the magic, the version, the program's key,
the file's size, and Fletcher's two sums of all that follows the header. Then come the sections.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.lazy import Array, np

MAGIC = b"TWWEIGHT"
VERSION = 1
_ALIGNMENT = 256
"""Of each section. The header takes as much."""
_WORDS_AT_ONCE = 1 << 16


class Weights(NamedTuple):
    """What `export` is to store."""

    arrays: Mapping[int, Array]
    """By position, one for each `ConstTensor`."""
    are_own: bool
    """The program brought them, so its caller has none to pass."""
    may_pack: bool
    """This machine may build and run the code that packs them."""


class WeightsFile:
    """It has a section for each weight, which is empty if only its packed form is read, and then
    one for each packed buffer, unless the library is to pack them as it loads."""

    def __init__(
        self, weights: Weights, source: str, unread: frozenset[int], packed: Sequence[Array] = ()
    ) -> None:
        self.are_own, self.is_packed = weights.are_own, bool(packed)
        plain = sorted(weights.arrays.items())
        sections = [np.empty(0) if packed and at in unread else x for at, x in plain]
        self._sections = [*sections, *packed]
        rooms = (-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for x in self._sections)
        *self._starts, self._size = itertools.accumulate(rooms, initial=_ALIGNMENT)
        code = re.sub(r"(?s)/\*.*?\*/", "", source)
        digest = hashlib.sha256(f"{code}{self._starts}{self._size}".encode()).digest()
        self._key = int.from_bytes(digest[:8], "little")

    def tables(self) -> list[str]:
        """The C that `weights.h` needs. A section that is empty starts at 0."""
        pairs = zip(self._starts, self._sections, strict=True)
        starts = ", ".join(str(start if x.nbytes else 0) for start, x in pairs)
        facts = {"version": VERSION, "key": self._key, "bytes": self._size}
        return [
            *(f"#define ABI_FILE_{name.upper()} {value}ull" for name, value in facts.items()),
            f"#define ABI_FILE_IS_PACKED {int(self.is_packed)}",
            f"static const size_t abi_sections[] = {{{starts}}};",
        ]

    def content(self) -> Array:
        data = np.zeros(self._size, np.uint8)
        for start, x in zip(self._starts, self._sections, strict=True):
            np.ndarray(x.shape, x.dtype.newbyteorder("="), data, start)[...] = x
        words, first, second = data.view(np.uint64), 0, 0
        for at in range(_ALIGNMENT // 8, len(words), _WORDS_AT_ONCE):
            sums = np.cumsum(words[at : at + _WORDS_AT_ONCE]) + np.uint64(first)
            first, second = int(sums[-1]), (second + int(sums.sum())) % (1 << 64)
        words[1:6] = np.array([VERSION, self._key, self._size, first, second], np.uint64)
        data[:8] = [*MAGIC]
        return data
