"""Balanced sampling of matched boxes."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.batched import leaving_out
from jax_ops.core.checks import Checks, as_int32
from jax_ops.core.jit import jit
from jax_ops.core.primitive import Op
from jax_ops.core.result_methods import Padded
from jax_ops.core.results import result_class
from jax_ops.detection.targets import sample_plain
from jax_ops.detection.targets.match import Matches

_check = Checks("sample_matches")

SAMPLE_RANKS = (0, 1, 0)  # of `sample_operands`


@result_class
class Samples(Padded):
    """The sampled positives by rising index, then the negatives likewise. Rows from `count` on are -1.

    Attributes:
        indices: int32 `[..., S]`, each sample's place on the box axis.
        status: int32 `[..., S]`: 1 for positive, 0 for negative.
        matched: int32 `[..., S]`, a positive's ground truth, and -1 elsewhere.
        count: int32 `[...]`.
    """

    indices: Array
    status: Array
    matched: Array
    count: Array

    _COLUMNS = ("indices", "status", "matched")


def sample_matches(
    matches: Matches, *, key: Array | None, num_samples: int = 512, positive_fraction: ArrayLike = 0.25
) -> Samples:
    """Draws a training set from each image's positives and negatives, uniformly and without replacement.

    The result is the same on CPU and GPU and under any sharding of `jit`, and a constant under `jax.grad`. Inside
    `shard_map` or `vmap`, split the key.

    Args:
        matches: From `match_boxes`. Only `status` and `matched` are read.
        key: A typed or raw JAX key, from which each image draws independently; or keys of shape `[...]`, one an image,
            as under `vmap` or `shard_map`. `None` takes the lowest indices.
        num_samples: The static length `S` of the result.
        positive_fraction: At most `floor(positive_fraction * num_samples)` samples are positive, and negatives fill
            the rest as far as they go. It may be traced, and may have shape `[...]`.

    Returns:
        `indices`, `status` and `matched` `[..., S]`, padded with -1, and `count` `[...]`. Gather with `take_valid`.

    Examples:
        >>> boxes = jnp.array([[20, 0, 30, 10], [0, 0, 10, 10], [1, 0, 11, 10]])
        >>> matches = jo.match_boxes(boxes, jnp.array([[0, 0, 10, 10]]))
        >>> jo.sample_matches(matches, key=None, num_samples=4).indices
        Array([ 1,  0, -1, -1], dtype=int32)
    """
    if not isinstance(matches, Matches):
        _check.fail(TypeError, "matches", "be a Matches, as match_boxes returns", type(matches).__name__)
    return _sample_matches(
        _check.integers("matches.status", matches.status),
        _check.integers("matches.matched", matches.matched),
        as_fraction(_check, positive_fraction),
        _check.optional("key", key),
        num_samples=_check.integer("num_samples", num_samples, minimum=0),
    )


@jit(static_argnames="num_samples")
def _sample_matches(status: Array, matched: Array, fraction: Array, key: Array | None, *, num_samples: int) -> Samples:
    if status.ndim == 0:
        _check.fail(ValueError, "matches.status", "have shape [..., A]", status.shape)
    batch = BatchShape(_check, status, 1)
    batch.array("matches.matched", matched, status.shape[-1:], "matches.status")
    _check.count("the number of boxes", status.shape[-1])
    operands = sample_operands(_check, batch, fraction, key)
    return Samples(*_sample_op(as_int32(status), as_int32(matched), *operands, num_samples=num_samples))


def as_fraction(check: Checks, value: ArrayLike) -> Any:
    """A Python number must be in range. The kernel clamps any other."""
    if isinstance(value, int | float) and not 0 <= value <= 1:
        check.fail(ValueError, "positive_fraction", "be from 0 to 1", value)
    return check.array("positive_fraction", value)


def sample_operands(check: Checks, batch: BatchShape, fraction: Array, key: Array | None) -> list[Array | None]:
    """The fraction, the keys' words, and the numbers of images that share a key.

    The numbers are an operand so that they are sharded with the images. Call this last, once the batch is known. An
    array of keys is never broadcast, since images would then draw the same numbers.
    """
    fraction = batch.scalar("positive_fraction", fraction, np.dtype(np.float32))
    if key is None:
        return [fraction, None, None]
    words = check.key_words("key", key)
    if batch.includes(words, words.shape[-1:]) and words.shape[:-1] == batch.shape:
        return [fraction, words, None]
    if words.ndim > 1:
        expected = "be one key" + (f", or keys of shape {batch.shape}" if batch.shape else "")
        check.fail(ValueError, "key", expected, f"keys of shape {words.shape[:-1]}")
    return [fraction, words, jax.lax.iota(jnp.int32, math.prod(batch.shape)).reshape(batch.shape)]


def sample_shapes(*_: Any, num_samples: int, **__: Any) -> list[ShapeDtypeStruct]:
    return [*[ShapeDtypeStruct((num_samples,), np.int32)] * 3, ShapeDtypeStruct((), np.int32)]


_sample_op = Op(
    "sample_matches",
    core_ranks=(1, 1, *SAMPLE_RANKS),
    out_shapes=sample_shapes,
    workspace=lambda status, *_, **__: 3 * status.shape[0] // 8 + 96,  # three bits a box
    lower=leaving_out("num_samples"),
    plain=sample_plain.sample_matches,
)
