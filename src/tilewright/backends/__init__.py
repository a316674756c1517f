"""The registry of back ends. Nothing else outside a back end's folder names it."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, Any

from tilewright.backends.settings import CHECKS, Settings
from tilewright.errors import ArgumentError, one_of
from tilewright.target import Target, load_target

if TYPE_CHECKING:
    from tilewright.backends.base import Backend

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
    checks: str = "immediate",
) -> Backend:
    """The back end for these options of `compile`. It does not need the hardware to be there."""
    settings = Settings(threads, isa, bool(simulate), checks)
    if is_present(target):
        return _create(target or _BY_KIND["gpu" if simulate else "cpu"], None, settings)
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
    return _create(target.name if is_own else _BY_KIND[target.kind], target, settings)


def is_present(target: Any) -> bool:
    """Whether this option stands for the hardware of this machine."""
    return target is None or (isinstance(target, str) and target in REGISTRY)


def target_of(target: Any) -> Target:
    """As `load_target`, which gives `cpu` its calibration, and a back end's name will do."""
    return find(target).target if is_present(target) and target != "cpu" else load_target(target)


def _create(name: str, target: Target | None, settings: Settings) -> Backend:
    one_of(CHECKS, settings.checks, "value of `checks`", ArgumentError)
    kind = pkgutil.resolve_name(entry) if isinstance(entry := REGISTRY[name], str) else entry
    backend: Backend = kind.create(target, settings)
    return backend
