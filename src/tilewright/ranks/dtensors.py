"""PyTorch's meshes and DTensors, in terms of mesh axes and shardings."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from tilewright import sym
from tilewright.distributed.mesh import LEVEL
from tilewright.distributed.shards import Sharding
from tilewright.errors import ArgumentError
from tilewright.ir import TensorType
from tilewright.layout import MeshAxis, Split
from tilewright.schedule.cuts import Cuts, along, even_cuts

_LAUNCHERS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def process_group(devices: Any, on_gpu: bool) -> Any:
    """The group that the `devices` option names. Under `torchrun`, the default one is started."""
    if devices is True and not dist.is_initialized():
        if not all(map(os.environ.get, _LAUNCHERS)):
            raise ArgumentError(
                "there is no process group to run on",
                help="start the script with `torchrun`, or call "
                "`torch.distributed.init_process_group` first; `tilewright run --devices N` "
                "starts its own ranks",
            )
        if on_gpu:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        dist.init_process_group("nccl" if on_gpu else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if isinstance(devices, dist.DeviceMesh):
        return devices.get_group() if devices.ndim == 1 else dist.group.WORLD
    if devices is True:
        return dist.group.WORLD
    if not isinstance(devices, dist.ProcessGroup):
        raise ArgumentError(
            f"`devices` cannot be {devices!r}",
            help="pass True for the default process group, a DeviceMesh, or a ProcessGroup "
            "that this rank is in",
        )
    return devices


def axes_of(mesh: Any, users: Any, known: Sequence[MeshAxis], label: str) -> list[MeshAxis]:
    """The axes of a DeviceMesh. One that numbers the ranks as a known one does is that one."""
    ranks, wanted = mesh.mesh.flatten().tolist(), dist.get_process_group_ranks(users)
    if ranks != wanted:
        raise ArgumentError(
            f"{label} lies on the ranks {ranks}, and the program runs on {wanted}",
            help="use a mesh of the same ranks, in the same order",
        )
    axes = []
    for at, (size, stride) in enumerate(zip(mesh.shape, sym.row_major(mesh.shape), strict=True)):
        twins = (axis for axis in known if (axis.size, axis.stride) == (size, stride))
        axes.append(next(twins, MeshAxis.of(f"mesh{at}", LEVEL, size, stride)))
    return axes


def sharding_of(
    placements: Sequence[Any], axes: Sequence[MeshAxis], type: TensorType, label: str
) -> Sharding:
    from torch.distributed.tensor import Partial, Replicate, Shard

    splits, partial = [], []
    for placement, axis in zip(placements, axes, strict=True):
        if axis.size == 1 or placement == Replicate():
            continue
        if placement.__class__ is Shard:
            splits.append(Split(axis, placement.dim % type.rank))
        elif placement == Partial():
            partial.append(axis)
        else:
            raise ArgumentError(
                f"{label} cannot have the placement {placement!r}",
                help="redistribute it to Shard, Replicate or Partial(sum)",
            )
    return Sharding(even_cuts(type.shape, splits), frozenset(partial))


def expressible(axes: Sequence[MeshAxis], cuts: Cuts, type: TensorType) -> Cuts:
    """The cuts that a DTensor makes in the same places."""
    geometries = [(axis.size, axis.stride) for axis in axes]
    return tuple(
        cut
        for cut in cuts
        if (cut.axis.size, cut.axis.stride) in geometries
        and along(cuts, cut.dim)[0] == cut
        and type.shape[cut.dim] == type.extents[cut.dim]
    )


def placements_of(cuts: Cuts, axes: Sequence[MeshAxis]) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    split = {(cut.axis.size, cut.axis.stride): Shard(cut.dim) for cut in cuts}
    return [split.get((axis.size, axis.stride), Replicate()) for axis in axes]


def wrap(local: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    from torch.distributed.tensor import DTensor

    strides = sym.row_major(shape)
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)
