"""`unfold` and `fold` along the second axis: their forms in plain JAX, their contests and their rows."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_ops as jo
from benchmarks.contest import (
    Call,
    Contest,
    batch_of,
    torch,
)
from benchmarks.rows import Benchmark, Row, Small, job, streaming_target, tenfold, variant
from benchmarks.streaming import copy_to_torch, sampled_jax, sampled_torch, streaming_contest, wide_noise


def unfold(x: Array, size: int, step: int) -> Array:
    starts = jnp.arange(0, x.shape[1] - size + 1, step)
    return x[:, starts[:, None] + jnp.arange(size)]


def _steps_spanned(size: int, step: int) -> int:
    return -(-size // step)


def unfold_by_slabs(x: Array, size: int, step: int) -> Array:
    """With the signal cut into steps, a window is a few steps in a row."""
    count, span = (x.shape[1] - size) // step + 1, _steps_spanned(size, step)
    steps = lax.pad(x, 0.0, [(0, 0, 0), (0, (count + span - 1) * step - x.shape[1], 0)]).reshape(len(x), -1, step)
    return jnp.concatenate([steps[:, i : i + count, : size - i * step] for i in range(span)], 2)


def fold_by_slabs(windows: Array, length: int, step: int) -> Array:
    """Adds the first step of every window, then the second one shifted by a step, and so on. It needs no scatter."""
    span = _steps_spanned(windows.shape[2], step)
    whole = jnp.pad(windows, [(0, 0), (0, 0), (0, span * step - windows.shape[2])])
    slabs = whole.reshape(*windows.shape[:2], span, step)
    steps = sum(jnp.pad(slabs[:, :, i], [(0, 0), (i, span - 1 - i), (0, 0)]) for i in range(span))
    signal = steps.reshape(len(windows), -1)
    return lax.pad(signal, 0.0, [(0, 0, 0), (0, length - signal.shape[1], 0)])


def frame_energy(x: Array, size: int, step: int) -> Array:
    return jnp.square(unfold(x, size, step)).sum(2)


def frame_energy_by_blocks(x: Array, size: int, step: int) -> Array:
    """Sums the squares once in the blocks that windows share, and then adds each window's blocks."""
    block = math.gcd(size, step)
    sums = jnp.square(x[:, : x.shape[1] // block * block]).reshape(len(x), -1, block).sum(2)
    return lax.reduce_window(sums, 0.0, lax.add, (1, size // block), (1, step // block), "VALID")


def contest(
    peers: bool,
    fold: bool = False,
    *,
    batch: int = 128,
    length: int = 480_000,
    size: int = 400,
    step: int = 160,
    channels: tuple[int, ...] = (),
    dtype: Any = jnp.float32,
    unaligned: bool = False,
) -> Contest:
    x = wide_noise((batch_of(batch), length, *channels), dtype)
    g = wide_noise((len(x), (length - size) // step + 1, *channels, size), dtype, 1) if fold else None

    def in_torch() -> Call:
        t = copy_to_torch(x).requires_grad_(fold)
        windows = lambda: t.unfold(1, size, step).contiguous()  # noqa: E731
        if not fold:
            return sampled_torch(windows)
        z, cotangent = windows(), copy_to_torch(g)
        return sampled_torch(lambda: torch.autograd.grad(z, t, cotangent, retain_graph=True))

    if fold:
        ours = sampled_jax(lambda g: jo.fold(g, length, step, axis=1), g, unaligned=unaligned)
        forms = [
            partial(fold_by_slabs, length=length, step=step),
            jax.linear_transpose(partial(unfold, size=size, step=step), x),
        ]
        return streaming_contest(peers, g, ours, *(partial(sampled_jax, form, g) for form in forms), in_torch=in_torch)
    ours = sampled_jax(lambda x: jo.unfold(x, size, step, axis=1), x, unaligned=unaligned)
    forms = [partial(form, size=size, step=step) for form in (unfold, unfold_by_slabs)]
    return streaming_contest(peers, x, ours, *(partial(sampled_jax, form, x) for form in forms), in_torch=in_torch)


def energy_contest(
    peers: bool, implementation: str, *, batch: int = 64, length: int = 480_000, size: int = 400, step: int = 160
) -> Contest:
    """Windows, squared and summed. On a GPU, XLA fuses the plain form with the rest and never writes the windows."""
    x = wide_noise((batch_of(batch), length), jnp.float32)

    def in_torch() -> Call:
        t = copy_to_torch(x)
        return sampled_torch(lambda: t.square().unfold(1, size, step).sum(2))

    def energy(x: Array) -> Array:
        with jo.options(implementation=implementation):
            return jnp.square(jo.unfold(x, size, step, axis=1)).sum(2)

    ours = sampled_jax(energy, x)
    forms = [partial(form, size=size, step=step) for form in (frame_energy, frame_energy_by_blocks)]
    return streaming_contest(peers, x, ours, *(partial(sampled_jax, form, x) for form in forms), in_torch=in_torch)


def _variant(name: str, work: str, **options: Any) -> list[Row]:
    return [
        variant("unfold", f"unfold-{name}", work, contest, **options),
        variant("fold", f"fold-{name}", "its transpose", contest, True, **options),
    ]


_ENERGY = "`unfold`, then a sum of squares"

BENCHMARK = Benchmark(
    place=140,
    rows={
        "targets": [
            streaming_target("unfold", "`unfold`", "size 400, step 160", job(contest), 0.97, aim=290),
            streaming_target("fold", "`fold`", "step 160", job(contest, True), 0.97, aim=280),
        ],
        "uses": [
            streaming_target(
                "frame-energy", f'{_ENERGY}, with `"xla"`', "size 400, step 160", job(energy_contest, "xla"), 0.95
            ),
            Row("frame-energy-kernels", "size 400, step 160", job(energy_contest, "kernel"), title=_ENERGY),
        ],
        "streaming-variants": [
            *_variant("odd", "size 401, step 161, unaligned", length=480_001, size=401, step=161, unaligned=True),
            *_variant("one", "batch 1", batch=1),
            *_variant("16", "bfloat16", dtype="bfloat16"),
            *_variant("complex", "complex64", dtype="complex64"),
            *_variant("short", "size 3, step 1", size=3, step=1),
            *_variant(
                "channels",
                "a middle axis of 7,500 x 64, size 40, step 16",
                length=7500,
                channels=(64,),
                size=40,
                step=16,
            ),
        ],
        "tenfold": [
            tenfold("unfold", "128 x 4,800,000", contest, length=4_800_000),
            tenfold("fold", "its transpose", contest, True, length=4_800_000),
        ],
    },
    checks=[
        *(Small(contest, fold=fold, length=n, batch=2) for fold in (False, True) for n in (1040, 1190)),
        *(Small(energy_contest, implementation=name, length=1190, batch=2) for name in ("xla", "kernel")),
    ],
)
