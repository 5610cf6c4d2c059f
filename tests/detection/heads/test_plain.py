"""A few calls that take the head ops' plain forms down every branch. `make test-xla` runs all the other tests too."""

from functools import partial

import numpy as np
import pytest

import jax_ops as jo
from tests.detection.heads import inputs as heads
from tests.detection.heads.inputs import PATTERNS, crowd, name_of, patterned, pyramid
from tests.inputs import assert_same, f32, spoil

pytestmark = pytest.mark.usefixtures("device", "implementation")


@pytest.mark.parametrize(
    "options",
    [
        {"best_class_only": True, "background_class": 0, "class_agnostic": True},
        {"pre_nms_top_k_per_class": 1500, "pre_nms_top_k": 4100, "from_logits": True, "pixel_offset": True},
    ],
    ids=name_of,
)
def test_multiclass_in_several_waves(rng, options):
    boxes = crowd(rng, 2, 5001, 3) if "from_logits" in options else crowd(rng, 2, 5001)
    for pattern, iou_threshold, eta in [("random", 0.6, 1.0), ("ties", 0.95, 0.8), ("equal", 0.6, 1.0)]:
        images = {"boxes": boxes, "scores": patterned(rng, pattern, 2, 5001, 3), "valid": rng.random((2, 5001)) < 0.9}
        got = heads.check(jo.multiclass_nms, images, iou_threshold=iou_threshold, eta=eta, max_output=31, **options)
        assert (got.count < 31).all()


def test_top_k_by_chunks_of_chunks(rng):
    """Nothing is suppressed, so the result shows each level's whole top k."""
    options = {"score_threshold": None, "pre_nms_top_k": 100, "max_output": 227, "iou_threshold": np.inf}
    for pattern in PATTERNS:
        images, anchors = pyramid(rng, 1, [7001, 3, 50], 9, pattern=pattern)
        heads.check(jo.retinanet_detection_output, images, anchors=anchors, **options)


def test_retinanet_with_every_option(rng):
    for _ in range(10):
        images, anchors = pyramid(rng, 2, [25, 0, 9], 3, types=("float16", "bfloat16", "float32"))
        images |= {"image_scale": f32(rng.uniform(0.5, 2, 2)), "score_threshold": f32(rng.uniform(0, 0.6, (2, 3)))}
        options = {"weights": (0.1, -0.3, 0.05, 0.07), "max_log_scale": 0.5, "from_logits": True, "pixel_offset": True}
        options |= heads.any_suppression(rng)
        heads.check(jo.retinanet_detection_output, images, anchors=[spoil(rng, a, 0.02) for a in anchors], **options)


def test_proposals_in_several_waves(rng):
    images, anchors = pyramid(rng, 1, [4001, 0, 301], pattern="ties", boxes=crowd)
    check = partial(heads.check, jo.generate_proposals, images, anchors=anchors, pre_nms_top_k=None, max_output=31)
    assert 0 < check(iou_threshold=0.5, min_size=1.0).count[0] < 31
    assert 0 < check(iou_threshold=1.0, min_size=111.0).count[0] < 31


def test_float64_has_the_bits_of_the_kernel(rng, x64):
    """The scores are float32 subnormals, which must keep their order as they are widened."""
    images, anchors = pyramid(rng, 2, [300], 3, pattern="around-zero", types=("float32", "float64", "float64"))
    run = partial(jo.retinanet_detection_output, **images, anchors=anchors, score_threshold=0.5, from_logits=True)
    with jo.options(implementation="kernel"):
        expected = run()
    assert expected.count.all()
    assert_same(run(), expected)
