"""The state of a trace, which ops and operators find without being handed it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.frontend import limits
from tilewright.frontend.dims import DimVar, EntryDims
from tilewright.ir import Builder, Node, Op, Param, TensorType, Value
from tilewright.ir.builder import Scope
from tilewright.layout import Block, MeshAxis
from tilewright.layout.mesh import Axes
from tilewright.ops.reshard import RESHARD
from tilewright.ops.specs import describe
from tilewright.sym import Int, Var


@dataclass
class Tracing:
    """What all the functions of one trace share."""

    dims: EntryDims
    call: Callable[..., Any]
    """Traces a call of a @func: `calls.call`."""
    axes: Axes
    declared: dict[str, Int] = field(default_factory=dict)
    """The units of each level that the program declares."""
    used: dict[str, Int] = field(default_factory=dict)
    """The units of each level that its meshes need."""
    interleaved: set[MeshAxis] = field(default_factory=set)
    """The mesh axes along which a layout interleaves elements that are held as blocks."""
    callees: dict[Hashable, Any] = field(default_factory=dict)
    stack: list[Any] = field(default_factory=list)
    ops: int = 0
    traces: Counter[Hashable] = field(default_factory=Counter)
    """How often each definition has been traced as a callee."""


class TracingBuilder(Builder):
    """Finishes a partial sum before any op that is not linear in it, and refuses a trace that grows
    too long or too deep. `depth` is that of the function's call."""

    def __init__(self, tracing: Tracing, depth: int = 0) -> None:
        super().__init__()
        self._tracing, self._depth = tracing, depth
        self._finished: dict[Value, tuple[Scope, Value]] = {}
        limits.check_depth(depth)

    @property
    def depth(self) -> int:
        return self._depth + len(self.scopes) - 1

    def append(self, *args: Any, **kwargs: Any) -> Node:
        self._tracing.ops += 1
        limits.check_ops(self._tracing.ops)
        node = super().append(*args, **kwargs)
        for result in node.results:
            limits.check_shape(result.type.shape)
        return node

    def emit_all(self, op: Op, *operands: Value, **attrs: Any) -> tuple[Value, ...]:
        block = attrs.get("block")
        if isinstance(block, Block) and block.axis in self._tracing.interleaved:
            raise ProgramError(
                f"this depends on which elements each unit along `{block.axis}` holds, and an "
                "earlier layout interleaves them",
                help="reshape the tensor so that the split factor is an axis of its own, or split "
                "it into contiguous blocks with `N @ mesh.axis`",
            )
        partial = [at for at, x in enumerate(operands) if x.type.layout.partial]
        # An insert's result has the type of its target, partial or not.
        terms = (0,) if op.is_update or not partial else op.linear_with(partial[0], attrs)
        taken = [x if at in terms else self.finished(x) for at, x in enumerate(operands)]
        return super().emit_all(op, *taken, **attrs)

    def finished(self, x: Value) -> Value:
        """The value after the all-reduce of any partial sum, which its readers share."""
        type, earlier = x.type, self._finished.get(x)
        if not type.layout.partial:
            return x
        if earlier is None or not any(scope is earlier[0] for scope in self.scopes):
            kept = {"shape": type.shape, "splits": type.layout.splits, "storage": type.storage}
            self._finished[x] = self.scope, self.emit(RESHARD, x, **kept)
        return self._finished[x][1]

    def resume(self, scope: Scope) -> AbstractContextManager[Scope]:  # type: ignore[override]
        limits.check_depth(self.depth + 1)
        return super().resume(scope)


@dataclass
class TypeMemo:
    """The fixed point of one loop's or branch's carried types. When an enclosing loop is traced
    again it starts from here, so that the passes of nested loops add up and do not multiply."""

    slots: dict[Hashable, Any] = field(default_factory=dict)
    children: dict[Hashable, TypeMemo] = field(default_factory=dict)
    visits: Counter[Hashable] = field(default_factory=Counter)

    def child(self, site: Hashable) -> TypeMemo:
        self.visits[site] += 1
        return self.children.setdefault((site, self.visits[site]), TypeMemo())


@dataclass
class Context:
    """One function under construction."""

    tracing: Tracing
    builder: TracingBuilder
    dims: dict[str, Int] = field(default_factory=dict)
    """The dimensions that a call has bound to the extents of its arguments."""
    units: dict[str, Int] = field(default_factory=dict)
    """The units of each level that a callee's own module declares."""
    memo: TypeMemo = field(default_factory=TypeMemo)
    weights: dict[str, tuple[Param, Value]] = field(default_factory=dict)
    """The weights of the child modules that it calls, by path. They become its last parameters."""
    constant_loops: dict[Var, int] = field(default_factory=dict)
    """The trips of each open loop that could be unrolled."""

    def weight(self, param: Param, type: TensorType) -> Value:
        _, value = self.weights.setdefault(param.name, (param, Value(type, param.name)))
        if not value.type.same_elements(type):
            raise ProgramError(
                f"the weight `{param.name}` is {describe(value)} in one call, "
                f"and {describe(Value(type))} in this one",
                help="in a module, one name is one weight: rename one, or give both one type",
            )
        return value

    def resolve(self, value: Int) -> Int:
        """An expression without the program's own DimVars."""
        if isinstance(value, int):
            return value
        own = sorted((v for v in value.vars if isinstance(v, DimVar)), key=lambda var: var.key)
        bindings: dict[Var, Int] = {
            dim: self.dims[dim.name] if dim.name in self.dims else self.tracing.dims.lookup(dim)
            for dim in own
        }
        return sym.substitute(value, bindings)

    def active(self) -> AbstractContextManager[None]:
        return _activate(self)

    @contextmanager
    def remembering(self, memo: TypeMemo) -> Iterator[None]:
        """One pass over the body of the loop or branch that owns `memo`."""
        outer, self.memo = self.memo, memo
        memo.visits.clear()
        try:
            yield
        finally:
            self.memo = outer


_CURRENT: ContextVar[Context | None] = ContextVar("tilewright.context", default=None)


@contextmanager
def _activate(context: Context | None) -> Iterator[None]:
    token = _CURRENT.set(context)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def suspended() -> AbstractContextManager[None]:
    """For Python code that must see DimVars as the program declares them."""
    return _activate(None)


def is_tracing() -> bool:
    return _CURRENT.get() is not None


def current(what: str = "a traced value") -> Context:
    context = _CURRENT.get()
    if context is None:
        raise ProgramError(
            f"{what} is used outside a @func",
            help="write the computation in a @func, and run it with `tilewright.compile(f)(...)`",
        )
    return context
