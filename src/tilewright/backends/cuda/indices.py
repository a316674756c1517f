"""Index expressions as C++, each in the narrowest integer that its range allows."""

from __future__ import annotations

import math

from tilewright import sym
from tilewright.backends import c_text
from tilewright.ir.printer import Namer
from tilewright.sym import Apply, Int, Poly, Sym, Var, VarKind
from tilewright.sym.bounds import alignment

TYPES = {32: "int", 64: "long long", 128: "tw_wide"}
ASSUMED_MULTIPLE = 8


def _reach(value: Int) -> int:
    return max(-sym.lower_bound(value), sym.upper_bound(value))


def _width(reach: int) -> int:
    return next((bits for bits in (32, 64) if reach < 1 << bits - 1), 128)


def bits_of(*values: Int) -> int:
    return _width(max(map(_reach, values)))


class Indices:
    """Names the variables of one kernel. Those that it never declares are its parameters."""

    def __init__(self, *, assumes: bool) -> None:
        """With `assumes`, open dimensions count as multiples of 8 where that widens an access."""
        self.namer = Namer()
        self.names: dict[Var, str] = {}
        self.parameters: dict[Var, int] = {}
        self.assumes = assumes
        self.assumed: dict[Var, Var] = {}

    def fresh(self, stem: str) -> str:
        """A name that is the user's, as far as C++ allows, and none of C++'s."""
        return self.namer(object(), c_text.identifier(stem)) + "_"

    def own(self, name: str, most: int, multiple_of: int = 1) -> Var:
        """A variable that the generated text declares under this very name."""
        var = Var(name, 0, most, VarKind.LOOP, multiple_of=multiple_of)
        self.names[var] = name
        return var

    def local(self, var: Var) -> str:
        if var not in self.names or var in self.parameters:
            self.names[var] = self.fresh(var.name)
        return self.names[var]

    def divisor(self, value: Int, wanted: int) -> int:
        """The largest divisor of `wanted` that always divides `value`."""
        known = math.gcd(alignment(value), wanted)
        if known == wanted or isinstance(value, int) or not self.assumes:
            return known
        rounds = {
            var: Var(var.name, var.lo, var.hi, var.kind, multiple_of=ASSUMED_MULTIPLE)
            for var in value.vars
            if var.kind is VarKind.DIM and sym.upper_bound(var) >= 4 * ASSUMED_MULTIPLE
        }
        better = math.gcd(alignment(sym.substitute(value, rounds)), wanted)
        if better > known:
            self.assumed.update(rounds)
        return better

    def text(self, value: Int) -> str:
        if isinstance(value, int):
            return c_text.integer(value)
        terms = sorted(sym.terms_of(value).items(), key=lambda term: term[1] < 0)
        reaches = [abs(factor) * math.prod(map(_reach, atoms)) for atoms, factor in terms]
        result = ""
        for (atoms, factor), reach in zip(terms, reaches, strict=True):
            parts = [*map(self._atom, atoms)]
            if abs(factor) != 1 or not parts:
                parts.append(c_text.integer(abs(factor)))
            width = _width(reach if result else sum(reaches))
            if width > (bits_of(atoms[0]) if atoms else _width(abs(factor))):
                parts[0] = f"({TYPES[width]}){parts[0]}"
            sign = (" - " if result else "-") if factor < 0 else (" + " if result else "")
            result += sign + " * ".join(parts)
        return result

    def _atom(self, atom: Sym) -> str:
        if isinstance(atom, Var):
            if atom not in self.names:
                self.names[atom] = self.fresh(atom.name)
                self.parameters[atom] = min(64, bits_of(atom))
            is_cut = self.parameters.get(atom, 128) < bits_of(atom)
            return "(tw_wide)" * is_cut + self.names[atom]
        assert isinstance(atom, Apply)
        args = [*map(self.text, atom.args)]
        if atom.function == "positive":
            return f"int({args[0]} > 0)"
        is_plain = sym.lower_bound(atom.args[0]) >= 0 and sym.lower_bound(atom.args[1]) > 0
        if atom.function in ("floordiv", "mod") and is_plain:
            pairs = zip(args, atom.args, strict=True)
            left, right = (f"({arg})" if isinstance(x, Poly) else arg for arg, x in pairs)
            result = f"({left} {'%' if atom.function == 'mod' else '/'} {right})"
        else:
            result = args[0]
            for arg in args[1:]:
                result = f"tw_{atom.function}({result}, {arg})"
        width = bits_of(atom)
        return result if width == bits_of(*atom.args) else f"({TYPES[width]}){result}"

    def test(self, condition: Int) -> str:
        """A truth value, as the condition of an `if`."""
        if isinstance(condition, Apply) and condition.function == "positive":
            return f"{self.text(condition.args[0])} > 0"
        if isinstance(condition, Apply) and condition.function == "min":
            return " && ".join(map(self.test, condition.args))
        return self.text(condition)

    def below(self, value: Int, limit: Int) -> list[str]:
        """The tests for `value < limit`, given that `value` is not negative."""
        if sym.proves_le(value + 1, limit):
            return []
        if isinstance(limit, Apply) and limit.function == "min":
            return [test for arg in limit.args for test in self.below(value, arg)]
        if isinstance(limit, Apply) and limit.function == "max" and limit.args[:-1] == (0,):
            return self.below(value, limit.args[-1])
        return [f"{self.text(value)} < {self.text(limit)}"]
