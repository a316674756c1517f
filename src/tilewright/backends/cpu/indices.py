"""C for the index of a loop, with what is known of its place between an access's jumps."""

from __future__ import annotations

from tilewright.sym import Int


class Beyond(str):
    """An index that is `offset` more than `base`, a multiple of `multiple` > `offset`."""

    base: str
    multiple: int
    offset: int

    def __new__(cls, base: str, multiple: int, offset: int) -> Beyond:
        index = super().__new__(cls, f"({base} + {offset})")
        index.base, index.multiple, index.offset = base, multiple, offset
        return index

    def nests_with(self, size: Int) -> bool:
        return isinstance(size, int) and (self.multiple % size == 0 or size % self.multiple == 0)


class Within(Beyond):
    """An index that no jump parts from `base`, in any lane."""

    def __new__(cls, base: str, offset: str) -> Within:
        index = str.__new__(cls, f"({base} + {offset})")
        index.base, index.offset = base, 0
        return index

    def nests_with(self, size: Int) -> bool:
        return True
