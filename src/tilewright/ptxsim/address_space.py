"""Device memory: ranges of host memory, each at its own host address."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tilewright.ptxsim.native import RegionStruct


@dataclass(eq=False)
class MappedRange:
    start: int
    end: int
    name: str
    writable: bool
    initialized: NDArray[np.uint8] | None = None  # a flag for each byte; None if all are set

    def overlaps(self, start: int, end: int) -> bool:
        return self.start < end and start < self.end


class Memory:
    """What kernels may touch. The caller keeps each range alive while it is mapped.

    Ranges may overlap. An access must lie within one, and belongs to the latest that holds it,
    a writable one before a read-only one.
    """

    def __init__(self) -> None:
        self.buffers: list[MappedRange] = []

    def map(
        self, address: int, nbytes: int, name: str, writable: bool = True, initialized: bool = True
    ) -> None:
        flags = None if initialized else np.zeros(nbytes, np.uint8)
        self.buffers.append(MappedRange(address, address + nbytes, name, writable, flags))

    def forget(self, address: int, nbytes: int) -> None:
        """Makes a read of these bytes a fault again, until they are written."""
        for buffer in self.buffers:
            if buffer.overlaps(address, address + nbytes):
                if buffer.initialized is None:
                    buffer.initialized = np.ones(buffer.end - buffer.start, np.uint8)
                first = max(address - buffer.start, 0)
                buffer.initialized[first : address + nbytes - buffer.start] = 0


def regions(buffers: Sequence[MappedRange]) -> ctypes.Array[RegionStruct]:
    """The table that the core searches from its start."""
    writable = [buffer for buffer in reversed(buffers) if buffer.writable]
    ordered = writable + [buffer for buffer in reversed(buffers) if not buffer.writable]
    table = [
        RegionStruct(
            buffer.start,
            buffer.end,
            None if buffer.initialized is None else buffer.initialized.ctypes.data,
            buffer.name.encode(errors="replace"),
            buffer.writable,
            any(
                other is not buffer and other.overlaps(buffer.start, buffer.end)
                for other in writable
            ),
        )
        for buffer in ordered
    ]
    return (RegionStruct * len(table))(*table)
