import itertools
from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jax_ops as jo
from tests.detection.targets import assignment_oracle as oracle
from tests.inputs import HOSTILE, assert_fields, assert_same, f32, normal, spoil

INF, NAN, LARGEST = np.inf, np.nan, np.finfo(np.float64).max


def pairs(found):
    rows, cols, valid = map(np.asarray, (found.rows, found.cols, found.valid))
    return list(zip(rows[valid].tolist(), cols[valid].tolist(), strict=True))


def check(cost, maximize=False, **masks):
    """A batch against the oracle."""
    got = jax.device_get(jo.linear_sum_assignment(cost, maximize=maximize, **masks))
    for i, one in enumerate(cost):
        assert_fields(got, oracle.assign(one, maximize=maximize, **{name: x[i] for name, x in masks.items()}), i)
    return got


def problems(rng, n, m):
    """Eight kinds of cost: plain, tied, contested by either side, sparse, blocked, of all magnitudes, and hostile."""
    plain, few = normal(rng, n, m), f32(rng.integers(3, size=(n, m)))
    contested = [0.1 * normal(rng, n, m) + normal(rng, *shape) for shape in ((n, 1), (m,))]
    sparse = np.where(rng.random((n, m)) * max(n, m) < 1.5, few, INF)
    blocked = np.where(np.outer(np.arange(n) >= min(n, m) // 3, np.arange(m) >= min(n, m) // 3), NAN, plain)
    scales = 2.0 ** rng.choice([-140, -60, -30, 0, 30, 60], (n, m))  # their sums round, even in float64
    return f32([plain, few, *contested, sparse, blocked, plain * scales, spoil(rng, few, 0.5)])


def masks(rng, batch, n, m):
    """Either side may have fewer valid entries."""
    sides = {"row_valid": n, "col_valid": m}
    return {name: rng.random((batch, size)) < rng.choice([0.3, 0.8, 1], (batch, 1)) for name, size in sides.items()}


@pytest.mark.parametrize(
    ("cost", "col_valid", "expected", "complete"),
    [
        pytest.param([[2, 1e9], [1, 1e9]], None, [(0, 1), (1, 0)], True, id="float32-would-lose-the-1"),
        pytest.param([[2, 1e9], [1, 1e9]], [True, False], [(1, 0)], True, id="masked"),
        pytest.param([[1, 2], [1, 5]], None, [(0, 1), (1, 0)], True, id="a-claim-is-undone"),
        pytest.param([[5, INF], [1, INF]], None, [(1, 0)], False, id="an-owner-is-evicted"),
        pytest.param([[1, INF], [1, INF]], None, [(0, 0)], False, id="a-tie-evicts-nobody"),
        pytest.param([[INF, INF, 4], [INF] * 3, [INF, 4, INF]], None, [(0, 2), (2, 1)], False, id="a-forbidden-row"),
        pytest.param([[NAN, NAN], [NAN, NAN]], None, [], False, id="all-nan"),
        pytest.param([[1, NAN], [2, 3]], None, [(0, 0), (1, 1)], True, id="one-nan"),
        pytest.param([[1, -INF], [2, 3]], None, [(0, 0), (1, 1)], True, id="minus-infinity"),
        pytest.param([[0.0, -0.0], [INF, INF]], None, [(0, 0)], False, id="zeros-are-equal"),
        pytest.param([[1, 2], [3, 4]], [False, False], [], True, id="nothing-valid"),
    ],
)
def test_by_hand(device, cost, col_valid, expected, complete):
    found = jo.linear_sum_assignment(f32(cost), col_valid=col_valid)
    assert (pairs(found), found.count, found.complete) == (expected, len(expected), complete)


def test_constant_costs_give_the_identity(device):
    assert pairs(jo.linear_sum_assignment(np.ones((100, 300), np.float32))) == [(i, i) for i in range(100)]


def test_products_give_the_reversed_identity(device):
    """Each search visits every job that has an owner."""
    assert pairs(jo.linear_sum_assignment(np.outer(range(100), range(100)))) == [(i, 99 - i) for i in range(100)]


def test_kernel_and_plain_form_match_the_oracle(device, rng, implementation):
    cost = np.concatenate([problems(rng, 13, 11) for _ in range(12)])
    found = check(cost, maximize=True, **masks(rng, *cost.shape))
    assert set(found.complete.tolist()) == {False, True}


# Around a warp and a tile, one warp and several, columns past shared memory, and a solver past it.
@pytest.mark.parametrize(
    ("n", "m"), [(0, 3), (3, 0), (1, 1), (33, 31), (64, 65), (129, 40), (40, 300), (900, 100), (9, 10_001), (10_001, 9)]
)
def test_sizes(device, rng, n, m):
    cost = problems(rng, n, m)
    check(cost)
    check(cost, **masks(rng, *cost.shape))


def test_a_batch_larger_than_a_gpu(device, rng):
    cost, valid = problems(rng, 300, 24), rng.random((8, 24)) < 0.7
    expected = check(cost, col_valid=valid)
    got = jo.linear_sum_assignment(cost, col_valid=np.broadcast_to(valid, (40, 8, 24)))
    assert_same(got, jax.tree.map(lambda x: np.broadcast_to(x, (40, *x.shape)), expected))


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(("n", "m"), [(300, 100), (150, 150)])
def test_agrees_with_scipy(device, rng, n, m, maximize):
    """The pairs are the same where the optimum is unique, and otherwise the total is."""
    optimize = pytest.importorskip("scipy.optimize")
    unique, tied, *contested = problems(rng, n, m)[:4]
    for cost in (unique, tied, *contested):
        found = jax.device_get(jo.linear_sum_assignment(cost, maximize=maximize))
        expected = optimize.linear_sum_assignment(cost, maximize)
        assert cost[found.rows, found.cols].sum() == cost[expected].sum()
        if cost is not tied:
            np.testing.assert_array_equal((found.rows, found.cols), expected)


@given(
    cost=arrays(
        np.float32,
        (6, 5),
        elements=st.integers(-4, 4) | st.sampled_from([INF, INF, -INF, NAN, 2**30]),
        fill=st.nothing(),
    ),
    row_valid=arrays(bool, 6, elements=st.sampled_from([True, True, False]), fill=st.nothing()),
    col_valid=arrays(bool, 5, elements=st.sampled_from([True, True, False]), fill=st.nothing()),
    maximize=st.booleans(),
)
def test_no_matching_has_more_pairs_or_a_lower_total(cost, row_valid, col_valid, maximize):
    found = pairs(jo.linear_sum_assignment(cost, row_valid=row_valid, col_valid=col_valid, maximize=maximize))
    allowed, *_ = oracle.allowed_costs(cost, row_valid, col_valid, maximize)
    assert len({i for i, _ in found}) == len({j for _, j in found}) == len(found)
    assert (len(found), sum(Fraction(allowed[pair]) for pair in found)) == oracle.optimum(allowed)


def test_partial_matchings_are_the_cheapest(device, rng):
    """Most of these leave several rows without a column, and later searches cross what earlier ones evicted."""
    cost = f32(np.where(rng.random((300, 7, 7)) < rng.random((300, 1, 7)) ** 3, rng.integers(-9, 9, (300, 7, 7)), INF))
    found = jax.device_get(jo.linear_sum_assignment(cost))
    for one, rows, cols, count in zip(cost.astype(float), found.rows, found.cols, found.count, strict=True):
        assert (count, one[rows[:count], cols[:count]].sum()) == oracle.optimum(one)


@given(seed=st.integers(0, 2**32 - 1), filler=st.sampled_from(HOSTILE.tolist()))
def test_a_mask_is_as_good_as_cutting_out(seed, filler):
    rng = np.random.default_rng(seed)
    cost, rows, cols = f32(rng.integers(3, size=(4, 4))), *(rng.permutation(n) < 4 for n in (6, 5))
    padded = np.full((6, 5), filler, np.float32)
    padded[np.ix_(rows, cols)] = cost
    expected = [(np.flatnonzero(rows)[i], np.flatnonzero(cols)[j]) for i, j in pairs(jo.linear_sum_assignment(cost))]
    assert pairs(jo.linear_sum_assignment(padded, row_valid=rows, col_valid=cols)) == expected


@pytest.mark.parametrize(
    ("dtype", "offset"),
    [
        *[("int8", -128), ("uint16", 65_000), ("int32", -(2**31)), ("uint32", 2**32 - 99), ("int64", 2**45)],
        *[("float8_e4m3fn", 0), ("float16", 2000), ("bfloat16", 200), ("float64", 2.0**45)],
    ],
)
def test_no_dtype_loses_a_bit(device, rng, dtype, offset):
    """The costs differ only in their lowest bits."""
    cost = (offset + rng.integers(16, size=(3, 70, 19))).astype(jnp.dtype(dtype))
    with jax.enable_x64(cost.itemsize == 8):
        check(cost, maximize=True, row_valid=np.arange(70) < np.array([[70], [19], [12]]))


def test_subnormal_and_huge_float64_costs_give_the_optimum(device, rng, x64):
    """A huge cost that is masked out, or in another problem, must not cost the subnormal ones their bits."""
    scales = np.repeat([5e-324, 2.0**-1030, 2.0**957, 2.0**1020], 25)[:, None, None]
    cost = rng.integers(-15, 16, (100, 8, 8)) * np.where(rng.random((100, 8, 8)) < 0.4, NAN, scales)
    cost[:, 0], cost[:, :, 0], valid = LARGEST, -LARGEST, np.tile(np.arange(8) > 0, (100, 1))
    found = check(cost, row_valid=valid, col_valid=valid)
    for one, rows, cols, count in zip(cost, found.rows, found.cols, found.count, strict=True):
        assert (count, sum(map(Fraction, one[rows[:count], cols[:count]]))) == oracle.optimum(one[1:, 1:])


@pytest.mark.parametrize("maximize", [False, True])
def test_the_largest_float64_loses_no_pair(device, x64, maximize):
    cost = np.array([[-1, 1], [-1, 0.5]]) * (-LARGEST if maximize else LARGEST)
    assert pairs(jo.linear_sum_assignment(cost, maximize=maximize)) == [(0, 0), (1, 1)]


def test_batch_axes_broadcast(device, rng):
    cost, row_valid, col_valid = normal(rng, 3, 1, 6, 5), rng.random((2, 1, 1, 6)) < 0.7, rng.random((4, 5)) < 0.7
    found = jo.linear_sum_assignment(cost, row_valid=row_valid, col_valid=col_valid)
    assert found.count.shape == (2, 3, 4)
    for i, j, k in itertools.product(range(2), range(3), range(4)):
        assert_fields(found, oracle.assign(cost[j, 0], row_valid[i, 0, 0], col_valid[k]), (i, j, k))


def test_exports_with_symbolic_sides(device, rng, implementation):
    cost, valid = problems(rng, 9, 4)[2], np.arange(4) != 1
    run = jax.jit(lambda cost, valid: vars(jo.linear_sum_assignment(cost, col_valid=valid)))
    shapes = jax.export.symbolic_args_specs((cost, valid), ("n, m", "m"))
    exported = jax.export.export(run, disabled_checks=jo.export_checks())(*shapes)
    assert_same(exported.call(cost, valid), oracle.assign(cost, col_valid=valid))


def test_the_total_is_differentiable_through_a_gather(device):
    def total(cost):
        found = jo.linear_sum_assignment(cost)
        return jnp.where(found.valid, cost[found.rows, found.cols], 0).sum()

    assert jax.grad(total)(f32([[5, INF], [1, INF]])).tolist() == [[0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"cost": np.ones(3)}, ValueError, r"cost must have shape \[..., N, M\], got \(3,\)"),
        ({"cost": np.ones((3, 4), complex)}, TypeError, "cost must have a floating or integer dtype"),
        ({"cost": [[2**40]]}, ValueError, "cost must fit in int32"),
        ({"row_valid": np.ones(4, bool)}, ValueError, r"row_valid must have shape \(2, 3\) to match cost"),
        ({"row_valid": True}, ValueError, r"row_valid must have shape \(2, 3\) to match cost"),
        (
            {"col_valid": np.ones((3, 4), bool)},
            ValueError,
            r"col_valid must have shape \(2, 4\) to match cost .* may also have size 1",
        ),
        ({"col_valid": np.ones(4, int)}, TypeError, "col_valid must have dtype bool"),
        ({"maximize": 1}, TypeError, "maximize must be True or False"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=f"^linear_sum_assignment: {message}"):
        partial(jo.linear_sum_assignment, cost=np.ones((2, 3, 4)))(**arguments)
