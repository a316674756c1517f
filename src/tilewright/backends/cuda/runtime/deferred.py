"""Checks that no call waits for. The device leaves a failure where the host finds it later."""

from __future__ import annotations

import ctypes

from tilewright import sym
from tilewright.backends.cuda.program import CudaCode
from tilewright.backends.cuda.runtime.device import Device
from tilewright.ir.control import failure


class DeferredChecks:
    """A copy of the status words in pinned memory. The device's context must be current."""

    def __init__(self, code: CudaCode, device: Device) -> None:
        cu, self._checks = device.cu, code.program.checks
        self.count = sym.upper_bound(code.status.bytes) // 8
        self.address = int(cu.cuMemHostAlloc(8 * self.count, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        device.releases.after(self, cu.cuMemFreeHost, self.address)
        self._words = (ctypes.c_int64 * self.count).from_address(self.address)
        self._words[0] = 0

    def raise_any(self) -> None:
        if number := self._words[0]:
            error = failure(self._checks[number - 1], self._words[1:])
            self._words[0] = 0
            error.notes = [*error.notes, "it failed in an earlier call, whose results are wrong"]
            raise error
