"""The loads from global memory that a kernel makes, noted as its code is written.

A tile program does not say this itself: a value is loaded where it is first needed, once for each
layout that wants it, and by every thread that holds a copy.
"""

from __future__ import annotations

from tilewright.cost.work import Load
from tilewright.ir import Node, Region
from tilewright.layout.threads import ThreadLayout, count


class LoadLog:
    def __init__(self) -> None:
        self.before: dict[Node | Region, list[Load]] = {}
        """Those that come before each node, and at the end of each region."""
        self.multicast: set[Node | None] = set()
        """The nodes whose loads serve both blocks of a cluster."""
        self.at: Node | Region | None = None
        """None while the loads of later trips are written, which are noted at their own nodes."""

    def note(self, load: Load, layout: ThreadLayout | None = None) -> None:
        if self.at is not None:
            digits = layout.threads if layout else ()
            copies = count(digit for digit in digits if digit.dim is None)
            self.before.setdefault(self.at, []).append(load._replace(copies=copies))
