"""What a back end says of tiles: which fit, and when they are worth making."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewright.ir import DType, Op

WIDEST = 256
"""A product that sums over no more than this is cheaper to compute again than to store."""


class Tiles(NamedTuple):
    """The step of each loop."""

    rows: int
    keys: int
    columns: int = 1
    depth: int = 1


class Demand(NamedTuple):
    """What the tiles of a kernel hold. The figures are upper bounds."""

    dtype: DType
    """Of the operands of its products."""
    sizes: Tiles
    """The length of each loop, or 0 if the kernel has none such."""
    items: int
    width: int
    """The longest axis that is held whole."""
    products: int
    """Those that each step makes anew."""
    sums: int
    """For each row, the elements of the products that are added up over the steps."""
    held: int
    """For each row, the bytes of the operands that all steps use."""
    streamed: int
    """For each key, the bytes of the operands that one step reads."""
    is_masked: bool = False
    """Which keys are skipped depends on the rows."""


class Blocking(NamedTuple):
    tiles: Callable[[Demand], Tiles | None]
    """None if none fits."""
    sides: Sequence[int]
    """The sizes that a search tries. The last is the largest that a schedule may give."""
    grain: int
    """Each size is a multiple of this."""
    units: int
    """The blocks that run at once. With fewer blocks of rows, the keys are split too."""
    least_bytes: int
    """A smaller value costs less to store than its tiles cost to make."""
    widest: int
    """The longest axis of a result that a tile holds whole."""
    is_on_chip: bool = False
    """Tiles are in registers and shared memory, and each kernel costs a launch. So long products
    are cut along their depth, a unit takes two small blocks at once, and the longest go first."""
    nonpositive: Mapping[Op, Op] = {}
    """Cheaper exponentials for a score less its peak, which is never positive."""
    most_gathers: int = 2048
    """Rows that are gathered inside a product meet at most this many columns. Past that, a copy
    costs less than the slower loads."""
