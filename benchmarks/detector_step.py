"""Times a training step of the Faster R-CNN example at COCO's sizes, with jax_ops and with plain JAX in its place.

The network is the example's shallow one, freshly initialised, with 5 levels, 3 anchors a cell, 1,000 proposals and
512 sampled regions an image, and 80 classes. Both steps run the same layers, losses and update.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import over_images
from benchmarks.detection.heads import proposals
from benchmarks.detection.targets import match, rpn_targets, sample
from benchmarks.sampling.bilinear import in_float32
from benchmarks.sampling.roi_align import multiscale
from examples.faster_rcnn.model import Detector
from examples.faster_rcnn.scenes import Scenes
from examples.faster_rcnn.step import LOSSES, initial_state, train_step

MAX_OBJECTS = 100
SCHEDULE = 90_000  # steps; it only sets the learning rate


class PlainOps:
    """The peers, mapped over a batch, under the signatures that the step calls."""

    @staticmethod
    def rpn_target_assign(anchors: Any, gt_boxes: Array, image_size: Any, *, key: Array, gt_valid: Array) -> Any:
        keys = jax.random.split(key, len(gt_boxes))
        return jax.vmap(partial(rpn_targets.rpn_target_assign, jnp.concatenate(anchors)))(gt_boxes, keys, gt_valid)

    @staticmethod
    def generate_proposals(deltas: Any, scores: Any, anchors: Any, image_size: Any, **limits: int) -> Any:
        if limits != {"pre_nms_top_k": 2000, "max_output": 1000}:
            raise ValueError(f"the plain proposals keep 1,000 of 2,000 a level, got {limits}")
        propose = partial(proposals.proposals, anchors=anchors, image_size=image_size, **proposals.forms()[0])
        boxes, levels, _ = over_images(propose)(*jax.lax.stop_gradient((deltas, scores)))
        return SimpleNamespace(boxes=boxes, valid=levels >= 0)

    @staticmethod
    def match_boxes(boxes: Array, gt_boxes: Array, *, valid: Array, gt_valid: Array, **options: Any) -> Any:
        return jax.vmap(partial(match.match_boxes, **options))(boxes, gt_boxes, valid, gt_valid)

    @staticmethod
    def sample_matches(matches: Any, *, key: Array, **options: Any) -> Any:
        keys = jax.random.split(key, len(matches.status))
        return jax.vmap(partial(sample.sample_matches, **options))(matches, keys)

    @staticmethod
    def multiscale_roi_align(
        features: Any, rois: Array, bins: int, *, spatial_scales: Any, sampling_ratio: int, **options: Any
    ) -> Array:
        pool = partial(
            multiscale.multiscale_roi_align, bins=bins, scales=spatial_scales, ratio=sampling_ratio, **options
        )
        forward = over_images(partial(pool, pyramid=multiscale.selected_level))
        backward = over_images(in_float32(partial(pool, pyramid=multiscale.joined_levels)))

        # The fastest form of the values is not the one with the fastest gradient. The rois are constants here.
        def pull_back(inputs: tuple[Any, Array], cotangent: Array) -> tuple[Any, None]:
            return jax.vjp(backward, *inputs)[1](cotangent)[0], None

        both = jax.custom_vjp(forward)
        both.defvjp(lambda *inputs: (forward(*inputs), inputs), pull_back)
        return both(features, rois)


def coco_detector(width: int, dtype: str) -> Detector:
    anchors = {"strides": (4, 8, 16, 32, 64), "anchor_sizes": (8,), "anchor_ratios": (0.5, 1, 2)}
    return Detector(width, workloads.CLASSES, **anchors, canonical_size=224, proposals=1000, regions=512, dtype=dtype)


def coco_scenes(batch: int) -> Scenes:
    """Images of noise, each with 1 to `MAX_OBJECTS` objects."""
    rng = np.random.default_rng(0)
    images = rng.random((batch, workloads.HEIGHT, workloads.WIDTH, 3), np.float32)
    valid = np.arange(MAX_OBJECTS) <= rng.integers(MAX_OBJECTS, size=(batch, 1))
    boxes = np.stack([workloads.objects(rng, MAX_OBJECTS) for _ in range(batch)]) * valid[..., None]
    labels = np.where(valid, rng.integers(workloads.CLASSES, size=valid.shape, dtype=np.int32), -1)
    return jax.device_put(Scenes(images, boxes, labels))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detector_step", description=__doc__)
    add = partial(parser.add_argument, help="default: %(default)s")
    add("--batch", type=int, default=8)
    add("--width", type=int, default=256)
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    add("--repeats", type=int, default=20)
    args = parser.parse_args()
    if min(args.batch, args.width, args.repeats) < 1 or args.width % 8:
        parser.error("--batch, --width and --repeats must be at least 1, and --width a multiple of 8")

    model, scenes = coco_detector(args.width, args.dtype), coco_scenes(args.batch)
    state = initial_state(model, SCHEDULE, jax.random.key(0))
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}. The median of {args.repeats} steps.")
    print(f"{args.batch} images of {workloads.HEIGHT} x {workloads.WIDTH}, {args.width} channels of {args.dtype}.")
    print(f"Losses are {', '.join(LOSSES)}. They differ a little, as each version draws its own samples.\n")
    print("| Ops | Step, ms | Scratch, GB | Losses |\n| --- | ---: | ---: | --- |", flush=True)
    with ThreadPoolExecutor() as pool:
        compiling = [
            pool.submit(train_step.lower(model, SCHEDULE, state, scenes, ops).compile) for ops in (jo, PlainOps)
        ]
    for name, compiled in zip(("jax_ops", "plain JAX"), compiling, strict=True):
        step = compiled.result()
        losses = ", ".join(f"{loss:.3f}" for loss in np.asarray(step(state, scenes)[1]))
        seconds = []
        for _ in range(args.repeats):
            start = time.perf_counter()
            jax.block_until_ready(step(state, scenes))
            seconds.append(time.perf_counter() - start)
        scratch = step.memory_analysis().temp_size_in_bytes
        print(f"| {name} | {statistics.median(seconds) * 1e3:.1f} | {scratch / 1e9:.2f} | {losses} |", flush=True)


if __name__ == "__main__":
    main()
