"""NVIDIA's architectures and their matrix instructions, as data.

No other file tests a compute capability. Sizes and rates of particular chips are in `target/data/`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.ir import DType
from tilewright.layout.threads import WARP, Digit

WARPGROUP = 4 * WARP
BLOCK_REGISTERS, MOST_BLOCKS = 65536, (1 << 31) - 1
PTX_TYPES = {
    DType.f32: "f32",
    DType.f16: "f16",
    DType.bf16: "bf16",
    DType.fp8e4m3: "e4m3",
    DType.fp8e5m2: "e5m2",
    DType.i32: "s32",
    DType.i8: "s8",
    DType.u8: "u8",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class MatrixInstruction:
    name: str
    """In a schedule, and the key of its emitter in `body.py`."""
    mnemonic: str
    threads: int
    """Those that issue it together."""
    rows: int
    columns: int
    """At most."""
    depth_bytes: int = 32
    accumulators: Mapping[DType, DType]
    """For each dtype of operands that it takes, that of the sums."""
    promotes_below: int = 0
    """With operands of fewer bits its sums lose precision, so each is added to a second set."""
    lanes: tuple[Digit, ...] = (Digit(4, 1, 2), Digit(8, 0, 1))
    registers: tuple[Digit, ...] = (Digit(2, 1, 1), Digit(2, 0, 8), Digit(2, 1, 8))
    """With `lanes`, how a warp holds a 16 × 16 block of the result. Rows are axis 0."""
    from_registers: tuple[bool, bool] = (True, True)
    """Whether the left and the right operand may be in registers, and not in shared memory."""
    transposes_from: int = 0
    """Operands of fewer bits must have their depth contiguous in shared memory."""
    is_async: bool = False
    """The threads go on while it runs, and wait for its result later."""
    fence: str = ""
    """What must precede a barrier, for it to see the threads' writes to shared memory."""

    def shape(self, dtype: DType, columns: int) -> str:
        return f"m{self.rows}n{columns}k{self.depth_bytes // dtype.itemsize}"


_HALF = dict.fromkeys((DType.f16, DType.bf16), DType.f32)
_FP8 = dict.fromkeys((DType.fp8e4m3, DType.fp8e5m2), DType.f32)
_INT8 = dict.fromkeys((DType.i8, DType.u8), DType.i32)

MMA = MatrixInstruction(
    name="mma",
    mnemonic="mma.sync",
    threads=WARP,
    rows=16,
    columns=8,
    accumulators=_HALF | _FP8 | _INT8,
)
WGMMA = MatrixInstruction(
    name="wgmma",
    mnemonic="wgmma",
    threads=WARPGROUP,
    rows=64,
    columns=256,
    accumulators=_HALF | _FP8,
    promotes_below=16,
    from_registers=(True, False),
    transposes_from=16,
    is_async=True,
    fence="tw_publish(); ",
)


@dataclass(frozen=True)
class Architecture:
    mma: MatrixInstruction | None = None
    """That of one warp, which takes any shape. Without it, no code is generated."""
    async_mma: MatrixInstruction | None = None
    """A faster one, which is used where a product's shape allows."""
    has_tma: bool = False
    has_clusters: bool = False
    suffix: str = ""
    """As in `sm_90a`: it unlocks `async_mma`, and ties the code to one compute capability."""
    is_data_centre: bool = False

    @property
    def has_dependent_launch(self) -> bool:
        return self.has_clusters  # both came with sm_90

    def takes(self, dtype: DType, into: DType = DType.f32) -> bool:
        """Whether tensor cores multiply these operands into sums of this dtype."""
        return self.mma is not None and self.mma.accumulators.get(dtype) is into

    def promotes(self, dtype: DType) -> bool:
        """Whether a product of these operands needs a second set of accumulators."""
        return self.async_mma is not None and dtype.bits < self.async_mma.promotes_below


_AMPERE = replace(MMA, accumulators=_HALF | _INT8)
ARCHITECTURES = {
    80: Architecture(_AMPERE, is_data_centre=True),
    86: Architecture(_AMPERE),
    89: Architecture(MMA),
    90: Architecture(MMA, WGMMA, has_tma=True, has_clusters=True, suffix="a", is_data_centre=True),
    100: Architecture(MMA, has_tma=True, has_clusters=True, suffix="a", is_data_centre=True),
    110: Architecture(MMA, has_tma=True, has_clusters=True),
}
"""By compute capability."""


def architecture_of(capability: int) -> Architecture:
    """One that is not listed has what the one before it has without a suffix."""
    if capability in ARCHITECTURES:
        return ARCHITECTURES[capability]
    earlier = [ARCHITECTURES[known] for known in sorted(ARCHITECTURES) if known < capability]
    return replace(earlier[-1], async_mma=None, suffix="") if earlier else Architecture()
