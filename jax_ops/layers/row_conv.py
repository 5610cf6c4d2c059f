"""The look-ahead convolution of streaming speech models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core import library
from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks, as_int32
from jax_ops.core.jit import jit
from jax_ops.core.limits import MAX_CHANNELS
from jax_ops.core.plain import Summed
from jax_ops.core.primitive import Linear, Op
from jax_ops.layers import row_conv_plain as plain

_check = Checks("row_conv")


def row_conv(x: ArrayLike, kernel: ArrayLike, *, lengths: ArrayLike | None = None) -> Array:
    """Mixes each step with the next few, channel by channel: `out[t] = sum(x[t + k] * kernel[k])`.

    Steps past the end count as 0. Gradients reach `x` and `kernel`.

    Args:
        x: `[..., T, D]`.
        kernel: `[K, D]` or `[..., K, D]`. `K` may exceed `T`.
        lengths: Integers `[...]`, clipped to `[0, T]`. Rows of `x` from there on are never read, so they may hold
            anything, and they get no gradient. Those rows of the result are 0.

    Returns:
        `[..., T, D]`, with the promoted dtype of `x` and `kernel`: float16, bfloat16, float32 or float64.

    Examples:
        >>> x, kernel = jnp.array([[1.0], [2.0], [3.0], [jnp.nan]]), jnp.array([[1.0], [10.0]])
        >>> jo.row_conv(x, kernel, lengths=3).ravel()
        Array([21., 32.,  3.,  0.], dtype=float32)
    """
    lengths = _check.optional_integers("lengths", lengths)
    return _row_conv(_check.array("x", x), _check.array("kernel", kernel), lengths)


@jit
def _row_conv(x: Array, kernel: Array, lengths: Array | None) -> Array:
    _check.rank("x", x, "T", "D")
    if kernel.ndim < 2:
        _check.fail(ValueError, "kernel", "have shape [K, D]", kernel.shape)
    batch, (steps, channels), taps = BatchShape(_check, x, 2), x.shape[-2:], kernel.shape[-2]
    batch.array("kernel", kernel, (taps, channels), f"x {x.shape}", adds_axes=True)
    _check.count("the number of steps and taps", steps + taps)
    _check.count("the number of channels", channels, limit=MAX_CHANNELS)
    dtype = jnp.result_type(x, kernel)
    library.check_dtype("row_conv", "x and kernel, once promoted,", dtype)
    if lengths is not None:
        batch.array("lengths", lengths, (), f"x {x.shape}")
        lengths = as_int32(lengths)
    wide = library.computed_in(dtype)
    x = x.astype(wide if jax.typeof(x).weak_type else dtype)  # a weak array need not fit in the kernel's dtype
    return _conv(x, kernel.astype(wide), lengths, backwards=False)[0].astype(dtype)


# The primitives are the two sums of csrc/layers/row_conv.h. `_conv` is the first. `_taps` is the second, which is the
# kernel's gradient, and in the same pass also the first if it is given a kernel.


def _conv_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, backwards: bool, **_: Any) -> list[Array]:
    (x, kernel, lengths), (x_dot, kernel_dot, _) = operands, tangents
    halves = [_conv(a, b, lengths, backwards=backwards)[0] for a, b in ((x_dot, kernel), (x, kernel_dot))]
    return [halves[0] + halves[1]]


def _conv_vjp(
    cotangents: Sequence[Array], operands: Sequence[Any], wanted: Sequence[Any], *, backwards: bool
) -> list[Array]:
    x, kernel, lengths = operands
    if wanted[0] is None or wanted[1] is None:
        return _conv_transpose(cotangents, (wanted[0] or x, wanted[1] or kernel, lengths), backwards=backwards)
    summed = ((), wanted[1].shared)
    return _taps(cotangents[0], kernel, lengths, x, backwards=not backwards, count=kernel.shape[-2], summed=summed)


def _conv_transpose(cotangents: Sequence[Array], operands: Sequence[Any], *, backwards: bool) -> list[Array]:
    x, kernel, lengths = operands
    if isinstance(x, Linear):
        return _conv(cotangents[0], kernel, lengths, backwards=not backwards)
    count = kernel.core.shape[0]
    return _taps(cotangents[0], None, lengths, x, backwards=not backwards, count=count, summed=(kernel.shared,))


def _taps_shapes(x: Any, kernel: Any, *_: Any, count: int, **__: Any) -> list[ShapeDtypeStruct]:
    return [*([] if kernel is None else [x]), ShapeDtypeStruct((count, x.shape[1]), library.computed_in(x.dtype))]


def _lower_taps(call: Callable[..., Any], x: Array, *rest: Any, platform: str, backwards: bool, count: Any) -> Any:
    """Scratch holds the sums of each thread of a large GPU, unless that is more than the input."""
    scratch = 2**20 * (min(count, 64) if isinstance(count, int) else 64)
    if isinstance(x.size, int):
        scratch = min(scratch, x.nbytes)
    return call(x, *rest, backwards=backwards, scratch_bytes=scratch + 16)


def _taps_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, summed: Summed, **params: Any) -> list[Any]:
    (x, kernel, lengths, other), (x_dot, kernel_dot, _, other_dot) = operands, tangents
    pairs = [(a, b) for a, b in ((x_dot, other), (x, other_dot)) if a is not None and b is not None]
    halves = [_taps(a, None, lengths, b, summed=summed[-1:], **params)[0] for a, b in pairs]
    taps = sum(halves[1:], halves[0]) if halves else None
    if kernel is None:
        return [taps]
    if x_dot is None and kernel_dot is None:
        return [None, taps]
    return [*_conv.tangent(operands[:3], tangents[:3], backwards=params["backwards"]), taps]


def _taps_transpose(cotangents: Sequence[Array], operands: Sequence[Any], *, backwards: bool, **_: Any) -> list[Array]:
    x, kernel, lengths, other = operands
    if isinstance(other, Linear):
        return _conv(x, cotangents[-1], lengths, backwards=backwards)
    if kernel is None:
        return _conv(other, cotangents[0], lengths, backwards=not backwards)
    return _conv_jvp((other, kernel, lengths), (*cotangents, None), backwards=not backwards)


_conv: Op = Op(
    "row_conv",
    core_ranks=(2, 2, 0),
    out_shapes=lambda x, *_, **__: [x],
    plain=plain.row_conv,
    multilinear=True,
    jvp=_conv_jvp,
    vjp=_conv_vjp,
    transpose=_conv_transpose,
)
_taps: Op = Op(
    "row_conv_grad",
    core_ranks=(2, 2, 0, 2),
    out_shapes=_taps_shapes,
    lower=_lower_taps,
    plain=plain.row_conv_grad,
    jvp=_taps_jvp,
    transpose=_taps_transpose,
)
