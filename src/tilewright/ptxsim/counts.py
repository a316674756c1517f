"""What launches did, in total and by instruction."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tilewright.ptxsim.assembler import PtxKernel
from tilewright.ptxsim.encoding import COUNT

_NAMES = [name for name in COUNT if name != "end"]


@dataclass(frozen=True)
class _Totals:
    """`instructions` counts a warp's execution as one. A sector is 32 bytes of one warp's request.
    A wavefront is one pass of shared memory's 32 banks, and a conflict is each pass but the first.
    """

    instructions: int = 0
    tensor_core_instructions: int = 0
    tensor_core_flops: int = 0
    global_read_bytes: int = 0
    global_write_bytes: int = 0
    global_read_sectors: int = 0
    global_write_sectors: int = 0
    shared_wavefronts: int = 0
    bank_conflicts: int = 0


@dataclass(frozen=True, kw_only=True)
class InstructionCounts(_Totals):
    kernel: str
    ptx_line: int
    opcode: str
    file: str | None
    line: int | None


@dataclass(frozen=True)
class Counts(_Totals):
    """`Counts()` is zero, and counts add up with `+`."""

    _tables: dict[PtxKernel, NDArray[np.uint64]] = field(
        default_factory=dict, repr=False, compare=False
    )

    @staticmethod
    def of(kernel: PtxKernel, table: NDArray[np.uint64]) -> Counts:
        """`table` has a row for each instruction and a column for each count."""
        return Counts(
            **dict(zip(_NAMES, table.sum(axis=0).tolist(), strict=True)), _tables={kernel: table}
        )

    def __add__(self, other: Counts) -> Counts:
        tables = dict(self._tables)
        for kernel, table in other._tables.items():
            tables[kernel] = tables[kernel] + table if kernel in tables else table
        return Counts(
            **{name: getattr(self, name) + getattr(other, name) for name in _NAMES}, _tables=tables
        )

    @functools.cached_property
    def by_instruction(self) -> tuple[InstructionCounts, ...]:
        """The instructions that ran, in the order of the text."""
        return tuple(
            InstructionCounts(
                **dict(zip(_NAMES, table[pc].tolist(), strict=True)),
                **kernel.site(pc)._asdict(),
                kernel=kernel.name,
                opcode=kernel.instructions[pc].opcode,
            )
            for kernel, table in self._tables.items()
            for pc in np.flatnonzero(table[:, COUNT["instructions"]]).tolist()
        )
