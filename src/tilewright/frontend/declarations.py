"""`@func`, with its variants and its weight converters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import TYPE_CHECKING, Any

from tilewright.errors import ProgramError, choose_from
from tilewright.frontend.dims import RangePattern
from tilewright.frontend.mesh import Mesh
from tilewright.frontend.source import Definition
from tilewright.ir import Param
from tilewright.layout import Topology
from tilewright.layout.mesh import STATED_LEVELS
from tilewright.ops.specs import TensorSpec, describe

if TYPE_CHECKING:
    from tilewright.frontend.modules import Module


@dataclass(frozen=True)
class DeclaredTarget:
    """The hardware that a program says it is written for."""

    name: str
    device_count: int = 1

    def __post_init__(self) -> None:
        count = self.device_count
        if not isinstance(self.name, str) or not isinstance(count, int) or count < 1:
            raise ProgramError(
                f"{describe(self.name)} with a device count of {count!r} is not a target",
                help='name one, as in `target="nvidia.h200_sxm"` or `target="cpu"`',
            )


@dataclass(frozen=True, eq=False, repr=False)
class Func:
    """A pure function of tensors. Inside another @func, calling it traces a call."""

    definition: Definition
    target: DeclaredTarget | None = None
    topologies: tuple[Topology, ...] = ()
    mesh: Mesh | None = None
    """A mesh that its whole body runs in."""
    module: Module | None = None
    is_auxiliary: bool = False
    """It is a variant or a converter of another function, and no member of a module."""
    _variants: list[tuple[RangePattern, Func]] = field(default_factory=list)
    _converters: dict[str, Func] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def params(self) -> tuple[Param, ...]:
        definition = self.definition
        return tuple(
            Param(name, isinstance(spec, TensorSpec) and spec.is_const, definition.span_of(name))
            for name, spec in definition.parameter_types.items()
        )

    @property
    def variants(self) -> list[tuple[RangePattern, Func]]:
        return [(pattern, self._beside(variant)) for pattern, variant in self._variants]

    @property
    def converters(self) -> dict[str, Func]:
        """The program that computes each weight from a checkpoint's tensors."""
        return {weight: self._beside(each) for weight, each in self._converters.items()}

    def _beside(self, other: Func) -> Func:
        return replace(other, target=self.target, topologies=self.topologies, module=self.module)

    def specialize(self, pattern: RangePattern, *, mesh: Mesh | None = None) -> Callable[..., Func]:
        """Decorates the body that this function has for one range of one dimension."""
        if not isinstance(pattern, RangePattern):
            raise ProgramError(
                f"`specialize` needs a range of a dimension, not {describe(pattern)}",
                help=f'write `@{self.name}.specialize(RangePattern("n", 1, 128))`',
            )

        def register(function: Any) -> Func:
            variant = Func(_definition(function), mesh=mesh, is_auxiliary=True)
            self._variants.append((pattern, variant))
            return variant

        return register

    def converter(self, weight: str) -> Callable[..., Func]:
        """Decorates a function that computes a weight ahead of time. It is no part of this one."""
        names = self.definition.signature.parameters
        if not isinstance(weight, str) or weight not in names:
            raise ProgramError(
                f"`{self.name}` has no weight {describe(weight)} to convert",
                help=choose_from(weight, names),
            )

        def register(function: Any) -> Func:
            definition = _definition(function)
            definition.name = f"{self.name}.{weight}"
            self._converters[weight] = Func(definition, is_auxiliary=True)
            return self._converters[weight]

        return register

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from tilewright.frontend.calls import call

        return call(self, args, kwargs)

    def __repr__(self) -> str:
        return f"<@func {f'{self.module.name}.' if self.module else ''}{self.name}>"


def func(
    function: Any = None,
    /,
    *,
    target: Any = None,
    topologies: Sequence[Topology] = (),
    mesh: Mesh | None = None,
) -> Any:
    """Declares a tensor function. Its body is read from its source when it is first traced."""
    if function is None:
        return lambda f: func(f, target=target, topologies=topologies, mesh=mesh)
    return Func(_definition(function), as_target(target), as_topologies(topologies), mesh)


def _definition(function: Any) -> Definition:
    if isinstance(function, staticmethod):
        function = function.__func__
    if (
        not isinstance(function, FunctionType)
        or function.__name__ == "<lambda>"
        or inspect.iscoroutinefunction(function)
    ):
        raise ProgramError(
            f"@func cannot decorate {describe(function)}",
            help="put it on a plain `def`; options go by keyword, as in `@func(target=...)`",
        )
    return Definition(function)


def as_target(target: Any) -> DeclaredTarget | None:
    if target is None or isinstance(target, DeclaredTarget):
        return target
    return DeclaredTarget(getattr(target, "name", target))


def as_topologies(topologies: Any) -> tuple[Topology, ...]:
    listed = tuple(topologies) if isinstance(topologies, tuple | list) else (topologies,)
    levels = [item.level if isinstance(item, Topology) else None for item in listed]
    if topologies is not None and levels != [level for level in STATED_LEVELS if level in levels]:
        raise ProgramError(
            "`topologies` must list each level at most once, outermost first",
            help='write `topologies=(Topology("cta", 128), Topology("thread", 256))`',
        )
    return () if topologies is None else listed


def topologies_of(function: Func) -> tuple[Topology, ...]:
    return function.topologies or (function.module.topologies if function.module else ())
