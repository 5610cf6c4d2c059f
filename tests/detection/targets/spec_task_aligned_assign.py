import itertools

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.detection.inputs import BOXES
from tests.detection.targets.point_scenes import point_scene, stacked, turned_scene
from tests.inputs import spoil
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def assigning(rng, chosen):
    # No points, no truths, part of a run, more truths than points, and more runs than a block lists at once.
    sizes = [(2, 0, 3), (2, 70, 0), (3, 31, 5), (2, 100, 300), (1, 66_001, 2)]
    options = {"top_k": 40, "final_top_k": 35, "alpha": 0.3, "kind": "giou", "min_size": 30.0, "from_logits": True}
    for dtype, (batch, n, truths) in itertools.product(chosen("float16", "float32", "float64"), sizes):
        *floats, labels = (spoil(rng, x, 0.02) for x in stacked(point_scene(rng, n, truths) for _ in range(batch)))
        with np.errstate(over="ignore"):
            args = [*(x.astype(dtype) for x in floats), labels]
        calls = {}, options | {"gt_valid": rng.random((batch, truths)) < 0.8}
        yield (dtype, batch, n, truths), [jo.task_aligned_assign(*args, **x) for x in calls]
        rotated = [
            jo.task_aligned_assign(*turned_scene(rng, args), **x, rotated=True) for x in ({}, options | {"kind": "iou"})
        ]
        yield (dtype, batch, n, truths, "rotated"), rotated


def with_sizes(points, classes, truths):
    floats = (jnp.zeros(shape) for shape in ((points, classes), (points, 4), (points, 2), (truths, 4)))
    return jo.task_aligned_assign(*floats, jnp.zeros(truths, np.int32))


SPEC = OpSpec(
    "task_aligned_assign",
    cases=[
        Case(
            "trimmed",
            lambda *args: jo.task_aligned_assign(*args[:5], gt_valid=args[5], top_k=3, final_top_k=2),
            lambda rng, n: (*point_scene(rng, n, 4, sides=(60, 120)), rng.random(4) < 0.8),
            differentiable=False,
        ),
        Case(
            "rotated",
            lambda *args: jo.task_aligned_assign(*args, top_k=3, rotated=True),
            lambda rng, n: turned_scene(rng, point_scene(rng, n, 4, sides=(60, 120))),
            differentiable=False,
        ),
    ],
    paths=[assigning],
    large=[
        Large("images", jo.task_aligned_assign, lambda rng: stacked(point_scene(rng, 2001, 5, 81) for _ in range(7)))
    ],
    limits=[
        Limit("task_aligned_assign: the number of scores", 2**27, lambda n: with_sizes(n, 8, 1)),
        Limit("task_aligned_assign: the number of ground truths", 2**30, lambda n: with_sizes(1, 1, n)),
    ],
    whole_numbers=WholeNumbers(
        {
            "scores": [[1], [1], [1]],
            "boxes": BOXES,
            "points": [[2, 2], [4, 4], [25, 25]],
            "gt_boxes": BOXES[:1],
            "min_size": 0,
            "alpha": 1,
            "beta": 6,
        },
        counts={"top_k": 2, "final_top_k": 2},
        indices={"gt_labels": [0]},
    ),
)
