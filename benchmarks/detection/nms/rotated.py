"""`nms` of rotated boxes: its contest and its rows. The forms in plain JAX are those of upright boxes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, dimensions, has_torch, jax_call, on_gpu, over_images, tensor, torch, torch_call
from benchmarks.detection.boxes.rotated import torch_all_pairs, torch_near_pairs
from benchmarks.detection.nms.nms import forms_for, nms_by_matrix, share_of_other_boxes
from benchmarks.rows import Benchmark, Small, hostile, job, target, tenfold, variant

THRESHOLD = 0.5


def _torch_nms(iou: Callable[..., Any], boxes: Any, scores: Any, size: int) -> Any:
    """Iterates "kept unless a kept box beats it" to its fixed point."""
    order = scores.argsort(descending=True, stable=True)
    beaten_by = (iou(boxes[order], boxes[order]) > THRESHOLD).tril(-1).to(torch.half if on_gpu() else torch.float)
    kept = torch.ones_like(beaten_by[0])
    while True:
        for _ in range(4):
            before, kept = kept, (beaten_by @ kept == 0).to(kept.dtype)
        if torch.equal(kept, before):
            return order[kept > 0][:size]


def contest(peers: bool, n: int = 5000, size: int = 1000, *, piled: bool = False, dtype: Any = np.float32) -> Contest:
    boxes, scores = (x.astype(dtype) for x in workloads.rotated_detections(1, n))
    if piled:
        boxes[..., :2] = 500
    calls = {}
    if peers:
        forms = [partial(form, threshold=THRESHOLD, size=size) for form in forms_for(n, size, on_lattice=False)]
        forms += [partial(nms_by_matrix, threshold=THRESHOLD, size=size)] * on_gpu()
        calls["jax"] = [jax_call(over_images(form), boxes, scores, None, tolerance=0.005) for form in forms]
    if peers and has_torch():
        measures = torch_near_pairs, torch.compile(torch_all_pairs, dynamic=False, fullgraph=True)
        runs = [partial(_torch_nms, iou, tensor(boxes[0]), tensor(scores[0]), size) for iou in measures]
        calls["torch"] = [torch_call(run, lambda kept: [kept.cpu().numpy()], 0.005) for run in runs]
    ours = jax_call(partial(jo.nms, iou_threshold=THRESHOLD, max_output=size, rotated=True), boxes, scores)
    return Contest(ours, calls, share_of_other_boxes, f"{dimensions(n)} boxes")


BENCHMARK = Benchmark(
    place=112,
    rows={
        "targets": [target("rotated-nms", "`nms`, rotated", "IoU 0.5, 1,000 out", job(contest), 3.5, aim=70)],
        "hostile": [hostile("rotated-nms-piled", "all boxes have one centre", job(contest, piled=True))],
        "detection-variants": [variant("rotated-nms", "rotated-nms-64", "float64", contest, dtype="float64")],
        "tenfold": [tenfold("rotated-nms", "50,000 boxes, 1,000 out", contest, 50_000)],
    },
    checks=[Small(contest, n=100, size=30)],
)
