"""Runs the statements of a @func."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.errors import ProgramError
from tilewright.frontend import accumulation, branches, chains, liveness
from tilewright.frontend.expressions import Evaluator
from tilewright.frontend.locate import located
from tilewright.frontend.mesh import Mesh, OpenMesh, view_of
from tilewright.frontend.slots import Unbound
from tilewright.frontend.texts import Text, require_showing
from tilewright.frontend.unsupported import refuse
from tilewright.frontend.values import Operators, Tracer, unwrap_index
from tilewright.ir import MESH, Value, trees
from tilewright.layout import MeshAxis
from tilewright.ops import blocks
from tilewright.ops.slicing import has_tensors
from tilewright.ops.specs import describe
from tilewright.sym import Int


class Returned(NamedTuple):
    value: Any
    statement: ast.stmt


class _Picked(NamedTuple):
    """Follows the arm that a known size has picked, with the variables as they were before it."""

    before: dict[str, Any]


_Statement: TypeAlias = "ast.stmt | _Picked | chains.Cases"


class Statements(Evaluator):
    """All but the loops, which `iteration.Executor` adds."""

    adders: Mapping[str, frozenset[MeshAxis]] = {}
    """By variable, the axes of the open meshes that only add to it."""

    def run(self) -> Returned:
        tree, body = self.definition.tree, self.definition.body
        if self.function.mesh is None:
            outcome = self.block(body)
        else:
            outcome = self._in_mesh(self.function.mesh, lambda _: self.block(body), (), body)
        if outcome is None or outcome.value is None:
            raise ProgramError(
                f"`{self.function.name}` returns nothing",
                span=self.definition.span(outcome.statement if outcome else tree),
                help="a @func is pure: end it with `return` and the tensors that it computes",
            )
        return outcome

    def block(self, statements: Iterable[_Statement]) -> Returned | None:
        pending = deque(statements)
        while pending:
            statement = pending.popleft()
            if isinstance(statement, _Picked):
                assigned = {
                    name: branches.as_computed(self.variables[name])
                    for name, old in statement.before.items()
                    if self.variables.get(name) is not old
                }
                self._leave([self.variables], assigned)
                continue
            if isinstance(statement, chains.Cases):
                if outcome := self._branch(statement.chain, *statement.halves(), pending):
                    return outcome
                continue
            try:
                if isinstance(statement, ast.If):
                    outcome = self._if(statement, pending)
                else:
                    outcome = getattr(self, f"_{type(statement).__name__}_", refuse)(statement)
            except Exception as error:
                raise located(error, self.definition.span(statement))  # noqa: B904
            if outcome is not None:
                return outcome
        return None

    def _Pass_(self, node: ast.Pass) -> None:
        pass

    def _Return_(self, node: ast.Return) -> Returned:
        return Returned(node.value and self.evaluate(node.value), node)

    def _Assign_(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign_(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))

    def _AugAssign_(self, node: ast.AugAssign) -> None:
        target, owner, index = node.target, accumulation.added_to(node), ()
        if isinstance(target, ast.Subscript):
            whole, index = self.evaluate(target.value), self.evaluate(target.slice)
            scatters = owner and isinstance(whole, Tracer) and has_tensors(unwrap_index(index))
            old = None if scatters else self.item(target, whole, index)
        else:
            whole = old = self.evaluate(target)
        change = self.evaluate(node.value)
        axes = self.adders.get(getattr(owner, "id", ""), frozenset())
        if (
            owner
            and isinstance(whole, Tracer)
            and (
                old is None
                or accumulation.accumulates(self.b, whole.value, old.value, change, axes)
            )
        ):
            self.at(node)
            self.assign(owner, accumulation.added(whole, index, node.op, change, axes))
        else:
            self.change(target, old, self.operate(node, node.op, old, change))

    def _Expr_(self, node: ast.Expr) -> None:
        call = node.value
        if isinstance(call, ast.Constant):
            return
        name = liveness.grown_list(node)
        if name and isinstance(old := self.evaluate(name), list):
            assert isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
            grown = list(old)
            getattr(grown, call.func.attr)(*map(self.evaluate, call.args))
            self.change(name, old, grown)
        elif self.evaluate(call) is not None:
            raise ProgramError(
                "this value is computed and never used",
                help="ops return new tensors and change none: assign the result, as in "
                "`y = tf.insert_slice(y, ...)`, or `return` it",
            )

    def _Assert_(self, node: ast.Assert) -> None:
        _, holds = self.condition(node.test)
        if holds != 1:
            text = self.evaluate(node.msg) if node.msg else ast.unparse(node.test)
            message = f"assertion failed: {text!s}".replace("{", "{{").replace("}", "}}")
            remedy = "pass arguments for which it holds"
            self.at(node)
            if isinstance(text, Text) and isinstance(node.msg, ast.JoinedStr):
                require_showing(holds, text, remedy)
            self.b.require(holds, message, help=remedy)

    def _if(self, node: ast.If, pending: deque[_Statement]) -> Returned | None:
        test, holds = self.condition(node.test)
        if isinstance(holds, int):
            if isinstance(test, Operators):
                assigned = self.definition.liveness.assigned(node)
                pending.appendleft(_Picked({name: self.variables.get(name) for name in assigned}))
            pending.extendleft(reversed(node.body if holds else node.orelse))
            return None
        links, taken = chains.links(node, pending)
        if not chains.is_long(self.context, len(links)):
            return self._branch(node, holds, [node.body, node.orelse], pending)
        for _ in range(taken):
            pending.popleft()
        which, possible = self.first_to_hold([link.test for link in links], holds)
        blocks = [*(link.body for link in links), links[-1].orelse]
        pending.appendleft(chains.Cases(node, which, [blocks[at] for at in possible]))
        return None

    def _branch(
        self,
        node: ast.If,
        holds: Int,
        blocks: Sequence[Sequence[_Statement]],
        pending: deque[_Statement],
    ) -> Returned | None:
        if liveness.returns(node):
            return self._returning_if(node, holds, blocks, pending)
        assigned = self.definition.liveness.assigned(node)
        leaving = self.definition.liveness.leaving(node)
        missing = Unbound(
            f"is assigned in only one branch of the `if` on line {node.lineno}",
            "assign it before the `if`, or in both branches",
        )

        ends = []

        def arm(statements: Sequence[_Statement]) -> branches.Arm:
            def trace(entering: dict[str, Any]) -> dict[str, Any]:
                after = self._apart(entering, lambda: self.block(statements))[1]
                ends.append(after)
                return {name: after.get(name, missing) for name in leaving}

            return trace

        arms = [*map(arm, blocks)]
        results = branches.branch(self.context, node, holds, arms, self._bound(leaving))
        self._leave(ends, dict.fromkeys(assigned, missing) | results)
        return None

    def _returning_if(
        self,
        node: ast.If,
        holds: Int,
        blocks: Sequence[Sequence[_Statement]],
        rest: Iterable[_Statement],
    ) -> Returned:
        """The statements that follow become part of each arm."""

        def arm(statements: Sequence[_Statement]) -> Any:
            outcome = self._apart({}, lambda: self.block([*statements, *rest]))[0]
            if outcome is None:
                raise ProgramError(
                    "one path through this `if` returns, and another reaches the end of its block",
                    help="return on every path, inside the same `with` block",
                )
            return outcome.value

        arms = (lambda: arm(blocks[0]), lambda: arm(blocks[1]))
        value = branches.select(self.context, node, None, holds, arms)
        return Returned(value, liveness.returns(node) or node)

    def _bound(self, names: Iterable[str]) -> dict[str, Any]:
        present = {name: self.variables[name] for name in names if name in self.variables}
        return {name: value for name, value in present.items() if not isinstance(value, Unbound)}

    def _apart(self, changes: dict[str, Any], run: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
        """Runs something on a copy of the variables, and gives its result and that copy."""
        outer, self.variables = self.variables, self.variables | changes
        self.aliases.carry_over(outer, self.variables)
        try:
            return run(), self.variables
        finally:
            self.variables = outer

    def _leave(self, ends: Iterable[dict[str, Any]], results: dict[str, Any]) -> None:
        """Takes the results of a block. `ends` has the variables as each way through left them."""
        self.variables = self.variables | results
        for end in ends:
            self.aliases.carry_over(end, self.variables)

    def _With_(self, node: ast.With, first: int = 0) -> Returned | None:
        if first == len(node.items):
            return self.block(node.body)
        item = node.items[first]

        def body(opened: OpenMesh) -> Returned | None:
            if item.optional_vars is not None:
                self.assign(item.optional_vars, opened)
            return self._With_(node, first + 1)

        mesh = self.evaluate(item.context_expr)
        self.at(node)
        live = self.definition.liveness
        outcome = self._in_mesh(mesh, body, live.leaving(node), node.body)
        # What nothing reads has stayed inside, and a later `if` must not carry it.
        gone = Unbound(
            f"was made inside the mesh on line {node.lineno}, and has not left it",
            "read it by name after the `with`, not through a function that was defined earlier",
        )
        for name, tree in self._bound({*live.assigned(node)} - {*live.leaving(node)}).items():
            scopes = (leaf.scope for leaf in trees.leaves(tree) if isinstance(leaf, Tracer))
            if not all(any(scope is each for each in self.b.scopes) for scope in scopes):
                self.variables[name] = gone
        return outcome

    def _in_mesh(
        self,
        mesh: Any,
        body: Callable[[OpenMesh], Returned | None],
        leaving: Sequence[str],
        statements: Sequence[ast.stmt],
    ) -> Returned | None:
        if not isinstance(mesh, Mesh | OpenMesh):
            raise ProgramError(
                f"`with` needs a mesh, not {describe(mesh)}",
                help='write `with Mesh(("cta",), layout=(8,), names=("i",)) as m:`',
            )
        b, view = self.b, view_of(mesh)
        outer, names = self.adders, accumulation.only_added_to(statements)
        self.adders = {name: frozenset(view.axes).union(outer.get(name, ())) for name in names}
        with b.region(mesh=view) as scope:
            try:
                outcome = body(OpenMesh(view))
            finally:
                self.adders = outer
            tree = self._bound(leaving) if outcome is None else outcome.value
            made = dict.fromkeys(
                leaf.value
                for leaf in trees.leaves(tree)
                if isinstance(leaf, Tracer) and leaf.scope is scope
            )
            results = [self._assembled(value) for value in made]
        b.scope.bound |= scope.bound
        types = [result.type for result in results]
        node = b.append(MESH, (), {"mesh": view}, types, [scope.close(results)])
        outside = {}
        for value, result in zip(made, node.results, strict=True):
            result.name = value.name
            outside[value] = Tracer(result)
        tree = trees.map_leaves(
            lambda leaf: outside.get(leaf.value, leaf) if isinstance(leaf, Tracer) else leaf, tree
        )
        if outcome is not None:
            return outcome._replace(value=tree)
        self._leave([self.variables], tree)
        return None

    def _assembled(self, value: Value) -> Value:
        """A value as it leaves a mesh: whole, unless its blocks are those of an outer mesh."""
        outer = self.b.scopes[-2].mesh.axes
        dims = [block.dim for block in value.type.layout.blocks if block.axis not in outer]
        return blocks.settle(self.b, value, dims)
