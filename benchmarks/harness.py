"""What a benchmark row is, and how it is checked and timed."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

try:
    import torch
    import torchvision
except ImportError:
    torch = torchvision = None

METHOD = (
    "Calls are queued back to back with one wait at the end. Each figure is the median of five such runs, in "
    "microseconds a call. Ours, the peers and an empty call take turns, after one turn to warm up; a peer that takes "
    "over a quarter of a second runs once. Each peer's answer is first checked against ours, and where a peer has "
    "several forms the fastest counts. On the GPU, a row is timed again, peers and all, up to twice while the empty "
    "call shows the host to be a quarter slower than usual."
)
_floors: list[float] = []  # of the rows so far


@dataclass(frozen=True)
class Call:
    """One way to do a row's work, on inputs that are already on the device."""

    run: Callable[[], Any]
    wait: Callable[[Any], Any]
    answer: Callable[[Any], np.ndarray]  # its result, in the form of ours
    tolerance: float = 0.0  # of the row's distance from our answer
    bytes_moved: int = 0
    scratch_bytes: int = 0


@dataclass(frozen=True)
class Contest:
    ours: Call
    peers: dict[str, Sequence[Call]]  # "torch" and "jax"
    distance: Callable[[np.ndarray, np.ndarray], float]


@dataclass(frozen=True)
class Row:
    """A row is held to `speedup` times the faster peer, or to twice the cost per byte of row `like`, or to nothing.

    With `growth`, its job is that many times the job of row `like`, and its time and scratch may grow no more.
    """

    name: str
    work: str
    build: Callable[[bool], Contest]  # told whether peers are wanted
    speedup: float | None = None
    cpu_speedup: float | None = None
    like: str | None = None
    x64: bool = False
    pairs: float | None = None  # its pairs of boxes over those of row `like`, where they set the cost and bytes do not
    aim: float | None = None  # microseconds on an H100 that tuning is heading for
    growth: float | None = None
    gpu_only: bool = False


@dataclass(frozen=True)
class Measurement:
    row: Row
    ours: float
    bytes_moved: int
    scratch_bytes: int
    floor: float  # an empty call, timed in turn with ours, since the host's speed drifts
    peers: dict[str, float] = field(default_factory=dict)


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def has_torch() -> bool:
    return torch is not None and (torch.cuda.is_available() or not on_gpu())


def batch_of(size: int) -> int:
    return size if on_gpu() else 1


def jax_call(
    function: Callable[..., Any],
    *args: Any,
    tolerance: float = 0.0,
    unaligned: bool = False,
    answer: Callable[[Any], np.ndarray] = lambda result: np.asarray(jax.tree.leaves(result)[0]),
) -> Call:
    """With `unaligned`, the first operand is a slice that starts one element into its buffer."""
    args, jitted = jax.tree.map(jnp.asarray, args), jax.jit(function)
    if unaligned:
        shape, args = args[0].shape, (jnp.pad(args[0].ravel(), (1, 0)), *args[1:])
        jitted = jax.jit(lambda x, *rest: function(x[1:].reshape(shape), *rest))
    memory = jitted.lower(*args).compile().memory_analysis()
    moved = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Call(lambda: jitted(*args), jax.block_until_ready, answer, tolerance, moved, memory.temp_size_in_bytes)


def tensor(array: Any, dtype: Any = None) -> Any:
    array = np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None)
    return torch.as_tensor(array, dtype=dtype, device="cuda" if on_gpu() else "cpu")


def torch_call(run: Callable[[], Any], answer: Callable[[Any], np.ndarray], tolerance: float) -> Call:
    return Call(run, lambda _: on_gpu() and torch.cuda.synchronize(), answer, tolerance)


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def _seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = call.run()
    call.wait(result)
    return (time.perf_counter() - start) / repeats


def microseconds(calls: Sequence[Call]) -> list[float]:
    """Each call must have run once already. They take turns, so that a busy host or a hot card slows all alike."""
    seconds_a_run = 0.05 if on_gpu() else 0.1
    first = [_seconds(call, 1) for call in calls]
    quick = [n for n, seconds in enumerate(first) if seconds <= 0.25]
    repeats = {n: int(np.clip(seconds_a_run / _seconds(calls[n], 1), 1, 200)) for n in quick}
    _, *turns = ({n: _seconds(calls[n], repeats[n]) for n in quick} for _ in range(6))
    return [1e6 * statistics.median(turn.get(n, seconds) for turn in turns) for n, seconds in enumerate(first)]


@cache
def _empty() -> Call:
    call = jax_call(lambda x: x + 1, np.zeros(4, np.float32))
    call.wait(call.run())
    return call


def measure(row: Row) -> Measurement:
    if on_gpu() and has_torch():
        torch.cuda.empty_cache()
    with jax.enable_x64(row.x64):
        return _check_and_time(row, row.build(row.like is None))


def check(row: Row, contest: Contest) -> None:
    """Runs each call once, and stops if a peer's answer is not ours."""
    result = contest.ours.wait(contest.ours.run())
    expected = contest.ours.answer(result) if contest.peers else None
    del result
    for name, calls in contest.peers.items():
        for call in calls:
            distance = contest.distance(call.answer(call.run()), expected)
            if not distance <= call.tolerance:
                raise SystemExit(f"{row.name}: {name} differs from jax_ops by {distance:.3g}, over {call.tolerance}")


def _check_and_time(row: Row, contest: Contest) -> Measurement:
    check(row, contest)
    for _ in range(3):
        ours, floor, *others = microseconds([contest.ours, _empty(), *chain(*contest.peers.values())])
        times = iter(others)
        peers = {name: min(islice(times, len(calls))) for name, calls in contest.peers.items() if calls}
        _floors.append(floor)
        if not on_gpu() or floor <= 1.25 * statistics.median(_floors):
            break
    return Measurement(row, ours, contest.ours.bytes_moved, contest.ours.scratch_bytes, floor, peers)
