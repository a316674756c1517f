"""How each ATen op is written in the IR. Importing a module here fills the table."""

from tilewright.torch.rules import (  # noqa: F401
    attention,
    indexing,
    layers,
    pointwise,
    reductions,
    shapes,
    windows,
)
from tilewright.torch.rules.table import RULES, OpCall, Rule

__all__ = ["RULES", "OpCall", "Rule"]
