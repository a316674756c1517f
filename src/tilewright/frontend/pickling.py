"""Pickles programs and their IR.

A program's name in its module is no reference to its Python function, and a loaded file is no
module at all. So functions go by value, through cloudpickle, with their text and the names that
they use. Our own singletons, such as ops, go by name, and symbolic integers are interned again.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import copyreg
import functools
import importlib
import io
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

from tilewright import sym
from tilewright._version import __version__
from tilewright.errors import ArgumentError, ProgramError
from tilewright.frontend.programs import Func, Method, Module
from tilewright.frontend.source import Definition
from tilewright.ir import Node, Region
from tilewright.layout import MeshAxis
from tilewright.sym.expr import Apply, Poly, Var, from_terms

_HAVE_SINGLETONS = tuple(f"tilewright.{part}." for part in ("ir", "ops", "frontend", "compat"))


class Packed:
    """Unpickles as the value that it holds, which may be or contain programs and IR."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        singletons, variables = _singletons(), set[Var]()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                if id(value) in singletons:
                    return _singleton, singletons[id(value)]
                if isinstance(value, Var):
                    variables.add(value)
                return _reduce(value, super().reducer_override)

        # Expressions are ordered by the age of their variables, so those go first, oldest first.
        Pickler(io.BytesIO()).dump(self.value)
        Pickler(file := io.BytesIO()).dump((sorted(variables, key=lambda x: x.key), self.value))
        return _unpack, (__version__, file.getvalue())


def _unpack(version: str, content: bytes) -> Any:
    import pickle

    if version != __version__:
        raise ArgumentError(
            f"this was pickled by Tilewright {version}, and this one is {__version__}",
            help="load and compile the program again; `export` gives code that lasts",
        )
    return pickle.loads(content)[1]


def _singletons() -> dict[int, tuple[str, ...]]:
    """Where to find each object and function of ours that is a global, or in a global table."""
    found: dict[int, tuple[str, ...]] = {}
    for module in sorted(name for name in [*sys.modules] if name.startswith(_HAVE_SINGLETONS)):
        for name, value in vars(sys.modules[module]).items():
            entries = value.items() if type(value) is dict and name != "__builtins__" else ()
            places = [((), value), *(((key,), x) for key, x in entries if type(key) is str)]
            for path, x in places:
                if type(x) is FunctionType or type(x).__module__.startswith("tilewright."):
                    found.setdefault(id(x), (module, name, *path))
    for function in (_singleton, _variable, _function):
        del found[id(function)]
    return found


def _singleton(module: str, name: str, key: str | None = None) -> Any:
    value = getattr(importlib.import_module(module), name)
    return value if key is None else value[key]


def _reduce(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    if isinstance(value, MeshAxis):
        return MeshAxis.of, (value.name, value.stated_level, value.size, value.stride, value.offset)
    if isinstance(value, Var):
        state = {name: x for name, x in vars(value).items() if name not in ("key", "vars")}
        return _variable, (type(value),), state
    if isinstance(value, Apply):
        return Apply.of, (value.function, *value.args)
    if isinstance(value, Poly):
        return from_terms, (dict(value.terms),)
    if isinstance(value, Func | Module | Definition | Node | Region):
        return object.__new__, (type(value),), _state(value)
    reduced = otherwise(value)
    if isinstance(value, FunctionType) and reduced is not NotImplemented:
        importer = cast(Any, value).__builtins__.get("__import__")
        if importer is not builtins.__import__:  # it is from a file that `load` ran
            return _function, (importer, *reduced[1]), *reduced[2:]
    return reduced


def _variable(kind: type[Var]) -> Var:
    variable = object.__new__(kind)
    Var.__init__(variable, "", 0, 0, sym.VarKind.DIM)
    return variable


def _function(importer: Any, code: Any, names: dict[str, Any], *rest: Any) -> FunctionType:
    names["__builtins__"] = {**vars(builtins), "__import__": importer}
    return FunctionType(code, names, *rest)


def _state(value: Any) -> dict[str, Any]:
    """Its attributes, but for those that it computes on demand."""
    state = {
        name: x
        for name, x in vars(value).items()
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }
    if isinstance(value, Definition):
        with contextlib.suppress(ProgramError):  # its bytecode omits the names in annotations
            used = {node.id for node in ast.walk(value.tree) if isinstance(node, ast.Name)}
            quoted = (text for text in value.annotations.values() if isinstance(text, str))
            used.update(re.findall(r"\w+", " ".join(quoted)))
            scopes = [value.function.__globals__ | state["_globals"], *state["_enclosing"]]
            state["_globals"], *state["_enclosing"] = (
                {name: x for name, x in scope.items() if name in used} for scope in scopes
            )
    return state


def register() -> None:
    for kind in (Func, Method, Module):
        copyreg.pickle(kind, lambda program: Packed(program).__reduce__())
