"""`resnet_unit`: its form in plain JAX, its contest and its rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_ops as jo
from benchmarks.contest import Contest, batch_of, dimensions, has_torch, torch, torch_call
from benchmarks.layers.shared import in_jax, middle_samples, random_arrays, worst_error
from benchmarks.rows import Benchmark, Row, Small, job, streaming_target, tenfold, variant

# The peers round to bfloat16 before adding, so about one value in a thousand falls on the other side of the ReLU.
_RELU_TOLERANCE = 0.08


def resnet_unit(residual: Array, x: Array, kernel: Array, scale: Array, bias: Array) -> Array:
    """The variance is the mean square less the squared mean, which is fastest but inaccurate for a large mean."""
    layouts = ("NHWC", "HWIO", "NHWC")
    c = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layouts).astype(jnp.float32)
    mean = c.mean((0, 1, 2))
    factor = lax.rsqrt(jnp.square(c).mean((0, 1, 2)) - mean**2 + 1e-5) * scale
    return jax.nn.relu(((c - mean) * factor + bias).astype(x.dtype) + residual)


def contest(
    peers: bool,
    *,
    batch: int = 128,
    side: int = 56,
    channels: tuple[int, int] = (64, 256),
    dtype: Any = jnp.bfloat16,
    training: bool = True,
    unaligned: bool = False,
) -> Contest:
    """A 1 x 1 unit with a residual: its value, and the gradients for all five inputs."""
    image = (batch_of(batch), side, side)
    x, kernel, residual, cotangent = random_arrays(
        dtype, (*image, channels[0]), (1, 1, *channels), *[(*image, channels[1])] * 2
    )
    scale, bias = random_arrays(np.float32, channels[1:], channels[1:])

    def ours(residual: Array, x: Array, kernel: Array, scale: Array, bias: Array) -> Array:
        main = jo.ConvNorm(kernel, scale, bias, jnp.zeros_like(bias), jnp.ones_like(bias))
        return jo.resnet_unit(x, main, residual=residual, training=training).y

    def call(unit: Callable[..., Array], **options: Any) -> Any:
        def both(*args: Array) -> Any:
            y, pull = jax.vjp(unit, *args[:-1])
            return y, pull(args[-1])

        return in_jax(both, residual, x, kernel, scale, bias, cotangent, tolerance=_RELU_TOLERANCE, **options)

    calls = {"jax": [call(resnet_unit)]} if peers else {}
    if peers and has_torch():
        torch.backends.cudnn.benchmark = True
        added, first, back = (torch.from_dlpack(a).clone().permute(0, 3, 1, 2) for a in (residual, x, cotangent))
        weight = torch.from_dlpack(kernel).permute(3, 2, 0, 1).clone(memory_format=torch.channels_last)
        gain, shift = (torch.from_dlpack(a).clone() for a in (scale, bias))
        inputs = [t.requires_grad_() for t in (added, first, weight, gain, shift)]

        def run() -> Any:
            functional = torch.nn.functional
            y = functional.batch_norm(functional.conv2d(first, weight), None, None, gain, shift, training=True)
            y = functional.relu(y + added)
            return y, *torch.autograd.grad(y, inputs, back)

        def answer(found: Any) -> np.ndarray:
            return middle_samples(
                [*(t.permute(0, 2, 3, 1) for t in found[:3]), found[3].permute(2, 3, 1, 0), *found[4:]]
            )

        calls["torch"] = [torch_call(run, answer, _RELU_TOLERANCE)]
    size = f"{dimensions(*image)} {x.dtype}, {channels[0]:,} to {channels[1]:,} channels"
    return Contest(call(ours, unaligned=unaligned), calls, worst_error, size)


def _variant(name: str, work: str, **options: Any) -> Row:
    return variant("resnet-unit", f"resnet-unit-{name}", work, contest, **options)


BENCHMARK = Benchmark(
    place=170,
    rows={
        "targets": [
            streaming_target(
                "resnet-unit", "`resnet_unit` with gradients", "1 x 1, a residual", job(contest), 1.1, aim=1000
            )
        ],
        "layer-variants": [
            _variant("odd", "55 x 55, 250 channels out", side=55, channels=(64, 250)),
            _variant("unaligned", "the residual at an odd address", unaligned=True),
            _variant("one", "batch 1", batch=1),
            _variant("late", "14 x 14, 256 to 1,024", side=14, channels=(256, 1024)),
            _variant("32", "float32", dtype="float32"),
            _variant("frozen", "`training=False`", training=False),
        ],
        "tenfold": [tenfold("resnet-unit", "1,280 images", contest, batch=1280)],
    },
    checks=[Small(contest, side=32, channels=(4, 16), batch=2)],
)
