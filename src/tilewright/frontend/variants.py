"""A function with one body for each range of a dimension."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError, choose_from
from tilewright.frontend import branches
from tilewright.frontend.context import Context
from tilewright.frontend.dims import DimVar
from tilewright.frontend.programs import Func
from tilewright.ops.specs import TensorSpec


def dispatch(context: Context, function: Func, run: Callable[[Func], Any]) -> Any:
    """What `run` gives for the variant that covers the size: chosen now if the size is known, and
    otherwise by a branch."""
    variants = sorted(function.variants, key=lambda variant: variant[0].lo)
    _check_signatures(function, [variant for _, variant in variants])
    dim = _dimension(function)
    _check_cover(function, dim)
    size = context.resolve(dim)

    def among(first: int) -> Any:
        pattern, variant = variants[first]
        if first + 1 == len(variants):
            return run(variant)
        arms = (lambda: run(variant), lambda: among(first + 1))
        holds = sym.less_equal(size, pattern.hi)
        return branches.select(context, variant.definition, None, holds, arms)

    return among(0)


def _check_signatures(function: Func, variants: Sequence[Func]) -> None:
    definition = function.definition
    for statement in definition.tree.body:
        match statement:
            case ast.Pass() | ast.Expr(ast.Constant()):
                continue
        raise ProgramError(
            f"`{function.name}` has variants, so its own body would never run",
            span=definition.span(statement),
            help="make this code one more variant, and leave `pass` here",
        )
    for variant in variants:
        own, wanted = variant.definition.parameter_types, definition.parameter_types
        if list(own) != list(wanted) or any(
            str(type) != str(wanted[name]) for name, type in own.items() if type is not None
        ):
            raise ProgramError(
                f"the variant `{variant.name}` has other parameters than `{function.name}`",
                span=variant.definition.span(variant.definition.tree),
                help="repeat the names in order, with the same annotations or none",
            )


def _dimension(function: Func) -> DimVar:
    types = function.definition.parameter_types.values()
    used = sym.free_vars(type.shape for type in types if isinstance(type, TensorSpec))
    dims = {var.name: var for var in used if isinstance(var, DimVar)}
    names = sorted({pattern.dim for pattern, _ in function.variants})
    if len(names) > 1:
        raise ProgramError(
            f"the variants of `{function.name}` are for different dimensions: {', '.join(names)}",
            help="specialize on one dimension, and on the next in a function that a variant calls",
        )
    if names[0] not in dims:
        raise ProgramError(
            f"no parameter of `{function.name}` has the dimension `{names[0]}`",
            help=choose_from(names[0], sorted(dims)),
        )
    return dims[names[0]]


def _check_cover(function: Func, dim: DimVar) -> None:
    patterns = sorted((pattern for pattern, _ in function.variants), key=lambda p: p.lo)
    remedy = f"make the ranges cover {dim.lo} to {dim.hi} once; they are " + ", ".join(
        f"{pattern.lo} to {pattern.hi}" for pattern in patterns
    )
    covered = min(dim.lo, patterns[0].lo) - 1
    for pattern in patterns:
        if pattern.lo <= covered:
            raise ProgramError(
                f"two variants of `{function.name}` cover {dim.name}={pattern.lo}", help=remedy
            )
        if pattern.lo > covered + 1:
            break
        # Where a pattern excludes its end, so did the DimVar that it was written for.
        covered = pattern.hi + (pattern.excludes_end and pattern.hi + 1 == dim.hi)
    if covered < dim.hi:
        raise ProgramError(
            f"no variant of `{function.name}` covers {dim.name}={covered + 1}", help=remedy
        )
