"""The primitives behind the scaled casts, and their plain forms.

The operands of `quantize` are the matrix, a multiplier and a scale for each block of each copy if those are given,
NVFP4's two factors, a key, and the position of the matrix's first element as two words. Its results are the largest
magnitude, and then the values and the scales of each copy. A result that is not wanted is empty.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_ops.core import philox
from jax_ops.core.plain import for_each_item
from jax_ops.core.primitive import Op
from jax_ops.core.rounding import from_bits, multiply
from jax_ops.elementwise.conversion import converted
from jax_ops.elementwise.float_bits import NEAREST, Rule
from jax_ops.quantization.formats import E2M1, RULES, VALUE_TYPES, WHOLE, Recipe
from jax_ops.quantization.scales import Scales, block_magnitudes, for_each_element, scaled_back, scales_for

MAX_OWN_ROW = 2**14  # the longest row of which the kernel finds the scale itself


def _values_dtype(recipe: Recipe, columns: int) -> np.dtype[Any]:
    """XLA packs float4 in pairs. Rows of odd length would share bytes, so their codes come as uint8."""
    return np.dtype(np.uint8) if recipe.values == E2M1 and columns % 2 else recipe.values


def _out_shapes(
    x: ShapeDtypeStruct, *_: Any, recipe: Recipe, both: bool, fake: bool, reports: bool
) -> list[ShapeDtypeStruct]:
    shapes = [ShapeDtypeStruct((int(reports),), np.float32)]
    for rows, columns in [x.shape, x.shape[::-1]][: 1 + both]:
        shapes.append(ShapeDtypeStruct((rows, columns), x.dtype if fake else _values_dtype(recipe, columns)))
        grid = (0, 0) if fake or recipe.rule == "given" else recipe.grid(rows, columns)
        shapes.append(ShapeDtypeStruct(grid, recipe.scales))
    return shapes


def _lower(
    call: Callable[..., Sequence[Array]], *operands: Any, recipe: Recipe, both: bool, fake: bool, **_: Any
) -> Sequence[Array]:
    return call(
        *operands,
        value_type=VALUE_TYPES.index(recipe.values),
        scale_rule=RULES.index(recipe.rule),
        block_rows=recipe.block[0],
        block_columns=recipe.block[1],
        both=both,
        fake=fake,
    )


def _draws(key: Array, origin: Array, shape: tuple[int, ...], copy: int) -> Array:
    """The two copies draw half the range of positions apart."""
    rows, columns = (lax.broadcasted_iota(np.uint32, shape, axis) for axis in (0, 1))
    position = philox.add_wide(philox.multiply_wide(rows, np.uint32(shape[1])), (columns, np.uint32(copy << 31)))
    return philox.word_at(key, *philox.add_wide(position, (origin[0], origin[1])))


def _plain_copy(
    x: Array, given: Array | None, factors: Array | None, rule: Rule, recipe: Recipe, fake: bool
) -> list[Array]:
    wide = x.astype(np.float32)
    if given is None:
        scales = scales_for(recipe, block_magnitudes(wide, recipe.block), factors)
    else:
        scales = Scales(given[..., 0], given[..., 1])
    multiplier = for_each_element(scales.multiplier, recipe.block, x.shape)
    values = converted(jnp.where(jnp.isnan(multiplier), 0, multiply(wide, multiplier)), recipe.values, rule, True)
    if fake:
        tensor_scale = jnp.ones((), np.float32) if factors is None else factors[1]
        values = converted(scaled_back(values, scales.stored, tensor_scale, recipe.block), x.dtype)
    elif _values_dtype(recipe, x.shape[1]) != values.dtype:
        values = lax.bitcast_convert_type(values, jnp.uint4).astype(np.uint8)
    return [values, scales.stored[:0, :0] if fake or given is not None else scales.stored]


def _plain(
    x: Array,
    given_rowwise: Array | None,
    given_colwise: Array | None,
    factors: Array | None,
    key: Array | None,
    origin: Array | None,
    *,
    recipe: Recipe,
    both: bool,
    fake: bool,
    reports: bool,
) -> list[Array]:
    results = [from_bits(block_magnitudes(x, (WHOLE, WHOLE)))[0, : int(reports)]]
    for copy, given in enumerate([given_rowwise, given_colwise][: 1 + both]):
        matrix = lax.optimization_barrier(x.T) if copy else x  # or XLA transposes each step, in float32
        rule = NEAREST
        if key is not None and origin is not None:
            draws = _draws(key, origin, matrix.shape, copy)
            rule = Rule("stochastic", draws.copy)
        results += _plain_copy(matrix, given, factors, rule, recipe, fake)
    return results


def _refuse(*_: Any, both: bool, **__: Any) -> NoReturn:
    raise TypeError(
        f"{'quantize_both' if both else 'quantize'}: it has no derivative, since a cotangent for its values would "
        "itself have 8 or 4 bits. Use fake_quantize, call it inside a jax.custom_vjp, or pass jax.lax.stop_gradient(x)."
    )


quantize_op = Op(
    "quantize",
    core_ranks=(2, 3, 3, 1, 1, 1),
    out_shapes=_out_shapes,
    lower=_lower,
    plain=for_each_item(_plain),
    jvp=_refuse,
)

# The largest magnitude of a matrix, as the bits of a float32.
amax_op = Op(
    "quantize_amax",
    core_ranks=(2,),
    out_shapes=lambda x: [ShapeDtypeStruct((), np.int32)],
    plain=for_each_item(lambda x: [block_magnitudes(x, (WHOLE, WHOLE))[0, 0]]),
)
