"""One call, from the caller's arrays to dense buffers that do not overlap, and back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from numpy import may_share_memory, ndarray

from tilewright.errors import ArgumentError
from tilewright.ir import Function
from tilewright.lazy import Array
from tilewright.runtime import arrays, conversion, destinations, direct, gradients
from tilewright.runtime.destinations import Destination, check_writable
from tilewright.runtime.memory import dense_copy, is_dense, may_repeat_elements, overlap
from tilewright.runtime.signature import MOST_CACHED_SHAPES, Signature, Sizes

Engine: TypeAlias = Callable[[list[Array], tuple[int, ...]], None]
"""Takes a dense buffer for each unbound parameter and each result, and the open dimensions."""

_MAX_RECENT_PLANS = 8


class CachedCall(NamedTuple):
    """One on dense tensors, whose shapes and dtypes were accepted."""

    repeat: arrays.Repeat
    run: Callable[..., Any]
    """Takes the address of each argument and result, and checks only alignment and overlap."""


class Runnable:
    """A program that can be called on arrays, from any number of threads."""

    recipe: Callable[[Function, Mapping[int, Array], arrays.ArrayKind], tuple[Any, ...]] | None = (
        None
    )
    """Makes the result of `__reduce__`. The driver sets it."""

    def __init__(
        self,
        function: Function,
        engine: Engine,
        weights: Mapping[int, Array],
        kind: arrays.ArrayKind,
        donated: frozenset[int] = frozenset(),
        aliases: Mapping[int, int] | None = None,
    ) -> None:
        self._signature = signature = Signature(function, weights, donated, aliases)
        self._engine = engine
        self.kind = kind
        """That of the results, if no argument is an array."""
        self.differentiate = gradients.without_gradient(
            function, "it was unpickled with packed weights", "compile it again from its program"
        )
        """The driver replaces it."""
        self._parameters = signature.parameters
        self._returns_tuple = function.returns_tuple or len(function.body.results) != 1
        self._out_is_parameter = "out" in signature.names
        self._donated, self._aliases = signature.donated, signature.aliases
        self._entry: direct.EntryPoint | None = None
        self._direct: Callable[..., Any] = lambda plans, args, out: None
        self._plans: dict[tuple[int, ...], bytes | None] = {}
        self._recent_plans: tuple[bytes, ...] = ()
        self._cached_calls: dict[Hashable, CachedCall] = {}
        self._latest: CachedCall | None = None
        self._dense = arrays.ArrayKind.dense

    def _call_directly(self, entry: direct.EntryPoint, builtins: direct.Direct) -> None:
        """Lets plain calls go around the engine, which must do no more than run `entry`."""
        if not self._out_is_parameter:
            self._entry = entry
            self._direct, self._at_addresses = builtins

    def __call__(self, /, *args: Any, out: Any = None, **keywords: Any) -> Any:
        """The result, or a tuple of them, as the kind of array that the first argument is.

        `out` takes an array for each result. If a parameter is named `out`, write `out_`.
        """
        if not keywords and (result := self._direct(self._recent_plans, args, out)) is not None:
            return result
        compiler: Any = sys.modules.get("torch.compiler")  # another thread may be importing it
        if getattr(compiler, "is_dynamo_compiling", bool)():
            # Dynamo would trace our work on addresses as if it were the user's program.
            return compiler.disable(Runnable.__call__)(self, *args, out=out, **keywords)
        latest = self._latest if out is None and not keywords else None
        if latest and (made := latest.repeat(args) or self._repeat_earlier(args)):
            return tuple(made) if self._returns_tuple else made[0]
        if self._out_is_parameter:
            if out is not None:
                keywords["out"] = out
            out = keywords.pop("out_", None)
        if keywords or len(args) != len(self._parameters):
            args = self._signature.in_order(args, keywords)

        outs = None if out is None else tuple(out) if isinstance(out, tuple | list) else (out,)
        if gradients.is_tracked(self._signature.function, args + outs if outs else args):
            run = functools.partial(self._run, args, outs)
            results: Sequence[Any] = gradients.tracked(
                run, self.differentiate, args, self._donated, outs or ()
            )
        else:
            results = self._run(args, outs)
        return tuple(results) if self._returns_tuple else results[0]

    def cached_call(self, args: Sequence[Any]) -> CachedCall | None:
        """That of tensors with these shapes and dtypes, if it has had such."""
        found = self._dense(args) if self._dense else None
        return self._cached_calls.get(found[0]) if found else None

    def _repeat_earlier(self, args: Sequence[Any]) -> list[Any] | None:
        found = self._dense(args) if self._dense else None
        cached = found and self._cached_calls.get(found[0])
        if not (found and cached) or gradients.is_tracked(self._signature.function, args):
            return None
        self._latest = cached
        return cached.repeat(args, found[1])

    def _run(self, args: tuple[Any, ...], outs: tuple[Any, ...] | None) -> Sequence[Any]:
        """Takes a value for each parameter, and gives each result."""
        kind = None
        views: list[Array] = []
        for value in args:
            if type(value) is ndarray:
                kind = kind or arrays.NUMPY
            else:
                value, own = self._parameters[len(views)].view(value)
                kind = kind or (own if value.ndim or own is not arrays.NUMPY else None)
            views.append(value)
        kind = kind or self.kind
        sizes = self._signature.sizes(views)
        if plan := self._plan_for(sizes, views):
            if kind.dense and outs is None:
                self._cache_call(args, plan, sizes, kind)
            if (results := self._run_directly(plan, args, views, outs, sizes, kind)) is not None:
                return results
        buffers = [view if is_dense(view) else dense_copy(view) for view in views]
        return self._run_through_copies(args, views, buffers, outs, sizes, kind)

    def synchronize(self) -> None:
        """Waits until its calls have finished, and raises any check that they deferred."""

    def __reduce__(self) -> tuple[Any, ...]:
        assert self.recipe, "the driver gives one to each function that it hands out"
        return self.recipe(self._signature.function, self._signature.weights, self.kind)

    def __deepcopy__(self, memo: object = None) -> Self:
        """Nothing can change it, so like any function it is its own copy."""
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self._signature}>"

    def _plan_for(self, sizes: Sizes, views: Sequence[Array]) -> bytes | None:
        """The plan of a direct call at these sizes, if there is one. Later calls try it first."""
        if sizes.dims not in self._plans:
            if len(self._plans) >= MOST_CACHED_SHAPES:
                self._plans.clear()
                self._cached_calls.clear()
            self._plans[sizes.dims] = self._plan(sizes, views)
        plan = self._plans.get(sizes.dims)
        if plan and plan not in self._recent_plans:
            self._recent_plans = (plan, *self._recent_plans[: _MAX_RECENT_PLANS - 1])
        return plan

    def _cache_call(
        self, args: Sequence[Any], plan: bytes, sizes: Sizes, kind: arrays.ArrayKind
    ) -> None:
        found = kind.dense(args) if args and kind.dense else None
        if found and found[0] not in self._cached_calls:
            makers = [
                self._aliases[at] if at in self._aliases else kind.allocator(*result)
                for at, result in enumerate(sizes.results)
            ]
            run = functools.partial(self._at_addresses, plan)
            written = [(slot, f"donated {self._parameters[slot].label}") for slot in self._donated]
            self._latest = cached = CachedCall(kind.repeater(args, run, makers, written), run)
            self._cached_calls[found[0]], self._dense = cached, kind.dense

    def _plan(self, sizes: Sizes, views: Sequence[Array]) -> bytes | None:
        shapes = ((views[slot].shape, sizes.results[at][0]) for at, slot in self._aliases.items())
        if self._entry is None or any(own != other for own, other in shapes):
            return None
        arguments = [
            direct.ArraySpec(view.shape, p.type.dtype.numpy, slot in self._donated)
            for slot, (p, view) in enumerate(zip(self._parameters, views, strict=True))
        ]
        results = [
            direct.ArraySpec(shape, dtype, True, self._aliases.get(at, -1))
            for at, (shape, dtype) in enumerate(sizes.results)
        ]
        return self._entry.plan(sizes.dims, arguments, results, self._returns_tuple)

    def _run_directly(
        self,
        plan: bytes,
        args: Sequence[Any],
        views: Sequence[Array],
        outs: tuple[Any, ...] | None,
        sizes: Sizes,
        kind: arrays.ArrayKind,
    ) -> list[Any] | None:
        """A direct call on the views of any arrays. None if the plan does not fit them."""
        given = (None,) * len(sizes.results) if outs is None else outs
        if len(given) != len(sizes.results):
            return None
        try:
            targets = [None if x is None else _written(x) for x in given]
            for slot in self._donated:
                _written(args[slot], views[slot])
        except ArgumentError:  # the general path raises it with a label
            return None
        for at, target in enumerate(targets) if kind.dense else ():
            if target is None and at not in self._aliases:
                targets[at] = kind.empty(*sizes.results[at])
        result = self._direct((plan,), tuple(views), tuple(targets))
        if result is None:
            return None
        results = [*result] if self._returns_tuple else [result]
        for at, own in enumerate(given):
            if at in self._aliases:
                own = args[self._aliases[at]]
            results[at] = kind.wrap(results[at]) if own is None else own
        return results

    def _run_through_copies(
        self,
        args: Sequence[Any],
        views: Sequence[Array],
        buffers: list[Array],
        out: tuple[Any, ...] | None,
        sizes: Sizes,
        kind: arrays.ArrayKind,
    ) -> list[Any]:
        """Any call. It writes the caller's memory through a copy where it must."""
        donors = {
            slot: _destination(args[slot], f"donated {self._parameters[slot].label}", views[slot])
            for slot in self._donated
        }
        given = () if out is None else self._signature.outs(out)
        outs = {at: _destination(value, label) for at, value, label in given}
        outs = destinations.of_results(self._signature, sizes, outs, donors, overlap)
        for slot in donors:
            for other, buffer in enumerate(buffers):
                if other not in donors and overlap(buffers[slot], buffer):
                    buffers[other] = dense_copy(buffer)

        results = []
        for at, (shape, dtype) in enumerate(sizes.results):
            if at in self._aliases:
                results.append(ndarray(shape, dtype, buffers[self._aliases[at]]))
            elif at in outs and _is_free(outs[at].view, buffers):
                results.append(outs[at].view)
            else:
                results.append(kind.empty(shape, dtype))
        self._engine(buffers + results, sizes.dims)

        for slot in self._aliases.values():
            if buffers[slot] is not views[slot]:
                views[slot][...] = buffers[slot]
        for at, target in outs.items():
            is_donor = at in self._aliases and target is donors[self._aliases[at]]
            if target.view is not results[at] and not is_donor:
                target.view[...] = results[at]
        return [outs[at].value if at in outs else kind.wrap(x) for at, x in enumerate(results)]


def _is_free(array: Array, buffers: Sequence[Array]) -> bool:
    """Whether the array is dense, and clear of these dense buffers."""
    return is_dense(array) and not any(may_share_memory(array, buffer) for buffer in buffers)


def _written(value: Any, view: Array | None = None) -> Array:
    return value if type(value) is ndarray else _destination(value, "", view).view


def _destination(value: Any, label: str, view: Array | None = None) -> Destination[Array]:
    own_view, kind = conversion.view_of(value, label)
    view = own_view if view is None else view
    is_writable = view.flags.writeable and (kind is not arrays.NUMPY or isinstance(value, ndarray))
    check_writable(label, is_writable=is_writable, repeats_elements=may_repeat_elements(view))
    kind.before_write(value, label)
    return Destination(value, view, label)
