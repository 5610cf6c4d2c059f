"""Gathers of rows whose gradients are summed in a fixed order. The indices' leading axes are batch axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad, batching, mlir

from jax_ops.core import compat

_FEW_INDICES, _SHORT_ROW = 128, 16
# A scan by doubling makes log K passes and not two, but compiles in under half the time of `associative_scan`.
_FEW_ELEMENTS = 2**13


def _with_a_row(x: Array, axis: int) -> Array:
    """Gives an empty array one row, since XLA cannot gather from an empty axis."""
    return jnp.pad(x, [(0, int(a == axis)) for a in range(x.ndim)]) if x.shape[axis] == 0 else x


def over_rows(a: Array, rows: Array) -> Array:
    """Something that has one value for each row, with the axes of a row."""
    return jax.lax.expand_dims(a, range(a.ndim, rows.ndim))


def _take(x: Array, indices: Array, mode: str) -> Array:
    return jnp.take_along_axis(x, over_rows(indices, x), axis=indices.ndim - 1, mode=mode, fill_value=0)


def _mapped_like(x: Array, indices: Array) -> Array:
    """`x`, mapped and sharded by any `vmap` that maps `indices`."""
    return jnp.where(over_rows(indices[..., :1].any(-1), x), x, x)


def take_rows(x: Array, indices: Array) -> Array:
    """A plain gather, with the derivatives of `take_repeatably`."""
    x = _with_a_row(x, indices.ndim - 1)
    constant = jax.lax.stop_gradient(x)
    if jax.typeof(indices).sharding.mesh.explicit_axes:  # JAX cannot infer how a gather from a shared x is sharded
        constant = _mapped_like(constant, indices)
    rows: Array = _gathered_p.bind(_take(constant, indices, "clip"), x, indices, vmaps=())[0]
    return rows


def _gathered_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, vmaps: Sequence[Any]) -> tuple[Any, Any]:
    def take(x: Array, indices: Array) -> Array:
        return take_repeatably(partial(take_distinct, x), indices)

    mapped: Callable[..., Array] = take
    for rows_axis, *in_axes in vmaps:
        mapped = jax.vmap(mapped, tuple(in_axes), rows_axis)
    return _gathered_p.bind(*primals, vmaps=vmaps), [mapped(ad.instantiate_zeros(tangents[1]), primals[2])]


def _gathered_batch(arrays: Sequence[Array], axes: Sequence[int | None], *, vmaps: Sequence[Any]) -> tuple[Any, Any]:
    return _gathered_p.bind(*arrays, vmaps=(*vmaps, tuple(axes))), axes[:1]


# `(rows, x, indices) -> rows`, where `vmaps` lists the operands' axes in each `vmap`, from the innermost. JAX would
# drop a `custom_jvp` when it linearises a loop, and an outer gradient would then be the plain gather's scatter.
_gathered_p = compat.new_primitive("jax_ops_gathered")
_gathered_p.def_abstract_eval(lambda rows, *_, vmaps: [rows])
mlir.register_lowering(_gathered_p, lambda ctx, rows, *_, vmaps: [rows])
ad.primitive_jvps[_gathered_p] = _gathered_jvp
batching.primitive_batchers[_gathered_p] = _gathered_batch


def take_distinct(x: Array, indices: Array) -> Array:
    """`take_valid` for indices that repeat only as padding. `x` may have batch axes of size 1.

    Its transpose is a scatter that never collides, not even between batch items that share `x`.
    """
    n = x.shape[indices.ndim - 1]
    x = _mapped_like(_with_a_row(x, indices.ndim - 1), indices)
    return _take(x, jnp.where((indices >= 0) & (indices < n), indices, x.shape[indices.ndim - 1]), "fill")


def take_repeatably(take: Callable[[Array], Array], indices: Array) -> Array:
    """`take(indices)`, with a transpose that is repeatable. `take` sees each index once, and must give zeros for -1.

    A plain gather transposes to a scatter, which adds repeated indices with atomics on the GPU. Here indices are
    sorted, only the first of each run is gathered, and a scan copies it along the run. That transposes to a sum over
    each run, in a fixed order.
    """
    axis = indices.ndim - 1
    if indices.shape[axis] == 0:
        return take(indices)
    if isinstance(indices.shape[axis], int) and indices.shape[axis] <= _FEW_INDICES:
        row = jax.eval_shape(take, indices).shape[axis + 1 :]
        if all(isinstance(size, int) for size in row) and math.prod(row) <= _SHORT_ROW:
            return _take_by_comparing(take, indices)
    order = jnp.argsort(indices, axis=axis)
    ranked = jnp.take_along_axis(indices, order, axis=axis)
    starts = _shifted(ranked, axis, 1, -1) != ranked
    heads = take(jnp.where(starts, ranked, -1))
    runs = heads.astype(jnp.float32) if heads.dtype.itemsize < 4 else heads

    def carry(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], jnp.where(over_rows(right[0], right[1]), right[1], left[1])

    size = math.prod(runs.shape[axis:])
    if isinstance(size, int) and size <= _FEW_ELEMENTS:
        for step in (2**i for i in range((indices.shape[axis] - 1).bit_length())):
            same = _shifted(ranked, axis, step, -1) == ranked
            runs += jnp.where(over_rows(same, runs), _shifted(runs, axis, step, 0), 0)
    elif isinstance(indices.shape[axis], int):
        _, runs = jax.lax.associative_scan(carry, (starts, runs), axis=axis)
    else:
        runs = _double_while_needed(runs, ranked)
    return _take(runs, jnp.argsort(order, axis=axis), "clip").astype(heads.dtype)


def _take_by_comparing(take: Callable[[Array], Array], indices: Array) -> Array:
    """For a few short rows. It compares each index with every other, which compiles in a fraction of the time."""
    axis = indices.ndim - 1
    same = indices[..., :, None] == indices[..., None, :]
    earlier = jax.lax.broadcast_to_rank(jnp.tri(indices.shape[axis], k=-1, dtype=bool), same.ndim)
    heads = take(jnp.where((same & earlier).any(-1), -1, indices))
    rows = jnp.expand_dims(heads.astype(jnp.float32) if heads.dtype.itemsize < 4 else heads, axis)
    return jnp.where(over_rows(same, rows), rows, 0).sum(axis + 1).astype(heads.dtype)


def _double_while_needed(runs: Array, ranked: Array) -> Array:
    """The scan by doubling for a symbolic count. Only a loop of fixed length transposes, so it skips spare passes."""
    axis = ranked.ndim - 1
    count = ranked.shape[axis]

    def shifted(x: Array, step: Array, fill: int) -> Array:
        widths = [(count * (a == axis), 0, 0) for a in range(x.ndim)]
        return jax.lax.dynamic_slice_in_dim(jax.lax.pad(x, np.array(fill, x.dtype), widths), count - step, count, axis)

    def double(runs: Array, step: Array) -> Array:
        same = shifted(ranked, step, -1) == ranked
        return runs + jnp.where(over_rows(same, runs), shifted(runs, step, 0), 0)

    def maybe_double(runs: Array, step: Array) -> tuple[Array, None]:
        return jax.lax.cond(step < count, double, lambda runs, _: runs, runs, step), None

    return jax.lax.scan(maybe_double, runs, jnp.array([2**i for i in range(31)], np.int32))[0]


def _shifted(x: Array, axis: int, step: int, fill: int) -> Array:
    widths = [(step, -step, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
    return jax.lax.pad(x, np.array(fill, x.dtype), widths)
