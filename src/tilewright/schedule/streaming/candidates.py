"""Finds the products that can be streamed, each with as much of its epilogue as fits a tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewright import sym
from tilewright.ir import Node, Region, Value
from tilewright.ops import elementwise as ew
from tilewright.ops import views
from tilewright.ops.matmul import MATMUL
from tilewright.schedule.streaming.online import Online
from tilewright.schedule.streaming.windows import WIDEST, Axis, Label, Puller, Refused, Slice
from tilewright.sym import Var, VarKind


class Found(NamedTuple):
    product: Node
    order: list[Slice]
    online: Online
    batch: list[Var]


def candidates(region: Region) -> Iterator[Found]:
    users: dict[Value, set[Node | None]] = defaultdict(set)
    for node in region.nodes:
        for value in node.inputs:
            users[value].add(node)
    for value in region.results:
        users[value].add(None)
    for product in region.nodes:
        if product.op is not MATMUL or sym.upper_bound(product.result.type.shape[-1]) > WIDEST:
            continue
        batch = [Var("item", 0, n - 1, VarKind.COORDINATE) for n in product.result.type.shape[:-2]]
        ends: list[tuple[Value, Sequence[Label]]] = [
            (product.result, [*batch, Axis.ROWS, Axis.WHOLE])
        ]
        while len(ends) < 16 and (end := _onward(*ends[-1], users)):
            ends.append(end)
        for root, labels in reversed(ends):
            try:
                puller = Puller(region, product)
                puller.pull(root, labels)
                _check_use(puller.order, users)
                yield Found(product, puller.order, Online(puller.order), batch)
                break
            except Refused:
                continue


def _onward(
    value: Value, labels: Sequence[Label], users: Mapping[Value, set[Node | None]]
) -> tuple[Value, Sequence[Label]] | None:
    """The next op of an epilogue."""
    user, *others = users.get(value) or {None}
    if user is None or others:
        return None
    if user.op is views.PERMUTE:
        return user.result, [Axis.WHOLE if d is None else labels[d] for d in user.attrs["dims"]]
    is_plain = isinstance(user.op, ew.Elementwise) and user.result.type.shape == value.type.shape
    return (user.result, labels) if is_plain else None


def _check_use(order: Sequence[Slice], users: Mapping[Value, set[Node | None]]) -> None:
    inside, made = {window.node for window in order}, set[Slice]()
    for window in order:
        is_inner = window.has_keys and window.node and window.node.op is MATMUL
        if is_inner or not made.isdisjoint(window.operands):
            made.add(window)
    if sum(window.sums_keys for window in made) < 2:
        raise Refused("no product and reduction feed it")
    if any(not users.get(window.value, {None}) <= inside - {None} for window in made - {order[-1]}):
        raise Refused("its scores are used elsewhere")
