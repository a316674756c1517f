"""The normal form of a symbolic integer: a polynomial over variables and a few functions.

Expressions are interned, so `==` is identity and means "the same normal form". It never asks
whether two values can be equal at run time; `functions.equal` builds that question.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from tilewright.errors import ProgramError

Monomial: TypeAlias = "tuple[Sym, ...]"
Terms: TypeAlias = "Mapping[Monomial, int]"
Int: TypeAlias = "int | Sym"
_N = TypeVar("_N", bound=Int)

BY_NAME: dict[str, Callable[..., Int]] = {}
"""The simplifying constructor of each function of an `Apply`, which `functions.py` registers."""

_INTERNED: WeakValueDictionary[object, Any] = WeakValueDictionary()
_SERIALS = itertools.count(1)


class Sym:
    """An integer that is not a constant."""

    key: tuple[Any, ...]
    """Orders expressions by structure, so that generated text does not depend on hashing."""
    vars: frozenset[Var]

    def __add__(self, other: Int) -> Int:
        return _combine(self, other, 1) if isinstance(other, int | Sym) else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Int) -> Int:
        return _combine(self, other, -1) if isinstance(other, int | Sym) else NotImplemented

    def __rsub__(self, other: Int) -> Int:
        return _combine(other, self, -1) if isinstance(other, int | Sym) else NotImplemented

    def __neg__(self) -> Int:
        return _combine(0, self, -1)

    def __pos__(self) -> Int:
        return self

    def __mul__(self, other: Int) -> Int:
        if not isinstance(other, int | Sym):
            return NotImplemented
        terms: dict[Monomial, int] = {}
        for left, a in terms_of(self).items():
            for right, b in terms_of(other).items():
                monomial = tuple(sorted(left + right, key=key_of))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __rmul__ = __mul__

    def __floordiv__(self, other: Int) -> Int:
        return _divide("floordiv", self, other)

    def __rfloordiv__(self, other: Int) -> Int:
        return _divide("floordiv", other, self)

    def __mod__(self, other: Int) -> Int:
        return _divide("mod", self, other)

    def __rmod__(self, other: Int) -> Int:
        return _divide("mod", other, self)

    def __bool__(self) -> bool:
        raise ProgramError(
            f"`{self}` is only known at run time, so Python cannot branch on it here",
            help="test it with an `if` statement in a @func",
        )

    def __repr__(self) -> str:
        return render(self)

    def __deepcopy__(self, memo: object) -> Sym:
        return self


class VarKind(enum.Enum):
    DIM = "dim"  # fixed for a whole call
    LOOP = "loop"
    COORDINATE = "coordinate"
    DATA = "data"  # read from a tensor


class Var(Sym):
    """A variable in `lo..hi`, both included. Its bounds may use earlier variables."""

    def __init__(
        self,
        name: str,
        lo: Int,
        hi: Int,
        kind: VarKind,
        *,
        multiple_of: int = 1,
        follows: frozenset[Var] = frozenset(),
    ) -> None:
        self.name = name
        self.lo = lo
        self.hi = hi
        self.kind = kind
        self.multiple_of = multiple_of
        self.follows = follows
        """The mesh coordinates that its value depends on."""
        self.vars = frozenset((self,))
        self.key = (0, next(_SERIALS))


class Apply(Sym):
    """`floordiv`, `mod`, `min`, `max`, or `positive` (1 if its argument is above 0, else 0)."""

    function: str
    args: tuple[Int, ...]
    height: int
    """How deep applications nest in it, itself included."""

    @staticmethod
    def of(function: str, *args: Int) -> Apply:
        """The application as it stands; `functions` simplifies first."""
        found: Apply | None = _INTERNED.get((function, args))
        if found is None:
            found = Apply()
            found.function, found.args = function, args
            found.vars = free_vars(args)
            found.height = 1 + max(map(height, args))
            found.key = (1, function, tuple(map(key_of, args)))
            found = _INTERNED.setdefault((function, args), found)
        return found


class Poly(Sym):
    """A sum of integer multiples of products of variables and applications."""

    terms: Terms


def key_of(value: Int) -> tuple[Any, ...]:
    return value.key if isinstance(value, Sym) else (-1, value)


def terms_of(value: Int) -> Terms:
    if isinstance(value, Poly):
        return value.terms
    if isinstance(value, Sym):
        return {(value,): 1}
    return {(): int(value)} if value else {}


def summands(value: Int) -> list[Int]:
    return [product(atoms) * factor for atoms, factor in terms_of(value).items()]


def atoms_of(value: Int) -> list[Sym]:
    """The variables and applications that its terms multiply."""
    return [atom for monomial in terms_of(value) for atom in monomial]


def height(value: Int) -> int:
    """How deep applications nest in it."""
    return max((atom.height for atom in atoms_of(value) if isinstance(atom, Apply)), default=0)


def from_terms(terms: Terms) -> Int:
    items = sorted(
        ((monomial, factor) for monomial, factor in terms.items() if factor),
        key=lambda item: (not item[0], tuple(map(key_of, item[0]))),
    )
    if not items:
        return 0
    if len(items) == 1:
        monomial, factor = items[0]
        if not monomial:
            return factor
        if len(monomial) == 1 and factor == 1:
            return monomial[0]
    identity = tuple(items)
    found: Poly | None = _INTERNED.get(identity)
    if found is None:
        found = Poly()
        found.terms = dict(items)
        found.vars = free_vars(atom for monomial, _ in items for atom in monomial)
        found.key = (2, tuple((tuple(map(key_of, m)), factor) for m, factor in items))
        found = _INTERNED.setdefault(identity, found)
    return found


def free_vars(values: Iterable[object]) -> frozenset[Var]:
    """The variables in the expressions among `values`, looking inside tuples and lists."""
    found: frozenset[Var] = frozenset()
    for value in values:
        if isinstance(value, Sym):
            found |= value.vars
        elif isinstance(value, tuple | list):
            found |= free_vars(value)
    return found


def product(values: Iterable[Int]) -> Int:
    return math.prod(values)


def row_major(shape: Sequence[_N]) -> tuple[_N, ...]:
    """The strides of a dense tensor, in elements."""
    return tuple([math.prod(shape[at + 1 :]) for at in range(len(shape))])  # type: ignore[misc]


def by_factor(value: Int, var: Var) -> dict[Int, Int]:
    """Maps each product of atoms that use `var`, or 1, to what multiplies it in `value`."""
    groups: dict[tuple[Sym, ...], dict[tuple[Sym, ...], int]] = {}
    for monomial, factor in terms_of(value).items():
        using = tuple(atom for atom in monomial if var in atom.vars)
        groups.setdefault(using, {})[tuple(a for a in monomial if var not in a.vars)] = factor
    return {from_terms({using: 1}): from_terms(rest) for using, rest in groups.items()}


def as_line(value: Int, var: Var) -> tuple[Int, Int] | None:
    """`slope` and `rest`, if `value` is `slope * var + rest`."""
    groups = by_factor(value, var)
    return (groups.get(var, 0), groups.get(1, 0)) if groups.keys() <= {var, 1} else None


def _combine(left: Int, right: Int, sign: int) -> Int:
    terms = dict(terms_of(left))
    for monomial, factor in terms_of(right).items():
        terms[monomial] = terms.get(monomial, 0) + sign * factor
    return from_terms(terms)


def _divide(function: str, left: Int, right: Int) -> Int:
    if not isinstance(left, int | Sym) or not isinstance(right, int | Sym):
        return NotImplemented
    return BY_NAME[function](left, right)


def _is_one_term(text: str) -> bool:
    """Whether no operator stands outside its brackets."""
    depth = 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if not depth and character in " -":
            return False
    return True


def _python_call(function: str, args: Sequence[str]) -> str:
    if function in ("floordiv", "mod"):
        left, right = (arg if _is_one_term(arg) else f"({arg})" for arg in args)
        return f"({left} {'//' if function == 'floordiv' else '%'} {right})"
    if function == "positive":
        return f"({args[0]} > 0)"
    return f"{function}({', '.join(args)})"


def render(
    value: Int,
    name: Callable[[Var], str] = lambda var: var.name,
    call: Callable[[str, Sequence[str]], str] = _python_call,
) -> str:
    """The expression as text, in Python's spelling or a back end's."""
    if isinstance(value, Var):
        return name(value)
    if isinstance(value, Apply):
        return call(value.function, [render(arg, name, call) for arg in value.args])
    if not isinstance(value, Poly):
        assert isinstance(value, int)
        return str(int(value))
    text = ""
    for monomial, factor in sorted(terms_of(value).items(), key=lambda term: term[1] < 0):
        parts = [render(atom, name, call) for atom in monomial]
        if abs(factor) != 1 or not parts:
            parts.insert(0, str(abs(factor)))
        sign = (" - " if text else "-") if factor < 0 else (" + " if text else "")
        text += sign + " * ".join(parts)
    return text
