"""`cast`: its forms in plain JAX, its contest and its rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_ops as jo
from benchmarks.contest import Call, Contest, torch
from benchmarks.rows import Benchmark, Row, Small, job, streaming_target, tenfold, variant
from benchmarks.streaming import copy_to_torch, sampled_jax, sampled_torch, side_of, streaming_contest, wide_noise


def stochastic_bfloat16(x: Array, key: Array) -> Array:
    """Adds noise below the bits that are kept, then cuts. One random word serves two values, so `x.size` is even."""
    pairs = x.view(jnp.uint32).reshape(-1, 2)
    noise = jax.random.bits(key, (len(pairs),), jnp.uint32)
    low, high = pairs[:, 0] + (noise & 0xFFFF), pairs[:, 1] + (noise >> 16)
    return lax.bitcast_convert_type(low >> 16 | high >> 16 << 16, jnp.bfloat16).reshape(x.shape)


def contest(
    peers: bool,
    source: Any = jnp.float32,
    target: Any = jnp.bfloat16,
    *,
    side: int = 16_384,
    transposed: bool = False,
    unaligned: bool = False,
    keys: bool = False,
    **options: Any,
) -> Contest:
    """With `keys`, each row has a key of its own."""
    x = wide_noise((side_of(side), side_of(side)), source)
    random = options.get("rounding") == "stochastic"
    key = (jax.random.split(jax.random.key(0), len(x)) if keys else jax.random.key(0)) if random else None

    def ours(x: Any, key: Any) -> Any:
        return jo.cast(jo.view(x).T if transposed else x, target, key=key, **options)

    def plain(x: Any, key: Any) -> Any:
        if random:
            return stochastic_bfloat16(x, key)
        limit = float(jnp.finfo(target).max)
        return (x.T if transposed else jnp.clip(x, -limit, limit) if options else x).astype(target)

    def in_torch() -> Call:
        t, dtype = copy_to_torch(x), getattr(torch, jnp.dtype(target).name)
        return sampled_torch(lambda: (t.T if transposed else t).to(dtype, memory_format=torch.contiguous_format))

    return streaming_contest(
        peers,
        x,
        sampled_jax(ours, x, key, unaligned=unaligned),
        lambda: sampled_jax(plain, x, key, tolerance=0.01 if random else 0),
        in_torch=None if options else in_torch,
    )


def _variant(name: str, source: str, target: str, like: str = "cast", **options: Any) -> Row:
    work = ", ".join([f"{source} to {target}", *(f"`{key}={value!r}`" for key, value in options.items())])
    return variant(like, f"cast-{name}", work, contest, source, target, **options)


_FP8 = {"target": jnp.float8_e4m3fn, "saturate": True}
_STOCHASTIC = {"rounding": "stochastic"}
_LARGE = {"side": 51_808}

BENCHMARK = Benchmark(
    place=120,
    rows={
        "targets": [
            streaming_target("cast", "`cast`", "to bfloat16", job(contest), 0.97, aim=530),
            streaming_target("cast-fp8", "`cast`, saturating", "to float8_e4m3fn", job(contest, **_FP8), 0.97, aim=436),
            streaming_target(
                "cast-stochastic", "`cast`, stochastic", "to bfloat16", job(contest, **_STOCHASTIC), 1.35, aim=540
            ),
            streaming_target(
                "cast-transposed", "`cast`, transposed", "to bfloat16", job(contest, transposed=True), 0.95, aim=540
            ),
        ],
        "streaming-variants": [
            _variant("odd", "float32", "bfloat16", side=16_383),
            _variant("unaligned", "float32", "bfloat16", unaligned=True),
            _variant("widen", "bfloat16", "float32"),
            _variant("8", "int8", "uint8", saturate=True),
            _variant("8-float", "float8_e4m3fn", "float8_e5m2"),
            _variant("16", "bfloat16", "float8_e4m3fn", rounding="toward_zero"),
            _variant("quantise", "float16", "int8", rounding="nearest_even"),
            _variant("int32", "int32", "float16"),
            _variant("int64", "int64", "bfloat16"),
            _variant("64", "float64", "float16"),
            _variant("complex", "complex128", "complex64", side=8192),
            _variant("stochastic-8", "bfloat16", "float8_e4m3fn", "cast-stochastic", **_STOCHASTIC),
            _variant(
                "stochastic-keys", "float32", "bfloat16", "cast-stochastic", side=16_383, keys=True, **_STOCHASTIC
            ),
            _variant("transposed-odd", "float32", "bfloat16", "cast-transposed", side=16_383, transposed=True),
            _variant("transposed-8", "int8", "uint8", "cast-transposed", transposed=True),
            _variant("transposed-16", "float16", "bfloat16", "cast-transposed", transposed=True),
            _variant("transposed-64", "float64", "float32", "cast-transposed", transposed=True),
        ],
        "tenfold": [
            tenfold("cast", "51,808 x 51,808, past 2^31 elements", contest, **_LARGE),
            tenfold("cast-fp8", "the same", contest, **_FP8, **_LARGE),
            tenfold("cast-stochastic", "the same", contest, **_STOCHASTIC, **_LARGE),
            tenfold("cast-transposed", "the same", contest, transposed=True, **_LARGE),
        ],
    },
    checks=[Small(contest, side=256, **_STOCHASTIC)],
)
