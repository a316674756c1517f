"""The IR as text, with the user's lines beside it on request."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tilewright import sym
from tilewright.errors import Span
from tilewright.ir.control import CALL, LOOP
from tilewright.ir.nodes import Function, Node, Region, Value
from tilewright.ir.types import TensorType

_SOURCE_COLUMN = 88
_UNSHOWN = ("shape", "extents", "help", "implied", "clamps")


class Namer:
    """Gives each thing one name, as near to the wanted one as is free."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._next: dict[str, int] = {}

    def __call__(self, thing: Hashable, wanted: str) -> str:
        if thing not in self._names:
            name = wanted
            while name in self._next:
                self._next[wanted] += 1
                name = f"{wanted}_{self._next[wanted]}"
            self._next[name] = 0
            self._names[thing] = name
        return self._names[thing]


class Listing:
    """Indented lines, each of which may show the source line that it comes from."""

    def __init__(self, with_source: bool) -> None:
        self.lines: list[str] = []
        self._with_source = with_source
        self._last: tuple[str, int] | None = None

    def add(self, depth: int, text: str, span: Span | None = None) -> None:
        line = "  " * depth + text
        if self._with_source and span and self._last != (span.file, span.line):
            self._last = (span.file, span.line)
            line = f"{line:{_SOURCE_COLUMN}}  # {span.line}: {span.text.strip()}"
        self.lines.append(line)

    def __str__(self) -> str:
        return "\n".join(self.lines) + "\n"


def print_function(
    function: Function, *, with_source: bool = False, with_implied: bool = True
) -> str:
    """A function, then each function that it calls."""
    return _Printer(with_source, with_implied).program(function)


class _Printer:
    def __init__(self, with_source: bool, with_implied: bool) -> None:
        self.out = Listing(with_source)
        self.with_implied = with_implied
        self.values = Namer()
        self.functions = Namer()
        self.pending: list[Function] = []

    def program(self, entry: Function) -> str:
        self.pending.append(entry)
        for function in self.pending:
            self.values = Namer()
            name = self.functions(function, function.name)
            self.out.add(0, f"func {name}({self.typed(function.body.params)}):", function.span)
            self.body(function.body, 1, "return")
        return str(self.out)

    def name(self, value: Value) -> str:
        return "%" + self.values(value, value.name or "v")

    def names(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.name, values))

    def typed(self, values: Sequence[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {value.type}" for value in values)

    def body(self, region: Region, depth: int, verb: str) -> None:
        for node in region.nodes:
            if self.with_implied or not node.attrs.get("implied"):
                self.node(node, depth)
        self.out.add(depth, f"{verb} {self.names(region.results)}".rstrip())

    def node(self, node: Node, depth: int) -> None:
        head = node.op.name
        attrs = dict(node.attrs)
        if node.op is CALL:
            callee = attrs.pop("callee")
            if callee not in self.pending:
                self.pending.append(callee)
            head += " " + self.functions(callee, callee.name)
        elif node.op is LOOP:
            bounds = ", ".join(str(attrs.pop(key)) for key in ("start", "stop", "step"))
            head += f" {attrs.pop('var')} in range({bounds}) "
        arguments = [*map(self.name, node.operands)]
        arguments += [
            f"{key}={_show(value)}" for key, value in attrs.items() if _matters(key, value)
        ]
        text = f"{head}({', '.join(arguments)})"
        if node.captures:
            text += f" captures({self.names(node.captures)})"
        if node.results:
            text = f"{self.typed(node.results)} = {text}"
        self.out.add(depth, text, node.span)
        for region in node.regions:
            self.out.add(depth + 1, f"({self.typed(region.params)}):")
            self.body(region, depth + 2, "yield")


def _matters(key: str, value: object) -> bool:
    """Leaves out defaults, and what the result's type already shows."""
    if isinstance(value, sym.Sym):
        return True
    if isinstance(value, TensorType) or key in _UNSHOWN:
        return False
    return value is not None and value is not False and value != () and value != frozenset()


def _show(value: object) -> str:
    if isinstance(value, frozenset):
        return "{" + ", ".join(sorted(map(str, value))) + "}"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(_show, value)) + ")"
    return repr(value) if type(value) is str else str(value)
