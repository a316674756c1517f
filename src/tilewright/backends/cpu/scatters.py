"""A kernel that stores where its indices say.

If they may repeat a position, each thread goes through all of them in order, and takes the slices
whose positions it owns. So the result does not depend on the number of threads.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from tilewright import sym
from tilewright.backends.cpu import spelling, sweep
from tilewright.backends.cpu.body import Body, KernelText
from tilewright.backends.cpu.choices import SweepChoices
from tilewright.backends.cpu.isa import Isa
from tilewright.backends.cpu.loads import load
from tilewright.backends.cpu.strips import StripKernel
from tilewright.ir import DType
from tilewright.lower.nest import Nest
from tilewright.ops import elementwise as ew
from tilewright.schedule.scatters import OWNED_WIDTH

_LONG_SLICE, _IN_CACHE = 256, 1 << 20
"""So few elements, in shorter slices, are quicker for one core than their lines are to share."""


def scatter_kernel(nest: Nest, isa: Isa, choices: SweepChoices) -> KernelText:
    body, vector = _ScatterBody(nest, isa, choices.vector_axis), choices.vector_axis
    indexed = [axis for axis, stride in enumerate(nest.out.strides) if stride == 0]
    if body.how.order == "unique" or not indexed:
        return StripKernel(body, choices).write()
    outer = [axis for axis in range(indexed[0]) if axis != vector]
    inner = [axis for axis in nest.kept if axis not in (*outer, *indexed, vector)]
    width = sym.product(nest.extents[axis] for axis in (*inner, vector))
    has_owners = vector not in indexed and sym.upper_bound(width) >= OWNED_WIDTH
    if sym.upper_bound(width) < _LONG_SLICE and sym.upper_bound(nest.results) <= _IN_CACHE:
        has_owners = False
    owners = {"owner": "args->owners"} if has_owners else {}
    with body.units(outer, **owners), sweep.loops(body, [x for x in indexed if x != vector]):
        if sym.upper_bound(sym.product(nest.extents)) > sweep.LONG_UNIT:
            sweep.poll(body, body.points([*inner, vector]))
        with body.if_owned() if has_owners else nullcontext(), sweep.loops(body, inner):
            sweep.vectors(body, "0", body.extent(vector), lambda _: body.store())
    counts = [*map(body.extent, outer), *owners.values()]
    cut = [f"args->owners = {body.points(outer)} >= 4 * threads ? 1 : threads;"] * has_owners
    return sweep.launch(body, choices, counts, "0", cut, ["int64_t owners;"] * has_owners)


class _ScatterBody(Body):
    def __init__(self, nest: Nest, isa: Isa, vector_axis: int) -> None:
        super().__init__(nest, isa, vector_axis)
        assert nest.scatter is not None
        self.how = nest.scatter
        self.update, *self.indices = nest.root.args

    def if_owned(self) -> AbstractContextManager[None]:
        """A hash deals out the positions, since those in use are often neighbours."""
        key = " + ".join(map(self.element, self.indices))
        return self.block(f"if ((uint32_t)(({key}) * 0x9e3779b1u) * args->owners >> 32 == owner)")

    def store(self, stores: object = None) -> None:
        out, how, value = self.nest.out, self.how, self.value(self.update)
        names = [f"at{number}" for number in range(len(self.indices))]
        sides = [*zip(names, self.indices, how.strides, how.limits, strict=True)]
        found = [f"const int64_t {name} = {self.element(index)};" for name, index, *_ in sides]
        tests = [f"(uint64_t){name} < (uint64_t){self.number(limit)}" for name, *_, limit in sides]
        moves = [f"{name} * {self.number(stride)}" for name, _, stride, _ in sides]
        address, step = " + ".join([self.position(out), *moves]), out.step(self.vector_axis)
        bits, raw = spelling.stored_bits(out.dtype), self.name("raw")

        def stored(step: str, lanes: str) -> str:
            if not how.combine:
                return spelling.encode(out.dtype, value)
            old = spelling.decode(out.dtype, load(bits, address, step, lanes))
            new = spelling.apply(how.combine, out.dtype, self.update.dtype, [old, value])
            return spelling.encode(out.dtype, f"({new})")

        if step == 0 and how.combine is ew.ADD and bits >= 32:
            pointer = "(float *)" * (out.dtype is DType.f32)
            line = f"*{pointer}({address}) += {value}[lane];"
        elif step == 0:
            line = f"*({address}) = ({stored('0', '1')})[lane];"
        else:
            line = f"const tw_v{bits} {raw} = {stored(self.number(step), self.lanes)}; "
            if step == 1:
                line += f"tw_store{bits}({address}, {raw}, {self.lanes});"
            else:
                each = f"{address} + lane * (int64_t){self.number(step)}"
                line += f"tw_scatter({each}, {raw}, {self.lanes});"
        lanes = f"for (int lane = 0; lane < {self.lanes}; lane++) " * (step == 0)
        self.add(f"{lanes}{{ {' '.join(found)} if ({' && '.join(tests) or 1}) {{ {line} }} }}")
