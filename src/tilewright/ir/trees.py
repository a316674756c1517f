"""Tuples, lists and dicts of values, taken leaf by leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


def _is_sequence(tree: object) -> bool:
    return type(tree) is list or isinstance(tree, tuple)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if not _is_sequence(tree):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    return items if type(tree) is list else getattr(tree, "_make", tuple)(items)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def rebuild(tree: Any, new: Iterable[Any]) -> Any:
    """`tree` with other leaves."""
    remaining = iter(new)
    return map_leaves(lambda _: next(remaining), tree)


def structure(tree: Any) -> Any:
    """Equal for two trees that differ only in their leaves."""
    if type(tree) is dict:
        return dict, tuple((key, structure(item)) for key, item in tree.items())
    return (type(tree), tuple(map(structure, tree))) if _is_sequence(tree) else None
