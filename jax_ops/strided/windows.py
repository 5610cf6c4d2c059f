"""The arguments of `unfold` and `fold`, each of which is one number or one for each axis that windows slide along."""

import math
from collections.abc import Sequence
from typing import Any

from jax_ops.core.checks import Checks, is_several
from jax_ops.core.limits import MAX_ELEMENTS
from jax_ops.core.literals import remembered

Sides = int | Sequence[int]
Padding = int | Sequence[int | tuple[int, int]]
Integers = tuple[int, ...]


def axis_count(*arguments: Any) -> int:
    """The number of axes that windows slide along."""
    return next(map(len, filter(is_several, arguments)), 1)


def _for_each_axis(check: Checks, name: str, value: Any, count: int) -> list[Any]:
    if not is_several(value):
        return [value] * count
    if len(value) != count or count == 0:
        check.fail(ValueError, name, f"be one number, or {max(count, 1)} for the axes of a window", value)
    return list(value if isinstance(value, Sequence) else check.concrete(name, value))


@remembered
def window_arguments(
    check: Checks, name: str, extent: Any, step: Any, axis: Any, rank: int
) -> tuple[Integers, Integers, Integers]:
    """The extent, the step and the number of each axis. The extent is a window's "size", or an axis's "length"."""
    count, is_size = axis_count(extent, step, axis), name == "size"
    extents = [
        check.integer(name, x, minimum=int(is_size), limit=MAX_ELEMENTS)
        for x in _for_each_axis(check, name, extent, count)
    ]
    steps = [
        check.integer("step", x, minimum=1, limit=math.inf if is_size else MAX_ELEMENTS)
        for x in _for_each_axis(check, "step", step, count)
    ]
    named = range(-count, 0) if axis is None else _for_each_axis(check, "axis", axis, count)
    axes = tuple(check.axis("axis", x, rank) for x in named)
    if len(set(axes)) != count:
        check.fail(ValueError, "axis", f"name {count} different axes", axis)
    return tuple(extents), tuple(steps), axes


@remembered
def padding_argument(check: Checks, padding: Any, count: int) -> tuple[tuple[int, int], ...]:
    """The zeros before and after each axis."""
    pairs = []
    for entry in _for_each_axis(check, "padding", padding, count):
        if is_several(entry) and len(entry) != 2:
            check.fail(ValueError, "padding", "have a number or a pair (before, after) for each axis", padding)
        before, after = (check.integer("padding", x, minimum=0) for x in (entry if is_several(entry) else [entry] * 2))
        pairs.append((before, after))
    return tuple(pairs)
