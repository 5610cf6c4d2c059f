"""Calls that jax_ops and torchvision should answer alike, with the gradients that torchvision has."""

from functools import partial
from types import SimpleNamespace

import jax

import jax_ops as jo
from tests.inputs import clustered_boxes, f32
from tests.peers import scenes
from tests.peers.peer import Case
from tests.peers.scenes import IMAGE_SIZES, WEIGHTS, fields, levels

_SHAPES = [tuple(size) for size in IMAGE_SIZES.astype(int).tolist()]


def _kept(*args, **options):
    selection = jo.nms(*args, **options)
    return selection.indices[: selection.count]


def _padded(length, *parts):
    """Parts that are each a list over images, stacked and padded as our results are; then the counts."""
    import torch

    def pad(x):
        return torch.cat([x, x.new_full((length - len(x), *x.shape[1:]), 0 if x.is_floating_point() else -1)])

    return *(torch.stack([pad(x) for x in part]) for part in parts), torch.tensor([len(x) for x in parts[0]])


def _roi_align(sampling_ratio, aligned):
    options = {"output_size": (2, 3), "spatial_scale": 0.25, "sampling_ratio": sampling_ratio, "aligned": aligned}
    return Case(
        scenes.map_and_rois,
        lambda x, rois: jo.roi_align(x, rois[:, 1:], image_index=rois[:, 0].astype(int), layout="NCHW", **options),
        lambda tv, x, rois: tv.ops.roi_align(x, rois, **options),
        differentiated=1,  # torchvision has no gradient for the rois
    )


def _box_iou(kind, name):
    return Case(scenes.two_sets, partial(jo.box_iou, kind=kind), lambda tv, a, b: getattr(tv.ops, name)(a, b), 2)


def _loss(kind, name):
    return Case(
        scenes.two_sets,
        lambda a, b: 1 - jo.box_iou(a, b, kind=kind, all_pairs=False),
        lambda tv, a, b: getattr(tv.ops, f"{name}_loss")(a, b),
        differentiated=2,
    )


def _convert(source, target):
    return Case(
        lambda rng, n: [clustered_boxes(rng, n)],
        lambda boxes: jo.convert_boxes(boxes, source, target),
        lambda tv, boxes: tv.ops.box_convert(boxes, source, target),
        differentiated=1,
    )


def _coder(tv, *args):
    return tv.models.detection._utils.BoxCoder(*args)


def _decode(*clamp):
    options = {"max_log_scale": clamp[0]} if clamp else {}
    return Case(
        lambda rng, n: (scenes.deltas(rng, 2 * n, weights=WEIGHTS), clustered_boxes(rng, 2 * n)),
        lambda deltas, anchors: jo.decode_boxes(deltas, anchors, weights=WEIGHTS, **options),
        lambda tv, deltas, anchors: _coder(tv, WEIGHTS, *clamp).decode_single(deltas, anchors),
        differentiated=2,
    )


def _anchors(sizes, ratios):
    def make(rng, n):
        feature_size = rng.integers(1, min(n, 30) // 2 + 2, 2)
        return feature_size, feature_size * rng.integers(4, 33, 2) + rng.integers(feature_size)

    def ours(feature_size, image_size):
        stride = image_size // feature_size
        return jo.generate_anchors(tuple(feature_size.tolist()), tuple(stride.tolist()), sizes, ratios)

    def theirs(tv, feature_size, image_size):
        import torch

        images = tv.models.detection.image_list.ImageList(torch.empty(1, 0, *image_size), [image_size])
        generator = tv.models.detection.anchor_utils.AnchorGenerator((sizes,), (ratios,))
        return generator(images, [torch.empty(1, 0, *feature_size)])[0]

    return Case(make, ours, theirs)


def _retinanet(threshold, top_k, iou, max_output, weights=(1.0, 1.0, 1.0, 1.0)):
    def make(rng, n):
        deltas, scores, anchors = scenes.head(rng, 7 * -(-n // 2), 3, weights=weights)
        return deltas, f32(10 * scores - 7), anchors

    def ours(deltas, logits, anchors):
        found = jo.retinanet_detection_output(
            levels(deltas, 1),
            levels(logits, 1),
            levels(anchors, 0),
            IMAGE_SIZES,
            score_threshold=threshold,
            pre_nms_top_k=top_k,
            iou_threshold=iou,
            max_output=max_output,
            weights=weights,
            from_logits=True,
        )
        return fields(found, "boxes scores labels count")

    def theirs(tv, deltas, logits, anchors):
        model = SimpleNamespace(
            score_thresh=threshold,
            topk_candidates=top_k,
            nms_thresh=iou,
            detections_per_img=max_output,
            box_coder=_coder(tv, weights),
        )
        outputs = {"cls_logits": levels(logits, 1), "bbox_regression": levels(deltas, 1)}
        found = tv.models.detection.RetinaNet.postprocess_detections(model, outputs, [levels(anchors, 0)] * 2, _SHAPES)
        return _padded(max_output, *([image[name] for image in found] for name in ("boxes", "scores", "labels")))

    return Case(make, ours, theirs, differentiated=2)


def _proposals(top_k, iou, max_output, min_size=1e-3):
    def make(rng, n):
        deltas, scores, anchors = scenes.head(rng, 7 * -(-n // 2))
        return deltas, f32(8 * scores - 4), anchors

    def ours(deltas, logits, anchors):
        found = jo.generate_proposals(
            levels(deltas, 1),
            levels(jax.nn.sigmoid(logits), 1),
            levels(anchors, 0),
            IMAGE_SIZES,
            pre_nms_top_k=top_k,
            iou_threshold=iou,
            max_output=max_output,
            min_size=min_size,
        )
        return fields(found, "boxes scores count")

    def theirs(tv, deltas, logits, anchors):
        limits = {"training": top_k}, {"training": max_output}
        rpn = tv.models.detection.rpn.RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, *limits, iou)
        rpn.min_size = min_size
        boxes = rpn.box_coder.decode(deltas.reshape(-1, 4), [anchors] * 2).reshape(deltas.shape)
        return _padded(max_output, *rpn.filter_proposals(boxes, logits, _SHAPES, scenes.level_lengths(len(anchors))))

    return Case(make, ours, theirs)


_NAMES = {"giou": "generalized_box_iou", "diou": "distance_box_iou", "ciou": "complete_box_iou"}
CASES = {
    "nms": Case(scenes.labelled_boxes, lambda b, s, _: _kept(b, s, 0.5), lambda tv, b, s, _: tv.ops.nms(b, s, 0.5)),
    "nms-labels": Case(
        scenes.labelled_boxes,
        lambda b, s, labels: _kept(b, s, 0.5, labels=labels),
        lambda tv, b, s, labels: tv.ops.boxes._batched_nms_vanilla(b, s, labels, 0.5),
    ),
    **{f"roi_align-{ratio}-{aligned}": _roi_align(ratio, aligned) for ratio in (-1, 2) for aligned in (False, True)},
    **{f"box_iou-{kind}": _box_iou(kind, name) for kind, name in ({"iou": "box_iou"} | _NAMES).items()},
    **{f"loss-{kind}": _loss(kind, name) for kind, name in _NAMES.items()},
    **{f"convert-{a}-{b}": _convert(a, b) for a, b in [("xyxy", "cxcywh"), ("cxcywh", "xywh"), ("xywh", "xyxy")]},
    "encode": Case(
        scenes.two_sets,
        lambda boxes, anchors: jo.encode_boxes(boxes, anchors, weights=WEIGHTS),
        lambda tv, boxes, anchors: _coder(tv, WEIGHTS).encode_single(boxes, anchors),
        differentiated=2,
    ),
    "decode": _decode(),
    "decode-clamp": _decode(0.05),
    "clip": Case(
        lambda rng, n: [clustered_boxes(rng, n, per_object=1) - 100],
        lambda boxes: jo.clip_boxes(boxes, (150, 220)),
        lambda tv, boxes: tv.ops.clip_boxes_to_image(boxes, (150, 220)),
        differentiated=1,
    ),
    "anchors": _anchors((32, 40, 50), (0.5, 1.0, 2.0)),
    "anchors-halves": _anchors((5, 7, 25.4), (1.0, 4.0, 0.3)),  # half-sides that end in .5 round to even
    "retinanet": _retinanet(threshold=0.05, top_k=1000, iou=0.5, max_output=100),
    "retinanet-tight": _retinanet(threshold=0.3, top_k=3, iou=0.3, max_output=7, weights=WEIGHTS),
    "proposals": _proposals(top_k=2000, iou=0.7, max_output=1000),
    "proposals-tight": _proposals(top_k=7, iou=0.4, max_output=8, min_size=12.0),
}
