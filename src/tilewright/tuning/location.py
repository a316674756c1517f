"""Where the tuning database is."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from tilewright.errors import ArgumentError, TilewrightWarning, render
from tilewright.files import user_directory
from tilewright.runtime import cache

_FILE = "tuning.sqlite"


def default_path() -> Path:
    """TILEWRIGHT_DB, or the file in the user's data directory. One that is found in the cache
    directory is merged into that first."""
    if chosen := os.environ.get("TILEWRIGHT_DB"):
        return Path(os.path.expanduser(chosen))
    cached = cache.directory() / _FILE
    data = user_directory("XDG_DATA_HOME", "~/.local/share", "~/Library/Application Support")
    if data is None:
        return cached
    path = data / _FILE
    try:
        if os.path.isfile(cached) and os.path.realpath(cached) != os.path.realpath(path):
            _carry_over(cached, path)
    except (ArgumentError, OSError) as error:
        if not os.path.isfile(path):
            return cached
        text = f"{cached} was not merged into {path}: {getattr(error, 'message', error)}"
        remedy = getattr(error, "help", None)
        warnings.warn(render("warning", text, help=remedy), TilewrightWarning, stacklevel=2)
    return path


def _carry_over(source: Path, path: Path) -> None:
    """The source is left as it is. Merging twice does no harm, so processes need no lock, and a
    receipt names the state of the source that was merged."""
    status = source.stat()
    state = cache.key_of(status.st_size, status.st_mtime_ns)
    receipt = path.with_name(f"merged-{cache.key_of(str(source))}")
    if receipt.is_file() and receipt.read_bytes() == state.encode():
        return
    from tilewright.tuning import exchange
    from tilewright.tuning.database import Database

    with Database(source, writes=False) as database:
        entries = [*exchange.entries_of(database)]
    with Database(path) as database:
        exchange.merge(database, entries)
    receipt.write_bytes(state.encode())
