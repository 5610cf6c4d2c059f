"""A `View` of overlapping patches: its form in plain JAX, its contest and its row."""

from typing import Any

import jax
import jax.numpy as jnp

import jax_ops as jo
from benchmarks.contest import Contest, batch_of
from benchmarks.rows import Benchmark, Row, Small, job
from benchmarks.streaming import sampled_jax, streaming_contest, wide_noise


def contest(peers: bool, *, channels: int = 64) -> Contest:
    """The gradient of 3 x 3 patches of a batch of maps."""
    x = wide_noise((batch_of(32), 112, 112, channels), jnp.float32)
    g = wide_noise((len(x), 110, 110, 3, 3, channels), jnp.float32, 1)

    def ours(x: Any) -> Any:
        return jo.view(x).unfold(3, axis=1).unfold(3, axis=2).transpose(0, 1, 2, 4, 5, 3).copy()

    def plain(x: Any) -> Any:
        return jnp.stack([jnp.stack([x[:, i : i + 110, j : j + 110] for j in range(3)], 3) for i in range(3)], 3)

    return streaming_contest(
        peers, x, sampled_jax(jax.linear_transpose(ours, x), g), lambda: sampled_jax(jax.linear_transpose(plain, x), g)
    )


BENCHMARK = Benchmark(
    place=150,
    rows={"others": [Row("patches-grad", "the gradient of 3 x 3 patches", job(contest))]},
    checks=[Small(contest, channels=1)],
)
