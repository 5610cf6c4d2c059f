"""`retinanet_detection_output`: its form in plain JAX, its contest and its rows."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, by_device, has_torch, tensor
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
from benchmarks.detection.nms.nms import Suppress, nms_by_loop, nms_by_rounds
from benchmarks.rows import Benchmark, Small, job, target, tenfold, variant


def retinanet(
    deltas: list[Array],
    logits: list[Array],
    anchors: list[Array],
    image_size: tuple[int, int],
    *,
    nms: Suppress,
    select: Select,
) -> list[Array]:
    boxes, best, classes, _ = best_of_levels(deltas, logits, anchors, image_size, 1000, select)
    return suppress_candidates(boxes, jax.nn.sigmoid(best.astype(jnp.float32)), classes, 0.05, 0.5, 100, nms)


def forms() -> list[dict[str, Any]]:
    """The options of `retinanet` that can be the fastest on this device."""
    return by_device(
        gpu=[form_options(top_k_of_each, (256, 16), nms_by_loop, unroll=20)],
        cpu=[form_options(level_by_level, (64, 64), nms_by_rounds, tile=128, sweeps=1)],
    )


def contest(
    peers: bool, values: str = "trained", *, batch: int = 8, dtype: Any = np.float32, odd: bool = False, **options: Any
) -> Contest:
    deltas, logits, anchors = arrays = head_levels(batch, workloads.CLASSES, values, dtype, odd)
    by_torch = None
    if peers and has_torch():
        from torchvision.models.detection import RetinaNet, _utils

        settings = {"score_thresh": 0.05, "topk_candidates": 1000, "nms_thresh": 0.5, "detections_per_img": 100}
        model = SimpleNamespace(box_coder=_utils.BoxCoder((1.0, 1.0, 1.0, 1.0)), **settings)
        outputs = {"cls_logits": list(map(tensor, logits)), "bbox_regression": list(map(tensor, deltas))}
        per_image = [list(map(tensor, anchors))] * len(deltas[0]), [workloads.IMAGE_SIZE] * len(deltas[0])
        by_torch = lambda: [[x["scores"]] for x in RetinaNet.postprocess_detections(model, outputs, *per_image)]  # noqa: E731
    ours = partial(jo.retinanet_detection_output, image_size=workloads.IMAGE_SIZE, from_logits=True, **options)
    plain = [partial(retinanet, image_size=workloads.IMAGE_SIZE, **form) for form in forms() if peers]
    return head_contest(ours, arrays, logits, plain, by_torch)


BENCHMARK = Benchmark(
    place=40,
    rows={
        "targets": [target("retinanet", "`retinanet_detection_output`", "5 levels, 100 out", job(contest), 7, aim=200)],
        "hostile": hostile_scores("retinanet", contest),
        "head-variants": [
            *usual_variants("retinanet", contest),
            variant("retinanet", "retinanet-half", "float16", contest, dtype="float16"),
            variant(
                "retinanet", "retinanet-16-untrained", "bfloat16, untrained", contest, "untrained", dtype="bfloat16"
            ),
            variant("retinanet", "retinanet-odd", "odd levels, 79 classes", contest, odd=True),
            variant("retinanet", "retinanet-all", "`pre_nms_top_k=None`", contest, pre_nms_top_k=None),
        ],
        "tenfold": [tenfold("retinanet", "80 images", contest, batch=80)],
    },
    checks=[Small(contest, batch=2)],
)
