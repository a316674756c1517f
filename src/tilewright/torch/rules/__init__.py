"""How each ATen op is written in the IR. Importing a module here fills the table."""

from tilewright.torch.rules import (  # noqa: F401
    attention,
    experts,
    indexing,
    layers,
    pointwise,
    random,
    reductions,
    shapes,
    windows,
)
from tilewright.torch.rules.table import RULES, OpCall, Rule, rule_of

__all__ = ["RULES", "OpCall", "Rule", "rule_of"]
