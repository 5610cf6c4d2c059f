"""Linear sum assignment in NumPy: by the manual's steps, which fix the pairs, and by trying every matching."""

from fractions import Fraction
from functools import cache

import numpy as np


def allowed_costs(cost, row_valid=None, col_valid=None, maximize=False):
    """float64, to be minimised, and infinite where a pair is forbidden. Also gives the two masks."""
    cost = np.asarray(cost).astype(np.float64) * (-1 if maximize else 1)
    rows, cols = (np.ones(n, bool) if x is None else x for n, x in zip(cost.shape, (row_valid, col_valid), strict=True))
    return np.where(np.outer(rows, cols) & np.isfinite(cost), cost, np.inf), rows, cols


def _owners(c):
    """Each column's row, or -1."""
    u, v, owner, losers = c.min(1, initial=np.inf), np.zeros(c.shape[1]), np.full(c.shape[1], -1), []
    for i in np.flatnonzero(u < np.inf):
        if owner[c[i].argmin()] < 0:
            owner[c[i].argmin()] = i
        else:
            losers.append(i)
    for r in losers:
        d, noted, seen = np.full(len(v), np.inf), np.full(len(v), -1), np.zeros(len(v), bool)
        reach, i = 0.0, r
        while i >= 0:
            length = ((reach - u[i]) + c[i]) - v
            shorter = ~seen & (length < d)
            d[shorter], noted[shorter] = length[shorter], i
            least = d[~seen].min(initial=np.inf)
            if least == np.inf:
                gains = [(d[j] - u[owner[j]], j) for j in np.flatnonzero(seen)]
                end = min((x for x in gains if x[0] < -u[r]), default=(0, None))[1]
                break
            ties = np.flatnonzero(~seen & (d == least))
            end = ties[(owner[ties] < 0).argmax()]
            reach, i = least, owner[end]
            seen[end] = i >= 0
        u[r] += reach
        u[owner[seen]] += reach - d[seen]
        v[seen] -= reach - d[seen]
        while end is not None:
            i = noted[end]
            held = None if i == r else np.flatnonzero(owner == i)[0]
            owner[end], end = i, held
    return owner


def assign(cost, row_valid=None, col_valid=None, maximize=False):
    """The fields of an `Assignment`."""
    c, row_valid, col_valid = allowed_costs(cost, row_valid, col_valid, maximize)
    transposed = col_valid.sum() < row_valid.sum()
    if (abs(c[c < np.inf]) >= 2.0**960).any():
        c = np.where(abs(c) < 2.0**-958, 0, c / 2.0**64)
    with np.errstate(invalid="ignore"):
        owner = _owners(c.T if transposed else c)
    pairs = sorted((j, i) if transposed else (i, j) for j, i in enumerate(owner) if i >= 0)
    rows, cols, row_to_col, col_to_row = (np.full(n, -1, np.int32) for n in (min(c.shape), min(c.shape), *c.shape))
    for k, (i, j) in enumerate(pairs):
        rows[k], cols[k], row_to_col[i], col_to_row[j] = i, j, j, i
    counts = {"count": np.int32(len(pairs)), "complete": len(pairs) == min(row_valid.sum(), col_valid.sum())}
    return {"rows": rows, "cols": cols, "row_to_col": row_to_col, "col_to_row": col_to_row, **counts}


def optimum(c):
    """The most pairs that any matching has, and the least total of those that have so many, without rounding."""

    @cache
    def best(i, used):
        if i == len(c):
            return 0, Fraction(0)
        options = [best(i + 1, used)]
        for j in set(np.flatnonzero(c[i] < np.inf)) - used:
            minus_count, total = best(i + 1, used | {j})
            options.append((minus_count - 1, total + Fraction(c[i, j])))
        return min(options)

    minus_count, total = best(0, frozenset())
    return -minus_count, total
