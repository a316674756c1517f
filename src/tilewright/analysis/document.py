"""An analysis as one versioned tree of plain data. Every report is made from it."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tilewright.analysis import records
from tilewright.analysis.advice import advise, label, peak_tiles
from tilewright.analysis.cost import bound_unless, flops, in_bytes
from tilewright.analysis.figures import Figures
from tilewright.analysis.footprint import BufferReads
from tilewright.analysis.kernels import KernelCost, Roofline, whole_ns
from tilewright.analysis.modules import module_tree, scope_of
from tilewright.analysis.nest import number
from tilewright.analysis.sites import OpSite
from tilewright.analysis.spans import ONCE, Record, SpanTree, place, tidy
from tilewright.cost import gpu
from tilewright.cost.cpu import own_cache_bandwidth
from tilewright.cost.usage import GMEM_READ, GMEM_WRITE
from tilewright.cost.work import WORKSPACE
from tilewright.ir import Value

VERSION = 1
SECTIONS = ("compute-cost", "memory", "roofline", "performance")
_MOST_LISTED = 64


def totals(figures: Figures) -> Record:
    """A figure that needs an open dimension is None."""
    counts = records.headline(figures.cost).items()
    result: Record = {name: value if isinstance(value, int) else None for name, value in counts}
    if figures.function.dims:
        return result | dict.fromkeys(("peak_bytes", "roofline_ns", "predicted_ns"))
    return result | {
        "peak_bytes": dict(figures.peak_bytes),
        "roofline_ns": whole_ns(figures.roofline.ideal_ns),
        "predicted_ns": figures.predicted_ns,
    }


def document(
    figures: Figures, module: str, sections: Collection[str], level: str | None, operands: bool
) -> Record:
    result: Record = {"precision": figures.precision.name, "totals": totals(figures)}
    parts = _counts(figures, level)
    advice = [
        {**item._asdict(), "notes": list(item.notes), **place(item.span)}
        | {"span": item.span._asdict() if item.span else None}
        for item in advise(figures)
    ]
    if figures.function.dims:
        result["formulas"] = {k: str(v) for k, v in records.headline(figures.cost).items()}
        lists: Record = {"functions": records.functions(figures, module, operands, {})}
    else:
        kernels = sorted(figures.kernels.values(), key=lambda kernel: -figures.time_of(kernel))
        numbers = {kernel: at for at, kernel in enumerate(kernels)}
        tree = SpanTree(figures, numbers)
        parts["memory"] |= _memory(figures) | {"over_time": tree.memory()}
        parts["roofline"] = _whole_roofline(figures)
        parts["performance"] = _performance(figures, numbers) | {"timeline": tree.root}
        lists = {
            "functions": records.functions(figures, module, operands, tree.intervals),
            "kernels": [_kernel(figures, kernel) for kernel in kernels],
            "modules": module_tree(figures),
        }
        blocks = next((kernel.blocks for kernel in kernels if kernel.is_placed), 1)
        result["wave"] = {"counted": min(blocks, figures.target.units), "declared": blocks}
        own = lists["functions"][0]["function_records"]
        own["memory"] |= {"peaks": parts["memory"]["peaks"], **_problems(advice)}
        own["roofline"] = _roofline(figures.roofline)
        own["performance"] = {
            "timeline": {"start_ns": 0, "end_ns": figures.predicted_ns, **ONCE},
            "waves": -(-blocks // figures.target.units),
        }
    result["executed"] = [name for name in SECTIONS if name in sections and name in parts]
    result |= {name: parts[name] for name in result["executed"]}
    return result | lists | {"lines": records.lines(figures), "advice": advice}


def _counts(figures: Figures, level: str | None) -> Record:
    """The parts of the analyses that need no sizes."""
    whole = records.counts(figures.cost)
    per_unit = figures.tallies[figures.frames[0]].total(level)
    return {
        "compute-cost": {
            "flops": whole["flops"],
            "other_ops": whole["other_ops"],
            "operations": records.operations(figures.cost, per_unit),
        },
        "memory": {
            "traffic": whole["traffic"],
            "communication": records.sent(figures.cost),
            "traffic_per_unit": records.counts(per_unit)["traffic"],
            "communication_per_unit": records.sent(per_unit),
        },
    }


def _problems(advice: list[Record]) -> Record:
    return {
        key: [item["message"] for item in advice if item["severity"] == severity]
        for key, severity in (("errors", "error"), ("advisories", "warning"))
    }


def _size(values: Collection[Value]) -> int:
    return sum(number(in_bytes(value.type.elements, value.type.dtype)) for value in values)


def _memory(figures: Figures) -> Record:
    body, buffers, scope = figures.function.body, figures.footprints.buffers, figures.liveness.entry
    untraced = number(figures.cost.get(GMEM_READ, 0)) - sum(buffer.traffic for buffer in buffers)
    peaks = []
    for storage, size in figures.peak_bytes.items():
        capacity, tiles = figures.target.capacity(storage), peak_tiles(figures, storage)
        peaks.append(
            {
                "memory_level": storage,
                "peak_bytes": size,
                "persistent_bytes": scope.persistent.get(storage, 0),
                "capacity_bytes": capacity,
                "fits": capacity is None or size <= capacity,
                **place(scope.peak_span(storage) if size else None),
                "tile_count": len(tiles),
                "tiles": tiles[:_MOST_LISTED],
            }
        )
    missed = {
        buffer.value
        for kernel in figures.kernels.values()
        for buffer in set(kernel.buffers) - kernel.cached(figures.target)
        if buffer.traffic > buffer.distinct
    }
    heaviest = sorted(buffers, key=lambda buffer: -buffer.traffic)[:_MOST_LISTED]
    return {
        "input_bytes": _size(body.params),
        "output_bytes": _size(body.results),
        "workspace_bytes": _size([node.result for node in body.nodes if node.op is WORKSPACE]),
        "distinct_read_bytes": untraced + sum(buffer.distinct for buffer in buffers),
        "distinct_precision": max(
            [figures.precision, *(bound_unless(b.exact) for b in buffers)]
        ).name,
        "distinct_write_bytes": sum(kernel.distinct_write for kernel in figures.kernels.values()),
        "buffers": [_buffer(figures, buffer, buffer.value in missed) for buffer in heaviest],
        "peaks": peaks,
    }


def _buffer(figures: Figures, buffer: BufferReads, missed: bool) -> Record:
    fits = not missed and buffer.distinct <= figures.target.get("cache.bytes") * buffer.instances
    return {
        "name": label(buffer.value),
        **place(buffer.reader.node.span),
        "read_bytes": buffer.traffic,
        "distinct_bytes": buffer.distinct,
        "precision": bound_unless(buffer.exact).name,
        "stays_in_cache": fits if buffer.traffic > buffer.distinct else None,
    }


def _roofline(roofline: Roofline, launches: float = 1) -> Record:
    times = roofline._asdict() | {"ideal_ns": roofline.ideal_ns}
    return {name: whole_ns(ns / launches) for name, ns in times.items()} | {
        "bound_by": roofline.bound_by
    }


def _point(work: int, traffic: int, devices: int, roofline: Roofline, ns: float) -> Record:
    """Where work lies on the roofline plot of one device."""
    return {
        "intensity": work / traffic if traffic else None,
        "peak_flops_per_s": work / devices / roofline.compute_ns * 1e9 if work else None,
        "flops_per_s": work / devices / ns * 1e9 if ns else 0.0,
    }


def _whole_roofline(figures: Figures) -> Record:
    kernels = figures.kernels.values()
    work = sum(number(flops(kernel.cost)) for kernel in kernels)
    traffic = sum(kernel.distinct_read + kernel.distinct_write for kernel in kernels)
    devices = max((kernel.devices for kernel in kernels), default=1)
    return {
        **_roofline(figures.roofline),
        "kernel_by_kernel_ns": whole_ns(sum(kernel.roofline.ideal_ns for kernel in kernels)),
        "bytes": traffic,
        "bandwidth": figures.target.get("gmem.bandwidth"),
        "cache_bandwidth": None if figures.target.is_gpu else own_cache_bandwidth(figures.target),
        **_point(work, traffic, devices, figures.roofline, figures.predicted_ns),
    }


def _performance(figures: Figures, numbers: Mapping[KernelCost, int]) -> Record:
    by_site: dict[OpSite | None, int] = {kernel.site: at for kernel, at in numbers.items()}
    kernels, timings = figures.kernels.values(), figures.timeline.timings
    launches = sum(kernel.launches for kernel in kernels)
    barriers = sum(timings[kernel].barrier_ns * kernel.launches for kernel in kernels)
    slowest = sorted(figures.timeline.own_ns.items(), key=lambda item: -item[1])[:_MOST_LISTED]
    return {
        "predicted_ns": figures.predicted_ns,
        "launches": tidy(launches),
        "launch_ns": tidy(launches * figures.target.get("model.launch_ns")),
        "barrier_ns": tidy(barriers),
        "critical_path": [
            {"name": "launch" if site.inner else site.name, **place(site.node.span), "ns": tidy(ns)}
            | {"kernel": by_site.get(site.kernel)}
            for site, ns in slowest
        ],
    }


def _kernel(figures: Figures, kernel: KernelCost) -> Record:
    """Counts cover all launches; `roofline` and `launch_time_ns` are those of one."""
    target, timing, ns = figures.target, figures.timeline.timings[kernel], figures.time_of(kernel)
    work, traffic = number(flops(kernel.cost)), kernel.distinct_read + kernel.distinct_write
    site, dispatch = kernel.site, kernel.dispatch
    is_users = kernel.is_placed and not dispatch
    record = {
        "name": site.body.frame.function.name if is_users else site.name,
        **place(site.node.span),
        "placed": kernel.is_placed,
        "launches": tidy(kernel.launches),
        "devices": kernel.devices,
        "flops": work,
        "gmem_read_bytes": kernel.cost.get(GMEM_READ, 0),
        "gmem_write_bytes": kernel.cost.get(GMEM_WRITE, 0),
        "distinct_bytes": traffic,
        "roofline": _roofline(kernel.roofline, kernel.launches),
        **_point(work, traffic, kernel.devices, kernel.roofline, ns),
        "launch_time_ns": tidy(timing.ns),
        "predicted_ns": tidy(ns),
    }
    if dispatch:
        record |= {"ops": dispatch.launch.summary, "notes": list(dispatch.launch.notes)}
        record["scope"] = scope_of(site)
        record["workspace_bytes"] = kernel.mean(dispatch.workspace_bytes)
        record["shared_bytes"] = kernel.peaks.get("smem", 0)
    if timing.blocks:
        waves = -(-timing.blocks // target.units)
        fill = timing.blocks / (waves * target.units)
        record |= {"blocks": timing.blocks, "waves": waves, "wave_fill": tidy(fill)}
    if block := timing.block:
        occupancy = gpu.occupancy(kernel.resources, target)
        resident, share = max(1, occupancy.resident), occupancy.thread_share
        copy, compute = block.busy["copy"], block.busy["compute"]
        hidden, shorter = max(0.0, copy + compute - block.span), min(copy, compute)
        record |= {
            "threads": kernel.threads or None,
            "resident_blocks": resident,
            "occupancy": share and min(1.0, share * min(resident, occupancy.waves)),
            "limited_by": occupancy.limited_by,
            "imbalance": tidy(timing.imbalance),
            "fetched_bytes": round(sum(kernel.fetched(target).values())),
            "overlap": tidy(hidden / shorter) if shorter else None,
            "barrier_ns": tidy(timing.barrier_ns),
            "copy_ns": tidy(copy),
            "compute_ns": tidy(compute),
            "block_ns": tidy(block.span),
        }
    return record
