"""The sampling of csrc/detection/targets/sample.h in `jax.numpy`, with the same draws.

The positives are one stratum and the negatives another. A box's rank is its place within its stratum. Ranks are drawn
with no regard to the boxes, and then found by counting bits, so only one pass reads every status.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.axes import in_parts
from jax_ops.core.philox import add_wide, multiply_wide, philox
from jax_ops.core.plain import for_each_item
from jax_ops.detection.targets.match_plain import IGNORED, NEGATIVE, POSITIVE

_NO_RANK = np.int32(2**31 - 1)


def _count_up_to(rising: Array, values: Array) -> Array:
    """How many of `rising` are at most each value. `jnp.searchsorted` refuses a symbolic length."""
    length, count = rising.shape[0], jnp.zeros_like(values)
    for bit in reversed(range(length.bit_length() if isinstance(length, int) else 31)):
        more = count + (1 << bit)
        last = rising.at[more - 1].get(mode="clip", wrap_negative_indices=False)
        count = lax.select((more <= length) & (last <= values), more, count)
    return count


def _draw(key: Array, sequence: Array, size: Array, numbers: Array) -> Array:
    """Scales 64 random bits to a rank below `size`."""
    high, low, *_ = philox(key, numbers, sequence)
    size = size.astype(np.uint32)
    return add_wide(multiply_wide(high, size), (multiply_wide(low, size)[1], np.uint32(0)))[1].astype(np.int32)


def _first_distinct(key: Array, sequence: Array, size: Array, count: Array, slots: int) -> Array:
    """The first `count` distinct ranks of the random sequence, sorted, and padded with `_NO_RANK`.

    They are at most half of the stratum, so one round of twice as many draws is nearly always enough.
    """

    def add_round(state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, made = state  # `found` is in the order of drawing
        ranks = jnp.concatenate([found, _draw(key, sequence, size, made + lax.iota(np.uint32, 2 * slots))])
        ranks, order = lax.sort((ranks, lax.iota(np.int32, 3 * slots)), num_keys=2, is_stable=False)
        is_new = (ranks != jnp.pad(ranks[:-1], (1, 0), constant_values=-1)) & (ranks != _NO_RANK)
        _, ranks = lax.sort([jnp.where(is_new, x, _NO_RANK) for x in (order, ranks)], is_stable=False)
        return ranks[:slots], made + np.uint32(2 * slots)

    def is_short(state: tuple[Array, Array]) -> Array:
        return (state[0] != _NO_RANK).sum(dtype=np.int32) < count

    # A GPU waits on the host for each test of a loop, so the first round is outside it.
    found, _ = lax.while_loop(is_short, add_round, add_round((jnp.full(slots, _NO_RANK), jnp.uint32(0))))
    return lax.sort(jnp.where(lax.iota(np.int32, slots) < count, found, _NO_RANK), is_stable=False)


def _random_ranks(key: Array, sequence: Array, size: Array, wanted: Array, *, slots: int) -> Array:
    """The first `wanted` are the sample, in rising order. For more than half, the draws are the ranks to leave out."""
    places, rest = lax.iota(np.int32, slots), size - wanted
    drawn = _first_distinct(key, sequence, size, jnp.minimum(wanted, rest), slots)
    return jnp.where(wanted > rest, places + _count_up_to(drawn - places, places), drawn)


def _find_bits(words: Array, ranks: Array) -> tuple[Array, Array]:
    """The word and the place in it of the set bit that has each of these numbers of set bits before it."""
    ends = jnp.cumsum(lax.population_count(words).astype(np.int32), dtype=np.int32)
    word = jnp.minimum(_count_up_to(ends, ranks), words.shape[0] - 1)
    from_each = lax.population_count(words[word][:, None] >> np.arange(1, 32, dtype=np.uint32)).astype(np.int32)
    return word, (from_each >= (ends[word] - ranks)[:, None]).sum(1, np.int32)


@for_each_item
def sample_matches(
    status: Array, matched: Array, fraction: Array, key: Array | None, image: Array | None, *, num_samples: int
) -> list[Array]:
    boxes = status.shape[0]
    if boxes == 0 or num_samples == 0:
        return [*[jnp.full(num_samples, IGNORED)] * 3, jnp.int32(0)]
    members = in_parts(status == np.array([[POSITIVE], [NEGATIVE]]), 1, 32)
    words = (members.astype(np.uint32) << np.arange(32, dtype=np.uint32)).sum(2, np.uint32)
    sizes = lax.population_count(words).astype(np.int32).sum(1, np.int32)

    share = fraction * np.float32(num_samples)
    limit = jnp.minimum(jnp.where(share > 0, jnp.minimum(share, 2.0**30), 0).astype(np.int32), num_samples)
    positives = jnp.minimum(sizes[0], limit)
    negatives = jnp.minimum(sizes[1], num_samples - positives)

    slot = lax.iota(np.int32, num_samples)
    is_positive, is_sample = slot < positives, slot < positives + negatives
    ranks = jnp.where(is_positive, slot, slot - positives)
    if key is not None:
        slots = min(num_samples, boxes) if isinstance(boxes, int) else num_samples
        sequences = lax.iota(np.uint32, 2) + (0 if image is None else 2 * image.astype(np.uint32))
        draw = jax.vmap(partial(_random_ranks, key, slots=slots))
        drawn = draw(sequences, sizes, jnp.stack([positives, negatives]))
        ranks = drawn.ravel().at[jnp.where(is_positive, ranks, slots + ranks)].get(mode="clip")

    word, bit = _find_bits(words.ravel(), jnp.where(is_positive, ranks, sizes[0] + ranks))
    indices = 32 * jnp.where(is_positive, word, word - words.shape[1]) + bit
    return [
        jnp.where(is_sample, indices, -1),
        jnp.where(is_positive, POSITIVE, jnp.where(is_sample, NEGATIVE, IGNORED)),
        jnp.where(is_positive, matched.at[indices].get(mode="clip"), -1),
        positives + negatives,
    ]
