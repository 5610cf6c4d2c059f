"""Deformable convolution: the sampling kernel writes each window as a row, and XLA multiplies those by the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core import library
from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks
from jax_ops.core.convolution import Pair, as_padding, as_pair
from jax_ops.core.jit import jit
from jax_ops.sampling.points.operands import as_map, as_numbers, check_sizes, with_core
from jax_ops.sampling.points.primitives import sample
from jax_ops.sampling.points.sampler import MAX_SIDE, Sampler

_check = Checks("deform_conv")


def deform_conv(
    x: ArrayLike,
    offsets: ArrayLike,
    kernel: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int] | Sequence[Sequence[int]] = "SAME",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    precision: jax.lax.PrecisionLike = None,
) -> Array:
    """A convolution in which each tap of each window is moved by its own offset, and read bilinearly.

    Beyond the map lie zeros. A tap with a NaN offset is void: it adds 0, and its gradients are 0. The result is
    differentiable in `x`, the offsets, the kernel and the mask, to any order. The backward pass keeps only those, and
    samples the windows again. Batch axes broadcast as in NumPy.

    Args:
        x: `[..., H, W, Cin]`; float16, bfloat16, float32 or float64. Integers and bools become float32.
        offsets: `[..., h, w, G, kh * kw, 2]`, as `(dy, dx)` in pixels, with a window's taps row by row. The channels
            are split evenly among the `G` groups of offsets. Positions are float64 if `x` is, else float32.
        kernel: `[kh, kw, Cin / groups, Cout]`. The product is taken in 16 bits only if it has the dtype of `x`.
        mask: `[..., h, w, G, kh * kw]`, which multiplies each tap, as in DCNv2.
        stride: One number, or one for each axis.
        padding: `"SAME"`, `"VALID"`, one number, one for each axis, or `((top, bottom), (left, right))`. `"SAME"` puts
            an odd pixel last, as XLA does, so at stride 2 it differs from torchvision's `padding=1`.
        dilation: One number, or one for each axis.
        groups: The number of groups of channels, as in a grouped convolution.
        precision: That of the product, as in `jax.lax.dot`.

    Returns:
        `[..., h, w, Cout]`, with the dtype of `x`.

    Examples:
        >>> x, down = jnp.array([[1.0, 2.0], [3.0, 4.0]])[..., None], jnp.tile(jnp.array([1.0, 0.0]), (2, 2, 1, 1, 1))
        >>> jo.deform_conv(x, down, jnp.ones((1, 1, 1, 1)))[..., 0]
        Array([[3., 4.],
               [0., 0.]], dtype=float32)
    """
    window = _Window(
        as_pair(_check, "stride", stride, limit=MAX_SIDE),
        as_pair(_check, "dilation", dilation, limit=MAX_SIDE),
        as_padding(_check, padding, limit=MAX_SIDE),
    )
    return _deform_conv(
        _check.array("x", x),
        _check.array("offsets", offsets),
        _check.array("kernel", kernel),
        _check.optional("mask", mask),
        window=window,
        groups=_check.integer("groups", groups, minimum=1),
        precision=_precision(precision),
    )


def _precision(precision: Any) -> Any:
    try:
        return jax.lax.Precision(precision) if isinstance(precision, str) and precision.islower() else precision
    except ValueError:
        _check.fail(ValueError, "precision", "be one that jax.lax.dot takes", repr(precision))


@dataclass(frozen=True)
class _Window:
    stride: Pair
    dilation: Pair
    padding: tuple[Pair, Pair] | None  # None stands for "SAME"

    def along(self, axis: int, size: int, taps: int) -> Pair:
        """The number of windows on an axis, and the padding before the first."""
        stride, span = self.stride[axis], (taps - 1) * self.dilation[axis] + 1
        if self.padding is None:
            count = -(-size // stride)
            return count, jax.core.max_dim((count - 1) * stride + span - size, 0) // 2
        before, after = self.padding[axis]
        return jax.core.max_dim((before + size + after - span) // stride + 1, 0), before

    def positions(self, axis: int, size: int, taps: int, dtype: Any) -> Array:
        """`[windows, taps]`: where each tap lies on an axis before its offset."""
        count, before = self.along(axis, size, taps)
        starts = jnp.arange(count, dtype=np.int32)[:, None] * self.stride[axis] - before
        return (starts + jnp.arange(taps, dtype=np.int32)[None] * self.dilation[axis]).astype(dtype)


@jit(static_argnames=("window", "groups", "precision"))
def _deform_conv(
    x: Array, offsets: Array, kernel: Array, mask: Array | None, *, window: _Window, groups: int, precision: Any
) -> Array:
    _check.rank("x", x, "H", "W", "Cin")
    _check.rank("offsets", offsets, "h", "w", "G", "kh * kw", "2")
    _check.rank("kernel", kernel, "kh", "kw", "Cin / groups", "Cout")
    (height, width, channels), (rows, columns, inputs, outputs) = x.shape[-3:], kernel.shape[-4:]
    if inputs * groups != channels or outputs % groups:
        expected = f"take {channels} channels in {groups} groups, and give each group as many, to match x {x.shape}"
        _check.fail(ValueError, "kernel", expected, kernel.shape, "Its shape is [kh, kw, Cin / groups, Cout].")
    if 0 in (rows, columns):
        _check.fail(ValueError, "kernel", "have at least one tap", kernel.shape)
    _check.count("the kernel's dilated height", rows, window.dilation[0])
    _check.count("the kernel's dilated width", columns, window.dilation[1])
    size, heads = (window.along(0, height, rows)[0], window.along(1, width, columns)[0]), offsets.shape[-3]
    if offsets.shape[-5:-1] != (*size, heads, rows * columns):
        expected = f"have shape [..., {size[0]}, {size[1]}, G, {rows * columns}, 2] to match x {x.shape} and the window"
        _check.fail(ValueError, "offsets", expected, offsets.shape)
    if heads == 0 or channels % heads:
        _check.fail(ValueError, "offsets", f"have a number of groups that divides {channels} channels", offsets.shape)
    if mask is not None and mask.shape[-4:] != offsets.shape[-5:-1]:
        _check.fail(ValueError, "mask", f"end in {offsets.shape[-5:-1]} to match offsets {offsets.shape}", mask.shape)
    batch = BatchShape(_check, x, 3)
    for name, operand, rank in (("offsets", offsets, 5), ("kernel", kernel, 4), ("mask", mask, 4)):
        if operand is not None:
            batch.array(name, operand, operand.shape[-rank:], f"x {x.shape}", adds_axes=True)
    check_sizes(_check, (height, width), height * width, heads, channels // heads)

    x = as_map(_check, "x", x)
    offsets, kernel = as_numbers(_check, "offsets", offsets, x), as_numbers(_check, "kernel", kernel, x)
    if mask is not None:
        mask = as_numbers(_check, "mask", mask.astype(x.dtype) if mask.dtype == bool else mask, x)
    convolve = partial(_convolve, window=window, groups=groups, precision=precision)
    result: Array = jax.checkpoint(convolve)(x, offsets, kernel, mask)
    return result


def _convolve(
    x: Array, offsets: Array, kernel: Array, mask: Array | None, *, window: _Window, groups: int, precision: Any
) -> Array:
    """Each tap of each window is a query of one point, and each group of offsets is a head."""
    (height, width, channels), (rows, columns, inputs, outputs) = x.shape[-3:], kernel.shape[-4:]
    down, across, heads, taps, _ = offsets.shape[-5:]
    wide, grid = library.computed_in(x.dtype), (down, across, rows, columns)
    ys = jax.lax.broadcast_in_dim(window.positions(0, height, rows, wide), grid, (0, 2))
    xs = jax.lax.broadcast_in_dim(window.positions(1, width, columns, wide), grid, (1, 3))
    starts = jnp.stack([xs, ys], -1).reshape(*[1] * (offsets.ndim - 5), down, across, taps, 1, 2)
    points = starts + offsets[..., ::-1].swapaxes(-3, -2).astype(wide)

    reshape, queries = partial(with_core, _check), (down * across * taps, heads, 1)
    windows = sample(
        reshape(x, 1, heads, channels // heads),
        reshape(points, 5, *queries, 2),
        None if mask is None else reshape(mask.swapaxes(-2, -1), 4, *queries),
        Sampler("bilinear", "zeros", "pixel"),
    )
    dtype = x.dtype if kernel.dtype == x.dtype else wide
    windows, kernel = windows.astype(dtype), kernel.astype(dtype)
    if groups == 1:  # with an axis of groups, XLA would transpose the windows
        windows, kernel = reshape(windows, 3, down * across, taps * inputs), reshape(kernel, 4, taps * inputs, outputs)
        result = jnp.matmul(windows, kernel, precision=precision)
        return reshape(result, 2, down, across, outputs).astype(x.dtype)
    windows = reshape(windows, 3, down * across, taps, groups, inputs)
    kernel = reshape(kernel, 4, taps, inputs, groups, outputs // groups)
    result = jnp.einsum("...ptgi,...tigo->...pgo", windows, kernel, precision=precision)
    return reshape(result, 3, down, across, outputs).astype(x.dtype)
