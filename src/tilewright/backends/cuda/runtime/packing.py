"""A launch's arguments as the bytes that its kernel reads. Every device gets the same bytes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.backends.cuda.architectures import MOST_BLOCKS
from tilewright.backends.cuda.program import CudaKernel, Scalar, TensorMap, arguments_of, kernel_of
from tilewright.errors import ArgumentError
from tilewright.lower.buffers import Buffer
from tilewright.lower.host import Launch
from tilewright.sym import Var

_ADDRESS = struct.Struct("<Q")
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _LINES_OF_128, _ZERO_FILL = 0, 2, 0


def _tiled(map: TensorMap, values: Mapping[Var, int]) -> tuple[Any, ...]:
    """The arguments of `cuTensorMapEncodeTiled`, with the offset in place of the address."""
    sizes, strides = (tuple(sym.evaluate(n, values) for n in ns) for ns in (map.sizes, map.strides))
    start = (_UNSIGNED_TYPES[map.itemsize], len(sizes), sym.evaluate(map.offset, values))
    modes = (_NOT_INTERLEAVED, _SWIZZLES[map.box[0] * map.itemsize], _LINES_OF_128, _ZERO_FILL)
    return (*start, sizes, strides, map.box, map.steps, *modes)


class PackedLaunch(NamedTuple):
    """A launch in which only the addresses are still open."""

    launch: Launch
    kernel: CudaKernel
    blocks: int
    template: bytes
    offsets: tuple[int, ...]
    """Where each parameter starts."""
    pointers: tuple[tuple[int, int], ...]
    """The offset of each address, and the slot of its buffer."""
    maps: tuple[tuple[int, int, tuple[Any, ...]], ...]
    """The same for each tensor map, with its description."""

    def pack(self, addresses: Sequence[int], encode: Callable[..., bytes]) -> bytearray:
        packed = bytearray(self.template)
        for at, slot, (type, rank, offset, *rest) in self.maps:
            if addresses[slot]:  # an empty tensor is never read, and the driver refuses null
                packed[at : at + _MAP_BYTES] = encode(type, rank, addresses[slot] + offset, *rest)
        for offset, slot in self.pointers:
            _ADDRESS.pack_into(packed, offset, addresses[slot])
        return packed


def resolve(launch: Launch, values: Mapping[Var, int], slots: Mapping[Buffer, int]) -> PackedLaunch:
    blocks = sym.evaluate(launch.blocks, values)
    if blocks > MOST_BLOCKS:
        raise ArgumentError(
            f"at these sizes a kernel needs {blocks:,} blocks; a GPU allows {MOST_BLOCKS:,}",
            span=launch.span,
            help="give each block more of the work",
        )
    template, offsets, pointers, maps = b"", [], [], []
    for argument in arguments_of(launch):
        if isinstance(argument, Scalar):
            value = sym.evaluate(argument.value, values)
            field = value.to_bytes(argument.bits // 8, "little", signed=True)
        else:
            field = bytes(_ADDRESS.size if isinstance(argument, Buffer) else _MAP_BYTES)
        template += bytes(-len(template) % min(len(field), _MAP_ALIGNMENT))
        offsets.append(len(template))
        if isinstance(argument, Buffer):
            pointers.append((len(template), slots[argument]))
        elif isinstance(argument, TensorMap):
            maps.append((len(template), slots[argument.buffer], _tiled(argument, values)))
        template += field
    return PackedLaunch(
        launch, kernel_of(launch), blocks, template, tuple(offsets), tuple(pointers), tuple(maps)
    )
