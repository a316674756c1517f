"""How a call reads, allocates and returns the arrays of one library."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.lazy import Array
from tilewright.runtime import memory

Repeat: TypeAlias = Callable[..., list[Any] | None]
"""Makes a call again by addresses alone, and gives its results. It runs nothing, and gives None,
unless the arguments lie as that call's did and autograd ignores them. A caller that knows both
passes their addresses too."""


class ArrayKind:
    """NumPy's arrays, and the base for those of other libraries."""

    dense: Callable[[Sequence[Any]], tuple[Hashable, list[int]] | None] | None = None
    """For a library that allocates its own results. If it can tell quickly that all the values
    are its dense arrays, it gives a key to their shapes and dtypes, and their addresses."""
    allocator: Callable[[tuple[int, ...], Any], Callable[[], Any]]
    """With `dense`: what makes its arrays of this shape and dtype."""
    repeater: Callable[..., Repeat]
    """With `dense`: what makes a call again, as `tensors.repeater` does."""

    def view(self, value: Any) -> Array:
        return np.asarray(value)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return memory.allocate(shape, dtype)

    def wrap(self, array: Array) -> Any:
        """What `empty` made, or the start of a donated array, as the caller's kind of array."""
        return array

    def before_write(self, value: Any, label: str) -> None:
        """Refuses or records a write that goes around the array's own library."""

    def __reduce__(self) -> Any:
        return "NUMPY" if self is NUMPY else super().__reduce__()


UNREADABLE = (TypeError, RuntimeError, BufferError, ValueError)
NUMPY = ArrayKind()
