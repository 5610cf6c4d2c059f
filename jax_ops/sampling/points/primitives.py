"""The three primitives of the point ops, which are closed under differentiation.

All are gradients of one sum (see csrc/sampling/points/points.h) that is linear in each of the map, the samples and the
points' weights. So the tangent of one of those takes its place, and a transpose is another of the three. A tangent of
the coordinates multiplies the weights, in a call whose sampler is differentiated once more.

    map      [H, W, M, D]     coordinates  [Q, M, K, 2]
    samples  [Q, M, D]        weights      [Q, M, K], or None for ones
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core import compat, library
from jax_ops.core.limits import MAX_BLOCKS, Sizes
from jax_ops.core.plain import Summed, sum_over
from jax_ops.core.primitive import Linear, Op, Tangent
from jax_ops.core.stand_in import with_derivatives_of
from jax_ops.sampling.points import plain
from jax_ops.sampling.points.sampler import Sampler
from jax_ops.sampling.taps import BYTES, sampled_dtype

_SORT_SCRATCH = 2**17  # CUB's, for a sort so small that the rest of the scratch has no room for it


def sample(features: Array, coordinates: Array, weights: Array | None, sampler: Sampler) -> Array:
    """The weighted sum of each query's points, on checked operands."""
    operands = features, coordinates, weights
    every = compat.varying_axes(*jax.tree.leaves(operands))
    if features.dtype not in BYTES and (features.dtype.itemsize >= 4 or compat.varying_axes(features) == every):
        return _sample(*operands, sampler=sampler)[0]

    def in_float32(features: Array, *points: Array | None) -> list[Array]:
        """The gradients' kernels take no bytes, and `shard_map` would add up a shared map's gradients in 16 bits."""
        return [_sample(features.astype(np.float32), *points, sampler=sampler)[0].astype(sampled_dtype(features.dtype))]

    return with_derivatives_of(in_float32, _sample(*jax.lax.stop_gradient(operands), sampler=sampler), *operands)[0]


def _total(terms: Sequence[Array]) -> Array | None:
    return sum(terms[1:], terms[0]) if terms else None


def _times(x: Array, weights: Array | None, dtype: Any) -> Array:
    return x.astype(dtype) if weights is None else x.astype(dtype) * weights.astype(dtype)


def _as_cotangent(gradient: Array, like: Linear) -> Array:
    """The kernel's gradient is float32 at least, so that a shared operand's is rounded once."""
    return sum_over(gradient, [axis for axis in like.shared if gradient.shape[axis] != 1]).astype(like.core.dtype)


def _product_rule(
    op: Callable[..., list[Array]], operands: Sequence[Any], tangents: Sequence[Any], *, sampler: Sampler, **params: Any
) -> Any:
    """The tangent of `_sample` or `_grad_map`."""
    (array, coordinates, weights), (array_dot, coordinates_dot, weights_dot) = operands, tangents
    changes = [(array_dot, weights, sampler)] * (array_dot is not None)
    changes += [(array, weights_dot, sampler)] * (weights_dot is not None)
    if coordinates_dot is not None:
        wide = library.computed_in(array.dtype)
        changes += [
            (array, _times(coordinates_dot[..., i], weights, wide), s) for i, s in sampler.derivatives().items()
        ]
    return _total([op(x, coordinates, factors, sampler=each, **params)[0] for x, factors, each in changes])


def _map_cotangent(like: Linear, samples: Array, *points: Array | None, sampler: Sampler) -> list[Array]:
    """A map that the batch shares gets its gradient summed in the kernel, never one copy for each batch item."""
    size = sampler.map_sizes(like.core.shape)[:2]
    scatter = partial(_grad_map, sampler=replace(sampler, channels_first=False), size=size, summed=(like.shared,) * 2)
    if sampler.channels_first:  # the kernel adds whole pixels, so XLA transposes for it
        return [jnp.moveaxis(scatter(jnp.moveaxis(samples, -1, -3), *points)[0], (-2, -1), (-4, -3))]
    return scatter(samples, *points)[:1]


def _weights_cotangent(like: Linear, features: Array, samples: Array, coordinates: Array, sampler: Sampler) -> Array:
    return _as_cotangent(_grad_points(features, samples, coordinates, None, sampler=sampler, for_weights=True)[1], like)


# Sampling.


def _sample_shapes(features: Any, coordinates: Any, *_: Any, sampler: Sampler) -> list[ShapeDtypeStruct]:
    queries, (heads, channels) = coordinates.shape[0], sampler.map_sizes(features.shape)[2:]
    shape = (heads, channels, queries) if sampler.channels_first else (queries, heads, channels)
    return [ShapeDtypeStruct(shape, sampled_dtype(features.dtype))]


def _sample_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, sampler: Sampler, summed: Summed) -> list[Any]:
    """If the points are constants, the map is not kept for the backward pass."""
    tangents = [tangents[0], tangents[1] if sampler.derivatives() else None, tangents[2]]
    if tangents[1] is None and tangents[2] is None:
        return [_product_rule(_sample, operands, tangents, sampler=sampler)]
    return _sample_tangent(operands, tangents, sampler=sampler)


def _sample_vjp(
    cotangents: Sequence[Array], operands: Sequence[Any], wanted: Sequence[Any], *, sampler: Sampler
) -> list[Array]:
    found = [] if wanted[0] is None else _map_cotangent(wanted[0], cotangents[0], *operands[1:], sampler=sampler)
    gradients = _grad_points(operands[0], cotangents[0], *operands[1:], sampler=sampler, for_weights=True)
    return found + [_as_cotangent(x, like) for x, like in zip(gradients, wanted[1:], strict=True) if like is not None]


def _sample_transpose(cotangents: Sequence[Array], operands: Sequence[Any], *, sampler: Sampler) -> list[Array]:
    features, coordinates, weights = operands
    if isinstance(features, Linear):
        return _map_cotangent(features, cotangents[0], coordinates, weights, sampler=sampler)
    return [_weights_cotangent(weights, features, cotangents[0], coordinates, sampler)]


# The gradient for the map. Its second result is scratch, which as a result is sized by the maps and not by the batch.


def _grad_map_shapes(samples: Any, *_: Any, sampler: Sampler, size: tuple[int, int]) -> list[ShapeDtypeStruct]:
    table = ShapeDtypeStruct((samples.shape[1], size[0] * size[1], 2), np.int32)
    return [ShapeDtypeStruct((*size, *samples.shape[1:]), samples.dtype), table]


def _grad_map_workspace(samples: Any, coordinates: Any, *_: Any, sampler: Sampler, **__: Any) -> int:
    """As csrc/sampling/points/grad_map.cu lays it out: four weights, five integers and a share of a chunk's sums."""
    queries, heads, points, _ = coordinates.shape
    channels, width = samples.shape[2], library.computed_in(samples.dtype).itemsize
    each = 4 * width + 20 + (channels * width + 7) // 8
    return queries * heads * points * sampler.squares * each + 32  # type: ignore[no-any-return]


def _grad_map_jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> list[Any]:
    return [_product_rule(_grad_map, operands, tangents, **params), None]


def _grad_map_transpose(cotangents: Sequence[Array], operands: Sequence[Any], *, sampler: Sampler, **_: Any) -> Any:
    samples, coordinates, weights = operands
    if isinstance(samples, Linear):
        return _sample(cotangents[0], coordinates, weights, sampler=sampler)
    return [_weights_cotangent(weights, cotangents[0], samples, coordinates, sampler)]


def _lower_grad_map(
    call: Callable[..., Any], samples: Array, *points: Any, platform: str, sampler: Sampler, size: tuple[int, int]
) -> Any:
    return call(samples, *points, scratch_bytes=_SORT_SCRATCH, **sampler.attributes())


# The gradients for the coordinates and, with `for_weights`, for the weights.


def _grad_points_shapes(features: Any, _: Any, coordinates: Any, *__: Any, for_weights: bool, **___: Any) -> Any:
    shapes = [coordinates.shape, coordinates.shape[:-1]][: 1 + for_weights]
    return [ShapeDtypeStruct(shape, library.computed_in(features.dtype)) for shape in shapes]


def _grad_points_jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, sampler: Sampler, for_weights: bool, summed: Summed
) -> list[Any]:
    (features, samples, coordinates, weights), wide = operands, library.computed_in(operands[0].dtype)
    features_dot, samples_dot, coordinates_dot, weights_dot = tangents
    gradients = partial(_grad_points, sampler=sampler, for_weights=for_weights)
    pairs = [(a, b) for a, b in ((features_dot, samples), (features, samples_dot)) if a is not None and b is not None]
    found = [gradients(a, b, coordinates, weights) for a, b in pairs]
    for_coordinates, rest = [each[0] for each in found], [each[-1] for each in found]

    unweighted = gradients(features, samples, coordinates, None)[0]
    if weights_dot is not None:
        for_coordinates.append(_times(weights_dot[..., None], unweighted, wide))
    if coordinates_dot is not None:
        rest.append(_times(coordinates_dot, unweighted, wide).sum(-1))
        for axis, derivative in sampler.derivatives().items():
            second = gradients(*operands, sampler=derivative)[0]
            for_coordinates.append(_times(coordinates_dot[..., axis, None], second, wide))
    return [_total(for_coordinates), _total(rest)][: 1 + for_weights]


def _grad_points_transpose(
    cotangents: Sequence[Array], operands: Sequence[Any], *, sampler: Sampler, for_weights: bool
) -> list[Any]:
    features, samples, coordinates, weights = operands
    tangents = None, cotangents[0], cotangents[1] if for_weights else None
    if isinstance(samples, Linear):
        return [_product_rule(_sample, (features, coordinates, weights), tangents, sampler=sampler)]
    return [
        _product_rule(partial(_map_cotangent, features), (samples, coordinates, weights), tangents, sampler=sampler)
    ]


def _lower(call: Callable[..., Any], *operands: Any, platform: str, sampler: Sampler, **attributes: Any) -> Any:
    return call(*operands, **sampler.attributes(), **attributes)


def _limits(sizes: Sizes, *cores: Any, sampler: Sampler, size: Any = None, **_: Any) -> None:
    queries, heads, points, _ = cores[-2].shape
    sizes.check.count("the number of queries and heads in a call", *sizes.batch, queries, heads, limit=MAX_BLOCKS)
    shared = [n for n, own in zip(sizes.batch, sizes.results[0], strict=False) if size is not None and own == 1]
    sizes.check.count("the number of points on a map", *shared, queries, heads, points, sampler.squares)


_sample: Op = Op(
    "sample_points",
    core_ranks=(4, 4, 3),
    out_shapes=_sample_shapes,
    limits=_limits,
    lower=_lower,
    plain=plain.sample,
    jvp=_sample_jvp,
    transpose=_sample_transpose,
)
_sample_tangent = Tangent(
    "sample_points_tangent",
    core_ranks=(4, 4, 3),
    tangent_ranks=(4, 4, 3),
    out_shapes=_sample_shapes,
    jvp=lambda operands, tangents, *, sampler, summed: [_product_rule(_sample, operands, tangents, sampler=sampler)],
    vjp=_sample_vjp,
)
_grad_map: Op = Op(
    "sample_points_grad_map",
    core_ranks=(3, 4, 3),
    out_shapes=_grad_map_shapes,
    workspace=_grad_map_workspace,
    limits=_limits,
    lower=_lower_grad_map,
    plain=plain.grad_map,
    jvp=_grad_map_jvp,
    transpose=_grad_map_transpose,
)
_grad_points: Op = Op(
    "sample_points_grad_points",
    core_ranks=(4, 3, 4, 3),
    out_shapes=_grad_points_shapes,
    extras="for_weights",
    limits=_limits,
    lower=_lower,
    plain=plain.grad_points,
    jvp=_grad_points_jvp,
    transpose=_grad_points_transpose,
)
