"""add, subtract, multiply and divide."""

from __future__ import annotations

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ops.core import compat
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.elementwise.arithmetic_primitives import apply
from jax_ops.elementwise.cast import convert
from jax_ops.elementwise.promotion import common_dtype, operand_dtype
from jax_ops.strided.layout import Layout
from jax_ops.strided.view import View, flatten_for, operand, view


def add(x: ArrayLike | View, y: ArrayLike | View) -> Array:
    """`x + y`, with the broadcasting, promotion and gradients of `jax.numpy`.

    Views and broadcast operands are read in place. Integers wrap, and for bools it is `or`.

    Examples:
        >>> jo.add(jnp.array([[1j], [2j]]), jnp.array([10, 20]))
        Array([[10.+1.j, 20.+1.j],
               [10.+2.j, 20.+2.j]], dtype=complex64)
    """
    return _binary("add", x, y)


def subtract(x: ArrayLike | View, y: ArrayLike | View) -> Array:
    """`x - y`, with the broadcasting, promotion and gradients of `jax.numpy`.

    Views and broadcast operands are read in place. Integers wrap. Two bools are refused.

    Examples:
        >>> squares = jo.view(jnp.array([0, 1, 4, 9]))
        >>> jo.subtract(squares[1:], squares[:-1])
        Array([1, 3, 5], dtype=int32)
    """
    return _binary("subtract", x, y)


def multiply(x: ArrayLike | View, y: ArrayLike | View) -> Array:
    """`x * y`, with the broadcasting, promotion and gradients of `jax.numpy`.

    Views and broadcast operands are read in place, and a broadcast operand's gradient is multiplied and summed in one
    pass. Integers wrap, and for bools it is `and`. A Python number is not rounded to an array's 16 or 8 bits first,
    and a real factor scales each part of a complex one.

    Examples:
        >>> jo.multiply(jnp.array([0.125], jnp.float16), 100_000.0).tolist()
        [12496.0]
        >>> jo.multiply(jnp.array([1 + 2j, 3j]), 1j)
        Array([-2.+1.j, -3.+0.j], dtype=complex64)
    """
    return _binary("multiply", x, y)


def divide(x: ArrayLike | View, y: ArrayLike | View) -> Array:
    """`x / y`, with the broadcasting, promotion and gradients of `jax.numpy`. Integers give floats.

    Each part of a complex quotient is accurate wherever it is representable, however large or small the operands.
    Finite over infinite is zero. Infinite over finite, and anything but zero over zero, has an infinite part.

    Examples:
        >>> jo.divide(jnp.array([3e38 + 3e38j]), jnp.array([3e38j]))
        Array([1.-1.j], dtype=complex64)
    """
    return _binary("divide", x, y)


def _binary(operation: str, x: ArrayLike | View, y: ArrayLike | View) -> Array:
    check = Checks(operation)
    x, y = _float_if_large(check, x, "y", y), _float_if_large(check, y, "x", x)
    return _jitted(operand(check, "x", x), operand(check, "y", y), operation=operation)


def _float_if_large(check: Checks, number: Any, other_name: str, other: Any) -> Any:
    """Makes a float of a Python integer that JAX's integers cannot hold, if the result is inexact anyway."""
    if not _is_large(number):
        return number
    beside = jax.typeof(0 if _is_large(other) else view(operand(check, other_name, other)).base)
    if jnp.issubdtype(beside.dtype, jnp.inexact):
        return float(number)
    if check.op == "divide":  # a quotient is weak only if both operands are
        return float(number) if beside.weak_type else np.float64(number)
    return number


def _is_large(x: Any) -> bool:
    if type(x) is not int:
        return False
    limit = 2**63 if jax.dtypes.canonicalize_dtype(int) == np.int64 else 2**31
    return not -limit <= x < limit and abs(x) <= sys.float_info.max


@jit(static_argnames="operation")
def _jitted(x: Array | View, y: Array | View, *, operation: str) -> Array:
    check = Checks(operation)
    left, right = view(x), view(y)
    dtype, weak = common_dtype(check, x=left.base, y=right.base)
    if operation == "divide" and not jnp.issubdtype(dtype, jnp.inexact):
        dtype = np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    if operation == "subtract" and dtype == np.bool_:
        check.fail(TypeError, "x or y", "be a number", "two bools", "For their difference, use x ^ y.")
    if any(1 not in (a, b) and a != b for a, b in zip(left.shape[::-1], right.shape[::-1], strict=False)):
        check.fail(ValueError, "y", f"have a shape that broadcasts with x {left.shape}", right.shape)

    shape, bases, layouts = flatten_for(operation, x, y)
    result = apply(operation, *(_promoted(base, dtype) for base in bases), layouts=layouts, dtype=dtype).reshape(shape)
    return compat.weak_if(weak, result)


def _promoted(x: Array, result: np.dtype[Any]) -> Array:
    """Converts an operand that promotion rounds or wraps, such as int32 beside float16, or `1000` beside int8."""
    dtype = operand_dtype(x, result)
    if dtype == x.dtype:
        return x
    return x.astype(dtype) if x.size == 1 else convert(x, Layout.dense(x.shape[-1:]), dtype)  # XLA folds a constant
