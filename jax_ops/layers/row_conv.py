"""The look-ahead convolution of streaming speech models."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core import library
from jax_ops.core.checks import Checks, as_int32
from jax_ops.core.limits import MAX_CHANNELS
from jax_ops.core.primitive import Linear, Op, differentiate
from jax_ops.core.sharding import Shard, Summed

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
    lengths = None if lengths is None else _check.integers("lengths", lengths)
    return _row_conv(_check.array("x", x), _check.array("kernel", kernel), lengths)  # type: ignore[no-any-return]


@jax.jit
def _row_conv(x: Array, kernel: Array, lengths: Array | None) -> Array:
    if x.ndim < 2:
        _check.fail(ValueError, "x", "have shape [..., T, D]", x.shape)
    if kernel.ndim < 2:
        _check.fail(ValueError, "kernel", "have shape [K, D]", kernel.shape)
    batch, (steps, channels), taps = x.shape[:-2], x.shape[-2:], kernel.shape[-2]
    _check.shape_or_shared("kernel", kernel, batch, (taps, channels), f"x {x.shape}")
    _check.count("the number of steps and taps", steps + taps)
    _check.count("the number of channels", channels, limit=MAX_CHANNELS)
    dtype = jnp.result_type(x, kernel)
    library.check_dtype("row_conv", "x and kernel, once promoted,", dtype)
    if lengths is not None:
        _check.shape_or_shared("lengths", lengths, batch, (), f"x {x.shape}")
        lengths = as_int32(lengths)
    return _conv(x.astype(dtype), kernel.astype(library.computed_in(dtype)), lengths, backwards=False)[0]


# The primitives are the two sums of csrc/layers/row_conv.h. `_conv` is the first. `_taps` is the second, and also the
# first if it is given a kernel. `_tangent` has no kernel: it holds both halves of `_conv`'s tangent together, so that
# they transpose to one call.


def _conv_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, backwards: bool, **_: Any) -> list[Array]:
    (x, kernel, lengths), (moved_x, moved_kernel, _) = operands, tangents
    if moved_kernel is None:
        return _conv(moved_x, kernel, lengths, backwards=backwards)
    if moved_x is None:
        return _conv(x, moved_kernel, lengths, backwards=backwards)
    return _tangent(x, kernel, lengths, moved_x, moved_kernel, backwards=backwards)


def _conv_transpose(cotangents: Sequence[Array], operands: Sequence[Any], *, backwards: bool) -> list[Array]:
    x, kernel, lengths = operands
    if isinstance(x, Linear):
        return _conv(cotangents[0], kernel, lengths, backwards=not backwards)
    count = kernel.core.shape[0]
    return _taps(cotangents[0], None, lengths, x, backwards=not backwards, count=count, summed=(kernel.shared,))


def _tangent_formula(
    x: Array, kernel: Array, lengths: Array | None, moved_x: Array, moved_kernel: Array, *, backwards: bool, **_: Any
) -> list[Array]:
    halves = [_conv(a, b, lengths, backwards=backwards)[0] for a, b in ((moved_x, kernel), (x, moved_kernel))]
    return [halves[0] + halves[1]]


def _tangent_transpose(cotangents: Sequence[Array], operands: Sequence[Any], *, backwards: bool) -> list[Array]:
    x, kernel, lengths, moved_x, moved_kernel = operands
    if not (isinstance(moved_x, Linear) and isinstance(moved_kernel, Linear)):
        half = (moved_x, kernel) if isinstance(moved_x, Linear) else (x, moved_kernel)
        return _conv_transpose(cotangents, (*half, lengths), backwards=backwards)
    summed = ((), moved_kernel.shared)
    return _taps(cotangents[0], kernel, lengths, x, backwards=not backwards, count=kernel.shape[-2], summed=summed)


def _taps_shapes(x: Any, kernel: Any, *_: Any, count: int, **__: Any) -> list[ShapeDtypeStruct]:
    return [*([] if kernel is None else [x]), ShapeDtypeStruct((count, x.shape[1]), library.computed_in(x.dtype))]


def _lower_taps(call: Callable[..., Any], x: Array, *rest: Any, shard: Shard, backwards: bool, count: Any) -> Any:
    """Scratch holds the sums of each thread of a large GPU, unless that is more than the input."""
    scratch = 2**20 * (min(count, 64) if isinstance(count, int) else 64)
    if isinstance(x.size, int):
        scratch = min(scratch, x.nbytes)
    return call(x, *rest, backwards=backwards, scratch_bytes=scratch + 16)


def _taps_jvp(operands: Sequence[Any], tangents: Sequence[Any], *, summed: Summed, **params: Any) -> list[Any]:
    (x, kernel, lengths, other), (moved_x, moved_kernel, _, moved_other) = operands, tangents
    pairs = [(a, b) for a, b in ((moved_x, other), (x, moved_other)) if a is not None and b is not None]
    halves = [_taps(a, None, lengths, b, summed=summed[-1:], **params)[0] for a, b in pairs]
    taps = sum(halves[1:], halves[0]) if halves else None
    if kernel is None:
        return [taps]
    if moved_x is None and moved_kernel is None:
        return [None, taps]
    return [*_conv_jvp(operands[:3], tangents[:3], **params), taps]


def _taps_transpose(cotangents: Sequence[Array], operands: Sequence[Any], *, backwards: bool, **_: Any) -> list[Array]:
    x, kernel, lengths, other = operands
    if isinstance(other, Linear):
        return _conv(x, cotangents[-1], lengths, backwards=backwards)
    if kernel is None:
        return _conv(other, cotangents[0], lengths, backwards=not backwards)
    return _tangent_formula(other, kernel, lengths, *cotangents, backwards=not backwards)


_conv: Op = Op(
    "row_conv", core_ranks=(2, 2, 0), out_shapes=lambda x, *_, **__: [x], jvp=_conv_jvp, transpose=_conv_transpose
)
_tangent: Op = Op(
    "row_conv_tangent",
    core_ranks=(2, 2, 0, 2, 2),
    out_shapes=lambda x, *_, **__: [x],
    composed=_tangent_formula,
    jvp=differentiate(_tangent_formula),
    transpose=_tangent_transpose,
)
_taps: Op = Op(
    "row_conv_grad",
    core_ranks=(2, 2, 0, 2),
    out_shapes=_taps_shapes,
    lower=_lower_taps,
    jvp=_taps_jvp,
    transpose=_taps_transpose,
)
