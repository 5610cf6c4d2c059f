"""`crop_masks`: its forms in plain JAX and torch, its contest and its rows."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import (
    Contest,
    batch_of,
    by_device,
    dimensions,
    has_torch,
    jax_call,
    relative_error,
    tensor,
    torch,
    torch_call,
    torchvision,
)
from benchmarks.detection.masks.shared import ellipses, scaled_to
from benchmarks.rows import Benchmark, Small, hostile, job, target, tenfold, variant

BINS = 28


def _weights(low: Array, high: Array, size: int) -> Array:
    """`[R, BINS, size]`, for rois inside the image. At most four of a bin's adaptive samples touch a pixel."""
    width = (high - low)[:, None, None] / BINS
    count, pixels = jnp.ceil(width), jnp.arange(size)
    step = width / count
    first = low[:, None, None] - 0.5 + jnp.arange(BINS)[:, None] * width + step / 2
    nearest = jnp.maximum(jnp.floor((pixels - 1 - first) / step) + 1, 0)
    samples = [nearest + k for k in range(4)]
    tents = [jnp.maximum(1 - abs(jnp.clip(first + k * step, 0, size - 1) - pixels), 0) * (k < count) for k in samples]
    return sum(tents) / count


def crop_by_products(dtype: Any, masks: Array, rois: Array, matched: Array) -> Array:
    down, across = (_weights(rois[:, k], rois[:, k + 2], masks.shape[2 - k]).astype(dtype) for k in (1, 0))
    return jnp.matmul(down @ masks[matched].astype(dtype), across.mT, preferred_element_type=jnp.float32)


def crop_by_roi_align(masks: Any, rois: Any, matched: Any) -> Any:
    listed = torch.cat([matched[:, None].float(), rois], 1)
    return torchvision.ops.roi_align(masks[:, None].float(), listed, BINS, aligned=True)[:, 0]


def contest(
    peers: bool,
    batch: int = 8,
    truths: int = 50,
    count: int = 128,
    image: tuple[int, int] = workloads.IMAGE_SIZE,
    unaligned: bool = False,
    whole: bool = False,
) -> Contest:
    """The images' masks are in one list. With `whole`, every roi covers its image."""
    rng, batch, corner = np.random.default_rng(0), batch_of(batch), np.float32(image[::-1] * 2)
    objects = scaled_to(image, workloads.objects(rng, batch * truths), workloads.IMAGE_SIZE)
    matched = np.int32(rng.integers(truths, size=(batch, count)) + truths * np.arange(batch)[:, None]).ravel()
    exact = objects[matched]
    rois = np.clip(exact + rng.normal(0, 0.08, exact.shape) * np.tile(exact[:, 2:] - exact[:, :2], 2), 0, corner)
    rois = np.float32(np.broadcast_to(corner * [0, 0, 1, 1], rois.shape) if whole else rois)
    args = ellipses(objects, image), rois, matched

    calls = {}
    if peers:
        products = partial(crop_by_products, by_device(gpu=jnp.float16, cpu=jnp.float32))
        calls["jax"] = [jax_call(products, *args, tolerance=5e-3)]
    if peers and has_torch():
        calls["torch"] = [torch_call(partial(crop_by_roi_align, *map(tensor, args)), lambda x: x.cpu().numpy(), 1e-3)]

    under = np.zeros(len(objects))
    np.maximum.at(under, matched, (rois[:, 2:] - rois[:, :2]).prod(1))
    return Contest(
        jax_call(partial(jo.crop_masks, output_size=BINS), *args, unaligned=unaligned),
        calls,
        relative_error,
        f"{dimensions(batch, count)} rois from masks of {dimensions(*image)}",
        unread_bytes=args[0].nbytes - int(under.sum()),
    )


BENCHMARK = Benchmark(
    place=91,
    rows={
        "targets": [target("mask-targets", "`crop_masks`", "to 28 x 28, adaptive sampling", job(contest), 15, 60)],
        "hostile": [hostile("mask-targets-whole", "every roi covers the image", job(contest, whole=True))],
        "training-variants": [
            variant("mask-targets", "mask-targets-one", "batch 1", contest, batch=1),
            variant(
                "mask-targets", "mask-targets-odd", "odd sizes, unaligned", contest, image=(799, 1333), unaligned=True
            ),
        ],
        "tenfold": [tenfold("mask-targets", "80 images", contest, batch=80)],
    },
    checks=[Small(contest, batch=1, truths=3, count=5, image=(200, 336))],
)
