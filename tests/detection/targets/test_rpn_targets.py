from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from jax_ops.detection.targets import match_plain
from tests.detection.targets import oracle
from tests.inputs import anchor_grid, assert_close, assert_same, f32, ground_truth, normal, spoil

nan, inf = np.nan, np.inf
CORE_RANKS = {"anchors": 2, "gt_boxes": 2, "image_size": 1, "gt_valid": 1, "is_crowd": 1, "weights": 1}


def check(anchors, gt_boxes, image_size=(400, 400), key=None, **options):
    """On one batch axis, which any argument but `gt_boxes` may leave out."""
    args = {"anchors": anchors, "gt_boxes": gt_boxes, "image_size": image_size, **options}
    got = jax.device_get(jo.rpn_target_assign(**args, key=key))
    for i in range(len(gt_boxes)):
        image = {name: x[i] if np.ndim(x) > CORE_RANKS.get(name, 0) else x for name, x in args.items()}
        expected = oracle.rpn_target_assign(**image, drawn=None if key is None else got.indices[i])
        targets = expected.pop("box_targets")
        assert_same({name: getattr(got, name)[i] for name in expected}, expected)
        ulps = 4 * np.finfo(targets.dtype).eps  # for another `log`, and for the rounding of its argument
        np.testing.assert_allclose(got.box_targets[i], targets, rtol=ulps, atol=ulps, strict=True)
    assert not got.box_targets[got.status != 1].any()
    assert_same(got.valid, np.arange(got.indices.shape[1]) < got.count[:, None])
    return got


def test_a_list_of_levels_is_one_set_of_anchors(rng):
    grid = anchor_grid(60, extent=100)
    assign = partial(jo.rpn_target_assign, gt_boxes=ground_truth(rng, grid, 2, 3), image_size=(99, 99), key=None)
    for cut in (30, 45):
        assert_same(assign([grid[:cut], grid[cut:]]), assign(grid))
    with pytest.raises(ValueError, match=r"anchors\[1\] must have shape"):
        assign([grid, grid[:, :3]])


def either_key(seed):
    return None, jax.random.key(seed)


@pytest.mark.parametrize(
    ("anchors", "objects", "num_samples"),
    [
        (0, 3, 4),
        (1, 1, 1),
        (33, 2, 0),
        (77, 0, 16),
        (101, 33, 256),
        (1201, 65, 64),
        (1201, 2050, 256),
        (40_001, 64, 9000),
        (330_007, 9, 256),
    ],
)
def test_sizes(device, rng, anchors, objects, num_samples):
    grid = anchor_grid(anchors, extent=400 + anchors // 300)
    gt_boxes = ground_truth(rng, grid, 2, objects)
    check(grid, gt_boxes, num_samples=num_samples)
    check(rng.permutation(grid), gt_boxes, key=jax.random.key(0), num_samples=num_samples)


def test_many_images(device, rng):
    anchors = anchor_grid(75, extent=100)
    check(anchors, ground_truth(rng, anchors, 300, 3), key=jax.random.key(0), num_samples=8)


def scene(rng, dtype="float32", anchors=700):
    """Three images with every option set for each, and NaN in some of the ground truths that take no part."""
    grid = anchor_grid(anchors).astype(dtype)
    gt_boxes = ground_truth(rng, grid, 3, 40, dtype=dtype)
    gt_valid, is_crowd = rng.random((3, 40)) < [[0.8], [0.5], [0.1]], rng.random((3, 40)) < 0.2
    gt_boxes[(is_crowd | ~gt_valid) & (rng.random((3, 40)) < 0.5)] = nan
    return {
        "anchors": grid,
        "gt_boxes": gt_boxes,
        "image_size": rng.integers(250, 400, (3, 2)).astype(dtype),
        "gt_valid": gt_valid,
        "is_crowd": is_crowd,
        "positive_fraction": f32(rng.uniform(0.1, 0.6, 3)),
        "positive_iou": rng.uniform(0.4, 0.8, 3).astype(dtype),
        "negative_iou": rng.uniform(0.1, 0.4, 3).astype(dtype),
        "straddle_threshold": rng.integers(-5, 30, 3).astype(dtype),
        "weights": np.array([2, 1.5, 0.5, 1], dtype),
    }


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("pixel_offset", [False, True])
def test_options_masks_and_hostile_values(device, rng, x64, dtype, pixel_offset):
    for share in (0, 0, 0.002, 0.02, 0.2):
        args = scene(rng, dtype)
        for name in ("anchors", "gt_boxes", "image_size", "straddle_threshold", "negative_iou"):
            args[name] = spoil(rng, args[name], share)
        for key in either_key(0):
            check(**args, key=key, num_samples=64, pixel_offset=pixel_offset)


@given(seed=st.integers(0, 2**31 - 1), straddle=st.sampled_from([0.0, 1.0, -1.0, inf]), pixel_offset=st.booleans())
def test_boxes_on_a_lattice(device, implementation, seed, straddle, pixel_offset):
    """Small whole numbers give ties, and anchors that end right on the image's edge."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(-2, 7, (4, 75, 2))
    boxes = f32(np.concatenate([corners, corners + rng.integers(5, size=corners.shape)], -1))
    options = {"straddle_threshold": straddle, "pixel_offset": pixel_offset, "is_crowd": rng.random((4, 5)) < 0.3}
    check(boxes[0, :70], boxes[:, 70:], rng.integers(4, 9, (4, 2)), num_samples=70, positive_iou=0.5, **options)


@pytest.mark.parametrize(
    "types", [("float16", "float16"), ("int32", "int16"), ("float32", "bfloat16"), ("float32", "float64")], ids="-".join
)
def test_boxes_are_promoted(device, rng, x64, types):
    anchors = 9 * anchor_grid(301)
    check(anchors.astype(jnp.dtype(types[0])), ground_truth(rng, anchors, 2, 9, dtype=jnp.dtype(types[1])))


def test_anchors_for_each_image(device, rng):
    args = scene(rng)
    check(**args | {"anchors": np.stack([rng.permutation(args["anchors"]) for _ in range(3)])})


@pytest.mark.parametrize(("anchors", "num_samples"), [(700, 64), (100_003, 256), (40_001, 9000)])
def test_it_is_matching_and_then_sampling(device, rng, anchors, num_samples):
    args = scene(rng, anchors=anchors)
    limits = zip(args["image_size"], args["straddle_threshold"], strict=True)
    found = jo.match_boxes(
        args["anchors"],
        args["gt_boxes"],
        valid=np.stack([oracle.inside(args["anchors"], *image) for image in limits]),
        gt_valid=args["gt_valid"] & ~args["is_crowd"],
        positive_iou=args["positive_iou"],
        negative_iou=args["negative_iou"],
    )
    for key in jax.random.key(4), jax.random.split(jax.random.key(5), 3):
        got = jo.rpn_target_assign(**args, key=key, num_samples=num_samples)
        expected = jo.sample_matches(
            found, key=key, num_samples=num_samples, positive_fraction=args["positive_fraction"]
        )
        assert_same({name: getattr(got, name) for name in vars(expected)}, vars(expected))


def test_the_plain_form_exports_with_every_size_symbolic(device, rng):
    def run(anchors, gt_boxes, gt_valid):
        options = {"gt_valid": gt_valid, "num_samples": 32, "straddle_threshold": 9, "pixel_offset": True}
        return jo.rpn_target_assign(anchors, gt_boxes, (400, 400), key=jax.random.key(0), **options)

    args = tuple(map(scene(rng).get, ("anchors", "gt_boxes", "gt_valid")))
    with jo.options(implementation="xla"):
        exported = jax.export.export(jax.jit(run))(*jax.export.symbolic_args_specs(args, ("a, 4", "b, g, 4", "b, g")))
    with jo.options(implementation="kernel"):
        assert_close(exported.call(*args), run(*args))


def test_the_edge_of_the_image(device):
    """The image is 20 high and 30 wide."""
    anchors = f32([[0, 0, 29, 19], [0, 0, 30, 9], [0, 0, 9, 20], [-1, 0, 9, 9], [0, -1, 9, 9], [0, 0, 9, 21]])

    def sampled(**options):
        got = check(anchors, np.zeros((1, 0, 4), np.float32), (20, 30), num_samples=6, **options)
        return got.indices[got.valid].tolist()

    assert sampled() == sampled(straddle_threshold=1.0) == [0, 1, 2, 3, 4, 5]
    assert sampled(straddle_threshold=0.0) == [0, 1, 2]
    assert sampled(straddle_threshold=0.0, pixel_offset=True) == [0]
    assert sampled(straddle_threshold=1.0, pixel_offset=True) == [0, 1, 2, 3, 4]


def test_an_anchor_over_the_edge_is_nobodys_best(device):
    anchors, gt_boxes = f32([[-1, 0, 9, 9], [7, 0, 17, 9]]), f32([[[0, 0, 9, 9]]])
    got = check(anchors, gt_boxes, num_samples=2, straddle_threshold=0.0)
    assert (got.indices.tolist(), got.status.tolist()) == ([[1, -1]], [[1, -1]])


def test_an_image_of_padding_or_crowds_is_all_background(device):
    anchors = f32([[0, 0, 8, 8], [8, 0, 16, 8]])
    masks = {"gt_valid": np.array([[False], [True]]), "is_crowd": np.array([[False], [True]])}
    got = check(anchors, f32([[[-1, -1, -1, -1]], [[0, 0, 8, 8]]]), **masks, num_samples=3)
    assert got.status.tolist() == [[0, 0, -1]] * 2


def test_gradients_are_those_of_encoding_the_positives(device, rng):
    """What the other rows could read is NaN or empty, and so are their cotangents."""
    args = scene(rng)
    args["anchors"][[0, 1, -1]] = [[nan] * 4, [50, 50, 50, 50], [inf] * 4]
    args["gt_boxes"][:, [0, -1]], args["gt_valid"][:, [0, -1]] = nan, False
    args |= {"straddle_threshold": None, "key": None, "num_samples": 720, "pixel_offset": True}
    floats = args.pop("anchors"), args.pop("gt_boxes"), args.pop("weights")
    got = jax.device_get(jo.rpn_target_assign(*floats[:2], weights=floats[2], **args))
    positive = got.status == 1
    assert set(got.status.ravel()) == {-1, 0, 1}
    cotangent = np.where(positive[..., None], normal(rng, 3, 720, 4), f32(nan))

    def fused(anchors, gt_boxes, weights):
        return jo.rpn_target_assign(anchors, gt_boxes, weights=weights, **args).box_targets

    def plain(anchors, gt_boxes, weights):
        pairs = gt_boxes[np.nonzero(positive)[0], got.matched[positive]], anchors[got.indices[positive]]
        return jo.encode_boxes(*pairs, weights=weights, pixel_offset=True)

    @partial(jax.jit, static_argnums=0)
    def derivatives(f, cotangent, *floats):
        return jax.vjp(f, *floats)[1](cotangent), jax.jvp(f, floats, tuple(x * x for x in floats))[1]

    gradients, tangent = jax.device_get(derivatives(fused, cotangent, *floats))
    expected, expected_tangent = jax.device_get(derivatives(plain, cotangent[positive], *floats))
    assert all(np.isfinite(x).all() for x in expected)
    assert_close((gradients, tangent[positive]), (expected, expected_tangent))
    assert_same(*jax.tree.map(lambda x: x == 0, (gradients, expected)))
    assert not tangent[~positive].any()


@pytest.mark.parametrize("objects", [0, 2])
def test_without_positives_derivatives_are_0_to_second_order(device, objects):
    def loss(anchors, gt_boxes):
        return ((jo.rpn_target_assign(anchors, gt_boxes, (9, 9), key=None, num_samples=4).box_targets + 1) ** 2).sum()

    run = jax.jit(lambda *args: (jax.grad(loss, (0, 1))(*args), jax.hessian(loss, (0, 1))(*args)))
    derivatives = run(f32([[0, 0, 0, 0], [1, 1, 5, 5]]), np.zeros((objects, 4), np.float32))
    assert not any(x.any() for x in jax.device_get(jax.tree.leaves(derivatives)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_one_key_draws_the_same_when_sharded(rng, kind):
    sharding = NamedSharding(jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu")), P("a"))
    anchors = anchor_grid(300)
    gt_boxes = np.stack([ground_truth(rng, anchors, 5)] * 8)
    run = jax.jit(lambda gt: jo.rpn_target_assign(anchors, gt, (400, 400), key=jax.random.key(0), num_samples=16))
    placed = jax.device_put(gt_boxes, sharding)
    compiled = run.lower(placed).compile()
    got = compiled(placed)
    assert_close(got, run(gt_boxes))
    assert len(np.unique(np.asarray(got.indices), axis=0)) == 8
    assert "all-gather" not in compiled.as_text()


def test_cpu_and_gpu_draw_the_same(gpu, rng):
    args = scene(rng, anchors=300_007) | {"key": jax.random.key(0)}
    assert_close(*(jo.rpn_target_assign(**jax.device_put(args, where)) for where in (gpu, jax.devices("cpu")[0])))


def test_sweeping_thresholds_does_not_recompile(rng):
    anchors = anchor_grid(30, extent=60)
    run = partial(jo.rpn_target_assign, anchors, ground_truth(rng, anchors, 3), key=None)
    run((60, 60), straddle_threshold=0.0)
    with jax.no_tracing():
        for t in (0.1, 0.8):
            run((50, 70), positive_iou=t, negative_iou=t / 2, positive_fraction=t, straddle_threshold=9 * t)


@pytest.mark.kernels
def test_memory_holds_neither_an_iou_matrix_nor_copies_of_the_anchors(device):
    anchors, gt_boxes = jax.ShapeDtypeStruct((100_000, 4), np.float32), jax.ShapeDtypeStruct((8, 500, 4), np.float32)
    assign = partial(jo.rpn_target_assign, image_size=(800, 800), key=jax.random.key(0))
    for run in assign, jax.vmap(assign, (None, 0)):
        assert jax.jit(run).lower(anchors, gt_boxes).compile().memory_analysis().temp_size_in_bytes < 8 * 100_000 * 16


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"anchors": np.zeros((5, 3))}, ValueError, r"anchors must have shape .* got \(5, 3\)"),
        ({"gt_boxes": np.zeros(4)}, ValueError, r"gt_boxes must have shape .* got \(4,\)"),
        ({"gt_boxes": np.zeros((2, 3, 4), bool)}, TypeError, "gt_boxes must have a floating or integer dtype"),
        ({"image_size": (9, 9, 3)}, ValueError, r"image_size must have shape \(2,\) or \(2, 2\), got \(3,\)"),
        ({"gt_valid": np.ones((2, 5), bool)}, ValueError, r"gt_valid must have shape .*\(2, 3\).* got \(2, 5\)"),
        ({"is_crowd": np.ones((2, 5), bool)}, ValueError, r"is_crowd must have shape .*\(2, 3\).* got \(2, 5\)"),
        ({"is_crowd": np.ones((2, 3))}, TypeError, "is_crowd must have dtype bool"),
        ({"key": 0}, TypeError, "key must be a JAX key"),
        ({"key": np.zeros((3, 2), np.uint32)}, ValueError, r"key must .*\(2,\).* got .*\(3,"),
        ({"num_samples": -1}, ValueError, "num_samples must be at least 0, got -1"),
        ({"straddle_threshold": np.ones(3)}, ValueError, "straddle_threshold must be a scalar"),
        ({"weights": (1, 1)}, ValueError, r"weights must have shape \(4,\)"),
        ({"pixel_offset": 1}, TypeError, "pixel_offset must be True or False"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"anchors": np.zeros((5, 4)), "gt_boxes": np.zeros((2, 3, 4)), "image_size": (9, 9), "key": None}
    with pytest.raises(error, match=f"^rpn_target_assign: {message}"):
        jo.rpn_target_assign(**good | change)


@pytest.mark.parametrize("error", [-(2.0**-22), 2.0**-22])
def test_the_plain_form_is_exact_where_division_is_not(device, monkeypatch, error):
    """A GPU's quotients may be off in their last bits. Here those are whose union is not 10 or 1."""
    estimate = match_plain._estimated_quotient
    monkeypatch.setattr(
        match_plain, "_estimated_quotient", lambda a, b: estimate(a, b) * (1 + ((b != 1) & (b != 10)) * error)
    )
    jax.clear_caches()
    whole, far = [0, 0, 8, 1], [50, 0, 51, 1]
    scenes = {
        "at the positive threshold": ([whole, [0, 0, 4, 1], far], [whole, far]),
        "at the negative threshold": ([whole, [0, 0, 2, 1], far], [whole, far]),
        "a tie, first misjudged": ([[0, 0, 10, 1], far, far], [[0, 0, 20, 1], [0, 0, 5, 1]]),
        "a tie, second misjudged": ([[0, 0, 10, 1], far, far], [[0, 0, 5, 1], [0, 0, 20, 1]]),
    }
    with jo.options(implementation="xla"):
        for name, (anchors, truths) in scenes.items():
            high = 0.5 if "threshold" in name else 0.7
            check(f32(anchors), f32([truths]), positive_iou=high, negative_iou=0.25, num_samples=6)
    jax.clear_caches()
