"""Finds the sites of a stored schedule by their titles, where the compiler has come to make other
kernels for a program's indices or meshes, and so numbers the sites differently."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilewright.schedule.decisions import Site
from tilewright.schedule.trace import Trace


def realigned(trace: Trace, sites: Sequence[Site]) -> Trace:
    """The steps of each site that is still there, under its present name."""
    names: dict[str, str] = {}
    for step in (step for step in trace.steps if step.comment):
        ops, place = _described(step.site, step.comment)
        for site in (site for site in sites if site.name not in names.values()):
            own_ops, own_place = _described(site.name, site.title)
            if place == own_place and ops <= own_ops:
                names.setdefault(step.site, site.name)
    return Trace(step._replace(site=names[step.site]) for step in trace.steps if step.site in names)


def _described(name: str, title: str) -> tuple[set[str], tuple[str, str]]:
    """The ops of a site, and its kind with its extents."""
    ops, _, extents = re.sub(r", line \d+$", "", title).rpartition(" over ")
    return {*ops.split(", ")}, (name.rstrip("0123456789"), extents)
