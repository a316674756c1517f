"""Stores a tile through shared memory and TMA."""

from __future__ import annotations

from collections.abc import Collection

from tilewright.backends.cuda.hopper.tensor_maps import Unsuitable, box_of
from tilewright.backends.cuda.moves import Place, TileAccess
from tilewright.backends.cuda.values import Values
from tilewright.ir import Node, TensorType
from tilewright.sym import Int, Var


def store_box(values: Values, store: Node, inside: Collection[Var]) -> bool:
    """False if TMA cannot. Nothing else in the kernel may touch the same buffer."""
    code, (value,), target = values.code, store.operands, store.attrs["view"]
    tile, view, room = staged = values.tile_for(value)
    try:
        map, (column, *others) = box_of(
            target, value.type, staged, inside, code.indices, stores=True
        )
    except Unsuitable:
        return False
    layout = values.layouts.of(value)
    whole = TensorType.whole(value.type.dtype, room)
    TileAccess(code, Place(view), whole, layout).store(values.array(value, layout))
    name = code.tensor_map(map)

    def statement(i: Int) -> str:
        source = f"shared + {code.name(tile)} + {code.text(i * tile.rows * tile.panel)}"
        at = ", ".join(code.text(x) for x in (column + i * map.box[0], *others))
        return f"tw_store_box({source}, {name}, {at});"

    copies = code.each(tile.pitch // tile.panel, statement)
    code.line(f"if (tid == 0) {{ {copies} tw_wait_until_boxes_are_read(); }}", reads=[tile])
    return True
