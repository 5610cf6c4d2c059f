"""Each op that post-processes a head, set against its peers. `values` picks the scores:

- "trained": few are high, and they cluster on objects.
- "untrained": all pass the threshold, and they barely differ.
- "equal": all pass and all tie.
- "rising": all pass, and each is above the one before it.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from benchmarks import peers_jax, workloads
from benchmarks.harness import Call, Contest, batch_of, has_torch, jax_call, tensor, torch, torch_call, torchvision

_IMAGE = workloads.HEIGHT, workloads.WIDTH


def _scores(trained: np.ndarray, values: str, dtype: Any) -> jax.Array:
    if values == "trained":
        return jnp.asarray(trained).astype(dtype)
    if values == "untrained":
        return (0.5 + 0.01 * jax.random.normal(jax.random.key(trained.size), trained.shape)).astype(dtype)
    ramp = jnp.linspace(0.5, 0.5 + 0.4 * (values == "rising"), trained[0].size).reshape(trained.shape[1:])
    return jnp.broadcast_to(ramp, trained.shape).astype(dtype)


def _share_of_other_scores(got: np.ndarray, expected: np.ndarray) -> float:
    """Compares the kept scores, not the boxes: peers break ties their own way."""
    others = 0
    for theirs, ours in zip(got, expected, strict=True):
        theirs, ours = theirs[theirs != 0], ours[ours != 0]
        others += (~np.isclose(ours[:, None], theirs, rtol=1e-5, atol=1e-5 * (ours.max() > 1)).any(1)).sum() + max(
            len(theirs) - len(ours), 0
        )
    return others / (expected != 0).sum()


def _contest(
    ours: Callable[..., Any],
    arrays: tuple[Any, ...],
    plain: Callable[..., Any] | None,
    by_torch: Callable[[], Any] | None,
    unaligned: bool = False,
) -> Contest:
    """`plain` takes one image of the first two arrays. The peers return the kept scores last."""
    calls: dict[str, list[Call]] = {}
    if plain is not None:
        batched = jax.vmap(plain, (0, 0, *[None] * (len(arrays) - 2)))
        calls["jax"] = [jax_call(batched, *arrays, tolerance=0.03, answer=lambda result: np.asarray(result[-1]))]
    if by_torch is not None:
        calls["torch"] = [torch_call(by_torch, lambda images: [x[-1].float().cpu().numpy() for x in images], 0.03)]
    call = jax_call(ours, *arrays, unaligned=unaligned, answer=lambda found: np.asarray(found.scores))
    return Contest(call, calls, _share_of_other_scores)


def multiclass(
    peers: bool,
    values: str = "trained",
    *,
    batch: int = 32,
    lists: int = 1,
    n: int = 8400,
    classes: int = workloads.CLASSES,
    dtype: Any = np.float32,
    unaligned: bool = False,
    one_spot: bool = False,
    max_output: int = 300,
    **options: Any,
) -> Contest:
    """Each of the `batch` images has `lists` independent tables."""
    boxes, table = workloads.class_table(batch_of(batch) * lists, n)
    scores = _scores(table[..., :classes], values, dtype)
    if one_spot:  # all but the box with the worst scores, so that no cap on the candidates gives the answer
        boxes[:, 1:], boxes[:, 0] = (100, 100, 200, 200), (0, 0, 50, 50)
        scores = scores.at[:, 0].multiply(0.5)

    def ours(scores: Any, boxes: Any) -> Any:
        return jo.multiclass_nms(boxes, scores, 0.7, score_threshold=0.001, max_output=max_output, **options)

    by_torch = None
    if peers and has_torch():
        images = list(zip(tensor(scores), tensor(boxes), strict=True))
        by_torch = lambda: [_torch_multiclass(*image, max_output, one_spot) for image in images]  # noqa: E731
    top_k = n * classes if one_spot else 8192
    plain = partial(peers_jax.multiclass_nms, top_k=top_k, size=max_output) if peers else None
    return _contest(ours, (scores, boxes), plain, by_torch, unaligned)


def _torch_multiclass(scores: Any, boxes: Any, size: int, uncapped: bool) -> Any:
    """As Ultralytics does it, with its cap of 30,000 candidates; or else class by class."""
    rows, labels = torch.where(scores > 0.001)
    passed = scores[rows, labels]
    if len(passed) > 30_000 and not uncapped:
        passed, best = passed.topk(30_000)
        rows, labels = rows[best], labels[best]
    boxes = boxes[rows]
    if uncapped:
        kept = torchvision.ops.batched_nms(boxes, passed, labels, 0.7)[:size]
    else:
        kept = torchvision.ops.nms(boxes + 4096 * labels[:, None], passed, 0.7)[:size]
    return boxes[kept], labels[kept], passed[kept]


def _levels(batch: int, classes: int, values: str, dtype: Any, odd: bool) -> tuple[list[Any], ...]:
    deltas, logits, anchors = workloads.anchored_head(batch_of(batch), classes)
    if odd:
        end = [len(level) // 2 * 2 - 1 for level in anchors]
        deltas, anchors = ([x[..., :n, :] for x, n in zip(kind, end, strict=True)] for kind in (deltas, anchors))
        logits = [x[:, :n, : max(classes - 1, 1)] for x, n in zip(logits, end, strict=True)]
    scores = [_scores(x if classes > 1 else x[..., 0], values, dtype) for x in logits]
    return [jnp.asarray(x).astype(dtype) for x in deltas], scores, anchors


def retinanet(
    peers: bool, values: str = "trained", *, batch: int = 8, dtype: Any = np.float32, odd: bool = False, **options: Any
) -> Contest:
    deltas, logits, anchors = arrays = _levels(batch, workloads.CLASSES, values, dtype, odd)
    by_torch = None
    if peers and has_torch():
        from torchvision.models.detection import RetinaNet, _utils

        settings = {"score_thresh": 0.05, "topk_candidates": 1000, "nms_thresh": 0.5, "detections_per_img": 100}
        model = SimpleNamespace(box_coder=_utils.BoxCoder((1.0, 1.0, 1.0, 1.0)), **settings)
        outputs = {"cls_logits": list(map(tensor, logits)), "bbox_regression": list(map(tensor, deltas))}
        per_image = [list(map(tensor, anchors))] * len(deltas[0]), [_IMAGE] * len(deltas[0])
        by_torch = lambda: [[x["scores"]] for x in RetinaNet.postprocess_detections(model, outputs, *per_image)]  # noqa: E731
    ours = partial(jo.retinanet_detection_output, image_size=_IMAGE, from_logits=True, **options)
    return _contest(ours, arrays, partial(peers_jax.retinanet, image_size=_IMAGE) if peers else None, by_torch)


def proposals(
    peers: bool, values: str = "trained", *, batch: int = 8, dtype: Any = np.float32, odd: bool = False, **options: Any
) -> Contest:
    deltas, logits, anchors = arrays = _levels(batch, 1, values, dtype, odd)
    by_torch = None
    if peers and has_torch():
        from torchvision.models.detection.rpn import RegionProposalNetwork

        before, after = ({"training": k, "testing": k} for k in (2000, 1000))
        model = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, before, after, 0.7)
        all_deltas, all_logits = (tensor(np.concatenate(x, 1)) for x in (deltas, logits))
        count, all_anchors = len(all_logits), tensor(np.concatenate(anchors))

        def by_torch() -> Any:
            boxes = model.box_coder.decode(all_deltas.view(-1, 4), [all_anchors] * count).view(count, -1, 4)
            return model.filter_proposals(boxes, all_logits, [_IMAGE] * count, list(map(len, anchors)))[1]

    plain = partial(peers_jax.proposals, image_size=_IMAGE) if peers else None
    contest = _contest(partial(jo.generate_proposals, image_size=_IMAGE, **options), arrays, plain, None)
    if by_torch is not None:  # it returns probabilities
        contest.peers["torch"] = [torch_call(by_torch, lambda kept: [x.logit().cpu().numpy() for x in kept], 0.03)]
    return contest
