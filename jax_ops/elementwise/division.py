"""Division over the whole range, in plain JAX. Complex quotients follow csrc/common/complex.h.

The kernel has float64 and fused multiply-adds to lean on, and this has neither. So exponents are kept apart as
integers, and a product is made from halves whose products are exact, whether or not XLA fuses them with a sum.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.rounding import divide_normal, halves, rounded
from jax_ops.elementwise.float_bits import NEAREST, Format, is_zero

_EXPONENT_OF_ZERO = -10_000  # a product with it is below that of any two other numbers


class _Scaled(NamedTuple):
    """`fraction * 2**exponent`, which cannot overflow."""

    fraction: Array
    exponent: Array


def quotient(x: Array, y: Array) -> Array:
    """Of real or complex arrays with one precision. A real divisor divides each part."""
    if jnp.iscomplexobj(y):
        return _complex_quotient(x, y)
    if jnp.iscomplexobj(x):
        return lax.complex(quotient(x.real, y), quotient(x.imag, y))
    # XLA multiplies by the reciprocal of a constant or broadcast divisor, which rounds twice and may overflow. A
    # divisor that depends on the dividend is neither.
    x = rounded(x)
    return _nearest(x, jnp.where(jnp.isnan(x), x, y))


def _nearest(x: Array, y: Array) -> Array:
    """`x / y`, which on a GPU is otherwise up to two units off in float32's last place."""
    if x.dtype != np.float32:
        return x / y
    found: Array = lax.platform_dependent(x, y, cpu=jnp.divide, default=divide_normal)
    return found


def _complex_quotient(x: Array, y: Array) -> Array:
    (a, b), x_infinite = _parts(x)
    (c, d), y_infinite = _parts(y)
    by_zero = (c.fraction == 0) & (d.fraction == 0)
    norm = _sum(*(_Scaled(z.fraction * z.fraction, 2 * z.exponent) for z in (c, d)))

    def part(top: _Scaled, dividend: Array) -> Array:
        fraction = _nearest(top.fraction, norm.fraction)
        # With an infinite operand, the fraction only says which way the quotient points.
        extreme = fraction * jnp.where(x_infinite, jnp.where(y_infinite, np.nan, np.inf), 0).astype(fraction.dtype)
        found = jnp.where(x_infinite | y_infinite, extreme, _joined(fraction, top.exponent - norm.exponent))
        return jnp.where(by_zero, _split(dividend).fraction * jnp.copysign(np.inf, c.fraction), found)

    real, imaginary = _sum_of_products(a, c, b, d), _sum_of_products(b, c, a._replace(fraction=-a.fraction), d)
    return lax.complex(part(real, x.real), part(imaginary, x.imag))


def _parts(z: Array) -> tuple[list[_Scaled], Array]:
    """The two parts, and whether either is infinite. If so, an infinite one counts as 1 or -1 and the other as 0."""
    parts = z.real, z.imag
    infinite = jnp.isinf(parts[0]) | jnp.isinf(parts[1])
    return [_split(jnp.where(infinite & ~jnp.isinf(x), 0, x)) for x in parts], infinite


def _split(x: Array) -> _Scaled:
    """The fraction's magnitude is from 1 to 2, except that zeros and NaN stay as they are."""
    form = Format(x.dtype)
    magnitude, zero = form.magnitude(x), is_zero(x)
    exponent_bits = form.width - 1 - form.fraction_bits
    shift = jnp.maximum(lax.clz(magnitude), exponent_bits) - exponent_bits  # makes a subnormal number normal
    normal = magnitude << shift
    fraction = normal & ((1 << form.fraction_bits) - 1) | form.code(1)
    fraction = jnp.where(zero | (magnitude > form.overflow), magnitude, fraction)
    exponent = (normal >> form.fraction_bits).astype(np.int32) - shift.astype(np.int32) - form.bias
    return _Scaled(form.with_sign_of(x, fraction), jnp.where(zero, _EXPONENT_OF_ZERO, exponent))


def _joined(fraction: Array, exponent: Array) -> Array:
    """`fraction * 2**exponent`, which may be subnormal though the fraction is not."""
    form = Format(fraction.dtype)
    magnitude = form.magnitude(fraction)
    field = (magnitude >> form.fraction_bits).astype(np.int32) + exponent
    normal_field = jnp.clip(field, 1, 2 * form.bias + 1).astype(form.word)
    digits = magnitude & ((1 << form.fraction_bits) - 1) | normal_field << form.fraction_bits
    code = jnp.minimum(NEAREST.shift_right(digits, jnp.maximum(1 - field, 0)), form.overflow)
    return form.with_sign_of(fraction, jnp.where((magnitude == 0) | (magnitude > form.overflow), magnitude, code))


def _scales(first: Array, second: Array, form: Format) -> tuple[Array, Array, Array]:
    """The greater of two exponents, and the factors that bring each term to it. A negligible term stays normal."""
    top, least = jnp.maximum(first, second), -2 * form.fraction_bits
    return top, form.power_of_two(jnp.maximum(first - top, least)), form.power_of_two(jnp.maximum(second - top, least))


def _sum(x: _Scaled, y: _Scaled) -> _Scaled:
    top, left, right = _scales(x.exponent, y.exponent, Format(x.fraction.dtype))
    return _Scaled(x.fraction * left + y.fraction * right, top)


def _sum_of_products(a: _Scaled, b: _Scaled, c: _Scaled, d: _Scaled) -> _Scaled:
    """`a * b + c * d` to within an epsilon, however much cancels: the method of Cornea, Harrison and Tang."""
    top, left, right = _scales(a.exponent + b.exponent, c.exponent + d.exponent, Format(a.fraction.dtype))
    first, first_error = _exact_product(a.fraction, b.fraction)
    second, second_error = _exact_product(c.fraction, d.fraction)
    return _Scaled((first * left + second * right) + (first_error * left + second_error * right), top)


def _exact_product(x: Array, y: Array) -> tuple[Array, Array]:
    """The rounded product and its error, by Dekker's method."""
    (x_high, x_low), (y_high, y_low) = halves(x), halves(y)
    high, middle = x_high * y_high, x_high * y_low + x_low * y_high
    rough = high + middle
    rest = (high - rough + middle) + x_low * y_low
    product = rough + rest
    return product, rough - product + rest
