"""Picks the helper definitions that a program needs from a back end's headers.

A header is a list of paragraphs, each of which defines a `tw_` name, with all of its overloads.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from importlib.resources import files

NAME = re.compile(r"\b(?:tw|TW)_\w+")


def read_header(package: str, name: str) -> str:
    return (files(package) / "include" / name).read_text("utf-8").strip()


class Helpers:
    def __init__(self, headers: Iterable[str], defined: Callable[[str], Iterable[str]]) -> None:
        """`defined` gives the names that a paragraph defines."""
        self.paragraphs = [text.strip() for header in headers for text in header.split("\n\n")]
        self.definitions = {name: text for text in self.paragraphs for name in defined(text)}

    def needed_by(self, program: str) -> list[str]:
        """The paragraphs that it uses, each after those that they use."""
        seen: set[str] = set()
        needed: list[str] = []

        def include(text: str) -> None:
            for paragraph in map(self.definitions.get, dict.fromkeys(NAME.findall(text))):
                if paragraph and paragraph not in seen:
                    seen.add(paragraph)
                    include(paragraph)
                    needed.append(paragraph)

        include(program)
        return needed
