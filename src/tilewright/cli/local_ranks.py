"""Ranks on this machine, in processes that talk over loopback and end with their parent."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from tilewright.distributed.options import require_torch
from tilewright.errors import ExecutionError, InternalError, TilewrightError
from tilewright.ranks.failures import RankFailure, describe

GRACE_SECONDS = 2.0
"""How long the other ranks get to stop by themselves, once one has failed."""
IMPORTED_ONCE = ["tilewright.ranks.sharded"]
"""By the process that the ranks are forked from, which ends with this one."""
_KILLED = "if nobody killed it, the system may have run out of memory"


class LocalRanks:
    """Each rank is in the default process group, and calls the functions that it is sent."""

    def __init__(self, count: int, on_gpu: bool = False) -> None:
        require_torch()
        self.folder = Path(tempfile.mkdtemp(prefix="tilewright-ranks-"))
        self.processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self.close = weakref.finalize(self, _stop, self.processes, self._pipes, self.folder)
        loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
        environment = os.environ | {"LOCAL_WORLD_SIZE": str(count)}
        environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(IMPORTED_ONCE)
        try:
            for rank in range(count):
                ours, theirs = context.Pipe()
                self._pipes.append(ours)
                with theirs:
                    args = (rank, count, theirs, on_gpu, self.folder, environment)
                    process = context.Process(target=_serve, args=args, daemon=True)
                    process.start()
                self.processes.append(process)
        except (EOFError, ConnectionError):
            self.close()
            raise ExecutionError(
                f"a helper process ended while rank {rank} of {count} was starting", help=_KILLED
            ) from None
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> LocalRanks:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def outcomes(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """What a call gives or raises on each rank."""
        found: dict[int, Any] = {}
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        for pipe in waiting:
            with contextlib.suppress(OSError):  # the rank has ended, as reading will show
                pipe.send((function, args))
        deadline = None
        while waiting and (ready := wait(waiting, deadline and deadline - time.monotonic())):
            for pipe in [pipe for pipe in waiting if pipe in ready]:
                rank = waiting.pop(pipe)
                try:
                    found[rank] = pipe.recv()
                except (EOFError, OSError):
                    found[rank] = _ended(rank, self.processes[rank])
                if isinstance(found[rank], Exception):
                    deadline = deadline or time.monotonic() + GRACE_SECONDS
        late = RankFailure("this rank was stopped, because another failed")
        return [found.get(rank, late) for rank in range(len(self._pipes))]

    def each(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Each rank's result. If one fails, all are stopped, and the first cause is raised."""
        try:
            outcomes = self.outcomes(function, *args)
            failed = {rank: x for rank, x in enumerate(outcomes) if isinstance(x, Exception)}
            if not failed:
                return outcomes
            rank = min(failed, key=lambda rank: isinstance(failed[rank], RankFailure))
            if isinstance(error := failed[rank], TilewrightError):
                error.notes.append(f"this was on rank {rank}; every rank has been stopped")
            raise error
        except BaseException:
            self.close()
            raise


def _ended(rank: int, process: BaseProcess) -> ExecutionError:
    process.join()
    status = process.exitcode or 0
    if status >= 0:
        return ExecutionError(f"rank {rank} ended with status {status}", help="see what it printed")
    name = {number.value: number.name for number in signal.Signals}.get(-status)
    return ExecutionError(f"rank {rank} was killed by {name or f'signal {-status}'}", help=_KILLED)


def _stop(processes: Sequence[BaseProcess], pipes: Sequence[Connection], folder: Path) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join()
    for pipe in pipes:
        pipe.close()
    shutil.rmtree(folder, ignore_errors=True)


def _end_with_parent(folder: Path) -> NoReturn:
    if parent := multiprocessing.parent_process():
        parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _serve(
    rank: int, count: int, pipe: Connection, on_gpu: bool, folder: Path, environment: dict[str, str]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and stops every rank
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    if on_gpu:
        torch.cuda.set_device(rank)
    if not folder.exists():  # `FileStore` would wait for it, and hold the GIL meanwhile
        os._exit(1)
    store = dist.FileStore(str(folder / "store"), count)
    try:
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    except RuntimeError as error:  # most often, another rank has ended
        pipe.send(RankFailure(f"this rank could not join the others: {describe(error)}"))
        _end_with_parent(folder)
    while True:
        try:
            message = pipe.recv_bytes()
        except (EOFError, OSError):
            _end_with_parent(folder)
        try:
            function, args = pickle.loads(message)
            outcome = function(*args)
        except TilewrightError as error:
            outcome = error
        except Exception as error:
            outcome = InternalError(f"on rank {rank}: {describe(error)}")
            outcome.add_note(traceback.format_exc())
        pipe.send(outcome)
