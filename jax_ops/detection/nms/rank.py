"""Ranking for the plain forms: falling score, and rising index among equal scores.

Scores are ranked by integer keys, of which the smaller is better. So -0 ties with 0, and subnormals are not flushed.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.core.rounding import from_bits, to_bits

_SORT_RATIO, _SORT_LENGTH = 16, 1024  # a list is simply sorted up to this many times k, or up to this length


def dropped(keys: Array) -> int:
    """The key of what takes no part, which comes after that of minus infinity."""
    return int(np.iinfo(keys.dtype).max)


def keys_of(scores: Array) -> Array:
    """A NaN is dropped."""
    bits = to_bits(scores)
    magnitude = bits & dropped(bits)
    infinity = dropped(bits) & -(1 << jnp.finfo(scores.dtype).nmant)
    return only(magnitude <= infinity, jnp.where(bits < 0, magnitude, -magnitude))


def scores_of(keys: Array) -> Array:
    bits = jnp.where(keys > 0, keys | ~dropped(keys), -keys)
    return from_bits(bits)


def only(mask: Array, keys: Array) -> Array:
    return jnp.where(mask, keys, dropped(keys))


def above(keys: Array, threshold: Array | None) -> Array:
    """Drops the keys whose score is not above the threshold."""
    return keys if threshold is None else only((keys < keys_of(threshold)) & ~jnp.isnan(threshold), keys)


def comes_after(keys: Array, places: Array, key: Array, place: Array) -> Array:
    return (keys > key) | ((keys == key) & (places > place))


def take(x: Array, places: Array) -> Array:
    """Rows of `x`. A place that is out of range gives some other row."""
    return jnp.take(x, places, axis=0, mode="clip")


def sort(keys: Array) -> tuple[Array, Array]:
    """The keys in order along the last axis, and where each was."""
    keys, places = lax.sort((keys, lax.broadcasted_iota(np.int32, keys.shape, keys.ndim - 1)), is_stable=True)
    return keys, places


def top_k(keys: Array, k: int) -> tuple[Array, Array]:
    """The first `k` of `sort(keys)`, for one list."""
    found, places = top_k_of_each([keys], k, lambda keys: keys)
    return found[0], places[0]


def top_k_of_each(lists: Sequence[Array], k: int, to_keys: Callable[[Array], Array]) -> tuple[Array, Array]:
    """`top_k(to_keys(x), k)` as a row for each list, padded with dropped keys. No list is empty, and `k` is at least 1.

    The best `k` lie in the `k` chunks whose own best come first, so only those chunks are searched. The lists share
    their sorts, which saves launches on a GPU, and a long list's keys are never stored.
    """
    longest = max(map(len, lists))
    if longest <= max(_SORT_RATIO * k, _SORT_LENGTH):
        keys, places = sort(_stacked([*map(to_keys, lists)]))
        return keys[:, :k], places[:, :k]

    chunk = 1 << round(math.log2(longest / k) / 2)  # which makes the two searches equally long
    search = jax.vmap(lambda keys: top_k(keys, k))
    bests = [_padded(to_keys(x), len(x) + -len(x) % chunk).reshape(-1, chunk).min(1) for x in lists]
    chosen = lax.sort(search(_stacked(bests))[1], is_stable=False)  # back in order of index, which breaks ties
    places = (chosen[..., None] * chunk + jnp.arange(chunk, dtype=np.int32)).reshape(len(lists), -1)
    keys, found = search(jnp.stack([only(p < len(x), to_keys(take(x, p))) for x, p in zip(lists, places, strict=True)]))
    return keys, jax.vmap(take)(chosen, found // chunk) * chunk + found % chunk


def _padded(keys: Array, length: int) -> Array:
    return lax.pad(keys, np.array(dropped(keys), keys.dtype), [(0, length - len(keys), 0)])


def _stacked(lists: Sequence[Array]) -> Array:
    return jnp.stack([_padded(keys, max(map(len, lists))) for keys in lists])
