"""The gradient rule of each op. A composite that has none is expanded."""

from tilewright.autodiff.rules import (  # noqa: F401  Each enters its rules in the table.
    calls,
    elementwise,
    indexing,
    matmul,
    reductions,
    scan,
    views,
    windows,
)
from tilewright.autodiff.rules.table import RULES, Rule
from tilewright.ir import Op


def rule_of(op: Op) -> Rule | None:
    return elementwise.pointwise if getattr(op, "derivatives", ()) else RULES.get(op)
