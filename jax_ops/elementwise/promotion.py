"""`jax.numpy`'s type promotion, and which promotions a kernel makes as it reads."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core import library
from jax_ops.core.checks import Checks


def common_dtype(check: Checks, **operands: Array) -> tuple[np.dtype[Any], bool]:
    """The promoted dtype, and whether it is weak."""
    for name, x in operands.items():
        library.check_dtype(check.op, name, x.dtype)
    try:
        dtype, weak = jax.dtypes.result_type(*operands.values(), return_weak_type_flag=True)
    except jax.dtypes.TypePromotionError:
        got = " and ".join(x.dtype.name for x in operands.values())
        check.fail(TypeError, " and ".join(operands), "have dtypes that JAX promotes", got, "Cast one of them first.")
    return jax.dtypes.canonicalize_dtype(dtype), weak


def operand_dtype(x: Array, result: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which a kernel should get an operand, which is its own wherever the kernel can promote it.

    A weak operand has no say in the result's dtype, so it is not rounded to it. A real one stays real.
    """
    target = result
    if jnp.issubdtype(result, jnp.inexact):
        target = library.computed_in(result) if jax.typeof(x).weak_type else result
        target = target if jnp.iscomplexobj(x) else jnp.finfo(target).dtype
    return x.dtype if promotes_on_read(x.dtype, target) else target


def promotes_on_read(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Whether reading `source` as the type in which `target` is computed gives what a cast to `target` would."""
    if not jnp.issubdtype(target, jnp.inexact):
        return source.itemsize <= target.itemsize
    info = jnp.finfo(target)
    if jnp.issubdtype(source, jnp.inexact):
        real = jnp.issubdtype(source, jnp.floating) or jnp.issubdtype(target, jnp.complexfloating)
        return source == target or (real and info.bits >= max(jnp.finfo(source).bits, 32))
    return bool(source == np.bool_ or 8 * source.itemsize <= (info.bits if info.bits >= 32 else info.nmant + 1))
