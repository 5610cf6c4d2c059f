import math
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import stats

import jax_ops as jo
from tests.detection.targets import oracle
from tests.inputs import assert_fields, assert_same, f32, labelled

UNLIKELY = 1e-5  # for each of some 60 statistics, all seeded


def matches(rng, *shape, **shares):
    return jo.Matches(*labelled(rng, *shape, **shares))


def with_status(status):
    status = np.asarray(status, np.int32)
    return jo.Matches(status, np.where(status == 1, np.int32(7), np.int32(-1)), np.zeros(status.shape, np.float32))


def check(found, key, *, num_samples, positive_fraction=0.25):
    result = jo.sample_matches(found, key=key, num_samples=num_samples, positive_fraction=positive_fraction)
    got = jax.device_get(result)
    for i in np.ndindex(got.count.shape):
        expected = oracle.sample_matches(
            found.status[i],
            found.matched[i],
            num_samples=num_samples,
            positive_fraction=np.broadcast_to(positive_fraction, got.count.shape)[i],
            drawn=None if key is None else got.indices[i],
        )
        assert_fields(got, expected, i)
    assert_same(got.valid, np.arange(num_samples) < got.count[..., None])
    return got


@pytest.mark.parametrize("random", [False, True], ids=["lowest", "random"])
@pytest.mark.parametrize(
    ("anchors", "num_samples"),
    [(0, 4), (1, 1), (33, 0), (257, 1), (31, 512), (8192, 512), (8193, 8193), (40_001, 9000), (330_007, 256)],
)
def test_sizes_and_mixtures(device, rng, anchors, num_samples, random):
    """The GPU packs more than 8,192 statuses in a launch of its own, and keeps 327,680 ranks in shared memory."""
    few = 5 / max(anchors, 10)
    shares = [(0.2, 0.6), (few, 0.9), (0.9, few), (few, few), (0.5, 0), (0, 0.5), (1, 0), (0, 1), (0, 0)]
    status, matched, iou = labelled(rng, 9, anchors, positive=f32(shares)[:, :1], negative=f32(shares)[:, 1:])
    key = jax.random.key(1) if random else None
    check(jo.Matches(status, matched, iou), key, num_samples=num_samples)
    order = np.argsort(status, stable=True)  # candidates side by side, with the positives at the very end
    check(jo.Matches(*(np.take_along_axis(x, order, 1) for x in (status, matched, iou))), key, num_samples=num_samples)


@given(seed=st.integers(0, 2**31 - 1), positive=st.floats(0, 1), negative=st.floats(0, 1), random=st.booleans())
def test_any_mixture_and_a_fraction_for_each_image(device, implementation, seed, positive, negative, random):
    rng = np.random.default_rng(seed)
    found = matches(rng, 4, 70, positive=positive, negative=negative)
    fractions = f32([0, 1, *rng.random(2)])
    check(found, jax.random.key(seed) if random else None, num_samples=24, positive_fraction=fractions)


def test_one_candidate_more_or_less_than_the_limit(device, rng):
    counts = [(p, n) for p in (127, 128, 129) for n in (383, 384, 385, 386)]
    status = [rng.permutation([1] * p + [0] * n + [-1] * (3000 - p - n)) for p, n in counts]
    check(with_status(status), jax.random.key(0), num_samples=512)


@pytest.mark.parametrize("wide", [False, True], ids=["x32", "x64"])
def test_the_limit_on_positives_is_a_float32_product(device, wide):
    """In float64 the first two products are just short of whole, and in float32 the third is."""
    with jax.enable_x64(wide):
        for fraction, positives in [(0.29, 29), (0.57, 57), (0.53, 52), (0.255, 25), (0.009, 0), (1.0, 100)]:
            got = check(with_status([0, 1] * 150), None, num_samples=100, positive_fraction=fraction)
            assert ((got.status == 1).sum(), got.count) == (positives, 100)


def test_a_fraction_out_of_range_still_gives_a_legal_sample(device, implementation, rng):
    found, fractions = matches(rng, 6, 200, positive=0.5), f32([np.nan, -1, -np.inf, 2, 3e38, np.inf])
    got = jax.device_get(jo.sample_matches(found, key=jax.random.key(0), num_samples=16, positive_fraction=fractions))
    for i in range(6):
        options = {"positive_fraction": (got.status[i] == 1).mean(), "drawn": got.indices[i]}
        assert_fields(got, oracle.sample_matches(found.status[i], found.matched[i], num_samples=16, **options), i)


def test_defaults(device):
    got = jo.sample_matches(with_status([0, 1] * 600), key=None)
    assert got.status.tolist() == [1] * 128 + [0] * 384


def draws(status, count, source, **options):
    """The indices of many samples of one image: from copies of it and one key, or from one key for each."""
    if source == "images":
        found = with_status(np.broadcast_to(status, (count, len(status))))
        return np.asarray(jo.sample_matches(found, key=jax.random.key(5), **options).indices)
    keys = np.stack([np.zeros(count), np.arange(count)], -1).astype(np.uint32)  # of seeds 0, 1, 2: as alike as can be
    return np.asarray(jax.vmap(lambda key: jo.sample_matches(with_status(status), key=key, **options))(keys).indices)


def assert_chi_square(statistic, freedom):
    """Counts that are too even are as suspect as counts that are too uneven."""
    assert UNLIKELY < stats.chi2.sf(statistic, freedom) < 1 - UNLIKELY


def assert_uniform(outcomes, possible):
    counts = np.unique(outcomes, axis=0, return_counts=True)[1]
    assert len(counts) == possible
    assert_chi_square(stats.chisquare(counts).statistic, possible - 1)


@pytest.mark.parametrize("source", ["images", "keys"])
def test_every_subset_of_a_small_population_is_equally_likely(device, source):
    """Two of five positives and three of six negatives; then the same draws in pairs of images."""
    got = draws([1, 0, 0, 1, -1, 1, 0, 0, 1, 0, 1, 0], 20_000, source, num_samples=5, positive_fraction=0.4)
    assert_uniform(got, math.comb(5, 2) * math.comb(6, 3))
    for apart in (1, 2, 16, 1000):
        first, second = got.reshape(-1, 2, apart, 5).swapaxes(0, 1).reshape(2, -1, 5)
        assert_uniform(np.hstack([first[:, :2], second[:, :2]]), math.comb(5, 2) ** 2)
        assert_uniform(np.hstack([first[:, :2], second[:, 2:]]), math.comb(5, 2) * math.comb(6, 3))


def test_every_pair_is_equally_likely(device):
    got = draws(np.where(np.arange(400) % 10 == 3, 0, -1), 20_000, "keys", num_samples=2)
    assert_uniform(got, math.comb(40, 2))


def assert_random_subsets(ranks, population):
    """Each row is a sorted subset of `range(population)`."""
    count, size = ranks.shape
    share, chosen = size / population, np.zeros((count, population), bool)
    np.put_along_axis(chosen, ranks, True, 1)
    variance = count * share * (1 - share) * population / (population - 1)
    assert_chi_square(((chosen.sum(0) - count * share) ** 2).sum() / variance, population - 1)

    both = share * (size - 1) / (population - 1)
    pairs = [(chosen[:, :-apart] & chosen[:, apart:], both) for apart in (1, 2, 32, 256)]
    for together, chance in [*pairs, (chosen[:-1] & chosen[1:], share**2)]:
        assert stats.binomtest(int(together.sum()), together.size, chance).pvalue > UNLIKELY

    for part in np.arange(population) < population // 3, np.arange(population) % 2 == 0:
        law = stats.hypergeom(population, part.sum(), size)
        edges = np.unique(law.ppf(np.arange(1, 8) / 8))
        seen = np.bincount(np.searchsorted(edges, chosen[:, part].sum(1)), minlength=len(edges) + 1)
        expected = count * np.diff([0, *law.cdf(edges), 1])
        assert_chi_square(stats.chisquare(seen, expected).statistic, len(edges))


@pytest.mark.parametrize(
    ("anchors", "positives", "num_samples", "count", "source"),
    [(2100, 300, 512, 1000, "images"), (30_011, 4000, 256, 1200, "keys"), (12_001, 5000, 6000, 300, "images")],
)
def test_large_populations_are_sampled_uniformly(device, rng, anchors, positives, num_samples, count, source):
    status = rng.permutation([1] * positives + [-1] * 99 + [0] * (anchors - positives - 99))
    got = draws(status, count, source, num_samples=num_samples, positive_fraction=0.5)
    for wanted, indices in zip((1, 0), np.split(got, 2, 1), strict=True):
        pool = np.flatnonzero(status == wanted)
        assert_random_subsets(np.searchsorted(pool, indices), len(pool))


draw = partial(jo.sample_matches, num_samples=16)


def alike(rng, *batch):
    return jax.tree.map(lambda x: np.broadcast_to(x, (*batch, 300)), matches(rng, 300))


def distinct(samples):
    return len(np.unique(np.asarray(samples.indices).reshape(-1, 16), axis=0))


def test_one_key_counts_the_images_of_the_flattened_batch(device, rng):
    found, key = alike(rng, 2, 3), jax.random.key(0)
    got = draw(found, key=key)
    assert distinct(got) == 6
    assert_same(draw(jax.tree.map(lambda x: x.reshape(6, 300), found), key=key).indices, got.indices.reshape(6, 16))


def test_a_key_for_each_image_is_vmap(device, rng):
    found, keys = alike(rng, 2, 3), jax.random.split(jax.random.key(0), (2, 3))
    got = draw(found, key=keys)
    assert distinct(got) == 6
    assert_same(jax.vmap(jax.vmap(lambda found, key: draw(found, key=key)))(found, keys), got)
    assert_same(draw(jax.tree.map(lambda x: x[1, 2], found), key=keys[1, 2]), jax.tree.map(lambda x: x[1, 2], got))


def test_vmap_over_batches_is_a_loop(device, rng):
    """The mapped axis takes no part in numbering the images."""
    found, keys = alike(rng, 2, 3), jax.random.split(jax.random.key(0))
    row = jax.tree.map(lambda x: x[0], found)
    expected = np.stack([draw(row, key=key).indices for key in keys])
    assert_same(jax.vmap(lambda found, key: draw(found, key=key))(found, keys).indices, expected)
    assert_same(jax.vmap(lambda found: draw(found, key=keys[0]))(found).indices, expected[[0, 0]])


def test_raw_keys_draw_as_typed_ones_and_every_bit_counts(device, rng):
    words = np.vstack([[0, 0], np.kron(np.eye(2), 2 ** np.arange(32)[:, None])]).astype(np.uint32)
    found = alike(rng, 65)
    assert distinct(draw(found, key=words)) == 65
    for raw in words, words[9]:
        assert_same(draw(found, key=raw), draw(found, key=jax.random.wrap_key_data(raw)))


def test_keys_of_another_generator(device, rng):
    found = alike(rng, 6)
    first, second = (check(found, jax.random.key(seed, impl="rbg"), num_samples=16) for seed in (1, 2))
    assert len(np.unique(np.vstack([first.indices, second.indices]), axis=0)) == 12


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("spec", [P("a", "b"), P(None, ("b", "a"))], ids=["both-axes", "inner-axis"])
def test_one_key_draws_the_same_under_any_sharding(rng, kind, spec):
    sharding = NamedSharding(jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu")), spec)
    found, run = alike(rng, 2, 4), jax.jit(lambda found: draw(found, key=jax.random.key(3)))
    placed = jax.device_put(found, sharding)
    compiled = run.lower(placed).compile()
    assert_same(compiled(placed), run(found))
    assert compiled(placed).indices.sharding.is_equivalent_to(sharding, 3)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(("anchors", "num_samples"), [(40, 16), (2100, 512), (40_001, 9000), (330_007, 256)])
def test_cpu_and_gpu_draw_the_same(gpu, rng, anchors, num_samples):
    found = matches(rng, 4, anchors, positive=f32([[0.001], [0.01], [0.3], [0.9]]))
    for key in jax.random.key(0), jax.random.split(jax.random.key(1), 4):
        placed = [jax.device_put((found, key), where) for where in (gpu, jax.devices("cpu")[0])]
        assert_same(*(jo.sample_matches(found, key=key, num_samples=num_samples) for found, key in placed))


@pytest.mark.parametrize(
    ("images", "anchors", "num_samples", "generator"),
    [(4000, 6, 2, "threefry2x32"), (60, 700, 200, "rbg"), (4, 300_007, 256, "threefry2x32")],
)
def test_the_plain_form_draws_as_the_kernel_does(device, rng, images, anchors, num_samples, generator):
    """Some of the many small images need several rounds of draws. Of 700 anchors, often most of a kind are taken."""
    found = matches(rng, images, anchors, positive=rng.random((images, 1)) ** 3, negative=rng.random((images, 1)))
    options = {"num_samples": num_samples, "positive_fraction": f32(rng.random(images))}
    with jo.options(implementation="kernel"):
        expected = jo.sample_matches(found, key=jax.random.key(7, impl=generator), **options)
    with jo.options(implementation="xla"):
        assert_same(jo.sample_matches(found, key=jax.random.key(7, impl=generator), **options), expected)


def test_sweeping_the_key_and_the_fraction_does_not_recompile(rng):
    found, keys = alike(rng, 6), list(jax.random.split(jax.random.key(0), 3))
    draw(found, key=keys[0])
    with jax.no_tracing():
        for key, fraction in zip(keys, (0.1, 0.5, 0.9), strict=True):
            draw(found, key=key, positive_fraction=fraction)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"matches": np.zeros((2, 5), int)}, TypeError, "matches must be .*Matches"),
        ({"key": 0}, TypeError, "key must be a JAX key"),
        ({"key": np.zeros(2, np.float32)}, TypeError, "key must be a JAX key"),
        ({"key": np.zeros((3, 2), np.uint32)}, ValueError, r"key must .*\(2,\).* got .*\(3,"),
        ({"num_samples": -1}, ValueError, "num_samples must be at least 0, got -1"),
        ({"num_samples": 2.0}, TypeError, "num_samples must be an integer"),
        ({"positive_fraction": np.ones(3)}, ValueError, "positive_fraction must be a scalar"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"^sample_matches: {message}"):
        jo.sample_matches(**{"matches": with_status(np.zeros((2, 5))), "key": None} | change)
