"""`paste_masks` and `assemble_masks`: their forms in plain JAX and torch, their contests and their rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks import workloads
from benchmarks.contest import Contest, batch_of, by_device, dimensions, has_torch, jax_call, tensor, torch, torch_call
from benchmarks.detection.masks.shared import arange, scaled_to, share_that_differs
from benchmarks.rows import Benchmark, Row, Small, hostile, job, target, tenfold, variant

Size = tuple[int, int]

_COMPARED = 16  # masks, of a result that is too large to compare whole
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-3


def _positions(xp: Any, boxes: Any, image: Size, cells: int) -> list[Any]:
    """Where each row and each column of the image falls on each mask."""
    return [
        (arange(xp, pixels) + 0.5 - boxes[:, k, None]) / (boxes[:, k + 2] - boxes[:, k])[:, None] * cells - 0.5
        for k, pixels in zip((1, 0), image, strict=True)
    ]


def paste_in_two_passes(masks: Array, boxes: Array, image: Size) -> Array:
    cells = masks.shape[-1]
    rows, columns = (
        [
            (jnp.clip(i, 0, cells - 1).astype(jnp.int32), (1 - abs(x - i)) * ((i >= 0) & (i < cells)))
            for i in (jnp.floor(x), jnp.floor(x) + 1)
        ]
        for x in _positions(jnp, boxes, image, cells)
    )
    wide = sum(jax.vmap(partial(jnp.take, axis=1, mode="clip"))(masks, j) * w[:, None] for j, w in columns)
    wide, rows = lax.optimization_barrier((wide, rows))
    each = jnp.arange(len(masks))[:, None]
    return sum(wide.at[each, i].get(mode="promise_in_bounds") * w[..., None] for i, w in rows) >= 0.5


def paste_by_products(xp: Any, narrow: Any, masks: Any, boxes: Any, image: Size) -> Any:
    cells = masks.shape[-1]
    down, across = (
        narrow(xp.clip(1 - abs(x[..., None] - arange(xp, cells)), 0, None)) for x in _positions(xp, boxes, image, cells)
    )
    return down @ (narrow(masks) @ across.mT) >= 0.5


def paste_by_grid_sample(masks: Any, boxes: Any, image: Size) -> Any:
    """As detectron2 pastes on a GPU: in chunks, because the grid takes 8 bytes a pixel."""
    pasted = torch.empty((len(masks), *image), dtype=torch.bool, device=masks.device)
    y, x = (2 * position for position in _positions(torch, boxes, image, 1))
    for chunk in (slice(first, first + 100) for first in range(0, len(masks), 100)):
        grid = torch.stack(torch.broadcast_tensors(x[chunk, None], y[chunk, :, None]), -1)
        pasted[chunk] = torch.nn.functional.grid_sample(masks[chunk, None], grid, align_corners=False)[:, 0] >= 0.5
    return pasted


def _inside(xp: Any, boxes: Any, image: Size) -> Any:
    y, x = arange(xp, image[0])[:, None] + 0.5, arange(xp, image[1]) + 0.5
    x1, y1, x2, y2 = (boxes[..., k, None, None] for k in range(4))
    return ((y >= y1) & (y < y2)) & ((x >= x1) & (x < x2))


def assemble_by_resize(prototypes: Array, coefficients: Array, boxes: Array, image: Size) -> Array:
    logits = jnp.einsum("bhwp,bnp->bnhw", prototypes, coefficients)
    resized = jax.image.resize(logits, (*logits.shape[:2], *image), "linear", precision=lax.Precision.DEFAULT)
    return (resized > 0) & _inside(jnp, boxes, image)


def assemble_in_two_passes(prototypes: Array, coefficients: Array, boxes: Array, image: Size) -> Array:
    def resize(values: Array, axis: int) -> Array:
        cells, pixels = values.shape[axis], image[axis]
        position = np.clip((np.arange(pixels) + 0.5) * cells / pixels - 0.5, 0, cells - 1)
        first, second = (jnp.take(values, position.astype(np.int32) + i, axis, mode="clip") for i in (0, 1))
        return first + (second - first) * np.float32(position % 1).reshape(-1, *[1] * (-1 - axis))

    wide = lax.optimization_barrier(resize(jnp.einsum("bhwp,bnp->bnhw", prototypes, coefficients), -1))
    return (resize(wide, -2) > 0) & _inside(jnp, boxes, image)


def assemble_by_interpolate(prototypes: Any, coefficients: Any, boxes: Any, image: Size) -> Any:
    """The prototypes have their channels first."""
    logits = (coefficients @ prototypes.flatten(2)).unflatten(2, prototypes.shape[2:])
    return (torch.nn.functional.interpolate(logits, image, mode="bilinear") > 0) & _inside(torch, boxes, image)


def _first_masks(masks: Any) -> np.ndarray:
    first = masks.reshape(-1, *masks.shape[-2:])[:_COMPARED]
    return np.asarray(first if isinstance(first, Array) else first.cpu())


def _boxes(rng: np.random.Generator, count: int, image: Size, whole: bool) -> np.ndarray:
    if whole:
        return np.tile(np.float32([0, 0, *image[::-1]]), (count, 1))
    return scaled_to(image, workloads.objects(rng, count), workloads.IMAGE_SIZE)


def pasting(
    peers: bool,
    batch: int = 8,
    count: int = 100,
    image: Size = workloads.IMAGE_SIZE,
    dtype: str = "float32",
    whole: bool = False,
) -> Contest:
    """With `whole`, every box covers the image."""
    rng, count, side = np.random.default_rng(0), batch_of(batch) * count, np.linspace(-1, 1, 28)
    boxes = _boxes(rng, count, image, whole)
    logits = 8 * (0.8 - side[:, None] ** 2 - side**2) + rng.standard_normal((count, 28, 28))
    masks = (1 / (1 + np.exp(-logits))).astype(jnp.dtype(dtype))

    def call(form: Any, tolerance: float = _TOLERANCE) -> Any:
        return jax_call(lambda *args: form(*args, image), masks, boxes, tolerance=tolerance, answer=_first_masks)

    calls = {}
    if peers:
        half = by_device(gpu=True, cpu=False)
        products = partial(paste_by_products, jnp, lambda x: x.astype(jnp.float16) if half else x)
        calls["jax"] = [call(paste_in_two_passes), call(products, _HALF_TOLERANCE)]
    if peers and has_torch():
        products = partial(paste_by_products, torch, lambda x: x.half() if half else x)
        calls["torch"] = [
            torch_call(partial(form, tensor(masks), tensor(boxes), image), _first_masks, tolerance)
            for form, tolerance in ((paste_by_grid_sample, _TOLERANCE), (products, _HALF_TOLERANCE))
        ]
    return Contest(call(jo.paste_masks), calls, share_that_differs, f"{count:,} masks into {dimensions(*image)}")


def assembling(peers: bool, batch: int = 8, count: int = 100, side: int = 640) -> Contest:
    rng, batch, image = np.random.default_rng(0), batch_of(batch), (side, side)
    prototypes = rng.standard_normal((batch, side // 4, side // 4, 32), np.float32)
    rest = (
        rng.standard_normal((batch, count, 32), np.float32),
        _boxes(rng, batch * count, image, False).reshape(batch, -1, 4),
    )

    def call(form: Any) -> Any:
        return jax_call(
            lambda *args: form(*args, image), prototypes, *rest, tolerance=_HALF_TOLERANCE, answer=_first_masks
        )

    calls = {"jax": [call(assemble_by_resize), call(assemble_in_two_passes)]} if peers else {}
    if peers and has_torch():
        run = partial(
            assemble_by_interpolate, tensor(prototypes.transpose(0, 3, 1, 2).copy()), *map(tensor, rest), image
        )
        calls["torch"] = [torch_call(run, _first_masks, _TOLERANCE)]
    size = f"{dimensions(batch, count)} masks into {dimensions(*image)}"
    return Contest(call(jo.assemble_masks), calls, share_that_differs, size)


BENCHMARK = Benchmark(
    place=90,
    rows={
        "targets": [target("paste", "`paste_masks`", "from 28 x 28", job(pasting), 2.1, 300)],
        "uses": [Row("assemble", "32 prototypes", job(assembling), speedup=1, cpu_speedup=2, title="`assemble_masks`")],
        "hostile": [hostile("paste-whole", "every box covers the image", job(pasting, whole=True))],
        "head-variants": [
            variant("paste", "paste-one", "batch 1", pasting, batch=1),
            variant("paste", "paste-odd", "odd sizes", pasting, image=(799, 1333)),
            variant("paste", "paste-16", "bfloat16", pasting, dtype="bfloat16"),
        ],
        "tenfold": [tenfold("paste", "8,000 masks", pasting, batch=80)],
    },
    checks=[Small(pasting, batch=1, count=6, image=(200, 336)), Small(assembling, batch=1, count=6, side=96)],
)
