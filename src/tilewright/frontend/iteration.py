"""Runs the loops of a @func: as a node where it can, and else unrolled."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from tilewright import sym
from tilewright.errors import ProgramError
from tilewright.frontend import jumps, limits, liveness, loops, operators, picks
from tilewright.frontend.ranges import LoopRange
from tilewright.frontend.slots import Unbound
from tilewright.frontend.statements import Statements
from tilewright.frontend.values import Index, Tracer, position, unwrap
from tilewright.ir import trip_count
from tilewright.ir.control import ENDLESS
from tilewright.ops.subscripts import as_index
from tilewright.sym import Int, Var

_MOST_UNROLLED = 64


class Executor(Statements):
    def _For_(self, node: ast.For) -> None:
        self._check(node)
        over = self.evaluate(node.iter)
        if isinstance(over, range):
            over = LoopRange(over.start, over.stop, over.step)
        if isinstance(over, LoopRange):
            if self._stays_a_loop(node, over):
                return
            over = over if over.is_tiled else map(position, over)
        is_open = False
        for item in list(limits.unrolled(over)):
            if (stopped := self._stopped(node)) == 1:
                break
            is_open |= stopped != 0
            self.assign(node.target, item)
            self.block(node.body)
        unknown = Unbound(
            f"depends on where the loop on line {node.lineno} breaks",
            "assign it to another variable inside the loop, which has a value before it",
        )
        if is_open:
            self.variables |= dict.fromkeys(liveness.bound_names(node.target), unknown)

    def _While_(self, node: jumps.While) -> None:
        """One with a counter runs over a range. Any other is unrolled while its test is constant,
        so that it may change shapes. If it breaks, then only to give its variables a value."""
        self._check(node)
        over = node.counter and self._range_of(node.counter)
        self.variables[jumps.is_counted(node)] = bool(over)
        if over and node.counter:
            self._loop(node, over, node.counter.name, set())
            return
        leaving = self.definition.liveness.leaving(node)
        is_defined = len(self._bound(leaving)) == len(leaving)
        if not node.breaks and isinstance(node.iter, ast.Constant) and node.iter.value:
            raise ProgramError("this loop never ends", help="give it a test, or a `break`")
        for _ in range(not is_defined if node.breaks else _MOST_UNROLLED):
            holds = self._tried(lambda: self.condition(node.iter)[1])[0]
            if holds == 0:
                return
            if holds != 1:
                break
            self.block(node.unguarded)
        self._loop(node, LoopRange(0, ENDLESS * (1 - self._stopped(node)), 1), "trip", set())

    def _check(self, node: ast.For) -> None:
        if node.orelse:
            raise ProgramError("a loop cannot have an `else`", help="put that code after the loop")
        if early := liveness.returns(node):
            raise ProgramError(
                "`return` inside a loop is not supported",
                span=self.definition.span(early),
                help="assign the result to a variable, `break`, and return it after the loop",
            )

    def _stopped(self, node: ast.For) -> Int:
        return operators.truth(self.variables.get(jumps.stop_flag(node), False))

    def _tried(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        """What `run` gives, and whether that takes any node. The nodes are dropped."""
        with self.b.region() as scope:
            return run(), bool(scope.nodes)

    def _range_of(self, counter: jumps.Counter) -> LoopRange | None:
        """None unless it starts at an index, and moves by one towards an integer."""
        start = self.read(counter.name)
        step, computes = self._tried(lambda: self.evaluate(counter.step))
        if computes or not (operators.is_integer(start) and operators.is_integer(step)):
            return None
        step = operators.integer_of(step)
        bound, computes = self._tried(lambda: self.evaluate(counter.bound))
        is_scalar = isinstance(bound, Tracer) and bound.dtype.is_integer and not bound.ndim
        if sym.lower_bound(step) < 1 or not (is_scalar or operators.is_integer(bound)):
            return None
        if computes and not counter.is_tested_first:  # an earlier test may be what makes it safe
            return None
        last = self.evaluate(counter.bound)
        stop = as_index(self.b, unwrap(last)) if is_scalar else operators.integer_of(last)
        stop += counter.direction * counter.includes_bound
        return LoopRange(operators.integer_of(start), stop, counter.direction * step)

    def _stays_a_loop(self, node: ast.For, over: LoopRange) -> bool:
        """Emits the loop, unless its body needs the variable as a constant."""
        if not isinstance(node.target, ast.Name):
            raise ProgramError(
                "a loop over `range` or `tile` has one variable", help="write `for i in ...`"
            )
        mark, own = len(self.b.scope.nodes), set[Var]()
        try:
            self._loop(node, over, node.target.id, own)
        except picks.Unroll as request:
            if own.isdisjoint(request.variables):
                raise
            del self.b.scope.nodes[mark:]
            return False
        finally:
            for var in own:
                self.context.constant_loops.pop(var, None)
        return True

    def _loop(self, node: ast.For, over: LoopRange, name: str, own: set[Var]) -> None:
        """`own` gains the loop's variable, if its bounds are constants."""
        live, stop = self.definition.liveness, jumps.stop_flag(node)
        (target,) = liveness.bound_names(node.target)
        carried = self._bound(x for x in live.leaving(node) if x not in (target, stop))
        local = Unbound(
            f"has a value only once the loop on line {node.lineno} has assigned it, "
            "and only for that trip",
            "to carry a value from trip to trip and out of the loop, assign it before the loop, "
            "under another name than the loop's variable",
        )
        inside = dict.fromkeys(live.assigned(node), local)
        counter = name if self.variables.get(jumps.is_counted(node)) else target

        def body() -> tuple[dict[str, Any], Int]:
            self.block(node.body)
            return {name: self.read(name) for name in carried}, self._stopped(node)

        trips = trip_count(over.start, over.stop, over.step)

        def trip(index: Index, carries: dict[str, Any]) -> tuple[dict[str, Any], Int]:
            is_constant = over.is_constant and not isinstance(node, jumps.While)
            if is_constant and isinstance(index.value, Var) and isinstance(trips, int):
                own.add(index.value)
                self.context.constant_loops[index.value] = trips
            since = len(self.aliases.changes)
            entering = inside | carries | {counter: index, stop: False}
            (leaving, until), end = self._apart(entering, body)
            self.aliases.check_next_trip(end | inside | leaving, since)
            ends.append(end)
            return leaving, until

        self.at(node)
        ends = [self.variables]
        self._leave(ends, inside | loops.loop(self.context, node, name, over, trip, carried))
