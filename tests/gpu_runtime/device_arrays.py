"""Arrays of other libraries on the mock's device. Each has a NumPy view of its memory, `host`."""

import ctypes
import functools
from types import SimpleNamespace

import numpy as np


def on_device(driver, array, device=0):
    """A NumPy copy of the array, in the device's memory."""
    array = np.asarray(array)
    address = driver.allocate(max(array.nbytes, 1), device)
    raw = driver.memory[address].owner
    copy = np.ndarray(array.shape, array.dtype, raw, address - raw.ctypes.data)
    copy[...] = array
    return copy


class Interfaced:
    """It has only the CUDA array interface, as Numba's arrays do."""

    def __init__(self, host, stream=None):
        self.host = host
        self.__cuda_array_interface__ = {**host.__array_interface__, "stream": stream}


class Packed:
    """It has only DLPack, of the older kind unless `versioned`, and its own `from_dlpack`."""

    def __init__(self, host, device=0, versioned=True):
        self.host, self.device, self.versioned = host, device, versioned
        self.streams = []

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream, **options):
        if options and not self.versioned:
            raise TypeError("unexpected keyword")
        self.streams.append(stream)
        return relabel(self.host.__dlpack__(**options), 2)

    def __array_namespace__(self):
        return Packed

    @staticmethod
    def from_dlpack(producer):
        kind, device = producer.__dlpack_device__()
        assert kind == 2
        capsule = relabel(producer.__dlpack__(stream=None, max_version=(1, 0)), 1)
        on_cpu = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0))
        return Packed(np.from_dlpack(on_cpu), device)


def relabel(capsule, device_type):
    name = repr(capsule).split('"')[1]
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    managed = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name.encode())
    ctypes.c_int32.from_address(managed + (40 if "versioned" in name else 8)).value = device_type
    return capsule


@functools.cache
def cuda_tensor_class(torch):
    class CudaTensor(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 0

    return CudaTensor


class FakeTorch:
    """Makes a PyTorch with no CUDA allocate on the mock's device, and have a current stream."""

    def __init__(self, torch, driver, monkeypatch):
        self.stream = 0
        self._torch, self._driver, empty = torch, driver, torch.empty
        self._blocks = []
        self.reuses_memory = False

        def allocate(shape, *, dtype=None, device):
            made = empty(shape, dtype=dtype).fill_(99)
            return made if device == "cpu" else self.cuda(made)

        monkeypatch.setattr(torch, "empty", allocate)
        resolve = torch.Tensor.resolve_neg
        monkeypatch.setattr(
            cuda_tensor_class(torch), "resolve_neg", lambda x: self.cuda(resolve(x))
        )
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=self.stream)
        )
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(
            torch.cuda, "is_current_stream_capturing", lambda: self.stream in driver.captures
        )

    def cuda(self, tensor):
        """With `reuses_memory`, the last block of the same size is taken, as if it were free."""
        same = [block for block in self._blocks if block.nbytes == tensor.nbytes]
        if not (self.reuses_memory and same):
            same = [on_device(self._driver, np.full(tensor.nbytes, 255, np.uint8))]
            self._blocks += same
        if tensor.numel():
            made = self._torch.from_numpy(same[-1]).view(tensor.dtype).view(tensor.shape)
            tensor = made if self.reuses_memory else made.copy_(tensor)
        return tensor.as_subclass(cuda_tensor_class(self._torch))
