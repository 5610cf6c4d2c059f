"""`generate_proposals`: its form in plain JAX, its contest and its rows."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, by_device, has_torch, tensor, torch_call
from benchmarks.detection.heads.shared import (
    best_of_levels,
    form_options,
    head_contest,
    head_levels,
    hostile_scores,
    suppress_candidates,
    usual_variants,
)
from benchmarks.detection.heads.top_k import Select, level_by_level, top_k_of_each
from benchmarks.detection.nms.nms import Suppress, nms_by_rounds
from benchmarks.rows import Benchmark, Small, job, target, tenfold, variant


def proposals(
    deltas: list[Array],
    logits: list[Array],
    anchors: list[Array],
    image_size: tuple[int, int],
    *,
    nms: Suppress,
    select: Select,
) -> list[Array]:
    """With the level as the label, one suppression serves all levels and can stop when the result is full."""
    boxes, best, _, levels = best_of_levels(deltas, logits, anchors, image_size, 2000, select)
    return suppress_candidates(boxes, best, levels, -jnp.inf, 0.7, 1000, nms)


def forms() -> list[dict[str, Any]]:
    """The options of `proposals` that can be the fastest on this device."""
    return by_device(
        gpu=[form_options(top_k_of_each, (8, 8), nms_by_rounds, tile=1024)],
        cpu=[form_options(level_by_level, (64, 64), nms_by_rounds, tile=tile, sweeps=1) for tile in (128, 512)],
    )


def contest(
    peers: bool, values: str = "trained", *, batch: int = 8, dtype: Any = np.float32, odd: bool = False, **options: Any
) -> Contest:
    deltas, logits, anchors = arrays = head_levels(batch, 1, values, dtype, odd)
    by_torch = None
    if peers and has_torch():
        from torchvision.models.detection.rpn import RegionProposalNetwork

        before, after = ({"training": k, "testing": k} for k in (2000, 1000))
        model = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, before, after, 0.7)
        all_deltas, all_logits = (tensor(np.concatenate(x, 1)) for x in (deltas, logits))
        count, all_anchors = len(all_logits), tensor(np.concatenate(anchors))

        def by_torch() -> Any:
            boxes = model.box_coder.decode(all_deltas.view(-1, 4), [all_anchors] * count).view(count, -1, 4)
            return model.filter_proposals(boxes, all_logits, [workloads.IMAGE_SIZE] * count, list(map(len, anchors)))[1]

    plain = [partial(proposals, image_size=workloads.IMAGE_SIZE, **form) for form in forms() if peers]
    found = head_contest(
        partial(jo.generate_proposals, image_size=workloads.IMAGE_SIZE, **options), arrays, logits, plain, None
    )
    if by_torch is not None:  # it returns probabilities
        found.peers["torch"] = [torch_call(by_torch, lambda kept: [x.logit().cpu().numpy() for x in kept], 0.03)]
    return found


BENCHMARK = Benchmark(
    place=50,
    rows={
        "targets": [target("proposals", "`generate_proposals`", "5 levels, 1,000 out", job(contest), 9, aim=150)],
        "hostile": hostile_scores("proposals", contest),
        "head-variants": [
            *usual_variants("proposals", contest),
            variant("proposals", "proposals-odd", "odd levels", contest, odd=True),
        ],
        "tenfold": [tenfold("proposals", "80 images", contest, batch=80)],
    },
    checks=[Small(contest, batch=2)],
)
