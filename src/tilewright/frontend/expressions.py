"""Evaluates expressions: Python values fold, and traced values emit nodes."""

from __future__ import annotations

import ast
import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import ProgramError, nearest
from tilewright.frontend import branches, chains, layouts, limits, namespace, operators, picks
from tilewright.frontend.aliases import MUTABLE, Aliases
from tilewright.frontend.context import Context
from tilewright.frontend.instances import Instance
from tilewright.frontend.locate import located
from tilewright.frontend.programs import Func
from tilewright.frontend.ranges import tile
from tilewright.frontend.slots import Unbound
from tilewright.frontend.texts import Text, formatted
from tilewright.frontend.unsupported import refuse
from tilewright.frontend.values import (
    Condition,
    Operators,
    TileIndex,
    Tracer,
    lift,
    no_attribute,
    position,
)
from tilewright.ops.specs import Placed, describe

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: operators.contains,
    ast.NotIn: operators.lacks,
}
_MUTATORS = frozenset(
    {"append", "extend", "insert", "pop", "popitem", "remove", "discard", "clear", "add"}
    | {"update", "setdefault", "sort", "reverse"}
)


@dataclass
class Evaluator:
    context: Context
    function: Func
    variables: dict[str, Any]

    def __post_init__(self) -> None:
        self.b = self.context.builder
        self.definition = self.function.definition
        self.aliases = Aliases()
        code = self.definition.function.__code__
        self._locals = frozenset(code.co_varnames + code.co_cellvars)
        owner = self.function.module
        attached = Instance(owner) if owner else None
        self._outer: Mapping[str, Any] = ChainMap(
            owner.functions if owner else {},
            {name: getattr(attached, name) for name in owner.children} if owner else {},
            self.definition.body_names(),
            owner.declared if owner else {},
            {"tile": tile},
        )

    def at(self, node: ast.expr | ast.stmt) -> None:
        """Says where the nodes that are emitted next come from."""
        self.b.span = self.definition.span(node)

    def evaluate(self, node: ast.expr) -> Any:
        try:
            return lift(getattr(self, f"_{type(node).__name__}", refuse)(node))
        except Exception as error:
            raise located(error, self.definition.span(node))  # noqa: B904

    def condition(self, node: ast.expr) -> tuple[Any, Any]:
        """A value, and its truth as an index expression."""
        value = self.evaluate(node)
        self.at(node)
        try:
            return value, operators.truth(value)
        except Exception as error:
            raise located(error, self.definition.span(node))  # noqa: B904

    def read(self, name: str) -> Any:
        if name in self.variables:
            value = self.variables[name]
            if isinstance(value, Unbound):
                raise ProgramError(f"`{name}` {value.reason}", help=value.help)
            return value
        if name in self._outer and name not in self._locals:
            return self._outer[name]
        if name in self._locals:
            raise ProgramError(f"`{name}` is read before it is assigned", help="assign it first")
        near = nearest(name, [*self.variables, *self._outer])
        near = f"tf.{name}" if name in namespace.OPS else near
        raise ProgramError(
            f"`{name}` is not defined",
            help=f"did you mean `{near}`?" if near else "define it, or import it",
        )

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = named(value, target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            for inner, item in zip(target.elts, _unpacked(target.elts, value), strict=True):
                self.assign(inner.value if isinstance(inner, ast.Starred) else inner, item)
        elif isinstance(target, ast.Subscript):
            whole, index = self.evaluate(target.value), self.evaluate(target.slice)
            self.at(target)
            self.change(target.value, whole, _with_item(whole, index, value))
        else:
            refuse(target)

    def change(self, target: ast.expr, old: Any, new: Any) -> None:
        """Assigns what Python would make by changing `old`, which any other name would see."""
        if isinstance(old, MUTABLE):
            root = target
            while isinstance(root, ast.Subscript):
                root = root.value
            span = self.definition.span(target)
            self.aliases.change(self.variables, getattr(root, "id", ""), old, span)
        self.assign(target, new)

    def operate(self, node: ast.expr | ast.stmt, op: ast.AST, left: Any, right: Any) -> Any:
        self.at(node)
        if isinstance(op, ast.MatMult) and (operators.is_integer(left) or isinstance(left, Placed)):
            return operators.place(left, right)
        return _OPERATORS[type(op)](layouts.sugar(op, left, right), right)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        return self.read(node.id)

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            starred = isinstance(node, ast.Starred)
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node)
            items += value if starred else [value]
        return items

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._items(node.elts))

    def _List(self, node: ast.List) -> Any:
        return self._items(node.elts)

    def _Set(self, node: ast.Set) -> Any:
        return set(self._items(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result.update(
                {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
            )
        return result

    def _Slice(self, node: ast.Slice) -> Any:
        return slice(
            *(part and self.evaluate(part) for part in (node.lower, node.upper, node.step))
        )

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        return Text.of(self._items(node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        conversion = f"!{chr(node.conversion)}" if node.conversion >= 0 else ""
        spec = self.evaluate(node.format_spec) if node.format_spec else ""
        return formatted(self.evaluate(node.value), conversion, spec)

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self.evaluate(node.value)
        self.at(node)
        if isinstance(owner, Tracer) and node.attr not in ("shape", "dtype", "ndim", "T"):
            raise no_attribute(node.attr)
        if isinstance(owner, MUTABLE) and node.attr in _MUTATORS:
            raise ProgramError(
                f"`{node.attr}` would change a {type(owner).__name__} in place",
                help="build a new one and assign it; `name.append(x)` works as a statement",
            )
        return getattr(owner, node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.item(node, self.evaluate(node.value), self.evaluate(node.slice))

    def item(self, node: ast.Subscript, whole: Any, index: Any) -> Any:
        self.at(node)
        if isinstance(whole, tuple | list) and isinstance(index, Operators):
            return self.aliases.picked(picks.choose(self.context, node, whole, index), whole)
        return whole[index]

    def _Call(self, node: ast.Call) -> Any:
        function = namespace.traced_form(self.evaluate(node.func))
        args = self._items(node.args)
        options: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            options = dict(**options, **({keyword.arg: value} if keyword.arg else value))
        self.at(node)
        return function(*args, **options)

    def _Lambda(self, node: ast.Lambda) -> Any:
        """Only as an argument of a call, so that no variable changes before it runs."""
        names, outer = [arg.arg for arg in node.args.args], self.variables
        calls = (call for call in ast.walk(self.definition.tree) if isinstance(call, ast.Call))
        is_passed = any(node in (*x.args, *(k.value for k in x.keywords)) for x in calls)
        if not is_passed or ast.unparse(node.args) != ", ".join(names):
            refuse(node)

        def function(*args: Any) -> Any:
            if len(args) != len(names):
                raise TypeError(f"this lambda takes {len(names)} arguments, not {len(args)}")
            present, self.variables = self.variables, outer | dict(zip(names, args, strict=True))
            try:
                return self.evaluate(node.body)
            finally:
                self.variables = present

        return function

    def _BinOp(self, node: ast.BinOp) -> Any:
        chain = [node]  # a long sum leans left, and must not use the stack
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            right = self.evaluate(link.right)
            try:
                value = self.operate(link, link.op, value, right)
            except Exception as error:
                raise located(error, self.definition.span(link))  # noqa: B904
        return value

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            value, holds = self.condition(node.operand)
            return Condition(1 - holds) if isinstance(value, Operators) else not holds
        value = self.evaluate(node.operand)
        self.at(node)
        return _OPERATORS[type(node.op)](value)

    def _Compare(self, node: ast.Compare) -> Any:
        def from_link(at: int, left: Any) -> Any:
            right = self.evaluate(node.comparators[at])
            result = self.operate(node, node.ops[at], left, right)
            if at + 1 == len(node.ops):
                return result
            return self._short_circuit(node, result, lambda: from_link(at + 1, right), True)

        return from_link(0, self.evaluate(node.left))

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        def among(terms: Sequence[ast.expr]) -> Any:
            if len(terms) == 1:
                return self.evaluate(terms[0])
            cut = len(terms) // 2 if chains.is_long(self.context, len(terms)) else 1
            is_and = isinstance(node.op, ast.And)
            return self._short_circuit(node, among(terms[:cut]), lambda: among(terms[cut:]), is_and)

        return among(node.values)

    def _short_circuit(self, node: ast.expr, first: Any, rest: Callable[[], Any], on: bool) -> Any:
        """`rest()` if the truth of `first` is `on`, else `first`."""
        self.at(node)
        holds = operators.truth(first)
        decided = Condition(int(not on)) if isinstance(first, Condition) else first
        arms = (rest, lambda: decided) if on else (lambda: decided, rest)
        return self._select(node, first, holds, arms)

    def _IfExp(self, node: ast.IfExp) -> Any:
        value, holds = self.condition(node.test)
        links = [node]
        while isinstance(links[-1].orelse, ast.IfExp):
            links.append(links[-1].orelse)
        self.at(node)
        if isinstance(holds, int) or not chains.is_long(self.context, len(links)):
            arms = (lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse))
            return self._select(node, value, holds, arms)

        def run(block: Sequence[Any]) -> Any:
            if not isinstance(block[0], chains.Cases):
                return self.evaluate(block[0])
            holds, halves = block[0].halves()
            return self._select(node, None, holds, [functools.partial(run, x) for x in halves])

        which, possible = self.first_to_hold([link.test for link in links], holds)
        values = [*(link.body for link in links), links[-1].orelse]
        return run([chains.Cases(node, which, [[values[at]] for at in possible])])

    def first_to_hold(self, tests: Sequence[ast.expr], first: Any) -> tuple[Any, list[int]]:
        """`first` is the truth of the first test."""
        return chains.first_to_hold(
            self.context, tests, lambda test: first if test is tests[0] else self.condition(test)[1]
        )

    def _select(
        self, node: ast.expr, test: Any, holds: Any, arms: Sequence[Callable[[], Any]]
    ) -> Any:
        values = []

        def kept(arm: Callable[[], Any]) -> Any:
            values.append(arm())
            return values[-1]

        keeping = [functools.partial(kept, arm) for arm in arms]
        result = branches.select(self.context, node, test, holds, keeping)
        return self.aliases.picked(result, values)

    def _unrolled(self, clauses: Sequence[ast.comprehension]) -> Iterator[None]:
        """Binds the variables of a comprehension to each of their values in turn."""
        if not clauses:
            yield
            return
        for item in limits.unrolled(self.evaluate(clauses[0].iter)):
            self.assign(clauses[0].target, item)
            if all(self.evaluate(test) for test in clauses[0].ifs):
                yield from self._unrolled(clauses[1:])

    def _comprehend(self, clauses: Sequence[ast.comprehension], *parts: ast.expr) -> list[Any]:
        outer, self.variables = self.variables, dict(self.variables)
        try:
            return [self._items(parts) for _ in limits.unrolled(self._unrolled(clauses))]
        finally:
            self.variables = outer

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        return [item for (item,) in self._comprehend(node.generators, node.elt)]

    _GeneratorExp = _ListComp

    def _DictComp(self, node: ast.DictComp) -> Any:
        return dict(self._comprehend(node.generators, node.key, node.value))


def named(value: Any, name: str) -> Any:
    """A value as a variable holds it. A tensor takes the first name that it is given."""
    if isinstance(value, TileIndex) and value.is_moved:
        return position(value.value)
    if isinstance(value, Tracer):
        value.value.name = value.value.name or name
    elif type(value) is tuple:
        return tuple(named(item, name) for item in value)
    return value


def _unpacked(targets: Sequence[ast.expr], value: Any) -> list[Any]:
    items = list(value)
    for at, target in enumerate(targets):
        if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
            end = len(items) - (len(targets) - at - 1)
            items[at:end] = [items[at:end]]
    if len(items) != len(targets):
        raise ProgramError(
            f"cannot unpack {len(items)} values into {len(targets)} variables",
            help="give one variable for each value",
        )
    return items


def _with_item(whole: Any, index: Any, value: Any) -> Any:
    if isinstance(whole, Tracer):
        return whole.assigned(index, value)
    if type(whole) not in (list, dict):
        raise ProgramError(
            f"cannot assign to an item of {describe(whole)}",
            help="only a tensor, a list or a dict takes item assignment",
        )
    copy = whole.copy()
    copy[index] = value
    return copy
