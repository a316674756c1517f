"""What the compiler hands to a GPU's runtime: kernels, and the steps that launch them.

Sizes and arguments are expressions over the dimensions, the variables of enclosing `For` steps and
those of earlier `Read` steps. Every buffer is dense, and starts on a 16-byte boundary.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from tilewright.backends.cuda.lowering.tiles import TileProgram
from tilewright.backends.cuda.traffic import Traffic
from tilewright.errors import Span
from tilewright.ir import Node
from tilewright.lower.buffers import Buffer
from tilewright.lower.host import Check, Read
from tilewright.sym import Int, Var

ALIGNMENT = 16


class Work(NamedTuple):
    """What a kernel does, for the analyzer."""

    program: TileProgram
    traffic: Traffic
    stages: int


@dataclass(frozen=True)
class Kernel:
    """An `extern "C" __global__` function. Blocks and grids have one axis."""

    name: str
    span: Span | None
    summary: str
    threads: int
    shared_bytes: int
    """Of dynamic shared memory. There is no static shared memory."""
    notes: tuple[str, ...] = ()
    """What was chosen for it, and why: tiles, instructions, stages."""
    work: Work | None = field(default=None, repr=False, compare=False)
    boundary: str = field(default="", compare=False)
    """Why its result is stored, and not fused into what reads it."""


class Scalar(NamedTuple):
    """A signed integer parameter of 32 or 64 bits."""

    value: Int
    bits: int


class TensorMap(NamedTuple):
    """What the copy engine must know of a tensor, contiguous axis first. The swizzle is as wide
    as a row of the box, and what lies past `sizes` reads as zeros."""

    buffer: Buffer
    offset: Int
    """In bytes, as the strides are. Those leave out the first axis."""
    itemsize: int
    sizes: tuple[Int, ...]
    strides: tuple[Int, ...]
    box: tuple[int, ...]


Argument: TypeAlias = Buffer | Scalar | TensorMap
"""A buffer goes as its address. A tensor map is aligned to 64 bytes, others to their size."""


class Launch(NamedTuple):
    """Nothing is launched unless `blocks` is above 0."""

    kernel: Kernel
    blocks: Int
    arguments: tuple[Argument, ...]


class For(NamedTuple):
    var: Var
    start: Int
    stop: Int
    step: Int
    body: list[Step]


class If(NamedTuple):
    condition: Int
    then: list[Step]
    otherwise: list[Step]


Step: TypeAlias = Launch | For | If | Read | Check
"""`Read` waits for the device, and binds a variable to a scalar there. `Check` runs on the host."""


class Plan(NamedTuple):
    source: str
    architecture: str
    """Such as `sm_80` or `sm_90a`."""
    arguments: tuple[Buffer, ...]
    """One per parameter, then one per result."""
    dims: tuple[Var, ...]
    workspace: Mapping[Buffer, Int]
    """The bytes of each temporary, in terms of `dims`. They start uninitialized."""
    body: list[Step]
    aliases: Mapping[int, int]
    """Each result that is left in the memory of a donated parameter, and that parameter."""
    status: Buffer
    status_words: int
    """The 64-bit words of `status`, which start each call as zeros. A kernel that fails a check
    leaves its number in word 0, and the values for its message in the words after."""
    checks: tuple[Node, ...]
    """Check number `n` is `checks[n - 1]`. With none, no call needs to look at `status`."""
    origins: Mapping[int, Span] = MappingProxyType({})
    """The user's line behind each line of `source`, counted from 1."""
    unproved: Mapping[Span | None, Span | None] = MappingProxyType({})
    """Each grid in which only the program keeps the windows apart, and an insert of those."""
    zeroed: Mapping[Span | None, Span | None] = MappingProxyType({})
    """Each `tf.empty` that a grid may leave part of, and the grid's insert."""

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """One entry for each dispatch in the text of the plan."""
        return tuple(step.kernel for step in walk(self.body) if isinstance(step, Launch))


def walk(body: Sequence[Step]) -> Iterator[Step]:
    for step in body:
        yield step
        if isinstance(step, For):
            yield from walk(step.body)
        elif isinstance(step, If):
            yield from walk([*step.then, *step.otherwise])
