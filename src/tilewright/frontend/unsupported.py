"""The Python syntax that a @func refuses, and what to write instead."""

from __future__ import annotations

import ast
from typing import NoReturn

from tilewright.errors import ProgramError

_UNSUPPORTED: dict[type, tuple[str, str]] = {
    ast.Lambda: (
        "this `lambda`",
        "pass it straight to a call, with plain parameters; or define it outside the @func",
    ),
    ast.FunctionDef: ("a nested `def`", "define the function outside the @func"),
    ast.ClassDef: ("a nested `class`", "define the class outside the @func"),
    ast.Import: ("`import`", "import at the top of the file"),
    ast.ImportFrom: ("`import`", "import at the top of the file"),
    ast.Global: ("`global`", "a @func is pure: return the value"),
    ast.Nonlocal: ("`nonlocal`", "a @func is pure: return the value"),
    ast.Try: ("`try`", "test the condition with `if`"),
    ast.Raise: ("`raise`", "write `assert condition, message`"),
    ast.Delete: ("`del`", "leave it out: a tensor's memory is freed after its last use"),
    ast.Match: ("`match`", "use `if` and `elif`"),
    ast.NamedExpr: ("`:=`", "assign on a line of its own"),
    ast.Yield: ("`yield`", "return a tuple"),
    ast.Attribute: ("assigning to an attribute", "assign to a variable"),
}


def refuse(node: ast.AST) -> NoReturn:
    what, remedy = _UNSUPPORTED.get(
        type(node), (f"`{type(node).__name__}`", "compute it in plain Python, outside the @func")
    )
    raise ProgramError(f"{what} is not supported in a @func", help=remedy)
