"""What `@func` and `@module` make. A module holds its functions, and each of them names it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, TypeAlias

from tilewright.errors import ArgumentError, ProgramError, choose_from
from tilewright.frontend import limits
from tilewright.frontend.context import current
from tilewright.frontend.dims import RangePattern
from tilewright.frontend.imported import Imported
from tilewright.frontend.locate import MissingAttribute
from tilewright.frontend.mesh import Mesh
from tilewright.frontend.source import Definition
from tilewright.ir import Param
from tilewright.layout import Topology
from tilewright.layout.mesh import STATED_LEVELS
from tilewright.ops.specs import TensorSpec, describe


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
    """It is another function's variant, converter or backward, and no member of a module."""
    _variants: list[tuple[RangePattern, Func]] = field(default_factory=list)
    _converters: dict[str, Func] = field(default_factory=dict)
    _backward: list[Func] = field(default_factory=list)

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

    @property
    def own_backward(self) -> Func | None:
        return replace(self._backward[-1], module=self.module) if self._backward else None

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
            variant = Func(definition_of(function), mesh=mesh, is_auxiliary=True)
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
            definition = definition_of(function)
            definition.name = f"{self.name}.{weight}"
            self._converters[weight] = Func(definition, is_auxiliary=True)
            return self._converters[weight]

        return register

    def backward(self, function: Any) -> Func:
        """Decorates the function that gives this one's gradients. It takes a cotangent for each
        float result, the arguments, and perhaps the results. It may be a @func already."""
        own = function if isinstance(function, Func) else Func(definition_of(function))
        self._backward[:] = [replace(own, is_auxiliary=True)]
        return self._backward[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return current(f"`{self.name}`").tracing.call(self, args, kwargs, None)

    def __repr__(self) -> str:
        return f"<@func {f'{self.module.name}.' if self.module else ''}{self.name}>"


@dataclass(frozen=True, eq=False, repr=False)
class Method(Func):
    """A plain method of a module. As a program, it is run as Python on traced tensors."""

    inputs: Mapping[str, Any] = field(default_factory=dict)
    """The types that `typed` has given to its parameters."""
    decorated: Callable[..., Any] | None = None
    """The function as the class holds it, with any decorators."""

    def run(self, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (self.decorated or self.definition.function)(receiver, *args, **kwargs)

    def typed(self, **inputs: Any) -> Method:
        """The method with these annotations, for a file that cannot be edited."""
        names = list(self.definition.signature.parameters)[1:]
        for name in inputs:
            if name not in names:
                raise ArgumentError(
                    f"`{self.name}` has no parameter `{name}`", help=choose_from(name, names)
                )
        return replace(self, inputs={**self.inputs, **inputs})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.module, *args, **kwargs)

    def __repr__(self) -> str:
        return super().__repr__().replace("@func", "method", 1)


class ModuleList:
    """`ModuleList(Layer, 12)` or `ModuleList((A, B, A))`: children, each with its own weights."""

    def __init__(self, definition: Any, count: int | None = None) -> None:
        listed = isinstance(definition, tuple | list | Iterator | ModuleList)
        elements = tuple(definition) if listed else (definition,)
        if not elements or not all(isinstance(element, Module) for element in elements):
            raise ProgramError(
                f"a ModuleList cannot hold {describe(elements if listed else definition)}",
                help="give a class decorated with @module and a count, or a tuple of such classes",
            )
        if count is not None and (listed or type(count) is not int or count < 1):
            raise ProgramError(
                f"a ModuleList cannot have the count {describe(count)} here",
                help="write `ModuleList(Layer, 12)`, or `ModuleList((A, B))` with no count",
            )
        limits.check_unrolled(count or 1, "this ModuleList")
        self.elements: tuple[Module, ...] = elements * (count or 1)
        self.is_single = not listed and count is None

    def __len__(self) -> int:
        return len(self.elements)

    def __iter__(self) -> Iterator[Module]:
        return iter(self.elements)

    def __getitem__(self, index: Any) -> Any:
        try:
            return self.elements[index]
        except (IndexError, TypeError, ValueError):
            raise ProgramError(
                f"a ModuleList of {len(self)} has no element at {describe(index)}",
                help="index it with a constant integer in its range, or with a slice",
            ) from None


@dataclass(eq=False, repr=False)
class Module:
    """Functions that call each other by name, with one target and one set of topologies."""

    name: str
    declared: dict[str, Any]
    """The body of the class, as Python ran it, with each plain function as a `Method`."""
    entry: str | None = None
    target: DeclaredTarget | None = None
    topologies: tuple[Topology, ...] = ()
    is_renamed: bool = False
    """In a list, it goes by its name and not by its position."""
    functions: dict[str, Func] = field(init=False)
    methods: dict[str, Method] = field(init=False)
    children: dict[str, Module | ModuleList] = field(init=False)

    def __post_init__(self) -> None:
        self.target, self.topologies = as_target(self.target), as_topologies(self.topologies)
        self.functions, self.methods, self.children = {}, {}, {}
        for name, member in self.declared.items():
            if isinstance(member, Method):
                self.methods[name] = replace(member, module=self)
            elif isinstance(member, Func):
                if not member.is_auxiliary:
                    self.functions[name] = member if member.module else replace(member, module=self)
            elif (child := _as_child(member)) is not None:
                self.children[name] = child
                if isinstance(child, ModuleList):
                    self.children |= {each.name: each for each in child if each.is_renamed}

    def renamed(self, name: str) -> Module:
        return replace(self, name=name, is_renamed=True)

    def flat_children(self, owner: object) -> tuple[Any, ...]:
        """What `modules` means: the children as `owner` has them, with each list spread out."""
        lists = [child for child in self.children.values() if isinstance(child, ModuleList)]
        listed = {each.name for child in lists for each in child if each.is_renamed}
        own = [getattr(owner, name) for name in self.children if name not in listed]
        return tuple(x for c in own for x in (c if isinstance(c, ModuleList | tuple) else (c,)))

    def lookup(self, name: str) -> Func:
        members = self.functions | self.methods
        if name not in members:
            raise ProgramError(
                f"module `{self.name}` has no @func `{name}`", help=choose_from(name, members)
            )
        return members[name]

    def entry_function(self) -> Func:
        if self.entry is not None:
            return self.lookup(self.entry)
        if "forward" in self.methods:
            return self.methods["forward"]
        if len(self.functions) != 1:
            choices = ", ".join(f"{self.name}.{name}" for name in self.functions | self.children)
            first = next((each.definition for each in self.functions.values()), None)
            raise ArgumentError(
                f"module `{self.name}` has no entry function",
                span=first.span(first.tree) if first else None,
                help=f"select one of {choices}, or name it with `@module(entry=...)`"
                if choices
                else "give it a @func",
            )
        return next(iter(self.functions.values()))

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("children", ()):
            return self.heir(self.children[name])
        tables = [self.__dict__.get(kind, {}) for kind in ("functions", "methods", "declared")]
        for table in tables:
            if name in table:
                return table[name]
        if name == "modules":
            return self.flat_children(self)
        members = self.__dict__.get("declared", {}) | self.__dict__.get("children", {})
        raise MissingAttribute(
            f"module `{self.__dict__.get('name')}` has no member `{name}`",
            help=choose_from(name, members),
        )

    def heir(self, child: Module | ModuleList) -> Any:
        """A child as a program of its own, with this target and topologies if it has none."""
        if isinstance(child, ModuleList):
            heirs = {element: self.heir(element) for element in set(child)}
            return ModuleList([heirs[element] for element in child])
        inherited = (child.target or self.target, child.topologies or self.topologies)
        if inherited == (child.target, child.topologies):
            return child
        return replace(child, target=inherited[0], topologies=inherited[1])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ProgramError(
            f"module `{self.name}` is called, and is not a child of the module that calls it",
            help=f"attach it in the class, as `child = {self.name}`, and call `child(...)`; "
            f"or pass all arguments to `{self.name}.function(...)`; "
            f"from Python, run `tilewright.compile({self.name})(...)`",
        )

    def __repr__(self) -> str:
        return f"<@module {self.name}>"


Program: TypeAlias = Func | Module | Imported


def _as_child(member: object) -> Module | ModuleList | None:
    if isinstance(member, tuple | list) and any(isinstance(item, Module) for item in member):
        return ModuleList(member)
    if isinstance(member, ModuleList) and member.is_single:
        return member.elements[0]
    return member if isinstance(member, Module | ModuleList) else None


def definition_of(function: Any) -> Definition:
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
