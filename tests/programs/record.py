"""Adds to `saved/` a program and its answers for each case with a kernel that has none yet.

Run `make record`, which uses the oldest supported JAX, whose programs every later one reads. These files stand for
those that users have stored, so they are never rewritten or deleted.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.gradients import with_gradients
from tests.inputs import clustered_boxes, conv_norm, normal
from tests.programs.format_1 import Layer, with_gradient
from tests.specs import CASES

FOLDER = Path(__file__).with_name("saved")


def plain(tree):
    """The leaves, in dtypes that NumPy can save."""
    leaves = (
        jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in jax.tree.leaves(tree)
    )
    return [np.asarray(x, np.float32 if "float" in x.dtype.name and x.dtype.itemsize <= 2 else None) for x in leaves]


def model():
    """Has all that the format can hold: weights, keys, a symbolic size, every kind of tree, and derivatives."""
    rng = np.random.default_rng(1)
    main, anchors, gain = conv_norm(rng, 1, 1, 2, 3), clustered_boxes(rng, 4), jnp.array([1, 2, 3], jnp.bfloat16)

    def run(inputs, key):
        x, boxes = inputs["x"], inputs["boxes"]
        unit = jo.resnet_unit(x, main, training=False)
        scores, matches = unit.y.mean(2) * gain, jo.match_boxes(anchors, boxes)
        return {
            "loss": (scores**3).sum(),
            "ours": (
                unit,
                matches,
                jo.nms(boxes, scores[..., 0], 0.5),
                jo.multiclass_nms(boxes, scores, 0.5, max_output=3),
                jo.sample_matches(matches, key=key, num_samples=2),
                jo.rpn_target_assign(anchors, boxes, (500, 500), key=key, num_samples=2),
                jo.roi_perspective_transform(x, jnp.broadcast_to(quad, (x.shape[0], 1, 4, 2)), (2, 2)),
            ),
            "others": [None, jax.random.fold_in(key, 1), jnp.linalg.slogdet(jnp.eye(2) * 2)],
        }

    quad = np.array([[0, 0], [1, 0], [1, 3], [0, 2]], np.float32)
    return run, ({"x": normal(rng, 2, 4, 2, 2), "boxes": np.stack([anchors, anchors + 3])}, jax.random.key(0))


# Has each kind of static field whose text does not depend on the version of Python.
STATIC = (2.0, "a", None, frozenset([1, 2]), np.dtype("int8"), functools.partial(jnp.clip, max=1), range(200))


def with_rules(layer, w):
    """Has what format 2 added: static fields, nested derivatives, and a rule that differentiating removes."""
    return with_gradient(lambda g: jnp.clip(g, -1, 1))(layer.x**3) * layer.scale[0] * with_gradient(jnp.negative)(w)


def quotient_and_double(x, y, z):
    return jo.divide(x, y), z * 2


def _symbolic(args):
    (b,) = jax.export.symbolic_shape("b")
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((b, *x.shape[1:]), x.dtype), args)


def add_missing():
    for case in CASES:
        path = FOLDER / f"{case.name}.jaxops"
        if case.kernels and not path.exists():
            args = case.batch(np.random.default_rng(0), 2, n=4)
            run = with_gradients(case.call)
            arrays = {f"in{i}": x for i, x in enumerate(args)} | {f"out{i}": x for i, x in enumerate(plain(run(*args)))}
            jo.export_program(run, *_symbolic(args), order=0).save(path)
            np.savez_compressed(path.with_suffix(".npz"), **arrays)
            print("Wrote", path)
    if not (path := FOLDER / "format-2.jaxops").exists():
        run, (inputs, key) = model()
        jo.export_program(run, _symbolic(inputs), key).save(path)
        print("Wrote", path)
    if not (path := FOLDER / "format-2-plain.jaxops").exists():
        with jo.options(implementation="xla"):
            jo.export_program(quotient_and_double, 1.0, 1.0, 1.0, platforms=["cpu", "cuda", "tpu"], order=1).save(path)
        print("Wrote", path)
    if not (path := FOLDER / "format-2-nested.jaxops").exists():
        jo.export_program(with_rules, Layer(jnp.ones(2), STATIC), 1.0).save(path)
        print("Wrote", path)
