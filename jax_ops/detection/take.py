"""Gathering with padded indices."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core.checks import Checks

_check = Checks("take_valid")


def take_valid(x: ArrayLike, indices: ArrayLike, *, fill: ArrayLike = 0) -> Array:
    """Gathers rows of `x`, giving `fill` for padding, where `x[indices]` would wrap around to the last row.

    Rows that are not taken get a gradient of exactly 0. A row taken several times sums its gradient in a fixed order.

    Args:
        x: `[..., N, *rest]`, of any dtype.
        indices: Integers `[..., K]`; their leading axes are the batch axes. Any outside `0 .. N-1` is padding.
        fill: A scalar, or a row that broadcasts to `rest`. It is converted to the dtype of `x`.

    Returns:
        `[..., K, *rest]`, with the dtype of `x`.

    Examples:
        >>> jo.take_valid(jnp.array([10, 20, 30]), jnp.array([2, 0, -1]))
        Array([30, 10,  0], dtype=int32)
    """
    x, indices, fill = _check.array("x", x), _check.integers("indices", indices), _check.array("fill", fill)
    return _take_valid(x, indices, fill)  # type: ignore[no-any-return]


@jax.jit
def _take_valid(x: Array, indices: Array, fill: Array) -> Array:
    if indices.ndim == 0:
        _check.fail(ValueError, "indices", "have shape [..., K]", indices.shape)
    batch = indices.shape[:-1]
    if x.ndim < indices.ndim or x.shape[: len(batch)] != batch:
        form = ", ".join([*map(str, batch), "N", "..."])
        _check.fail(ValueError, "x", f"have shape ({form}) to match indices {indices.shape}", x.shape)
    n, rest = x.shape[len(batch)], x.shape[indices.ndim :]
    _check.count("the number of rows", n, limit=2**31 - 1)
    if fill.ndim > len(rest) or any(a not in (1, b) for a, b in zip(fill.shape[::-1], rest[::-1], strict=False)):
        _check.fail(ValueError, "fill", f"be a scalar or broadcast to a row's shape {rest}", f"shape {fill.shape}")

    # Narrow indices are widened before the comparison, and wide ones narrowed after it.
    indices = indices.astype(jnp.int64 if indices.dtype.itemsize == 8 else jnp.int32)
    valid = (indices >= 0) & (indices < n)
    if n == 0:
        x = jnp.pad(x, [(0, int(axis == len(batch))) for axis in range(x.ndim)])
    rows = _gather(x, jnp.where(valid, indices, 0).astype(jnp.int32))
    return jnp.where(_over_rows(valid, rows), rows, fill.astype(x.dtype))


def _over_rows(a: Array, rows: Array) -> Array:
    return jax.lax.expand_dims(a, range(a.ndim, rows.ndim))


def _take(x: Array, indices: Array, mode: str) -> Array:
    return jnp.take_along_axis(x, _over_rows(indices, x), axis=indices.ndim - 1, mode=mode, fill_value=0)


def _mapped_like(x: Array, indices: Array) -> Array:
    """`x`, mapped and sharded by any `vmap` that maps `indices`."""
    return jnp.where(_over_rows(indices.any(-1), x), x, x)


@jax.custom_jvp
def _gather(x: Array, indices: Array) -> Array:
    if jax.typeof(indices).sharding.mesh.explicit_axes:  # JAX cannot infer how a gather from a shared x is sharded
        x = _mapped_like(x, indices)
    return _take(x, indices, "clip")


@_gather.defjvp
def _gather_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The same gather, written so that its transpose is repeatable.

    A plain gather transposes to a scatter, which adds repeated indices with atomics on the GPU. Here indices are
    sorted, only the first of each run is gathered, and a scan copies it along the run. That transposes to a sum over
    each run, in a fixed order, and to scatters that never collide, not even between batch items that share `x`.
    """
    (x, indices), (tangent, _) = primals, tangents
    if indices.shape[-1] == 0:
        return _gather(x, indices), _take(tangent, indices, "clip")
    axis = indices.ndim - 1
    order = jnp.argsort(indices, axis=axis)
    ranked = jnp.take_along_axis(indices, order, axis=axis)
    starts = jnp.diff(ranked, axis=axis, prepend=-1) != 0
    heads = _take(_mapped_like(tangent, indices), jnp.where(starts, ranked, x.shape[axis]), "fill")
    wide = heads.astype(jnp.float32) if heads.dtype.itemsize < 4 else heads

    def carry(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], jnp.where(_over_rows(right[0], right[1]), right[1], left[1])

    _, runs = jax.lax.associative_scan(carry, (starts, wide), axis=axis)
    return _gather(x, indices), _take(runs, jnp.argsort(order, axis=axis), "clip").astype(tangent.dtype)
