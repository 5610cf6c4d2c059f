"""The result types, under JAX's own export and in checkpoints."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jax_ops as jo
from jax_ops.core.results import RESULT_CLASSES
from tests.inputs import assert_close, assert_same, clustered_boxes, conv_norm, normal


@pytest.fixture
def every_type(rng):
    def filled(cls):
        return cls(*(jnp.asarray(normal(rng, 2)) for _ in dataclasses.fields(cls)))

    nested = jo.UnitOutput(jnp.ones(2), jax.device_put(conv_norm(rng, 1, 1, 2, 3)), None)
    return {"nested": nested} | {name: filled(cls) for name, cls in RESULT_CLASSES.items()}


def test_every_public_dataclass_is_a_result_class():
    classes = {name for name in jo.__all__ if inspect.isclass(getattr(jo, name))}
    assert classes - RESULT_CLASSES.keys() == {"Program", "View"}


def test_jax_export_takes_and_returns_them(every_type):
    exported = jax.export.export(jax.jit(lambda tree: tree))(every_type)
    assert_same(jax.export.deserialize(exported.serialize()).call(every_type), every_type)


def test_jax_export_holds_ops_with_their_gradients(device, rng, implementation):
    @jax.jit
    def crop(image, boxes):
        kept = jo.nms(boxes, boxes[:, 0], 0.5, max_output=3)
        return jo.roi_align(image, jo.take_valid(boxes, kept.indices) / 100, 2), kept

    def run(function):
        return function(*args), jax.grad(lambda *args: (function(*args)[0] ** 2).sum(), (0, 1))(*args)

    args, checks = (normal(rng, 5, 5, 2), clustered_boxes(rng, 9)), jo.export_checks()
    export = jax.export.export(crop, platforms=("cpu", "cuda"), disabled_checks=checks * (implementation == "kernel"))
    assert_close(run(jax.export.deserialize(export(*args).serialize(vjp_order=1)).call), run(crop))


def test_flax_saves_and_restores_them(every_type):
    jo.register_with_flax()
    jo.register_with_flax()
    data = serialization.to_bytes(every_type)
    assert_same(serialization.from_bytes(jax.tree.map(jnp.zeros_like, every_type), data), every_type)
    assert set(serialization.msgpack_restore(data)["nested"]["main"]) == {"kernel", "scale", "bias", "mean", "var"}
    with pytest.raises(ValueError, match="keys do not match"):
        serialization.from_bytes(every_type["Selection"], serialization.to_bytes(every_type["ConvNorm"]))


def test_orbax_saves_and_restores_them(every_type, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", every_type)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", jax.tree.map(np.zeros_like, every_type))
    assert_same(restored, every_type)
