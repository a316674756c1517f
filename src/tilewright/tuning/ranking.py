"""Ranks candidates before they are built: by the analytic model, then by trees fitted to trials."""

from __future__ import annotations

import importlib.util
import math
import warnings
import zlib
from collections.abc import Sequence

import numpy as np

from tilewright.errors import TilewrightWarning, render
from tilewright.lazy import Array
from tilewright.schedule.trace import Option
from tilewright.tuning.space import Candidate

FEWEST_TRIALS = 8
_TREES = 24
_WORST = math.log(1.6)
"""Slower trials, and failed ones, count as this much slower than the best."""
_OPTIMISM = 0.7
"""A candidate is credited with this many standard deviations among the trees."""


def _number(value: Option | None) -> float:
    if isinstance(value, int):
        return math.log2(abs(value) + 1)
    return -1.0 if value is None else -2 - zlib.crc32(value.encode()) / 2**32


def _features(candidates: Sequence[Candidate], labels: Sequence[str]) -> Array:
    rows = []
    for candidate in candidates:
        values = candidate.values
        rows.append([math.log(candidate.estimate), *(_number(values.get(x)) for x in labels)])
    return np.array(rows, np.float32)


def _can_learn() -> bool:
    if importlib.util.find_spec("sklearn"):
        return True
    text = "scikit-learn is not installed, so only the analytic model ranks the candidates"
    remedy = "pip install scikit-learn"
    warnings.warn(render("warning", text, help=remedy), TilewrightWarning, stacklevel=1)
    return False


def scores(
    candidates: Sequence[Candidate], tried: Sequence[tuple[Candidate, float]], seed: int
) -> list[float]:
    """Lower is more promising. `tried` has seconds, which are infinite for a failure."""
    analytic = np.log([candidate.estimate for candidate in candidates])
    if len(tried) < FEWEST_TRIALS or not _can_learn():
        return [*map(float, analytic)]
    from sklearn.ensemble import ExtraTreesRegressor

    known = [candidate for candidate, _ in tried]
    labels = sorted({label for candidate in known for label in candidate.wishes})
    times = np.log([seconds for _, seconds in tried])
    forest = ExtraTreesRegressor(_TREES, max_features=0.7, random_state=seed % 2**32)
    forest.fit(_features(known, labels), np.minimum(times - times.min(), _WORST))
    features = _features(candidates, labels)
    votes = np.array([tree.predict(features, check_input=False) for tree in forest.estimators_])
    trust = FEWEST_TRIALS / (FEWEST_TRIALS + len(tried))
    prior = np.maximum(0, analytic - math.log(min(tried, key=lambda pair: pair[1])[0].estimate))
    return [*map(float, votes.mean(0) - _OPTIMISM * votes.std(0) + trust * prior)]
