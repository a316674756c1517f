"""The kernels of an engine that serves or trains a model: a library's, and what the engine adds."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tilewright.cost import estimate, links, rates, tiles
from tilewright.cost.usage import GMEM_READ, GMEM_WRITE, Distinct, Key, Usage
from tilewright.layout import MeshAxis
from tilewright.target import Target

ACTIVATION_BYTES = 2


class Engine(NamedTuple):
    """The defaults are fitted to published times of vLLM, SGLang and TensorRT-LLM, by
    `benchmarks/serving_model.py`."""

    step_ns: float = 300_000
    """What scheduling and sampling add to a step."""
    collective_ns: float = 1200
    """What each other device adds to a collective, since all wait for the last."""
    routing_ns: float = 3300
    """Sorting the tokens by expert and back again, for each product with experts."""
    expert_ns: float = 150
    """What each expert in use adds to such a product."""


class Cost(NamedTuple):
    """Of some kernels on one device. The times after the first are parts of it."""

    predicted_ns: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0
    launches: float = 0.0
    launch_ns: float = 0.0
    communication_ns: float = 0.0
    memory_ns: float = 0.0
    """The least time of those kernels that wait for memory."""
    compute_ns: float = 0.0
    """The least time of the others."""
    arithmetic_ns: float = 0.0
    """The least time of all their arithmetic, whatever they wait for."""

    @property
    def aside(self) -> Cost:
        """On a second stream, where other kernels hide all but its use of the chip."""
        return self._replace(predicted_ns=self.memory_ns + self.compute_ns, launch_ns=0.0)

    def times(self, count: float) -> Cost:
        return Cost(*(amount * count for amount in self))


def total(*costs: Cost) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def expected_experts(count: int, chosen: int, tokens: int) -> float:
    """How many are in use, if each token chooses uniformly and independently of the others."""
    return count * (1 - (1 - min(1, chosen / count)) ** tokens)


class Prices:
    def __init__(self, target: Target, engine: Engine) -> None:
        self.target, self.engine = target, engine
        self.launch_ns = target.get("model.launch_ns")
        self.product = functools.cache(self._product)

    def _product(self, m: int, n: int, k: int, size: float, dtype: str, groups: float = 0) -> Cost:
        """An element of the right operand has `size` bytes. With `groups`, the `m` rows are shared
        out among that many matrices."""
        dtype = dtype if self.target.get(f"matrix.{dtype}") else "bf16"
        key, count = Key("flop", "matrix", dtype), round(groups) or 1
        reads = (groups or 1) * n * k * size + m * k * ACTIVATION_BYTES
        distinct = Distinct(reads, m * n * ACTIVATION_BYTES)
        matmul = tiles.Gemm(count, -(-m // count), n, k)
        ns, _ = tiles.library_matmul(matmul, key, size, 1.0, distinct, self.target)
        if groups:
            ns += self.engine.routing_ns + groups * self.engine.expert_ns
        return self._cost(Usage({key: 2 * m * n * k}, distinct), ns)

    def stream(
        self, reads: float, writes: float, flops: float = 0, scores: float = 0, launches: int = 1
    ) -> Cost:
        """Work that spreads evenly over the chip. With `scores` to take a softmax of, attention."""
        amounts = {GMEM_READ: reads, GMEM_WRITE: writes, Key("special", "special"): scores}
        amounts[Key("flop", "matrix", "bf16")] = flops
        usage = Usage(amounts, Distinct(reads, writes), is_chain=scores > 0)
        return self._cost(usage, estimate(usage, self.target), launches)

    def collective(self, size: float, devices: int, passes: int) -> Cost:
        """Of a tensor of `size` bytes. An all-reduce makes two passes, and an all-gather one."""
        if devices == 1:
            return Cost()
        way = links.way_between([MeshAxis.of("devices", "gpu", devices, 1)], self.target)
        ns = links.whole_tensor_ns(size, devices, passes, way, self.target)
        if way.name == "link":
            ns = min(ns, links.one_shot_ns(size, devices, self.target))
            ns += (devices - 1) * self.engine.collective_ns
        return Cost(ns + self.launch_ns, launches=1, launch_ns=self.launch_ns, communication_ns=ns)

    def _cost(self, usage: Usage, ns: float, launches: int = 1) -> Cost:
        moved, overhead = sum(usage.distinct[:2]), launches * self.launch_ns
        flops = sum(amount for key, amount in usage.amounts.items() if key.place == "matrix")
        memory = moved / rates.gmem_bytes_per_ns(self.target)
        compute = sum(rates.arithmetic_ns(usage.amounts, self.target))
        least = (min(ns, memory), 0.0) if memory > compute else (0.0, min(ns, compute))
        return Cost(ns + overhead, flops, moved, launches, overhead, 0.0, *least, compute)
