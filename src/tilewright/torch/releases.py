"""Where a backward pass ends a segment, to free the activations that it is done with.

A segment holds all of its inputs and results at once: as one, a backward pass would hold every
activation beside every gradient. More segments share fewer kernels and take longer to compile, so
it has the fewest that keep its memory near the least that it could be.
"""

from __future__ import annotations

import itertools
from typing import Any

from tilewright.torch.flops import met, product_flops
from tilewright.torch.strides import is_view
from tilewright.torch.translate import example, tensors_in

_SLACK = 1.15
_LEAST_SLACK_BYTES = 16 << 20


def _bytes(node: Any) -> int:
    return sum(met(x.numel()) * x.element_size() for x in tensors_in(example(node)))


def segment_starts(graph: Any) -> set[Any]:
    """Each is a product, whose operands are stored anyway, where little else is live."""
    nodes = [*graph.nodes]
    owners: dict[Any, Any] = {}
    last_reads: dict[Any, int] = {}
    for at, node in enumerate(nodes):
        owners[node] = owners[node.args[0]] if is_view(node) else node
        last_reads.update(dict.fromkeys(map(owners.__getitem__, node.all_input_nodes), at))
    saved, results, live = ([0] * (len(nodes) + 1) for _ in range(3))
    for at, node in enumerate(nodes):
        if node not in last_reads or isinstance(example(node), tuple | list):
            continue
        if node.op == "placeholder":
            if not node.name.startswith("primals"):  # the caller holds those
                saved[0] += _bytes(node)
                saved[last_reads[node] + 1] -= _bytes(node)
        elif last_reads[node] == len(nodes) - 1:
            results[at + 1] += _bytes(node)
        else:
            live[at + 1] += _bytes(node)
            live[last_reads[node] + 1] -= _bytes(node)
    saved, results, live = ([*itertools.accumulate(x)] for x in (saved, results, live))

    least = max(map(sum, zip(saved, results, strict=True)))
    limit = max(least * _SLACK, least + _LEAST_SLACK_BYTES)
    products = [at for at, node in enumerate(nodes) if product_flops(node) is not None]
    start, starts = 0, set()
    while saved[start] + results[-1] > limit:
        later = [at for at in products if saved[at] < saved[start] - (limit - least) / 2]
        if not later:
            break
        fitting = [at for at in later if saved[start] + results[at] <= limit] or later[:1]
        start = min(reversed(fitting[len(fitting) // 2 :]), key=live.__getitem__)
        starts.add(nodes[start])
    return starts
