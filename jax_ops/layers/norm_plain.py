"""The passes of csrc/layers/norm.h in `jax.numpy`. They are the kernels' plain forms, and give their derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core.axes import in_parts, resized
from jax_ops.core.library import computed_in


def widened(x: Array) -> Array:
    return x.astype(computed_in(x.dtype))


def centred(x: Array, mean: Array) -> Array:
    return widened(x) - mean[..., None, :]


def _bit_places(like: Array, rank: int) -> Array:
    """A byte of the ReLU's mask has a bit for each channel in 16 bytes of a row."""
    return jax.lax.broadcast_to_rank(np.arange(16 // like.dtype.itemsize, dtype=np.uint8), rank)


def masked(values: Array, mask: Array | None, like: Array) -> Array:
    if mask is None:
        return values
    places = _bit_places(like, mask.ndim + 1)
    bits = (mask[..., None] >> places & 1).reshape(*mask.shape[:-1], mask.shape[-1] * places.size)
    return jnp.where(resized(bits, -1, like.shape[-1]) == 1, values, 0)


def _mask_of(on: Array, like: Array) -> Array:
    places = _bit_places(like, on.ndim + 1)
    return (in_parts(on, -1, places.size).astype(np.uint8) << places).sum(-1, np.uint8)


def moments(x: Array, *, part_rows: int, **_: Any) -> list[Array]:
    """Values are measured from the first of their part, so a large mean cancels before anything is squared."""
    parts, present = (in_parts(values, -2, part_rows) for values in (x, jnp.ones((x.shape[-2], 1), bool)))
    present = jax.lax.broadcast_to_rank(present, parts.ndim)
    shift = widened(jax.lax.stop_gradient(parts[..., 0, :]))
    deviations = jnp.where(present, centred(parts, shift), 0)
    total = deviations.sum(-2)
    mean = total / present.astype(total.dtype).sum(-2)
    squares = (deviations * deviations).sum(-2) - mean * total
    return [shift + mean, jnp.where(squares < 0, 0, squares)]


def before_relu(x: Array, residual: Any, mean: Array, factor: Array, bias: Array, *own: Any) -> Array:
    """`own` is the residual's mean and factor, or two `None`s."""
    y = centred(x, mean) * factor[..., None, :] + bias[..., None, :]
    if residual is not None:
        y += widened(residual) if own[0] is None else centred(residual, own[0]) * own[1][..., None, :]
    return y


def normalize(x: Array, *rest: Any, relu: bool, both: bool, **_: Any) -> list[Array]:
    y = before_relu(x, *rest)
    result = (jnp.where(y <= 0, 0, y) if relu else y).astype(x.dtype)
    return [result, _mask_of(y > 0, x)] if both else [result]


def constants_gradient(
    cotangent: Array, x: Array, mean: Array, mask: Array | None, *, part_rows: int, **_: Any
) -> list[Array]:
    passed = masked(widened(cotangent), mask, x)
    return [in_parts(values, -2, part_rows).sum(-2) for values in (passed, passed * centred(x, mean))]


def inputs_gradient(
    cotangent: Array, x: Any, factor: Array, mean: Any, offset: Any, coefficient: Any, mask: Any, both: bool, **_: Any
) -> list[Array]:
    passed = masked(cotangent, mask, cotangent)
    total = widened(passed) * factor[..., None, :]
    if x is not None:
        total += offset[..., None, :] + centred(x, mean) * coefficient[..., None, :]
    return [total.astype(cotangent.dtype), passed][: 1 + both]
