"""Judges each row against its target, as a line of the table that a run prints."""

from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.harness import Measurement
from benchmarks.record import Record
from benchmarks.rows import Row

_NEAR_LIMIT = 1.15
_NOISE = 1.1  # the factor by which a time varies from run to run
_NO_SCRATCH = 20_000  # scratch of fewer bytes is shown as 0


class Verdict(NamedTuple):
    result: str = ""
    target: str = ""
    holds: bool = True


def table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(words: list[str], numbers: list[str]) -> str:
    return f"{table_line(words + numbers)}\n|{'---|' * len(words)}{'--:|' * len(numbers)}"


HEADER = table_head(["Row", "Work"], ["jax_ops", "torch", "plain JAX", "Result", "Target", "Scratch", "On the device"])


def factor(ratio: float) -> str:
    return f"{ratio:,.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}x"


def work(row: Row, measured: Measurement) -> str:
    return ", ".join(filter(None, [measured.size, row.work]))


def whole(time: float | None) -> str:
    return "" if time is None else f"{time:,.0f}"


def times(measured: Measurement) -> list[str]:
    """Ours, torch's and plain JAX's."""
    return [*map(whole, (measured.ours, measured.fastest.get("torch"), measured.fastest.get("jax")))]


def _against_peers(row: Row, measured: Measurement, gpu: bool) -> Verdict:
    if not measured.peers:
        return Verdict()
    speedup, wanted = min(measured.fastest.values()) / measured.ours, row.speedup if gpu else row.cpu_speedup
    result = f"{factor(speedup)} the speed"
    return Verdict(result, f"{wanted:g}x", speedup >= wanted) if wanted else Verdict(result)


def _against_row(row: Row, measured: Measurement, like: Measurement, gpu: bool) -> Verdict:
    cost, target = measured.ours / like.ours, f"{row.times:g}x `{row.like}`"
    result = f"{factor(cost)} the time"
    if row.growth:
        scratch = measured.scratch_bytes / max(like.scratch_bytes, _NO_SCRATCH)
        result += f", {factor(scratch)} the scratch" if scratch >= 1 else ""
        return Verdict(result, target, max(cost, scratch) <= _NOISE * row.times)
    if row.scaled:
        # A narrower dtype counts by its elements. A wider one has more to move, and counts by its bytes.
        cost /= row.pairs or max(measured.elements / like.elements, measured.bytes_moved / like.bytes_moved)
        result = f"{factor(cost)} the time {'a pair' if row.pairs else 'an element'}"
    return Verdict(result, target, cost <= row.times) if gpu else Verdict(result)


def judge(row: Row, record: Record) -> Verdict:
    """A row that falls short of its target still holds if it is near a measured limit."""
    measured, gpu = record.rows[row.name], record.device == "gpu"
    if row.like is None:
        verdict = _against_peers(row, measured, gpu)
    else:
        verdict = _against_row(row, measured, record.rows[row.like], gpu)
    near = [name for name, time in measured.limits.items() if measured.ours <= _NEAR_LIMIT * time]
    if near and not verdict.holds:
        return Verdict(f"{verdict.result}, at the limit of {near[0]}", verdict.target)
    return verdict


def line(row: Row, record: Record) -> str:
    measured, (result, target, holds) = record.rows[row.name], judge(row, record)
    target += "" if holds else " **missed**"
    if row.aim and record.device == "gpu":
        target += f", aiming for {row.aim:g} µs"
    scratch = f"{measured.scratch_bytes / 1e6:.2f} MB" if measured.scratch_bytes >= _NO_SCRATCH else "0"
    return table_line(
        [f"`{row.name}`", work(row, measured), *times(measured), result, target, scratch, whole(measured.on_device)]
    )
