"""The multi-scale deformable attention of Deformable DETR and its successors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core import library
from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.sampling.points.operands import as_map, as_numbers, check_sizes
from jax_ops.sampling.points.primitives import sample
from jax_ops.sampling.points.sampler import MAX_LEVELS, Sampler

_check = Checks("deformable_attention")


def deformable_attention(
    value: ArrayLike,
    level_sizes: Sequence[Sequence[int]] | ArrayLike,
    locations: ArrayLike,
    weights: ArrayLike,
    *,
    points_per_level: Sequence[int] | None = None,
    mode: str = "bilinear",
    from_logits: bool = False,
) -> Array:
    """For each head of each query, the weighted sum of a few samples from a pyramid of maps.

    Beyond a level lie zeros. A point with a NaN coordinate is void: it adds 0, and its gradients are 0. The result is
    differentiable in the value, the locations and the weights, to any order, and every gradient is repeatable bit for
    bit. The backward pass keeps only those three. Batch axes broadcast as in NumPy, without a copy.

    Args:
        value: `[..., S, M, D]`, for `M` heads of `D` channels. Its `S` pixels are the levels, row by row and end to
            end. It is float16, bfloat16, float32 or float64. Integers and bools become float32.
        level_sizes: The static `(H, W)` of each of up to 8 levels.
        locations: `[..., Q, M, K, 2]`, as `(x, y)` from 0 to 1 between a level's outer edges. The `K` points are listed
            level by level. Keep them in float32, since 16 bits cannot place a point on a large map.
        weights: `[..., Q, M, K]`. Locations, weights and sums are float64 if the value is, else float32.
        points_per_level: How many of the `K` points each level has. By default they are split evenly.
        mode: `"bilinear"`, or `"discrete"`, which reads the one pixel `trunc(x * W + 0.5)`, clamped to the level, as
            RT-DETRv2 and D-FINE may. The locations then get no gradient.
        from_logits: Whether to take a softmax of the weights over `K` first.

    Returns:
        `[..., Q, M, D]`, with the dtype of the value.

    Examples:
        >>> value = jnp.array([10.0, 20.0, 30.0, 40.0, 100.0]).reshape(5, 1, 1)  # levels of 1 x 4 and 1 x 1
        >>> locations, weights = jnp.array([[[[0.5, 0.5], [0.5, 0.5]]]]), jnp.array([[[1.0, 0.5]]])
        >>> jo.deformable_attention(value, [(1, 4), (1, 1)], locations, weights)
        Array([[[75.]]], dtype=float32)
    """
    sizes = _level_sizes(level_sizes)
    counts = None if points_per_level is None else _check.integer_tuple("points_per_level", points_per_level, minimum=0)
    if counts is not None and len(counts) != len(sizes):
        _check.fail(ValueError, "points_per_level", f"have an entry for each of the {len(sizes)} levels", counts)
    return _attend(
        _check.array("value", value),
        _check.array("locations", locations),
        _check.array("weights", weights),
        sizes=sizes,
        counts=counts,
        mode=_check.choice("mode", mode, ("bilinear", "discrete")),
        from_logits=_check.flag("from_logits", from_logits),
    )


def _is_size(size: Any) -> bool:
    """Whether it is a slice of an array's shape, which needs none of the slower checks."""
    return type(size) is tuple and len(size) == 2 and type(size[0]) is type(size[1]) is int and min(size) >= 0


def _level_sizes(level_sizes: Any) -> tuple[tuple[int, int], ...]:
    if type(level_sizes) in (list, tuple) and 1 <= len(level_sizes) <= MAX_LEVELS and all(map(_is_size, level_sizes)):
        return tuple(level_sizes)
    if any(map(jax.export.is_symbolic_dim, jax.tree.leaves(level_sizes))):
        _check.fail(ValueError, "level_sizes", "be static, not symbolic", level_sizes)
    sizes = _check.concrete("level_sizes", level_sizes)
    if sizes.ndim != 2 or sizes.shape[1] != 2:
        _check.fail(ValueError, "level_sizes", "be a list of (height, width)", sizes.tolist())
    if not 1 <= len(sizes) <= MAX_LEVELS:
        _check.fail(ValueError, "level_sizes", f"have from 1 to {MAX_LEVELS} levels", len(sizes))
    if sizes.dtype.kind not in "iu" or np.any(sizes < 0):
        kind = ValueError if sizes.dtype.kind == "i" else TypeError
        _check.fail(kind, "level_sizes", "be integers from 0 up", sizes.tolist())
    return tuple(map(tuple, sizes.tolist()))


@jit(static_argnames=("sizes", "counts", "mode", "from_logits"))
def _attend(
    value: Array,
    locations: Array,
    weights: Array,
    *,
    sizes: tuple[tuple[int, int], ...],
    counts: tuple[int, ...] | None,
    mode: str,
    from_logits: bool,
) -> Array:
    _check.rank("value", value, "S", "M", "D")
    _check.rank("locations", locations, "Q", "M", "K", "2")
    (pixels, heads, channels), points = value.shape[-3:], locations.shape[-2]
    if pixels != (total := sum(height * width for height, width in sizes)):
        _check.fail(ValueError, "value", f"have shape [..., {total}, M, D] to match level_sizes {sizes}", value.shape)
    if locations.shape[-3] != heads:
        hint = "Merge their axes of levels and points into one." * (locations.shape[-3] == len(sizes))
        expected = f"have shape [..., Q, {heads}, K, 2] to match value {value.shape}"
        _check.fail(ValueError, "locations", expected, locations.shape, hint)
    if weights.shape[-3:] != locations.shape[-4:-1]:
        expected = f"end in {locations.shape[-4:-1]} to match locations {locations.shape}"
        _check.fail(ValueError, "weights", expected, weights.shape)
    batch = BatchShape(_check, value, 3)
    batch.array("locations", locations, locations.shape[-4:], f"value {value.shape}", adds_axes=True)
    batch.array("weights", weights, weights.shape[-3:], f"locations {locations.shape}", adds_axes=True)
    check_sizes(_check, sum(sizes, ()), pixels, heads, channels)
    if counts is None:
        if _check.static(points) % len(sizes):
            expected = f"have the same number of points on each of the {len(sizes)} levels"
            _check.fail(ValueError, "locations", expected, locations.shape, "Otherwise pass points_per_level.")
        counts = (points // len(sizes),) * len(sizes)
    elif sum(counts) != points:
        _check.fail(ValueError, "points_per_level", f"add up to the {points} points of locations", counts)

    levels = tuple((*size, count) for size, count in zip(sizes, counts, strict=True))
    sampler = Sampler(mode, "border" if mode == "discrete" else "zeros", "unit", levels=levels)
    value = jnp.expand_dims(as_map(_check, "value", value), -4)
    locations = as_numbers(_check, "locations", locations, value)
    weights = as_numbers(_check, "weights", weights, value)
    if not from_logits:
        return sample(value, locations, weights, sampler)

    @jax.checkpoint
    def of_logits(value: Array, locations: Array, logits: Array) -> Array:
        return sample(value, locations, jax.nn.softmax(logits.astype(library.computed_in(value.dtype))), sampler)

    result: Array = of_logits(value, locations, weights)
    return result
