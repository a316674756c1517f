"""A program of the language as a PyTorch custom op."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilewright import frontend, sym
from tilewright.autodiff.program import grad
from tilewright.driver.compile import compile
from tilewright.errors import ArgumentError
from tilewright.ir import Function, Value, trees
from tilewright.ir.rewrite import Substituter
from tilewright.runtime import dims
from tilewright.runtime.nested import flattened
from tilewright.runtime.signature import parameters, require_dims, sized_axes
from tilewright.sym import Var
from tilewright.torch.rules import RULES, OpCall, Rule
from tilewright.torch.types import Declined

KERNELS: set[Any] = set()
"""The ops that `custom_op` has made."""

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": lambda *values: functools.reduce(torch.sym_min, values),
    "max": lambda *values: functools.reduce(torch.sym_max, values),
    "positive": lambda value: torch.sym_min(torch.sym_max(value, 0), 1),
}
"""On sizes that may be PyTorch's symbolic ones."""


def custom_op(name: str, program: Any, backward: Any = None, **options: Any) -> Any:
    """Registers a program as the op `name`, such as "mylib::rms_norm", and returns the op.

    `backward` is a program that takes a gradient for each float result, and then the arguments.
    It gives a gradient for each float argument. By default it is the program's `grad`, by the
    arguments that autograd asks for. `options` are those of `compile`.
    """
    if not isinstance(name, str) or [*map(str.isidentifier, name.split("::"))] != [True, True]:
        raise ArgumentError(f"{name!r} is no name for an op", help='write it as "library::name"')
    if refused := [option for option in ("weights", "donate") if option in options]:
        raise ArgumentError(
            f"a custom op cannot take the option `{refused[0]}`",
            help="it takes every tensor as an argument, and writes none",
        )
    kernel = _Kernel(program, options)
    if backward is not None:
        _check_backward(kernel.function, frontend.trace(backward, options.get("dims")))
    op = torch.library.custom_op(name, kernel.run, mutates_args=(), schema=kernel.schema())
    op.register_fake(kernel.shapes)
    overload = functools.reduce(getattr, [*name.split("::"), "default"], torch.ops)
    KERNELS.add(overload)
    RULES[overload] = Rule(kernel.inline, takes_scalars=False)
    if backward is None:
        _register_gradient(op, name, kernel)
    else:
        _register_backward(op, kernel.function, custom_op(f"{name}_backward", backward, **options))
    return op


def _register_gradient(op: Any, name: str, kernel: _Kernel) -> None:
    """Each choice of arguments and results has an op of its own, made when it is first needed."""
    options = {key: value for key, value in kernel.options.items() if key != "schedule"}
    floats = _floats(kernel.function.body.results)

    @functools.cache
    def gradient(wrt: tuple[int, ...], seeded: tuple[int, ...]) -> Any:
        names = [kernel.function.params[at].name for at in wrt]
        suffix = "_".join(map(str, ("grad", *wrt, "of", *seeded)))
        return custom_op(
            f"{name}_{suffix}", grad(kernel.program, names, cotangents=seeded), **options
        )

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        wrt = tuple(at for at, needs in enumerate(ctx.needs_input_grad) if needs)
        seeds = {at: grads[at] for at in floats if grads[at] is not None}
        found = gradient(wrt, (*seeds,))(*ctx.saved_tensors, *seeds.values()) if seeds else ()
        by_position = dict(zip(wrt, trees.leaves(found), strict=False))
        return tuple(map(by_position.get, range(len(ctx.needs_input_grad))))

    op.register_autograd(differentiate, setup_context=save)


def _floats(values: Sequence[Value]) -> list[int]:
    return [at for at, value in enumerate(values) if value.type.dtype.is_float]


def _check_backward(forward: Function, backward: Function) -> None:
    def outline(values: Sequence[Value]) -> str:
        return ", ".join(f"{value.type.dtype} of rank {value.type.rank}" for value in values)

    params, results = forward.body.params, forward.body.results
    takes = outline([*(results[at] for at in _floats(results)), *params])
    gives = outline([params[at] for at in _floats(params)])
    found = outline(backward.body.params), outline(backward.body.results)
    if found != (takes, gives):
        raise ArgumentError(
            f"`{backward.name}` must take ({takes}) and give ({gives})",
            span=backward.span,
            notes=["it takes ({}) and gives ({})".format(*found)],
            help="take a gradient for each float result and then the arguments; give a gradient "
            "for each float argument",
        )


def _register_backward(op: Any, function: Function, backward_op: Any) -> None:
    params, results = function.body.params, function.body.results

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    def differentiate(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        found = backward_op(*(grads[at] for at in _floats(results)), *ctx.saved_tensors)
        listed = found if isinstance(found, tuple) else [found]
        by_position = dict(zip(_floats(params), listed, strict=True))
        return tuple(map(by_position.get, range(len(params))))

    op.register_autograd(differentiate, setup_context=save)


class _Kernel:
    def __init__(self, program: Any, options: Mapping[str, Any]) -> None:
        self.program, self.options = program, options
        self.function = frontend.trace(program, options.get("dims"))
        self._compiled = functools.cache(
            lambda target: flattened(compile(program, **{"target": target, **options}))
        )

    def schema(self) -> str:
        takes = ", ".join(f"Tensor arg{at}" for at in range(len(self.function.params)))
        return f"({takes}) -> ({', '.join(['Tensor'] * len(self.function.body.results))})"

    def run(self, *tensors: Any) -> Any:
        results = self._compiled("cuda" if tensors and tensors[0].is_cuda else None)(*tensors)
        return _one_or_many(results if isinstance(results, tuple) else [results])

    def shapes(self, *tensors: Any) -> Any:
        """The results, with no elements. A size that is a dimension by itself stays symbolic."""
        axes = self._axes([tensor.shape for tensor in tensors])
        known: dict[Var, Any] = {a.extent: a.size for a in axes if isinstance(a.extent, Var)}
        unsolved = [a for a in axes if not sym.free_vars([a.extent]) <= known.keys()]
        needed = sym.free_vars(axis.extent for axis in unsolved)
        related = (a for a in axes if sym.free_vars([a.extent]) & needed)
        known |= dims.solve([axis._replace(size=int(axis.size)) for axis in related])
        require_dims(self.function, known)
        results = [
            tensors[0].new_empty(
                [sym.evaluate(size, known, _FUNCTIONS) for size in result.type.stored_shape],
                dtype=getattr(torch, result.type.dtype.numpy_name),
            )
            for result in self.function.body.results
        ]
        return _one_or_many(results)

    def inline(self, cx: OpCall, *operands: Value) -> Any:
        """Its IR, to fuse with its neighbours."""
        shapes = [operand.type.shape for operand in operands]
        dtypes = [
            [x.type.dtype for x in values] for values in (operands, self.function.body.params)
        ]
        if sym.free_vars(shapes) or dtypes[0] != dtypes[1] or self.options.keys() - {"dims"}:
            raise Declined("it is compiled by itself")
        sizes = {var.name: size for var, size in dims.solve(self._axes(shapes)).items()}
        function = frontend.trace(self.program, {**(self.options.get("dims") or {}), **sizes})
        if function.topologies:
            raise Declined("it is compiled by itself")
        return _one_or_many(Substituter(cx.b, {}).splice(function.body, operands))

    def _axes(self, shapes: Sequence[Any]) -> list[dims.SizedAxis]:
        pairs = zip(parameters(self.function), shapes, strict=True)
        return [axis for parameter, shape in pairs for axis in sized_axes(parameter, shape)]


def _one_or_many(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
