"""Traces a plain method: Python runs it, and each call of a @func in it becomes a node."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from tilewright.errors import ProgramError
from tilewright.frontend.context import suspended
from tilewright.frontend.dims import EntryDims
from tilewright.frontend.inputs import SLICED, Inferred, LengthNeeded, Lengths, Path, Untyped
from tilewright.frontend.instances import Instance
from tilewright.frontend.programs import Method, Module, ModuleList
from tilewright.frontend.source import spelt_out
from tilewright.frontend.values import Tracer, unwrap
from tilewright.ir import Function, Value, trees
from tilewright.ops.specs import TensorSpec

Traces: TypeAlias = tuple[Function, EntryDims]
Attempt: TypeAlias = Callable[[Method, Lengths], Traces]

_SHORT = 17
"""Lengths below this are tried, after those of the module's lists of children."""
_MAX_RUNS = 400


class Run(NamedTuple):
    arguments: dict[str, Any]
    """Trees, with a `Value` for each tensor and None for what the method does not use."""
    returned: Any
    weights: frozenset[Value]
    """The arguments that are annotated as weights."""


def inferring(method: Method, attempt: Attempt) -> Traces:
    """Repeats a trace of the method until the lengths of its arguments are settled."""
    try:
        return _Search(method, attempt).solve({})
    except Untyped:
        method = method.typed(**_example_inputs(method) | dict(method.inputs))
    try:
        return _Search(method, attempt).solve({})
    except Untyped as refusal:
        try:
            return _Search(method, attempt, takes_slices=True).solve({})
        except ProgramError as error:
            if not isinstance(error, Untyped):
                refusal.notes.append(f"if it is a sequence: {error.message}")
            raise refusal from None


class _Search:
    def __init__(self, method: Method, attempt: Attempt, *, takes_slices: bool = False) -> None:
        assert method.module
        self.method, self.attempt, self.takes_slices = method, attempt, takes_slices
        self.candidates = dict.fromkeys([*sorted(_list_lengths(method.module)), *range(_SHORT)])
        self.runs = 0
        self.farthest: tuple[int, ProgramError] | None = None
        """The failure that came latest, which is most likely the program's own."""

    def solve(self, known: Mapping[Path, int]) -> Traces:
        lengths = Lengths(known, self.takes_slices)
        self.runs += 1
        try:
            return self.attempt(self.method, lengths)
        except LengthNeeded as need:
            pattern, refusal = need.pattern, need.refusal
        except ProgramError as error:
            if isinstance(error.__cause__, ValueError | IndexError) and lengths.overdrawn():
                return self.solve({**known, **lengths.overdrawn()})
            if lengths.progress > (self.farthest[0] if self.farthest else -1):
                self.farthest = lengths.progress, error
            raise
        return self._try_lengths(known, pattern, refusal)

    def _try_lengths(self, known: Mapping[Path, int], pattern: Path, refusal: Untyped) -> Traces:
        """Accepts the first length with which the method runs, and would not use one item more.
        A slice can leave items out, so for a sliced sequence one item more must fail."""
        has_run = False
        for length in self.candidates:
            if found := self._if_it_runs({**known, pattern: length}):
                has_run = True
                longer = self._if_it_runs({**known, pattern: length + 1})
                if longer is None or (
                    len(longer[0].params) == len(found[0].params) and pattern[-1:] != SLICED
                ):
                    return found
            if self.runs > _MAX_RUNS:
                raise refusal
        raise refusal if has_run or not self.farthest else self.farthest[1]

    def _if_it_runs(self, known: Mapping[Path, int]) -> Traces | None:
        try:
            return self.solve(known)
        except Untyped:
            raise
        except ProgramError:
            return None


def _example_inputs(method: Method) -> dict[str, Any]:
    """How arguments nest, from the methods with which a language model prepares its first step.
    They go by the names that `forward` has for them, and their types still come from use."""
    module = method.module
    if not (module and "init_caches" in module.methods):
        return {}
    try:
        torch = importlib.import_module("torch")
        bound = {"caches": module.init_caches(device="cpu")}
        if "prepare_inputs_for_generation" in module.methods:
            tokens = torch.zeros(1, dtype=torch.int64)
            example = module.prepare_inputs_for_generation(tokens, 0, bound["caches"], device="cpu")
            bound = module.forward.definition.signature.bind(module, *example).arguments
    except Exception:  # they are only a hint, and the user is asked for annotations without it
        return {}
    names = list(method.definition.signature.parameters)[1:]
    own = {name: bound[name] for name in names if name in bound}
    return dict(trees.map_leaves(lambda leaf: ... if torch.is_tensor(leaf) else leaf, own))


def _list_lengths(module: Module) -> set[int]:
    """The lengths of its lists of children; if it has none, of its children's."""
    children = module.children.values()
    own = {len(child) for child in children if isinstance(child, ModuleList)}
    return own or {
        n for child in children if isinstance(child, Module) for n in _list_lengths(child)
    }


def run(method: Method, lengths: Lengths) -> Run:
    assert method.module
    definition = method.definition
    weights: set[Value] = set()

    def made(path: Path, type: Any) -> Any:
        type = spelt_out(type)
        if isinstance(type, TensorSpec):
            value = Value(unwrap(type).type, ".".join(map(str, path)))
            weights.update([value] * type.is_const)
            return Tracer(value)
        if isinstance(type, Mapping):
            return {key: made((*path, key), item) for key, item in type.items()}
        if isinstance(type, tuple):
            return tuple(made((*path, at), item) for at, item in enumerate(type))
        return Inferred(path, lengths) if type is ... else type

    args, keywords, every = [], {}, {}
    for name, param in list(definition.signature.parameters.items())[1:]:
        if param.kind in (param.VAR_POSITIONAL, param.VAR_KEYWORD):
            continue
        with suspended():
            type = _type_of(method, name)
        every[name] = made((name,), type)
        if param.kind is param.KEYWORD_ONLY:
            keywords[name] = every[name]
        else:
            args.append(every[name])
    returned = method.run(Instance(method.module, in_method=True), *args, **keywords)
    arguments = {
        name: trees.map_leaves(_parts, tree)
        for name, tree in every.items()
        if any(isinstance(leaf, Tracer) for leaf in trees.leaves(tree))
    }
    return Run(arguments, returned, frozenset(weights))


def _type_of(method: Method, name: str) -> Any:
    """A tree of tensor types and constants, with `...` for what is to be inferred."""
    if name in method.inputs:
        return method.inputs[name]
    definition = method.definition
    try:
        annotation = spelt_out(definition.annotation(name))
    except NameError:  # a name that only a type checker imports
        annotation = None
    if any(isinstance(leaf, TensorSpec) for leaf in trees.leaves(annotation)):
        return annotation
    param = definition.signature.parameters[name]
    return ... if param.default is param.empty else param.default


def _parts(leaf: Any) -> Any:
    if isinstance(leaf, Inferred):
        return leaf.parts()
    return leaf.value if isinstance(leaf, Tracer) else None
