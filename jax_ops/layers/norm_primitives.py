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

import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core.library import computed_in
from jax_ops.core.primitive import Op, Tangent, differentiate
from jax_ops.layers import norm_plain as plain
from jax_ops.layers.norm_plain import centred, masked, widened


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
    return [ShapeDtypeStruct(((x.shape[0] + part_rows - 1) // part_rows, x.shape[1]), computed_in(x.dtype))] * 2


def _normalize_shapes(x: Any, *_: Any, relu: bool, both: bool) -> list[ShapeDtypeStruct]:
    bits = 16 // x.dtype.itemsize
    return [x, ShapeDtypeStruct((x.shape[0], (x.shape[1] + bits - 1) // bits), np.uint8)][: 1 + both]


def _normalize_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, relu: bool, both: bool, **_: Any) -> list[Any]:
    def total(x: Array, *rest: Any) -> list[Array]:
        return [plain.before_relu(x, *rest).astype(x.dtype)]

    mask = normalize(*operands, relu=True, both=True)[1] if relu else None
    return [masked(differentiate(total)(operands, tangents)[0], mask, operands[0]), None][: 1 + both]


def _constants_jvp(operands: Sequence[Any], tangents: Sequence[Array], **_: Any) -> list[Array]:
    (x, mean, mask), (bias_dot, factor_dot) = operands, tangents
    return [masked(centred(x, mean) * factor_dot[..., None, :] + bias_dot[..., None, :], mask, x).astype(x.dtype)]


def _constants_vjp(cotangents: Sequence[Array], operands: Sequence[Any], wanted: Sequence[Any]) -> list[Array]:
    parts = _constants_gradient(cotangents[0], *operands, part_rows=rows_a_part(cotangents[0]))
    return [part.sum(-2) for part, each in zip(parts, wanted, strict=True) if each is not None]


def _inputs_jvp(operands: Sequence[Any], tangents: Sequence[Any], **_: Any) -> list[Array]:
    """With `x` and `mean`, also the sums over the rows of `x_dot`, and of `x_dot * (x - mean)`."""
    (factor, mask, x, mean), (x_dot, residual_dot) = operands, tangents
    total = widened(x_dot) * factor[..., None, :] + (0 if residual_dot is None else widened(residual_dot))
    sums = [] if x is None else [widened(x_dot).sum(-2), (widened(x_dot) * centred(x, mean)).sum(-2)]
    return [masked(total, mask, x_dot).astype(x_dot.dtype), *sums]


def _inputs_tangent_shapes(factor: Any, mask: Any, x: Any, mean: Any, x_dot: Any, _: Any) -> list[ShapeDtypeStruct]:
    return [x_dot] if x is None else [x_dot, factor, factor]


def _inputs_vjp(cotangents: Sequence[Array], operands: Sequence[Any], wanted: Sequence[Any]) -> list[Array]:
    factor, mask, x, mean = operands
    offset, coefficient = cotangents[1:] or (None, None)
    both = wanted[1] is not None and mask is not None
    found = [*_inputs_gradient(cotangents[0], x, factor, mean, offset, coefficient, mask, both=both), cotangents[0]]
    return [gradient for gradient, each in zip(found, wanted, strict=False) if each is not None]


moments = Op(
    "resnet_unit_moments",
    core_ranks=(2,),
    out_shapes=_sums_shapes,
    plain=plain.moments,
    jvp=differentiate(plain.moments),
)
normalize: Op = Op(
    "resnet_unit",
    core_ranks=(2, 2, 1, 1, 1, 1, 1),
    out_shapes=_normalize_shapes,
    plain=plain.normalize,
    jvp=_normalize_jvp,
)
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
    plain=plain.constants_gradient,
    jvp=differentiate(plain.constants_gradient),
)
_inputs_gradient = Op(
    "resnet_unit_grad_inputs",
    core_ranks=(2, 2, 1, 1, 1, 1, 2),
    out_shapes=lambda x, *_, both: [x] * (1 + both),
    plain=plain.inputs_gradient,
    jvp=differentiate(plain.inputs_gradient),
)
