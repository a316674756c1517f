"""Enters a call into PyTorch's autograd, if one of its tensors requires a gradient.

The call keeps only its arguments. The backward pass runs the gradient of its program, which is
itself such a call, and so has a derivative too.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from tilewright.errors import ArgumentError
from tilewright.ir import Function, trees

Differentiate: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...]], Callable[..., Any]]
"""From the positions of some arguments and some results, to a function of all the arguments and of
those results' cotangents, which gives those arguments' gradients."""


def is_tracked(function: Function, given: Sequence[Any]) -> bool:
    """`given` are the arguments and the arrays in `out`."""
    forward: Any = sys.modules.get("torch.autograd.forward_ad")
    if forward is None:
        return False
    if getattr(forward, "_current_level", -1) >= 0:  # another thread may be importing it
        tensors = (x for x in given if isinstance(x, sys.modules["torch"].Tensor))
        if any(forward.unpack_dual(x).tangent is not None for x in tensors):
            refuse(function, "only the reverse mode is supported", "use `torch.autograd.grad`")
    for value in given:
        if getattr(value, "requires_grad", False):
            return bool(sys.modules["torch"].is_grad_enabled())
    return False


def refuse(function: Function, cause: str, remedy: str) -> NoReturn:
    raise ArgumentError(
        f"autograd needs the gradient of `{function.name}`, and {cause}",
        span=function.span,
        help=f"{remedy}, or detach its arguments to treat the result as a constant",
    )


def without_gradient(function: Function, cause: str, remedy: str) -> Differentiate:
    """A result that was simply detached would give a wrong gradient to `x + f(x)`."""
    return lambda wrt, seeded: refuse(function, cause, remedy)


class _Call(NamedTuple):
    differentiate: Differentiate
    results: dict[int, Any]
    """The float tensors, by position."""


def tracked(
    run: Callable[[], Sequence[Any]],
    differentiate: Differentiate,
    args: Sequence[Any],
    donated: Collection[int] = (),
    outs: Sequence[Any] = (),
) -> list[Any]:
    """The results of `run`, which calls a program on `args`, with their place in the graph."""
    torch = sys.modules["torch"]
    written = [x for x in (*outs, *(args[at] for at in donated)) if x is not None]
    kept = [_kept(torch, x, written) for x in args]
    results = [*run()]
    floats = {
        at: x
        for at, x in enumerate(results)
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    }
    if not floats:
        return results
    given = {at for at, x in floats.items() if any(x is other for other in written)}
    call, overwrite = _nodes(torch)
    own = _Call(differentiate, {at: x.detach() if at in given else x for at, x in floats.items()})
    for at, result in zip(floats, call.apply(own, *kept), strict=True):
        results[at] = overwrite.apply(results[at], result) if at in given else result
    return results


def _kept(torch: Any, x: Any, written: Sequence[Any]) -> Any:
    """The argument, or a copy if it may change unseen before the backward pass."""
    if not isinstance(x, torch.Tensor):
        if hasattr(x, "copy"):
            return x.copy()
        return torch.from_dlpack(x).clone() if hasattr(x, "__dlpack__") else x
    return x.clone() if any(_may_overlap(torch, x, y) for y in written) else x


def _may_overlap(torch: Any, x: Any, y: Any) -> bool:
    if not {type(x), type(y)} <= {torch.Tensor, torch.nn.Parameter}:
        return True
    one, two = x.untyped_storage(), y.untyped_storage()
    return bool(-two.nbytes() < two.data_ptr() - one.data_ptr() < one.nbytes())


@functools.cache
def _nodes(torch: Any) -> tuple[Any, Any]:
    class Tilewright(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, call: _Call, *args: Any) -> Any:
            context.differentiate, context.positions = call.differentiate, [*call.results]
            context.others = [None if isinstance(x, torch.Tensor) else x for x in args]
            context.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in args))
            context.set_materialize_grads(False)
            return tuple(call.results.values())

        @staticmethod
        def backward(context: Any, *cotangents: Any) -> Any:
            pairs = zip(context.saved_tensors, context.others, strict=True)
            args = [other if tensor is None else tensor for tensor, other in pairs]
            wrt = tuple(at for at, needs in enumerate(context.needs_input_grad[1:]) if needs)
            pairs = zip(context.positions, cotangents, strict=True)
            seeds, found = {at: x for at, x in pairs if x is not None}, {}
            if wrt and seeds:
                made = context.differentiate(wrt, (*seeds,))(*args, *seeds.values())
                pairs = zip(wrt, trees.leaves(made), strict=True)
                found = {at: torch.as_tensor(x, device=args[at].device) for at, x in pairs}
            return None, *map(found.get, range(len(args)))

    class Overwrite(torch.autograd.Function):  # type: ignore[misc]
        """The caller's tensor takes the history of the result that it holds."""

        @staticmethod
        def forward(context: Any, target: Any, result: Any) -> Any:
            context.mark_dirty(target)
            return target

        @staticmethod
        def backward(context: Any, cotangent: Any) -> Any:
            return torch.zeros_like(cotangent) if context.needs_input_grad[0] else None, cotangent

    return Tilewright, Overwrite
