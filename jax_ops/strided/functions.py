"""Strided copies and overlap-add, on arrays."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core import compat, library
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.core.limits import MAX_ELEMENTS, check_loop
from jax_ops.elementwise.promotion import common_dtype
from jax_ops.strided.layout import Layout
from jax_ops.strided.primitives import scatter
from jax_ops.strided.view import View, flat_from, flatten, operand, restrided, view, windows_of


def as_strided(x: ArrayLike, shape: int | Sequence[int], strides: int | Sequence[int], offset: int = 0) -> Array:
    """Copies out a strided layout: `result[i] = x.ravel()[offset + sum(i * strides)]`.

    An element that is read several times gets the sum of its gradients. A layout that leaves `x` raises `ValueError`.

    Args:
        x: Any shape and dtype.
        shape: The result's.
        strides: In elements, one for each axis of `shape`. They may be zero or negative, and may overlap.
        offset: Where the first element lies.

    Returns:
        An array of `shape`, with the dtype of `x`.

    Examples:
        >>> jo.as_strided(jnp.arange(6), (2, 3), (1, -1), 2)
        Array([[2, 1, 0],
               [3, 2, 1]], dtype=int32)
    """
    check = Checks("as_strided")
    return restrided(check, view(check.operand("x", x)), shape, strides, offset).copy()


def as_strided_add(x: ArrayLike, updates: ArrayLike, strides: int | Sequence[int], offset: int = 0) -> Array:
    """Adds `updates[i]` to `x.ravel()[offset + sum(i * strides)]`. With `x` zero, it is `as_strided`'s transpose.

    Where places overlap, updates are summed in a fixed order, in float32 at least. A layout that leaves `x` raises
    `ValueError`. The gradient passes unchanged to `x`, and through `as_strided` to `updates`.

    Args:
        x: Any shape.
        updates: Its shape is the layout's.
        strides: In elements, one for each axis of `updates`. They may be zero or negative, and may overlap.
        offset: Where the first update goes.

    Returns:
        An array with the shape of `x`, and the dtype that `x` and `updates` promote to.

    Examples:
        >>> jo.as_strided_add(jnp.zeros(4), jnp.ones((2, 3)), (1, 1))
        Array([1., 2., 2., 1.], dtype=float32)
    """
    check = Checks("as_strided_add")
    whole = view(check.operand("x", x))
    if type(updates) is int and abs(updates) >= 2**31:
        if jnp.issubdtype(whole.dtype, jnp.integer):
            updates = check.converted("updates", updates, whole.dtype)
        elif jnp.issubdtype(whole.dtype, jnp.inexact):
            updates = float(check.concrete("updates", updates))
    updates = check.operand("updates", updates)
    places = restrided(check, whole, jnp.shape(updates), strides, offset)
    return _add(operand(check, "x", places), updates)


@jit
def _add(places: View, updates: Array) -> Array:
    check = Checks("as_strided_add")
    dtype, weak = common_dtype(check, x=places.base, updates=updates)
    _, (base,), (layout,) = flatten(check, places)
    # A weak operand has no say in the result's dtype, so it is not rounded to it before it is added.
    wide = library.computed_in(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
    base, updates = (x.astype(wide if jax.typeof(x).weak_type else dtype) for x in (base, updates))
    flat = flat_from(check, updates, base.ndim - 1)
    total = scatter(flat, layout, ShapeDtypeStruct(base.shape[-1:], base.dtype), base)
    return compat.weak_if(weak, total.astype(dtype).reshape(places.base.shape))


def unfold(x: ArrayLike | View, size: int, step: int = 1, *, axis: int = -1) -> Array:
    """Sliding windows along an axis. What is left after the last whole window is dropped.

    The gradient is `fold`. To read the windows without copying them, use `view(x).unfold(size, step)`.

    Args:
        x: Any shape and dtype. Axes before `axis` are batch axes.
        size: The length of a window, at most that of the axis. An empty axis has no windows.
        step: The distance from one window to the next.
        axis: The axis to slide along.

    Returns:
        `[..., W, *rest, size]` for `x` of `[..., length, *rest]`, with `W = (length - size) // step + 1` windows.

    Examples:
        >>> jo.unfold(jnp.arange(6), 3, 2)
        Array([[0, 1, 2],
               [2, 3, 4]], dtype=int32)
    """
    check = Checks("unfold")
    x = view(operand(check, "x", x))
    library.check_dtype("as_strided", "x", x.dtype, caller="unfold")
    return windows_of(check, x, size, step, axis).copy()


def fold(windows: ArrayLike, length: int, step: int = 1, *, axis: int = -1) -> Array:
    """Overlap-add: the transpose of `unfold`, and its inverse where windows tile the axis.

    Overlaps are summed in a fixed order, in float32 at least. Places that no window covers are 0. The gradient is
    `unfold`.

    Args:
        windows: `[..., W, *rest, size]`, as `unfold` returns them.
        length: The result's length along `axis`. It must be one that unfolds to this many windows.
        step: The distance from one window to the next.
        axis: An axis of the result, as it was given to `unfold`.

    Returns:
        `[..., length, *rest]`, with the dtype of `windows`.

    Examples:
        >>> jo.fold(jnp.ones((2, 3)), 6, 2)
        Array([1., 1., 2., 1., 1., 0.], dtype=float32)
    """
    check = Checks("fold")
    return _fold(
        check.operand("windows", windows),
        length=check.integer("length", length, minimum=0, limit=MAX_ELEMENTS),
        step=check.integer("step", step, minimum=1, limit=MAX_ELEMENTS),
        axis=check.integer("axis", axis),
    )


@jit(static_argnames=("length", "step", "axis"))
def _fold(windows: Array, *, length: int, step: int, axis: int) -> Array:
    check = Checks("fold")
    library.check_dtype("as_strided_add", "windows", windows.dtype, caller="fold")
    if windows.ndim < 2 or windows.shape[-1] == 0:
        check.fail(ValueError, "windows", "have shape [..., count, ..., size] with a size above 0", windows.shape)
    axis = check.axis("axis", axis, windows.ndim - 1)
    batch, (count, *rest, size) = windows.shape[:axis], map(check.static, windows.shape[axis:])
    layout = Layout.dense((length, *rest)).unfold(size, step, 0)
    if layout.shape[0] != count:
        least = (count - 1) * step + size
        fitting = f"from {max(least, 0) if count else 0} to {least + step - 1}"
        check.fail(ValueError, "length", f"be {fitting} for windows {windows.shape} at step {step}", length)
    check_loop(check, (*batch, length, *rest))
    like = ShapeDtypeStruct((math.prod(rest, start=length),), windows.dtype)
    total = scatter(flat_from(check, windows, axis), layout.normalised(), like)
    return compat.weak_if(jax.typeof(windows).weak_type, total.reshape(*batch, length, *rest))
