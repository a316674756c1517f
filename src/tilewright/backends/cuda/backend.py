"""The pipeline from a traced function to kernels for an NVIDIA GPU."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import replace

from tilewright.backends.cuda.kernel import DoesNotFit
from tilewright.backends.cuda.lowering.launches import default_parts, suit_gpu
from tilewright.backends.cuda.lowering.tile_sizes import attention_tiles
from tilewright.backends.cuda.lowering.tiles import Chip, Choices
from tilewright.backends.cuda.plan import Plan
from tilewright.backends.cuda.program import Chooser, generate
from tilewright.errors import ArgumentError
from tilewright.ir import MESH, Function, verify
from tilewright.layout.threads import WARP
from tilewright.lower.bufferize import bufferize
from tilewright.lower.host import HostProgram
from tilewright.lower.nest import Nest
from tilewright.lower.parts import cut_into_parts
from tilewright.schedule import streaming
from tilewright.schedule.capacity import check_shared_memory
from tilewright.schedule.distribute import distribute
from tilewright.schedule.expand import expand
from tilewright.schedule.fuse import Policy, fuse
from tilewright.schedule.grid import form_grids
from tilewright.schedule.inline import inline
from tilewright.schedule.localize import localize
from tilewright.schedule.overlaps import unproved_grids
from tilewright.schedule.overwrite import drop_overwritten, zeroed_for_grids
from tilewright.schedule.packing import fold_packing
from tilewright.schedule.shared_operands import stack_rows
from tilewright.schedule.simplify import simplify
from tilewright.schedule.tileable import mark_tiles
from tilewright.target.spec import Target


def place(function: Function) -> Function:
    return distribute(localize(function))


_PLACING = (inline, place, form_grids)
_PLAIN = (fold_packing, expand, simplify, drop_overwritten, stack_rows)
PASS_NAMES = tuple(
    step.__name__ for step in (*_PLACING, *_PLAIN, streaming.stream, mark_tiles, fuse)
)
_LARGEST_TILE = 1 << 16
_OLDEST = 80
_FUSIONS = Policy(prologues=True, siblings=True, most_repeats=64)


def chip_of(target: Target) -> Chip:
    capability = int(target.get("chip.capability"))
    if capability < _OLDEST:
        raise ArgumentError(
            f"cannot generate code for {target.label}: it needs a `chip.capability` of 80 or more",
            help="use an NVIDIA target since Ampere, or add that figure to the target's file",
        )
    threads = int(target.get("chip.block_threads", 1024))
    return Chip(capability, target.units, int(target.get("smem.bytes", 49152)), threads)


def _declared_warps(function: Function, chip: Chip) -> int | None:
    """The warps of the program's thread meshes, if they agree on a number that a block can have."""
    meshes = (node.attrs["mesh"] for node in function.body.walk() if node.op is MESH)
    counts = {mesh.units("thread") for mesh in meshes if "thread" in mesh.levels}
    count = counts.pop() if len(counts) == 1 else None
    if isinstance(count, int) and count % WARP == 0 and 0 < count <= chip.threads:
        return count // WARP
    return None


def build(
    function: Function,
    target: Target,
    *,
    donated: frozenset[int] = frozenset(),
    observe: Callable[[str, Function], None] | None = None,
    aligns: bool = True,
    options: Choices | None = None,
    choose: Chooser | None = None,
    tiles: streaming.TileChooser | None = None,
    arrange: Callable[[HostProgram, Callable[[Nest], int]], HostProgram] = cut_into_parts,
) -> Plan:
    """`donated` are positions of parameters. `observe` sees each pass's result. `options` hold for
    every kernel; `choose`, `tiles` and `arrange` are a schedule's. With `aligns`, a large
    matmul gets padded copies of operands whose rows are misaligned."""
    chip, choices = chip_of(target), options or Choices()

    def seen(name: str, result: Function) -> Function:
        if os.environ.get("TILEWRIGHT_VERIFY"):
            verify(result)
        if observe:
            observe(name, result)
        return result

    for step in _PLACING:
        function = seen(step.__name__, step(function))
        if step is inline:
            choices = replace(choices, warps=choices.warps or _declared_warps(function, chip))
    check_shared_memory(function, chip.shared_bytes, target.name)
    for step in _PLAIN:
        function = seen(step.__name__, step(function))
    unproved, zeroed = unproved_grids(function), zeroed_for_grids(function)
    policy = streaming.Policy(
        functools.partial(attention_tiles, chip), 2 * chip.units, is_backwards=True
    )
    function = seen("stream", streaming.stream(function, policy.under(tiles)))
    largest = _LARGEST_TILE
    while True:  # a grid whose tiles do not fit on the chip keeps them in global memory
        fused = seen("fuse", fuse(seen("mark_tiles", mark_tiles(function, largest)), _FUSIONS))
        host = suit_gpu(bufferize(fused, (), donated), chip, aligns=aligns)
        host = arrange(host, functools.partial(default_parts, chip=chip))
        try:
            return generate(host, chip, choices, choose)._replace(unproved=unproved, zeroed=zeroed)
        except DoesNotFit as error:
            held = (node.attrs["tiles"] for node in fused.body.walk() if "tiles" in node.attrs)
            if not (largest := max(held, default=1) - 1):
                needed = max(tile.offset + tile.bytes for tile in error.tiles)
                raise ArgumentError(
                    f"a kernel needs {needed:,} bytes of smem; {target.name} allows "
                    f"{chip.shared_bytes:,}",
                    span=error.tiles[-1].span,
                    notes=[f"`{tile.name}` takes {tile.bytes:,} bytes" for tile in error.tiles],
                    help="choose smaller tiles, or a target with more shared memory",
                ) from None
