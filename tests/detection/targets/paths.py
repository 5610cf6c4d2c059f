"""The sanitizers' calls for `match_boxes` and `rpn_target_assign`, which share the matching kernel."""

import itertools

import jax
import numpy as np

import jax_ops as jo
from tests.inputs import anchor_grid, ground_truth, spoil, turned, unaligned


def matching(rng, chosen):
    # No anchors, no ground truth, one tile of each, several of each, and many images.
    sizes = [(2, 0, 3), (2, 70, 0), (2, 31, 33), (2, 4099, 70), (1, 600, 1100), (150, 40, 2)]
    for dtype, (batch, n, objects) in itertools.product(chosen("float32", "float64"), sizes):
        anchors = anchor_grid(n)
        gt_boxes = spoil(rng, ground_truth(rng, anchors, batch, objects), 0.03).astype(dtype)
        shuffled = spoil(rng, np.stack([rng.permutation(anchors) for _ in range(batch)]), 0.01)
        gt_valid, is_crowd = rng.random((batch, objects)) < 0.8, rng.random((batch, objects)) < 0.2
        options = {"valid": rng.random((batch, n)) < 0.8, "gt_valid": gt_valid, "keep_best": False}
        found = [jo.match_boxes(anchors, gt_boxes), jo.match_boxes(shuffled, gt_boxes, **options)]
        with np.errstate(all="ignore"):
            found.append(jo.match_boxes(turned(rng, shuffled), turned(rng, gt_boxes), gt_valid=gt_valid, rotated=True))
        options = {"gt_valid": gt_valid, "is_crowd": is_crowd, "straddle_threshold": 0.0, "pixel_offset": True}
        found += [
            jo.rpn_target_assign(anchors, gt_boxes, (400, 400), key=None, num_samples=16),
            jo.rpn_target_assign(shuffled, gt_boxes, (300, 400), key=jax.random.key(0), **options),
        ]
        yield (dtype, batch, n, objects), found
    yield "every pair overlaps", jo.match_boxes(*(np.tile([0.0, 0, 9, 9], (n, 1)) for n in (1100, 300)))
    buffer, view = unaligned(anchor_grid(330_001))
    run = jax.jit(lambda x: jo.rpn_target_assign(view(x), view(x)[::110_000], (400, 400), key=jax.random.key(0)))
    yield "unaligned, and more runs than warps", run(buffer)
