"""Lowers a kernel's plain form, which computes the same results in `jax.numpy` and `lax` for any back end.

A form is traced only as its primitive is lowered. So it is never differentiated or batched by a user's transformation,
and may loop with `while_loop`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core import compat
from jax_ops.core.options import chosen_implementation
from jax_ops.core.sharding.lowering import lower_without_a_mesh

Form = Callable[..., Sequence[Array]]
Summed = tuple[tuple[int, ...], ...]  # for each result, the batch axes that it is summed over; empty for none at all

# In an exported module, each plain form is a function whose name starts with this. Saved programs depend on it.
FUNCTION_NAME = "jax_ops_plain_form"


def lower(ctx: Any, form: Form, values: Sequence[Any]) -> Any:
    """Lowers `form(*operands)` under settings of its own, so that the user's cannot change what it computes."""
    avals = (*ctx.avals_in, *ctx.avals_out)
    wide = any(x.dtype.itemsize == (16 if x.dtype.kind == "c" else 8) for x in avals)
    if any(jax.export.is_symbolic_dim(size) for x in avals for size in x.shape):
        wide |= jax.dtypes.canonicalize_dtype(np.int64) == np.int64  # the module holds its sizes in that type

    def whole(*operands: Array) -> list[Array]:
        results = form(*operands)
        assert [x.dtype for x in results] == [x.dtype for x in ctx.avals_out], (results, ctx.avals_out)
        return [jnp.broadcast_to(x, like.shape) for x, like in zip(results, ctx.avals_out, strict=True)]

    whole.__name__ = whole.__qualname__ = FUNCTION_NAME
    with (
        chosen_implementation("xla"),
        jax.enable_x64(wide),
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        return lower_without_a_mesh(ctx, jax.jit(whole) if compat.is_exporting(ctx) else whole, values)


def for_each_item(form: Form) -> Form:
    """Makes a plain form of `form(*operands, **params)`, which takes one batch item. Shared operands are not copied.

    A summed result is first made for each item. Where that is too large, write a form that takes the batch itself.
    """

    def batched(*operands: Array | None, batch_rank: int, summed: Summed, **params: Any) -> list[Array]:
        results = map_batch(partial(form, **params), batch_rank, *operands)
        return [*map(sum_over, results, summed)] if summed else list(results)

    return batched


def map_batch(function: Callable[..., Any], batch_rank: int, *operands: Any) -> Any:
    """`vmap` over the leading axes of pytrees of arrays. An axis of size 1 is shared."""
    if batch_rank == 0:
        return function(*operands)
    leaves, tree = jax.tree.flatten(operands)
    (size,) = jnp.broadcast_shapes(*(x.shape[:1] for x in leaves))
    axes = [None if x.shape[0] == 1 else 0 for x in leaves]

    def of_item(*leaves: Array) -> Any:
        return map_batch(function, batch_rank - 1, *jax.tree.unflatten(tree, leaves))

    items = (x[0] if axis is None else x for x, axis in zip(leaves, axes, strict=True))
    return jax.vmap(of_item, tuple(axes), axis_size=size)(*items)


def sum_over(x: Array, axes: Sequence[int]) -> Array:
    """Sums in float32 at least, and rounds once. The axes keep size 1."""
    return x.sum(axes, np.float32 if x.dtype.itemsize < 4 else None, keepdims=True).astype(x.dtype) if axes else x
