"""What the files of 0.1.0 were written for. As a script, it writes them with the Tilewright that
Python finds, which must be that release:

    python tests/formats/stored.py FOLDER

`derived.toml` is the example of its docs/targets.md.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import stored_programs

import tilewright as tw
from tilewright.cli import main
from tilewright.target import host

PROGRAMS = ("linear", "total", "attention", "placed", "Model")
TARGETS = {
    "generic": {"isa": "generic", "threads": 2},
    "avx2": {"isa": "avx2", "threads": 2},
    "a100": {"target": "nvidia.a100_sxm", "simulate": True},
    "h200": {"target": "nvidia.h200_sxm", "simulate": True},
}
CASES = [(name, label) for name in PROGRAMS for label in TARGETS]
STEPS = {
    "total": "split0.parts = 4",
    "attention": "attention0.rows = 32\nattention0.keys = 64",
    "placed": "program.rows = 16",
}
CPU = host.HostCpu(
    "Stored CPU", "avx2", frozenset(("avx2", "fma", "f16c")), 2, 32 << 10, 512 << 10, 32 << 20, 3e9
)
"""Records and calibrations are filed under the processor, so every machine poses as this one."""


def arguments(name):
    """The weights by name, and the other arguments in order."""
    random = np.random.default_rng(0)

    def array(dtype, *shape):
        return (random.standard_normal(shape) / 4).astype(dtype)

    if name == "linear":
        return {"w": array("f2", 64, 96)}, [array("f2", 40, 64)]
    if name == "Model":
        shapes = {"gain": (32,), "w": (32, 32)}
        weights = {f"layers.{i}.{x}": array("f4", *shapes[x]) for i in range(3) for x in shapes}
        return weights, [array("f4", 24, 32)]
    return {}, {
        "total": [array("f4", 2, 16384)],
        "attention": [array("f2", 1, 160, 32) for _ in "qkv"],
        "placed": [array("f2", 64, 64), array("f2", 64, 32)],
    }[name]


def set_records(folder):
    """A program this small may never beat its default. So its record is its last sound trial, or
    the whole schedule under its `STEPS`, which so short a search would not reach."""
    from tilewright.driver.workload import Workload
    from tilewright.runtime.database import Database
    from tilewright.runtime.records import Record

    from tilewright.frontend import trace
    from tilewright.schedule.decisions import trace_of
    from tilewright.schedule.trace import parse
    from tilewright.target import load_target

    with Database(folder / "tuning.sqlite") as database:
        for task, (name, label) in zip(database.tasks(), CASES, strict=True):
            default, *_, last = (x for x in database.trials(task.key) if x.status == "ok")
            schedule, options = last.schedule, TARGETS[label]
            if name in STEPS:
                program = getattr(stored_programs, name)
                gpu = load_target(options["target"]) if "target" in options else None
                workload = Workload(program, {}, trace(program), gpu=gpu, isa=options.get("isa"))
                steps = parse(f"tilewright schedule 1\n{STEPS[name]}")
                schedule = str(trace_of(workload.replay(steps).sites))
            record = Record(schedule, last.seconds, default.seconds, last.is_predicted)
            database.set_record(task.key, record)
            (folder / "schedules" / f"{name}.{label}.txt").write_text(schedule)


def write(folder):
    database = folder / "tuning.sqlite"
    (folder / "schedules").mkdir(parents=True)
    for name, label in CASES:
        options = {**TARGETS[label], "weights": arguments(name)[0], "db": database}
        tw.tune(getattr(stored_programs, name), trials=3, method="random", **options)
    set_records(folder)
    os.chdir(Path(__file__).parent)
    for command in (
        f"tune --db {database} --export {folder}/tuning.jsonl",
        f"export stored_programs.py:affine --donate count --no-library -o {folder}",
        f"analyze stored_programs.py:placed --target h200 --json {folder}/written.json",
        f"analyze stored_programs.py:linear --target h200 --stage scheduled "
        f"--json {folder}/scheduled.json",
        f"tune stored_programs.py:looped --target h200 --trials 3 --db {folder}/looped.sqlite",
        "calibrate",
    ):
        assert main(command.replace("h200", "nvidia.h200_sxm").split()) == 0
    (folder / "affine.c").unlink()
    shutil.copy(Path(host.__file__).parent / "data" / "nvidia.h200_sxm.toml", folder / "h200.toml")


if __name__ == "__main__":
    output = Path(sys.argv[1]).absolute()
    host.from_linux = lambda *_: CPU
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TILEWRIGHT_CACHE_DIR=scratch, XDG_DATA_HOME=scratch)
        os.environ["XDG_CONFIG_HOME"] = str(output / "config")
        write(output)
