"""A module where it is attached. Its path there names its weights, as in `layers.3.w`."""

from __future__ import annotations

import functools
from typing import Any

from tilewright.errors import ProgramError
from tilewright.frontend.context import current
from tilewright.frontend.programs import Func, Method, Module, ModuleList


class Instance:
    """A child inside a @func, or `self` inside a method. Calls through it leave out the weights."""

    def __init__(self, module: Module, path: str = "", *, in_method: bool = False) -> None:
        self.module = module
        self._path = path
        """Empty, or with a final dot. It starts at the module whose function is being traced."""
        self._in_method = in_method

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        module = self.module
        if name in module.children:
            member = self._child(name, module.children[name])
        elif name in module.functions or name in module.methods:
            member = functools.partial(self._call, module.lookup(name))
        elif isinstance(module.declared.get(name), property):
            return module.declared[name].fget(self)
        elif name == "modules" and name not in module.declared:
            member = module.flat_children(self)
        else:
            return getattr(module, name)
        vars(self)[name] = member
        return member

    def _child(self, name: str, child: Module | ModuleList) -> Any:
        if isinstance(child, Module):
            return Instance(child, f"{self._path}{name}.", in_method=self._in_method)
        return Instances(
            self._child(element.name if element.is_renamed else f"{name}.{at}", element)
            for at, element in enumerate(child)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.module.methods.get("forward") if self._in_method else None
        return self._call(forward or self.module.entry_function(), *args, **kwargs)

    def _call(self, function: Func, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, Method):
            receiver = (
                self if self._in_method else Instance(self.module, self._path, in_method=True)
            )
            return function.run(receiver, *args, **kwargs)
        return current(f"`{function.name}`").tracing.call(function, args, kwargs, self._path)

    def __repr__(self) -> str:
        return self._path.rstrip(".") or self.module.name


class Instances(tuple[Instance, ...]):
    """The elements of a ModuleList."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ProgramError(
            "a list of modules cannot be called", help="call one of them, as in `layers[i](x)`"
        )
