"""`@module`: functions, child modules and plain methods under one name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

from tilewright import sym
from tilewright.errors import ArgumentError, ProgramError, choose_from
from tilewright.frontend import limits
from tilewright.frontend.declarations import (
    DeclaredTarget,
    Func,
    as_target,
    as_topologies,
    topologies_of,
)
from tilewright.frontend.imported import Imported
from tilewright.frontend.locate import MissingAttribute
from tilewright.frontend.source import Definition
from tilewright.layout import Topology
from tilewright.ops.specs import describe as describe_value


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
                f"a ModuleList cannot hold {describe_value(elements if listed else definition)}",
                help="give a class decorated with @module and a count, or a tuple of such classes",
            )
        if count is not None and (listed or type(count) is not int or count < 1):
            raise ProgramError(
                f"a ModuleList cannot have the count {describe_value(count)} here",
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
                f"a ModuleList of {len(self)} has no element at {describe_value(index)}",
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
        members = [member for t in (*tables, self.__dict__.get("children", ())) for member in t]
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


def module(
    cls: Any = None,
    /,
    *,
    entry: str | None = None,
    target: Any = None,
    topologies: Sequence[Topology] = (),
) -> Any:
    """Turns a class of @funcs into a module. `entry` names the function that running it runs."""
    if cls is None:
        target, topologies = as_target(target), as_topologies(topologies)
        return lambda c: module(c, entry=entry, target=target, topologies=topologies)
    if not isinstance(cls, type):
        raise ProgramError(
            f"@module cannot decorate {describe_value(cls)}",
            help="put it on a class; options go by keyword, as in `@module(entry=...)`",
        )
    members = {
        name: _member(name, member)
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if not name.startswith("__")
    }
    result = Module(cls.__name__, members, entry, target, as_topologies(topologies))
    if entry is not None:
        result.lookup(entry)
    return result


def _member(name: str, member: Any) -> Any:
    if isinstance(member, staticmethod):
        return member.__func__
    function = inspect.unwrap(member) if isinstance(member, FunctionType) else member
    if not isinstance(function, FunctionType):
        return member
    definition = Definition(function)
    definition.name = name
    takes_self = next(iter(definition.signature.parameters), None) == "self"
    return Method(definition, decorated=member) if takes_self else member


def entry_of(program: object) -> Func:
    if isinstance(program, Module):
        return program.entry_function()
    if not isinstance(program, Func):
        raise ArgumentError(
            f"{describe_value(program)} is not a program",
            help="pass a function decorated with @func, a class decorated with @module, or "
            'what `tilewright.load("file.py:Name")` returns',
        )
    return program


class ProgramInfo(NamedTuple):
    module: str | None
    function: str
    target: str | None
    device_count: int
    file: str | None


def describe(program: Program) -> ProgramInfo:
    """What a program declares, without tracing it."""
    if isinstance(program, Imported):
        return ProgramInfo(None, program.name, None, 1, None)
    function = entry_of(program)
    owner = function.module
    target = function.target or (owner.target if owner else None)
    gpus = [t.size for t in topologies_of(function) if t.level == "gpu"]
    counts = [size for size in gpus if not isinstance(size, sym.Sym)]
    file = function.definition.file
    return ProgramInfo(
        owner.name if owner else None,
        function.name,
        target.name if target else None,
        max([target.device_count if target else 1, *counts]),
        None if file.startswith("<") else file,
    )
