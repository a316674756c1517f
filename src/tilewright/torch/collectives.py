"""What the collectives of `torch.distributed` send from the rank that was traced."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilewright import sym
from tilewright.ir.work import RingTraffic
from tilewright.layout import MeshAxis
from tilewright.torch.translate import arguments, example, tensors_in
from tilewright.torch.types import SymSizes

_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_WAITS = ("wait_tensor", "_wrap_tensor_autograd")
_PASSES = {
    "all_reduce": 2,
    "all_gather_into_tensor": 1,
    "reduce_scatter_tensor": 1,
    "all_to_all_single": 1,
    "shard_dim_alltoall": 1,
}
"""How often all but a rank's own share of the whole tensor goes round the ring."""
_WHOLE = ("broadcast", "isend", "irecv", "batch_p2p_ops")
"""These pass the whole tensor from rank to rank."""
_USUAL_RANKS = 8


class RankGroup(NamedTuple):
    size: int
    stride: int = 1
    """From one of its ranks to the next, among all ranks."""
    rank: int = 0
    is_known: bool = True


def _kind(node: Any) -> str:
    if getattr(node.target, "namespace", "") not in _NAMESPACES:
        return ""
    return str(node.target.overloadpacket.__name__).removesuffix("_coalesced")


def is_wait(node: Any) -> bool:
    return _kind(node) in _WAITS


def is_collective(node: Any) -> bool:
    return _kind(node) in (*_PASSES, *_WHOLE)


def group_of(node: Any) -> RankGroup:
    """A graph has only the group's name, which means nothing once the group is destroyed."""
    given = arguments(node)
    try:
        group = torch.distributed.distributed_c10d._resolve_process_group(given["group_name"])
    except RuntimeError:
        return RankGroup(given.get("group_size", _USUAL_RANKS), is_known=False)
    ranks = sorted(torch.distributed.get_process_group_ranks(group))
    return RankGroup(len(ranks), ranks[1] - ranks[0] if ranks[1:] else 1, group.rank())


def transfer(node: Any, group: RankGroup, sizes: SymSizes) -> RingTraffic:
    kind, axis = _kind(node), MeshAxis.of("rank", "gpu", group.size, group.stride)
    holders = [node] if kind == "all_gather_into_tensor" else node.all_input_nodes
    tensors = [x for holder in holders for x in tensors_in(example(holder))]
    whole = sum(sizes.size(x.numel()) * x.element_size() for x in tensors)
    if kind in _WHOLE:
        return RingTraffic((axis,), 1, whole * (group.size > 1))
    if rows := arguments(node).get("input_split_sizes"):
        rows = [sizes.size(example(n) if isinstance(n, torch.fx.Node) else n) for n in rows]
        row = sym.product(map(sizes.size, tensors[0].shape[1:])) * tensors[0].element_size()
        return RingTraffic((axis,), 1, (sum(rows) - rows[group.rank]) * row)
    passes = _PASSES[kind]
    return RingTraffic((axis,), passes, sym.ceildiv(whole * passes * (group.size - 1), group.size))
