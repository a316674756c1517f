"""The PTX simulator, with its core built by the user's C compiler."""

from __future__ import annotations

import functools

from tilewright import ptxsim
from tilewright.runtime.toolchain import load_library


@functools.cache
def simulator() -> ptxsim.Simulator:
    return ptxsim.Simulator(load_library(ptxsim.core_source(), ptxsim.CORE_FLAGS))
