"""Before they exchange data, the ranks make sure that they are about to do the same thing."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping

import torch

from tilewright.ranks.failures import Disagreement, describe
from tilewright.ranks.group import Group, Message


class Claim:
    """What one rank is about to do, as facts that must read the same on all; or its `problem`.
    Eight bytes go to each peer, and the facts themselves only if those differ."""

    def __init__(self, facts: Mapping[str, str], problem: BaseException | None = None) -> None:
        self._facts = dict(facts)
        self._problem = problem and describe(problem)
        hashed = hashlib.sha256(json.dumps(self._facts).encode()).digest()
        self._word = 0 if problem else int.from_bytes(hashed[:7]) + 1
        self._sent = torch.tensor([self._word], device="cpu")
        self._heard: dict[int, torch.Tensor] = {}

    def announce(self, group: Group) -> Callable[[], None]:
        """Gives a function that waits for the other ranks' claims, and raises if one differs."""
        heard = self._heard = self._heard or {peer: self._sent.clone() for peer in group.peers}
        sends = [Message(peer, self._sent) for peer in heard]
        works = group.post(sends, [Message(*each) for each in heard.items()])

        def confirm() -> None:
            group.wait(works)
            if not self._word or any(word.item() != self._word for word in heard.values()):
                self._explain(group)

        return confirm

    def _explain(self, group: Group) -> None:
        """A rank that has a problem of its own goes on to raise that, unless facts differ."""
        claims = [*map(json.loads, group.gather(json.dumps([self._facts, self._problem])))]
        notes = [f"rank {rank}: {problem}" for rank, (_, problem) in enumerate(claims) if problem]
        for key, first in claims[0][0].items():
            for rank, (facts, _) in enumerate(claims):
                if facts.get(key, first) != first:
                    raise Disagreement(
                        f"the ranks disagree: {key} is {first} on rank 0, "
                        f"and {facts[key]} on rank {rank}",
                        notes=notes,
                        help="give every rank the same program, and the same shapes and dtypes",
                    )
        if not self._problem:
            first, *others = notes or ["the ranks are at different calls"]
            raise Disagreement(
                first, notes=others, help="no rank has run this; fix it, and call again"
            )


@contextlib.contextmanager
def preparing(group: Group) -> Iterator[dict[str, str]]:
    """If its block raises, the other ranks hear of that in place of the claim that they wait for,
    with the facts that the block has noted by then."""
    facts: dict[str, str] = {}
    try:
        yield facts
    except Exception as error:
        with group.together():
            Claim(facts, error).announce(group)()
        raise
