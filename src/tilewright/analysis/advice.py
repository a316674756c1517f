"""Remarks at the user's lines. Each rests on a figure, and is made only if that figure matters.

Those about speed are ranked by the time that they would save, which leaves a kernel its roofline.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.analysis.cost import flops
from tilewright.analysis.figures import Figures
from tilewright.analysis.kernels import KernelCost
from tilewright.analysis.nest import copies, number
from tilewright.analysis.spans import Record, place
from tilewright.analysis.units import show_bytes, show_time
from tilewright.cost.rates import NS
from tilewright.cost.usage import GMEM_READ, GMEM_WRITE, Key
from tilewright.cost.work import BUFFER, PREPARED
from tilewright.errors import Span, plural, render
from tilewright.ir import BRANCH, LOOP, Storage, Value
from tilewright.ir.control import is_endless

_MATTERS = 0.05
"""The share of the whole program's time, traffic or flops below which nothing is said."""
_ENDLESS = 1 << 30
_TILES_NAMED = 6
_FUSED = "the compiler fuses what it can: `--stage scheduled` prices its kernels"


class Advice(NamedTuple):
    severity: str
    """`error` if the program cannot run on the target, `warning`, or `note`."""
    kind: str
    message: str
    span: Span | None
    help: str = ""
    notes: tuple[str, ...] = ()
    saves_ns: int | None = None
    """An estimate, if it is about speed."""
    saves_share: float | None = None

    @classmethod
    def of(cls, record: Record) -> Advice:
        own = {key: record[key] for key in cls._fields if key in record}
        return cls(**own)._replace(span=Span(**record["span"]) if record["span"] else None)

    def text(self) -> str:
        notes = [*self.notes]
        if self.saves_ns is not None:
            share = f"{self.saves_share:.1%} of the time"
            notes.append(f"this would save about {show_time(self.saves_ns)}, {share}")
        return render(self.severity, self.message, self.span, notes, self.help)


def advise(figures: Figures) -> list[Advice]:
    found = [Advice("warning", "program", *warning) for warning in figures.function.warnings]
    if not figures.function.dims:
        found += [*_overflows(figures), *_bounds(figures), *_rereads(figures), *_work(figures)]
        found += [*_unfused(figures), *_stored(figures)]
        by_line: dict[object, float] = defaultdict(float)  # a model's layers share their lines
        for kernel in figures.kernels.values():
            by_line[_line(kernel.site.node.span)] += figures.time_of(kernel)
        for kernel in figures.kernels.values():
            found += _limits(figures, kernel)
            ns = by_line[_line(kernel.site.node.span)]
            if ns >= _MATTERS * figures.predicted_ns and kernel.is_placed:
                found += _filling(figures, kernel)
    return _ranked(found, figures)


def _line(span: Span | None) -> object:
    return span and span[:2]


def _ranked(found: list[Advice], figures: Figures) -> list[Advice]:
    """What is said several times of a line is said once, and saves the sum."""
    summed: dict[object, Advice] = {}
    for advice in found:
        key = advice.message, _line(advice.span)
        first = summed.setdefault(key, advice._replace(saves_ns=None))
        if advice.saves_ns is not None:
            total = figures.predicted_ns
            ns = min(total, advice.saves_ns + (first.saves_ns or 0))
            summed[key] = first._replace(saves_ns=ns, saves_share=ns / max(1, total))
    order, once = ("error", "warning", "note"), dict[object, Advice]()
    for advice in sorted(
        summed.values(), key=lambda x: (order.index(x.severity), -(x.saves_ns or 0))
    ):
        subject = advice.kind if advice.kind in ("idle", "imbalance") else advice.message
        once.setdefault((subject, _line(advice.span)), advice)  # of its kernels, the worst speaks
    return [x for x in once.values() if x.severity != "note" or x.saves_ns != 0]


def _note(kind: str, message: str, span: Span | None, help: str, saves_ns: float) -> Advice:
    return Advice("note", kind, message, span, help, saves_ns=max(0, round(saves_ns)))


def _running_ns(figures: Figures, kernel: KernelCost) -> float:
    """Its time after each of its launches."""
    return figures.time_of(kernel) - figures.timeline.launch_ns * kernel.launches


def _slack_ns(figures: Figures, kernel: KernelCost, *, same_work: bool = True) -> float:
    """Its time over that of its bytes and, with the `same_work`, of its arithmetic, at the rates
    that kernels sustain."""
    target, roofline = figures.target, kernel.roofline
    memory = roofline.memory_ns / target.get("model.gmem_efficiency", 1)
    compute = roofline.compute_ns / target.get("model.matrix_efficiency", 1) * same_work
    waits = target.get("gmem.latency_ns") * kernel.launches
    return _running_ns(figures, kernel) - waits - max(memory, compute, roofline.link_ns)


def _moving_ns(figures: Figures, size: float, kernel: KernelCost, level: str = "gmem") -> float:
    return size / kernel.devices / figures.target.get(f"{level}.bandwidth") * NS


def label(value: Value) -> str:
    """A value's name or, if the program gives it none, the op that made it."""
    return value.name or f"({value.node.op.name if value.node else 'carry'})"


def peak_tiles(figures: Figures, storage: str) -> list[Record]:
    """Those that are live at the peak, largest first."""
    tiles = [
        {"name": label(t.value), "type": str(t.value.type), "bytes": t.bytes} | place(t.span)
        for t in (figures.liveness.entry.peak_tiles(storage) if figures.peak_bytes[storage] else ())
    ]
    on_devices = figures.devices.report() if storage == "gmem" and figures.devices else {}
    return [*on_devices.get("tiles", tiles)]


def _describe(tile: Record) -> str:
    line = f", line {tile['line']}" if tile["line"] else ""
    return f"`{tile['name']}`{line}: {tile['bytes']:,} bytes" + f", {tile['type']}".rstrip(", ")


def _overflows(figures: Figures) -> Iterator[Advice]:
    scope, target = figures.liveness.entry, figures.target
    for storage, size in figures.peak_bytes.items():
        capacity = target.capacity(storage)
        if capacity is None and storage == "tmem" and target.is_gpu:
            capacity = 0
        if capacity is None or size <= capacity:
            continue
        owner = "a device" if storage == "gmem" else "a block"
        yield Advice(
            "warning" if storage == "rmem" else "error",
            "overflow",
            f"{owner} needs {size:,} bytes of {storage} here; {target.name} has {capacity:,}",
            scope.peak_span(storage) or figures.function.span,
            "use smaller tiles, or split them over more units",
            tuple(map(_describe, peak_tiles(figures, storage)[:_TILES_NAMED])),
        )


def _limits(figures: Figures, kernel: KernelCost) -> Iterator[Advice]:
    target, span = figures.target, kernel.site.node.span
    if kernel.threads > (most := target.get("chip.block_threads")) > 0:
        message = f"a block has {kernel.threads:,} threads; {target.name} allows {most:,}"
        yield Advice("error", "threads", message, span, "move an axis to the `cta` level")
    each = kernel.peaks.get("rmem", 0) // kernel.threads if kernel.threads else 0
    if each > (most := target.get("rmem.thread_bytes")) > 0:
        message = f"a thread holds {each:,} bytes of rmem; past {most:,}, registers spill"
        yield Advice("warning", "registers", message, span, "spread the tiles over more threads")


def _bounds(figures: Figures) -> Iterator[Advice]:
    for site in (site for frame in figures.frames for site in frame.sites):
        if site.node.op not in (LOOP, BRANCH) or not site.body.runs:
            continue
        nest, inner, span = site.body.nest, site.inner[0], site.node.span
        if not nest.exact or inner.nest.exact or site.node.attrs.get("is_guard") or not inner.runs:
            continue
        if site.node.op is BRANCH:
            message = "data decides this branch, so both arms are counted: figures are upper bounds"
            yield Advice("note", "bound", message, span)
            continue
        trips = inner.runs / site.body.runs
        message = f"data decides how long this loop runs; it is counted at {plural(trips, 'trip')}"
        if trips >= _ENDLESS or is_endless(site.node):
            limit = "`i < LIMIT and ...`" if "until" in site.node.attrs else "`min(count, LIMIT)`"
            yield Advice("warning", "bound", message, span, f"bound it, as in {limit}")
        else:
            yield Advice("note", "bound", message + ", its most", span)


def _filling(figures: Figures, kernel: KernelCost) -> Iterator[Advice]:
    target, span = figures.target, kernel.site.node.span
    if not target.is_gpu:
        return
    running, slack = _running_ns(figures, kernel), _slack_ns(figures, kernel)
    waves = -(-kernel.blocks // target.units)
    idle = waves * target.units - kernel.blocks
    if idle >= 0.02 * waves * target.units:
        leave = "leaves" if kernel.blocks == 1 else "leave"
        message = f"{plural(kernel.blocks, 'block')} {leave} {idle} of {target.units} SMs idle"
        help = f"split the work over a multiple of {target.units} blocks, or just under"
        last = f" in the last of {waves} waves" if waves > 1 else ""
        saves = min(slack, running * idle / (waves * target.units))
        yield _note("idle", message + last, span, help, saves)
    if (imbalance := figures.timeline.timings[kernel].imbalance) >= max(1.2, waves):
        message = f"the busiest block works {imbalance:.1f} times as long as the mean block"
        saves = min(slack, running * (1 - waves / imbalance))
        yield _note("imbalance", message, span, "deal the trips out more evenly", saves)


def _rereads(figures: Figures) -> Iterator[Advice]:
    target, least = figures.target, _MATTERS * number(figures.cost.get(GMEM_READ, 0))
    for buffer in figures.footprints.buffers:
        if buffer.value.node and buffer.value.node.op in (BUFFER, PREPARED):
            continue  # the compiler's own, which no line of the program names
        if buffer.traffic >= max(least, 2 * buffer.distinct) and buffer.distinct:
            kernel = figures.kernels.get(buffer.reader.kernel or buffer.reader)
            if kernel and not kernel.is_placed and kernel.launches <= buffer.instances:
                continue  # several ops read it once each, which `_unfused` covers
            times = plural(round(buffer.traffic / buffer.distinct, 1), "time")
            distinct = ("" if buffer.exact else "at most ") + show_bytes(buffer.distinct)
            sizes = f"{show_bytes(buffer.traffic)} for {distinct} distinct"
            saves = 0.0
            if kernel:
                level = "cache" if kernel.is_placed and buffer in kernel.cached(target) else "gmem"
                again = _moving_ns(figures, buffer.traffic - buffer.distinct, kernel, level)
                saves = min(again, _slack_ns(figures, kernel))
            yield _note(
                "reread",
                f"`{label(buffer.value)}` is read {times}: {sizes}",
                buffer.reader.node.span,
                "larger tiles, or keeping it on chip across trips, would read it less often",
                saves,
            )


def _work(figures: Figures) -> Iterator[Advice]:
    target, least = figures.target, _MATTERS * number(flops(figures.cost))
    for site in figures.ops():
        done = number(flops(site.price.cost) * site.body.frame.repeats)
        if not done or done < least or site.kernel not in figures.kernels:
            continue
        space, span = site.work.counts[0].space, site.node.span
        kernel = figures.kernels[site.kernel]
        own = _running_ns(figures, kernel) * done / number(flops(kernel.cost))
        alike = number(copies(space, site.body.mesh, site.node.axes | site.body.nest.axes))
        if alike > 1 and "work" not in site.node.attrs:
            share = done / number(flops(figures.cost))
            message = f"{alike:,} units each compute this same result: {share:.0%} of all flops"
            saves = min(own, figures.timeline.own_ns.get(site, 0.0)) * (1 - 1 / alike)
            yield _note("replicated", message, span, "split it along their mesh axes", saves)
        key = Key("flop", "matrix", space.dtype.name)
        gain = target.get("matrix.bf16") / target.rate(*key)
        if key in site.price.cost and not target.get(f"matrix.{key.dtype}") and gain >= 2:
            message = f"this {key.dtype} matmul uses no tensor cores"
            saves = min(own * (1 - 1 / gain), _slack_ns(figures, kernel, same_work=False))
            if saves >= 1:
                yield _note("dtype", message, span, f"bf16 peaks {gain:.0f} times higher", saves)


def _stored(figures: Figures) -> Iterator[Advice]:
    """Why the compiler did not fuse a large temporary into what reads it."""
    traffic = number(figures.cost.get(GMEM_READ, 0) + figures.cost.get(GMEM_WRITE, 0))
    for kernel in figures.kernels.values():
        if (dispatch := kernel.dispatch) and dispatch.launch.boundary:
            size = min(number(dispatch.stored_bytes) * kernel.launches, kernel.distinct_write)
            if size and 2 * size >= _MATTERS * traffic:
                launch = dispatch.launch
                message = f"`{launch.name}` stores {show_bytes(size)} for later kernels to read"
                saves = _moving_ns(figures, 2 * size, kernel)
                saves += figures.timeline.launch_ns * kernel.launches
                saves = min(saves, figures.time_of(kernel))
                yield _note(
                    "stored", f"{message}, because {launch.boundary}", launch.span, "", saves
                )


def _unfused(figures: Figures) -> Iterator[Advice]:
    loose = [kernel for kernel in figures.kernels.values() if not kernel.is_placed]
    launches = sum(kernel.launches for kernel in loose)
    if launches < 2:
        return
    span = max(loose, key=figures.time_of).site.node.span
    overhead = launches * figures.target.get("model.launch_ns")
    if overhead >= 0.25 * figures.predicted_ns:
        message = f"{plural(launches, 'launch')} of single ops take {show_time(overhead)}, "
        message += f"{overhead / figures.predicted_ns:.0%} of the time as written"
        products = sum(x.launches for x in loose if any(key.place == "matrix" for key in x.cost))
        saves = overhead * (1 - max(1, products) / launches)  # each product keeps its launch
        yield _note("launches", message, span, _FUSED, saves)
    results = [x.type for x in figures.function.body.results if x.type.storage is Storage.gmem]
    kept = sum(number(type.elements) * type.dtype.bits // 8 for type in results)
    written = sum(kernel.cost.get(GMEM_WRITE, 0) // kernel.devices for kernel in loose) - kept
    traffic = number(figures.cost.get(GMEM_READ, 0) + figures.cost.get(GMEM_WRITE, 0))
    if written > 0.25 * traffic and figures.roofline.bound_by == "memory":
        message = f"as written, {show_bytes(written)} of intermediates go out to gmem and back"
        moving = 2 * written / figures.target.get("gmem.bandwidth") * NS
        saves = min(moving, sum(_running_ns(figures, x) for x in loose) * 2 * written / traffic)
        yield _note("intermediates", message, span, _FUSED, saves)
