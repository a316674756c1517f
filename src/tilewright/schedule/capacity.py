"""Refuses a program whose own shared-memory tiles cannot all be held at once."""

from __future__ import annotations

from tilewright import sym
from tilewright.errors import ProgramError, Span
from tilewright.ir import Function, Region, Storage, Value
from tilewright.ir.types import show_shape
from tilewright.ops.generate import Generator
from tilewright.ops.reshard import RESHARD


def check_shared_memory(function: Function, limit: int, target: str) -> None:
    """Counts the tiles that the program puts in `smem` by name, at their least possible size."""

    def walk(region: Region, outer: list[Value], named: dict[Value, Value]) -> None:
        live: list[Value] = []
        for at, node in enumerate(region.nodes):
            passes_on = node.op.is_view or node.op.is_update or node.regions
            for operand, result in zip(node.operands, node.results, strict=False):
                if passes_on and operand in named:
                    named[result] = named[operand]
                    live.append(result)
            is_named = node.op is RESHARD or (
                isinstance(node.op, Generator) and "inherits" not in node.attrs
            )
            if is_named and node.result.type.storage is Storage.smem:
                moves = node.op is not RESHARD or node.operands[0] not in named
                named[node.result] = node.result if moves else named[node.operands[0]]
                live.append(node.result)
                _check([*dict.fromkeys(named[value] for value in outer + live)], limit, target)
            for inner in node.regions:
                walk(inner, outer + live, named)
            live = [value for value in live if region.last_uses.get(value, at) > at]

    walk(function.body, [], {})


def _bytes(tile: Value) -> int:
    return max(0, sym.lower_bound(sym.product(tile.type.shape))) * tile.type.dtype.itemsize


def _check(tiles: list[Value], limit: int, target: str) -> None:
    if (total := sum(map(_bytes, tiles))) <= limit:
        return
    spans = [tile.node.span if tile.node else None for tile in tiles]
    raise ProgramError(
        f"this block needs {total:,} bytes of smem; {target} allows {limit:,}",
        span=spans[-1],
        notes=map(_describe, tiles, spans),
        help="use smaller tiles, or split them over more blocks",
    )


def _describe(tile: Value, span: Span | None) -> str:
    name = f"`{tile.name}`" if tile.name else "a tile"
    place = f" (line {span.line})" if span else ""
    size = f"{_bytes(tile):,} bytes: {show_shape(tile.type.shape)} of {tile.type.dtype}"
    return f"{name}{place} takes {size}"
