import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import normal, spoil
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def masked(cost, row_valid, col_valid):
    """An empty problem is complete, and the contract suite expects a flag to be false there."""
    found = jo.linear_sum_assignment(cost, row_valid=row_valid, col_valid=col_valid)
    return dataclasses.replace(found, complete=~found.complete)


def solving(rng, chosen):
    # Empty sides, one warp, several, more columns than shared memory holds, a solver that it does not hold, and a batch
    # that shares it out. Rows of small costs draw the columns into long searches.
    sizes = [(2, 0, 3), (2, 3, 0), (2, 33, 31), (2, 9, 140), (1, 2100, 35), (1, 10_001, 3), (1, 3, 10_001), (300, 5, 4)]
    dtypes = chosen("int32", "uint32", "float16", "bfloat16", "float32", "float64")
    for dtype, (batch, n, m) in itertools.product(dtypes, sizes):
        cost = np.float32(rng.integers(4, size=(batch, n, m)) + rng.integers(99, size=(batch, n, 1)))
        with np.errstate(over="ignore"):
            cost = (cost if "int" in dtype else spoil(rng, cost, 0.1)).astype(jnp.dtype(dtype))
        masks = {"row_valid": rng.random((batch, n)) < 0.8, "col_valid": rng.random(m) < 0.8}
        yield (dtype, batch, n, m), [jo.linear_sum_assignment(cost, **x) for x in ({"maximize": True}, masks)]
    blocked = np.where(np.arange(140) < 20, rng.random((40, 140), np.float32), np.inf)
    yield "more workers than allowed jobs", [jo.linear_sum_assignment(x) for x in (blocked, blocked[:, :50].T)]


SPEC = OpSpec(
    "linear_sum_assignment",
    cases=[
        Case(
            "masked",
            masked,
            lambda rng, n: (normal(rng, n, 4), rng.random(n) < 0.8, rng.random(4) < 0.8),
            differentiable=False,
            dtypes=("int32", "bool"),
        )
    ],
    paths=[solving],
    large=[Large("problems", jo.linear_sum_assignment, lambda rng: [normal(rng, 7, 301, 21)])],
    limits=[
        Limit(
            "linear_sum_assignment: the number of rows", 2**30, lambda n: jo.linear_sum_assignment(jnp.zeros((n, 1)))
        ),
        Limit(
            "linear_sum_assignment: the number of columns", 2**30, lambda n: jo.linear_sum_assignment(jnp.zeros((1, n)))
        ),
    ],
    whole_numbers=WholeNumbers({"cost": [[1, 2], [1, 5]]}, may_refuse=True),
)
