"""Checks a contest's answers, and times its calls."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contest import Call, Contest, has_torch, jax_call, on_gpu, torch
from benchmarks.rows import Row

_GRAPH_CALLS, _GRAPH_BYTES = 25, 4 << 30  # the most calls in a graph, and the most that their results may take
_floors: list[float] = []  # the time of `_probe` in each measurement so far


@dataclass(frozen=True)
class Measurement:
    """The raw figures of a row. Times are in microseconds a call."""

    size: str
    ours: float
    peers: dict[str, list[float]] = field(default_factory=dict)  # a time for each form
    limits: dict[str, float] = field(default_factory=dict)  # "an empty call" and "a copy"
    elements: int = 0  # in the arguments and results
    bytes_moved: int = 0
    scratch_bytes: int = 0
    on_device: float | None = None  # ours without the host, on a GPU

    @property
    def fastest(self) -> dict[str, float]:
        return {peer: min(times) for peer, times in self.peers.items()}


def _seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        result = call.run()
    call.wait(result)
    return (time.perf_counter() - start) / repeats


def microseconds(calls: Sequence[Call]) -> list[float]:
    """Each call must have run once already. They alternate, so that a busy host or a hot card slows all alike."""
    seconds_a_run = 0.05 if on_gpu() else 0.1
    first = [_seconds(call, 1) for call in calls]
    quick = [n for n, seconds in enumerate(first) if seconds <= 0.25]
    repeats = {n: int(np.clip(seconds_a_run / _seconds(calls[n], 1), 1, 200)) for n in quick}
    _, *rounds = ({n: _seconds(calls[n], repeats[n]) for n in quick} for _ in range(6))
    return [1e6 * statistics.median(times.get(n, seconds) for times in rounds) for n, seconds in enumerate(first)]


def _time_alone(call: Call) -> float:
    _finish_compiling([call])
    call.wait(call.run())
    return microseconds([call])[0]


@cache
def _probe() -> Call:
    """A tiny call, which shows how busy the host is."""
    call = jax_call(lambda x: x + 1, np.zeros(4, np.float32))
    _finish_compiling([call])
    call.wait(call.run())
    return call


def _finish_compiling(calls: Sequence[Call]) -> None:
    for call in calls:
        if call.compiled is not None:
            call.compiled.result()


def _limits(ours: Call, bytes_needed: int) -> dict[str, Call]:
    """Two calls that ours cannot be much faster than: one that only takes and returns its arrays, and a copy."""
    results = ours.compiled.result().out_info
    empty = jax.jit(lambda *_: jax.tree.map(lambda x: jax.lax.empty(x.shape, x.dtype), results), keep_unused=True)
    words = max(bytes_needed // 8 // 1024, 1) * 1024  # XLA copies an odd length at half the speed
    calls = {
        "an empty call": Call(lambda: empty(*ours.args), jax.block_until_ready, np.asarray),
        "a copy": jax_call(jnp.invert, jnp.arange(words, dtype=jnp.uint32)),
    }
    _finish_compiling(list(calls.values()))
    for call in calls.values():
        call.wait(call.run())
    return calls


def in_one_graph(ours: Call, result_bytes: int) -> tuple[Call, int]:
    """Many calls in one jitted function, which XLA runs as one CUDA graph, and their number."""
    count = int(np.clip(_GRAPH_BYTES // max(result_bytes, 1), 2, _GRAPH_CALLS))

    def repeated(*args: Any) -> list[jax.Array]:
        corners = []
        for _ in range(count):  # the barriers keep XLA from merging, overlapping or trimming the calls
            args, result = jax.lax.optimization_barrier((args, ours.function(*args)))
            corners += [jax.lax.real(x.ravel()[:1].astype(jnp.complex64)) for x in jax.tree.leaves(result)]
        return [jnp.concatenate(corners)]

    return jax_call(repeated, *ours.args), count


def check(name: str, contest: Contest) -> None:
    """Runs each call once, and stops if a peer's answer is not ours."""
    _finish_compiling([contest.ours, *chain(*contest.peers.values())])
    result = contest.ours.wait(contest.ours.run())
    expected = contest.ours.answer(result) if contest.peers else None
    del result
    for peer, calls in contest.peers.items():
        for call in calls:
            distance = contest.distance(call.answer(call.run()), expected)
            if not distance <= call.tolerance:
                raise SystemExit(f"{name}: {peer} differs from jax_ops by {distance:.3g}, over {call.tolerance}")


def measure(row: Row) -> Measurement:
    if has_torch():
        torch.compiler.reset()  # it limits how often one function may be compiled
    if on_gpu() and has_torch():
        torch.cuda.empty_cache()
    with jax.enable_x64(row.x64):
        return check_and_time(row, row.build(row.like is None))


def check_and_time(row: Row, contest: Contest) -> Measurement:
    compiled = contest.ours.compiled.result()
    memory, elements = (
        compiled.memory_analysis(),
        sum(x.size for x in jax.tree.leaves((contest.ours.args, compiled.out_info))),
    )
    moved = memory.argument_size_in_bytes + memory.output_size_in_bytes
    graph = in_one_graph(contest.ours, memory.output_size_in_bytes) if on_gpu() and row.title else None
    check(row.name, contest)
    limits = {} if row.growth else _limits(contest.ours, moved - contest.unread_bytes)
    for _ in range(3):
        ours, floor, *others = microseconds([contest.ours, _probe(), *limits.values(), *chain(*contest.peers.values())])
        _floors.append(floor)
        if not on_gpu() or floor <= 1.25 * statistics.median(_floors):
            break
    times = iter(others)
    limit_times = {name: next(times) for name in limits}
    peers = {name: list(islice(times, len(calls))) for name, calls in contest.peers.items() if calls}
    on_device = graph and _time_alone(graph[0]) / graph[1]
    return Measurement(contest.size, ours, peers, limit_times, elements, moved, memory.temp_size_in_bytes, on_device)
