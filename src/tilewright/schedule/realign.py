"""Finds the sites of a stored listing by their titles, where the compiler has come to make other
kernels for its program, and so numbers the sites differently."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilewright.ir import Function
from tilewright.schedule.decisions import Question, Site, trace_of
from tilewright.schedule.trace import Option, Step, Trace


def is_listing(trace: Trace) -> bool:
    """Whether each of its sites has a title, and it lets a choice go unmet."""
    return not trace.is_strict and {*_titles(trace)} == {x.site for x in trace.steps} != set()


def names_lines_of(trace: Trace, function: Function) -> bool:
    """Whether its titles show that it was made for this program, whatever became of its kernels."""
    titles = "\n".join(_titles(trace).values())
    named = {*map(int, re.findall(r", line (\d+)$", titles, re.MULTILINE))}
    return bool(named) and named <= {node.span.line for node in function.walk() if node.span}


def has_moved(trace: Trace, sites: Sequence[Site]) -> bool:
    return any(name != site.name for name, site in _found(trace, sites).items())


def realigned(trace: Trace, sites: Sequence[Site]) -> Trace:
    """The steps of each site that is still there, under its present name. A kernel that has taken
    in more ops keeps those that it still allows."""
    steps: list[Step] = []
    titles = _titles(trace)
    for name, site in _found(trace, sites).items():
        own = {x.name: x._replace(site=site.name) for x in trace.steps if x.site == name}
        is_same = _described(name, titles[name]) == _described(site.name, site.title)
        steps += own.values() if is_same else _allowed(own, site)
    return Trace(steps)


def _allowed(steps: dict[str, Step], site: Site) -> Sequence[Step]:
    def answer(question: Question) -> Option:
        value = steps[question.name].value if question.name in steps else question.default
        return value if isinstance(value, Option) and question.allows(value) else question.default

    return trace_of([site.answered(answer)]).steps


def _titles(trace: Trace) -> dict[str, str]:
    return {step.site: step.comment for step in reversed(trace.steps) if step.comment}


def _found(trace: Trace, sites: Sequence[Site]) -> dict[str, Site]:
    """The site for each name. Equal titles pair first, and then equal names."""
    titles, described = _titles(trace), {site: _described(site.name, site.title) for site in sites}
    pairs = []
    for name in dict.fromkeys(step.site for step in trace.steps):
        ops, place = _described(name, titles[name])
        for site, (own_ops, own_place) in described.items():
            if place == own_place and ops <= own_ops:
                distance = len(own_ops - ops), site.title != titles[name], site.name != name
                pairs.append((distance, name, site))
    found: dict[str, Site] = {}
    for _, name, site in sorted(pairs, key=lambda pair: pair[0]):
        if name not in found and site not in found.values():
            found[name] = site
    return found


def _described(name: str, title: str) -> tuple[set[str], tuple[str, str]]:
    """The ops of a site, and its kind with its extents."""
    ops, _, extents = re.sub(r", line \d+$", "", title).rpartition(" over ")
    return {*ops.split(", ")}, (name.rstrip("0123456789"), extents)
