"""The levels of an anchored head, checked against each other."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.floats import read_in_place
from jax_ops.detection.boxes.checks import BoxChecks

MAX_LEVELS = 16  # kMaxLevels in csrc/detection/heads/head.h


def as_levels(check: BoxChecks, **arguments: Any) -> dict[str, Any]:
    """Each argument as a list of arrays, or as one array. Nested lists of numbers are one array."""

    def convert(name: str, value: Any) -> Any:
        if not isinstance(value, list | tuple) or (value and not any(getattr(x, "ndim", 0) for x in value)):
            return check.array(name, value)
        if not 1 <= len(value) <= MAX_LEVELS:
            check.fail(ValueError, name, f"have from 1 to {MAX_LEVELS} levels", len(value))
        return [check.array(f"{name}[{i}]", x) for i, x in enumerate(value)]

    return {name: convert(name, value) for name, value in arguments.items()}


@dataclass(frozen=True)
class Head:
    """Levels whose shapes agree, in dtypes that the kernel reads."""

    deltas: list[Array]
    scores: list[Array]
    anchors: list[Array]
    batch: BatchShape
    pairs: list[int]  # the number of scores on each level of an image
    dtype: np.dtype[Any]  # of the arithmetic

    @classmethod
    def of(cls, check: BoxChecks, *, deltas: Any, scores: Any, anchors: Any, has_classes: bool) -> Self:
        """Checks the result of `as_levels`."""
        given = {"deltas": deltas, "scores": scores, "anchors": anchors}
        deltas, scores, anchors = _lists(check, given, {"deltas": -2, "scores": -1 - has_classes, "anchors": -2})
        batch = BatchShape(check, deltas[0], 2)
        row = tuple(map(check.static, scores[0].shape[-1:])) if has_classes else ()
        named: dict[str, Array] = {}
        pairs = []
        for i, level in enumerate(zip(deltas, scores, anchors, strict=True)):
            d, s, a = (f"{name}[{i}]" if isinstance(value, list) else name for name, value in given.items())
            named |= dict(zip((d, s, a), level, strict=True))
            check.boxes(d, named[d], "[..., A, 4]")
            n = check.static(named[d].shape[-2])
            batch.array(d, named[d], (n, 4), f"the batch axes of the first level {deltas[0].shape}")
            reason = f"{d} {named[d].shape}"
            batch.array(s, named[s], (n, *row), reason + " and the first level's classes" * (has_classes and i > 0))
            batch.array(a, named[a], (n, 4), reason)
            pairs.append(n * math.prod(row))
        check.count("the number of scores in an image", sum(pairs))

        dtype = check.float_dtype(**named)
        deltas, scores, anchors = ([read_in_place(x, dtype) for x in kind] for kind in (deltas, scores, anchors))
        if len({x.dtype for x in scores}) > 1:  # the kernel takes one format for all scores
            scores = [x.astype(dtype) for x in scores]
        return cls(deltas, scores, anchors, batch, pairs, dtype)


def _lists(check: BoxChecks, given: dict[str, Any], axes: dict[str, int]) -> list[list[Array]]:
    """Splits each lone array along its axis of anchors, as the first list is split."""
    levels = {name: value if isinstance(value, list) else [value] for name, value in given.items()}
    batch_rank = levels["deltas"][0].ndim - 2
    for name, arrays in levels.items():
        for x in arrays:
            if x.ndim < -axes[name] or (name == "scores" and x.ndim + axes[name] != batch_rank):
                form = "[..., A, 4]" if name != "scores" else "[..., A, C]" if axes[name] == -2 else "[..., A]"
                reason = f" to match deltas {levels['deltas'][0].shape}" if name == "scores" else ""
                check.fail(ValueError, name, f"have shape {form} on each level{reason}", x.shape)
    model = next((name for name, value in given.items() if isinstance(value, list)), None)
    if model is None:
        return list(levels.values())
    sizes = [check.static(x.shape[axes[model]]) for x in given[model]]

    def split(name: str, value: Any) -> list[Array]:
        if isinstance(value, list):
            if len(value) != len(sizes):
                check.fail(ValueError, name, f"have {len(sizes)} levels to match {model}", len(value))
            return value
        if value.shape[axes[name]] != sum(sizes):
            check.fail(ValueError, name, f"cover the {sum(sizes)} anchors of all levels of {model}", value.shape)
        return jnp.split(value, np.cumsum(sizes)[:-1], axis=axes[name])

    return [split(name, value) for name, value in given.items()]
