"""A function with sizes that depend on its data, run as a chain of functions that have none.

Such a size is an open dimension, and a check with the attribute `measures` says what it equals. The
function is cut at each of those. A stage gives the size, and the tensors that later ones read.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright import sym
from tilewright.frontend.imported import Given
from tilewright.frontend.pickling import Packed
from tilewright.ir import (
    READ_INDEX,
    Builder,
    DType,
    Function,
    Node,
    Param,
    Region,
    TensorType,
    Value,
)
from tilewright.ir.control import failure
from tilewright.ir.rewrite import Rewriter
from tilewright.lazy import np
from tilewright.ops.generate import Generator, full
from tilewright.pipeline.workload import Traced
from tilewright.runtime import dims, signature
from tilewright.schedule.prune import prune
from tilewright.sym import Var


def measured_dims(function: Function) -> list[Var]:
    return [node.attrs["measures"] for node in function.body.nodes if "measures" in node.attrs]


class _Stage(NamedTuple):
    run: Any
    takes: Sequence[Value]
    gives: Sequence[Value]
    check: Node | None
    """That of the size which is its last result."""


def _cut(function: Function) -> Iterator[tuple[Region, Sequence[Value], Node | None]]:
    """Each stage, with the values of the function that its results stand for. A stage makes its own
    constants, and reads its own indices."""
    nodes, results = function.body.nodes, function.body.results
    cuts = [at for at, node in enumerate(nodes) if "measures" in node.attrs]
    is_repeated = [isinstance(node.op, Generator) or node.op is READ_INDEX for node in nodes]
    stages, needed = [], dict[Value, None]()
    for start, stop in reversed([*itertools.pairwise([-1, *cuts, len(nodes)])]):
        own, check = nodes[start + 1 : stop], nodes[stop] if stop < len(nodes) else None
        b = Builder()
        if check:
            made = (x for node in own for x in node.results if x in needed)
            results = (*made, full(b, (), check.attrs["values"][0], DType.i64))
        earlier = itertools.compress(nodes[: start + 1], is_repeated)
        region = Region((), (*earlier, *own, *b.scope.nodes), results)
        pruned = prune(replace(function, body=region)).body
        needed |= dict.fromkeys(pruned.captures)
        stages.append((replace(pruned, params=pruned.captures), results, check))
    return reversed(stages)


def _as_function(whole: Function, region: Region, sizes: Sequence[Var]) -> Function:
    """An empty tensor carries each size, since the other arguments may not determine it."""
    own = dict(zip(whole.body.params, whole.params, strict=True))
    values = (*region.params, *(Value(TensorType.whole(DType.u8, (n, 0)), "size") for n in sizes))
    params = tuple(own.get(x) or Param(f"{x.name} {at}") for at, x in enumerate(values))
    body = Rewriter().region(replace(region, params=values))
    return replace(whole, params=params, body=body, dims=(*sizes,), returns_tuple=True, warnings=())


class Staged:
    """`make(program, weights=...)` compiles or interprets a stage."""

    def __init__(self, traced: Traced, make: Callable[..., Any]) -> None:
        self._function = function = traced.function
        known = [var for var in function.dims if var not in measured_dims(function)]
        head = replace(function, body=replace(function.body, results=()), dims=tuple(known))
        self._signature = signature.Signature(head, dict.fromkeys(traced.weights))
        self._stages: list[_Stage] = []
        weights = {function.body.params[at]: x for at, x in traced.weights.items()}
        for region, gives, check in _cut(function):
            bound = {x.name: weights[x] for x in region.params if x in weights}
            run = make(Given(_as_function(function, region, known)), weights=bound)
            takes = [x for x in region.params if x not in weights]
            self._stages.append(_Stage(run, takes, gives, check))
            known += [check.attrs["measures"]] if check else []

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        results, _ = self._run(self._stages, self._signature.in_order(args, keywords))
        return results if self._function.returns_tuple else results[0]

    def sizes(self, arguments: Mapping[str, Any]) -> dict[str, int]:
        """Of each dimension, in a call with these."""
        _, sizes = self._run(self._stages[:-1], self._signature.in_order((), arguments))
        return {var.name: size for var, size in sizes.items()}

    def _run(self, stages: Sequence[_Stage], args: Sequence[Any]) -> tuple[Any, dict[Var, int]]:
        pairs = [*zip(self._signature.parameters, args, strict=True)]
        found = dims.solve([y for p, x in pairs for y in signature.sized_axes(p, (*np.shape(x),))])
        signature.require_dims(self._signature.function, found)
        sizes = {var: found[var] for var in self._signature.function.dims}
        held = {self._function.body.params[p.position]: x for p, x in pairs}
        for run, takes, gives, check in stages:
            carriers = (np.empty((size, 0), np.uint8) for size in sizes.values())
            results = run(*map(held.__getitem__, takes), *carriers)
            held.update(zip(gives, results, strict=True))
            if check:
                var, size = check.attrs["measures"], int(results[-1])
                sizes[var] = size
                if not 0 <= size <= sym.upper_bound(var):
                    raise failure(check, [size])
        return results, sizes

    def __getstate__(self) -> Packed:
        return Packed(vars(self))

    def __repr__(self) -> str:
        return f"<{self._function.name}, in {len(self._stages)} stages>"
