"""A program that is another one, transformed."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.errors import InternalError, ProgramError
from tilewright.frontend import calls
from tilewright.frontend.backward import with_checks
from tilewright.frontend.context import current
from tilewright.frontend.dims import EntryDims
from tilewright.frontend.imported import Imported
from tilewright.frontend.programs import Func, Method
from tilewright.frontend.values import Tracer, unwrap
from tilewright.ir import CALL, Function, Value
from tilewright.lazy import Array
from tilewright.ops import blocks, views
from tilewright.ops.specs import TensorSpec, describe


class Derived(Imported):
    @abstractmethod
    def derive(self, function: Function) -> Function:
        """Its IR, from that of `original`. It takes the same parameters first."""

    def build(self, dims: EntryDims) -> Function:
        raise InternalError("`trace` derives it from its original")

    @property
    def constants(self) -> Mapping[str, Array]:  # type: ignore[override]
        return self.original.constants if isinstance(self.original, Imported) else {}

    @property
    def files(self) -> Sequence[Path]:  # type: ignore[override]
        return self.original.files if isinstance(self.original, Imported) else ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """In a @func, it takes the arguments of its original, and then its own."""
        b, steps = current(f"`{self.name}`").builder, [self]
        while isinstance(root := steps[0].original, Derived):
            steps.insert(0, root)
        if not isinstance(root, Func) or isinstance(root, Method):
            raise ProgramError(
                f"`{self.name}` cannot be called in a @func, since it is not made from one",
                help=f"run it from Python, with `tilewright.compile({self.name})(...)`",
            )
        names = root.definition.signature.parameters
        root(*args[: len(names)], **{name: kwargs.pop(name) for name in names if name in kwargs})
        call = b.scope.nodes.pop()
        if any(x.type.varies for x in (*call.operands, *call.results)):
            raise ProgramError(
                f"`{self.name}` cannot be called on values that differ from unit to unit",
                help="call it outside the mesh, on a function that opens the mesh itself",
            )
        function = with_checks(call.attrs["callee"])
        for step in steps:
            function = step.derive(function)
        added = function.body.params[len(call.operands) :]
        given = [*args[len(names) :], *(kwargs.pop(x.name) for x in added if x.name in kwargs)]
        if kwargs or len(given) != len(added):
            raise ProgramError(
                f"wrong arguments for `{self.name}`",
                help=f"call it as `{self.name}({', '.join([*names, *(x.name for x in added)])})`",
            )
        operands = [*call.operands, *map(self._fitted, given, added)]
        types = [x.type for x in function.body.results]
        node = b.append(CALL, operands, {"callee": function}, types)
        results = [*map(Tracer, node.results)]
        if function.interface:
            return function.interface.nest(results)
        return tuple(results) if function.returns_tuple else results[0]

    def _fitted(self, given: Any, param: Value) -> Value:
        b, what = current().builder, f"argument `{param.name}` of `{self.name}`"
        spec = TensorSpec(param.type.shape, param.type.dtype)
        x = blocks.settle(b, unwrap(calls.as_tensor(given, spec, what)))
        if (x.type.dtype, x.type.extents) != (spec.dtype, param.type.extents) or x.type.varies:
            raise ProgramError(
                f"{what} must be {describe(param)}, not {describe(x)}",
                help="give it the dtype and the shape of its result",
            )
        return views.window(b, x, param.type)
