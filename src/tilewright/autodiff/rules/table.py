"""A rule reads the cotangents of a node's results, and adds to those of its operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tilewright.autodiff.cotangents import Cotangents
from tilewright.ir import Node, Op

Rule: TypeAlias = Callable[[Cotangents, Node], None]
RULES: dict[Op, Rule] = {}


def rule(*ops: Op) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register
