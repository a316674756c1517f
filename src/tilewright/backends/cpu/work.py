"""A host program for a CPU. A loop nest moves each operand once, as caches serve its re-reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright import sym
from tilewright.analysis.dispatch import Dispatch
from tilewright.backends.cpu import backend
from tilewright.backends.cpu.matmul.product import find_product
from tilewright.backends.cpu.program import Kernel
from tilewright.backends.cuda.lowering.tiles import Guard
from tilewright.backends.cuda.traffic import Load
from tilewright.ir import Count, DType, Function, Node, TensorType, Value
from tilewright.lower import host
from tilewright.lower.arena import plan_arena
from tilewright.lower.buffers import Buffer, Frame, View
from tilewright.lower.nest import LOAD, STORE, Access, Nest, Term
from tilewright.lower.work import Writer
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import Reduction
from tilewright.sym import Int
from tilewright.sym.sums import Range
from tilewright.target import Target


def restate(function: Function, target: Target) -> Function:
    built = backend.build(function)
    program, cores = built.host, target.units
    loops = [loop for loop in host.walk(program.body) if isinstance(loop, host.For)]
    frames = [(loop.frame, loop) for loop in loops if loop.frame]
    slots = (slot for frame in (program.frame, *(f for f, _ in frames)) for slot in frame.slots)
    sizes = {slot: sym.maximum(0, *slot.sizes) for slot in slots}
    own = (_frame_bytes(f, loop.body) * (cores if loop.is_parallel else 1) for f, loop in frames)
    workspace = _frame_bytes(program.frame, program.body) + sym.maximum(0, *own)
    w = Writer(function, program.arguments, sizes, workspace)
    _Host(w, iter(built.kernels), cores).statements(program.body)
    return w.finish()


def _frame_bytes(frame: Frame, body: Sequence[host.Statement]) -> Int:
    arena = plan_arena(frame, body, lambda size: size)
    slots = ([size for buffer in slot for size in buffer.sizes] for slot in arena.slots)
    return sum((sym.maximum(0, *sizes) for sizes in slots), arena.fixed_bytes)


def _touches(body: Sequence[host.Statement]) -> tuple[dict[Buffer, None], dict[Buffer, None]]:
    """The buffers that are read, and those that are written."""
    reads: list[Access | None] = []
    writes: list[Access | None] = []
    for nest in (x.nest for x in host.walk(body) if isinstance(x, host.Launch)):
        reads += (term.access for term in nest.terms if term.op is LOAD)
        writes += (nest.out, *(term.access for term in nest.terms if term.op is STORE))
    read, written = (dict.fromkeys(a.buffer for a in x if a and a.buffer) for x in (reads, writes))
    return read, written


class _Host:
    def __init__(self, w: Writer, kernels: Iterator[Kernel], cores: int) -> None:
        self.w, self.kernels, self.cores = w, kernels, cores
        self.is_in_kernel = False

    def statements(self, body: Sequence[host.Statement]) -> None:
        w = self.w
        for statement in body:
            if isinstance(statement, host.Launch) and self.is_in_kernel:
                w.span = statement.span or w.span
                _Nest(w, statement.nest).write()
            elif isinstance(statement, host.Launch):
                has_work = sym.positive(sym.product(_extents(statement.nest, statement.nest.kept)))
                self.dispatch([], self.cores * has_work, [statement])
            elif isinstance(statement, host.For):
                self.loop(statement)
            elif isinstance(statement, host.If):
                with w.when(statement.condition):
                    self.statements(statement.then)
                with w.when(1 - statement.condition):
                    self.statements(statement.otherwise)
            elif isinstance(statement, host.Read):
                w.read_index(statement.var)

    def loop(self, loop: host.For) -> None:
        writes = _touches(loop.body)[1]
        if not (loop.frame and loop.is_parallel and writes):
            with self.w.loop(Range(*loop[:4]), writes):
                self.statements(loop.body)
            return
        levels = [loop]
        while len(inner := levels[-1].body) == 1 and isinstance(inner[0], host.For):
            if not inner[0].is_parallel:
                break
            levels.append(inner[0])
        grid = [Range(*level[:4]) for level in levels]
        self.w.private = set(loop.frame.slots)
        self.dispatch(grid, sym.product(level.trips for level in grid), levels[-1].body)

    def dispatch(self, grid: list[Range], blocks: Int, body: Sequence[host.Statement]) -> None:
        kernel = next(self.kernels)
        dispatch = Dispatch(kernel.name, kernel.summary, blocks, 0)
        with self.w.dispatch(dispatch, kernel.span, grid, _touches(body)):
            self.is_in_kernel = True
            self.statements(body)
            self.is_in_kernel = False


def _extents(nest: Nest, axes: Sequence[int]) -> list[Int]:
    return [sym.maximum(0, nest.extents[axis]) for axis in axes]


class _Nest:
    def __init__(self, w: Writer, nest: Nest) -> None:
        self.w, self.nest = w, nest.without_kept_jumps()
        product = find_product(self.nest, lanes=1)
        self.factors = {t: t.args for t in self.nest.terms if t.op is MATMUL}
        self.factors.update(product.operands if product else {})
        self.absorbed = {term.args[0] for term in self.factors if term.op is not MATMUL}
        """The multiplications of a sum that is computed as a matrix product."""
        self.sources: dict[Term, list[Value]] = {}
        """What each term waits for."""

    def write(self) -> None:
        nest = self.nest
        for term in nest.terms:
            waits = [*dict.fromkeys(x for arg in term.args for x in self.sources[arg])]
            self.sources[term] = self.term(term, waits)
        axes = sorted(nest.out.axes | {*nest.kept})
        self.w.store(self.sources[nest.root], *self.place(nest.out, axes))

    def term(self, term: Term, waits: list[Value]) -> list[Value]:
        w, access, axes = self.w, term.access, sorted(self.nest.axes[term])
        if term.op is LOAD and access:
            is_gather = bool(term.args or access.jumps)
            return [w.load(Load(*self.place(access, axes), is_gather=is_gather))]
        if term.op is STORE and access:
            w.store(waits, *self.place(access, axes))
        elif term in self.factors:
            return [w.compute(MATMUL, waits, [self.product(*self.factors[term])])]
        elif term not in self.absorbed and (counts := self.counts(term)):
            return [w.compute(term.op, waits, counts)]
        return waits

    def space(self, dtype: DType, axes: Sequence[int]) -> TensorType:
        return TensorType.whole(dtype, _extents(self.nest, axes))

    def place(self, access: Access, axes: Sequence[int]) -> tuple[View, TensorType, list[Guard]]:
        assert access.buffer is not None
        view = View(access.buffer, access.dtype, access.offset, tuple(map(access.step, axes)))
        guards = [Guard(x.offset, tuple(map(x.step, axes)), limit) for x, limit in access.guards]
        return view, self.space(access.dtype, axes), guards

    def product(self, left: Term, right: Term) -> Count:
        nest = self.nest
        one, other = (nest.axes[side] - {*nest.reduced} for side in (left, right))
        batch = {*nest.kept} - (one ^ other)
        groups = (batch, one - other, other - one, nest.reduced)
        sizes = [sym.product(_extents(nest, sorted(axes))) for axes in groups]
        kind = "matmul" if left.dtype.is_float else "integer"
        return Count(kind, TensorType.whole(left.dtype, sizes), 2)

    def counts(self, term: Term) -> Sequence[Count]:
        nest, op = self.nest, term.op
        if not isinstance(op, Elementwise | Reduction):
            return ()
        axes = nest.axes[term.args[0]] | {*nest.reduced} if term.reduces else nest.axes[term]
        operands = [Value(self.space(arg.dtype, sorted(axes))) for arg in term.args]
        return op.work(Node(op, operands, {}, [self.space(term.dtype, sorted(axes))])).counts
