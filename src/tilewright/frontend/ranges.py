"""What a run-time loop runs over: `range` and `tile`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.frontend.context import current
from tilewright.frontend.values import TileIndex, unwrap
from tilewright.ir import trip_count
from tilewright.ops.subscripts import TileWindow, as_index
from tilewright.sym import Int


@dataclass(frozen=True)
class LoopRange:
    """The sign of `step` is known."""

    start: Int
    stop: Int
    step: Int
    is_tiled: bool = False
    counts: tuple[Int, Int, Int] | None = None
    """The range whose trips it numbers, if the sign of that one's step is not known."""

    def index(self, var: Int) -> Int:
        """What the program sees of the loop's variable."""
        if self.counts is None:
            return var
        start, stop, step = self.counts
        least, most = sym.minimum(start, stop + 1), sym.maximum(start, stop - 1)
        return sym.maximum(least, sym.minimum(start + var * step, most))  # which states its range

    @property
    def is_constant(self) -> bool:
        bounds = (self.start, self.stop, self.step, *(self.counts or ()))
        return all(isinstance(bound, int) for bound in bounds)

    def window(self, start: Int, depth: int) -> TileIndex:
        return TileIndex(TileWindow(start, self.step, self.stop), depth)

    def __iter__(self) -> Iterator[Any]:
        """Unrolls it, as a comprehension or a plain Python function does."""
        start, stop, step = self.start, self.stop, self.step
        if not (isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)):
            raise ProgramError(
                f"a loop from {start} to {stop} cannot be unrolled: its length is not a constant",
                help="write it as a `for` statement in a @func, directly over `range` or `tile`",
            )
        depth = len(current().builder.scopes)
        return (self.window(at, depth) if self.is_tiled else at for at in range(start, stop, step))


def _bounds(what: str, args: tuple[Any, ...]) -> tuple[Int, Int, Int]:
    b = current(f"`{what}`").builder
    start, stop, step = (as_index(b, unwrap(arg), f"an argument of `{what}`") for arg in args)
    is_forwards = what == "tile" or sym.lower_bound(step) >= 0
    b.require(
        sym.less(0, step) if is_forwards else 1 - sym.equal(step, 0),
        f"the step of this `{what}` is {{}}",
        step,
        help="use a step of at least 1" if what == "tile" else "use a step other than 0",
    )
    if is_forwards:
        step = sym.maximum(step, 1)
    elif sym.upper_bound(step) <= 0:
        step = sym.minimum(step, -1)
    return start, stop, step


def make_range(*args: Any) -> range | LoopRange:
    if not 1 <= len(args) <= 3:
        raise ProgramError(
            f"`range` takes 1 to 3 arguments, not {len(args)}",
            help="write `range(stop)` or `range(start, stop, step)`",
        )
    start, stop, step = _bounds("range", (0, *args, 1) if len(args) == 1 else (*args, 1)[:3])
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        return range(start, stop, step)
    if sym.lower_bound(step) < 0 < sym.upper_bound(step):
        trips = sym.maximum(0, -sym.floordiv(start - stop, step))
        return LoopRange(0, trips, 1, counts=(start, stop, step))
    return LoopRange(start, stop, step)


def tile(*args: Any, step: Any = None) -> LoopRange:
    """`tile(stop, step)` or `tile(start, stop, step)`: windows of `step` elements, the last
    one clipped."""
    args = args if step is None else (*args, step)
    if len(args) not in (2, 3):
        raise ProgramError(
            f"`tile` takes 2 or 3 arguments, not {len(args)}",
            help="write `tile(size, step)` or `tile(start, stop, step)`",
        )
    tiles = LoopRange(*_bounds("tile", (0, *args)[-3:]), is_tiled=True)
    if not sym.is_static(tiles.step):
        raise ProgramError(
            f"the size of a tile must be fixed for a whole call, and `{tiles.step}` is not",
            help="use a constant or a DimVar, or loop over `range` and slice",
        )
    return tiles


def reverse(sequence: Any) -> Any:
    if isinstance(sequence, range):
        return sequence[::-1]
    if not isinstance(sequence, LoopRange):
        return reversed(sequence)
    if sequence.is_tiled:
        raise ProgramError(
            "`tile` only runs forwards", help="loop over `reversed(range(0, n, step))` and slice"
        )
    start, step = sequence.start, sequence.step
    last = start + (trip_count(start, sequence.stop, step) - 1) * step
    return LoopRange(
        last, start - (1 if sym.lower_bound(step) > 0 else -1), -step, counts=sequence.counts
    )
