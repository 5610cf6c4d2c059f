"""`box_iou` of rotated boxes: its forms in plain JAX and torch, its contest and its rows.

Both libraries take one formula, with `xp` for `jax.numpy` or `torch`. It has no sort and no branch, so it fuses.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, dimensions, has_torch, jax_call, relative_error, tensor, torch, torch_forms
from benchmarks.rows import Benchmark, Small, hostile, job, target, tenfold, variant


def planes(xp: Any, boxes: Any) -> Any:
    """`[6, N]`: the centres, the half sides, and the cosines and sines."""
    x, y, width, height, angle = boxes.T
    return xp.stack([x, y, width / 2, height / 2, xp.cos(angle), xp.sin(angle)])


def iou(xp: Any, a: Sequence[Any], b: Sequence[Any]) -> Any:
    """Of `planes` that broadcast. In the frame of `a`, it integrates along the outline of `b`, clamped into `a`."""
    w, h, dx, dy = a[2], a[3], b[0] - a[0], b[1] - a[1]
    x, y = dx * a[4] + dy * a[5], dy * a[4] - dx * a[5]
    cos, sin = a[4] * b[4] + a[5] * b[5], a[4] * b[5] - a[5] * b[4]
    tan, cot = (top / xp.where(abs(bottom) < 1e-18, 1e-18, bottom) for top, bottom in ((sin, cos), (cos, sin)))
    signs = (-1, -1), (1, -1), (1, 1), (-1, 1)
    corners = [(x + i * b[2] * cos - j * b[3] * sin, y + i * b[2] * sin + j * b[3] * cos) for i, j in signs]

    def clamp(value: Any, low: Any, high: Any) -> Any:
        return xp.minimum(xp.maximum(value, low), high)

    twice = 0
    for k, ((px, py), (qx, qy)) in enumerate(zip(corners, corners[1:] + corners[:1], strict=True)):
        run, rise = (-tan, -cot) if k % 2 else (cot, tan)
        y0, y1, low, high = clamp(py, -h, h), clamp(qy, -h, h), xp.minimum(px, qx), xp.maximum(px, qx)
        x0, x1 = clamp(px + (y0 - py) * run, low, high), clamp(qx + (y1 - qy) * run, low, high)
        c0, c1 = clamp(x0, -w, w), clamp(x1, -w, w)
        twice = twice + (y1 - y0) * (c0 + c1) + (c1 - c0) * rise * (x0 - c0 + x1 - c1)
    shared = xp.clip(twice / 2, 0, None)
    return shared / (4 * (w * h + b[2] * b[3]) - shared)


def box_iou(a: Array, b: Array) -> Array:
    a, b = lax.optimization_barrier((planes(jnp, a), planes(jnp, b)))
    return iou(jnp, a[:, :, None], b[:, None])


def torch_all_pairs(a: Any, b: Any) -> Any:
    return iou(torch, planes(torch, a)[:, :, None], planes(torch, b)[:, None])


def torch_near_pairs(a: Any, b: Any) -> Any:
    """Measures only the pairs whose circles meet."""
    reach = (a[:, 2:4].norm(dim=1)[:, None] + b[:, 2:4].norm(dim=1)) / 2
    i, j = ((a[:, None, 0] - b[:, 0]) ** 2 + (a[:, None, 1] - b[:, 1]) ** 2 < reach**2).nonzero(as_tuple=True)
    return torch.zeros_like(reach).index_put_((i, j), iou(torch, planes(torch, a)[:, i], planes(torch, b)[:, j]))


def contest(peers: bool, n: int = 200_000, m: int = 50, *, piled: bool = False, dtype: Any = np.float32) -> Contest:
    """RetinaNet's last `n` anchors, or more by repeating them, against ground truths at any angle."""
    rng, anchors = np.random.default_rng(0), np.concatenate(workloads.anchor_levels(retinanet=True))
    a = workloads.turned(np.resize(anchors[-n:], (n, 4)), np.zeros(n)).astype(dtype)
    b = workloads.turned(workloads.objects(rng, m), rng.uniform(-np.pi / 2, np.pi / 2, m)).astype(dtype)
    if piled:
        a[:, :2] = b[:, :2] = 500
    calls = {"jax": [jax_call(box_iou, a, b, tolerance=1e-4)]} if peers else {}
    if peers and has_torch():
        options = {"answer": lambda found: found[0].cpu().numpy(), "tolerance": 1e-4}
        calls["torch"] = torch_forms(torch_near_pairs, tensor(a), tensor(b), compiled=False, **options)
        calls["torch"] += torch_forms(torch_all_pairs, tensor(a), tensor(b), eager=False, **options)
    ours = jax_call(lambda a, b: jo.box_iou(a, b, rotated=True), a, b)
    return Contest(ours, calls, relative_error, f"{dimensions(n, m)} boxes")


BENCHMARK = Benchmark(
    place=111,
    rows={
        "targets": [target("rotated-iou", "`box_iou`, rotated", "", job(contest), 1.7, aim=50)],
        "hostile": [hostile("rotated-iou-piled", "every pair overlaps", job(contest, piled=True))],
        "detection-variants": [
            variant("rotated-iou", "rotated-iou-square", "3,163 x 3,163 boxes", contest, 3163, 3163),
            variant("rotated-iou", "rotated-iou-64", "float64", contest, dtype="float64"),
        ],
        "tenfold": [tenfold("rotated-iou", "2,000,000 x 50 boxes", contest, 2_000_000)],
    },
    checks=[Small(contest, n=30, m=20)],
)
