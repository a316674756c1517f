"""A stand-in for libcuda, under the real cuda-bindings, whose kernels run in the simulator.

It is as harsh as the driver's documentation allows. Work is done only when someone waits for its
stream, new memory holds garbage, and a call with no current context, or one that a capture
forbids, fails with the driver's own code and ruins the capture.
"""

import collections
import ctypes
import functools
import itertools
import re
import struct
import threading
import traceback
from ctypes import c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as bindings

from tilewright import ptxsim
from tilewright.runtime import toolchain
from tilewright.runtime.simulator import simulator

LEGACY, RELAXED = 1, 2
_SHIM = """
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **out, int version, long long flags, int *found) {
    *out = lookup(name);
    if (found) *found = !*out;
    return 0;
}
"""
_CHIPS = {
    80: ("NVIDIA A100-SXM4-80GB", 108, 2048, 32, 166912, 1410000, 1593000, 5120),
    86: ("NVIDIA A10", 72, 1536, 16, 101376, 1695000, 6251000, 384),
    90: ("NVIDIA H200", 132, 2048, 32, 232448, 1980000, 3201000, 6016),
    75: ("Tesla T4", 40, 1024, 16, 65536, 1590000, 5001000, 256),
}
_PROTOTYPES = {}
_HANDLES = itertools.count(0x1000, 16)
P = c_void_p


class Refusal(Exception):
    """Its argument is the name of a CUresult, without the prefix."""


def api(*types, needs_context=True):
    def register(method):
        _PROTOTYPES[method.__name__] = (types, needs_context)
        return method

    return register


def put(pointer, value, type=c_uint64):
    type.from_address(pointer).value = value


class Driver:
    def __init__(self, capabilities=(80,), version=13000):
        self.capabilities, self.version = capabilities, version
        self.binaries = []
        """Each `Binary` that NVRTC made: the simulator needs the PTX that goes with a cubin."""
        self.calls = collections.Counter()
        self.ran = []
        """The kernel, the stream, the device and the parameter words of each launch, as it runs."""
        self.problems = []
        self.memory = {}
        self.objects = {}
        self.pending = collections.defaultdict(collections.deque)
        self.captures = {}
        """The work of each stream that is capturing, in global mode and without blocking."""
        self.ruined = False
        self.user_objects = collections.defaultdict(list)
        """The destructors that the graph of each capture holds, by the `id` of its work."""
        self.free_bytes = 1 << 30
        self.milliseconds = 0.0
        self.has_trapped = False
        self._thread = threading.local()
        self._lock = threading.RLock()

    def call(self, name, *args):
        with self._lock:
            self.calls[name] += 1
            try:
                if _PROTOTYPES[name][1] and not self.contexts:
                    raise Refusal("INVALID_CONTEXT")
                getattr(self, name)(*args)
            except Refusal as refusal:
                return getattr(bindings.CUresult, f"CUDA_ERROR_{refusal}")
            except Exception:
                self.problems.append(traceback.format_exc())
                return bindings.CUresult.CUDA_ERROR_UNKNOWN
            return 0

    # What a test, or another library, does with the device

    @property
    def contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    def adopt(self, address, size, owner, device=0):
        """Makes some of the host's memory a device's."""
        self.memory[address] = SimpleNamespace(size=size, owner=owner, device=device)

    def allocate(self, size, device=0):
        if size > self.free_bytes:
            raise Refusal("OUT_OF_MEMORY")
        raw = np.empty(size + 256, np.uint8)
        raw[: 1 << 24] = 0xFF
        address = raw.ctypes.data + -raw.ctypes.data % 256
        self.adopt(address, size, raw, device)
        return address

    def enqueue(self, stream, work, device=None):
        device = self.contexts[-1] if device is None else device
        if stream in self.captures:
            self.captures[stream].append(work)
        else:
            self.pending[device, stream or LEGACY].append(work)

    def wait(self, stream=None, device=None):
        with self._lock:
            for (on, handle), queue in list(self.pending.items()):
                while queue and stream in (None, handle) and device in (None, on):
                    queue.popleft()(handle)
        if self.has_trapped:
            raise Refusal("LAUNCH_FAILED")

    def new(self, **fields):
        self.objects[handle := next(_HANDLES)] = SimpleNamespace(**fields)
        return handle

    def count(self, field):
        return sum(hasattr(each, field) for each in self.objects.values())

    def _region(self, address, size=1):
        for start, region in list(self.memory.items()):
            if start <= address and address + size <= start + region.size:
                return region
        raise AssertionError(f"{size} bytes at {address:#x} are not device memory")

    def destroy_captured(self, nodes):
        for destructor in self.user_objects.pop(id(nodes), ()):
            destructor()

    def _not_in_a_capture(self, unless_relaxed=True):
        if self.captures and not (unless_relaxed and getattr(self._thread, "mode", 0) == RELAXED):
            self.ruined = True
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")

    # Devices and contexts

    @api(c_uint, needs_context=False)
    def cuInit(self, flags):
        if not self.capabilities:
            raise Refusal("NO_DEVICE")

    @api(P, needs_context=False)
    def cuDriverGetVersion(self, out):
        put(out, self.version, c_int)

    @api(P, c_int, needs_context=False)
    def cuDeviceGet(self, out, ordinal):
        if ordinal >= len(self.capabilities):
            raise Refusal("INVALID_DEVICE")
        put(out, ordinal, c_int)

    @api(P, c_int, c_int, needs_context=False)
    def cuDeviceGetName(self, out, length, device):
        name = _CHIPS[self.capabilities[device]][0].encode() + b"\0"
        ctypes.memmove(out, name, min(length, len(name)))

    @api(P, c_int, needs_context=False)
    def cuDeviceTotalMem(self, out, device):
        put(out, 24 << 30)

    @api(P, c_int, c_int, needs_context=False)
    def cuDeviceGetAttribute(self, out, attribute, device):
        capability = self.capabilities[device]
        _, units, threads, blocks, shared, clock, memory_clock, bus = _CHIPS[capability]
        values = {
            "COMPUTE_CAPABILITY_MAJOR": capability // 10,
            "COMPUTE_CAPABILITY_MINOR": capability % 10,
            "MULTIPROCESSOR_COUNT": units,
            "MAX_THREADS_PER_MULTIPROCESSOR": threads,
            "MAX_BLOCKS_PER_MULTIPROCESSOR": blocks,
            "MAX_THREADS_PER_BLOCK": 1024,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": shared + 1024,
            "L2_CACHE_SIZE": 6 << 20,
            "CLOCK_RATE": clock,
            "MEMORY_CLOCK_RATE": memory_clock,
            "GLOBAL_MEMORY_BUS_WIDTH": bus,
        }
        name = bindings.CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        put(out, values[name], c_int)

    @api(P, c_int, needs_context=False)
    def cuDevicePrimaryCtxRetain(self, out, device):
        put(out, 0x100 + device)

    @api(P, needs_context=False)
    def cuCtxPushCurrent(self, context):
        self.contexts.append(context - 0x100)

    @api(P)
    def cuCtxPopCurrent(self, out):
        put(out, 0x100 + self.contexts.pop())

    @api(P, needs_context=False)
    def cuCtxGetCurrent(self, out):
        put(out, 0x100 + self.contexts[-1] if self.contexts else 0)

    @api(P)
    def cuCtxGetDevice(self, out):
        put(out, self.contexts[-1], c_int)

    @api()
    def cuCtxSynchronize(self):
        self._not_in_a_capture(unless_relaxed=False)
        self.wait(device=self.contexts[-1])

    # Memory

    @api(P, c_size_t)
    def cuMemAlloc(self, out, size):
        self._not_in_a_capture()
        self.cuMemAllocAsync(out, size, None)

    @api(c_uint64)
    def cuMemFree(self, address):
        self._not_in_a_capture()
        self.wait(device=self.contexts[-1])
        del self.memory[address]

    @api(P, c_size_t, c_uint)
    def cuMemHostAlloc(self, out, size, flags):
        self.cuMemAlloc(out, size)

    @api(P)
    def cuMemFreeHost(self, address):
        self.cuMemFree(address)

    @api(P, c_size_t, P)
    def cuMemAllocAsync(self, out, size, stream):
        if not size:
            raise Refusal("INVALID_VALUE")
        put(out, self.allocate(size, self.contexts[-1]))

    @api(c_uint64, P)
    def cuMemFreeAsync(self, address, stream):
        if stream not in self.captures:
            self.enqueue(stream, lambda _: self.memory.pop(address))

    @api(P, c_int, c_uint64, needs_context=False)
    def cuPointerGetAttribute(self, out, attribute, address):
        assert attribute == bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        put(out, self._region(address).device, c_int)

    def _touch(self, stream, address, size, action):
        def work(_):
            self._region(address, size)
            action()

        self.enqueue(stream, work)

    @api(c_uint64, P, c_size_t, P)
    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        self._touch(stream, to, size, lambda: ctypes.memmove(to, source, size))

    @api(P, c_uint64, c_size_t, P)
    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        self._touch(stream, source, size, lambda: ctypes.memmove(to, source, size))

    @api(c_uint64, c_ubyte, c_size_t, P)
    def cuMemsetD8Async(self, to, byte, count, stream):
        self._touch(stream, to, count, lambda: ctypes.memset(to, byte, count))

    @api(c_uint64, c_uint, c_size_t, P)
    def cuMemsetD32Async(self, to, word, count, stream):
        def fill():
            self.milliseconds += 1
            np.ctypeslib.as_array((c_uint * min(count, 1 << 16)).from_address(to))[:] = word

        assert to % 4 == 0
        self._touch(stream, to, 4 * count, fill)

    # Code

    @api(P, P)
    def cuModuleLoadData(self, out, image):
        self._not_in_a_capture()
        size = min(len(each.cubin) for each in self.binaries)
        start = ctypes.string_at(image, size)
        ptx = next(
            each.ptx
            for each in self.binaries
            if each.cubin[:size] == start and each.cubin == ctypes.string_at(image, len(each.cubin))
        )
        built, tied = re.search(r"\.target sm_(\d+)(a?)", ptx).groups()
        have = self.capabilities[self.contexts[-1]]
        if not int(built) <= have <= (int(built) if tied else int(built) // 10 * 10 + 9):
            raise Refusal("NO_BINARY_FOR_GPU")
        put(out, self.new(ptx=ptx, device=self.contexts[-1]))

    @api(P)
    def cuModuleUnload(self, module):
        self._not_in_a_capture()
        self.wait(device=self.contexts[-1])
        del self.objects[module]

    @api(P, P, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        found = re.search(rf"\.entry {name.decode()}\((.*?)\)", self.objects[module].ptx, re.DOTALL)
        if not found:
            raise Refusal("NOT_FOUND")
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", found[1])]
        put(out, self.new(module=module, name=name.decode(), sizes=sizes, shared=48 * 1024))

    @api(P, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        name = bindings.CUfunction_attribute(attribute).name
        assert name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        if value > _CHIPS[self.capabilities[self.contexts[-1]]][4]:
            raise Refusal("INVALID_VALUE")
        self.objects[function].shared = value

    @api(P, *[c_uint] * 7, P, P, P)
    def cuLaunchKernel(self, handle, *rest):
        shared, stream, table, extra = rest[6:]
        self.enqueue(stream, self._kernel(handle, rest[:3], rest[3:6], shared, table, extra))

    @api(P, P, P, P)
    def cuLaunchKernelEx(self, config, handle, table, extra):
        *sizes, shared, stream, first, count = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        early = bindings.CUlaunchAttribute(first)
        assert (count, early.id.name) == (
            1,
            "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
        )
        work = self._kernel(handle, (*sizes[:3],), (*sizes[3:],), shared, table, extra)
        dependent = bool(early.value.programmaticStreamSerializationAllowed)
        self.enqueue(stream, functools.partial(work, dependent=dependent))

    def _kernel(self, handle, grid, block, shared, table, extra):
        function, device = self.objects[handle], self.contexts[-1]
        if self.objects[function.module].device != device:
            raise Refusal("INVALID_HANDLE")
        if extra or shared > function.shared or 0 in grid:
            raise Refusal("INVALID_VALUE")
        params, words = b"", []
        for at, size in enumerate(function.sizes):
            field = ctypes.string_at(P.from_address(table + 8 * at).value, size)
            params += bytes(-len(params) % size) + field
            words.append(int.from_bytes(field, "little"))

        def work(on, dependent=False):
            memory = ptxsim.Memory()
            for start, region in list(self.memory.items()):
                if region.device == device:
                    memory.map(start, region.size, "device memory", True, True)
            self.ran.append(
                SimpleNamespace(
                    name=function.name, stream=on, device=device, words=words, dependent=dependent
                )
            )
            self.milliseconds += 0.25
            module = _simulated(self.objects[function.module].ptx)
            try:
                module.launch(
                    function.name, grid, block, shared, params, memory, dependent=dependent
                )
            except ptxsim.Fault as fault:
                if fault.kind != "trap":
                    raise
                self.has_trapped = True

        return work

    # Streams, graphs and events

    @api(P)
    def cuStreamSynchronize(self, stream):
        if stream in self.captures:
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
        self.wait(stream or LEGACY, self.contexts[-1])

    @api(P, P)
    def cuStreamIsCapturing(self, stream, out):
        put(out, stream in self.captures, c_int)

    @api(P, needs_context=False)
    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self._thread.mode = getattr(self._thread, "mode", 0), c_int.from_address(mode).value
        put(mode, before, c_int)

    @api(*[P] * 7)
    def cuStreamGetCaptureInfo(self, stream, status, capture, graph, nodes, edges, count):
        put(status, stream in self.captures, c_int)
        for pointer in (capture, graph):
            put(pointer, id(self.captures[stream]))
        for pointer in filter(None, (nodes, edges, count)):
            put(pointer, 0)

    @api(P, P, P, c_uint, c_uint, needs_context=False)
    def cuUserObjectCreate(self, out, pointer, destroy, references, flags):
        assert (references, flags) == (1, 1)
        put(out, self.new(destroy=functools.partial(ctypes.CFUNCTYPE(None, P)(destroy), pointer)))

    @api(P, P, c_uint, c_uint, needs_context=False)
    def cuGraphRetainUserObject(self, graph, handle, references, flags):
        assert (references, flags) == (1, 1)
        self.user_objects[graph].append(self.objects.pop(handle).destroy)

    @api(P, c_uint)
    def cuGraphCreate(self, out, flags):
        put(out, self.new(nodes=[], handles=[], edges=[]))

    @api(P, P, P, c_size_t, P)
    def cuGraphAddKernelNode(self, out, handle, dependencies, count, params):
        graph = self.objects[handle]
        before = [P.from_address(dependencies + 8 * at).value for at in range(count)]
        function, *sizes, shared, table, extra = struct.unpack(
            "P7IPP", ctypes.string_at(params, 56)
        )
        graph.nodes.append(
            self._kernel(function, (*sizes[:3],), (*sizes[3:],), shared, table, extra)
        )
        graph.handles.append(node := next(_HANDLES))
        graph.edges += [(each, node) for each in before]
        put(out, node)

    @api(P, P, P, P, c_size_t)
    def cuGraphAddDependencies(self, handle, source, target, data, count):
        graph, edge = self.objects[handle], bindings.CUgraphEdgeData(data)
        kind = bindings.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        port = bindings.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        assert (count, edge.type, edge.from_port, edge.to_port) == (1, kind, port, 0)
        graph.edges.append((P.from_address(source).value, node := P.from_address(target).value))
        at = graph.handles.index(node)
        graph.nodes[at] = functools.partial(graph.nodes[at], dependent=True)

    @api(P, P, c_uint64)
    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        assert self.objects[graph].edges == [*itertools.pairwise(self.objects[graph].handles)]
        put(out, self.new(executable=self.objects[graph].nodes))

    @api(P, P)
    def cuGraphLaunch(self, executable, stream):
        if stream in self.captures:
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
        for work in self.objects[executable].executable:
            self.enqueue(stream, work)

    @api(P, c_uint)
    def cuEventCreate(self, out, flags):
        put(out, self.new(time=None))

    @api(P, P)
    def cuEventRecord(self, handle, stream):
        event = self.objects[handle]
        event.time = None
        self.enqueue(stream, lambda _: setattr(event, "time", self.milliseconds))

    @api(P, P, P)
    def cuEventElapsedTime(self, out, start, stop):
        start, stop = self.objects[start].time, self.objects[stop].time
        if start is None or stop is None:
            raise Refusal("NOT_READY")
        put(out, stop - start, c_float)

    def destroy(self, handle):
        if self.objects.pop(handle, None) is None:
            raise Refusal("INVALID_HANDLE")

    cuGraphDestroy = cuEventDestroy = destroy

    def cuGraphExecDestroy(self, handle):
        self._not_in_a_capture()
        self.destroy(handle)


for _name in ("cuGraphDestroy", "cuGraphExecDestroy", "cuEventDestroy"):
    _PROTOTYPES[_name] = ((P,), True)


@functools.cache
def _simulated(ptx):
    return simulator().load(ptx)


@functools.cache
def library():
    """Loads the stand-in under the driver's name, for good. Calls go to its `driver`."""
    state = SimpleNamespace(driver=Driver(capabilities=()))

    def forward(name, *args):
        return state.driver.call(name, *args)

    state.entries = {
        name.encode(): ctypes.CFUNCTYPE(c_int, *types)(functools.partial(forward, name))
        for name, (types, _) in _PROTOTYPES.items()
    }
    state.lookup = ctypes.CFUNCTYPE(P, c_char_p)(
        lambda name: ctypes.cast(state.entries.get(name), P).value
    )
    state.shim = toolchain.load_library(_SHIM, ("-Wl,-soname,libcuda.so.1",))
    P.in_dll(state.shim, "lookup").value = ctypes.cast(state.lookup, P).value
    return state
