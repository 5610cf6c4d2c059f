"""`linear_sum_assignment` in plain JAX: the sums of csrc/detection/targets/assignment.h, in the same order.

Which side is the workers depends on the masks, so the state has room for the longer side. It is kept by job, a
worker's dual included. The jobs are numbered from 1, and place 0 stands for the searching worker's lack of one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops.detection.targets import soft_double
from jax_ops.detection.targets.soft_double import INFINITY, ZERO, Double, add, is_finite, less, subtract, where

_OWNED = np.uint32(1 << 31)  # in a rank, so that a free job wins a tie


class _Jobs(NamedTuple):
    owner: Array
    u: Double  # the owner's dual
    v: Double


class _Paths(NamedTuple):
    distance: Double
    previous: Array  # the job whose owner reached this one
    visited: Array
    job: Array  # the last that was chosen
    reach: Double  # its distance
    going: Array


def assign(cost: Array, row_valid: Array | None, col_valid: Array | None, *, maximize: bool) -> list[Array]:
    num_rows, num_cols = cost.shape
    rows = jnp.ones(num_rows, bool) if row_valid is None else row_valid
    cols = jnp.ones(num_cols, bool) if col_valid is None else col_valid
    valid_rows, valid_cols = (
        jnp.asarray(size, np.int32) if mask is None else mask.sum(dtype=np.int32)
        for size, mask in ((num_rows, row_valid), (num_cols, col_valid))
    )
    if num_rows == 0 or num_cols == 0:
        row_to_col, col_to_row = jnp.full(num_rows, -1, np.int32), jnp.full(num_cols, -1, np.int32)
    else:
        row_to_col, col_to_row = _match(cost, rows, cols, valid_cols < valid_rows, maximize)

    matched = row_to_col >= 0
    count, places = matched.sum(dtype=np.int32), jnp.where(matched, matched.cumsum(dtype=np.int32) - 1, -1)
    listed = _inverse(places, jax.core.min_dim(num_rows, num_cols))
    partners = jnp.append(row_to_col, np.int32(-1))[listed]
    return [listed, partners, row_to_col, col_to_row, count, count == jnp.minimum(valid_rows, valid_cols)]


def _match(cost: Array, rows: Array, cols: Array, transposed: Array, maximize: bool) -> tuple[Array, Array]:
    """Gives `row_to_col` and `col_to_row`."""
    size = jax.core.max_dim(*cost.shape)

    def allowed(values: Array, valid: Array) -> Double:
        wide = soft_double.widen(values)
        wide = soft_double.negative(wide) if maximize else wide
        is_zero = (wide.high << 1) | wide.low == 0  # and `less` would put -0 first
        result: Double = where(valid & is_finite(wide), where(is_zero, ZERO, wide), INFINITY)
        return result

    def padded(tree: Any, fill: Any, before: int = 0) -> Any:
        return jax.tree.map(lambda x, y: lax.pad(x, y, [(before, size - x.shape[0], 0)]), tree, fill)

    def costs_of(worker: Array) -> Double:
        row, col = (lax.dynamic_index_in_dim(cost, worker, axis, keepdims=False) for axis in (0, 1))
        result: Double = where(transposed, *(padded(allowed(*x), INFINITY, 1) for x in ((col, rows), (row, cols))))
        return result

    def cheapest(axis: int) -> Any:
        jobs = lax.broadcasted_iota(np.uint32, cost.shape, axis)
        return padded(_least(allowed(cost, rows[:, None] & cols), jobs, axis), (INFINITY, np.uint32(0)))

    u, claim = where(transposed, cheapest(0), cheapest(1))
    claim, workers = jnp.where(is_finite(u), claim.astype(np.int32) + 1, -1), jnp.arange(size, dtype=np.int32)
    owner = _inverse(claim, size + 1)

    def search_next(state: tuple[_Jobs, Array]) -> tuple[_Jobs, Array]:
        jobs, waiting = state
        searcher = lax.argmax(waiting, 0, np.int32)
        jobs = where(jnp.arange(size + 1) == 0, _Jobs(searcher, _at(u, searcher), ZERO), jobs)
        return _search(jobs, costs_of, waiting.any()), waiting & (workers != searcher)

    start = _Jobs(owner, _at(u, owner), _full(size + 1, ZERO)), (claim > 0) & (owner[claim] != workers)
    owner = lax.while_loop(lambda state: state[1].any(), search_next, start)[0].owner[1:]
    row_to_col, col_to_row = where(transposed, (owner, _inverse(owner, size)), (_inverse(owner, size), owner))
    return row_to_col[: cost.shape[0]], col_to_row[: cost.shape[1]]


def _search(jobs: _Jobs, costs_of: Callable[[Array], Double], wanted: Array) -> _Jobs:
    """Finds a job for the owner of place 0. Under `vmap`, `wanted` keeps a finished problem out of the loop."""
    places = jnp.arange(jobs.owner.shape[0], dtype=np.int32)
    ranks = places.astype(np.uint32) | jnp.where(jobs.owner >= 0, _OWNED, 0)

    def step(paths: _Paths) -> _Paths:
        visited = paths.visited | (places == paths.job)
        base = subtract(paths.reach, _at(jobs.u, paths.job))
        length = subtract(add(base, costs_of(jobs.owner[paths.job])), jobs.v)
        shorter = ~visited & less(length, paths.distance)
        distance, previous = where(shorter, (length, paths.job), (paths.distance, paths.previous))
        nearest, rank = _least(where(visited, INFINITY, distance), ranks)
        found = less(nearest, INFINITY)
        job, reach = where(found, ((rank & ~_OWNED).astype(np.int32), nearest), (paths.job, paths.reach))
        return _Paths(distance, previous, visited, job, reach, found & (rank >= _OWNED))

    start = _Paths(where(places == 0, ZERO, INFINITY), 0 * places, places < 0, places[0], _full((), ZERO), wanted)
    paths = lax.while_loop(lambda paths: paths.going, step, start)

    _, evicted = _least(where(paths.visited, subtract(paths.distance, jobs.u), INFINITY), places.astype(np.uint32))
    end = jnp.where(jobs.owner[paths.job] < 0, paths.job, evicted.astype(np.int32))
    gap = subtract(paths.reach, paths.distance)
    u, v = where(paths.visited, (add(jobs.u, gap), subtract(jobs.v, gap)), (jobs.u, jobs.v))

    def step_back(state: tuple[Array, Array]) -> tuple[Array, Array]:
        job, source = state
        return paths.previous[job], jnp.where(places == job, paths.previous, source)

    _, source = lax.while_loop(lambda state: state[0] > 0, step_back, (end, places))
    return _Jobs(jobs.owner[source], _at(u, source), v)


def _least(values: Double, ranks: Array, axis: int = 0) -> tuple[Double, Array]:
    """The least value, and the least of the ranks that have it."""

    def lesser(a: Any, b: Any) -> Any:
        (x, x_rank), (y, y_rank) = a, b
        return where(jnp.where((x.high == y.high) & (x.low == y.low), x_rank < y_rank, less(x, y)), a, b)

    found: tuple[Double, Array] = lax.reduce((values, ranks), (INFINITY, ~np.uint32(0)), lesser, (axis,))
    return found


def _inverse(targets: Array, size: Any) -> Array:
    """For each of `size` places, the first index at which `targets` holds it, or -1."""
    indices = jnp.arange(targets.shape[0], dtype=np.uint32)
    first = jnp.full(size, ~np.uint32(0)).at[targets].min(indices, mode="drop", wrap_negative_indices=False)
    return lax.bitcast_convert_type(first, np.int32)


def _at(x: Double, index: Array) -> Double:
    return Double(x.high[index], x.low[index])


def _full(shape: Any, x: Double) -> Double:
    return Double(jnp.full(shape, x.high), jnp.full(shape, x.low))
