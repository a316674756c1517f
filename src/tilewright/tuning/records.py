"""What the tuning database holds, and where it is."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import ArgumentError, TilewrightWarning, render
from tilewright.runtime import cache
from tilewright.runtime.files import user_directory

OK = "ok"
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


class Task(NamedTuple):
    """A program with its shapes and dtypes, on one target."""

    key: str
    family: str
    """The same for the same program at other shapes."""
    name: str
    shapes: list[list[int]]
    dtypes: list[str]
    target: str


class Trial(NamedTuple):
    schedule: str
    code: str
    """A digest of the generated source."""
    status: str
    """`ok`, `wrong`, `crashed`, `timeout` or `failed`, which is for a build."""
    seconds: float | None
    is_predicted: bool
    note: str = ""


class Record(NamedTuple):
    """A schedule that won, and was checked."""

    schedule: str
    seconds: float
    default_seconds: float
    is_predicted: bool

    @property
    def merit(self) -> tuple[bool, float]:
        """A measurement outranks a prediction. Speed-ups compare across machines; times do not."""
        return not self.is_predicted, self.default_seconds / self.seconds
