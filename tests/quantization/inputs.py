"""Every recipe, matrices with blocks of very different sizes, and the kernel's paths."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import normal, spoil

RECIPES = [
    {"format": "e4m3"},
    {"format": "e5m2", "scale_rule": "ceil"},
    {"format": "e4m3", "scale": 0.37},
    {"format": "e4m3", "block": (1, -1)},
    {"format": "e5m2", "block": (1, 128)},
    {"format": "e4m3", "block": (1, 128), "scale_rule": "ceil"},
    {"format": "e4m3", "block": (128, 128)},
    {"format": "mxfp8"},
    {"format": "mxfp8", "scale_rule": "floor"},
    {"format": "mxfp4"},
    {"format": "mxfp4", "scale_rule": "floor"},
    {"format": "nvfp4"},
    {"format": "nvfp4", "block": (16, 16)},
    {"format": "nvfp4", "scale": 0.01},
]


def name_of(recipe):
    return "-".join(str(x).replace(" ", "") for x in recipe.values())


def constant(x):
    """The shared tests differentiate every call, which `quantize` refuses."""
    return jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x


def matrix(rng, *shape, dtype=np.float32):
    rows, columns = 2 ** rng.uniform(-6, 5, (*shape[:-1], 1)), 2 ** rng.uniform(-4, 4, shape[-1] // 16 + 1).repeat(16)
    return (normal(rng, *shape) * rows * columns[: shape[-1]]).astype(dtype)


def paths(rng, chosen):
    key = jax.random.key(0)

    @jax.jit
    def run(buffer, x):
        calls = [(op, x) for op in (jo.quantize, jo.quantize_both, jo.fake_quantize)]
        calls.append((jo.quantize, buffer[1:].reshape(x.shape)))
        roundings = [{}, {"rounding": "stochastic", "key": key}]
        return [op(y, **RECIPES[i], **roundings[i % 2]) for i in (0, 2, 3, 5, 6, 7, 9, 12, 13) for op, y in calls]

    for dtype in chosen("float16", "bfloat16", "float32"):
        for shape in [(2, 1, 1), (131, 259), (2, 144, 272), (136, 602), (3, 16384), (1, 16392)]:
            x = spoil(rng, matrix(rng, *shape), 0.001).astype(jnp.dtype(dtype))
            yield f"{dtype} {shape}", run(np.concatenate([x.ravel()[:1], x.ravel()]), x)
