"""The gradient rule of each op. A composite that has none is expanded."""

from tilewright.autodiff.rules import calls, elementwise, indexing, reductions, scan, views, windows
from tilewright.autodiff.rules.table import RULES, Rule
from tilewright.ir import Op

__all__ = ["calls", "elementwise", "indexing", "reductions", "rule_of", "scan", "views", "windows"]


def rule_of(op: Op) -> Rule | None:
    return elementwise.pointwise if getattr(op, "derivatives", ()) else RULES.get(op)
