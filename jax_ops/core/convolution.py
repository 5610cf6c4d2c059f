"""The arguments that place a convolution's windows."""

from collections.abc import Sequence
from typing import Any

from jax_ops.core.checks import MAX_COUNT, Checks

Pair = tuple[int, int]


def as_pair(check: Checks, name: str, value: Any, *, minimum: int = 1, limit: int = MAX_COUNT) -> Pair:
    """One number for both axes, or one for each."""
    if type(value) is int and minimum <= value <= limit:
        return value, value
    numbers = check.integer_tuple(name, _listed(check, name, value), minimum=minimum)
    if len(numbers) not in (1, 2):
        check.fail(ValueError, name, "be one integer or two", value)
    check.count(name, max(numbers), limit=limit)
    return numbers[0], numbers[-1]


def as_padding(check: Checks, padding: Any, *, limit: int = MAX_COUNT) -> tuple[Pair, Pair] | None:
    """`((top, bottom), (left, right))`, or `None` for `"SAME"`."""
    if isinstance(padding, str):
        return None if check.choice("padding", padding, ("SAME", "VALID")) == "SAME" else ((0, 0), (0, 0))
    padding = _listed(check, "padding", padding)
    axes = padding if isinstance(padding, Sequence) else [padding] * 2
    if len(axes) != 2:
        forms = "'SAME', 'VALID', an integer, (height, width) or ((top, bottom), (left, right))"
        check.fail(ValueError, "padding", f"be {forms}", padding)
    down, across = (as_pair(check, "padding", sides, minimum=0, limit=limit) for sides in axes)
    return down, across


def _listed(check: Checks, name: str, value: Any) -> Any:
    """Static numbers that were given as an array, as the nested lists that it stands for."""
    return check.concrete(name, value).tolist() if hasattr(value, "ndim") else value
