"""One seed on one engine: draws options and a schedule, runs the program, and compares."""

import ctypes
import mmap
import random
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from cases import make_case
from engines import ENGINES
from gradients import NoGradient, gradient_case

import tilewright as tw
from tilewright.pipeline.workload import Workload
from tilewright.runtime.nested import flattened
from tilewright.schedule.decisions import trace_of

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Wrong(AssertionError):
    """A result differs from the reference, or a call changed what is not its own."""


class Refused(Exception):
    """The compiler declined the program or its schedule, with an error meant for the user."""


def run_trial(engine, seed, folder, show=lambda text: None, *, grad=False):
    """Raises an error unless all results agree. `show` is given what reproduces the trial. With
    `grad`, the program is the gradient of the seed's."""
    rng = random.Random(f"trial {seed}")
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", tw.TilewrightWarning)
        try:
            case = make_case(seed, folder)
        finally:
            for path in Path(folder).glob("*.py"):
                show(path.read_text())
        if grad:
            case = _differentiated(case, seed, show)
        interpreted = flattened(tw.interpret(case.program))
        names = [*interpreted._signature.names]
        options = _options(rng, case, names)
        calls = [case.arguments]
        if case.resized and not options["dims"] and not {"x", "y"} & {*options["weights"]}:
            calls.append(case.resized)
        references = [_reference(case, interpreted, arguments) for arguments in calls]
        with ENGINES[engine](rng, folder) as own:
            show(f"# shapes: {[x.shape for x in case.arguments]}")
            show(f"# options: {options | own | {'weights': [*options['weights']]}}")
            compiled = flattened(_compile(rng, case.program, options | own, show))
        if engine == "sim":
            order = {
                "copies": rng.choice(("early", "late")),
                "schedule_seed": rng.choice((0, seed)),
            }
            compiled._simulation.options = order
            show(f"# simulator: {order}")
        for arguments, expected in zip(calls, references, strict=True):
            given = {
                n: x for n, x in zip(names, arguments, strict=True) if n not in options["weights"]
            }
            _call(rng, compiled, given, options["donate"], expected, case)


def _differentiated(case, seed, show):
    try:
        return gradient_case(case, seed, show)
    except (NoGradient, tw.ProgramError) as error:
        raise Refused(f"it has no gradient: {error}") from error
    except AssertionError as error:
        raise Wrong(str(error)) from error


def _reference(case, interpreted, arguments):
    expected = _as_tuple(interpreted(*arguments))
    if case.twin:
        for actual, wanted in zip(expected, case.twin(*arguments), strict=True):
            _compare("the interpreter's result, against NumPy", actual, wanted, case.tolerance)
    return expected


def _options(rng, case, names):
    bound_share, donated_share = rng.choice((0, 0, 0.5)), rng.choice((0, 0, 0.5, 1))
    pairs = zip(names, case.arguments, strict=True)
    weights = {name: x for name, x in pairs if rng.random() < bound_share}
    return {
        "dims": {name: size for name, size in case.dims.items() if rng.random() < 0.25},
        "weights": weights,
        "donate": [n for n in names if n not in weights and rng.random() < donated_share],
        "matmul_strategy": rng.choice([None] * 7 + ["mask", "pack", "pad"]),
    }


def _compile(rng, program, options, show):
    """The schedule is drawn while the program is lowered, since each choice bounds the next."""
    boldness = rng.choice((0, 0.3, 0.6, 1))

    def answer(question):
        if rng.random() >= boldness or question.label == "edges.strategy":
            return question.default
        unusual = question.legal[: rng.choice((2, 8, 64))]
        return rng.choice(unusual if unusual and rng.random() < 0.3 else question.usual)

    def code(workload, trace):
        lowered = workload.lower(answer)
        show(str(trace_of(lowered.sites)))
        return workload.backend.generate(lowered.program)

    try:
        with mock.patch.object(Workload, "code", code if boldness else Workload.code):
            return tw.compile(program, schedule="default", **options)
    except (tw.ProgramError, tw.ArgumentError) as error:
        cause = "under a drawn schedule" if boldness else "under the default schedule"
        raise Refused(f"{cause}: {error}") from error


def _call(rng, compiled, arguments, donated, expected, case):
    given = {name: _fenced(x, rng) for name, x in arguments.items()}
    outs = None
    if not donated and rng.random() < 0.7:
        outs = tuple(_fenced(x, rng) for x in expected)
        for out in outs:
            out.reshape(-1).view(np.uint8)[:] = 0x5B
    results = _as_tuple(compiled(**given, out=outs))
    for at, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        if actual.dtype != wanted.dtype:
            raise Wrong(f"result {at} is {actual.dtype}, not {wanted.dtype}")
        _compare(f"result {at}", actual, wanted, case.tolerance, case.is_scaled)
    for name, x in arguments.items():
        if name not in donated and given[name].tobytes() != x.tobytes():
            raise Wrong(f"the call changed `{name}`, which is not donated")


def _fenced(array, rng):
    """A copy next to a page that faults. A sanitizer cannot see the loads in inline assembly."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        _protect(memory.ctypes.data + start, page, 0)
    offset = page + rng.choice((0, 1, 1)) * (room - array.nbytes)
    copy = np.ndarray(array.shape, array.dtype, memory, offset)
    copy[...] = array
    return copy


def _compare(what, actual, wanted, tolerance, is_scaled=False):
    if actual.shape != wanted.shape:
        raise Wrong(f"{what} has the shape {actual.shape}, not {wanted.shape}")
    if wanted.dtype.kind in "iub":
        agrees = actual == wanted
    else:
        actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if is_scaled else 1
        agrees = np.isclose(actual, wanted, tolerance, tolerance * scale, equal_nan=True)
    if not agrees.all():
        first = tuple(map(int, np.argwhere(~agrees)[0]))
        raise Wrong(
            f"{what} differs in {np.sum(~agrees)} of {wanted.shape} elements: "
            f"at {first} it is {actual[first]}, not {wanted[first]}"
        )


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
