"""The reference results that compiled code is held to, and the default test against them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from tilewright import interp
from tilewright.checking import compare
from tilewright.checking.blockwise import blockwise
from tilewright.checking.compare import Scale, Verdict
from tilewright.checking.inputs import Arguments, Distribution, Inputs
from tilewright.checking.jitter import jittered
from tilewright.checking.room import MOST_INTERPRETED, require_room
from tilewright.checking.rounding import rounding_noise
from tilewright.errors import ExecutionError
from tilewright.ir import Function
from tilewright.ir.control import ENDLESS
from tilewright.lazy import Array

_DISTRIBUTIONS = (
    Distribution(),
    Distribution(gain=2**-5),
    Distribution(is_positive=True),
    Distribution(gain=2**-10),
)
_SAFETY = 4
"""How many times the expected rounding noise an element may be off."""
_LOOSEST = 0.25
"""A tolerance above this share of a value says nothing about it."""
_USUAL_SHARE = 1 / 8
"""The most of its tolerance that the average element may use, as a root mean square."""
_MOST_UNCHECKED = 0.02
_MOST_TRIALS = 24
_TRIALS_A_ROUND = 3
_FEW = 8
_PATIENCE = 10_000
"""The trips of a `while` with no counter, which inputs that we choose may never end."""


class Reference:
    """Arguments for a function whose dimensions are all fixed, and the interpreter's results."""

    def __init__(self, function: Function, given: Mapping[str, Array], seed: int = 0) -> None:
        self._function = function
        self._seed = seed
        require_room(function, 2, MOST_INTERPRETED)
        inputs = Inputs(function, given, seed)
        self._blockwise = blockwise(function)
        self._noise = rounding_noise(function)
        self.drawn = [parameter.name for parameter in inputs.drawn]
        self._patience = _PATIENCE if inputs.drawn else ENDLESS
        least = math.inf
        for dist in _DISTRIBUTIONS if inputs.drawn else _DISTRIBUTIONS[:1]:
            arguments, results = inputs.in_range(self._interpret, dist)
            if (lost := _share_not_finite(results)) < least:
                least, self.arguments, self.results = lost, arguments, results
            if lost <= _MOST_UNCHECKED:
                break

    def judge(self, at: int, actual: Array, expected: Array) -> Verdict:
        """Whether result `at` differs from `expected` by no more than rounding explains."""
        noise = self._noise[at]
        typical = _typical(expected)
        rtol = atol = 0.0
        if noise and compare.is_float(actual):
            rtol = min(_SAFETY * noise, _LOOSEST)
            tiniest = float(ml_dtypes.finfo(actual.dtype).smallest_subnormal)
            atol = max(rtol * typical, 2 * tiniest, 2.0**-126)

        def allowed(part: slice, wanted: Array) -> Array:
            return atol + rtol * compare.finite_magnitude(wanted)

        def loosest(part: slice, wanted: Array) -> Array:
            return _LOOSEST * (compare.finite_magnitude(wanted) + typical)

        verdict = _within(actual, expected, allowed, atol=atol, rtol=rtol)
        if not verdict.passed and noise:
            verdict = self._judge_by_trials(at, actual, expected, allowed, verdict)
            unchecked = compare.Errors(actual, expected, loosest).over
            if verdict.passed and unchecked > _MOST_UNCHECKED * actual.size:
                verdict.passed = False
                verdict.note = (
                    "inconclusive: the results differ, but rounding alone moves them as far; "
                    "check with real data (--inputs), or with smaller sizes"
                )
        if verdict.passed and expected.size and not typical:
            if all(np.isnan(x).all() for _, x in compare.chunks(expected)):
                verdict.passed = False
                verdict.note = (
                    "inconclusive: every expected value is NaN; give inputs that suit the "
                    "program with --inputs"
                )
            else:
                verdict.note = "every expected value is 0 or not finite, so this shows little"
        return verdict

    def _interpret(self, arguments: Arguments) -> list[Array]:
        return interp.run(self._blockwise, [*arguments.values()], {}, self._patience)

    def _judge_by_trials(
        self, at: int, actual: Array, expected: Array, allowed: Scale, strict: Verdict
    ) -> Verdict:
        """Allows each element what random rounding does to it, which tells a cancellation or a
        threshold from a wrong answer. Trials go on while they explain more."""
        function = jittered(self._function, self._seed)
        bounds = {name: strict.figures[name] for name in ("atol", "rtol")}
        verdict = strict
        moves = np.zeros(expected.size, np.float32)

        def trial() -> None:
            result = interp.run(function, [*self.arguments.values()], {}, _PATIENCE)[at]
            for part, moved, plain in compare.chunks(result, self.results[at]):
                move = compare.distance(moved, plain)
                move = np.where(move > np.finfo(np.float32).max, 0.0, move)
                moves[part] = np.maximum(moves[part], move)

        def widened(part: slice, wanted: Array) -> Array:
            return np.maximum(allowed(part, wanted), _SAFETY * compare.wide(moves[part]))

        for _ in range(_MOST_TRIALS // _TRIALS_A_ROUND):
            for _ in range(_TRIALS_A_ROUND):
                with contextlib.suppress(ExecutionError):  # an index may come from a float
                    trial()
            before, verdict = (
                verdict.figures["mismatched"],
                _within(actual, expected, widened, **bounds),
            )
            left = verdict.figures["mismatched"]
            if not left or (left > _FEW and left > before / 2):
                break
        verdict.figures["ill_conditioned"] = strict.figures["mismatched"] - left
        return verdict


def _within(actual: Array, expected: Array, allowed: Scale, **figures: float) -> Verdict:
    """Rounding brings few elements near their bound. If most are, the error is systematic."""
    errors = compare.Errors(actual, expected, allowed)
    verdict = errors.verdict("default", **figures)
    if verdict.passed and actual.size:
        verdict.figures["rms_share"] = share = math.sqrt(errors.squares / actual.size)
        if share > _USUAL_SHARE + 1 / math.sqrt(actual.size):
            verdict.passed = False
            verdict.note = "no element is far off, but too many are off for rounding to explain"
    return verdict


def _share_not_finite(results: Sequence[Array]) -> float:
    lost = sum(compare.count_not_finite(x) for x in results if compare.is_float(x))
    return float(lost) / max(1, sum(x.size for x in results))


def _typical(expected: Array) -> float:
    """The size of an ordinary element, unmoved by zeros, masks and outliers."""
    values = np.empty(expected.size, np.float64 if expected.itemsize > 4 else np.float32)
    count, squares = 0, 0.0
    for _, chunk in compare.chunks(expected):
        magnitude = compare.finite_magnitude(chunk)
        kept = magnitude[magnitude > 0]
        values[count : count + kept.size] = kept
        count, squares = count + kept.size, squares + float(np.sum(kept**2))
    if not count:
        return 0.0
    quartile = float(np.quantile(values[:count], 0.25, overwrite_input=True))
    return min(math.sqrt(squares / count), 3 * quartile)
