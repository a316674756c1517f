"""Picks a program from the names of a loaded file."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tilewright.compat.peripheral import Placeholder
from tilewright.errors import ArgumentError, ProgramError, choose_from
from tilewright.frontend import Func, Module, ModuleList, Program


def select(path: Path, names: Mapping[str, Any], selector: str | None) -> Program:
    programs = {name: value for name, value in names.items() if isinstance(value, Program)}
    found: Any = names
    for step in re.sub(r"\[(\d+)\]", r".\1", selector).split(".") if selector else ():
        found = members(found).get(step)
        if isinstance(found, Placeholder) and found.is_program:
            found.refuse()
    if isinstance(found, Program):
        return found
    if not programs:
        for value in names.values():
            if isinstance(value, Placeholder) and value.is_program:
                value.refuse()
        raise ProgramError(
            f"{path} defines no program",
            help="decorate a function with @func, or a class with @module, at the top level",
        )
    choices = selectors(programs)
    if selector is None:
        candidates = _outermost(list(programs.values()), str(path))
        if len(candidates) > 1:
            raise ArgumentError(
                f"{path} defines several programs",
                help=f"select one, as in {path}:{choices[0]}; {choose_from('', choices)}",
            )
        return candidates.pop()
    near = [name for name in choices if name.endswith(f".{selector}")]
    raise ArgumentError(
        f"{path} has no program `{selector}`",
        help=choose_from(near[0] if near else selector, choices),
    )


def selectors(names: Mapping[str, Any]) -> list[str]:
    """The selectors to suggest. A module that is attached many times is spelt out once."""
    ordered = sorted(names, key=lambda name: name.startswith("_"))
    programs = {name: names[name] for name in ordered if isinstance(names[name], Program)}
    seen = {program for program in programs.values() if isinstance(program, Module)}
    return [
        selector
        for name, program in programs.items()
        for selector in (name, *_inside(name, program, seen))
    ]


def members(owner: object) -> Mapping[str, Any]:
    """What one more step of a selector can name."""
    if isinstance(owner, Module):
        children = {name: owner.heir(child) for name, child in owner.children.items()}
        others = {name: x for name, x in owner.declared.items() if isinstance(x, Placeholder)}
        return others | owner.functions | owner.methods | children
    if isinstance(owner, ModuleList):
        return {str(at): element for at, element in enumerate(owner)}
    if isinstance(owner, Func):
        return owner.converters | {variant.name: variant for _, variant in owner.variants}
    return owner if isinstance(owner, dict) else {}


def _inside(name: str, module: Program, seen: set[Module]) -> Iterator[str]:
    if not isinstance(module, Module):
        return
    yield from (f"{name}.{member}" for member in module.functions)
    yield from [f"{name}.forward"] * ("forward" in module.methods)
    for member, child in module.children.items():
        is_list = isinstance(child, ModuleList)
        for at, element in enumerate(_elements(child)):
            path = f"{name}.{member}.{at}" if is_list else f"{name}.{member}"
            if element not in seen:
                seen.add(element)
                yield path
                yield from _inside(path, element, seen)


def _elements(child: Module | ModuleList) -> tuple[Module, ...]:
    return child.elements if isinstance(child, ModuleList) else (child,)


def _outermost(programs: list[Program], file: str) -> set[Program]:
    """The file's own modules that are no one's child; if it has no modules, its functions."""
    programs = [p for p in programs if not (isinstance(p, Func) and p.is_auxiliary)]
    own = [program for program in programs if _is_from(program, file)] or programs
    modules = [program for program in own if isinstance(program, Module)]
    attached = {
        id(element.declared)
        for module in modules
        for child in module.children.values()
        for element in _elements(child)
    }
    return {module for module in modules if id(module.declared) not in attached} or set(own)


def _is_from(program: Program, file: str) -> bool:
    if isinstance(program, Func):
        return program.definition.file == file
    if not isinstance(program, Module):
        return True
    functions = program.functions | program.methods
    return not functions or any(_is_from(function, file) for function in functions.values())
