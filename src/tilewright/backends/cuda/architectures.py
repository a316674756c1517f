"""NVIDIA's architectures and their matrix instructions, as data.

No other file tests a compute capability. Sizes and rates of particular chips are in `target/data/`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.ir import DType
from tilewright.layout.threads import WARP, Digit

WARPGROUP = 4 * WARP
TENSOR_LANES, TENSOR_COLUMNS = 128, 512
"""Tensor memory, in words."""
BLOCK_REGISTERS, MOST_BLOCKS = 65536, (1 << 31) - 1
PTX_TYPES = {
    DType.f32: "f32",
    DType.f16: "f16",
    DType.bf16: "bf16",
    DType.fp8e4m3: "e4m3",
    DType.fp8e5m2: "e5m2",
    DType.f4e2m1: "e2m1",
    DType.i32: "s32",
    DType.i8: "s8",
    DType.u8: "u8",
}


class BlockScaling(NamedTuple):
    """Each `group` of codes along the depth of a product has a scale."""

    codes: DType
    scales: DType
    group: int

    @property
    def per_step(self) -> int:
        """The scales of a row that one instruction takes."""
        return 256 // self.codes.bits // self.group

    @property
    def is_signed(self) -> bool:
        return self.scales is not DType.f8e8m0

    @property
    def name(self) -> str:
        return f"{self.codes}_by_{self.group}"

    @property
    def qualifiers(self) -> str:
        return f"kind::{BLOCK_SCALINGS[self]}.block_scale.scale_vec::{self.per_step}X"


BLOCK_SCALINGS = {
    BlockScaling(DType.fp8e4m3, DType.f8e8m0, 32): "mxf8f6f4",
    BlockScaling(DType.fp8e5m2, DType.f8e8m0, 32): "mxf8f6f4",
    BlockScaling(DType.f4e2m1, DType.f8e8m0, 32): "mxf4",
    BlockScaling(DType.f4e2m1, DType.fp8e4m3, 16): "mxf4nvf4",
}
"""mxfp8, mxfp4 and nvfp4, each with the kind of its instructions."""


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
    in_tensor_memory: bool = False
    """Its sums are there, and a warp of its own issues it. `threads` read them."""
    takes_scales: bool = False
    """It has a form for each of `BLOCK_SCALINGS`."""
    speedup: float = 1
    """An estimate, over `mma.sync` on the same chip."""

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
    speedup=1.5,
)
TCGEN05 = MatrixInstruction(
    name="tcgen05",
    mnemonic="tcgen05",
    threads=WARPGROUP,
    rows=64,
    columns=256,
    accumulators=MMA.accumulators,
    from_registers=(True, False),
    is_async=True,
    in_tensor_memory=True,
    takes_scales=True,
    speedup=3,
)


@dataclass(frozen=True)
class Architecture:
    mma: MatrixInstruction | None = None
    """That of one warp, which takes any shape. Without it, no code is generated."""
    async_mma: MatrixInstruction | None = None
    """A faster one, which is used where a product's shape allows."""
    has_tma: bool = False
    has_clusters: bool = False
    """With multicast."""
    feeds_mma: bool = False
    """TMA loads for every loop on tensor cores, and not only for those of `async_mma`."""
    pace: int = 1
    """The products of an SM for each byte that it loads, as a multiple of the usual."""
    suffix: str = ""
    """As in `sm_90a`: it ties the code to one chip. `async_mma`, `feeds_mma` and scales need it."""
    is_data_centre: bool = False

    @property
    def has_dependent_launch(self) -> bool:
        return self.has_tma  # both came with sm_90

    @property
    def has_tensor_memory(self) -> bool:
        return self.async_mma is not None and self.async_mma.in_tensor_memory

    @property
    def warpgroup_mma(self) -> MatrixInstruction | None:
        """`async_mma`, if it sums into the registers of the warps that issue it."""
        return None if self.has_tensor_memory else self.async_mma

    def takes(self, dtype: DType, into: DType = DType.f32) -> bool:
        """Whether tensor cores multiply these operands into sums of this dtype."""
        return self.mma is not None and self.mma.accumulators.get(dtype) is into

    @property
    def takes_scales(self) -> bool:
        return any(own and own.takes_scales for own in (self.mma, self.async_mma))

    def slowdown(self, is_wanted: bool | None, is_async: bool) -> float:
        """Of a kernel's products, by whether its schedule wants `async_mma` and it has that. The
        model of a chip with `wgmma` was fitted to the kernels that could not have it too."""
        if self.async_mma is None or (is_wanted is not False and (is_async or self.warpgroup_mma)):
            return 1
        return self.async_mma.speedup

    def promotes(self, dtype: DType) -> bool:
        """Whether a product of these operands needs a second set of accumulators."""
        return self.async_mma is not None and dtype.bits < self.async_mma.promotes_below


_AMPERE = replace(MMA, accumulators=_HALF | _INT8)
_HOPPER = Architecture(MMA, WGMMA, has_tma=True, has_clusters=True, suffix="a", is_data_centre=True)
ARCHITECTURES = {
    80: Architecture(_AMPERE, is_data_centre=True),
    86: Architecture(_AMPERE),
    89: Architecture(MMA),
    90: _HOPPER,
    100: replace(_HOPPER, async_mma=TCGEN05, feeds_mma=True, pace=2),
    110: Architecture(MMA, has_tma=True, has_clusters=True),
    120: Architecture(replace(MMA, takes_scales=True), has_tma=True, feeds_mma=True, suffix="a"),
}
"""By compute capability."""


def architecture_of(capability: int) -> Architecture:
    """One that is not listed has what the one before it has without a suffix."""
    if capability in ARCHITECTURES:
        return ARCHITECTURES[capability]
    earlier = [ARCHITECTURES[known] for known in sorted(ARCHITECTURES) if known < capability]
    if not (earlier and (mma := earlier[-1].mma)):
        return Architecture()
    mma = replace(mma, takes_scales=False) if mma.takes_scales else mma
    return replace(earlier[-1], mma=mma, async_mma=None, feeds_mma=False, pace=1, suffix="")
