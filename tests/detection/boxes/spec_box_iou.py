import itertools
from functools import partial

import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.detection.inputs import BOXES, large_sets, two_sets
from tests.gradients import with_gradients
from tests.inputs import clustered_boxes, rotated_clusters, spoil
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def paths(rng, chosen):
    for dtype, kind, (n, m) in itertools.product(chosen("float32", "float64"), ["iou", "ciou"], [(1100, 3), (35, 300)]):
        a, b = (spoil(rng, clustered_boxes(rng, 2, size)).astype(dtype) for size in (n, m))
        yield (dtype, kind, n, m), with_gradients(partial(jo.box_iou, kind=kind))(a, b)
    for dtype, (n, m) in itertools.product(chosen("float32", "float64"), [(600, 3), (35, 300)]):
        a, b = np.split(spoil(rng, rotated_clusters(rng, 2, n + m, per_object=200), 0.02).astype(dtype), [n], 1)
        yield (dtype, "rotated", n, m), jo.box_iou(a, b, rotated=True)


SPEC = OpSpec(
    "box_iou",
    cases=[
        Case("iou", jo.box_iou, lambda rng, n: two_sets(rng, n, 3)),
        Case("giou", lambda a, b: jo.box_iou(a, b, kind="giou"), lambda rng, n: two_sets(rng, 3, n)),
        Case("ioa", lambda a, b: jo.box_iou(a, b, kind="ioa"), lambda rng, n: two_sets(rng, n, 3)),
        Case(
            "rows",
            lambda a, b: jo.box_iou(a, b, kind="diou", all_pairs=False),
            lambda rng, n: two_sets(rng, n, n),
            kernels=0,
        ),
        Case("rotated", partial(jo.box_iou, rotated=True), lambda rng, n: np.split(rotated_clusters(rng, n + 3), [n])),
    ],
    paths=[paths],
    large=[
        Large("rows", jo.box_iou, lambda rng: np.split(clustered_boxes(rng, 4106), [7]), axes=(0, None)),
        Large("columns", jo.box_iou, lambda rng: np.split(clustered_boxes(rng, 9), [2]), axes=(None, 0), result_axes=1),
        Large("images", jo.box_iou, large_sets),
        Large("rotated", partial(jo.box_iou, rotated=True), lambda rng: np.split(rotated_clusters(rng, 7, 198), 2, 1)),
    ],
    limits=[
        Limit("box_iou: the number of boxes in a", 2**30, lambda n: jo.box_iou(jnp.zeros((n, 4)), jnp.zeros((1, 4)))),
        Limit("box_iou: the number of boxes in b", 2**30, lambda n: jo.box_iou(jnp.zeros((1, 4)), jnp.zeros((n, 4)))),
        Limit("box_iou: the number of elements", 2**20, lambda n: jo.box_iou(jnp.zeros((n, 4)), jnp.zeros((2**20, 4)))),
        Limit("box_iou: the batch size", 2**30, lambda n: jo.box_iou(jnp.zeros((n, 1, 4)), jnp.zeros((1, 4)))),
    ],
    whole_numbers=WholeNumbers({"a": BOXES, "b": BOXES}),
)
