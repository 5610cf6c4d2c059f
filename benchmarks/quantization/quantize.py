"""`quantize` and `quantize_both`: their forms in plain JAX and torch, their contest and their rows."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

import jax_ops as jo
from benchmarks.contest import Call, Contest, torch
from benchmarks.rows import Benchmark, Row, Small, job, streaming_target, tenfold, variant
from benchmarks.streaming import copy_to_torch, sampled_jax, sampled_torch, side_of, streaming_contest, wide_noise

_BLOCKS = {"e4m3": (-1, -1), "mxfp8": (1, 32), "nvfp4": (1, 16)}
_TOLERANCE = 0.02  # bfloat16 inputs often fall on ties, which a quotient that is rounded otherwise moves by a step
_MX_OFFSET = 0x1FFFFF - (8 << 23)  # added to the bits of a magnitude, it leaves the exponent of ceil(log2(a / 448))


def _in_blocks(x: Any, block: tuple[int, int]) -> Any:
    rows, columns = (length if side == -1 else side for side, length in zip(block, x.shape, strict=True))
    return x.reshape(x.shape[0] // rows, rows, x.shape[1] // columns, columns)


def in_jax(x: Array, scale: Array | None, format: str, block: tuple[int, int]) -> tuple[Array, Array]:
    """The scales and the values, for a matrix of whole blocks. With a given scale, `amax` takes the scales' place."""
    blocks = _in_blocks(x, block)
    sizes = jnp.abs(blocks).max((1, 3), keepdims=True).astype(jnp.float32)
    if format == "mxfp8":
        exponents = jnp.maximum(lax.bitcast_convert_type(sizes, jnp.int32) + _MX_OFFSET, 0) >> 23
        scales, multiplier = exponents.astype(jnp.uint8), lax.bitcast_convert_type((254 - exponents) << 23, jnp.float32)
    elif format == "nvfp4":
        overall = 448 * 6 / sizes.max()
        scales = lax.optimization_barrier(jnp.minimum(sizes * (overall * (1 / 6)), 448).astype(jnp.float8_e4m3fn))
        multiplier = 1 / (jnp.maximum(scales.astype(jnp.float32), 2.0**-9) * lax.optimization_barrier(1 / overall))
    else:
        scales = sizes / 448
        multiplier = 1 / scale if scale is not None else 448 / jnp.maximum(sizes, 1e-30)
    dtype, largest = (jnp.float4_e2m1fn, 6) if format == "nvfp4" else (jnp.float8_e4m3fn, 448)
    return scales, jnp.clip(blocks.astype(jnp.float32) * multiplier, -largest, largest).astype(dtype).reshape(x.shape)


def in_torch(x: Any, scale: Any, format: str, block: tuple[int, int]) -> tuple[Any, Any]:
    """As `in_jax`, for float8."""
    blocks = _in_blocks(x, block)
    sizes = blocks.abs().amax((1, 3), keepdim=True).float()
    if format == "mxfp8":
        exponents = (sizes.view(torch.int32) + _MX_OFFSET).clamp(min=0) >> 23
        scales, multiplier = exponents.to(torch.uint8), ((254 - exponents) << 23).view(torch.float32)
    else:
        scales = sizes / 448
        multiplier = 1 / scale if scale is not None else 448 / sizes.clamp(min=1e-30)
    return scales, (blocks.float() * multiplier).clamp(-448, 448).to(torch.float8_e4m3fn).reshape(x.shape)


def contest(
    peers: bool,
    format: str = "e4m3",
    block: tuple[int, int] | None = None,
    *,
    dtype: str = "bfloat16",
    sides: tuple[int, int] = (16_384, 8192),
    delayed: bool = False,
    both: bool = False,
    unaligned: bool = False,
) -> Contest:
    x, chosen = wide_noise(tuple(map(side_of, sides)), jnp.dtype(dtype)), block or _BLOCKS[format]
    scale = jnp.float32(0.25) if delayed else None

    def ours(x: Array, scale: Array | None) -> Any:
        result = (jo.quantize_both if both else jo.quantize)(x, format, block=block, scale=scale)
        copies = [result.rowwise, result.colwise] if isinstance(result, jo.QuantizedPair) else [result]
        return [(q.amax if delayed else q.scales, q.values) for q in copies]

    def each_copy(form: Any, x: Any, scale: Any) -> tuple[Any, ...]:
        return tuple(part for matrix in [x, x.T][: 1 + both] for part in form(matrix, scale, format, chosen))

    def compiled_torch() -> Call:
        args = copy_to_torch(x), None if scale is None else copy_to_torch(scale)
        run = torch.compile(lambda x, scale: each_copy(in_torch, x, scale), dynamic=False, fullgraph=True)
        return sampled_torch(lambda: run(*args), _TOLERANCE)

    return streaming_contest(
        peers,
        x,
        sampled_jax(ours, x, scale, unaligned=unaligned),
        lambda: sampled_jax(lambda x, scale: each_copy(in_jax, x, scale), x, scale, tolerance=_TOLERANCE),
        in_torch=None if format == "nvfp4" else compiled_torch,
    )


# The name, the work, the contest's options, the target and the aim.
_TARGETS: list[tuple[str, str, dict[str, Any], float, float]] = [
    ("q-row", "a scale for each row", {"block": (1, -1)}, 0.95, 136),
    ("q-1x128", "blocks of 1 x 128", {"block": (1, 128)}, 0.95, 136),
    ("q-128x128", "blocks of 128 x 128", {"block": (128, 128)}, 0.95, 136),
    ("q-mxfp8", "MXFP8", {"format": "mxfp8"}, 0.95, 136),
    ("q-tensor", "one scale", {}, 0.97, 224),
    ("q-delayed", "a given scale", {"delayed": True}, 0.97, 136),
    ("q-mxfp8-both", "MXFP8", {"format": "mxfp8", "both": True}, 2.3, 185),
    ("q-nvfp4", "NVFP4", {"format": "nvfp4"}, 1.1, 210),
]


def _variant(name: str, work: str, like: str = "q-mxfp8", **options: Any) -> Row:
    return variant(like, f"{like}-{name}", work, contest, "mxfp8", both=like.endswith("both"), **options)


BENCHMARK = Benchmark(
    place=125,
    rows={
        "targets": [
            streaming_target(
                name, "`quantize_both`" if "both" in options else "`quantize`", work, job(contest, **options), *goals
            )
            for name, work, options, *goals in _TARGETS
        ],
        "streaming-variants": [
            _variant("odd", "odd sides", sides=(16_383, 8191)),
            _variant("unaligned", "an unaligned matrix", unaligned=True),
            _variant("narrow", "rows of 32", sides=(2**22, 32)),
            _variant("32", "float32", dtype="float32"),
            _variant("odd", "odd sides", "q-mxfp8-both", sides=(16_383, 8191)),
        ],
        "tenfold": [
            tenfold(name, "163,840 x 8,192", contest, sides=(163_840, 8192), **options)
            for name, _, options, *_ in _TARGETS
        ],
    },
    checks=[Small(contest, sides=(1024, 512), with_torch=False, **options) for _, _, options, *_ in _TARGETS],
)
