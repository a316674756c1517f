"""How a caller's nested arguments and results map to a function's flat lists of tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.ir.trees import map_leaves


@dataclass(frozen=True, eq=False)
class Interface:
    """Both fields are trees of tuples, lists and dicts, in which None stands for no tensor."""

    arguments: Mapping[str, Any]
    """Each leaf is the name of a parameter."""
    results: Any
    """Each leaf is the position of a result."""

    def flatten(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The arguments of a call, one array each. A call that is flat already stays as it is."""
        given = dict(zip(self.arguments, args, strict=False))
        has_parts = any(map(_is_nest, (*args, *keywords.values())))
        is_plain = not any(map(_is_nest, self.arguments.values()))
        if not has_parts and not (is_plain and self.arguments.keys() <= {*given, *keywords}):
            return args, keywords
        if len(args) > len(given) or not given.keys().isdisjoint(keywords):
            raise ArgumentError(
                "an argument is given twice, or one too many",
                help=f"the arguments are {', '.join(self.arguments)}; pass weights by keyword",
            )
        flat: dict[str, Any] = {}
        for name, value in (given | dict(keywords)).items():
            _collect(self.arguments.get(name, name), value, name, flat)
        return (), flat

    def flatten_results(self, out: Any) -> tuple[Any, ...]:
        flat: dict[Any, Any] = {}
        _collect(self.results, out, "out", flat)
        return tuple(flat[position] for position in sorted(flat))

    def nest(self, results: Sequence[Any]) -> Any:
        return map_leaves(lambda at: None if at is None else results[at], self.results)


def _is_nest(tree: object) -> bool:
    return isinstance(tree, tuple | list | dict)


def _keys(tree: Any) -> Any:
    return tree.keys() if isinstance(tree, dict) else range(len(tree))


def _collect(tree: Any, value: Any, label: str, flat: dict[Any, Any]) -> None:
    if not _is_nest(tree):
        flat.update({} if tree is None else {tree: value})
        return
    if not _is_nest(value) or _keys(value) != _keys(tree):
        wanted = f"a dict of {list(tree)}" if isinstance(tree, dict) else f"a tuple of {len(tree)}"
        came = type(value).__name__ + (f" of {len(value)}" if _is_nest(value) else "")
        raise ArgumentError(
            f"argument `{label}` must be {wanted}, but it is a {came}",
            help="nest the arrays as the method takes them",
        )
    for key in _keys(tree):
        _collect(tree[key], value[key], f"{label}[{key!r}]", flat)
