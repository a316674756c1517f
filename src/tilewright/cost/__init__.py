"""What a kernel does, and how long that takes on a target.

A `Usage` describes one launch in terms that every back end shares, and `estimate` prices it. A back
end states one in closed form, from a nest and its choices. The analysis counts one, from an op as
written or from the work that `writer` notes of a lowered kernel.
"""

from __future__ import annotations

from tilewright.cost import cpu, gpu
from tilewright.cost.usage import Usage
from tilewright.target import Target


def estimate(usage: Usage, target: Target) -> float:
    """The nanoseconds from a kernel's start to its end. Its launch comes before."""
    return (gpu.kernel_ns if target.is_gpu else cpu.kernel_ns)(usage, target)
