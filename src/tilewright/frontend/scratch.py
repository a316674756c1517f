"""Warns of a tensor that looks like a unit's own scratch, but that all the units share.

It is filled inside a mesh, written at positions that each unit reads from data, and then read by
each unit. It is in `gmem`, so a unit also sees what the others wrote.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.errors import Span
from tilewright.ir import CALL, MESH, Node, Region, Value
from tilewright.layout import MeshAxis
from tilewright.ops.writes import axes_of_data

_Axes = frozenset[MeshAxis]


class _Origin(NamedTuple):
    made: _Axes = frozenset()
    """The axes that were open where the fills that it comes from were made."""
    write: Node | None = None
    """A write by the units of those, whose elements it holds or was computed from."""
    shared: _Axes = frozenset()


def shared_scratch(body: Region) -> dict[tuple[str, Span | None], None]:
    """The warnings, each with the line of the write."""
    found: dict[tuple[str, Span | None], None] = {}

    @functools.cache
    def call(region: Region, operands: tuple[_Origin, ...], axes: _Axes) -> list[_Origin]:
        return follow(region, operands, axes, {})

    def follow(
        region: Region, operands: Sequence[_Origin], axes: _Axes, origins: dict[Value, _Origin]
    ) -> list[_Origin]:
        origins.update(zip(region.params, operands, strict=False))
        for node in region.nodes:
            given = tuple(origins.get(value, _Origin()) for value in node.operands)
            if node.op is CALL:
                results = call(node.attrs["callee"].body, given, axes)
            elif node.regions:
                inner = axes.union(node.attrs["mesh"].axes if node.op is MESH else ())
                arms = [follow(arm, given, inner, origins) for arm in node.regions]
                results = [_either(ends, axes) for ends in zip(*arms, strict=True)]
            else:
                for _, write, shared in given[node.op.is_update :]:
                    if write and (along := shared & node.axes):
                        found[_message(min(map(str, along))), write.span] = None
                results = [_origin(node, given, axes)] * len(node.results)
            origins.update(zip(node.results, results, strict=True))
        return [origins.get(value, _Origin()) for value in region.results]

    follow(body, (), frozenset(), {})
    return found


def _origin(node: Node, operands: Sequence[_Origin], axes: _Axes) -> _Origin:
    if not node.op.is_update:
        made = axes.intersection(*(operand.made for operand in operands))
        return _either(operands, axes)._replace(made=made)
    made = operands[0].made
    shared = made & node.op.merges(node.attrs)
    if shared and (shared := shared & axes_of_data(node)):
        return _Origin(made, node, shared)
    return operands[0]


def _either(origins: Sequence[_Origin], axes: _Axes) -> _Origin:
    """Outside its mesh, a tensor is plainly that of all the units."""
    made, write, shared = max(origins, key=lambda x: bool(x.shared & axes), default=_Origin())
    return _Origin(made & axes, write, shared & axes)


def _message(axis: str) -> str:
    return (
        f"all the units along `{axis}` write this one `gmem` tensor, and each then reads what the "
        'others wrote; for a copy each, make it in "smem" or "rmem", and to share it, make it '
        "before the mesh"
    )
