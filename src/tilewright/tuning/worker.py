"""A process that builds and runs candidates, so that none can take the search down with it."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

from tilewright.errors import ToolchainError
from tilewright.target.host import unbound

_START_SECONDS = 120
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; import tilewright.tuning.worker as w; w.serve()"


class Failure(Exception):
    """A request had no answer. The `status` is that of a trial."""

    def __init__(self, status: str, note: str) -> None:
        super().__init__(f"{status}: {note}")
        self.status, self.note = status, note


class Worker:
    """It starts at the first request, and again after each one that it does not survive."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, method: str, *args: Any, limit: float) -> Any:
        """Runs a method of the worker's `Harness`, for at most `limit` seconds."""
        if self._process is None:
            self._start()
        try:
            self._line.send((method, args, limit))
            if not self._line.poll(limit):
                self.stop()
                raise Failure("timeout", f"it took more than {limit:.3g} s")
            is_done, value = self._line.recv()
        except (EOFError, OSError):
            raise Failure("crashed", _ending(self.stop())) from None
        if is_done:
            return value
        if isinstance(value, ToolchainError):
            raise value
        raise Failure("failed", value)

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs, unbound():
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # so that Ctrl-C is the search's to handle
            )
        self._line = Connection(ours.detach())
        with contextlib.suppress(EOFError, OSError):
            if self._line.poll(_START_SECONDS) and self._line.recv():
                return
        raise ToolchainError(
            f"a worker process did not start: {_ending(self.stop())}",
            help=f"check that `{sys.executable} -c 'import tilewright'` works",
        )

    def kill(self) -> None:
        """Ends it, and any compiler that it runs. Any thread may call this."""
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

    def stop(self) -> int:
        """Gives the exit status."""
        self.kill()
        process, self._process = self._process, None
        if process is None:
            return 0
        self._line.close()
        return process.wait()


def _ending(status: int) -> str:
    return f"it exited with {status}" if status >= 0 else signal.strsignal(-status) or "a signal"


def serve() -> None:
    import resource

    from tilewright.tuning.harness import Harness

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    line, harness = Connection(int(sys.argv[1])), Harness()
    with contextlib.suppress(EOFError, OSError):
        line.send(True)
        while True:
            method, args, limit = line.recv()
            signal.alarm(min(math.ceil(limit) + 2, 1 << 30))  # ends a hang if the search is killed
            reply: tuple[bool, Any]
            try:
                reply = True, getattr(harness, method)(*args)
            except ToolchainError as error:
                reply = False, error
            except Exception as error:
                reply = False, describe(error)
            signal.alarm(0)
            line.send(reply)


def describe(error: Exception) -> str:
    text = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:400]
