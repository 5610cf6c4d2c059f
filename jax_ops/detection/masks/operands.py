"""The checks that the mask ops share."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core.checks import Checks

MAX_SIDE = 2**16  # as in xla_ffi/detection/masks/masks.h


def check_sides(check: Checks, name: str, sides: tuple[int, ...]) -> None:
    for side in sides:
        check.count(f"each side of {name}", side, limit=MAX_SIDE)


def check_bitmaps(check: Checks, name: str, x: Array, *core: str) -> None:
    """A bitmap is bool or uint8, and any byte but 0 is set."""
    if x.dtype not in (np.bool_, np.uint8):
        example = "> 0.5" if jnp.issubdtype(x.dtype, jnp.floating) else "!= 0"
        hint = f"Compare it with a threshold, as in {name} {example}."
        check.fail(TypeError, name, "have dtype bool or uint8", x.dtype, hint)
    check.rank(name, x, *core)
    check_sides(check, name, x.shape[-2:])
    check.count("the number of pixels in a mask", *x.shape[-2:])
