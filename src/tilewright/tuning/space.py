"""The schedules of one workload: drawing, mutating and crossing them.

A candidate is made from wishes, each of which is fitted to the values that are legal when its turn
comes. Only a site with no subject, such as a streamed product's tile, can change which kernels
there are. So the program is lowered once for each setting of those, and all else is arithmetic.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewright.cost import estimate
from tilewright.cost.rates import NS
from tilewright.errors import TilewrightError
from tilewright.pipeline.workload import Workload
from tilewright.schedule.decisions import Answer, Question, Site, by_default, nearest, trace_of
from tilewright.schedule.trace import Option, Trace

Wishes: TypeAlias = Mapping[str, Option]
"""By the label of each choice. One that is left out follows the default."""

_RESHAPING = {"program": 0.6, "attention": 0.4, "sweep": 0.4, "split": 0.1, "edges": 0.02}
"""How often each kind of site without a subject is mutated, against 1 for all the kernels."""
_DRAWN_SHARE = 0.25
"""How often a sample draws such a site. Otherwise it keeps the default."""


class Candidate(NamedTuple):
    sites: tuple[Site, ...]
    costs: tuple[float, ...]
    """The analytic seconds of each site."""

    @property
    def trace(self) -> Trace:
        return trace_of(self.sites)

    @property
    def estimate(self) -> float:
        return max(sum(self.costs), 1e-9)

    @property
    def values(self) -> dict[str, Option]:
        return {question.label: value for site in self.sites for question, value in site.picks}

    @property
    def wishes(self) -> dict[str, Option]:
        return {label: value for site in self.sites for label, value in site.wishes.items()}

    @property
    def identity(self) -> frozenset[tuple[str, Option]]:
        return frozenset(self.wishes.items())


def granting(wishes: Wishes) -> Answer:
    def answer(question: Question) -> Option:
        wish = wishes.get(question.label, question.default)
        if question.allows(wish):
            return wish
        return nearest(wish, question.usual) if isinstance(wish, int) else question.default

    return answer


def wishes_of(trace: Trace) -> Wishes:
    return {step.label: step.value for step in trace.steps if not isinstance(step.value, tuple)}


def _kind_of(name: str) -> str:
    return name.rstrip("0123456789")


class Space:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._shapes: dict[frozenset[tuple[str, Option]], list[Site] | None] = {
            frozenset(): workload.lower(by_default).sites
        }
        self._answered = functools.lru_cache(1 << 13)(self._answer)
        self.lowerings_left = float("inf")
        """Once they are spent, wishes that need a new one give no candidate."""
        default = self.fitted({})
        assert default is not None
        self.default: Candidate = default

    def fitted(self, wishes: Wishes) -> Candidate | None:
        """None if the program cannot be lowered that way, as when its tiles would not fit."""
        own: dict[str, list[tuple[str, Option]]] = {}
        for label in sorted(wishes):
            own.setdefault(label.partition(".")[0], []).append((label, wishes[label]))
        shape = frozenset(w for name in own if _kind_of(name) in _RESHAPING for w in own[name])
        if (sites := self._shape(shape)) is None:
            return None
        answered = [self._answered(site, tuple(own.get(site.name, ()))) for site in sites]
        return Candidate(tuple(site for site, _ in answered), tuple(cost for _, cost in answered))

    def _shape(self, wishes: frozenset[tuple[str, Option]]) -> list[Site] | None:
        if wishes not in self._shapes and self.lowerings_left > 0:
            self.lowerings_left -= 1
            try:
                self._shapes[wishes] = self.workload.lower(granting(dict(wishes))).sites
            except TilewrightError:
                self._shapes[wishes] = None
        return self._shapes.get(wishes)

    def _answer(self, site: Site, wishes: tuple[tuple[str, Option], ...]) -> tuple[Site, float]:
        site = site.answered(granting(dict(wishes)))
        if site.subject is None:
            return site, 0.0
        backend = self.workload.backend
        ns = backend.target.get("model.launch_ns") + estimate(backend.usage(site), backend.target)
        return site, site.runs * ns / NS

    def sample(self, rng: random.Random) -> Candidate:
        """Each choice of each kernel is drawn evenly from its usual values."""

        def drawn(sites: Sequence[Site]) -> dict[str, Option]:
            answered = (
                site.answered(lambda question: rng.choice(question.usual)) for site in sites
            )
            return Candidate(tuple(answered), ()).wishes

        reshaping = [site for site in self.default.sites if site.subject is None]
        chosen = [s for s in reshaping if s.name == "program" or rng.random() < _DRAWN_SHARE]
        base = self.fitted(drawn(chosen)) or self.default
        kernels = [site for site in base.sites if site.subject is not None]
        return self.fitted(base.wishes | drawn(kernels)) or base

    def mutated(self, parent: Candidate, rng: random.Random) -> Candidate | None:
        """Changes a few choices of one site. A kernel is picked as often as it costs."""
        weighted = [
            (site, cost / parent.estimate + 1e-6 if site.subject else self._weight(site, parent))
            for site, cost in zip(parent.sites, parent.costs, strict=True)
            if any(len(question.usual) > 1 for question, _ in site.picks)
        ]
        if not weighted:
            return None
        (site,) = rng.choices([site for site, _ in weighted], [weight for _, weight in weighted])
        picks = [(question, value) for question, value in site.picks if len(question.usual) > 1]
        wishes = parent.wishes
        for question, value in rng.sample(picks, min(len(picks), rng.choice((1, 1, 2, 2, 3)))):
            wishes[question.label] = _another(question, value, rng)
        return self.fitted(wishes)

    @staticmethod
    def _weight(site: Site, parent: Candidate) -> float:
        kind = _kind_of(site.name)
        return _RESHAPING[kind] / sum(_kind_of(other.name) == kind for other in parent.sites)

    def crossed(self, first: Candidate, second: Candidate, rng: random.Random) -> Candidate | None:
        """Takes each choice on which they differ from either."""
        parents = (first.wishes, second.wishes)
        sources = {label: rng.choice(parents) for label in sorted({*parents[0], *parents[1]})}
        return self.fitted({label: own[label] for label, own in sources.items() if label in own})


def _another(question: Question, value: Option, rng: random.Random) -> Option:
    """More often than not, one of the next two values on either side."""
    others = [option for option in question.usual if option != value]
    if isinstance(value, int) and rng.random() < 0.6:
        below = sum(isinstance(option, int) and option < value for option in others)
        others = others[max(0, below - 2) : below + 2]
    return rng.choice(others)
