"""Top-k in plain JAX, by the maxima of chunks. The peers of the head ops and of `sample_matches` use it."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

# Given each level's scores and k, it gives the values and indices of each level's top k.
Select = Callable[[Sequence[Array], int], list[tuple[Array, Array]]]


def _lengthened(x: Array, length: int) -> Array:
    return jnp.pad(x, (0, length - len(x)), constant_values=-jnp.inf)


def _chunks(x: Array, chunk: int) -> Array:
    return _lengthened(x, len(x) + -len(x) % chunk).reshape(-1, chunk)


def top_k(x: Array, k: int, chunk: int = 16, later_chunk: int = 16) -> tuple[Array, Array]:
    """As `lax.top_k` but for the order of ties, and without sorting all of `x`.

    A value among the highest k is in one of the k chunks whose maxima are highest, so only those are searched.
    """
    if len(x) <= 2 * k * chunk:
        return top_k(x, k, later_chunk, later_chunk) if later_chunk < chunk else lax.top_k(x, min(k, len(x)))
    chunks = _chunks(x, chunk)
    _, chosen = top_k(chunks.max(1), k, later_chunk, later_chunk)
    values, places = top_k(chunks[chosen].ravel(), k, later_chunk, later_chunk)
    return values, chosen[places // chunk] * chunk + places % chunk


def top_k_of_each(lists: Sequence[Array], k: int, chunk: int, later_chunk: int) -> list[tuple[Array, Array]]:
    """`top_k` of several lists, which share their sorts. A list shorter than k is padded with minus infinity."""
    search = jax.vmap(lambda x: top_k(x, k, later_chunk, later_chunk))
    tables = [_chunks(x, chunk) for x in lists]
    _, chosen = search(jnp.stack([_lengthened(table.max(1), max(k, *map(len, tables))) for table in tables]))
    candidates = [x.at[rows].get(mode="fill", fill_value=-jnp.inf) for x, rows in zip(tables, chosen, strict=True)]
    values, places = search(jnp.stack(candidates).reshape(len(lists), -1))
    return list(zip(values, jnp.take_along_axis(chosen, places // chunk, 1) * chunk + places % chunk, strict=True))


def level_by_level(lists: Sequence[Array], k: int, chunk: int, later_chunk: int) -> list[tuple[Array, Array]]:
    return [top_k(x, k, chunk, later_chunk) for x in lists]
