"""Reverse over reverse for a format 1 program, which holds the Hessian's product with a vector but not its transpose.

The two are equal unless the function has custom rules or `stop_gradient`, and the file does not say if it has. So a few
random vectors test that on each call. If it fails, the transpose is computed one element at a time.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops.programs.stablehlo import Module

Vector = dict[int, Array]
_PROBES = 3
_EPSILONS = {"bf16": 2.0**-7, "f16": 2.0**-10, "f32": 2.0**-23}


def tolerance(module: Module, platforms: Sequence[str]) -> float:
    """Half of the digits of the coarsest type that the module computes in."""
    with module.opened() as parsed:
        text = parsed.operation.get_asm(large_elements_limit=1)
    epsilon = next((value for name, value in _EPSILONS.items() if f"{name}>" in text), 2.0**-52)
    if "cuda" in platforms and "f32>" in text and ("dot_general" in text or "convolution" in text):
        epsilon = max(epsilon, 2.0**-10)  # TF32
    return float(epsilon**0.5)


def transpose(
    matrix: Callable[[Vector, Iterable[int]], Vector], vector: Vector, wanted: Sequence[int], tolerance: float
) -> Vector:
    """The `wanted` arrays of the transpose's product with `vector`. `matrix` gives those of the plain product."""
    guess = matrix(vector, wanted)
    real = jnp.finfo(jnp.result_type(jnp.float32, *(x for x in guess.values() if x.dtype.itemsize > 4))).dtype
    parts = [(i, unit) for i, x in guess.items() for unit in (1, 1j)[: 1 + jnp.iscomplexobj(x)]]
    ends = list(itertools.accumulate((guess[i].size for i, _ in parts), initial=0))

    def unravel(flat: Array) -> Vector:
        found = {i: jnp.zeros(x.shape, x.dtype) for i, x in guess.items()}
        for (i, unit), (begin, end) in zip(parts, itertools.pairwise(ends), strict=True):
            found[i] += jax.lax.slice(flat, [begin], [end]).reshape(guess[i].shape).astype(guess[i].dtype) * unit
        return found

    def terms(a: Vector, b: Vector) -> Array:
        return jnp.concatenate([(a[i] * b[i]).real.astype(real).ravel() for i in a])

    def exact_terms(probe: Vector) -> Array:
        return terms(vector, matrix(probe, vector))

    def agrees(key: Array) -> Any:
        probe = unravel(jax.random.normal(key, (ends[-1],), real))
        a, b = terms(probe, guess), exact_terms(probe)
        scale = jnp.maximum(jnp.abs(a).max(initial=0), jnp.abs(b).max(initial=0))
        a, b = (x / jnp.where(scale > 0, scale, 1) for x in (a, b))  # or their squares could underflow
        return abs(a.sum() - b.sum()) <= tolerance * (jnp.linalg.norm(a) + jnp.linalg.norm(b))

    def by_element() -> Vector:
        places = jnp.arange(ends[-1])
        flat = jax.lax.map(lambda place: exact_terms(unravel((places == place).astype(real))).sum(), places)
        return {i: x.conj() for i, x in unravel(flat).items()}

    symmetric = jax.lax.map(agrees, jax.random.split(jax.random.key(0, impl="threefry2x32"), _PROBES)).all()
    finite = jnp.stack([jnp.isfinite(x).all() for x in guess.values()]).all()
    found = jax.lax.cond(symmetric | ~finite, lambda: guess, by_element)
    return {i: found[i] for i in wanted}
