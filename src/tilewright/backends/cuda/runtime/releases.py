"""When a device's memory, code and graphs are given back.

An owner may be collected at any time, in any thread, and so during a stream capture. Synchronizing
the context then ruins the capture, and the driver cannot be asked whether any stream is capturing.
So nothing here synchronizes: freeing memory and unloading code wait in the driver for the work that
uses them. A release is put off while a capture can be seen, and is made in relaxed mode, in which
the driver allows it beside a capture that cannot.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from tilewright.backends.cuda.runtime.api import LEGACY_STREAM, Driver
from tilewright.errors import ExecutionError

_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.POINTER(ctypes.c_int64)
_SET_FLAG = ctypes.cast(_libc.time, ctypes.c_void_p).value
"""Writes a number that is not 0 through its argument. The driver calls it from a thread of its own,
perhaps after Python has shut down, so it cannot be a Python function."""


@contextlib.contextmanager
def relaxed(cu: Driver) -> Iterator[None]:
    """Keeps this thread's calls from being refused for a capture that they have no part in."""
    mode = cu.cuThreadExchangeStreamCaptureMode(
        cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    )
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


class Releases:
    def __init__(self, cu: Driver, context: AbstractContextManager[None]) -> None:
        self._cu, self._context = cu, context
        self.due: collections.deque[tuple[Callable[[Any], None], Any]] = collections.deque()
        self._lock = threading.RLock()
        self._in_graphs: dict[tuple[int, object], Any] = {}
        """For a capture and what it uses, a flag that is set once its graph is gone."""

    def after(self, owner: object, release: Callable[[Any], None], handle: Any) -> None:
        """Once `owner` is gone, releases the handle with the next `flush`."""
        weakref.finalize(owner, self.due.append, (release, handle)).atexit = False

    def soon_after(self, owner: object, release: Callable[[Any], None], handle: Any) -> None:
        """As `after`, but at once if that can be done. It is for memory, which others may need."""
        weakref.finalize(owner, self._try, release, handle).atexit = False

    def _try(self, release: Callable[[Any], None], handle: Any) -> None:
        with contextlib.suppress(ExecutionError), self._context:
            if self._may_be_capturing():
                self.due.append((release, handle))
            else:
                with relaxed(self._cu):
                    release(handle)

    def _may_be_capturing(self) -> bool:
        cuda = sys.modules.get("torch.cuda")
        if cuda and cuda.is_initialized() and cuda.is_current_stream_capturing():
            return True
        try:
            return bool(self._cu.cuStreamIsCapturing(LEGACY_STREAM))
        except ExecutionError:  # its answer while any blocking stream captures
            return True

    def flush(self) -> None:
        """For a call whose own stream is not capturing."""
        if self._may_be_capturing():
            return
        with relaxed(self._cu), contextlib.suppress(IndexError):
            while True:
                release, handle = self.due.popleft()
                with contextlib.suppress(ExecutionError):
                    release(handle)

    def keep_for_capture(self, owner: object, stream: int) -> None:
        """Keeps `owner` for as long as the caller's graph, or an executable of it, may use it."""
        cu = self._cu
        _, capture, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
        if (int(capture), owner) not in self._in_graphs:
            flag = self._in_graphs[int(capture), owner] = _libc.calloc(1, 8)
            flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
            token = cu.cuUserObjectCreate(ctypes.addressof(flag.contents), _SET_FLAG, 1, flags)
            move = cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
            cu.cuGraphRetainUserObject(graph, token, 1, move)

    def forget_dead_graphs(self) -> None:
        with self._lock:
            dead = [key for key, flag in self._in_graphs.copy().items() if flag[0]]
            flags = [self._in_graphs.pop(key, None) for key in dead]
        for flag in filter(None, flags):
            _libc.free(flag)
