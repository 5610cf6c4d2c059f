"""The passes of csrc/layers/norm.h as primitives, on matrices `[..., rows, C]` with constants `[..., C]`.

norm.py differentiates `moments` and `normalize`. Their own rules serve where JAX has dropped a `custom_jvp`, as it does
for the second order of a `scan`.

The backward pass has two stages, with a sum over the batch and the devices between them. So in norm.py the tangent of
`normalize` is the sum of `inputs_tangent` and `constants_tangent`, each of which has one gradient kernel as its `vjp`.
`inputs_tangent` also sums what the statistics' tangents need. In reverse, the gradient through the statistics
therefore joins the rest inside one kernel, and the cotangent is read twice in all.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core.library import computed_in
from jax_ops.core.primitive import Op, Tangent, differentiate


def rows_a_part(x: Array) -> int:
    """How many rows each partial sum covers: few enough to fill a GPU, and enough to keep the sums small.

    It depends on the shape alone, so the order of summation is the same on every platform.
    """
    if not isinstance(x.size, int):  # symbolic
        return 256
    rows, blocks_a_row = x.shape[-2], -(-x.shape[-1] * x.dtype.itemsize // 512)
    wanted = min(max(x.size // max(x.shape[-1], 1) * blocks_a_row // 1024, 64), 4096)
    return max(-(-rows // max(rows // wanted, 1)), 1)


def _sums_shapes(x: Any, *_: Any, part_rows: int) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((-(-x.shape[0] // part_rows), x.shape[1]), computed_in(x.dtype))] * 2


def _normalize_shapes(x: Any, *_: Any, relu: bool, both: bool) -> list[ShapeDtypeStruct]:
    return [x, ShapeDtypeStruct((x.shape[0], -(-x.shape[1] * x.dtype.itemsize // 16)), np.uint8)][: 1 + both]


def _widened(x: Array) -> Array:
    return x.astype(computed_in(x.dtype))


def _centred(x: Array, mean: Array) -> Array:
    return _widened(x) - mean[..., None, :]


def _masked(values: Array, mask: Array | None, like: Array) -> Array:
    if mask is None:
        return values
    places = jax.lax.broadcast_to_rank(np.arange(16 // like.dtype.itemsize, dtype=np.uint8), mask.ndim + 1)
    bits = (mask[..., None] >> places & 1).reshape(*mask.shape[:-1], mask.shape[-1] * places.size)
    return jnp.where(bits[..., : like.shape[-1]] == 1, values, 0)


def _in_parts(values: Array, part_rows: int) -> Array:
    *batch, rows, channels = values.shape
    parts = -(-rows // part_rows)
    padded = jnp.pad(values, [*[(0, 0)] * len(batch), (0, parts * part_rows - rows), (0, 0)])
    return padded.reshape(*batch, parts, part_rows, channels)


def _moments_formula(x: Array, *, part_rows: int, **_: Any) -> list[Array]:
    parts, present = (_in_parts(_widened(values), part_rows) for values in (x, jnp.ones_like(x)))
    means = parts.sum(-2) / present.sum(-2)
    return [means, (present * (parts - means[..., None, :]) ** 2).sum(-2)]


def _normalize_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, relu: bool, both: bool, **_: Any) -> list[Any]:
    def total(x: Array, residual: Any, mean: Array, factor: Array, bias: Array, *own: Any) -> list[Array]:
        y = _centred(x, mean) * factor[..., None, :] + bias[..., None, :]
        if residual is not None:
            y += _widened(residual) if own[0] is None else _centred(residual, own[0]) * own[1][..., None, :]
        return [y.astype(x.dtype)]

    mask = normalize(*operands, relu=True, both=True)[1] if relu else None
    return [_masked(differentiate(total)(operands, tangents)[0], mask, operands[0]), None][: 1 + both]


def _constants_jvp(operands: Sequence[Any], tangents: Sequence[Array], **_: Any) -> list[Array]:
    (x, mean, mask), (bias_dot, factor_dot) = operands, tangents
    return [_masked(_centred(x, mean) * factor_dot[..., None, :] + bias_dot[..., None, :], mask, x).astype(x.dtype)]


def _constants_vjp(cotangents: Sequence[Array], operands: Sequence[Any], wanted: Sequence[Any]) -> list[Array]:
    parts = _constants_gradient(cotangents[0], *operands, part_rows=rows_a_part(cotangents[0]))
    return [part.sum(-2) for part, each in zip(parts, wanted, strict=True) if each is not None]


def _constants_gradient_formula(
    cotangent: Array, x: Array, mean: Array, mask: Array | None, *, part_rows: int, **_: Any
) -> list[Array]:
    passed = _masked(_widened(cotangent), mask, x)
    return [_in_parts(values, part_rows).sum(-2) for values in (passed, passed * _centred(x, mean))]


def _inputs_jvp(operands: Sequence[Any], tangents: Sequence[Any], **_: Any) -> list[Array]:
    """With `x` and `mean`, also the sums over the rows of `x_dot`, and of `x_dot * (x - mean)`."""
    (factor, mask, x, mean), (x_dot, residual_dot) = operands, tangents
    total = _widened(x_dot) * factor[..., None, :] + (0 if residual_dot is None else _widened(residual_dot))
    sums = [] if x is None else [_widened(x_dot).sum(-2), (_widened(x_dot) * _centred(x, mean)).sum(-2)]
    return [_masked(total, mask, x_dot).astype(x_dot.dtype), *sums]


def _inputs_tangent_shapes(factor: Any, mask: Any, x: Any, mean: Any, x_dot: Any, _: Any) -> list[ShapeDtypeStruct]:
    return [x_dot] if x is None else [x_dot, factor, factor]


def _inputs_vjp(cotangents: Sequence[Array], operands: Sequence[Any], wanted: Sequence[Any]) -> list[Array]:
    factor, mask, x, mean = operands
    offset, coefficient = cotangents[1:] or (None, None)
    both = wanted[1] is not None and mask is not None
    found = [*_inputs_gradient(cotangents[0], x, factor, mean, offset, coefficient, mask, both=both), cotangents[0]]
    return [gradient for gradient, each in zip(found, wanted, strict=False) if each is not None]


def _inputs_gradient_formula(
    cotangent: Array, x: Any, factor: Array, mean: Any, offset: Any, coefficient: Any, mask: Any, both: bool, **_: Any
) -> list[Array]:
    passed = _masked(cotangent, mask, cotangent)
    total = _widened(passed) * factor[..., None, :]
    if x is not None:
        total += offset[..., None, :] + _centred(x, mean) * coefficient[..., None, :]
    return [total.astype(cotangent.dtype), passed][: 1 + both]


moments = Op("resnet_unit_moments", core_ranks=(2,), out_shapes=_sums_shapes, jvp=differentiate(_moments_formula))
normalize: Op = Op("resnet_unit", core_ranks=(2, 2, 1, 1, 1, 1, 1), out_shapes=_normalize_shapes, jvp=_normalize_jvp)
constants_tangent = Tangent(
    "resnet_unit_constants_tangent",
    core_ranks=(2, 1, 2),
    tangent_ranks=(1, 1),
    out_shapes=lambda x, *_: [x],
    jvp=_constants_jvp,
    vjp=_constants_vjp,
)
inputs_tangent = Tangent(
    "resnet_unit_inputs_tangent",
    core_ranks=(1, 2, 2, 1),
    tangent_ranks=(2, 2),
    out_shapes=_inputs_tangent_shapes,
    jvp=_inputs_jvp,
    vjp=_inputs_vjp,
)
_constants_gradient = Op(
    "resnet_unit_grad_constants",
    core_ranks=(2, 2, 1, 2),
    out_shapes=_sums_shapes,
    jvp=differentiate(_constants_gradient_formula),
)
_inputs_gradient = Op(
    "resnet_unit_grad_inputs",
    core_ranks=(2, 2, 1, 1, 1, 1, 2),
    out_shapes=lambda x, *_, both: [x] * (1 + both),
    jvp=differentiate(_inputs_gradient_formula),
)
