"""The fused layers set against their peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ops as jo
from benchmarks import peers_jax, workloads
from benchmarks.harness import Contest, batch_of, has_torch, jax_call, relative_error, torch, torch_call


def _arrays(dtype: Any, *shapes: tuple[int, ...]) -> list[Array]:
    return [workloads.noise(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def _samples(arrays: Any) -> np.ndarray:
    """A stretch from the middle of each array, of JAX or of torch."""
    stretches = [x.reshape(-1)[len(x.reshape(-1)) // 2 :][:20_000] for x in arrays]
    parts = [np.asarray(x, np.float32) if isinstance(x, Array) else x.detach().float().cpu().numpy() for x in stretches]
    return np.stack([np.resize(part, 20_000) for part in parts])


def _worst(got: np.ndarray, expected: np.ndarray) -> float:
    return max(map(relative_error, got, expected))


def _jax(function: Callable[..., Any], *args: Any, tolerance: float, unaligned: bool = False) -> Any:
    answer = lambda result: _samples(jax.tree.leaves(result))  # noqa: E731
    return jax_call(function, *args, tolerance=tolerance, unaligned=unaligned, answer=answer)


def row_conv(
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
    x, kernel, cotangent = _arrays(dtype, shape, (taps, channels), shape)
    lengths = np.random.default_rng(0).integers(steps // 2, steps, shape[0], np.int32) if ragged else None

    def call(op: Callable[..., Array], **options: Any) -> Any:
        if gradient:
            return _jax(lambda x, w, g: jax.vjp(op, x, w)[1](g), x, kernel, cotangent, tolerance=2e-3, **options)
        return _jax(op, x, kernel, tolerance=2e-3, **options)

    calls = {"jax": [call(peers_jax.row_conv_by_shifts), call(peers_jax.row_conv_by_groups)]} if peers else {}
    if peers and has_torch():
        first, back = (torch.from_dlpack(a).transpose(1, 2).contiguous() for a in (x, cotangent))
        weight = torch.from_dlpack(kernel).T[:, None].contiguous()
        inputs = first.requires_grad_(gradient), weight.requires_grad_(gradient)

        def forward() -> Any:
            return torch.nn.functional.conv1d(torch.nn.functional.pad(first, (0, taps - 1)), weight, groups=channels)

        if gradient:
            run = partial(torch.autograd.grad, forward(), inputs, back, retain_graph=True)
            calls["torch"] = [torch_call(run, lambda r: _samples([r[0].transpose(1, 2), r[1][:, 0].T]), 2e-3)]
        else:
            calls["torch"] = [torch_call(forward, lambda y: _samples([y.transpose(1, 2)]), 2e-3)]
    return Contest(call(partial(jo.row_conv, lengths=lengths), unaligned=unaligned), calls, _worst)


def resnet_unit(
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
    x, kernel, residual, cotangent = _arrays(
        dtype, (*image, channels[0]), (1, 1, *channels), *[(*image, channels[1])] * 2
    )
    scale, bias = _arrays(np.float32, channels[1:], channels[1:])

    def ours(residual: Array, x: Array, kernel: Array, scale: Array, bias: Array) -> Array:
        main = jo.ConvNorm(kernel, scale, bias, jnp.zeros_like(bias), jnp.ones_like(bias))
        return jo.resnet_unit(x, main, residual=residual, training=training).y

    def call(unit: Callable[..., Array], **options: Any) -> Any:
        def both(*args: Array) -> Any:
            y, pull = jax.vjp(unit, *args[:-1])
            return y, pull(args[-1])

        return _jax(both, residual, x, kernel, scale, bias, cotangent, tolerance=_AT_THE_CORNER, **options)

    calls = {"jax": [call(peers_jax.resnet_unit)]} if peers else {}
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
            return _samples([*(t.permute(0, 2, 3, 1) for t in found[:3]), found[3].permute(2, 3, 1, 0), *found[4:]])

        calls["torch"] = [torch_call(run, answer, _AT_THE_CORNER)]
    return Contest(call(ours, unaligned=unaligned), calls, _worst)


# The peers round to bfloat16 before adding, so about one value in a thousand falls on the other side of the ReLU.
_AT_THE_CORNER = 0.08
