"""`row_conv`: its forms in plain JAX, its contest and its rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks.contest import Contest, batch_of, by_device, dimensions, has_torch, torch, torch_call
from benchmarks.layers.shared import in_jax, middle_samples, random_arrays, worst_error
from benchmarks.rows import Benchmark, Row, Small, job, streaming_target, tenfold, variant


def row_conv_by_shifts(x: Array, kernel: Array) -> Array:
    padded = jnp.pad(x, ((0, 0), (0, len(kernel) - 1), (0, 0)))
    return sum(padded[:, k : k + x.shape[1]] * kernel[k] for k in range(len(kernel)))


def _phases(x: Array, block: int, steps: range) -> list[Array]:
    """With time cut into blocks, the given steps from the start of each block. Steps beyond the ends are 0."""
    blocks = jnp.pad(x, ((0, 0), (0, -x.shape[1] % block), (0, 0))).reshape(len(x), -1, block, x.shape[2])
    count, before = blocks.shape[1], -(steps[0] // block)
    padded = jnp.pad(blocks, ((0, 0), (before, steps[-1] // block), (0, 0), (0, 0)))
    return [padded[:, before + t // block : before + t // block + count, t % block] for t in steps]


def row_conv_by_blocks(x: Array, kernel: Array, block: int = 8, first: int = 0) -> Array:
    """The steps of a block are separate results of one fusion, so they share their loads. A second pass joins them.

    The first tap meets the step that is `first` ahead.
    """
    rows = _phases(x, block, range(first, first + block + len(kernel) - 1))
    sums = [sum(rows[t + k] * kernel[k] for k in range(len(kernel))) for t in range(block)]
    return jnp.stack(lax.optimization_barrier(sums), 2).reshape(len(x), -1, x.shape[2])[:, : x.shape[1]]


def row_conv_gradients(x: Array, kernel: Array, cotangent: Array, block: int) -> tuple[Array, Array]:
    """Both gradients, written out so that they share loads as `row_conv_by_blocks` does."""
    rows, back = _phases(x, block, range(block + len(kernel) - 1)), _phases(cotangent, block, range(block))
    products = [sum(rows[t + k] * back[t] for t in range(block)) for k in range(len(kernel))]
    for_kernel = jnp.stack([product.sum((0, 1)) for product in lax.optimization_barrier(products)])
    return row_conv_by_blocks(cotangent, kernel[::-1], first=1 - len(kernel)), for_kernel


def contest(
    peers: bool,
    gradient: bool = False,
    *,
    batch: int = 64,
    steps: int = 1000,
    channels: int = 1024,
    taps: int = 20,
    dtype: Any = np.float32,
    ragged: bool = False,
    unaligned: bool = False,
) -> Contest:
    shape = (batch_of(batch), steps, channels)
    x, kernel, cotangent = random_arrays(dtype, shape, (taps, channels), shape)
    lengths = np.random.default_rng(0).integers(steps // 2, steps, shape[0], np.int32) if ragged else None

    def call(op: Callable[..., Array], **options: Any) -> Any:
        if gradient:
            return in_jax(lambda x, w, g: jax.vjp(op, x, w)[1](g), x, kernel, cotangent, tolerance=2e-3, **options)
        return in_jax(op, x, kernel, tolerance=2e-3, **options)

    calls = {}
    if peers:
        written_out = partial(row_conv_gradients, block=by_device(gpu=20, cpu=8))
        blocks = in_jax(written_out, x, kernel, cotangent, tolerance=2e-3) if gradient else call(row_conv_by_blocks)
        calls["jax"] = [blocks, call(row_conv_by_shifts)]
    if peers and has_torch():
        first, back = (torch.from_dlpack(a).transpose(1, 2).contiguous() for a in (x, cotangent))
        weight = torch.from_dlpack(kernel).T[:, None].contiguous()
        inputs = first.requires_grad_(gradient), weight.requires_grad_(gradient)

        def forward() -> Any:
            return torch.nn.functional.conv1d(torch.nn.functional.pad(first, (0, taps - 1)), weight, groups=channels)

        if gradient:
            run = partial(torch.autograd.grad, forward(), inputs, back, retain_graph=True)
            calls["torch"] = [torch_call(run, lambda r: middle_samples([r[0].transpose(1, 2), r[1][:, 0].T]), 2e-3)]
        else:
            calls["torch"] = [torch_call(forward, lambda y: middle_samples([y.transpose(1, 2)]), 2e-3)]
    ours = call(partial(jo.row_conv, lengths=lengths), unaligned=unaligned)
    return Contest(ours, calls, worst_error, f"{dimensions(*shape)} {x.dtype}, {taps} taps")


def _variant(name: str, work: str, **options: Any) -> list[Row]:
    return [
        variant("row-conv", f"row-conv-{name}", work, contest, **options),
        variant("row-conv-grad", f"row-conv-{name}-grad", "its gradients", contest, True, **options),
    ]


BENCHMARK = Benchmark(
    place=160,
    rows={
        "targets": [
            streaming_target("row-conv", "`row_conv`", "", job(contest), 3.5, aim=190),
            streaming_target("row-conv-grad", "`row_conv`, gradients", "", job(contest, True), 3.5, aim=300),
        ],
        "layer-variants": [
            *_variant("odd", "999 x 1,023, 19 taps, unaligned", steps=999, channels=1023, taps=19, unaligned=True),
            *_variant("one", "batch 1", batch=1),
            *_variant("lengths", "lengths from 500 to 999", ragged=True),
            *_variant("narrow", "512 x 1,000 x 80, 3 taps", batch=512, channels=80, taps=3),
            *_variant("short", "2,048 x 30 x 1,024", batch=2048, steps=30),
            *_variant("16", "bfloat16", dtype="bfloat16"),
            *_variant("16-odd", "bfloat16, 1,023 channels", dtype="bfloat16", channels=1023),
            *_variant("64", "float64", dtype="float64"),
        ],
        "others": [Row("row-conv-long", "`row-conv` with 100 taps", job(contest, taps=100))],
        "tenfold": [
            tenfold("row-conv", "10,000 steps", contest, steps=10_000),
            tenfold("row-conv-grad", "both gradients", contest, True, steps=10_000),
        ],
    },
    checks=[Small(contest, steps=50, channels=8, taps=3, gradient=gradient, batch=2) for gradient in (False, True)],
)
