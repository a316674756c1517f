"""Which variables a block assigns, and which of them are read later."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class VariableLiveness:
    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self._leaving: dict[ast.stmt, frozenset[str]] = {}
        self._exposed: dict[ast.For, set[str]] = {}
        self._assigned: dict[ast.stmt, tuple[str, ...]] = {}
        self._block(body, set())

    def leaving(self, statement: ast.For | ast.If | ast.With) -> list[str]:
        """The variables that it assigns and that are read after it, or on a loop's next trip."""
        return [name for name in self.assigned(statement) if name in self._leaving[statement]]

    def assigned(self, statement: ast.stmt) -> tuple[str, ...]:
        if statement not in self._assigned:
            for link in reversed(_chain(statement)):
                names = dict.fromkeys(_targets(link))
                for inner in _inner(link):
                    names.update(dict.fromkeys(self.assigned(inner)))
                self._assigned[link] = tuple(names)
        return self._assigned[statement]

    def _block(self, body: Sequence[ast.stmt], live: set[str], record: bool = True) -> set[str]:
        """Turns the names that are live after a block into those live before it."""
        for statement in reversed(body):
            if isinstance(statement, ast.For):
                live |= self._read_by_trip(statement)
            if isinstance(statement, ast.For | ast.If | ast.With) and record:
                for link in _chain(statement):
                    self._leaving[link] = frozenset(live.intersection(self.assigned(link)))
            if isinstance(statement, ast.For):
                if record:
                    self._block(statement.body, set(live))
                live |= reads(statement.iter)
            elif isinstance(statement, ast.If):
                links = _chain(statement)
                taken = [self._block(x.body, set(live), record) | reads(x.test) for x in links]
                live = self._block(links[-1].orelse, live, record).union(*taken)
            elif isinstance(statement, ast.With):
                live = self._block(statement.body, live, record).difference(_targets(statement))
                live = live.union(*map(reads, statement.items))
            elif isinstance(statement, ast.Return):
                live = reads(statement)
            else:
                live.difference_update(_targets(statement))
                live |= reads(statement)
        return live

    def _read_by_trip(self, loop: ast.For) -> set[str]:
        if loop not in self._exposed:
            self._exposed[loop] = self._block(loop.body, set(), False).difference(_targets(loop))
        return self._exposed[loop]


def _chain(statement: Any) -> list[Any]:
    """A statement and its `elif`s, which may be too many to visit by recursion."""
    links = [statement]
    while isinstance(links[-1], ast.If) and [*map(type, links[-1].orelse)] == [ast.If]:
        links.append(links[-1].orelse[0])
    return links


def _inner(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.For | ast.If):
        return statement.body + statement.orelse
    return statement.body if isinstance(statement, ast.With) else []


def returns(statement: ast.stmt) -> ast.Return | None:
    """The first `return` in a statement."""
    pending = [statement]
    while pending:
        if isinstance(statement := pending.pop(), ast.Return):
            return statement
        pending += reversed(_inner(statement))
    return None


def grown_list(statement: ast.stmt) -> ast.Name | None:
    """`parts` in `parts.append(x)` or `parts.extend(xs)`, which count as assignments."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name() as name, "append" | "extend"))):
            return name
    return None


def _targets(statement: ast.stmt) -> Iterator[str]:
    match statement:
        case ast.Assign(targets):
            for target in targets:
                yield from bound_names(target)
        case ast.AugAssign(target) | ast.For(target) | ast.AnnAssign(target, value=ast.expr()):
            yield from bound_names(target)
        case ast.With(items):
            for item in items:
                yield from bound_names(item.optional_vars)
        case _ if name := grown_list(statement):
            yield name.id


def bound_names(target: ast.expr | None) -> Iterator[str]:
    match target:
        case ast.Name(name):
            yield name
        case ast.Tuple(items) | ast.List(items):
            for item in items:
                yield from bound_names(item)
        case ast.Starred(inner) | ast.Subscript(inner):
            yield from bound_names(inner)


def reads(root: ast.AST) -> set[str]:
    found = set(bound_names(root.target)) if isinstance(root, ast.AugAssign) else set()
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Load):
                found.add(node.id)
        elif isinstance(node, _COMPREHENSIONS):
            own = {name for clause in node.generators for name in bound_names(clause.target)}
            found |= set().union(*map(reads, ast.iter_child_nodes(node))) - own
            pending.append(node.generators[0].iter)
        else:
            pending += ast.iter_child_nodes(node)
    return found
