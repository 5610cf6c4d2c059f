"""The inputs and the rows that `match_boxes` and `rpn_target_assign` share. A contest's `scene` picks the boxes:

- "objects": ground truths of many sizes, scattered over the image.
- "same": every ground truth is the same box.
- "cover": each ground truth covers the whole image, so it overlaps every anchor.
- "shuffled": as "objects", but neighbours in the list of anchors are far apart in the image.
- "positive": each anchor is a copy of some ground truth, and so one of its best matches.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.contest import Contest, batch_of, dimensions
from benchmarks.rows import Row, hostile, job, variant


def scene_boxes(
    levels: list[np.ndarray], scene: str, batch: int, count: int, dtype: Any, odd: bool
) -> list[np.ndarray]:
    """Anchors `[A, 4]` and ground truths `[batch, count, 4]`."""
    rng, anchors = np.random.default_rng(0), np.concatenate(levels)
    truths = np.stack([workloads.objects(rng, count - odd) for _ in range(batch_of(batch))])
    if odd:
        anchors = anchors[: len(anchors) // 2 * 2 - 1]
    if scene == "same":
        truths[:] = 500, 300, 740, 520
    elif scene == "cover":
        truths[:] = (0, 0, *workloads.IMAGE_SIZE[::-1]) + rng.uniform(0, 4, truths.shape) * (-1, -1, 1, 1)
    elif scene == "shuffled":
        anchors = anchors[rng.permutation(len(anchors))]
    elif scene == "positive":
        truths[:] = truths[0]
        anchors = np.resize(truths[0], anchors.shape)
    return [anchors.astype(dtype), truths.astype(dtype)]


def scene_size(anchors: Any, truths: Any) -> str:
    return f"{dimensions(len(truths), len(anchors))} anchors, {truths.shape[1]:,} ground truths"


def hostile_scenes(like: str, contest: Callable[..., Contest]) -> list[Row]:
    return [
        hostile(f"{like}-same", "50 copies of one ground truth", job(contest, "same")),
        hostile(f"{like}-cover", "each ground truth covers the image", job(contest, "cover")),
        hostile(f"{like}-shuffled", "anchors in random order", job(contest, "shuffled")),
        hostile(f"{like}-positive", "every anchor is a copy of a ground truth", job(contest, "positive")),
    ]


def usual_variants(like: str, contest: Callable[..., Contest]) -> list[Row]:
    return [
        variant(like, f"{like}-one", "batch 1", contest, batch=1),
        variant(
            like, f"{like}-odd", "an odd number of anchors, unaligned, 49 boxes", contest, odd=True, unaligned=True
        ),
        variant(like, f"{like}-none", "no ground truth", contest, count=0),
        replace(variant(like, f"{like}-many", "2,000 ground truths", contest, count=2000), pairs=2000 / 50),
        variant(like, f"{like}-16", "bfloat16", contest, dtype="bfloat16"),
        variant(like, f"{like}-64", "float64", contest, dtype="float64"),
    ]
