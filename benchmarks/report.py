"""Turns measurements into a Markdown table and a chart."""

import os
import platform
from collections.abc import Sequence
from pathlib import Path

import jax
from matplotlib.figure import Figure

import jax_ops as jo
from benchmarks.harness import METHOD, Measurement, has_torch, on_gpu, torch, torchvision

_NEAR_FLOOR = 4 / 3  # an empty call's own time varies by this much from run to run
_NOISE = 1.1  # and any other time by this much
_NO_SCRATCH = 20_000  # bytes, under which it is not shown
HEADER = "| Row | Work | jax_ops | torch | plain JAX | Result | Target | Scratch |\n|---|---|--:|--:|--:|--:|--:|--:|"


def _processor() -> str:
    """With its widest vectors, since a virtual machine gives several generations one name."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    names = [line.partition(":")[2].strip() for line in text.splitlines() if "model name" in line]
    vectors = " with AVX-512" if "avx512f" in text else " with AVX2" if "avx2" in text else ""
    return (names[0] if names else platform.machine()) + vectors


def setting() -> str:
    """The hardware and versions."""
    if on_gpu():
        hardware = jax.devices()[0].device_kind
    else:
        hardware = f"{_processor()}, {os.cpu_count()} threads, with batches of 1 and matrices of a quarter the side"
    peers = f"torch {torch.__version__}, torchvision {torchvision.__version__}" if has_torch() else "no torch"
    return f"{hardware}; jax_ops {jo.__version__}, JAX {jax.__version__}, {peers}"


def line(measured: Measurement, earlier: dict[str, Measurement]) -> str:
    row, result, target = measured.row, "", ""
    if row.growth is not None:
        like = earlier[row.like]
        time, scratch = measured.ours / like.ours, measured.scratch_bytes / max(like.scratch_bytes, _NO_SCRATCH)
        result = f"{time:.1f}x the time" + (f", {scratch:.1f}x the scratch" if scratch >= 1 else "")
        target = f"{row.growth:g}x `{row.like}`" + ("" if max(time, scratch) <= _NOISE * row.growth else " **missed**")
    elif row.like is not None:
        like = earlier[row.like]
        cost = measured.ours / like.ours / (row.pairs or measured.bytes_moved / like.bytes_moved)
        at_floor = cost > 2 and measured.ours <= _NEAR_FLOOR * measured.floor
        result = "at the floor" if at_floor else f"{cost:.2f}x cost a {'pair' if row.pairs else 'byte'}"
        target = f"2x `{row.like}`" + ("" if at_floor or cost <= 2 else " **missed**")
    elif measured.peers:
        speedup = min(measured.peers.values()) / measured.ours
        result = f"{speedup:.{1 if speedup >= 3 else 2}f}x the speed"
        if wanted := (row.speedup if on_gpu() else row.cpu_speedup):
            target = f"{wanted:g}x" + ("" if speedup >= wanted else " **missed**")
        if row.aim and on_gpu():
            target += f", aiming for {row.aim:g} µs"
    times = [measured.ours, measured.peers.get("torch"), measured.peers.get("jax")]
    scratch = f"{measured.scratch_bytes / 1e6:.2f} MB" if measured.scratch_bytes >= _NO_SCRATCH else "0"
    cells = [f"`{row.name}`", row.work, *("" if t is None else f"{t:,.0f}" for t in times), result, target, scratch]
    return f"| {' | '.join(cells)} |"


def write(folder: Path, measurements: dict[str, Measurement]) -> list[Path]:
    name = "gpu" if on_gpu() else "cpu"
    table, picture = folder / f"{name}.md", folder / f"{name}.png"
    folder.mkdir(parents=True, exist_ok=True)
    floors = [m.floor for m in measurements.values()]
    parts = [
        f"# Speed on the {name.upper()}",
        f"{setting()}.",
        f"{METHOD} An empty jitted call took {min(floors):.0f} to {max(floors):.0f}.",
    ]
    contested = [m for m in measurements.values() if m.peers]
    if contested:
        _chart([m for m in contested if m.row.speedup not in (None, 1)] or contested).savefig(picture, dpi=110)
        parts.append(f"![Microseconds a call for jax_ops, torch and plain JAX]({picture.name})")
    parts.append("\n".join([HEADER, *(line(m, measurements) for m in measurements.values())]))
    table.write_text("\n\n".join(parts) + "\n")
    return [table, picture] if contested else [table]


def _chart(measurements: Sequence[Measurement]) -> Figure:
    figure = Figure(figsize=(9, 1.5 + 0.45 * len(measurements)), layout="constrained")
    axes = figure.subplots()
    series = {"ours": ("jax_ops", "#0072b2"), "torch": ("torch", "#e69f00"), "jax": ("plain JAX", "#999999")}
    for place, (key, (label, colour)) in enumerate(series.items()):
        times = {i: t for i, m in enumerate(measurements) if (t := ({"ours": m.ours} | m.peers).get(key))}
        if times:
            bars = axes.barh([i + 0.28 * (place - 1) for i in times], times.values(), 0.26, label=label, color=colour)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
    axes.set_yticks(range(len(measurements)), [m.row.name for m in measurements])
    axes.set(xscale="log", xlabel="microseconds a call (log scale; shorter is better)")
    axes.set_xlim(10, 3 * axes.get_xlim()[1])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(setting(), fontsize=8)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
