"""The form in which a lowered program states its work, so that one set of analyses serves it.

It is a function like any other. Each dispatch is a mesh of blocks with a `dispatch` attribute. In
it, each op states its cost as a `work` attribute, and its operands only give the order of events.
An `overheads` attribute has the factors by which the back end's choices stretch that cost.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tilewright.ir import Op, TensorType
from tilewright.sym import Int

if TYPE_CHECKING:
    from tilewright.lower.buffers import Guard, View
    from tilewright.lower.host import Launch


class Dispatch(NamedTuple):
    launch: Launch
    blocks: Int
    workspace_bytes: Int
    """Of the temporaries that it reads or writes."""
    register_bytes: int
    """Of one block, about."""
    stored_bytes: Int
    """Of the temporaries that it writes."""


class Load(NamedTuple):
    """The valid elements of `type` that meet the guards, each read by `copies` threads."""

    view: View
    type: TensorType
    guards: Sequence[Guard] = ()
    copies: int = 1
    is_gather: bool = False


class _Strided(Op):
    is_view = True


STRIDED = _Strided("strided")
"""The elements of a buffer from `offset` on, `strides` apart."""
LOAD, STORE = Op("load"), Op("store")
BUFFER = Op("buffer")
"""Memory that is already there."""
PREPARED = Op("prepared")
"""What was made of bound weights before the first call."""
WORKSPACE = Op("workspace")
"""The memory of all temporaries."""
RELEASE = Op("release")
"""Its operand is needed up to here."""
