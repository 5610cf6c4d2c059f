"""`sample_matches`: its form in plain JAX, for one image, its contest and its rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops as jo
from benchmarks.contest import Contest, batch_of, dimensions, has_torch, jax_call, tensor, torch_call, torchvision
from benchmarks.detection.heads.top_k import top_k
from benchmarks.detection.targets.match import Matches
from benchmarks.rows import Benchmark, Small, hostile, job, smaller, variant


class Samples(NamedTuple):
    indices: Array
    status: Array
    matched: Array
    count: Array
    box_targets: Array | None = None


def sample_matches(
    matches: Matches,
    key: Array | None,
    *,
    num_samples: int = 512,
    positive_fraction: float = 0.25,
) -> Samples:
    """Each box draws a number, and a top k for each kind takes the highest. Positives come first, in no order."""
    n = len(matches.status)
    draw = jnp.arange(n, 0, -1, jnp.float32) if key is None else jax.random.uniform(key, (n,), jnp.float32)
    entries = jnp.where(matches.status == jnp.array([[1], [0]]), draw, -1)
    drawn, (positives, negatives) = jax.vmap(lambda x: top_k(x, num_samples, 64, 8))(entries)
    taken, available = (drawn >= 0).sum(1)
    taken = jnp.minimum(taken, int(num_samples * positive_fraction))
    slot, count = jnp.arange(num_samples), jnp.minimum(taken + available, num_samples)
    indices = jnp.concatenate([positives, negatives])[jnp.where(slot < taken, slot, slot - taken + len(positives))]
    status = jnp.where(slot < taken, 1, jnp.where(slot < count, 0, -1))
    matched = jnp.where(slot < taken, matches.matched[indices], -1)
    return Samples(jnp.where(slot < count, indices, -1), status, matched, count)


def tallies(status: Callable[[], Any]) -> tuple[Callable[[Any], np.ndarray], ...]:
    """Each library draws its own subset. So an answer is how many distinct boxes each image drew, as positives and as
    negatives, that have that `status()`. One function reads it from `Samples`, and one from torchvision's masks."""

    def from_samples(samples: Any) -> np.ndarray:
        images = list(zip(*map(np.asarray, (status(), samples.indices, samples.status)), strict=True))
        return np.array([[(s[np.unique(i[drawn == k])] == k).sum() for s, i, drawn in images] for k in (1, 0)])

    def from_masks(masks: Any) -> np.ndarray:
        drawn = np.array([[mask.cpu().numpy() > 0 for mask in kind] for kind in masks])
        return (drawn & (np.asarray(status()) == np.reshape([1, 0], (2, 1, 1)))).sum(-1)

    return from_samples, from_masks


def share_of_other_samples(got: np.ndarray, expected: np.ndarray) -> float:
    return np.abs(got - expected).sum() / expected.sum()


def contest(peers: bool, n: int, positive: float = 0.02, *, batch: int = 8) -> Contest:
    """A share `positive` of the `n` boxes are positive, and a tenth of the others are ignored."""
    shares = [positive, 0.9 * (1 - positive), 0.1 * (1 - positive)]
    status = np.random.default_rng(0).choice(np.int32([1, 0, -1]), (batch_of(batch), n), p=shares)
    fields = {"status": status, "matched": np.where(status == 1, 0, -1).astype(np.int32), "iou": np.float32(status > 0)}
    from_samples, from_masks = tallies(lambda: status)
    key, calls = jax.random.key(0), {}
    if peers:
        arrays = Matches(**fields), jax.random.split(key, len(status))
        calls["jax"] = [jax_call(jax.vmap(sample_matches), *arrays, answer=from_samples)]
    if peers and has_torch():
        sampler = torchvision.models.detection._utils.BalancedPositiveNegativeSampler(512, 0.25)
        calls["torch"] = [torch_call(partial(sampler, list(tensor(status))), from_masks, 0)]
    ours = jax_call(lambda m, key: jo.sample_matches(m, key=key), jo.Matches(**fields), key, answer=from_samples)
    return Contest(ours, calls, share_of_other_samples, f"{dimensions(*status.shape)} boxes")


BENCHMARK = Benchmark(
    place=80,
    rows={
        "hostile": [hostile("sample-half", "`sample_matches`, half of them positive", job(contest, 268_569, 0.5))],
        "training-variants": [
            smaller(variant("rpn-targets", "sample-proposals", "`sample_matches`", contest, 2050)),
            variant("rpn-targets", "sample-anchors", "`sample_matches`", contest, 268_569, 0.001),
        ],
    },
    checks=[Small(contest, n=70_000, batch=2)],
)
