"""Calls that are hard to split (shared operands, summed results, random draws), in each place where one is split."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops as jo
from jax_ops.core.sharding import lowering
from jax_ops.extend.trials import collectives
from tests.gradients import with_gradients
from tests.inputs import assert_close, assert_same, clustered_boxes, normal, quadrilaterals, regions


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))


def under_jit(function, placed):
    return jax.jit(function)


def in_a_program(function, placed):
    return jax.jit(jo.export_program(function, *jax.device_get(placed), order=0))


def exported_with_its_shardings(function, placed):
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_ops_{kernel.op}") for kernel in jo.kernels()]
    return jax.jit(jax.export.export(jax.jit(function), platforms=["cpu"], disabled_checks=allowed)(*placed).call)


def partly_manual(function, placed):
    """The axis that splits the batch is the automatic one."""
    return jax.jit(jax.shard_map(function, mesh=mesh_of(), in_specs=P(), out_specs=P(), axis_names={"a"}))


PLACES = [under_jit, in_a_program, exported_with_its_shardings, partly_manual]


@pytest.fixture(params=[2**24, 0], ids=["item-by-item", "in-groups"])
def budget(request, monkeypatch):
    """With no bytes to spare, small operands go the way of large ones."""
    monkeypatch.setattr(lowering, "_FEW_BYTES", request.param)
    jax.clear_caches()


def compiled_for(place, function, args, specs):
    placed = jax.device_put(args, [NamedSharding(mesh_of(), spec) for spec in specs])
    run = place(function, placed).lower(*placed).compile()
    return jax.device_get(run(*placed)), set(collectives(run))


def pool(features, rois):
    return jax.vmap(lambda rois: jo.roi_align(features, rois, 2))(rois)


def pool_two_levels(features, rois):
    levels = [features, features[::2, ::2]]
    return jax.vmap(lambda rois: jo.multiscale_roi_align(levels, rois, 2, spatial_scales=(1, 0.5)))(rois)


def straighten(features, quads):
    return jax.vmap(lambda quads: jo.roi_perspective_transform(features, quads, 2).values)(quads)


def rois_of(rng, batch):
    return regions(rng, batch * 2, height=16, width=16).reshape(batch, 2, 4)


SHARED = {
    "map": lambda rng: (pool, normal(rng, 16, 16, 4), rois_of(rng, 8)),
    "boxes": lambda rng: (
        lambda a, b: jax.vmap(lambda b: jo.box_iou(a, b))(b),
        clustered_boxes(rng, 300),
        clustered_boxes(rng, 8).reshape(8, 1, 4),
    ),
    "bias": lambda rng: (jo.multiply, normal(rng, 50), normal(rng, 8, 50)),
    "taps": lambda rng: (lambda kernel, x: jo.row_conv(x, kernel), normal(rng, 4, 3), normal(rng, 8, 5, 3)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", SHARED)
def test_only_a_shared_operands_gradient_passes_between_devices(rng, budget, place, name):
    function, *args = SHARED[name](rng)
    got, collectives = compiled_for(place, with_gradients(function), args, [P(), P("b")])
    assert collectives == {"all-reduce"}
    assert_close(got, with_gradients(function)(*args))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("batch", [3, 6])
def test_a_batch_that_the_devices_do_not_divide(rng, budget, place, batch):
    def uneven(features, rois):
        spec = P("b") if place is partly_manual else NamedSharding(mesh_of(), P(("a", "b")))
        return pool(features, jax.lax.with_sharding_constraint(rois, spec))

    args = normal(rng, 16, 16, 4), rois_of(rng, batch)
    place = under_jit if place is in_a_program else place
    assert_close(compiled_for(place, with_gradients(uneven), [*args], [P(), P()])[0], with_gradients(pool)(*args))


def test_a_mesh_axis_that_a_reshape_spreads_over_two_batch_axes(rng):
    x, bias = normal(rng, 8, 30), normal(rng, 30)
    placed = jax.device_put(x, NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "d"), P("d")))
    function = with_gradients(lambda x, bias: jo.multiply(x.reshape(2, 4, 30), bias).reshape(8, 30))
    run = jax.jit(function).lower(placed, bias).compile()
    assert set(collectives(run)) == {"all-reduce"}
    assert_close(run(placed, bias), function(x, bias))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("keys", [(), (4,)], ids=["one-key", "a-key-an-item"])
@pytest.mark.parametrize("spec", [P("b"), P(None, "b"), P(None, None, "b")], ids=str)
def test_draws_do_not_depend_on_where_a_call_is_split(rng, place, keys, spec):
    x, key = normal(rng, 4, 6, 10), rng.integers(2**32, size=(*keys, 2), dtype=np.uint32)

    def cast(x):
        return jo.cast(x, jnp.bfloat16, rounding="stochastic", key=key)

    got, collectives = compiled_for(place, cast, [x], [spec])
    assert_same(got, cast(x))
    if place in (under_jit, in_a_program) or len(spec) <= len(keys) + 1:
        assert not collectives


def fully_manual(function, placed):
    return jax.jit(jax.shard_map(function, mesh=mesh_of(), in_specs=(P(), P("b"), P("b")), out_specs=P()))


@pytest.mark.parametrize("place", [*PLACES, fully_manual])
@pytest.mark.parametrize("op", [pool, pool_two_levels, straighten])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_shared_maps_gradient_is_rounded_once(rng, place, op, dtype):
    """The two devices' sums all but cancel, so rounding each would lose what is left."""
    one = quadrilaterals(rng, 2, height=16, width=16) if op is straighten else rois_of(rng, 1)[0]
    features, shapes = normal(rng, 16, 16, 4).astype(dtype), np.stack([one] * 4)
    cotangent = np.broadcast_to(np.reshape([1024, 1, -1024, 0], (4, 1, 1, 1, 1)), (4, 2, 2, 2, 4)).astype(dtype)

    def gradient(features, shapes, cotangent):
        return jax.vjp(lambda features: op(features, shapes), features)[1](cotangent)[0]

    got, _ = compiled_for(place, gradient, [features, shapes, cotangent], [P(), P("b"), P("b")])
    assert got.dtype == dtype
    assert_close(got, gradient(features.astype(np.float32), shapes[:1], np.ones((1, 2, 2, 2, 4), np.float32)), 2**-7)


@pytest.mark.parametrize("place", PLACES)
def test_a_large_shared_map_is_not_copied_for_each_item(rng, place):
    args = [np.zeros((256, 256, 16), np.float32), rois_of(rng, 64)]
    placed = jax.device_put(args, [NamedSharding(mesh_of(), spec) for spec in (P(), P("b"))])
    memory = place(with_gradients(pool), placed).lower(*placed).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 6 * args[0].nbytes


_THROUGH_THE_CACHE = """
import collections, json, sys
import jax, numpy as np, jax_ops as jo

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", sys.argv[2] == "True")
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))

rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "d"), jax.P("d"))
x = jax.device_put(np.full((4, 2), 6, np.float32), rows)
calls = [(op, y) for y in (np.full((4, 2), 3, np.float32), np.float32(3)) for op in (jo.add, jo.multiply, jo.divide)]
calls += [(lambda x, y, way=way: jo.cast(x + y, int, rounding=way), 0.75) for way in ("nearest_even", "toward_zero")]
answers = [np.asarray(jax.jit(lambda x, y: op(x, y))(x, y)).item(-1) for op, y in calls * 2]
print(json.dumps({"answers": answers, **events}))
"""


@pytest.mark.parametrize("without_addresses", [False, True])
def test_the_persistent_cache_tells_calls_apart_and_serves_another_process(tmp_path, monkeypatch, without_addresses):
    monkeypatch.setenv("PYTHONPATH", str(Path(jo.__file__).parents[1]), prepend=":")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-c", _THROUGH_THE_CACHE, str(tmp_path), str(without_addresses)]
    first, second = (json.loads(subprocess.check_output(command, cwd=tmp_path)) for _ in range(2))
    assert first["answers"] == second["answers"] == [9, 18, 2, 9, 18, 2, 7, 6] * 2
    assert first["cache_misses"] == 8
    assert second["cache_hits"] == 16 and "cache_misses" not in second
