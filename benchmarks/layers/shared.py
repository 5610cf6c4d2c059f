"""What the benchmarks of the fused layers share: their inputs, and a comparison of part of each result."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from benchmarks import workloads
from benchmarks.contest import jax_call, relative_error


def random_arrays(dtype: Any, *shapes: tuple[int, ...]) -> list[Array]:
    return [workloads.noise(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def middle_samples(arrays: Any) -> np.ndarray:
    """A stretch from the middle of each array, of JAX or of torch."""
    stretches = [x.reshape(-1)[len(x.reshape(-1)) // 2 :][:20_000] for x in arrays]
    parts = [np.asarray(x, np.float32) if isinstance(x, Array) else x.detach().float().cpu().numpy() for x in stretches]
    return np.stack([np.resize(part, 20_000) for part in parts])


def worst_error(got: np.ndarray, expected: np.ndarray) -> float:
    return max(map(relative_error, got, expected))


def in_jax(function: Callable[..., Any], *args: Any, tolerance: float, unaligned: bool = False) -> Any:
    answer = lambda result: middle_samples(jax.tree.leaves(result))  # noqa: E731
    return jax_call(function, *args, tolerance=tolerance, unaligned=unaligned, answer=answer)
