"""Runs PTX on the CPU, and reports the races and stray accesses that a GPU would let pass.

Python parses the text and assembles each kernel; the interpreter in `core/` runs it. The caller
compiles `core_source()` with `CORE_FLAGS` and gives the library to `Simulator`.
"""

from tilewright.ptxsim.address_space import Memory
from tilewright.ptxsim.counts import Counts, InstructionCounts
from tilewright.ptxsim.faults import Fault, Location
from tilewright.ptxsim.module import PtxModule, Simulator
from tilewright.ptxsim.native import CORE_FLAGS, core_source
from tilewright.ptxsim.tensor_maps import tensor_map

__all__ = [
    "CORE_FLAGS",
    "Counts",
    "Fault",
    "InstructionCounts",
    "Location",
    "Memory",
    "PtxModule",
    "Simulator",
    "core_source",
    "tensor_map",
]
