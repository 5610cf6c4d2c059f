"""What a row of the benchmark is, and the helpers with which an op's file declares its rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.contest import Contest

CPU_SPEEDUP, CPU_STREAMING_SPEEDUP = 2, 0.9  # the CPU's target for every detection row, and for every other row

Build = Callable[[bool], Contest]  # its argument says whether the peers are wanted


@dataclass(frozen=True)
class Row:
    """A row is held to `speedup` times the faster peer's speed, or to a multiple of the time of row `like`."""

    name: str
    work: str  # describes the job, beyond the shapes that the contest reports
    build: Build
    speedup: float | None = None
    cpu_speedup: float | None = None
    aim: float | None = None  # the time that tuning aims for, in microseconds on an H100
    title: str = ""  # its name on the published pages, if it is on them
    like: str | None = None
    times: float = 2  # the multiple
    scaled: bool = True  # whether the multiple is for the same number of elements
    pairs: float | None = None  # if pairs of boxes count in place of elements, its pairs over those of row `like`
    growth: bool = False  # whether the multiple is that of the job, and also bounds the scratch
    x64: bool = False
    gpu_only: bool = False


class Small:
    """A contest at a size that is quick to run, on which the tests check that the peers give our answer."""

    def __init__(self, contest: Callable[..., Contest], *, with_torch: bool = True, **options: Any) -> None:
        self.build, self.with_torch = job(contest, **options), with_torch
        self.name = "-".join([contest.__name__, *map(str, options.values())])


@dataclass(frozen=True)
class Benchmark:
    """What an op's file declares, under the name `BENCHMARK`."""

    rows: dict[str, list[Row]]  # by the name of their group
    checks: list[Small]
    place: float = math.inf  # within a group, the rows of a file with a lower place come first


def job(contest: Callable[..., Contest], *args: Any, **options: Any) -> Build:
    """Fixes every argument of a contest but the first, `peers`."""
    return lambda peers: contest(peers, *args, **options)


def target(name: str, title: str, work: str, build: Build, speedup: float, aim: float | None = None) -> Row:
    """A published row of a detection op, held on the GPU to `speedup` times the faster peer's speed."""
    return Row(name, work, build, speedup, CPU_SPEEDUP, aim, title)


def streaming_target(name: str, title: str, work: str, build: Build, speedup: float, aim: float | None = None) -> Row:
    """As `target`, for an op that is bound by memory, which on the CPU need only keep up with its peers."""
    return Row(name, work, build, speedup, CPU_STREAMING_SPEEDUP, aim, title)


def hostile(name: str, work: str, build: Build) -> Row:
    """A row on values that are worst for some algorithm, held to the faster peer's speed."""
    return Row(name, work, build, speedup=1, cpu_speedup=1)


def variant(like: str, name: str, work: str, contest: Callable[..., Contest], *args: Any, **options: Any) -> Row:
    """Another shape, dtype or layout of target row `like`, held to twice its time for as many elements.

    A 64-bit dtype that is given as a string enables `jax_enable_x64`, and `batch=1` makes the row `smaller`.
    """
    x64 = any(arg in ("int64", "float64", "complex128") for arg in (*args, options.get("dtype")))
    row = Row(name, work, job(contest, *args, **options), like=like, x64=x64)
    return smaller(row) if options.get("batch") == 1 else row


def smaller(row: Row) -> Row:
    """A job too small to fill a GPU is not judged by the element. It must only take no longer than row `like`."""
    return replace(row, times=1, scaled=False)


def tenfold(like: str, work: str, contest: Callable[..., Contest], *args: Any, times: int = 10, **options: Any) -> Row:
    """Target row `like` at ten times its size. The work grows `times` times, and so may the time and the scratch."""
    build = job(contest, *args, **options)
    return Row(f"{like}-x10", work, build, like=like, times=times, scaled=False, growth=True, gpu_only=True)
