"""`deform_conv`: its forms in plain JAX and torch, its contest and its rows. The kernel is 3 x 3, with a mask."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, batch_of, by_device, dimensions, has_torch, on_gpu, torch, torchvision
from benchmarks.rows import Benchmark, Row, Small, hostile, job, target, tenfold, variant
from benchmarks.sampling.points import shared
from benchmarks.sampling.points.shared import Blend, Calls, Taps, channels_first, channels_last


def _taps(xp: Any, offsets: Any, mask: Any) -> Taps:
    """Each is `[B, H, W, 9]`."""
    (batch, height, width, *_), count = mask.shape, shared.counter(xp, mask)
    y = count(height)[:, None, None] + count(9) // 3 - 1 + offsets[..., 0, :, 0]
    x = count(width)[:, None] + count(9) % 3 - 1 + offsets[..., 0, :, 1]
    taps = shared.corners(xp, x, y, height, width, count(batch)[:, None, None, None] * (height * width))
    return [(index, weight * mask[..., 0, :]) for index, weight in taps]


def convolve_by_columns(x: Any, offsets: Any, kernel: Any, mask: Any, blend: Blend, xp: Any = jnp) -> Any:
    """Samples every window, then multiplies."""
    taps = [(index[..., None], weight[..., None]) for index, weight in _taps(xp, offsets, mask)]
    columns = blend(x.reshape(-1, x.shape[-1]), taps)
    return columns.reshape(*x.shape[:3], -1) @ kernel.reshape(-1, kernel.shape[-1])


def convolve_by_projection(x: Array, offsets: Array, kernel: Array, mask: Array, blend: Blend) -> Array:
    """Multiplies every pixel by each of the kernel's taps, then samples."""
    table = x.reshape(-1, x.shape[-1]) @ jnp.moveaxis(kernel, 2, 0).reshape(x.shape[-1], -1)
    taps = [(index * 9 + jnp.arange(9), weight) for index, weight in _taps(jnp, offsets, mask)]
    return blend(table.reshape(-1, kernel.shape[-1]), taps)


def _torch_forms(calls: Calls) -> list[Any]:
    def native(x: Any, offsets: Any, kernel: Any, mask: Any) -> Any:
        return torchvision.ops.deform_conv2d(x, offsets, kernel, padding=1, mask=mask)

    def there(x: Any, offsets: Any, kernel: Any, mask: Any, *cotangent: Any) -> list[Any]:
        x, offsets, mask, *cotangent = (channels_first(each.flatten(3)) for each in (x, offsets, mask, *cotangent))
        return [each.contiguous() for each in (x, offsets, kernel.permute(3, 2, 0, 1), mask, *cotangent)]

    def back(*results: Any) -> list[Any]:
        return [x.permute(2, 3, 1, 0) if i == 2 else channels_last(x) for i, x in enumerate(results)]

    if on_gpu():
        torch.set_float32_matmul_precision("high")  # TF32, as JAX uses by default
    by_gather = partial(convolve_by_columns, blend=shared.gathered, xp=torch)
    return [*calls.in_torch(native, there=there, back=back, compiled=False), *calls.in_torch(by_gather, eager=False)]


def contest(
    peers: bool,
    gradient: bool = False,
    *,
    batch: int = 8,
    size: tuple[int, int] = (100, 168),
    channels: int = 128,
    offset_groups: int = 1,
    dtype: Any = np.float32,
    crowded: bool = False,
    unaligned: bool = False,
    compiled: bool = True,
) -> Contest:
    shape, taps = (batch_of(batch), *size, channels), (batch_of(batch), *size, offset_groups, 9)
    offsets = 1.5 * np.random.default_rng(0).standard_normal((*taps, 2), np.float32)
    if crowded:
        own = np.indices(size).transpose(1, 2, 0)[:, :, None, None] + np.indices((3, 3)).reshape(2, 9).T - 1
        offsets[:] = 2.4 - own
    x, mask = workloads.noise(shape, dtype), jax.nn.sigmoid(workloads.noise(taps, dtype, 1))
    kernel = workloads.noise((3, 3, channels, channels), dtype, 2, 1 / (3 * channels**0.5))
    cotangent = workloads.noise(shape, dtype, 3) if gradient else None
    calls, forms = Calls((x, shared.off_whole_pixels(offsets), kernel, mask), cotangent, 5e-3, compiled), {}
    if peers:
        projections = [shared.stacked] if gradient else [shared.by_tap, *by_device(gpu=[shared.stacked], cpu=[])]
        ways = [partial(convolve_by_columns, blend=blend) for blend in shared.blends(gradient)]
        ways += [partial(convolve_by_projection, blend=shared.holding(blend)) for blend in projections]
        forms = {"jax": [*map(calls.in_jax, ways)], "torch": _torch_forms(calls) if has_torch() else []}
    ours = calls.in_jax(lambda x, offsets, kernel, mask: jo.deform_conv(x, offsets, kernel, mask=mask), unaligned)
    return Contest(ours, forms, shared.distance, f"{dimensions(*shape)} {x.dtype}, 3 x 3, a mask")


def _variant(name: str, work: str, **options: Any) -> list[Row]:
    return [
        variant("deform-conv", f"deform-conv-{name}", work, contest, **options),
        variant("deform-conv-grad", f"deform-conv-{name}-grad", "its gradients", contest, True, **options),
    ]


BENCHMARK = Benchmark(
    rows={
        "targets": [
            target("deform-conv", "`deform_conv`", "", job(contest), 1, aim=250),
            target("deform-conv-grad", "`deform_conv`, gradients", "all four", job(contest, True), 1, aim=1200),
        ],
        "hostile": [hostile("deform-conv-crowded-grad", "all taps in one cell", job(contest, True, crowded=True))],
        "detection-variants": [
            *_variant("odd", "99 x 167 x 127, unaligned", size=(99, 167), channels=127, unaligned=True),
            *_variant("groups", "4 groups of offsets", offset_groups=4),
            *_variant("16", "bfloat16", dtype="bfloat16"),
            *_variant("one", "batch 1", batch=1),
        ],
        "tenfold": [
            tenfold("deform-conv", "80 images", contest, batch=80),
            tenfold("deform-conv-grad", "its gradients", contest, True, batch=80),
        ],
    },
    checks=[
        Small(contest, gradient=gradient, batch=2, size=(6, 7), channels=4, compiled=False)
        for gradient in (False, True)
    ],
)
