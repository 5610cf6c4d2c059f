"""`apply_updates` inside a `scan`: its form in plain JAX, its contest and its rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_ops as jo
from benchmarks.contest import Contest, by_device
from benchmarks.elementwise.cast import stochastic_bfloat16
from benchmarks.rows import Benchmark, Small, job, streaming_target, tenfold
from benchmarks.streaming import sampled_jax, streaming_contest, wide_noise

STEPS = 20  # of the scan, over which the copy of the parameters into the loop is spread


def in_jax(params: list[Array], updates: list[Array], *, key: Array) -> list[Array]:
    sums = (x.astype(jnp.float32) + update for x, update in zip(params, updates, strict=True))
    return [stochastic_bfloat16(x, jax.random.fold_in(key, i)) for i, x in enumerate(sums)]


def contest(peers: bool, layers: int = 96, side: int = 1024) -> Contest:
    """Each layer has a square matrix and two vectors."""
    shapes = [(side,), (side,), (side, side)] * by_device(gpu=layers, cpu=max(layers // 16, 1))
    params = [wide_noise(shape, jnp.bfloat16) for shape in shapes]
    updates, keys = [x / 64 for x in params], jax.random.split(jax.random.key(0), STEPS)

    def scanned(apply: Callable[..., Any]) -> Callable[..., Any]:
        return lambda params, updates, keys: jax.lax.scan(
            lambda p, key: (apply(p, updates, key=key), None), params, keys
        )[0]

    made = streaming_contest(
        peers,
        params[-1],
        sampled_jax(scanned(jo.apply_updates), params, updates, keys),
        lambda: sampled_jax(scanned(in_jax), params, updates, keys, tolerance=0.03),
    )
    return replace(made, size=f"{len(params)} leaves of up to {made.size}")


BENCHMARK = Benchmark(
    place=126,
    rows={
        "targets": [
            streaming_target(
                "update", "`apply_updates`", f"{STEPS} steps of a `scan`", job(contest), 4, aim=320 * STEPS
            )
        ],
        "tenfold": [tenfold("update", "sides of 3,238", contest, side=3238)],
    },
    checks=[Small(contest, layers=1, side=32)],
)
