"""The time of an op on the largest shards, and of the collectives between two placements."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tilewright.analysis.cost import op_cost
from tilewright.analysis.nest import ControlNest, number
from tilewright.analysis.usage import gemm_of, main_space, packed_bytes
from tilewright.cost import cpu, estimate, tiles
from tilewright.cost.links import way_between, whole_tensor_ns
from tilewright.cost.usage import GMEM_READ, GMEM_WRITE, MOVES, Distinct, Key, Usage
from tilewright.distributed.auto.graph import Graph
from tilewright.distributed.auto.strategies import PARTIAL, Mesh, State, Strategy, sharding_of
from tilewright.distributed.mesh import Axes
from tilewright.distributed.shards import Route, route
from tilewright.ir import Node, TensorType, Value
from tilewright.layout import MeshView
from tilewright.ops.collectives import CollectiveKind
from tilewright.ops.gather import Indexed
from tilewright.ops.matmul import MATMUL
from tilewright.target import Target


class Prices:
    def __init__(self, graph: Graph, mesh: Mesh, target: Target) -> None:
        self.graph, self.mesh, self.target = graph, mesh, target
        self._launch_ns = target.get("model.launch_ns")
        self.route = functools.cache(self._route)
        self.collective_ns = functools.cache(self._collective_ns)
        self._matmul_ns = functools.cache(functools.partial(tiles.library_matmul, target=target))

    def shape(self, type: TensorType, state: State) -> list[int]:
        shape = self.graph.shape(type)
        for axis, dim in zip(self.mesh, state, strict=True):
            if dim is not None and dim != PARTIAL:
                shape[dim] = -(-shape[dim] // number(axis.size))
        return shape

    def bytes(self, type: TensorType, state: State) -> float:
        return math.prod(self.shape(type, state)) * type.dtype.bits / 8

    def _route(self, held: State, wanted: State) -> Route:
        """Even cuts are equal if they are made in the same order, whatever the sizes."""
        shape = [0] * (1 + max(dim or 0 for dim in (0, *held, *wanted)))
        return route(*(sharding_of(state, self.mesh, shape) for state in (held, wanted)))

    def sends(self, held: State, wanted: State) -> bool:
        first, _, axes, last, _ = self.route(held, wanted)
        return bool(first or axes or last)

    def _collective_ns(self, kind: CollectiveKind, axes: Axes, size: float) -> float:
        """Of one whose result has `size` bytes."""
        group = math.prod(number(axis.size) for axis in axes)
        if group == 1:
            return 0.0
        whole = size * group if kind is CollectiveKind.REDUCE_SCATTER else size
        way = way_between(axes, self.target)
        return self._launch_ns + whole_tensor_ns(whole, group, kind.passes, way, self.target)

    def reshard_ns(self, held: State, wanted: State, before: float, after: float) -> float:
        """A shard has `before` bytes, and then `after`."""
        first, kind, axes, last, _ = self.route(held, wanted)
        return (
            self.collective_ns(CollectiveKind.ALL_REDUCE, first, before)
            + self.collective_ns(kind, axes, after)
            + self.collective_ns(CollectiveKind.ALL_REDUCE, last, after)
        )

    def op_ns(self, node: Node, options: Sequence[Strategy]) -> list[float]:
        """Only the values that are in memory count as bytes, so a fused op pays for no more than
        its arithmetic."""
        graph, work = self.graph, node.op.work(node)
        if node.regions or not node.results:
            return [0.0] * len(options)
        cost = op_cost(node, work, MeshView(), ControlNest()).cost
        counts = {key: graph.number(n) for key, n in cost.items() if key.kind not in MOVES}
        most, written = (max(map(graph.bytes, x), default=0) for x in (work.reads, work.writes))
        written *= node.results[0] in graph.readable
        is_sparse = node.op.is_update or isinstance(node.op, Indexed)  # it touches part of a table
        space, times = main_space(work) or node.results[0].type, []
        for strategy in options:
            pairs = [*zip(node.operands, strategy.operands, strict=True)]
            size = self.bytes(result := node.results[0].type, strategy.result)
            ns = sum(
                self.collective_ns(CollectiveKind.ALL_TO_ALL, x, size / 2) for x in strategy.edges
            )
            for axes in strategy.statistics:
                rows = enumerate(self.shape(result, strategy.result))
                count = math.prod(n for dim, n in rows if dim not in node.attrs["dims"])
                ns += self.collective_ns(CollectiveKind.ALL_REDUCE, axes, 4 * count)
            if not node.op.is_view:
                share = self._share(node, strategy, space)
                sizes = (self.bytes(x.type, state) for x, state in pairs if x in graph.readable)
                reads = sum(min(size, most * share) if is_sparse else size for size in sizes)
                kept = size / (graph.bytes(result) or 1) if node.op is MATMUL else share
                amounts = {key: amount * share for key, amount in counts.items()}
                ns += self._kernel_ns(node, strategy, amounts, Distinct(reads, written * kept))
            times.append(ns)
        return times

    def _share(self, node: Node, strategy: Strategy, space: TensorType) -> float:
        """The first device's share of the op's work, which follows the elements of `space`."""

        def of(value: Value, state: State) -> float:
            return self.bytes(value.type, state) / (self.graph.bytes(value.type) or 1)

        values = [*zip(node.operands, strategy.operands, strict=True)]
        if node.op is MATMUL:
            left, state = values[0]
            depth = tuple(dim if dim == left.type.rank - 1 else None for dim in state)
            return of(node.result, strategy.result) * of(left, depth)
        values.append((node.results[0], strategy.result))
        return min((of(*x) for x in values if x[0].type.shape == space.shape), default=1.0)

    def _kernel_ns(
        self, node: Node, strategy: Strategy, amounts: dict[Key, float], moved: Distinct
    ) -> float:
        target, is_launched = self.target, node.results[0] in self.graph.readable
        moved = moved._replace(own_set=moved.reads + moved.writes)
        if node.op is MATMUL and amounts:
            depth = self.shape(left := node.operands[0].type, strategy.operands[0])[-1]
            shape = [*self.shape(node.result.type, strategy.result), depth]
            ((key, flops),) = amounts.items()
            if target.is_gpu:
                gemm, size = gemm_of(shape, *node.op.work(node).reads), left.dtype.bits / 8
                return self._launch_ns + self._matmul_ns(gemm, key, size, 1.0, moved)[0]
            amounts[cpu.PACKED] = packed_bytes(flops, shape[-3])
        if is_launched:
            amounts |= {GMEM_READ: moved.reads, GMEM_WRITE: moved.writes}
        return self._launch_ns * is_launched + estimate(Usage(amounts, moved), target)
