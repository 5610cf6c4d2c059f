"""Floats as integers, for the plain forms. XLA may flush a subnormal float, but it leaves an integer's bits alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.rounding import rounded


class Format:
    """The fields of a floating dtype. A code is a value's bits, as an unsigned integer."""

    def __init__(self, dtype: Any) -> None:
        info = jnp.finfo(dtype)
        self.dtype, self.word = np.dtype(dtype), np.dtype(f"uint{max(info.bits, 8)}")
        self.width, self.fraction_bits, self.bias = int(info.bits), int(info.nmant), 1 - int(info.minexp)
        self.sign = self.word.type(1 << (self.width - 1))
        self.largest = self.code(info.max)
        self.overflow = self.largest + 1  # infinity, or NaN in a format without one

    def code(self, value: Any) -> Any:
        return np.asarray(value, self.dtype).view(self.word)[()]

    def magnitude(self, x: Array) -> Array:
        """The code of `abs(x)`. Magnitudes have the order of their values, and NaN's is the greatest."""
        return lax.bitwise_and(lax.bitcast_convert_type(x, self.word), ~self.sign)

    def with_sign_of(self, x: Array, magnitude: Array) -> Array:
        """The float with this magnitude and the sign of `x`, which may have a wider format."""
        source = Format(x.dtype)
        sign = (lax.bitcast_convert_type(x, source.word) & source.sign) >> (source.width - self.width)
        return lax.bitcast_convert_type((sign | magnitude).astype(self.word), self.dtype)

    def power_of_two(self, exponent: Array) -> Array:
        """For an exponent in the normal range."""
        return lax.bitcast_convert_type((exponent + self.bias).astype(self.word) << self.fraction_bits, self.dtype)


@dataclass(frozen=True)
class Rule:
    """When a magnitude goes up to the next value. See `RoundingRule` in csrc/common/rounding.h."""

    rounding: str = "nearest_even"
    draw: Callable[[], Array] | None = None  # gives a uint32 for each element, and is not called for an exact cast

    def shift_right(self, x: Array, shift: Array | int) -> Array:
        """`x / 2**shift`, rounded. `x` is unsigned, and its top bit is clear if the shift may reach its width."""
        width, shift = 8 * x.dtype.itemsize, jnp.asarray(shift, x.dtype)
        kept = x >> shift
        if self.rounding == "toward_zero":
            return kept
        # What is cut off, as a fraction that fills a word. XLA gives 0 for a shift by the width or more, which is
        # also what a negative difference wraps to.
        cut = x << (width - shift)
        if self.rounding == "nearest_even":
            return kept + (cut > jnp.asarray(1 << (width - 1), x.dtype) - (kept & 1))
        assert self.draw is not None
        cut |= x >> (shift - width)
        return kept + ((cut >> (width - 32)).astype(np.uint32) > self.draw())


NEAREST = Rule()


def rounded_code(x: Array, target: Format, rule: Rule) -> Array:
    """The code of `abs(x)` in a format with fewer digits, as if its exponents had no upper limit."""
    source = Format(x.dtype)
    magnitude = source.magnitude(x)
    digits, shift = magnitude, jnp.asarray(source.fraction_bits - target.fraction_bits, source.word)
    if source.bias > target.bias:  # below the target's least normal exponent, each step down costs one more digit
        least_normal = source.bias - target.bias + 1
        exponent = jnp.clip(magnitude >> source.fraction_bits, 1, least_normal)
        digits, shift = magnitude - ((exponent - 1) << source.fraction_bits), shift + least_normal - exponent
    return rule.shift_right(digits, shift)


def is_zero(x: Array) -> Array:
    """False for a subnormal number. Without `rounded`, LLVM would make this a comparison of floats again."""
    return Format(x.dtype).magnitude(rounded(x)) == 0
