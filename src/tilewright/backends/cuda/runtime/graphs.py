"""CUDA graphs, which send several kernels for the cost of one launch.

A graph fixes its addresses. Callers' allocators hand out the same few again and again, so a graph
is made for each set that keeps coming back, and any other is launched kernel by kernel. It is built
node by node, since a capture would fail if another thread synchronized meanwhile.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Iterable
from typing import Any

from tilewright.backends.cuda.runtime.device import Device
from tilewright.backends.cuda.runtime.releases import relaxed
from tilewright.backends.cuda.runtime.stream import LaunchConfig, Stream

_CALLS_BEFORE_A_GRAPH = 2
_MOST_KEPT = 64


class _Entry:
    calls = 0
    graph: Any = None


class Graphs:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._entry = functools.lru_cache(_MOST_KEPT)(lambda key: _Entry())
        self._lock = threading.Lock()

    def run(self, key: Hashable, launches: Iterable[LaunchConfig], stream: Stream) -> bool:
        """Sends the launches as a graph, if it has or makes one. Equal keys have the same ones."""
        with self._lock:  # the driver does not let two threads use one graph
            entry = self._entry(key)
            entry.calls += 1
            if entry.calls <= _CALLS_BEFORE_A_GRAPH:
                return False
            if entry.graph is None:
                entry.graph = self._build(launches)
                self._device.releases.after(entry, stream.cu.cuGraphExecDestroy, entry.graph)
            stream.cu.cuGraphLaunch(entry.graph, stream.handle)
            return True

    def _build(self, launches: Iterable[LaunchConfig]) -> Any:
        """An executable graph, in which each kernel waits for the one before."""
        cu = self._device.cu
        with relaxed(cu):
            graph = cu.cuGraphCreate(0)
            try:
                before: list[Any] = []
                for launch in launches:
                    node, pointers = launch.shaped(cu.CUDA_KERNEL_NODE_PARAMS()), launch.pointers()
                    node.func, node.kernelParams = launch.function, pointers.buffer_info()[0]
                    awaited = [] if launch.is_dependent else before
                    own = [cu.cuGraphAddKernelNode(graph, awaited, len(awaited), node)]
                    if before and launch.is_dependent:
                        cu.cuGraphAddDependencies(graph, before, own, [_programmatic(cu)], 1)
                    before = own
                return cu.cuGraphInstantiate(graph, 0)
            finally:
                cu.cuGraphDestroy(graph)


def _programmatic(cu: Any) -> Any:
    """An edge to a kernel that may start once the one before lets it."""
    edge = cu.CUgraphEdgeData()
    edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    return edge
