"""Columns of plain text."""

from __future__ import annotations

from collections.abc import Sequence


def table(
    header: Sequence[str], rows: Sequence[Sequence[object]], indent: str = "  ", total: int = 0
) -> list[str]:
    """A heading that starts with `>` is over a column that aligns right. Whole numbers get commas,
    and a column with nothing in it is left out. `total` counts the rows that were cut off too."""
    cells = [[f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows]
    shown = [at for at in range(len(header)) if any(row[at] for row in cells)]
    if any(heading.lstrip(">") for heading in header):
        cells.insert(0, [heading.lstrip(">") for heading in header])
    widths = {at: max(len(row[at]) for row in cells) for at in shown}
    align = [str.rjust if heading.startswith(">") else str.ljust for heading in header]
    return [
        (indent + "  ".join(align[at](row[at], widths[at]) for at in shown)).rstrip()
        for row in (cells if rows else ())
    ] + [f"  ... and {total - len(rows):,} more"] * (total > len(rows))


def percent(part: float, whole: float = 1) -> str:
    return f"{part / whole:.0%}" if whole else ""
