"""What a simulated call counted, as a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.report.table import table

_COLUMNS = {
    "blocks": "blocks",
    "global_read_bytes": "bytes read",
    "global_read_sectors": "sectors",
    "global_write_bytes": "written",
    "global_write_sectors": "sectors",
    "bank_conflicts": "bank conflicts",
    "tensor_core_instructions": "tensor-core",
    "instructions": "instructions",
}


def counts_text(counts: Mapping[str, Any]) -> str:
    """A row for each kernel, over all its launches."""
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for launch in counts["launches"]:
        groups.setdefault(launch["kernel"], []).append(launch)
    if len(groups) > 1:
        groups["all"] = counts["launches"]
    rows = [
        [name, len(launches), *(sum(each[key] for each in launches) for key in _COLUMNS)]
        for name, launches in groups.items()
    ]
    header = ["kernel", ">launches", *(f">{heading}" for heading in _COLUMNS.values())]
    title = "  simulated, with no race and no stray access" if rows else "  nothing was launched"
    return "".join(f"{row}\n" for row in (title, *table(header, rows, "    ")))
