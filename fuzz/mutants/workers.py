"""Judges cases in forked processes, so that a crash or a hang ends only that process."""

import contextlib
import json
import os
import resource
import shutil
import signal
import tempfile
import time
import traceback
from pathlib import Path

from mutants.verdicts import Verdict, innermost_frame, judge

_MEMORY_BYTES = 2 << 30
_GRACE_SECONDS = 5
"""Native code does not see the timer, so the kernel ends the process this much later."""


class _OutOfTime(BaseException):
    pass


def verdicts(make, seeds, seconds):
    """Each seed, the verdict on its case `make(seed)`, and the CPU time that this took."""
    pending = list(seeds)
    while pending:
        with tempfile.TemporaryDirectory(prefix="mutants-") as scratch:
            reading, writing = os.pipe()
            if not (worker := os.fork()):
                os.close(reading)
                _work(make, pending, seconds, Path(scratch), writing)
            os.close(writing)
            with open(reading) as pipe:
                rows = [*map(json.loads, pipe)]
            status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        for *verdict, spent in rows:
            yield pending.pop(0), Verdict(*verdict), spent
        if status > 0:
            raise RuntimeError(f"the fuzzer itself failed on seed {pending[0]}")
        if status < 0:
            outcome = "hang" if status == -signal.SIGXCPU else "crash"
            yield pending.pop(0), Verdict(outcome, signal.Signals(-status).name), 0.0


def _work(make, seeds, seconds, scratch, pipe):
    """Never returns. It stops early after a hang, which may leave anything half done."""
    status = 1
    try:
        _confine(scratch)
        with open(pipe, "w", buffering=1) as out:
            for seed in seeds:
                start = time.process_time()
                verdict = _judge_in(scratch / "case", make(seed), seconds)
                print(json.dumps([*verdict, time.process_time() - start]), file=out)
                if verdict.outcome in ("hang", "endless"):
                    break
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def _confine(scratch):
    def interrupt(*_):
        raise _OutOfTime

    signal.signal(signal.SIGPROF, interrupt)
    os.environ.pop("TILEWRIGHT_DB", None)
    os.environ.update(
        TILEWRIGHT_TRACEBACK="1",
        TILEWRIGHT_VERIFY="1",
        TILEWRIGHT_CACHE_DIR=str(scratch / "cache"),
        XDG_CONFIG_HOME=str(scratch / "config"),
        XDG_DATA_HOME=str(scratch / "data"),
    )
    tempfile.tempdir = str(scratch)
    _limit(resource.RLIMIT_CORE, 0)
    with contextlib.suppress(FileNotFoundError):
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        _limit(resource.RLIMIT_AS, pages * resource.getpagesize() + _MEMORY_BYTES)


def _limit(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def _judge_in(folder, case, seconds):
    folder.mkdir()
    _limit(resource.RLIMIT_CPU, int(time.process_time() + seconds + _GRACE_SECONDS))
    try:
        with contextlib.chdir(folder):
            signal.setitimer(signal.ITIMER_PROF, seconds)
            return judge(case)
    except _OutOfTime as error:
        if traceback.extract_tb(error.__traceback__)[-2].filename in case.files:
            return Verdict("endless")  # a loop in the mutant's own Python
        stack = traceback.format_exc()
        return Verdict("hang", innermost_frame(stack).partition(":")[0], stack)
    except BaseException as error:
        return Verdict("internal error", f"{type(error).__name__} escaped", traceback.format_exc())
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        shutil.rmtree(folder)
