"""Keeps what a call outside `jit` made of its Python numbers, since that can take longer than a small op."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core import compat

_Parse = TypeVar("_Parse", bound=Callable[..., Any])
_MOST_REMEMBERED = 256


def remembered(parse: _Parse) -> _Parse:
    """Caches a pure function of an op's `Checks` and static arguments, if those can never change.

    It goes by identity, which is quick, and tells apart what is equal, such as 1, 1.0 and True. A constant in the
    caller's code is the same object each time.
    """
    known: dict[tuple[int, ...], tuple[Any, Any]] = {}

    @wraps(parse)
    def cached(check: Any, *arguments: Any) -> Any:
        key = tuple(map(id, arguments))
        if entry := known.get(key):
            return entry[0]
        result = parse(check, *arguments)
        if _is_constant(arguments):
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            known[key] = result, arguments  # which keeps their identities from being reused
        return result

    return cast(_Parse, cached)


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (int, float, str, bool)


def is_literal(value: Any) -> bool:
    """Whether it is a Python number or a short tuple of them, such as a threshold or an image's size."""
    if type(value) is tuple:
        return len(value) <= 8 and all(map(is_number, value))
    return is_number(value)


def is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**31)


def on_device(literal: Any, *, weak: bool) -> Any:
    """Copying it to a GPU takes longer than a small op does, so one copy serves all calls outside `jit`."""
    array = _kept_copy(literal, weak, repr(literal))  # the text tells apart what is equal, such as 0.0 and -0.0
    return _copy(literal, weak) if array.is_deleted() else array


def _copy(literal: Any, weak: bool, *_: str) -> Array:
    return jnp.asarray(literal if weak else np.asarray(literal))


_kept_copy = compat.cached_by_context(_copy)
