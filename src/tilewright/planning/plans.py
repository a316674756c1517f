"""`plan`: the time and the memory of a whole model, for one case or a sweep."""

from __future__ import annotations

import bisect
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tilewright import backends
from tilewright.analysis.spans import Record
from tilewright.cost.engine import Engine, Prices
from tilewright.errors import ArgumentError, one_of
from tilewright.planning import formats
from tilewright.planning.cases import Case, Serving, Training
from tilewright.planning.outline import Outline, outline
from tilewright.report.plan import plan_text
from tilewright.sym.memo import BUILDING
from tilewright.target import Target

VERSION = 1
_MOST = 1 << 24
"""Of devices, sequences or tokens."""
_TRAINED = ("bf16", "f16", "f32", "fp8")


class Plan:
    """What one case costs. `str()` gives the report, and `to_dict()` its figures."""

    def __init__(self, model: str, outline: Outline, case: Case) -> None:
        self._model, self._outline, self._case = model, outline, case
        self._phases = case.phases()
        self.times = case.times(self._phases)
        """The times of `to_dict()`, and `tokens_per_s`."""

    def to_dict(self) -> Record:
        """Plain data, as `--json` writes it."""
        case, target, is_training = self._case, self._case.prices.target, "step_ns" in self.times
        memory, routing = case.memory(), case.routing()
        sizes = {"batch": case.batch, "prompt": case.prompt}
        serving = {"cache": case.cache, **sizes, "generate": case.generate}
        phases = {name: phase.record(name) for name, phase in self._phases.items()}
        step = next(iter(phases.values()))
        waits = self.times.get("prompts_ns", 0) > step["predicted_ns"]
        return {
            "version": VERSION,
            "model": self._model,
            "program": self._outline.route,
            "parameters": sum(case.kernels.parameters.values()),
            "train": is_training,
            "target": target.name,
            "target_description": target.description,
            "devices": case.devices,
            "weights": case.weights,
            **({**sizes, "recompute": case.recompute} if is_training else serving),
            **{key: round(x, None if "_ns" in key else 3) for key, x in self.times.items()},
            "bound_by": "prompts" if waits else step["bound_by"],
            "is_expectation": routing is not None,
            "routing": routing,
            "memory": {
                **{f"{name}_bytes": round(size) for name, size in memory.items()},
                "total_bytes": sum(map(round, memory.values())),
                "capacity_bytes": target.capacity("gmem"),
                "excess_bytes": round(case.excess),
                "bound_by": max(memory, key=memory.__getitem__),
            },
            "fits": not case.excess,
            "largest_batch": _largest(lambda n: replace(case, batch=n)),
            "would_fit": [*_remedies(case)] if case.excess else [],
            "warnings": [*case.warnings(self._outline.context)],
            "phases": phases,
        }

    def __str__(self) -> str:
        return plan_text([self.to_dict()])

    __repr__ = __str__


class Plans(list[Plan]):
    """A plan for each combination of the options that were lists."""

    def to_dict(self) -> Record:
        return {"version": VERSION, "plans": [each.to_dict() for each in self]}

    def __str__(self) -> str:
        return plan_text(self.to_dict()["plans"])

    __repr__ = __str__


@BUILDING
def plan(
    model: str | os.PathLike[str],
    target: Any = "nvidia.h200_sxm",
    *,
    devices: int | Iterable[int] = 1,
    weights: str | Iterable[str] | None = None,
    cache: str | Iterable[str] | None = None,
    batch: int | Iterable[int] | None = None,
    prompt: int | Iterable[int] = 1024,
    generate: int | Iterable[int] | None = None,
    train: bool = False,
    recompute: bool = False,
    engine: Engine | None = None,
) -> Any:
    """Predicts the time and the memory of a model on GPUs, from a hub name, a folder or a
    `config.json`. It serves `batch` requests at a time, or with `train` takes a step on `batch`
    sequences of `prompt` tokens. Gives a `Plan`, or a `Plans` if any option is a list.
    """
    given = {"target": target, "devices": devices, "weights": weights, "cache": cache}
    given |= {"batch": batch, "prompt": prompt, "generate": generate}
    lists = {key: [*x] for key, x in given.items() if _is_list(x)}
    options = {key: lists.get(key, [x]) for key, x in given.items()}
    _check(options, train, recompute)
    options = {
        key: [int(x) if isinstance(x, numbers.Integral) else x for x in xs]
        for key, xs in options.items()
    }
    options["target"] = [Prices(_gpu(x), engine or Engine()) for x in options["target"]]
    found, plans = outline(name := os.fspath(model)), Plans()
    stored = "bf16" if train else found.weights
    for values in itertools.product(*options.values()):
        chosen = dict(zip(options, values, strict=True))
        format = chosen["weights"] = chosen["weights"] or stored
        chosen["cache"] = chosen["cache"] or ("fp8" if format in ("fp8", "nvfp4") else "bf16")
        chosen["batch"] = chosen["batch"] or (chosen["devices"] if train else 1)
        chosen["generate"] = chosen["generate"] or 256
        prices, skipped = chosen.pop("target"), found.skipped if format == stored else frozenset()
        kind = Training if train else Serving
        case = kind(found.kernels, prices, skipped, recompute=bool(recompute), **chosen)
        plans.append(Plan(name, found, case))
    return plans if lists else plans[0]


def _is_list(option: object) -> bool:
    return isinstance(option, Iterable) and not isinstance(option, str | Target)


def _check(options: dict[str, list[Any]], train: bool, recompute: bool) -> None:
    if recompute and not train:
        raise ArgumentError("`recompute` is for training", help="add `train`, or leave it out")
    for key in ("cache", "generate"):
        if train and options[key] != [None]:
            raise ArgumentError(f"`{key}` is for serving", help="leave it out, or `train`")
    names = {"weights": _TRAINED if train else formats.WEIGHTS, "cache": formats.CACHES}
    for key, values in options.items():
        if not values:
            raise ArgumentError(f"`{key}` is an empty list", help="give at least one value")
        for x in values:
            if key == "target" or (x is None and key in (*names, "batch", "generate")):
                continue
            if key in names:
                one_of(names[key], x, f"format of `{key}`", ArgumentError)
            elif not (isinstance(x, numbers.Integral) and 1 <= int(x) <= _MOST):
                raise ArgumentError(
                    f"`{key}` is {x!r}", help=f"give a whole number from 1 to {_MOST:,}"
                )


def _gpu(name: Any) -> Target:
    if not (target := backends.target_of(name)).is_gpu:
        raise ArgumentError(
            f"a plan is for GPUs, and {target.label} is a CPU",
            help="name a GPU of `tilewright targets`, or analyze `models.program` on this one",
        )
    return target


def _largest(case_of: Callable[[int], Case]) -> int:
    """The greatest size that fits, or 0."""
    return bisect.bisect(range(1, _MOST + 1), False, key=lambda n: case_of(n).excess > 0)


def _remedies(case: Case) -> Iterator[Record]:
    """The least change of each option that makes the case fit. If none does alone, the fewest
    devices together with recomputation, or with one request."""
    counts = [1 << n for n in range(case.devices.bit_length(), 17)]
    changes: dict[str, Iterable[Any]] = {
        "devices": counts,
        "batch": filter(None, [_largest(lambda n: replace(case, batch=n))]),
        "prompt": filter(None, [_largest(lambda n: replace(case, prompt=n))]),
        "weights": ("bf16", "fp8", "i4"),
        "cache": ("fp8",),
        "recompute": (True,),
    }
    singles = [
        next(({key: x} for x in values if not replace(case, **{key: x}).excess), None)
        for key, values in changes.items()
    ]
    yield from filter(None, singles)
    if not any(singles):
        frugal: Record = {"recompute": True} if isinstance(case, Training) else {"batch": 1}
        both = ({"devices": n, **frugal} for n in counts)
        yield from itertools.islice((x for x in both if not replace(case, **x).excess), 1)
