"""The registry of back ends. Nothing else outside a back end's folder names it."""

from __future__ import annotations

import pkgutil
from typing import Any

from tilewright.backends.base import Backend, Settings
from tilewright.errors import ArgumentError
from tilewright.target import Target, load_target

__all__ = ["REGISTRY", "Backend", "Settings", "find", "for_target", "is_present", "target_of"]

REGISTRY: dict[str, str | type[Backend]] = {
    "cpu": "tilewright.backends.cpu.backend:CpuBackend",
    "cuda": "tilewright.backends.cuda.backend:CudaBackend",
}
"""Each name is also a `target`, which stands for the hardware that is present. A back end that is
given as text is imported when it is first used."""
_BY_KIND = {"cpu": "cpu", "gpu": "cuda"}


def find(
    target: Any = None,
    threads: int | None = None,
    isa: str | None = None,
    simulate: bool = False,
) -> Backend:
    """The back end for these options of `compile`. It does not need the hardware to be there."""
    settings = Settings(threads, isa, bool(simulate))
    if is_present(target):
        return _class(target or _BY_KIND["gpu" if simulate else "cpu"]).create(None, settings)
    chip = load_target(target)
    if not chip.is_gpu and chip.name not in REGISTRY:
        raise ArgumentError(
            f"cannot generate code for the target {chip.label}: it is not this CPU or a GPU",
            help="use the target `cpu`, `cuda` or one of NVIDIA's; `analyze` takes any target",
        )
    return for_target(chip, settings)


def for_target(target: Target, settings: Settings) -> Backend:
    """As `find`, and any CPU gets the code of this one, which is enough to price it."""
    is_own = target.name in REGISTRY and not target.file
    return _class(target.name if is_own else _BY_KIND[target.kind]).create(target, settings)


def is_present(target: Any) -> bool:
    """Whether this option stands for the hardware of this machine."""
    return target is None or (isinstance(target, str) and target in REGISTRY)


def target_of(target: Any) -> Target:
    """As `load_target`, which gives `cpu` its calibration, and a back end's name will do."""
    return find(target).target if is_present(target) and target != "cpu" else load_target(target)


def _class(name: str) -> type[Backend]:
    entry = REGISTRY[name]
    return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
