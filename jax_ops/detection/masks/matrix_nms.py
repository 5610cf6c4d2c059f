"""Suppression that lowers all scores at once. It is plain `jax.numpy`, with no kernel."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ops.core.batch_shape import BatchShape
from jax_ops.core.checks import Checks
from jax_ops.core.jit import jit
from jax_ops.detection.nms.rank import comes_after, keys_of

_check = Checks("matrix_nms")


def matrix_nms(
    iou: ArrayLike,
    scores: ArrayLike,
    *,
    decay: str = "gaussian",
    sigma: ArrayLike = 0.5,
    labels: ArrayLike | None = None,
    valid: ArrayLike | None = None,
) -> Array:
    """Lowers the score of each candidate by its overlap with better ones, as SOLOv2 does. There is no loop.

    Candidate `i` ranks before `j` if its score is higher, or equal with a lower index. It multiplies the score of `j`
    by `f(iou[i, j]) / f(c)`, where `c` is the largest overlap of `i` with a candidate before it. Only the smallest such
    factor applies, and it is at most 1. The factor is a constant, so only the scores get a gradient.

    Args:
        iou: `[..., N, N]`, such as `mask_iou(masks, masks)`. It is clipped to `[0, 1]`, and NaN counts as 0.
        scores: `[..., N]`, in any order. A NaN gives 0 and lowers no other score.
        decay: `"gaussian"` for `f(q) = exp(-q**2 / sigma)`, or `"linear"` for `f(q) = 1 - q`. A linear factor whose `c`
            is 1 is left out.
        sigma: Above 0. SOLOv2 multiplies by its own, so its 2.0 is 0.5 here. It may be traced, and may have shape
            `[...]`. In an array, any other value makes the factor 0, as in `soft_nms`.
        labels: Integers `[..., N]`. Candidates with different labels leave each other alone.
        valid: bool `[..., N]`. Other candidates give 0 and lower no score.

    Returns:
        The new scores `[..., N]`, in the order of the input. They are float64 if an operand is, else float32.

    Examples:
        >>> jo.matrix_nms(jnp.array([[1, 0.5], [0.5, 1]]), jnp.array([0.5, 1.0]), decay="linear").tolist()
        [0.25, 1.0]
    """
    if isinstance(sigma, int | float | np.integer | np.floating) and not sigma > 0:
        _check.fail(ValueError, "sigma", "be above 0", sigma)
    return _matrix_nms(
        _check.array("iou", iou),
        _check.array("scores", scores),
        _check.array("sigma", sigma),
        _check.optional_integers("labels", labels),
        _check.optional("valid", valid),
        decay=_check.choice("decay", decay, ("gaussian", "linear")),
    )


@jit(static_argnames="decay")
def _matrix_nms(
    iou: Array, scores: Array, sigma: Array, labels: Array | None, valid: Array | None, *, decay: str
) -> Array:
    dtype = _check.float_dtype(iou=iou, scores=scores)
    _check.rank("scores", scores, "N")
    batch, reason, count = BatchShape(_check, scores, 1), f"scores {scores.shape}", scores.shape[-1]
    batch.array("iou", iou, (count, count), reason, adds_axes=True)
    if labels is not None:
        batch.array("labels", labels, (count,), reason)
    batch.mask("valid", valid, (count,), reason)
    sigma = batch.scalar("sigma", sigma, dtype)

    def aligned(x: Array, core_rank: int) -> Array:
        return lax.expand_dims(x, range(len(batch.shape) + core_rank - x.ndim))

    scores = aligned(scores, 1).astype(dtype)
    takes_part = ~jnp.isnan(scores) if valid is None else ~jnp.isnan(scores) & aligned(valid, 1)
    before = _ranks_before(lax.stop_gradient(scores)) & takes_part[..., None]
    if labels is not None:
        before &= aligned(labels, 1)[..., None] == aligned(labels, 1)[..., None, :]
    iou, sigma = lax.stop_gradient((aligned(iou, 2).astype(dtype), aligned(sigma, 0)[..., None]))

    # A pair that does not count has an overlap of 0, and so a factor of at least 1.
    overlap = jnp.where(before & (iou > 0), jnp.minimum(iou, 1), 0)
    own = overlap.max(-2, initial=0)[..., None]
    if decay == "linear":
        factor = jnp.where(overlap > own, (1 - overlap) / (1 - own), 1).min(-2, initial=1)
    else:
        excess = ((overlap - own) * (overlap + own)).max(-2, initial=0)
        factor = jnp.where(excess > 0, jnp.where(sigma > 0, jnp.exp(-excess / sigma), 0), 1)
    return jnp.where(takes_part & (factor != 0), scores * factor, 0)


def _ranks_before(scores: Array) -> Array:
    """`[..., N, N]`, true where the row's candidate comes before the column's."""
    keys = keys_of(scores)
    places = lax.broadcasted_iota(np.int32, (*[1] * (keys.ndim - 1), keys.shape[-1]), keys.ndim - 1)
    return comes_after(keys[..., None, :], places[..., None, :], keys[..., None], places[..., None])
