"""Runs random programs under random schedules, and compares each with the interpreter.

    python fuzz/differential.py cpu 0:1000 --log cpu.jsonl
    python fuzz/differential.py sim 417 --show

docs/fuzzing.md describes the engines and the programs.
"""

import argparse
import collections
import faulthandler
import gc
import json
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from cases import FAMILIES, family_of
from engines import ENGINES, environment
from trials import Refused, Wrong, run_trial

_HARMLESS = ("ok", "refused")
_TRIALS_FOR_A_WORKER = 300
"""A process never unloads a library."""
_DETAIL_LENGTH = 3000


def _cpu_seconds():
    own = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in own)


def serve(engine, limit, shows, grad):
    """A worker: reads seeds, and writes the outcome of each."""
    os.environ.pop("LD_PRELOAD", None)  # the C compiler needs no sanitizer
    faulthandler.register(signal.SIGXCPU, chain=True)
    if engine != "asan":
        faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, hard = resource.getrlimit(resource.RLIMIT_CPU)
    gc.freeze()

    def show(text):
        if shows:
            _say(text, sys.stderr)

    for line in sys.stdin:
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + limit + 1, hard))
        start, outcome, detail = _cpu_seconds(), "ok", ""
        try:
            with tempfile.TemporaryDirectory() as folder:
                run_trial(engine, int(line), folder, show, grad=grad)
        except Wrong as error:
            outcome, detail = "wrong", str(error)
        except Refused as error:
            outcome, detail = "refused", str(error)
        except Exception:
            outcome, detail = "error", traceback.format_exc()[-_DETAIL_LENGTH:]
        seconds = round(_cpu_seconds() - start, 3)
        _say(json.dumps({"outcome": outcome, "seconds": seconds, "detail": detail}))


def _say(text, file=None):
    print(text, file=file, flush=True)


class Worker:
    """A process for trials, which is replaced when it dies."""

    def __init__(self, arguments):
        self.arguments, self.process = arguments, None

    def start(self):
        arguments = self.arguments
        self.folder, self.trials = tempfile.TemporaryDirectory(prefix="tilewright-fuzz-"), 0
        self.messages = Path(self.folder.name, "stderr")
        command = [sys.executable, __file__, arguments.engine, "0", "--serve"]
        command += ["--limit", str(arguments.limit), *["--show"] * arguments.show]
        command += ["--grad"] * arguments.grad
        variables = environment(arguments.engine) | dict.fromkeys(
            ("TMPDIR", "XDG_DATA_HOME"), self.folder.name
        )
        variables["TILEWRIGHT_CACHE_DIR"] = str(arguments.cache)
        with self.messages.open("w") as messages:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if arguments.show else messages,
                env=variables,
                text=True,
            )

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.folder.cleanup()
            self.process = None

    def run(self, seed):
        if self.process is None:
            self.start()
        _say(seed, self.process.stdin)
        line = self.reply()
        record = json.loads(line) if line else self.cause_of_death(is_silent=line is None)
        self.trials += 1
        # After an error, a GPU's context may be of no more use.
        if record["outcome"] not in (*_HARMLESS, "wrong") or self.trials >= _TRIALS_FOR_A_WORKER:
            self.stop()
        return record

    def reply(self):
        """None after a long silence, which is counted in ticks so that a pause adds only one."""
        for _ in range(5 * self.arguments.limit):
            if select.select([self.process.stdout], [], [], 1)[0]:
                return self.process.stdout.readline()
        return None

    def cause_of_death(self, is_silent):
        if is_silent:
            self.process.send_signal(signal.SIGXCPU)
        status = self.process.wait()
        outcome = "hang" if status == -signal.SIGXCPU else "crash"
        said = self.messages.read_text(errors="replace")[:_DETAIL_LENGTH]
        return {"outcome": outcome, "seconds": 0, "detail": f"exit status {status}\n{said}"}


class Log:
    """A line of JSON for each trial. The last line for an engine and a seed is the one in force."""

    def __init__(self, path):
        self.path, self.lock, self.records = path, threading.Lock(), {}
        text = path.read_text() if path and path.exists() else ""
        whole, newline, torn = text.rpartition("\n")
        if torn:
            os.truncate(path, len(whole + newline))
        for record in map(json.loads, whole.splitlines()):
            self.records[record["engine"], record["seed"]] = record

    def add(self, engine, seed, result):
        record = {"version": 1, "engine": engine, "seed": seed, "family": family_of(seed), **result}
        with self.lock:
            self.records[engine, seed] = record
            if self.path:
                with self.path.open("a") as file:
                    _say(json.dumps(record), file)

    def outcome(self, engine, seed):
        return self.records.get((engine, seed), {}).get("outcome")

    def summary(self):
        rows = collections.defaultdict(list)
        for record in self.records.values():
            rows[record["engine"], record["family"]].append(record)
            rows[record["engine"], "all"].append(record)
        for (engine, family), records in sorted(rows.items()):
            counts = collections.Counter(record["outcome"] for record in records)
            seconds = sum(record["seconds"] for record in records)
            listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
            yield f"{engine:7} {family:8} {seconds:7.0f} s of CPU  {listed}"


def _seeds(text):
    seeds = []
    for part in text.split(","):
        start, _, stop = part.partition(":")
        seeds += range(int(start), int(stop or int(start) + 1))
    return seeds


def _parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("engine", choices=ENGINES)
    add("seeds", type=_seeds, help="such as 17, 0:1000 or 3,40:50; a range leaves out its end")
    add("--log", type=Path, help="append each outcome here, and skip the seeds that it has")
    add("--retry", action="store_true", help="run the logged seeds again, unless they were ok")
    add("--family", action="append", choices=FAMILIES, help="only the seeds of this generator")
    add("--grad", action="store_true", help="run the gradient of each program")
    add("--workers", type=int, default=os.cpu_count())
    add("--limit", type=int, default=60, help="the seconds of CPU after which a trial has hung")
    add("--seconds", type=float, default=float("inf"), help="start no trial after this long")
    add("--show", action="store_true", help="print each program, its options and its schedule")
    add("--serve", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def supervise(arguments):
    engine, log = arguments.engine + " --grad" * arguments.grad, Log(arguments.log)
    families = arguments.family or FAMILIES.keys() - ({"ops"} if arguments.grad else set())
    wanted = [seed for seed in arguments.seeds if family_of(seed) in families]
    done = ("ok",) if arguments.retry else (*_HARMLESS, "wrong", "error", "crash", "hang")
    waiting = collections.deque(seed for seed in wanted if log.outcome(engine, seed) not in done)
    deadline, is_stopping = time.monotonic() + arguments.seconds, threading.Event()

    def work():
        worker = Worker(arguments)
        try:
            while time.monotonic() < deadline:
                try:
                    seed = waiting.popleft()
                except IndexError:
                    break
                record = worker.run(seed)
                if is_stopping.is_set():  # the signal may have reached the worker too
                    break
                log.add(engine, seed, record)
                if record["outcome"] not in _HARMLESS or arguments.show:
                    again = f"python fuzz/differential.py {engine} {seed} --show"
                    _say(f"{record['outcome'].upper()}: {again}\n{record['detail']}\n")
        finally:
            worker.stop()

    count = 1 if arguments.show else arguments.workers
    with ThreadPoolExecutor(count) as pool:
        try:
            for job in [pool.submit(work) for _ in range(count)]:
                job.result()
        finally:
            is_stopping.set()
    _say("\n".join(log.summary()))
    return any(log.outcome(engine, seed) not in (*_HARMLESS, None) for seed in wanted)


def main():
    arguments = _parse()
    if arguments.serve:
        return serve(arguments.engine, arguments.limit, arguments.show, arguments.grad)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    with tempfile.TemporaryDirectory(prefix="tilewright-fuzz-") as arguments.cache:
        return supervise(arguments)


if __name__ == "__main__":
    sys.exit(main())
