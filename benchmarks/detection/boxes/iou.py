"""`box_iou`: its forms in plain JAX, its contest and its rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, dimensions, has_torch, jax_call, relative_error, tensor, torch_call, torchvision
from benchmarks.rows import Benchmark, Row, Small, job


def shared_and_total_area(a: Array, b: Array) -> tuple[Array, Array]:
    """The coordinates are on the first axis, which XLA fuses better than a last axis of 4."""
    width = jnp.maximum(jnp.minimum(a[2], b[2]) - jnp.maximum(a[0], b[0]), 0)
    height = jnp.maximum(jnp.minimum(a[3], b[3]) - jnp.maximum(a[1], b[1]), 0)
    return width * height, (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])


def iou(a: Array, b: Array) -> Array:
    """Of boxes `[4, ...]` that broadcast together."""
    shared, total = shared_and_total_area(a, b)
    return shared / (total - shared)


def box_iou(a: Array, b: Array) -> Array:
    a, b = lax.optimization_barrier((a.T, b.T))
    return iou(a[:, :, None], b[:, None])


def box_iou_by_corners(a: Array, b: Array) -> Array:
    a, b = a[:, None], b[None]
    sides = jnp.maximum(jnp.minimum(a[..., 2:], b[..., 2:]) - jnp.maximum(a[..., :2], b[..., :2]), 0)
    shared = sides.prod(-1)
    return shared / ((a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared)


def contest(peers: bool, n: int, m: int) -> Contest:
    a, b = np.split(workloads.detections(1, n + m)[0][0], [n])
    calls = {"jax": [jax_call(form, a, b, tolerance=1e-5) for form in (box_iou, box_iou_by_corners)]} if peers else {}
    if peers and has_torch():
        run = partial(torchvision.ops.box_iou, tensor(a), tensor(b))
        calls["torch"] = [torch_call(run, lambda iou: iou.cpu().numpy(), 1e-5)]
    return Contest(jax_call(jo.box_iou, a, b), calls, relative_error, f"{dimensions(n, m)} boxes")


def gradient_contest(peers: bool, n: int, m: int) -> Contest:
    a, b = np.split(workloads.detections(1, n + m)[0][0], [n])
    cotangent = jax.random.normal(jax.random.key(0), (n, m))

    def call(form: Any) -> Any:
        return jax_call(lambda a, b, weights: jax.vjp(form, a, b)[1](weights), a, b, cotangent, tolerance=1e-4)

    calls = {"jax": [*map(call, (box_iou, box_iou_by_corners))]} if peers else {}
    return Contest(call(jo.box_iou), calls, relative_error, f"{dimensions(n, m)} boxes")


BENCHMARK = Benchmark(
    place=20,
    rows={
        "uses": [
            Row("iou", "", job(contest, 8000, 8000), title="`box_iou`"),
            Row("iou-grad", "for both sets", job(gradient_contest, 8000, 8000), title="`box_iou`, gradients"),
        ],
        "others": [
            Row("iou-narrow", "`box_iou`", job(contest, 200_000, 50)),
            Row("iou-narrow-grad", "`box_iou`, gradients", job(gradient_contest, 200_000, 50)),
        ],
    },
    checks=[Small(contest, n=30, m=20), Small(gradient_contest, n=30, m=20, with_torch=False)],
)
