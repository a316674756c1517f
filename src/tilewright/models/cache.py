"""The memory of sequences: pages for attention, and a slot for the state of recurrent layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.backends.base import Backend
from tilewright.ir import DType
from tilewright.lazy import Array, np
from tilewright.models.layers.attention import PAGE


@dataclass
class Text:
    """The tokens of one sequence that the cache holds."""

    ids: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)


class Pool:
    """Arrays whose second axis is lent out. They double when none of it is free."""

    def __init__(self, types: Mapping[str, Any], backend: Backend) -> None:
        self._types, self._backend, self._size = types, backend, 0
        self.arrays: dict[str, Any] = {}
        self.free: list[int] = []

    def fill(self, held: list[int], count: int) -> None:
        if (lacking := count - len(held) - len(self.free)) > 0:
            self._grow(max(2 * self._size, self._size + lacking))
        held.extend(self.free.pop() for _ in range(count - len(held)))

    def _grow(self, size: int) -> None:
        for name, ((layers, _, *rest), dtype) in self._types.items():
            array = np.zeros((layers, size, *rest), DType.from_name(dtype).numpy)
            if self._size:
                array[:, : self._size] = self._backend.to_host(self.arrays[name], name)[
                    :, : self._size
                ]
            self.arrays[name] = self._backend.to_device(array)
        self.free[:0] = reversed(range(self._size, size))
        self._size = size


class Cache:
    def __init__(self, types: Mapping[str, Any], backend: Backend) -> None:
        paged = {"cache": types["cache"]}
        self._pages = Pool(paged, backend)
        self._slots = Pool({name: x for name, x in types.items() if name not in paged}, backend)
        self._is_recurrent = len(types) > len(paged)
        self._finished: list[Text] = []

    def open(self, prompts: Sequence[list[int]]) -> list[Text]:
        """Each prompt takes over what it has in common with the same row of the last batch, but
        for its last token. A recurrent state cannot go back, so it is kept whole or not at all."""
        old, self._finished = self._finished, []
        self._release(old[len(prompts) :])
        texts = [*old, *(Text() for _ in prompts)][: len(prompts)]
        for text, prompt in zip(texts, prompts, strict=True):
            pairs = enumerate(zip(text.ids, prompt[:-1], strict=False))
            common = next((n for n, (a, b) in pairs if a != b), min(len(text.ids), len(prompt) - 1))
            del text.ids[0 if self._is_recurrent and common < len(text.ids) else common :]
        return texts

    def close(self, texts: list[Text]) -> None:
        old, self._finished = self._finished, texts
        self._release(old)

    def _release(self, texts: Sequence[Text]) -> None:
        for text in texts:
            self._pages.free += text.pages
            self._slots.free += text.slots

    def arguments(self, texts: Sequence[Text], tokens: int) -> dict[str, Array]:
        """Those of a step that adds `tokens` to each text. The table's width is a power of two, so
        that a GPU can replay one graph for many steps."""
        counts = [-(-(len(text.ids) + tokens) // PAGE) for text in texts]
        table = np.empty((len(texts), 1 << (max(counts) - 1).bit_length()), np.int64)
        for row, text, count in zip(table, texts, counts, strict=True):
            self._pages.fill(text.pages, count)
            self._slots.fill(text.slots, 1)
            row[:count], row[count:] = text.pages[:count], text.pages[0]
        given = {"starts": np.array([len(text.ids) for text in texts], np.int64), "table": table}
        if self._is_recurrent:
            given["slots"] = np.array([text.slots[0] for text in texts], np.int64)
        return given | self._pages.arrays | self._slots.arrays

    def update(self, results: Sequence[Any]) -> None:
        rest = iter(results)
        for pool in (self._pages, self._slots):
            pool.arrays = {name: next(rest) for name in pool.arrays}
