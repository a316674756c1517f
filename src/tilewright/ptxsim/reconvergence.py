"""The order in which the parts of a diverged warp run, so that they reconverge early.

The text of a kernel may put a rare branch after the `ret`, or a loop's exit before its body. Ranks
are a topological order instead, in which each loop is contiguous and precedes all that follows it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence


def ranks(size: int, jumps: Mapping[int, Sequence[int]]) -> list[int]:
    """A rank for each instruction. `jumps` has the successors of those that do not just go on."""
    starts = sorted(
        {0, *(pc + 1 for pc in jumps), *(pc for after in jumps.values() for pc in after), size}
    )
    ends = dict(itertools.pairwise(starts))
    successors = {start: jumps.get(end - 1, [end]) for start, end in ends.items()}
    result, rank = [0] * size, 0
    for start in _ordered(list(ends), successors):
        length = ends[start] - start
        result[start : ends[start]] = range(rank, rank + length)
        rank += length
    return result


def _ordered(blocks: list[int], successors: Mapping[int, Sequence[int]]) -> Iterator[int]:
    for head, *body in _components(blocks, successors):
        yield head
        if body:
            yield from _ordered(body, successors)


def _components(blocks: list[int], successors: Mapping[int, Sequence[int]]) -> list[list[int]]:
    """The strongly connected components in topological order, each led by its entry (Tarjan)."""
    unseen = set(blocks)
    lowest: dict[int, int] = {}  # for each block on the stack, the lowest position that it reaches
    stack: list[int] = []
    found = []

    def enter(block: int) -> tuple[int, int, Iterator[int]]:
        unseen.remove(block)
        lowest[block] = len(stack)
        stack.append(block)
        return block, lowest[block], iter(successors[block])

    for root in blocks:
        walk = [enter(root)] if root in unseen else []
        while walk:
            block, position, following = walk[-1]
            after = next(following, None)
            if after is not None and after in unseen:
                walk.append(enter(after))
            elif after is not None:
                lowest[block] = min(lowest[block], lowest.get(after, position))
            elif walk.pop() and lowest[block] < position:
                lowest[walk[-1][0]] = min(lowest[walk[-1][0]], lowest[block])
            else:
                found.append(stack[position:])
                del stack[position:]
                for member in found[-1]:
                    del lowest[member]
    return found[::-1]
