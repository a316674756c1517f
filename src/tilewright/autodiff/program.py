"""`grad`: the gradient of a program, as a program."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright import sym
from tilewright.autodiff.transform import differentiate
from tilewright.errors import ArgumentError, choose_from
from tilewright.frontend import Program, describe
from tilewright.frontend.derived import Derived
from tilewright.ir import Function, Interface, Param
from tilewright.ir.printer import Namer
from tilewright.layout import LEVELS, Topology
from tilewright.ops import specs


def grad(
    program: Program,
    wrt: str | Iterable[str] | None = None,
    *,
    value: bool = False,
    cotangents: bool | Iterable[int] | None = False,
) -> Gradient:
    """A program with the arguments of `program`, which gives the gradients of its first result.

    `wrt` names the parameters, by default all the float ones. A path, such as "layers.0", stands
    for the float parameters under it. With `value`, the results of `program` come first. With
    `cotangents`, it takes one more argument for each float result, or for those at these
    positions, and differentiates the sum of each result times its cotangent. None means True unless
    the first result is a scalar.
    """
    describe(program)
    names = _listed(wrt, str, "`wrt`", 'write `wrt=("w", "b")`') if wrt is not None else None
    if not isinstance(cotangents, bool | None):
        cotangents = _listed(cotangents, int, "`cotangents`", "give True, or positions of results")
    return Gradient(program, names, isinstance(wrt, str), bool(value), cotangents)


def _listed(given: Any, kind: type, what: str, help: str) -> tuple[Any, ...]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    items = tuple(given) if is_many else (given,)
    if not items or not all(isinstance(item, kind) for item in items):
        raise ArgumentError(f"{what} cannot be {specs.describe(given)}", help=help)
    return items


@dataclass(frozen=True, eq=False, repr=False)
class Gradient(Derived):
    original: Any = field()
    wrt: tuple[str, ...] | None
    is_single: bool
    """One name was given, and not a tuple."""
    value: bool
    cotangents: bool | tuple[int, ...] | None

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{describe(self.original).function}_grad"

    def __repr__(self) -> str:
        return f"<gradient of {self.original!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradient, tuple(vars(self).values())

    def given(self, values: Mapping[str, Any]) -> Gradient:
        return replace(self, original=self.original.given(values))

    def derive(self, function: Function) -> Function:
        wrt, seeded = self._positions(function), self._seeded(function)
        body = differentiate(function, wrt, seeded, value=self.value)
        namer = Namer()
        for param in function.params:
            namer(param, param.name)
        is_alone = len(function.body.results) == 1
        added = [namer(at, "cotangent" if is_alone else f"cotangent_{at}") for at in seeded or ()]
        for seed, name in zip(body.params[len(function.params) :], added, strict=True):
            seed.name = name
        is_bare = self.is_single and len(wrt) == 1
        return replace(
            function,
            name=f"{function.name}_grad",
            params=(*function.params, *(Param(name, span=function.span) for name in added)),
            body=body,
            returns_tuple=self.value or not is_bare,
            topologies=_topologies(function),
            interface=self._interface(function, added, None if is_bare else len(wrt)),
            backward=None,
        )

    def _interface(
        self, function: Function, added: list[str], count: int | None
    ) -> Interface | None:
        """With `value`, the results are the function's as it nests them, and then the gradients."""
        own = function.interface
        if own is None and not self.value:
            return None
        first = len(function.body.results) if self.value else 0
        gradients = first if count is None else tuple(range(first, first + count))
        is_alone = not function.returns_tuple
        values = own.results if own else 0 if is_alone else tuple(range(first))
        names = [*added] if own else [*(param.name for param in function.params), *added]
        arguments = {**(own.arguments if own else {}), **{name: name for name in names}}
        results = (values, gradients) if self.value else gradients
        is_flat = own is None and is_alone and count is None
        return None if is_flat else Interface(arguments, results)

    def _positions(self, function: Function) -> list[int]:
        every = {param.name: at for at, param in enumerate(function.params)}
        pairs = enumerate(zip(function.params, function.body.params, strict=True))
        floats = {at: param.name for at, (param, x) in pairs if x.type.dtype.is_float}
        found = [] if self.wrt else [*floats]
        for name in self.wrt or ():
            own = [at for at, x in floats.items() if x == name or x.startswith(f"{name}.")]
            if name in every and not own:
                raise ArgumentError(
                    f"`{name}` is {function.body.params[every[name]].type.dtype}, and only a float "
                    "has a gradient",
                    span=function.params[every[name]].span,
                    help="leave it out of `wrt`",
                )
            if not own:
                raise ArgumentError(
                    f"`{function.name}` has no parameter `{name}` to differentiate by",
                    span=function.span,
                    help=choose_from(name, floats.values()),
                )
            found += own
        if not found:
            raise ArgumentError(
                f"`{function.name}` has no float parameter to differentiate by",
                span=function.span,
                help="only a float has a gradient: change a parameter's dtype",
            )
        return found

    def _seeded(self, function: Function) -> Sequence[int] | None:
        types = [result.type for result in function.body.results]
        floats = [at for at, type in enumerate(types) if type.dtype.is_float]
        if not self.cotangents and 0 in floats and types[0].elements == 1:
            return None
        if self.cotangents is False:
            raise ArgumentError(
                f"the first result of `{function.name}` is {types[0].unplaced()}, "
                "and not a float scalar",
                span=function.span,
                help="return a loss first, as with `tf.sum`; or pass `cotangents=True`, and then a "
                "cotangent for each float result",
            )
        seeded = sorted({*self.cotangents}) if isinstance(self.cotangents, tuple) else floats
        if not seeded or not {*seeded} <= {*floats}:
            raise ArgumentError(
                f"`{function.name}` has no float result{f' at each of {seeded}' if seeded else ''}",
                span=function.span,
                help=f"name its floats: it gives {', '.join(str(x.dtype) for x in types)}",
            )
        return seeded


def _topologies(function: Function) -> tuple[Topology, ...]:
    """Those of the function, with the units that a backward of a callee's own needs."""
    callees = [function, *(node.attrs.get("callee") for node in function.walk())]
    backwards = (callee.backward.function for callee in callees if callee and callee.backward)
    listed = [*itertools.chain(function.topologies, *(x.topologies for x in backwards))]
    sizes = {level: [x.size for x in listed if x.level == level] for level in LEVELS}
    return tuple(Topology(level, sym.maximum(*own)) for level, own in sizes.items() if own)
