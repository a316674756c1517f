"""The choices that a kernel was given and could not honour, each with the reason."""

from __future__ import annotations

from tilewright.backends.cuda.architectures import MMA
from tilewright.backends.cuda.kernel import Draft

_NO_PAIRS = "it needs a fixed, even number of blocks, whose pairs load the same tiles in step"
_NO_HALVES = ": the right operands of plain products, with 128 rows to a block or more"


def unmet_choices(draft: Draft) -> dict[str, str]:
    """By the names that they have in a schedule."""
    program, layouts, ring = draft.original, draft.layouts, draft.writer.ring
    choices, deepest = program.choices, draft.writer.deepest
    instructions = [own.instruction for own in layouts.products.values() if own.instruction]

    no_cores = "tensor cores take none of the kernel's products"
    architecture = draft.chip.architecture
    wide = (architecture.async_mma or MMA).name
    no_wgmma = draft.why_no(wide, "its products use `mma`" if instructions else no_cores)
    is_fed = layouts.async_mma or architecture.feeds_mma
    no_tma = f"no loop of `{wide}` has tiles to load ahead, or room for a producer"
    no_tma = draft.why_no("TMA", no_tma) if is_fed else f"TMA feeds only `{wide}`; {no_wgmma}"
    no_stages = "no loop has tiles that can be loaded ahead"
    if deepest > 1 or draft.most_stages < (choices.stages or 0):
        limit = "shared memory" if draft.most_stages < (choices.stages or 0) else "its loops' trips"
        no_stages = f"{limit} can fill no more than {deepest}"
    no_pairs = _NO_PAIRS + _NO_HALVES * bool(draft.writer.memory)
    unmet = {
        "warps": program.per_thread and "each unit is one thread",
        "stages": choices.stages not in (None, deepest) and no_stages,
        "instruction": (choices.wgmma and not layouts.async_mma and no_wgmma)
        or (choices.wgmma is False and not instructions and no_cores),
        "tma": choices.tma and not ring and no_tma,
        "persistent": choices.persistent
        and not draft.is_persistent
        and ("it has no more blocks than the chip has SMs" if ring else f"it needs TMA; {no_tma}"),
        "cluster": choices.cluster
        and not (ring and ring.apart)
        and (no_pairs if ring else f"it needs TMA; {no_tma}"),
        "swizzle": not choices.swizzles and layouts.async_mma and "`wgmma` needs swizzled tiles",
        "warp_tile": choices.by_rows and layouts.async_mma and "`wgmma` fixes each warp's part",
    }
    return {name: reason for name, reason in unmet.items() if isinstance(reason, str)}
