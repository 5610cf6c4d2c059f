"""Runs a recipe: finds the scales that span more than the kernel's tile, and calls the kernel on strips."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.checks import Checks
from jax_ops.core.rounding import from_bits, to_bits
from jax_ops.elementwise import narrow
from jax_ops.elementwise.cast import key_words
from jax_ops.quantization import strips
from jax_ops.quantization.formats import WHOLE, Block, Recipe
from jax_ops.quantization.primitive import MAX_OWN_ROW, amax_op, quantize_op
from jax_ops.quantization.scales import (
    NVFP4_RANGE,
    Scales,
    block_magnitudes,
    multiplier_for,
    nvfp4_factors,
    reciprocal,
    scales_for,
)


class Outcome(NamedTuple):
    copies: list[tuple[Array, Array]]  # the values and the scales of each
    tensor_scale: Array
    amax: Array


class _Known(NamedTuple):
    """What is worked out before the kernel runs."""

    scales: list[Scales]  # of each copy, or of none
    factors: Array | None
    amax: Array | None  # as a magnitude


def scale_per_block(check: Checks, scale: Array, x: Array, recipe: Recipe, both: bool) -> Array:
    """A given scale as float32, with the rank of `x`."""
    check.float_dtype(scale=scale)
    batch, grid = x.shape[:-2], recipe.grid(*x.shape[-2:])
    per_block = recipe.rule == "given" and not (both and recipe.block[0] != recipe.block[1])
    allowed = [(), batch, (*batch, *(grid if per_block else (1, 1)))]
    if not any(len(shape) == scale.ndim and all(map(_broadcasts, scale.shape, shape)) for shape in allowed):
        check.fail(ValueError, "scale", f"have shape {' or '.join(map(str, dict.fromkeys(allowed)))}", scale.shape)
    return lax.expand_dims(lax.stop_gradient(scale).astype(np.float32), range(scale.ndim, x.ndim))


def _broadcasts(size: int, target: int) -> bool:
    return size == 1 or size == target


def _magnitudes(check: Checks, x: Array, block: Block) -> Array:
    """`block_magnitudes` of whole rows or whole matrices, from a kernel."""
    if 0 in x.shape[-2:]:
        return block_magnitudes(x, block)
    count = strips.strip_count(check, x, 1, whole=False) if block[0] == WHOLE else x.shape[-2]
    parts = amax_op(strips.split(x, -2, count))[0][..., None]
    return parts.max(-2, keepdims=True) if block[0] == WHOLE else parts


def _known(check: Checks, x: Array, scale: Array | None, recipe: Recipe, both: bool) -> _Known:
    if recipe.rule == "nvfp4":
        if scale is not None:
            return _Known([], nvfp4_factors(reciprocal(scale), scale)[..., 0, 0, :], None)
        amax = _magnitudes(check, x, (WHOLE, WHOLE))[..., 0, 0]
        multiplier = multiplier_for(NVFP4_RANGE, amax)
        return _Known([], nvfp4_factors(multiplier, reciprocal(multiplier)), amax)
    if scale is not None:
        copies = [(x, scale), (x.mT, scale.mT)][: 1 + both]
        full = [jnp.broadcast_to(s, (*s.shape[:-2], *recipe.grid(*m.shape[-2:]))) for m, s in copies]
        return _Known([Scales(reciprocal(s), s) for s in full], None, None)
    if (
        0 in x.shape[-2:]
        or recipe.block[0] == WHOLE
        or (recipe.block[1] == WHOLE and (both or x.shape[-1] > MAX_OWN_ROW))
    ):
        magnitudes = [_magnitudes(check, x, recipe.block)]
        if both:
            magnitudes.append(magnitudes[0] if recipe.block[0] == WHOLE else block_magnitudes(x.mT, recipe.block))
        return _Known([scales_for(recipe, m) for m in magnitudes], None, magnitudes[0].max((-2, -1), initial=0))
    return _Known([], None, None)


def _noise(check: Checks, key: Array, stripped: Array) -> tuple[Array, Array]:
    """The key and the origin of each strip. Positions count over the axes that have no keys of their own."""
    words, batch = key_words(check, key, stripped.shape[:-3]), stripped.shape[:-2]
    own = words.ndim - 1
    origins = strips.origins(batch[own:], stripped.shape[-2] * stripped.shape[-1])
    return lax.expand_dims(words, range(own, len(batch))), origins


def run(
    check: Checks, x: Array, scale: Array | None, key: Array | None, recipe: Recipe, *, both: bool, fake: bool
) -> Outcome:
    """`x` is at most float32, and `scale` is from `scale_per_block`. With `fake`, only the values mean anything."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        known = _known(check, lax.stop_gradient(x), scale, recipe, both)
        if 0 in x.shape[-2:]:
            copies = [_empty(m, recipe, fake) for m in [x, x.mT][: 1 + both]]
            amax = x.sum((-2, -1), np.float32)
        else:
            copies, amax = _in_strips(check, x, key, known, recipe, both=both, fake=fake)
        # Made from `amax`, these ones are sharded as it is. XLA would copy a constant to every device.
        ones = (to_bits(amax) >= 0).astype(np.float32)
        for i, (_, stored) in enumerate(known.scales):
            copies[i] = copies[i][0], stored if scale is None else stored * ones[..., None, None]
        return Outcome(copies, ones if known.factors is None else ones * known.factors[..., 1], amax)


def _empty(x: Array, recipe: Recipe, fake: bool) -> tuple[Array, Array]:
    scales = jnp.zeros((*x.shape[:-2], *recipe.grid(*x.shape[-2:])), np.float32)
    return x if fake else x.astype(recipe.values), scales.astype(recipe.scales)


def _in_strips(
    check: Checks, x: Array, key: Array | None, known: _Known, recipe: Recipe, *, both: bool, fake: bool
) -> tuple[list[tuple[Array, Array]], Array]:
    count = strips.strip_count(check, x, max(recipe.block[0], 1), whole=both)
    stripped = strips.split(x, -2, count)
    given = [strips.split(jnp.stack(scales, axis=-1), -3, count) for scales in known.scales]
    amax, *results = quantize_op(
        stripped,
        *[*given, None, None][:2],
        None if known.factors is None else known.factors[..., None, :],
        *((None, None) if key is None else _noise(check, key, stripped)),
        recipe=replace(recipe, rule="given") if given else recipe,
        both=both,
        fake=fake,
        reports=known.amax is None and not fake,
    )
    copies = [
        (strips.joined(narrow.from_codes(v, recipe.values) if v.dtype == np.uint8 else v), strips.joined(s))
        for v, s in zip(results[::2], results[1::2], strict=True)
    ]
    return copies, from_bits(to_bits(amax).max((-2, -1), initial=0) if known.amax is None else known.amax)
