"""Gathering with padded indices."""

from __future__ import annotations

from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.batched import broadcast_like
from jax_ops.core.checks import Checks, as_int32
from jax_ops.core.gather import over_rows, take_rows
from jax_ops.core.jit import jit
from jax_ops.core.result_methods import Padded, Result

_check = Checks("take_valid")


@overload
def take_valid(x: ArrayLike, indices: ArrayLike | Padded, *, fill: ArrayLike = 0) -> Array: ...
@overload
def take_valid(x: Any, indices: ArrayLike | Padded, *, fill: Any = 0) -> Any: ...
def take_valid(x: Any, indices: ArrayLike | Padded, *, fill: Any = 0) -> Any:
    """Gathers rows of `x`, giving `fill` for padding, where `x[indices]` would wrap around to the last row.

    Rows that are not taken get a gradient of exactly 0. A row taken several times sums its gradient in a fixed order.

    Args:
        x: `[..., N, *rest]`, of any dtype. It starts with every batch axis, and those broadcast. A vector `[N]`
            may leave them out. It may also be a pytree of such arrays, such as `(boxes, scores)`.
        indices: Integers `[..., K]`; their leading axes are the batch axes. Any outside `0 .. N-1` is padding.
            A result that has `indices`, such as that of `nms`, stands for them.
        fill: A scalar, or a row that broadcasts to `rest`. It is converted to the dtype of `x`, and an integer that
            is too large for that is refused. For a pytree, it is one for all leaves, or a pytree like `x`.

    Returns:
        `[..., K, *rest]`, with the dtype of `x`, or a pytree of those.

    Examples:
        >>> jo.take_valid(jnp.array([10, 20, 30]), jnp.array([2, 0, -1]))
        Array([30, 10,  0], dtype=int32)
    """
    given: Any = indices
    if isinstance(given, Result):
        if not hasattr(given, "indices"):
            hint = "Pass one of its fields, such as matched, rows or cols."
            _check.fail(TypeError, "indices", "be integers, or a result with indices", type(given).__name__, hint)
        given = given.indices
    given = _check.integers("indices", given)

    def taken(name: str, leaf: Any, fill: Any) -> Array:
        leaf = _check.exact(name, leaf)
        return _take_valid(leaf, given, _as_fill(fill, leaf), name=name)

    if x is None or _is_one_array(x):
        return taken("x", x, fill)
    leaves, structure = jax.tree.flatten_with_path(x, is_leaf=_is_one_array)
    fills = [fill] * len(leaves) if jax.tree_util.all_leaves([fill]) else _fills(structure, fill)
    pairs = zip(leaves, fills, strict=True)
    rows = [taken(f"x{jax.tree_util.keystr(path)}", leaf, fill) for (path, leaf), fill in pairs]
    return jax.tree.unflatten(structure, rows)


def _is_one_array(x: Any) -> bool:
    """Nested lists of numbers are one array, and a list that holds an array is a pytree."""
    if isinstance(x, list | tuple):
        return all(_is_one_array(part) and not getattr(part, "ndim", 0) for part in x)
    return hasattr(x, "shape") or jax.tree_util.all_leaves([x])


def _fills(structure: Any, fill: Any) -> list[Any]:
    try:
        return list(structure.flatten_up_to(fill))
    except ValueError:
        _check.fail(ValueError, "fill", f"be one for all leaves, or have the structure {structure}", repr(fill))


def _as_fill(fill: Any, x: Any) -> Any:
    """Integers that fill integers must keep their value, so they cannot go by way of floats."""
    if isinstance(x, float) or getattr(x.dtype, "kind", "") not in ("i", "u"):
        return _check.array("fill", fill)
    return _check.converted("fill", fill, x.dtype)


@jit(static_argnames="name")
def _take_valid(x: Array, indices: Array, fill: Array, *, name: str) -> Array:
    if indices.ndim == 0:
        _check.fail(ValueError, "indices", "have shape [..., K]", indices.shape)
    batch, axis = BatchShape(_check, indices, 1), indices.ndim - 1
    if x.ndim == 1:
        x = jax.lax.expand_dims(x, range(axis))
    if x.ndim <= axis or not batch.includes(x, x.shape[axis:]):
        form = ", ".join([*map(str, batch.shape), "N", "..."])
        hint = _sharing_hint(name, x, indices)
        _check.fail(ValueError, name, f"have shape ({form}) to match indices {indices.shape}", x.shape, hint)
    n, rest = x.shape[axis], x.shape[indices.ndim :]
    _check.count("the number of rows", n, limit=2**31 - 1)
    if fill.ndim > len(rest) or any(a not in (1, b) for a, b in zip(fill.shape[::-1], rest[::-1], strict=False)):
        _check.fail(ValueError, "fill", f"be a scalar or broadcast to a row's shape {rest}", f"shape {fill.shape}")

    indices = as_int32(indices)
    valid = (indices >= 0) & (indices < n)
    rows = take_rows(x, jnp.where(valid, indices, 0))
    fill = broadcast_like(fill, jax.typeof(rows)).astype(x.dtype)  # so its gradient is summed in its own dtype
    return jnp.where(over_rows(valid, rows), rows, fill)


def _sharing_hint(name: str, x: Array, indices: Array) -> str:
    """Each way of adding axes that fits, since they mean different things and only the caller knows which is right."""
    batch, ways = indices.shape[:-1], []
    for added in range(1, len(batch) + 1):
        own = batch[added:]
        if x.ndim > len(own) and x.shape[: len(own)] == own:
            case = f"If it has a table for each of the last batch axes {own}" if own else "If it is one table for all"
            ways.append(f"{case}, pass {name}[{', '.join(['None'] * added)}].")
    return " ".join(ways)
