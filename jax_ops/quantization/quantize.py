"""Scaled casts to float8 and float4, and back."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_ops.core import compat
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.core.result_methods import Batched
from jax_ops.core.results import result_class
from jax_ops.core.stand_in import with_derivatives_of
from jax_ops.elementwise.cast import key_for, target_dtype
from jax_ops.quantization.formats import SIDES, Recipe, block_count, recipe_for
from jax_ops.quantization.run import run, scale_per_block
from jax_ops.quantization.scales import NVFP4_RANGE, for_each_element, scaled_back

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_SLACK = 1 + 2.0**-20  # a scale that was made from an element must not put it out of range by rounding


@result_class
class Quantized(Batched):
    """A matrix as narrow floats. It stands for `values * scales * tensor_scale`, with each scale over its block.

    Attributes:
        values: `[..., R, C]`, float8 or float4.
        scales: `[..., ceil(R / r), ceil(C / c)]` for blocks of `r` x `c`: float32, or a float8 in MX and NVFP4.
        tensor_scale: `[...]`, float32. It is 1 except in NVFP4.
        amax: `[...]`, float32: the largest magnitude of each matrix, or NaN if it has one.
    """

    values: Array
    scales: Array
    tensor_scale: Array
    amax: Array

    _FIRST_CORE_RANK = 2


@result_class
class QuantizedPair(Batched):
    """A matrix that is quantized along each of its axes.

    Attributes:
        rowwise: That of `x`, with values of `[..., R, C]`.
        colwise: That of `x.mT`, with values of `[..., C, R]`.
    """

    rowwise: Quantized
    colwise: Quantized

    _FIRST_CORE_RANK = 2


def quantize(
    x: ArrayLike,
    format: str,
    *,
    block: tuple[int, int] | None = None,
    scale_rule: str | None = None,
    scale: ArrayLike | None = None,
    rounding: str = "nearest_even",
    key: Array | None = None,
) -> Quantized:
    """Scales each block of a matrix into the range of a float8 or float4 type, and rounds it once.

    A block that holds a NaN or an infinity gets a NaN scale and values of 0, unless its scale is given. Asking for a
    gradient raises `TypeError`: use `fake_quantize`, or call this inside a `jax.custom_vjp`.

    Args:
        x: `[..., R, C]`: float16, bfloat16, float32 or float64. All arithmetic is in float32.
        format: `"e4m3"` or `"e5m2"` with float32 scales, or `"mxfp8"`, `"mxfp4"` or `"nvfp4"`.
        block: The rows and columns that share a scale, with -1 for all. For `"e4m3"` and `"e5m2"` it is the whole
            matrix, or `(1, -1)`, `(1, 128)` or `(128, 128)`. For the MX formats it is `(1, 32)`. For `"nvfp4"` it is
            `(1, 16)`, or `(16, 16)`. A last, partial block uses the elements that it has.
        scale_rule: For float32 scales, `"exact"` takes a block's largest magnitude to the largest value, and `"ceil"`
            rounds that scale up to a power of two. The MX formats have `"ceil"`, and the OCP standard's `"floor"`.
            The first of each pair is the default.
        scale: The float32 `scales`, or the `tensor_scale` of `"nvfp4"`, which saves a pass over `x`. It is one number,
            one for each matrix, or one for each block. Values beyond its range saturate.
        rounding: `"nearest_even"` or `"stochastic"`, for the values.
        key: For stochastic rounding, as in `cast`.

    Returns:
        A `Quantized`.

    Examples:
        >>> q = jo.quantize(jnp.array([[1.0, -3.0, 10.0, 48.0]]), "mxfp4")
        >>> q.values.tolist(), q.scales.tolist(), jo.dequantize(q, jnp.float32).tolist()
        ([[0.0, -0.5, 1.0, 6.0]], [[8.0]], [[0.0, -4.0, 8.0, 48.0]])
    """
    operands, recipe = _arguments(Checks("quantize"), x, format, block, scale_rule, scale, rounding, key)
    return _quantize(*operands, recipe=recipe, both=False)[0]


def quantize_both(
    x: ArrayLike,
    format: str,
    *,
    block: tuple[int, int] | None = None,
    scale_rule: str | None = None,
    scale: ArrayLike | None = None,
    rounding: str = "nearest_even",
    key: Array | None = None,
) -> QuantizedPair:
    """`quantize(x)` and `quantize(x.mT)` from one read of `x`, for the forward and the backward pass of a layer.

    Each copy is rounded from `x` itself, with draws of its own. As in `quantize`, asking for a gradient raises.

    Args:
        x: As in `quantize`.
        format: As in `quantize`.
        block: As in `quantize`.
        scale_rule: As in `quantize`.
        scale: As in `quantize`, but one for each block only if the blocks are square.
        rounding: As in `quantize`.
        key: As in `quantize`.

    Returns:
        A `QuantizedPair`.

    Examples:
        >>> pair = jo.quantize_both(jnp.ones((64, 96)), "mxfp8")
        >>> pair.rowwise.scales.shape, pair.colwise.scales.shape
        ((64, 3), (96, 2))
    """
    operands, recipe = _arguments(Checks("quantize_both"), x, format, block, scale_rule, scale, rounding, key)
    return QuantizedPair(*_quantize(*operands, recipe=recipe, both=True))


def fake_quantize(
    x: ArrayLike,
    format: str,
    *,
    block: tuple[int, int] | None = None,
    scale_rule: str | None = None,
    scale: ArrayLike | None = None,
    rounding: str = "nearest_even",
    key: Array | None = None,
) -> Array:
    """`dequantize(quantize(x), x.dtype)` in one pass, for training or testing a network in a narrow format.

    The gradient passes straight through, with the scales constant. It is 0 only beyond the range of a given `scale`.

    Args:
        x: As in `quantize`.
        format: As in `quantize`.
        block: As in `quantize`.
        scale_rule: As in `quantize`.
        scale: As in `quantize`.
        rounding: As in `quantize`.
        key: As in `quantize`.

    Returns:
        An array with the shape and the dtype of `x`.

    Examples:
        >>> x = jnp.array([[1.1, 500.0]])
        >>> rounded, pull = jax.vjp(lambda x: jo.fake_quantize(x, "e4m3", scale=1.0), x)
        >>> rounded.tolist(), pull(jnp.ones_like(x))[0].tolist()
        ([[1.125, 448.0]], [[1.0, 0.0]])
    """
    operands, recipe = _arguments(Checks("fake_quantize"), x, format, block, scale_rule, scale, rounding, key)
    return _fake_quantize(*operands, recipe=recipe)


def dequantize(q: Quantized, dtype: DTypeLike) -> Array:
    """`values * scales * tensor_scale`, computed in float32. The blocks follow from the two shapes.

    It is plain JAX, so that XLA can fuse it with what reads it. Its gradient is that of the product.

    Args:
        q: From `quantize`, or made of stored arrays. Its `amax` is not read.
        dtype: float16, bfloat16, float32 or float64.

    Returns:
        `[..., R, C]`, of `dtype`.

    Examples:
        >>> jo.dequantize(jo.quantize(jnp.array([[1.0, 500.0]]), "mxfp8"), jnp.bfloat16).tolist()
        [[1.0, 512.0]]
    """
    check = Checks("dequantize")
    if not isinstance(q, Quantized):
        hint = "Pass its rowwise or its colwise." * isinstance(q, QuantizedPair)
        check.fail(TypeError, "q", "be a Quantized", type(q).__name__, hint)
    target = target_dtype(check, dtype)
    _check_float(check, "dtype", target)
    arrays = (check.array(f"q.{name}", getattr(q, name)) for name in ("values", "scales", "tensor_scale"))
    return _dequantize(*arrays, dtype=target)


def _arguments(
    check: Checks, x: Any, name: Any, block: Any, scale_rule: Any, scale: Any, rounding: Any, key: Any
) -> tuple[tuple[Any, ...], Recipe]:
    recipe = recipe_for(check, name, block, scale_rule, has_scale=scale is not None)
    key = key_for(check, check.choice("rounding", rounding, ("nearest_even", "stochastic")), key)
    return (check.array("x", x), check.optional("scale", scale), key), recipe


def _check_float(check: Checks, name: str, dtype: np.dtype[Any]) -> None:
    if dtype.name not in _FLOATS:
        check.fail(TypeError, name, f"have one of the dtypes {', '.join(_FLOATS)}", dtype)


def _matrix(check: Checks, x: Array) -> Array:
    """`x` in a dtype that the kernel reads."""
    _check_float(check, "x", x.dtype)
    check.rank("x", x, "R", "C", hint="For a vector, pass x[None].")
    for size in x.shape[-2:]:
        check.static(size)
    return x.astype(np.float32 if x.dtype == np.float64 else x.dtype)


@jit(static_argnames=("recipe", "both"))
def _quantize(x: Array, scale: Array | None, key: Array | None, *, recipe: Recipe, both: bool) -> list[Quantized]:
    check = Checks("quantize_both" if both else "quantize")
    x = _matrix(check, x)
    scale = None if scale is None else scale_per_block(check, scale, x, recipe, both)
    outcome = run(check, x, scale, key, recipe, both=both, fake=False)
    return [Quantized(*copy, outcome.tensor_scale, outcome.amax) for copy in outcome.copies]


@jit(static_argnames="recipe")
def _fake_quantize(x: Array, scale: Array | None, key: Array | None, *, recipe: Recipe) -> Array:
    check = Checks("fake_quantize")
    matrix = lax.stop_gradient(_matrix(check, x))
    scale = None if scale is None else scale_per_block(check, scale, x, recipe, both=False)
    values = run(check, matrix, scale, key, recipe, both=False, fake=True).copies[0][0]
    values, x = compat.vary_alike([values.astype(x.dtype), x])
    return with_derivatives_of(partial(_straight_through, recipe=recipe), [values], x, scale)[0]


def _straight_through(x: Array, scale: Array | None, *, recipe: Recipe) -> list[Array]:
    """Only its derivative is used."""
    if scale is None:
        return [x]
    largest = NVFP4_RANGE if recipe.rule == "nvfp4" else recipe.largest
    limit = for_each_element(jnp.abs(scale), recipe.block, x.shape) * (largest * _SLACK)
    return [jnp.where(jnp.abs(x.astype(np.float32)) > limit, 0, x)]


@jit(static_argnames="dtype")
def _dequantize(values: Array, scales: Array, tensor_scale: Array, *, dtype: np.dtype[Any]) -> Array:
    check = Checks("dequantize")
    check.float_dtype(**{"q.values": values, "q.scales": scales, "q.tensor_scale": tensor_scale})
    check.rank("q.values", values, "R", "C")
    block = [
        next((side for side in SIDES if block_count(length, side) == count), 0)
        for length, count in zip(values.shape[-2:], scales.shape[-2:], strict=False)
    ]
    if len(block) < 2 or 0 in block:
        check.fail(ValueError, "q.scales", f"have an entry for each block of values {values.shape}", scales.shape)
    try:
        jnp.broadcast_shapes(values.shape[:-2], scales.shape[:-2], tensor_scale.shape)
    except ValueError:
        got = f"{scales.shape}, and a tensor_scale of {tensor_scale.shape}"
        check.fail(ValueError, "q.scales", f"have the batch axes of values {values.shape}", got)
    with jax.numpy_rank_promotion("allow"):
        return scaled_back(values, scales, tensor_scale, (block[0], block[1])).astype(dtype)
