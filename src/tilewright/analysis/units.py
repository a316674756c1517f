"""Figures as people read them."""

from __future__ import annotations

from collections.abc import Sequence

QUALIFIERS = {"exact": "", "upper_bound": "at most", "estimate": "roughly"}
"""The words before a count of each precision."""


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    at = 0
    while abs(value) >= 999.5 and at + 1 < len(units):
        value, at = value / step, at + 1
    digits = f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return f"{digits} {units[at]}".rstrip()


def show_bytes(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def show_time(ns: float) -> str:
    return _scaled(ns, 1000, ("ns", "us", "ms", "s"))


def show_count(count: float, unit: str = "") -> str:
    return _scaled(count, 1000, [prefix + unit for prefix in ("", "k", "M", "G", "T", "P", "E")])
