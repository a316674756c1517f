"""Seeded arguments that suit a program: weights scaled by their fan-in, and indices in range."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright import sym
from tilewright.checking.compare import chunks
from tilewright.checking.dataflow import Dataflow, typical
from tilewright.checking.room import MOST_COMPILED, require_room
from tilewright.errors import ExecutionError
from tilewright.ir import READ_INDEX, DType, Function, Node
from tilewright.ir.numerics import convert
from tilewright.lazy import Array
from tilewright.ops import elementwise as ew
from tilewright.ops.conv import Convolution
from tilewright.ops.gather import Indexed
from tilewright.ops.matmul import MATMUL
from tilewright.ops.reduce import Reduction
from tilewright.ops.slicing import INSERT
from tilewright.ops.views import WINDOW
from tilewright.runtime.signature import Parameter, parameters
from tilewright.schedule.inline import check_inlined_size
from tilewright.sym import Var

Arguments: TypeAlias = "dict[str, Array]"
_Sources: TypeAlias = frozenset[int]

_PLAIN_INTEGERS = 100
_UNGUIDED_INDEX = 16


class Distribution(NamedTuple):
    """The scale and range of random arguments. The default suits most programs."""

    gain: float = 1.0
    is_positive: bool = False
    index_share: float = 1.0


_USUAL = Distribution()


class _Uses(Dataflow[_Sources]):
    """Follows each parameter to the products that sum over it and the axes that it indexes."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.weights = {at for at, param in enumerate(function.params) if param.is_const}
        self.fan_in: dict[int, int] = {}
        self.limits: dict[int, int] = {}
        self.scalars: dict[Var, _Sources] = {}
        self.region(function.body, [frozenset({at}) for at in range(len(function.params))])

    def transfer(self, node: Node, operands: Sequence[_Sources]) -> _Sources:
        types = [value.type for value in node.operands]
        if node.op is MATMUL or isinstance(node.op, Convolution):
            summed = node.op.terms(node) if isinstance(node.op, Convolution) else types[0].shape[-1]
            scaled = (operands[0] | operands[1]) & self.weights or operands[1] - operands[0]
            for at in scaled:
                self.fan_in[at] = max(self.fan_in.get(at, 1), typical(summed))
            return frozenset()
        if isinstance(node.op, Indexed):
            for at, size in node.op.index_bounds(types, node.attrs).items():
                self.limit(operands[at], typical(size))
            return operands[0]
        if node.op is READ_INDEX:
            self.scalars[node.attrs["var"]] = operands[0]
        elif node.op in (WINDOW, INSERT):
            starts = node.attrs["starts" if node.op is WINDOW else "offsets"]
            for start, extent in zip(starts, types[0].extents, strict=True):
                for var in sym.free_vars([start]):
                    self.limit(self.scalars.get(var, frozenset()), typical(extent))
        if not node.results:
            return frozenset()
        computes = isinstance(node.op, ew.Elementwise | Reduction) and node.op is not ew.CAST
        if node.results[0].type.dtype.is_integer:
            operands = [x for x, type in zip(operands, types, strict=True) if type.dtype.is_integer]
        elif computes:
            return frozenset()
        return frozenset().union(*operands)

    def join(self, first: _Sources, second: _Sources) -> _Sources:
        return first | second

    def limit(self, sources: _Sources, size: int) -> None:
        for at in sources:
            self.limits[at] = min(self.limits.get(at, size), size)


class Inputs:
    """Draws the arguments of a function whose dimensions are all fixed."""

    def __init__(self, function: Function, given: Mapping[str, Array], seed: int) -> None:
        check_inlined_size(function)  # finding the uses follows every call
        require_room(function, 1, MOST_COMPILED)
        self._parameters = parameters(function)
        self._given = given
        self._seed = seed
        self._uses = _Uses(function)
        self.drawn = [p for p in self._parameters if p.name not in given]

    def draw(self, dist: Distribution = _USUAL) -> Arguments:
        return {
            p.name: self._given[p.name] if p.name in self._given else self._array(p, dist)
            for p in self._parameters
        }

    def in_range(
        self, run: Callable[[Arguments], list[Array]], dist: Distribution = _USUAL
    ) -> tuple[Arguments, list[Array]]:
        """Arguments and their results. Indices shrink until the program accepts them."""
        if any(p.type.dtype.is_integer for p in self.drawn):
            for share in (1.0, 0.5, 0.1):
                arguments = self.draw(dist._replace(index_share=share))
                try:
                    return arguments, run(arguments)
                except ExecutionError:
                    continue
        arguments = self.draw(dist._replace(index_share=0.0))
        try:
            return arguments, run(arguments)
        except ExecutionError as error:
            if self.drawn:
                error.notes.append("the inputs were random; give real ones with --inputs")
            raise

    def _array(self, parameter: Parameter, dist: Distribution) -> Array:
        rng = np.random.default_rng([self._seed, zlib.crc32(parameter.name.encode())])
        dtype = parameter.type.dtype
        shape = tuple(sym.evaluate(size, {}) for size in parameter.type.stored_shape)
        if dtype.is_integer:
            return np.asarray(rng.integers(*self._range(parameter, dist), shape, dtype.numpy))
        array = np.empty(shape, dtype.numpy)
        for _, chunk in chunks(array):
            chunk[:] = self._values(rng, chunk.size, parameter, dist)
        return array

    def _values(
        self, rng: np.random.Generator, count: int, parameter: Parameter, dist: Distribution
    ) -> Array:
        dtype = parameter.type.dtype
        if not dtype.is_float:
            return rng.random(count) < 0.5
        fan_in = max(1, self._uses.fan_in.get(parameter.position, 1))
        if dist.is_positive or dtype is DType.f8e8m0:  # it has no sign
            values = (rng.random(count, np.float32) + 0.5) / fan_in
        else:
            values = rng.standard_normal(count, np.float32) / math.sqrt(fan_in)
        return convert(values * (1 if parameter.is_const else dist.gain), dtype)

    def _range(self, parameter: Parameter, dist: Distribution) -> tuple[int, int]:
        dtype, at = parameter.type.dtype, parameter.position
        low, limit = max(-_PLAIN_INTEGERS, int(dtype.lowest)), _PLAIN_INTEGERS
        if at in self._uses.limits or any(at in used for used in self._uses.scalars.values()):
            low, limit = 0, self._uses.limits.get(at, _UNGUIDED_INDEX)
        if dist.is_positive or dist.index_share < 1:
            low = 0
        return low, min(max(1, int(limit * dist.index_share)), int(dtype.highest) + 1)
