"""Strided copies and overlap-add, on arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core import compat, library
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.core.limits import check_loop
from jax_ops.elementwise.promotion import common_dtype
from jax_ops.strided.layout import Layout
from jax_ops.strided.primitives import scatter
from jax_ops.strided.view import View, flat_from, flatten, operand, restrided, view, windows_of
from jax_ops.strided.windows import Integers, Padding, Sides, axis_count, padding_argument, window_arguments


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
    return _as_strided(
        check.operand("x", x),
        shape=check.integer_tuple("shape", shape, minimum=0),
        strides=check.integer_tuple("strides", strides),
        offset=check.integer("offset", offset, limit=math.inf),
    )


@jit(static_argnames=("shape", "strides", "offset"))
def _as_strided(x: Array, *, shape: Integers, strides: Integers, offset: int) -> Array:
    return restrided(Checks("as_strided"), view(x), shape, strides, offset).copy()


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
    x = check.operand("x", x)
    if type(updates) is int and abs(updates) >= 2**31:
        dtype = view(x).dtype
        if jnp.issubdtype(dtype, jnp.integer):
            updates = check.converted("updates", updates, dtype)
        elif jnp.issubdtype(dtype, jnp.inexact):
            updates = float(check.concrete("updates", updates))
    strides, offset = check.integer_tuple("strides", strides), check.integer("offset", offset, limit=math.inf)
    return _add(x, check.operand("updates", updates), strides=strides, offset=offset)


@jit(static_argnames=("strides", "offset"))
def _add(x: Array, updates: Array, *, strides: Integers, offset: int) -> Array:
    check = Checks("as_strided_add")
    places = restrided(check, view(x), updates.shape, strides, offset)
    dtype, weak = common_dtype(check, x=places.base, updates=updates)
    _, (base,), (layout,) = flatten(check, places)
    # A weak operand has no say in the result's dtype, so it is not rounded to it before it is added.
    wide = library.computed_in(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
    base, updates = (x.astype(wide if jax.typeof(x).weak_type else dtype) for x in (base, updates))
    flat = flat_from(check, updates, base.ndim - 1)
    total = scatter(flat, layout, ShapeDtypeStruct(base.shape[-1:], base.dtype), base)
    return compat.weak_if(weak, total.astype(dtype).reshape(places.base.shape))


def unfold(
    x: ArrayLike | View, size: Sides, step: Sides = 1, *, axis: Sides | None = None, padding: Padding = 0
) -> Array:
    """Sliding windows along one axis or several. What is left after the last whole window is dropped.

    The gradient is `fold`. To read the windows without copying them, use `view(x).unfold(size, step)`.

    Args:
        x: Any shape and dtype. Axes before the first of `axis` are batch axes.
        size: The length of a window, at most that of the padded axis, or a tuple with one for each axis. An empty axis
            has no windows.
        step: The distance from one window to the next, or a tuple.
        axis: The axis to slide along, or a tuple. By default they are the last ones.
        padding: How many zeros go at both ends of each axis, or a sequence with a number or a pair `(before, after)`
            for each.

    Returns:
        `x` with each of those axes replaced by its `(padded length - size) // step + 1` windows, and then the axes of a
        window, in the order of `axis`.

    Examples:
        >>> jo.unfold(jnp.arange(6), 3, 2)
        Array([[0, 1, 2],
               [2, 3, 4]], dtype=int32)
        >>> jo.unfold(jnp.ones((8, 224, 224, 3)), (16, 16), 16, axis=(1, 2)).shape
        (8, 14, 14, 3, 16, 16)
    """
    check = Checks("unfold")
    source = operand(check, "x", x)
    sizes, steps, axes = window_arguments(check, "size", size, step, axis, getattr(source, "ndim", 0))
    return _unfold(source, sizes=sizes, steps=steps, axes=axes, padding=padding_argument(check, padding, len(axes)))


@jit(static_argnames=("sizes", "steps", "axes", "padding"))
def _unfold(
    source: Array | View, *, sizes: Integers, steps: Integers, axes: Integers, padding: tuple[tuple[int, int], ...]
) -> Array:
    check, x, widths = Checks("unfold"), view(source), dict(zip(axes, padding, strict=True))
    library.check_dtype("as_strided", "x", x.dtype, caller="unfold")
    if any(map(any, widths.values())):
        x = view(jnp.pad(x.copy(), [widths.get(i, (0, 0)) for i in range(x.ndim)]))
    return windows_of(check, x, sizes, steps, axes).copy()


def fold(
    windows: ArrayLike, length: Sides, step: Sides = 1, *, axis: Sides | None = None, padding: Padding = 0
) -> Array:
    """Overlap-add: the transpose of `unfold`, and its inverse where windows tile the axes.

    Overlaps are summed in a fixed order, in float32 at least. Places that no window covers are 0. The gradient is
    `unfold`.

    Args:
        windows: As `unfold` returns them.
        length: The result's length along `axis`, or a tuple. With the padding, it must unfold to this many windows.
        step: The distance from one window to the next, or a tuple.
        axis: An axis of the result or a tuple, as it was given to `unfold`.
        padding: As it was given to `unfold`. What falls on it is dropped.

    Returns:
        An array with the shape that `unfold` was given, and the dtype of `windows`.

    Examples:
        >>> jo.fold(jnp.ones((2, 3)), 6, 2)
        Array([1., 1., 2., 1., 1., 0.], dtype=float32)
        >>> jo.fold(jnp.ones((2, 1, 2, 2)), (3, 2)).tolist()
        [[1.0, 1.0], [2.0, 2.0], [1.0, 1.0]]
    """
    check = Checks("fold")
    windows, count = check.operand("windows", windows), axis_count(length, step, axis)
    shape = jnp.shape(windows)
    if len(shape) < 2 * count or any(size == 0 for size in shape[len(shape) - count :]):
        form = f"[..., {'count, ..., ' * count}{', '.join(['size'] * count)}]"
        check.fail(ValueError, "windows", f"have shape {form} with a size above 0", shape)
    lengths, steps, axes = window_arguments(check, "length", length, step, axis, len(shape) - count)
    return _fold(windows, lengths=lengths, steps=steps, axes=axes, padding=padding_argument(check, padding, count))


@jit(static_argnames=("lengths", "steps", "axes", "padding"))
def _fold(
    windows: Array, *, lengths: Integers, steps: Integers, axes: Integers, padding: tuple[tuple[int, int], ...]
) -> Array:
    check = Checks("fold")
    library.check_dtype("as_strided_add", "windows", windows.dtype, caller="fold")
    first, rank = min(axes), windows.ndim - len(axes)
    batch, counts = windows.shape[:first], [*map(check.static, windows.shape[first:rank])]
    padded, kept = list(counts), [slice(None)] * len(counts)
    for axis, length, (before, after) in zip(axes, lengths, padding, strict=True):
        padded[axis - first], kept[axis - first] = before + length + after, slice(before, before + length)
    layout = Layout.dense(padded)
    for axis, length, step, size, ends in zip(axes, lengths, steps, windows.shape[rank:], padding, strict=True):
        layout, count = layout.unfold(check.static(size), step, axis - first), counts[axis - first]
        if layout.shape[axis - first] != count:
            least = (count - 1) * step + size - sum(ends)
            fitting = f"from {max(least, 0) if count else 0} to {least + step - 1}"
            check.fail(ValueError, "length", f"be {fitting} for windows {windows.shape} at step {step}", length)
    check_loop(check, (*batch, *padded))
    like = ShapeDtypeStruct((math.prod(padded),), windows.dtype)
    total = scatter(flat_from(check, windows, first), layout.normalised(), like).reshape(*batch, *padded)
    return compat.weak_if(jax.typeof(windows).weak_type, total[..., *kept])
