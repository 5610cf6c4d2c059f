"""The plain forms of casts and arithmetic. Each is pointwise work on what a layout reads, so XLA can fuse it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core import philox
from jax_ops.core.plain import Summed
from jax_ops.core.rounding import rounded
from jax_ops.elementwise.conversion import converted, widened
from jax_ops.elementwise.division import quotient
from jax_ops.elementwise.float_bits import Rule
from jax_ops.strided.layout import Layout
from jax_ops.strided.plain import flattened, read

X, Y = 0, 1  # the two sides of an operation


@dataclass(frozen=True)
class Draws:
    """The static parameters of stochastic rounding."""

    layout: Layout  # of the keys
    key_length: int
    item_rank: int  # how many of the last axes positions are counted over; `vmap` adds axes before them


def cast(
    x: Array,
    key: Array | None,
    *,
    batch_rank: int,
    layout: Layout,
    dtype: np.dtype[Any],
    rounding: str,
    saturate: bool,
    draws: Draws | None,
    **_: Any,
) -> list[Array]:
    values, rules = read(x, layout), [Rule(rounding)] * 2
    if key is not None and draws is not None:
        shape = (*jnp.broadcast_shapes(x.shape[:-1], key.shape[:-1]), *layout.shape)
        heads = draws.layout.unbroadcast()
        words = read(key, Layout.of([*heads.axes, (draws.key_length, 1)], heads.offset))
        item = shape[len(shape) - draws.item_rank :]
        rules = [Rule(rounding, partial(_draw, words, item, imaginary)) for imaginary in (False, True)]
    return [flattened(converted(values, dtype, rules[0], saturate, rules[1]), batch_rank)]


def _draw(key: Array, shape: tuple[int, ...], imaginary: bool) -> Array:
    """A word for each row-major position.

    With one flat iota, a GPU's compiler sees that four neighbours share a block of Philox, and computes it once.
    """
    size, top = math.prod(shape), np.uint32(imaginary << 31)
    if isinstance(size, int) and size <= 2**32:
        return philox.word_at(key, lax.iota(np.uint32, size).reshape(shape), top)
    with jax.enable_x64(True):
        positions = lax.iota(np.uint64, size).reshape(shape)
        low, high = positions.astype(np.uint32), (positions >> 32).astype(np.uint32)
    return philox.word_at(key, low, high | top)


def arithmetic(
    x: Array, y: Array, *, batch_rank: int, operation: str, layouts: Sequence[Layout], dtype: np.dtype[Any], **_: Any
) -> list[Array]:
    x, y = _operand(x, layouts[X], dtype), _operand(y, layouts[Y], dtype)
    result = converted(_OPERATIONS[operation](x, y), dtype)
    if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4:  # rounding to fewer bits has done this already
        result = rounded(result)
    return [flattened(jnp.broadcast_to(result, (*result.shape[:batch_rank], *layouts[X].shape)), batch_rank)]


def gradients(
    cotangent: Array,
    *operands: Array | None,
    batch_rank: int,
    summed: Summed,
    sides: tuple[int, ...],
    dtypes: tuple[np.dtype[Any], ...],
    operation: str,
    layouts: Sequence[Layout],
) -> list[Array]:
    dtype, shape = cotangent.dtype, layouts[X].shape
    x, y = (None if z is None else _operand(z, layout, dtype) for z, layout in zip(operands, layouts, strict=True))
    change = widened(cotangent.reshape(*cotangent.shape[:-1], *shape), dtype)
    results = []
    for side, wanted, axes in zip(sides, dtypes, summed, strict=True):
        terms = times_derivative(operation, side, change, x, y, quotient)
        terms = terms if jnp.issubdtype(wanted, jnp.complexfloating) else terms.real
        repeated = [batch_rank + axis for axis, size in enumerate(layouts[side].unbroadcast().shape) if size == 1]
        results.append(flattened(converted(terms.sum([*axes, *repeated], keepdims=True), wanted), batch_rank))
    return results


def times_derivative(
    operation: str, side: int, change: Array, x: Any, y: Any, divide: Callable[[Array, Array], Array]
) -> Array:
    """`change` times the derivative for one side, on arrays that broadcast. See csrc/elementwise/gradient.h."""
    if operation == "multiply":
        return _product(change, x if side == Y else y)
    if operation == "divide":
        return -_product(divide(change, y), divide(x, y)) if side == Y else divide(change, y)
    return -change if operation == "subtract" and side == Y else change


def _operand(x: Array, layout: Layout, dtype: np.dtype[Any]) -> Array:
    return widened(read(x, layout.unbroadcast()), dtype)


def _sum(x: Array, y: Array) -> Array:
    """A real addend leaves the imaginary part alone, where `+` would lose the sign of a zero."""
    if x.dtype == y.dtype:
        return x + y
    z, addend = (x, y) if jnp.iscomplexobj(x) else (y, x)
    return lax.complex(*jnp.broadcast_arrays(z.real + addend, z.imag))


def _product(x: Array, y: Array) -> Array:
    """A real factor scales each part of a complex one, where `*` would make it complex first."""
    if x.dtype == y.dtype:
        return x * y
    z, factor = (x, y) if jnp.iscomplexobj(x) else (y, x)
    return lax.complex(z.real * factor, z.imag * factor)


_OPERATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "add": _sum,
    "subtract": lambda x, y: x - y if x.dtype == y.dtype else _sum(x, -y),
    "multiply": _product,
    "divide": quotient,
}
