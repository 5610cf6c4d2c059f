"""Conversion between dtypes, with a choice of rounding."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike, DTypeLike

from jax_ops.core import library
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.core.library import computed_in
from jax_ops.core.options import chosen_implementation
from jax_ops.core.primitive import Op
from jax_ops.elementwise import narrow, plain
from jax_ops.elementwise.promotion import promotes_on_read
from jax_ops.strided.layout import Layout
from jax_ops.strided.primitives import as_read, gather, loop_attributes, scatter
from jax_ops.strided.view import View, flatten_for, heads_of, operand

_check = Checks("cast")
ROUNDINGS = ("nearest_even", "toward_zero", "stochastic")  # in the order of the kernel's Rounding


def cast(
    x: ArrayLike | View,
    dtype: DTypeLike,
    *,
    rounding: str | None = None,
    saturate: bool = False,
    key: Array | None = None,
) -> Array:
    """Converts to another dtype, rounding once.

    A float becomes an integer by clamping, with NaN as 0. A complex number becomes a real one by dropping its imaginary
    part, with a `ComplexWarning`. Anything but zero becomes `True`. The gradient is the cast back, to nearest, and 0
    where saturation clamped. An integer or float8_e8m0fnu result is a constant.

    Args:
        x: An array or a `View`: bool, any integer of 4 to 64 bits, float4_e2m1fn, any float8, float16, bfloat16,
            float32, float64, complex64 or complex128.
        dtype: Any of the same.
        rounding: `"nearest_even"`, `"toward_zero"` or `"stochastic"`. `None` is `astype`'s rule: nearest-even to a
            float, toward zero to an integer. Stochastic rounding picks one of the two neighbours so that the expected
            value is `x`. Each draw depends only on the key and the element's position in the result.
        saturate: Clamps to the target's finite range, in place of overflowing or wrapping. NaN stays NaN in a float.
        key: For stochastic rounding, a typed or raw JAX key. An array of keys gives one to each item along the leading
            axes of `x`, as `vmap` would.

    Returns:
        An array of `dtype`, with the shape of `x`.

    Examples:
        >>> jo.cast(jnp.array([1.3, 500.0]), jnp.float8_e4m3fn, saturate=True)
        Array([1.25, 448], dtype=float8_e4m3fn)
        >>> rounded = jo.cast(jnp.full(10_000, 0.25), jnp.int8, rounding="stochastic", key=jax.random.key(0))
        >>> round(float(rounded.mean()), 2)
        0.25
    """
    target = target_dtype(_check, dtype)
    rounding = rounding_for(_check, rounding, target)
    keys = key_for(_check, rounding, key)
    run = partial(_cast, dtype=target, rounding=rounding, saturate=_check.flag("saturate", saturate))
    if not isinstance(x, View | Array):
        with jax.enable_x64(True):  # which keeps all 64 bits of data on the host
            x = _check.array("x", x)
    if getattr(getattr(x, "dtype", None), "kind", "") == "c" and target.kind not in "bc":
        message = f"cast: converting complex values to {target} discards the imaginary part. To do so, pass x.real."
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=2)
    if would_narrow(x):
        with jax.enable_x64(True):
            return run(operand(_check, "x", x), keys)
    return run(operand(_check, "x", x), keys)


def rounding_for(check: Checks, rounding: Any, dtype: np.dtype[Any]) -> str:
    """`None` is the rule of `astype`."""
    if rounding is None:
        return _usual_rounding(dtype)
    return check.choice("rounding", rounding, ROUNDINGS)


@cache
def _usual_rounding(dtype: np.dtype[Any]) -> str:
    return "nearest_even" if jnp.issubdtype(dtype, jnp.inexact) else "toward_zero"


def key_for(check: Checks, rounding: str, key: Any) -> Any:
    """The key as `jax.jit` takes it. There is one if and only if the rounding is stochastic."""
    if (key is None) == (rounding == "stochastic"):
        expected = "be given for stochastic rounding, and only then"
        check.fail(ValueError, "key", expected, f"{'no' if key is None else 'a'} key with rounding={rounding!r}")
    return None if key is None else check.operand("key", key)


@cache  # only a dtype that passes is remembered
def _check_dtype(check: Checks, name: str, dtype: np.dtype[Any]) -> None:
    if dtype not in narrow.DTYPES:
        hint = f" It may also be {', '.join(x.name for x in narrow.DTYPES)}."
        library.check_dtype("cast", name, dtype, hint, caller=check.op)


def target_dtype(check: Checks, dtype: Any) -> np.dtype[Any]:
    try:
        asked = np.dtype(dtype if dtype is not None else "none")
    except (TypeError, ValueError):
        check.fail(TypeError, "dtype", "be a dtype", repr(dtype))
    _check_dtype(check, "dtype", asked)
    kept: np.dtype[Any] = jax.dtypes.canonicalize_dtype(asked)
    if kept != asked and not any(dtype is kind for kind in (int, float, complex)):
        warnings.warn(f"{check.op}: {asked} needs jax_enable_x64, so the result is {kept}.", stacklevel=3)
    return kept


def would_narrow(x: Any) -> bool:
    """Whether this is 64-bit data, which JAX would round or wrap on the way in."""
    dtype = np.dtype(np.float64) if isinstance(x, float) else x.dtype
    return dtype.itemsize >= 8 and bool(jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype)


@jit(static_argnames=("dtype", "rounding", "saturate"))
def _cast(x: Array | View, key: Array | None, *, dtype: np.dtype[Any], rounding: str, saturate: bool) -> Array:
    _check_dtype(_check, "x", x.dtype)
    if key is None:
        shape, (base,), (layout,) = flatten_for("cast", x)
        return convert(base, layout, dtype, rounding, saturate).reshape(shape)

    words = key_words(_check, key, x.shape)
    item_rank = x.ndim - (words.ndim - 1)
    keys = heads_of(words.reshape(*words.shape[:-1], *[1] * item_rank, words.shape[-1]))
    shape, (base, flat_keys), (layout, key_layout) = flatten_for("cast", x, keys)
    draws = plain.Draws(key_layout, words.shape[-1], item_rank)
    result = _bind(base, flat_keys, layout=layout, dtype=dtype, rounding=rounding, saturate=saturate, draws=draws)
    return result.reshape(shape)


def key_words(check: Checks, key: Array, shape: tuple[int, ...]) -> Array:
    """One key, or one for each item along leading axes of `shape`."""
    words = check.key_words("key", key)
    if words.shape[:-1] != shape[: words.ndim - 1]:
        check.fail(ValueError, "key", f"be one key, or match leading axes of x {shape}", words.shape[:-1])
    return words


def convert(
    x: Array, layout: Layout, dtype: np.dtype[Any], rounding: str = "nearest_even", saturate: bool = False
) -> Array:
    """A cast with no random bits, from and to `[..., n]`."""
    if x.dtype == dtype and not saturate and dtype not in narrow.DTYPES:
        return gather(x, layout).astype(dtype)
    return _bind(x, None, layout=layout, dtype=dtype, rounding=rounding, saturate=saturate, draws=None)


def _bind(x: Array, key: Array | None, *, dtype: np.dtype[Any], **params: Any) -> Array:
    is_plain = x.dtype in narrow.DTYPES or dtype in narrow.DTYPES
    with chosen_implementation("xla" if is_plain else chosen_implementation.value):
        return _cast_op(narrow.widened(x), key, dtype=dtype, **params)[0]


def _lower(
    call: Callable[..., Sequence[Array]],
    x: Array,
    key: Array | None,
    *,
    platform: str,
    layout: Layout,
    dtype: np.dtype[Any],
    rounding: str,
    saturate: bool,
    draws: plain.Draws | None,
) -> Sequence[Array]:
    call = partial(call, rounding=ROUNDINGS.index(rounding), saturate=saturate)
    read, layout = as_read(x, layout)
    if key is None or draws is None:
        return call(read, **loop_attributes(x=layout))
    return call(
        read,
        key,
        None,  # the origin and `shards` place a device's part in the whole: see KernelCall
        **loop_attributes(x=layout, key=draws.layout),
        key_length=draws.key_length,
        item_rank=draws.item_rank,
        shards=np.zeros(0, np.int64),
    )


def _jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, layout: Layout, dtype: np.dtype[Any], saturate: bool, **_: Any
) -> list[Array | None]:
    if not jnp.issubdtype(dtype, jnp.inexact) or dtype == narrow.POWERS_OF_TWO:  # which cannot hold a tangent of 0
        return [None]
    (x, key), tangent = operands, tangents[0]
    tangent = _unless_clamped(tangent, x, dtype) if saturate else tangent
    # The keys stay for their batch axes: where they span more than `x`, its gradient is summed after the cast back.
    return [*_cast_op(tangent, key, layout=layout, dtype=dtype, rounding="nearest_even", saturate=False, draws=None)]


def _unless_clamped(tangent: Array, x: Array, dtype: np.dtype[Any]) -> Array:
    if jnp.iscomplexobj(x):
        return jax.lax.complex(
            _unless_clamped(tangent.real, x.real, dtype), _unless_clamped(tangent.imag, x.imag, dtype)
        )
    wide = computed_in(x.dtype)
    limit = min(float(jnp.finfo(dtype).max), float(jnp.finfo(wide).max))
    return jnp.where(jnp.abs(x.astype(wide)) > limit, 0, tangent)


def _transpose(cotangents: Sequence[Array], operands: Sequence[Any], *, layout: Layout, **_: Any) -> list[Array]:
    cotangent, source = narrow.widened(cotangents[0]), operands[0].core
    if inverse := layout.inverse(source.shape[0]):
        return [convert(cotangent, inverse, source.dtype)]
    # Overlaps are summed before anything is rounded.
    direct = promotes_on_read(cotangent.dtype, computed_in(source.dtype))
    sums = scatter(
        cotangent, layout, source if direct else ShapeDtypeStruct(source.shape, computed_in(cotangent.dtype))
    )
    return [convert(sums, Layout.dense(source.shape), source.dtype)]


_cast_op = Op(
    "cast",
    core_ranks=(1, 1),
    flat=True,
    out_shapes=lambda x, key, layout, dtype, **_: [ShapeDtypeStruct((layout.size,), dtype)],
    lower=_lower,
    plain=plain.cast,
    jvp=_jvp,
    transpose=_transpose,
)
