"""Batch normalisation with a residual and a ReLU, and its derivative.

Kernels read and write the large arrays, one image per batch item. Arithmetic on per-channel vectors is left to XLA,
which therefore also sums the statistics over devices.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_ops.core.options import chosen_implementation
from jax_ops.core.primitive import unless_zero
from jax_ops.layers import norm_primitives as primitives


class Branch(NamedTuple):
    """An array `[N, rows, C]` to normalise, and its constants `[C]`."""

    x: Array
    scale: Array
    bias: Array
    mean: Array
    var: Array


@dataclass(frozen=True)
class Mode:
    training: bool  # a promise that each branch's mean and variance are `statistics` of its array
    relu: bool
    axis_name: Hashable | None
    masked: bool = False  # whether to return the ReLU's bits
    implementation: str = field(default_factory=lambda: chosen_implementation.value)


def _as_implemented(rule: Callable[[Mode, Any, Any], Any]) -> Callable[[Mode, Any, Any], Any]:
    """JAX calls a custom rule later, when the `options` block around the op may have ended."""

    def run(mode: Mode, primals: Any, tangents: Any) -> Any:
        with chosen_implementation(mode.implementation):
            return rule(mode, primals, tangents)

    return run


def _mean_of(sums: Array, x: Array, mode: Mode) -> Array:
    """Over the whole batch, from sums `[N, ..., C]` over parts of `x`."""
    mean = sums.sum(range(sums.ndim - 1)) / jnp.maximum(jnp.asarray(x.shape[0] * x.shape[1], sums.dtype), 1)
    return mean if mode.axis_name is None else jax.lax.pmean(mean, mode.axis_name)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def statistics(mode: Mode, x: Array) -> tuple[Array, Array]:
    """The mean and the biased variance."""
    part_rows = primitives.rows_a_part(x)
    means, squares = primitives.moments(x, part_rows=part_rows)
    left = x.shape[1] - part_rows * jnp.arange(means.shape[1])
    counts = jnp.minimum(left, part_rows).astype(means.dtype)[None, :, None]

    # The first mean has the rounding error of a long sum of large numbers. The deviations from it correct that.
    rough = _mean_of(counts * means, x, mode)
    deviations = means - rough[None, None]
    error = _mean_of(counts * deviations, x, mode)
    mean_square = _mean_of(squares + counts * deviations**2, x, mode)
    return rough + error, jnp.maximum(mean_square - error**2, 0)


def _statistics_tangents(sums: list[Array], x: Array, mode: Mode) -> tuple[Array, Array]:
    return _mean_of(sums[0], x, mode), 2 * _mean_of(sums[1], x, mode)


@statistics.defjvp
@_as_implemented
def _statistics_jvp(mode: Mode, primals: Any, tangents: Any) -> Any:
    (x,), (x_dot,) = primals, tangents
    mean, var = statistics(mode, x)
    _, *sums = primitives.inputs_tangent((jnp.zeros_like(mean), None, x, mean), (x_dot, None))
    return (mean, var), _statistics_tangents(sums, x, mode)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def normalize_and_add(
    mode: Mode, branches: list[Branch], residual: Array | None, epsilon: Array
) -> tuple[Array, Array | None]:
    """Adds two normalised branches, or one and perhaps a residual. Also returns the mask."""
    factors = [branch.scale * jax.lax.rsqrt(branch.var + epsilon) for branch in branches]
    main, *rest = branches
    second, *constants = (rest[0].x, rest[0].mean, factors[1]) if rest else (residual, None, None)
    bias = sum((branch.bias for branch in rest), main.bias)
    y, *mask = primitives.normalize(
        main.x, second, main.mean, factors[0], bias, *constants, relu=mode.relu, both=mode.masked
    )
    return y, mask[0] if mask else None


def _dense(tangent: Any, like: Array) -> Any:
    return jnp.zeros_like(like) if unless_zero(tangent) is None else tangent


@partial(normalize_and_add.defjvp, symbolic_zeros=True)
@_as_implemented
def _jvp(mode: Mode, primals: Any, tangents: Any) -> Any:
    """In training it finds the statistics' tangents afresh, so that they transpose in one kernel with the rest."""
    (branches, _, epsilon), (branches_dot, residual_dot, epsilon_dot) = primals, tangents
    y, mask = normalize_and_add(replace(mode, masked=mode.relu), *primals)
    residual_dot, terms = unless_zero(residual_dot), []
    for (x, scale, _, mean, var), branch_dot in zip(branches, branches_dot, strict=True):
        inverse = jax.lax.rsqrt(var + epsilon)
        factor = scale * inverse
        mean_dot, var_dot = _dense(branch_dot.mean, mean), _dense(branch_dot.var, var)
        if unless_zero(branch_dot.x) is not None:
            centre = (x, mean) if mode.training else (None, None)
            term, *sums = primitives.inputs_tangent((factor, mask, *centre), (branch_dot.x, residual_dot))
            terms.append(term)
            residual_dot = None
            if sums:
                mean_dot, var_dot = _statistics_tangents(sums, x, mode)
        if any(unless_zero(tangent) is not None for tangent in (*branch_dot[1:], epsilon_dot)):
            inverse_dot = -0.5 * inverse / (var + epsilon) * (var_dot + _dense(epsilon_dot, epsilon))
            factor_dot = _dense(branch_dot.scale, var) * inverse + scale * inverse_dot
            bias_dot = _dense(branch_dot.bias, var) - factor * mean_dot
            terms += primitives.constants_tangent((x, mean, mask), (bias_dot, factor_dot))
    if residual_dot is not None:
        terms += primitives.inputs_tangent((jnp.ones_like(factor), mask, None, None), (residual_dot, None))

    kept = mask if mode.masked else None
    no_tangent = None if kept is None else SymbolicZero(jax.typeof(kept).to_tangent_aval())
    return (y, kept), (sum(terms[1:], terms[0]), no_tangent)
