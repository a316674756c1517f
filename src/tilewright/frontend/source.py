"""A function's text and the Python names that it can see, kept as they were at its decoration."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import linecache
import operator
import re
import sys
import typing
import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any

from tilewright.errors import ProgramError, Span
from tilewright.frontend import layouts
from tilewright.frontend.context import suspended
from tilewright.frontend.jumps import without_jumps
from tilewright.frontend.liveness import VariableLiveness
from tilewright.frontend.locate import located


class Definition:
    """Nothing is parsed until the function is traced, so one bad function spoils no other."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.name = function.__name__
        self.file = function.__code__.co_filename
        self.lines = _source_lines(function)
        self.annotations = dict(function.__annotations__)
        wanted = set(_names_in(function.__code__))
        for annotation in self.annotations.values():
            wanted.update(re.findall(r"\w+", annotation) if isinstance(annotation, str) else ())
        self._cells = dict(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        )
        self._closure = self._filled_cells()
        self._globals = _only(function.__globals__, wanted)
        self._enclosing = [_only(frame.f_locals, wanted) for frame in _enclosing_frames(function)]

    def _filled_cells(self) -> dict[str, Any]:
        filled = {}
        for name, cell in self._cells.items():
            with contextlib.suppress(ValueError):
                filled[name] = cell.cell_contents
        return filled

    def body_names(self) -> ChainMap[str, Any]:
        """A name that had no value at decoration, such as a later function, is looked up late."""
        late = self.function.__globals__
        return ChainMap(
            self._closure, self._filled_cells(), self._globals, late, *self._enclosing, _BUILTINS
        )

    def annotation(self, name: str) -> Any:
        """The annotation of a parameter or of `return`; None if there is none."""
        value = self.annotations.get(name)
        for _ in range(2):  # a quoted annotation is quoted again under postponed evaluation
            if isinstance(value, str):
                names = ChainMap(*self._enclosing, self.body_names())
                value = _evaluate(value.strip(), _only(names, re.findall(r"\w+", value)))
        return value

    def checked_annotation(self, name: str) -> Any:
        try:
            with suspended():
                return self.annotation(name)
        except Exception as error:
            raise located(error, self.span_of(name))  # noqa: B904

    @functools.cached_property
    def parameter_types(self) -> dict[str, Any]:
        return {name: self.checked_annotation(name) for name in self.signature.parameters}

    @functools.cached_property
    def return_type(self) -> Any:
        return self.checked_annotation("return")

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function, follow_wrapped=False)

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        code = self.function.__code__
        tree = _definitions(ByIdentity(self.lines)).get((code.co_name, code.co_firstlineno))
        if tree is None:
            raise ProgramError(
                f"the source of `{self.name}` cannot be found",
                span=Span(self.file, code.co_firstlineno),
                help="define it with `def` in a file or a notebook cell; a function that is "
                "typed at the plain Python prompt or made by `exec` leaves no source",
            )
        return tree

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        return without_jumps(self.tree.body)

    @functools.cached_property
    def liveness(self) -> VariableLiveness:
        return VariableLiveness(self.body)

    def span_of(self, name: str) -> Span:
        """The place of a parameter, or of the annotation of `return`."""
        return self.span(self._parameter_nodes.get(name) or self.tree.returns or self.tree)

    @functools.cached_property
    def _parameter_nodes(self) -> dict[str, ast.arg]:
        args = self.tree.args
        return {node.arg: node for node in (*args.posonlyargs, *args.args, *args.kwonlyargs)}

    def span(self, node: ast.expr | ast.stmt | ast.arg) -> Span:
        text = self.lines[node.lineno - 1].rstrip("\r\n")
        start = node.col_offset
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        if not text.isascii():  # the parser counts bytes
            start, end = (len(text.encode()[:at].decode(errors="ignore")) for at in (start, end))
        return Span(self.file, node.lineno, start, len(text) if end is None else end, text)


_BUILTINS = vars(builtins)


def spelt_out(annotation: Any) -> Any:
    """`tuple[A, B]` as `(A, B)`, and a sequence of no stated length as `...`."""
    origin, items = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None:
        is_listed = isinstance(annotation, tuple | list)
        return tuple(map(spelt_out, annotation)) if is_listed else annotation
    return spelt_out(items) if origin is tuple and not any(x is ... for x in items) else ...


def _evaluate(text: str, names: dict[str, Any]) -> Any:
    if "{" not in text and "|" not in text:
        return eval(text, names)
    tree = ast.fix_missing_locations(_LayoutSugar().visit(ast.parse(text, mode="eval")))
    return eval(compile(tree, "<string>", "eval"), names | {"__operate__": _operate})


_SUGARED = {"MatMult": operator.matmul, "Add": operator.add, "BitOr": operator.or_}


def _operate(op: str, left: Any, right: Any) -> Any:
    return _SUGARED[op](layouts.sugar(getattr(ast, op)(), left, right), right)


class _LayoutSugar(ast.NodeTransformer):
    """Lets a tuple in an annotation have the operators that it has in a body."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if (op := type(node.op).__name__) not in _SUGARED:
            return node
        function = ast.Name("__operate__", ast.Load())
        return ast.Call(function, [ast.Constant(op), node.left, node.right], [])


def _only(names: Mapping[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    return {name: names[name] for name in wanted if name in names}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _enclosing_frames(function: FunctionType) -> Iterator[FrameType]:
    """The running class bodies and functions whose text holds `function`, innermost first."""
    code = function.__code__
    frame: FrameType | None = sys._getframe()
    while frame is not None and "." in code.co_qualname:
        if _holds(frame.f_code, code):
            yield frame
            code = frame.f_code
        frame = frame.f_back


def _holds(outer: CodeType, code: CodeType) -> bool:
    return (
        outer.co_filename == code.co_filename
        and outer.co_firstlineno <= code.co_firstlineno
        and code.co_qualname.startswith(f"{outer.co_qualname}.")
    )


class ByIdentity:
    """A key that keeps its object alive, so that no other can take its `id`."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.thing is self.thing


def _source_lines(function: FunctionType) -> list[str]:
    file = function.__code__.co_filename
    linecache.checkcache(file)
    if lines := linecache.getlines(file, function.__globals__):
        return lines
    try:
        return inspect.findsource(function)[0]
    except (OSError, TypeError):
        return []


def function_lines(lines: list[str]) -> list[range]:
    """The line numbers of each function in a file's text, from its first decorator."""
    found = _definitions(ByIdentity(lines)).items()
    return [range(first, (node.end_lineno or first) + 1) for (_, first), node in found]


@functools.lru_cache(maxsize=16)
def _definitions(lines: ByIdentity) -> dict[tuple[str, int], ast.FunctionDef]:
    """The functions of a file by name and first line, which is that of the first decorator."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran the file
            pending: list[ast.AST] = [ast.parse("".join(lines.thing))]
    except (SyntaxError, ValueError):
        return {}
    found = {}
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found[node.name, first] = node
        pending += (
            child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)
        )
    return found
