"""What callers of the `arithmetic_grad` kernel share, and its simplest use: a repeatable sum."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_ops.core.library import computed_in
from jax_ops.core.primitive import Op
from jax_ops.elementwise.conversion import widened

OPERATIONS = ("add", "subtract", "multiply", "divide")  # in the order of the kernel's Operation
_MOST_SCRATCH = 4 * 2**20


def call_gradient(
    call: Callable[..., Sequence[Array]],
    *operands: Any,
    operation: str,
    shape: Sequence[int],
    kept: Sequence[int],
    **attributes: Any,
) -> Sequence[Array]:
    """Gives the kernel room for partial sums: a small share of the cotangent's size."""
    size = operands[0].size * operands[0].dtype.itemsize
    return call(
        *operands,
        operation=OPERATIONS.index(operation),
        shape=np.array(shape, np.int64),
        kept=np.array(kept, np.int64),
        scratch_bytes=min(size // 16, _MOST_SCRATCH) if isinstance(size, int) else _MOST_SCRATCH,
        **attributes,
    )


def sum_to(x: Array, shape: tuple[int, ...], kept: tuple[int, ...]) -> Array:
    """Sums `[..., prod(shape)]` to `[..., prod(kept)]`, without rounding to 16 bits or fewer. It has no derivative."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return _sum_op(x, shape=shape, kept=kept)[0]
    return _plain_sum(x, shape, kept)


def _plain_sum(x: Array, shape: tuple[int, ...], kept: tuple[int, ...]) -> Array:
    axes = [x.ndim - 1 + axis for axis, size in enumerate(kept) if size == 1]
    return x.reshape(*x.shape[:-1], *shape).sum(axes, dtype=x.dtype).reshape(*x.shape[:-1], math.prod(kept))


_sum_op = Op(
    "arithmetic_grad",
    core_ranks=(1,),
    flat=True,
    out_shapes=lambda x, shape, kept: [ShapeDtypeStruct((math.prod(kept),), computed_in(x.dtype))],
    lower=lambda call, x, platform, **params: call_gradient(
        call, x, operation="add", sums_y=False, both=False, **params
    ),
    plain=lambda x, shape, kept, **_: [_plain_sum(widened(x, x.dtype), shape, kept)],
)
