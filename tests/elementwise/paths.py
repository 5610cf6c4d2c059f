"""The sanitizers' calls for the shared loop, which casts, arithmetic and strided copies run on."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.elementwise.layouts import BROADCASTS, LAYOUTS
from tests.inputs import normal, sample
from tests.strided.oracle import places


def _tight(rng, dtype, shape, strides, offset):
    """A base that ends where the layout does, so that reading on leaves the allocation."""
    return sample(rng, (places(shape, strides, offset).max() + 1,), jnp.dtype(dtype))


def layouts(rng, chosen):
    def run(x, y, layout):
        view = lambda x: jo.view(x).as_strided(*layout)  # noqa: E731
        quotient, pull = jax.vjp(lambda x, y: jo.divide(view(x), y), x, y)
        rounded = jo.cast(view(x), jnp.int8, rounding="stochastic", key=jax.random.key(0))
        return pull(quotient), rounded, jo.add(view(x), view(x)), jo.as_strided_add(x, view(x).copy(), *layout[1:])

    for dtype in chosen("int8", "bfloat16", "float32", "complex64", "complex128"):
        arrays = [(_tight(rng, dtype, *x), sample(rng, x[0][-1:], jnp.dtype(dtype))) for x in LAYOUTS.values()]
        yield dtype, jax.jit(lambda arrays: [run(*a, x) for a, x in zip(arrays, LAYOUTS.values(), strict=True)])(arrays)


def broadcasts(rng, chosen):
    run = jax.jit(lambda x, y: [jax.vjp(op, x, y)[1](x) for op in (jo.multiply, jo.divide)])
    for dtype, shapes in itertools.product(chosen("bfloat16", "float64", "complex64", "complex128"), BROADCASTS):
        yield (dtype, shapes), run(*(normal(rng, *shape, dtype=jnp.dtype(dtype)) for shape in shapes))
    yield "an empty sum", run(normal(rng, 0, 5), normal(rng, 5))

    @jax.jit
    def mixed(z, other):
        pairs = [(z, other), (other, z), (jo.view(z)[::-1], other)]
        found = [jax.vjp(op, *pair) for op in (jo.add, jo.subtract, jo.multiply, jo.divide) for pair in pairs]
        return [(result, pull(result)) for result, pull in found]

    for dtype, shape in itertools.product(chosen("complex64", "complex128"), [(33, 131), (131,)]):
        yield (dtype, "beside a real", shape), mixed(normal(rng, 33, 131, dtype=dtype), normal(rng, *shape))
    yield "float16 beside a number", mixed(normal(rng, 33, 131, dtype=np.float16), 2.0**17)


def trees(rng, chosen):
    """More leaves than one launch takes, some of them empty, odd, or unaligned."""
    key, sizes = jax.random.key(0), [0, 1, 7, 8, 2056, 8192, 10_248, 16_387] * 13

    @jax.jit
    def run(leaves):
        leaves = [*leaves, leaves[-1][1:]]
        casts = [jo.cast_tree(leaves, target, saturate=True) for target in ("float8_e4m3fn", "float16", "float32")]
        return casts, jo.apply_updates(leaves, casts[2], key=key), jo.apply_updates(casts[1], leaves, key=key)

    for dtype in chosen("float8_e5m2", "bfloat16", "float32"):
        yield dtype, run([rng.standard_normal(size).astype(jnp.dtype(dtype)) for size in sizes])
