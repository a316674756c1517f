"""Moves the mask of a clipped accumulation out of its loop, so that products add in place.

The front end clips such a carry itself, unless its extent is an index that the loop reads.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import sym
from tilewright.backends.cuda.lowering.tiles import PRODUCT
from tilewright.ir import LOOP, Node, Region, Value
from tilewright.ir.rewrite import Rewriter
from tilewright.ops import views
from tilewright.ops.slicing import INSERT


def unmask_sums(body: Region) -> Region:
    return _Unmasker().region(body) if any(map(_masks, body.walk())) else body


def _masks(loop: Node) -> dict[int, Node]:
    """By carry, the inserts that keep the same part of it out of every trip's product."""
    found = {}
    for body in loop.regions if loop.op is LOOP else ():
        inside = sym.free_vars(node.attrs.get("var") for node in (loop, *body.nodes))
        for at, (param, result) in enumerate(zip(body.params, body.results, strict=True)):
            if (node := result.node) and node.op is INSERT and set(node.attrs["offsets"]) <= {0}:
                target, update = node.operands
                adds = update.node and update.node.op is PRODUCT and update.node.operands[2:]
                uses = [body.use_counts[x] for x in (target, update, result)]
                is_steady = inside.isdisjoint(node.variables)
                if target is param and adds == (param,) and uses == [2, 1, 1] and is_steady:
                    found[at] = node
    return found


class _Unmasker(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.dropped: set[Node] = set()

    def rewrite(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node in self.dropped:
            return operands[1:]
        self.dropped.update((masks := _masks(node)).values())
        results = [*super().rewrite(node, operands)]
        for at, mask in masks.items():
            part = views.window(self.b, results[at], mask.operands[1].type)
            (results[at],) = self.clone(mask, [operands[at], part], mask.attrs)
        return results
