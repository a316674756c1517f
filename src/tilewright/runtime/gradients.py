"""A call has no derivative. Where autograd would need one, its results raise in the backward pass.

A result that was simply detached would give a wrong gradient to `x + f(x)`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tilewright.errors import ArgumentError
from tilewright.ir import Function


def guard(function: Function, given: Sequence[Any], results: Sequence[Any]) -> None:
    """`given` are the arguments and the arrays in `out`. The results are marked in place."""
    forward: Any = sys.modules.get("torch.autograd.forward_ad")
    if forward is None:
        return
    if getattr(forward, "_current_level", -1) >= 0:  # another thread may be importing it
        tensors = (x for x in given if isinstance(x, sys.modules["torch"].Tensor))
        if any(forward.unpack_dual(x).tangent is not None for x in tensors):
            _refuse(function)
    for value in given:
        if getattr(value, "requires_grad", False):
            _mark(sys.modules["torch"], function, given, results)
            return


def _mark(torch: Any, function: Function, given: Sequence[Any], results: Sequence[Any]) -> None:
    if not torch.is_grad_enabled():
        return
    sources = [x for x in given if isinstance(x, torch.Tensor) and x.requires_grad]
    for result in results:
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            _node(torch).apply(result, function, *(x for x in sources if x is not result))


@functools.cache
def _node(torch: Any) -> Any:
    class Tilewright(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, result: Any, function: Function, *sources: Any) -> Any:
            context.function = function
            context.set_materialize_grads(False)
            context.mark_dirty(result)
            return result

        @staticmethod
        def backward(context: Any, gradient: Any) -> NoReturn:
            _refuse(context.function)

    return Tilewright


def _refuse(function: Function) -> NoReturn:
    raise ArgumentError(
        f"autograd needs the gradient of `{function.name}`, and a compiled or interpreted "
        "function has none",
        span=function.span,
        help="give it one with `tilewright.torch.custom_op(name, program, backward=...)`, "
        "or detach its arguments to treat the result as a constant",
    )
