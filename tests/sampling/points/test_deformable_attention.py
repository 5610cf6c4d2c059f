import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.inputs import REGION_TOLERANCE, assert_close, assert_same, f32, normal
from tests.sampling.points import oracle
from tests.sampling.points.inputs import ROW, attention_inputs, jit_pulled, spread

SIZES = [(6, 9), (3, 5), (1, 2)]
COCO = [(100, 168), (50, 84), (25, 42), (13, 21)]  # of an image of 800 x 1344


def attend(value, locations, weights, *, sizes=SIZES, counts=None, **options):
    return jo.deformable_attention(value, sizes, locations, weights, points_per_level=counts, **options)


def assert_matches_oracle(rng, sizes, counts, queries, heads, channels, dtype="float32", **options):
    args = attention_inputs(rng, sizes, queries, heads, sum(counts), channels, jnp.dtype(dtype))
    args[1][::7, :, ::2, 0] = np.nan
    args = (*args, normal(rng, queries, heads, channels, dtype=jnp.dtype(dtype)))
    got = jit_pulled(attend, sizes=sizes, counts=counts, **options)(*args)
    assert [x.dtype for x in got] == [args[i].dtype for i in (3, 0, 1, 2)]
    expected = oracle.deformable_attention(*args, sizes=sizes, counts=counts, **options)
    assert_close(got, expected, max(REGION_TOLERANCE[dtype], 1e-7))  # the locations' gradient is float32


def test_discrete_is_half_a_pixel_off_and_clamps_x_to_the_width(device, implementation):
    def at(u, mode):
        return attend(
            ROW.reshape(4, 1, 1), f32([[[[x, 0.5]]] for x in u]), np.ones((len(u), 1, 1)), sizes=[(1, 4)], mode=mode
        )

    assert at([0.375], "bilinear").item() == 20
    assert at([0.375, 9, -np.inf, np.nan], "discrete").ravel().tolist() == [30, 40, 10, 0]


def test_locations_keep_their_precision_beside_a_16_bit_value(device):
    """0.9 of 168 pixels is 150.7, and in bfloat16 150.44."""
    value, at = (np.arange(168) - 150).astype(jnp.bfloat16).reshape(168, 1, 1), f32([[[[0.9, 0.5]]]])
    got = [attend(value, x, [[[1]]], sizes=[(1, 168)]).item() for x in (at, at.astype(jnp.bfloat16))]
    np.testing.assert_allclose(got, [0.7, 0.44], atol=0.005)


def test_any_batch_size(device, rng):
    args = attention_inputs(rng, SIZES, 2, 2, 3, 4)
    got = attend(*(np.stack([x] * 154) for x in args))
    assert_same(got, np.stack([got[0]] * 154))
    assert_close(got[0], oracle.deformable_attention(*args, got[0], sizes=SIZES, counts=(1, 1, 1))[0])


@pytest.mark.parametrize(
    "options", [{}, {"mode": "discrete"}, {"from_logits": True}], ids=["bilinear", "discrete", "logits"]
)
def test_uneven_levels(device, implementation, rng, options):
    assert_matches_oracle(rng, [(6, 9), (2, 2), (0, 4), (3, 5), (1, 2)], (3, 0, 1, 2, 5), 37, 3, 8, **options)


@pytest.mark.parametrize(
    ("dtype", "channels"), [("float32", 32), ("float32", 5), ("bfloat16", 32), ("float16", 2), ("float64", 32)]
)
def test_dtypes_and_channel_counts(device, rng, dtype, channels):
    with jax.enable_x64(dtype == "float64"):
        assert_matches_oracle(rng, SIZES, (4, 4, 4), 70, 2, channels, dtype)


@pytest.mark.parametrize("heads", [3, 4])
def test_heads_of_64_bytes(device, rng, heads):
    """The GPU takes an even number of those in pairs."""
    assert_matches_oracle(rng, SIZES, (3, 2, 1), 75, heads, 32, "bfloat16")


def test_more_points_or_queries_than_a_run_holds(device, rng):
    assert_matches_oracle(rng, SIZES[:2], (300, 1), 3, 1, 4)
    assert_matches_oracle(rng, SIZES[:2], (1, 2), 300, 2, 4)


def test_points_are_split_evenly_by_default(device, rng):
    args = attention_inputs(rng, SIZES, 4, 2, 6, 4)
    assert_same(attend(*args, sizes=jnp.array(SIZES)), attend(*args, counts=(2, 2, 2)))


def test_a_void_points_weight_may_be_anything(device, implementation):
    args = ROW.reshape(4, 1, 1), f32([[[[np.nan, 0.5], [7, 0.5]]]]), f32([[[np.nan, np.inf]]]), f32([[[1]]])
    assert not any(x.any() for x in jit_pulled(attend, sizes=[(1, 4)])(*args))


def test_no_points_give_zeros(device, implementation, rng):
    args = *attention_inputs(rng, SIZES, 4, 2, 0, 4), normal(rng, 4, 2, 4)
    assert_same(jit_pulled(attend)(*args), tuple(np.zeros_like(args[i]) for i in (3, 0, 1, 2)))


def test_batch_axes_broadcast(device, implementation, rng):
    def copied(*args):
        return attend(*(jnp.broadcast_to(x, (2, 3, *x.shape[-n:])) for x, n in zip(args, (3, 4, 3), strict=True)))

    args = normal(rng, 3, 71, 2, 4), spread(rng, 2, 1, 5, 2, 3), normal(rng, 5, 2, 3), normal(rng, 2, 3, 5, 2, 4)
    assert_close(jit_pulled(attend)(*args), jit_pulled(copied)(*args))


def test_transposes_in_the_value_and_in_the_weights(device, rng):
    value, locations, weights = attention_inputs(rng, SIZES, 4, 2, 3, 4)
    cotangent = normal(rng, 4, 2, 4)
    _, *expected = oracle.deformable_attention(value, locations, weights, cotangent, sizes=SIZES, counts=(1, 1, 1))
    assert_close(*jax.linear_transpose(lambda x: attend(x, locations, weights), value)(cotangent), expected[0])
    assert_close(*jax.linear_transpose(partial(attend, value, locations), weights)(cotangent), expected[2])


def encoder_shapes(dtype):
    pixels = sum(h * w for h, w in COCO)
    value, points = jax.ShapeDtypeStruct((pixels, 8, 32), dtype), (pixels, 8, 16)
    return value, jax.ShapeDtypeStruct((*points, 2), np.float32), jax.ShapeDtypeStruct(points, dtype), value


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "from_logits"), [(np.float32, False), (jnp.bfloat16, False), (np.float32, True)])
def test_an_encoder_layer_needs_under_200_mb_and_three_kernels(device, dtype, from_logits):
    compiled = jit_pulled(attend, sizes=COCO, from_logits=from_logits).lower(*encoder_shapes(dtype)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200e6
    calls = re.findall(r'custom_call_target="jax_ops_(\w+)"', compiled.as_text())
    assert sorted(calls) == ["sample_points", "sample_points_grad_map", "sample_points_grad_points"]


@pytest.mark.parametrize("from_logits", [False, True])
def test_the_backward_pass_keeps_only_the_inputs(from_logits):
    shapes = encoder_shapes(jnp.bfloat16)[:3]
    kept = jax.eval_shape(lambda *x: jax.vjp(partial(attend, sizes=COCO, from_logits=from_logits), *x)[1], *shapes)
    assert {(x.size, x.dtype) for x in jax.tree.leaves(kept)} == {(x.size, x.dtype) for x in shapes}
    assert len(jax.tree.leaves(kept)) == 3


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"value": (71, 8)}, ValueError, r"value must have shape \[..., S, M, D\]"),
        ({"value": (70, 2, 4)}, ValueError, r"value must have shape \[..., 71, M, D\] to match level_sizes"),
        ({"locations": (5, 2, 3, 4, 2)}, ValueError, "locations must .* Merge their axes of levels and points"),
        ({"weights": (5, 2, 2)}, ValueError, r"weights must end in \(5, 2, 3\)"),
        ({"locations": (5, 2, 4, 2), "weights": (5, 2, 4)}, ValueError, "locations must .* pass points_per_level"),
        ({"counts": (1, 1)}, ValueError, "points_per_level must have an entry for each of the 3 levels"),
        ({"counts": (1, 1, 2)}, ValueError, "points_per_level must add up to the 3 points"),
        ({"sizes": (6, 9)}, ValueError, r"level_sizes must be a list of \(height, width\)"),
        ({"sizes": [(-1, -71)]}, ValueError, "level_sizes must be integers from 0 up"),
        ({"sizes": [(1.0, 71.0)]}, TypeError, "level_sizes must be integers"),
        ({"mode": "nearest"}, ValueError, "mode must be one of 'bilinear', 'discrete'"),
    ],
)
def test_errors(changes, error, message):
    shapes = {"value": (71, 2, 4), "locations": (5, 2, 3, 2), "weights": (5, 2, 3)}
    arguments = {name: np.zeros(x) if name in shapes else x for name, x in (shapes | changes).items()}
    with pytest.raises(error, match=f"^deformable_attention: {message}"):
        attend(**arguments)


def test_traced_level_sizes_are_refused(rng):
    args = attention_inputs(rng, SIZES, 4, 2, 3, 4)
    with pytest.raises(TypeError, match=r"^deformable_attention: level_sizes must be static"):
        jax.jit(lambda sizes: attend(*args, sizes=sizes))(np.array(SIZES))
