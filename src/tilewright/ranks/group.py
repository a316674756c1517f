"""The ranks that run a program together: their messages and their failures.

Beside the user's process group we open gloo connections of our own. A rank that fails writes why
into the group's store and closes them, which wakes every rank that waits for it; those then do the
same. The user's group is left as it was.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tilewright.errors import ArgumentError, ExecutionError
from tilewright.ranks.failures import Disagreement, RankFailure, describe

_TIMEOUT = "TILEWRIGHT_DEVICE_TIMEOUT"
_DEFAULT_SECONDS = 600.0
_FAILURE = "failure"
_AGREEING, _NEVER_SENT, _FIRST_TAG, _TAGS = 0, 1, 2, 1 << 20
_REMEDY = "fix what stopped that rank, then compile the program again on every rank"


class Message(NamedTuple):
    peer: int
    tensor: torch.Tensor
    tag: int = _AGREEING


Works = list[tuple[Any, int | None]]
"""What to wait for, and the peer that each is with."""


def _timeout() -> timedelta:
    text = os.environ.get(_TIMEOUT, str(_DEFAULT_SECONDS))
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) > 0:
            return timedelta(seconds=float(text))
    raise ArgumentError(f"{_TIMEOUT} cannot be `{text}`", help="give a number of seconds above 0")


@contextlib.contextmanager
def _threads_wait_their_turn() -> Iterator[None]:
    """Threads that start inside it do not preempt others when they wake. Gloo's thread spins on a
    lock that a sender holds, so by taking the sender's core it would waste a whole time slice."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class Group:
    def __init__(self, users: Any, generation: int) -> None:
        self._users = weakref.ref(users)
        self.generation = generation
        self.rank: int = users.rank()
        self.size: int = users.size()
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.helper = ThreadPoolExecutor(1, "tilewright-collectives")
        self._tags = [0] * self.size
        self._timeout = _timeout()
        self._store = dist.PrefixStore(f"tilewright/{generation}", users.get_group_store())
        self._failure: str | None = None
        try:
            with _threads_wait_their_turn():
                self._gloo: Any = dist.ProcessGroupGloo(
                    self._store, self.rank, self.size, self._timeout
                )
        except RuntimeError as error:
            raise ExecutionError(
                f"rank {self.rank} could not reach the other ranks",
                notes=str(error).splitlines()[:1],
                help="call `compile` on every rank of the group; GLOO_SOCKET_IFNAME names the "
                "network interface to use",
            ) from None

    @property
    def users(self) -> Any:
        return self._users()

    def next_tag(self, peer: int) -> int:
        """Two tags, this and the next, for one collective with a peer."""
        self._tags[peer] = (self._tags[peer] + 2) % _TAGS
        return _FIRST_TAG + self._tags[peer]

    def post(self, sends: Sequence[Message], receives: Sequence[Message]) -> Works:
        works: Works = []
        for operation, messages in ((self._gloo.recv, receives), (self._gloo.send, sends)):
            for peer, tensor, tag in messages:
                try:
                    works.append((operation([tensor], peer, tag), peer))
                except RuntimeError as error:
                    raise self._lost(peer, error) from None
        return works

    def wait(self, works: Works) -> None:
        for work, peer in works:
            try:
                work.wait()
            except RuntimeError as error:
                raise self._lost(peer, error) from None

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If this rank raises inside it, the others stop too."""
        if self._failure:
            raise RankFailure(self._failure, help=_REMEDY)
        try:
            yield
        except (Disagreement, RankFailure):
            raise
        except BaseException as error:
            self._give_up(f"rank {self.rank} failed: {describe(error)}")
            raise

    def has_failed(self) -> bool:
        return bool(self._failure) or self._store.check([_FAILURE])

    def _lost(self, peer: int | None, error: Exception) -> RankFailure:
        who = "a rank" if peer is None else f"rank {peer}"
        is_late = "timed out" in str(error).lower()
        late = f"did not answer within {self._timeout.total_seconds():g} s ({_TIMEOUT})"
        gone = "is gone: its process ended, or its connection broke"
        return RankFailure(self._give_up(f"{who} {late if is_late else gone}"), help=_REMEDY)

    def _give_up(self, cause: str) -> str:
        """Gives the first cause that any rank has recorded."""
        if self._failure is None:
            with contextlib.suppress(RuntimeError):  # the store may have gone with its rank
                cause = self._store.compare_set(_FAILURE, "", cause).decode()
            self._failure = cause
            for peer in self.peers:  # gloo closes every connection when a wait times out
                with contextlib.suppress(RuntimeError):
                    work = self._gloo.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT)
                    work.wait(timedelta(milliseconds=1))
        return self._failure

    def gather(self, text: str) -> list[str]:
        """Every rank's text."""
        data = torch.tensor([*text.encode()], dtype=torch.uint8, device="cpu")
        lengths = self._swap(torch.tensor([len(data)], device="cpu"), [1] * self.size)
        texts = self._swap(data, [int(length) for length in lengths])
        return [bytes(each.tolist()).decode() for each in texts]

    def _swap(self, own: torch.Tensor, lengths: Sequence[int]) -> list[torch.Tensor]:
        found = [own if at == self.rank else own.new_empty(n) for at, n in enumerate(lengths)]
        receives = [Message(peer, found[peer]) for peer in self.peers]
        self.wait(self.post([Message(peer, own) for peer in self.peers], receives))
        return found


_GROUPS: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()


def connect(users: Any) -> Group:
    """Every rank of the user's group calls this. After a failure, it connects them anew."""
    known = _GROUPS.get(users)
    if known is None or known.has_failed():
        _GROUPS[users] = Group(users, known.generation + 1 if known else 0)
    return _GROUPS[users]
