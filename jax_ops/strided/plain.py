"""The plain forms of reading a layout and adding into one, in steps that XLA fuses.

Both first put the layout in order: no axis repeats an element, and the strides are positive and descending. If its
places are then apart, it is a slice of a reshaped array. Windows are read by a gather whose indices are iotas, and
added back as shifted slices. Only strides that interleave, such as `(3, 2)`, need a scatter.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.elementwise.conversion import converted, widened
from jax_ops.strided.layout import Layout

_MOST_SHIFTS = 16  # more shifted slices than this are summed by a reduction, which compiles faster


def gather(x: Array, *, batch_rank: int, layout: Layout, **_: Any) -> list[Array]:
    return [flattened(read(x, layout), batch_rank)]


def scatter(
    updates: Array, base: Array | None, *, layout: Layout, length: int, dtype: np.dtype[Any], **_: Any
) -> list[Array]:
    terms = widened(updates.reshape(*updates.shape[:-1], *layout.shape), dtype)
    zero = np.zeros((), terms.dtype)
    if base is None:
        return [converted(_summed(terms, layout, length, zero), dtype)]
    # Adding -0 changes nothing, where +0 would change a -0.
    return [converted(widened(base, dtype) + _summed(terms, layout, length, np.negative(zero)), dtype)]


def flattened(x: Array, batch_rank: int) -> Array:
    return x.reshape(*x.shape[:batch_rank], math.prod(x.shape[batch_rank:]))


def read(x: Array, layout: Layout) -> Array:
    """From `[..., n]` to `[..., *layout.shape]`."""
    batch, rank = x.shape[:-1], x.ndim - 1
    if layout.size == 0:
        return jnp.zeros((*batch, *layout.shape), x.dtype)
    ordered, order, flipped = _ordered(layout)
    values = _gathered(x, ordered) if ordered.may_overlap() else _sliced(x, ordered)
    values = values.transpose(*range(rank), *(rank + np.argsort(order)).tolist())
    values = lax.rev(values.reshape(*batch, *layout.unbroadcast().shape), [rank + axis for axis in flipped])
    return jnp.broadcast_to(values, (*batch, *layout.shape))


def _ordered(layout: Layout) -> tuple[Layout, list[int], list[int]]:
    """The same places in order, the axis that each of its axes came from, and the axes that were reversed."""
    order = [axis for axis in layout.coarsest_first() if layout.shape[axis] > 1 and layout.strides[axis] != 0]
    axes = [(layout.shape[axis], abs(layout.strides[axis])) for axis in order]
    return Layout.of(axes, layout.span()[0]), order, [axis for axis in order if layout.strides[axis] < 0]


def _sliced(x: Array, layout: Layout) -> Array:
    """Each axis cuts the last one into rows as long as its stride, and the finer axes lie within a row."""
    offset = layout.offset
    for axis, (size, stride) in enumerate(layout.axes):
        reach = Layout.of(layout.axes[axis + 1 :], 0).span()[1]
        # Rows start at multiples of the stride if they can, since those are usually the rows of the array itself.
        within = offset % stride if offset % stride + reach < stride else 0
        start = offset - within
        x = _padded(x[..., start : start + size * stride], 0, size * stride, np.zeros((), x.dtype))
        x, offset = x.reshape(*x.shape[:-1], size, stride), within
    return x[..., offset]


def _gathered(x: Array, layout: Layout) -> Array:
    with _indices(layout, x.shape[-1]) as indices:
        return x.at[..., indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


@contextmanager
def _indices(layout: Layout, length: int) -> Iterator[Array]:
    """The places as indices into an axis of this length. They have 64 bits only if they need them."""
    dtype = np.int64 if length >= 2**31 else np.int32
    with jax.enable_x64(True) if dtype == np.int64 else nullcontext():
        steps = [lax.broadcasted_iota(dtype, layout.shape, axis) * stride for axis, stride in enumerate(layout.strides)]
        yield reduce(lax.add, steps) + layout.offset


def _summed(terms: Array, layout: Layout, length: int, zero: Any) -> Array:
    """From `[..., *layout.shape]` to `[..., length]`, with `zero` where no term falls."""
    rank = terms.ndim - len(layout.shape)
    batch = terms.shape[:rank]
    if layout.size == 0:
        return jnp.full((*batch, length), zero)
    ordered, order, flipped = _ordered(layout)
    repeated = [rank + axis for axis in range(len(layout.shape)) if axis not in order]
    terms = lax.rev(terms, [rank + axis for axis in flipped])
    terms = terms.transpose(*range(rank), *(rank + axis for axis in order), *repeated)
    terms = _total(terms, range(rank + len(order), terms.ndim), zero)

    # From the finest pair up, two axes that are windows along one line become that line.
    axes = ordered.axes
    for axis in reversed(range(len(axes) - 1)):
        (count, stride), (size, fine) = axes[axis : axis + 2]
        if stride % fine == 0 and stride // fine <= size:
            terms = _folded(terms, rank + axis, stride // fine, zero)
            axes[axis : axis + 2] = [((count - 1) * (stride // fine) + size, fine)]
    ordered = Layout.of(axes, ordered.offset)

    if ordered.may_overlap():
        with _indices(ordered, length) as indices:
            result = jnp.full((*batch, length), zero).at[..., indices]
            return result.add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
    terms = terms[..., None]
    for _, stride in reversed(axes):
        reach = (terms.shape[-2] - 1) * stride + terms.shape[-1]
        terms = flattened(_padded(terms, 0, stride, zero), terms.ndim - 2)[..., :reach]
    return _padded(terms, ordered.offset, length, zero)


def _folded(x: Array, axis: int, step: int, zero: Any) -> Array:
    """Overlap-add, of windows that are counted by `axis` and lie along the next one. The two become one axis."""
    before, (count, size), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    steps = -(-size // step)
    # With each window cut into steps, step j of window i belongs to step i + j of the result.
    x = _padded(x, 0, steps * step, zero, axis + 1).reshape(*before, count, steps, step, *after)
    x = _diagonal_sums(x, axis, zero).reshape(*before, (count + steps - 1) * step, *after)
    return lax.slice_in_dim(x, 0, (count - 1) * step + size, axis=axis)


def _diagonal_sums(x: Array, axis: int, zero: Any) -> Array:
    """Element `k` is the sum of those with `i + j == k`, for `i` along `axis` and `j` along the next one."""
    short = axis if x.shape[axis] < x.shape[axis + 1] else axis + 1
    rows, length = x.shape[short], x.shape[axis] + x.shape[axis + 1] - 1
    if rows <= _MOST_SHIFTS:
        shifted = (_padded(lax.index_in_dim(x, i, short, keepdims=False), i, length, zero, axis) for i in range(rows))
        return reduce(lax.add, shifted)
    # Rows that are read one element shorter than they were written each start one place later.
    before, after = x.shape[:axis], x.shape[axis + 2 :]
    x = _padded(jnp.moveaxis(x, short, axis), 0, length + 1, zero, axis + 1)
    x = lax.slice_in_dim(x.reshape(*before, rows * (length + 1), *after), 0, rows * length, axis=axis)
    return _total(x.reshape(*before, rows, length, *after), [axis], zero)


def _total(x: Array, axes: Sequence[int], zero: Any) -> Array:
    return lax.reduce(x, zero, lax.add, axes) if axes else x


def _padded(x: Array, start: int, length: int, zero: Any, axis: int = -1) -> Array:
    """`x` from `start` on, along an axis of this length."""
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (start, length - start - x.shape[axis], 0)
    return lax.pad(x, zero, widths) if x.shape[axis] != length else x
