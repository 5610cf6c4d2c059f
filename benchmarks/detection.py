"""Each detection op set against its peers. The arguments vary the work; `rows.py` names the variations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from benchmarks import peers_jax, workloads
from benchmarks.harness import Call, Contest, batch_of, has_torch, jax_call, tensor, torch, torch_call, torchvision


def _relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def _share_of_other_boxes(got: np.ndarray, expected: np.ndarray) -> float:
    """Peers fuse multiply-adds or shift boxes by label, which can tip a pair that sits on the threshold."""
    others = sum(len(np.setxor1d(a[a >= 0], b[b >= 0])) for a, b in zip(got, expected, strict=True))
    return others / (expected >= 0).sum()


def nms(
    peers: bool,
    n: int,
    threshold: float = 0.5,
    max_output: int | None = None,
    *,
    batch: int = 1,
    lists: int = 1,
    labelled: bool = False,
    dtype: Any = np.float32,
    unaligned: bool = False,
    equal_scores: bool = False,
    pitch: float | None = None,
    eta: float = 1.0,
) -> Contest:
    """Each of the `batch` images has `lists` independent lists of `n` boxes."""
    boxes, scores, labels = workloads.detections(batch_of(batch) * lists, n)
    if equal_scores:
        scores = np.ones_like(scores)
    if pitch is not None:
        boxes = np.broadcast_to(workloads.lattice(n, pitch), boxes.shape)
    arrays = boxes.astype(dtype), scores.astype(dtype), labels if labelled else None
    size = max_output or n

    def ours(boxes: Any, scores: Any, labels: Any) -> Any:
        return jo.nms(boxes, scores, threshold, max_output=max_output, labels=labels, eta=eta)

    calls: dict[str, list[Call]] = {}
    if peers and eta == 1:
        forms = [peers_jax.nms_by_loop] + [peers_jax.nms_by_matrix] * (n <= 20_000)  # 47 GB at 100,000 boxes
        calls["jax"] = []
        for form in forms:
            one = partial(form, threshold=threshold, size=size)
            # A vmap of one would only slow the peer's loops down.
            alone = lambda *arrays, one=one: one(*jax.tree.map(lambda x: x[0], arrays))[None]  # noqa: E731
            calls["jax"].append(jax_call(jax.vmap(one) if len(boxes) > 1 else alone, *arrays, tolerance=0.002))
    if calls and has_torch():
        images = list(zip(tensor(boxes), tensor(scores), tensor(labels), strict=True))
        shifted = [(b + 4096 * c[:, None] * labelled, s) for b, s, c in images]
        runs = [lambda: [torchvision.ops.nms(*image, threshold)[:size] for image in shifted]]
        runs += [lambda: [torchvision.ops.batched_nms(*image, threshold)[:size] for image in images]] * labelled
        calls["torch"] = [
            torch_call(run, lambda kept: [k.cpu().numpy() for k in kept], 0.02 * labelled + 0.002) for run in runs
        ]
    return Contest(jax_call(ours, *arrays, unaligned=unaligned), calls, _share_of_other_boxes)


def roi_align(
    peers: bool,
    gradient: str | None = None,
    *,
    batch: int = 8,
    count: int = 512,
    stride: int = workloads.STRIDE,
    channels: int = 256,
    bins: int = 7,
    ratio: int = 2,
    dtype: Any = np.float32,
    layout: str = "NHWC",
    indexed: bool = False,
    unaligned: bool = False,
    one_spot: tuple[float, ...] | None = None,
) -> Contest:
    """`gradient` is None, "features" or "rois"."""
    batch, scale = batch_of(batch), 1 / stride
    rois = workloads.detections(batch, count, per_object=8)[0]
    if one_spot:
        rois[:] = one_spot
    rng = np.random.default_rng(1)

    def noise(*shape: int) -> jax.Array:
        shape = (*shape, channels) if layout == "NHWC" else (*shape[:-2], channels, *shape[-2:])
        tile = rng.standard_normal(1_000_003, np.float32)  # a prime length, so no two pictures are alike
        return jnp.asarray(np.resize(tile.astype(dtype), shape))

    features = noise(batch, workloads.HEIGHT // stride, workloads.WIDTH // stride)
    cotangent = noise(batch, count, bins, bins) if gradient else None

    def ours(features: Any, rois: Any) -> Any:
        pool = partial(jo.roi_align, output_size=bins, spatial_scale=scale, sampling_ratio=ratio, layout=layout)
        if not indexed:
            return pool(features, rois)
        pooled = pool(features, rois.reshape(-1, 4), image_index=np.arange(batch).repeat(count))
        return pooled.reshape(batch, count, *pooled.shape[1:])

    def work(pool: Callable[..., Any]) -> tuple[Any, ...]:
        if gradient is None:
            return pool, features, rois
        which = ("features", "rois").index(gradient)
        return lambda g, *inputs: jax.vjp(pool, *inputs)[1](g)[which], cotangent, features, rois

    calls = {}
    narrow = np.dtype(dtype).itemsize == 2
    if peers and ratio > 0:
        plain = jax.vmap(partial(peers_jax.roi_align, bins=bins, scale=scale, ratio=ratio))
        # The peer sums a 16-bit gradient in 16 bits, and a sample right on a pixel has two slopes.
        calls["jax"] = [jax_call(*work(plain), tolerance=0.15 if narrow else 0.02 if gradient == "rois" else 1e-3)]
    if peers and has_torch() and gradient != "rois":
        calls["torch"] = [_torch_roi_align(features, rois, cotangent, bins, scale, ratio)]
    return Contest(jax_call(*work(ours), unaligned=unaligned), calls, _relative_error)


def _torch_roi_align(features: Any, rois: np.ndarray, cotangent: Any, bins: int, scale: float, ratio: int) -> Call:
    """In torch's own layout. It has no bfloat16, and in float16 even its coordinates are 16 bits."""
    dtype, tolerance = (torch.float16, 0.15) if features.dtype.itemsize == 2 else (torch.float32, 1e-3)
    x = tensor(features, dtype).permute(0, 3, 1, 2).contiguous().requires_grad_(cotangent is not None)
    image = np.arange(len(rois)).repeat(rois.shape[1])[:, None]
    indexed = tensor(np.hstack([image, rois.reshape(-1, 4)]), dtype)
    pool = partial(torchvision.ops.roi_align, x, indexed, bins, scale, ratio, aligned=True)

    def channels_last(result: Any) -> np.ndarray:
        return result.permute(0, 2, 3, 1).float().cpu().numpy()

    if cotangent is None:
        return torch_call(pool, lambda y: channels_last(y).reshape(*rois.shape[:2], bins, bins, -1), tolerance)
    y, g = pool(), tensor(cotangent, dtype).flatten(0, 1).permute(0, 3, 1, 2).contiguous()
    return torch_call(lambda: torch.autograd.grad(y, x, g, retain_graph=True)[0], channels_last, tolerance)


def box_iou(peers: bool, n: int, m: int) -> Contest:
    a, b = np.split(workloads.detections(1, n + m)[0][0], [n])
    calls = {"jax": [jax_call(peers_jax.box_iou, a, b, tolerance=1e-5)]} if peers else {}
    if peers and has_torch():
        run = partial(torchvision.ops.box_iou, tensor(a), tensor(b))
        calls["torch"] = [torch_call(run, lambda iou: iou.cpu().numpy(), 1e-5)]
    return Contest(jax_call(jo.box_iou, a, b), calls, _relative_error)
