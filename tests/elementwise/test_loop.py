"""The shared loop's paths, for each size of element, at the sizes where packs, strips and tiles end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.elementwise.layouts import LAYOUTS
from tests.elementwise.oracle import draws
from tests.inputs import assert_same, sample, unaligned
from tests.strided.oracle import places

KEY = np.array([1, 2], np.uint32)
SIZES = [np.dtype(name) for name in ("uint8", "int16", "int32", "int64", "complex128")]


@pytest.mark.parametrize("dtype", SIZES, ids=str)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_every_path_reads_the_right_elements(device, rng, x64, dtype):
    x = sample(rng, (30_000,), dtype)
    others = {name: sample(rng, layout[0], dtype) for name, layout in LAYOUTS.items()}

    @jax.jit
    def run(x, others):
        views = {name: jo.view(x).as_strided(*layout) for name, layout in LAYOUTS.items()}
        return {
            name: (v.copy(), jo.cast(v, jnp.float32), jo.subtract(others[name], v), jo.add(v, others[name][..., :1]))
            for name, v in views.items()
        }

    for name, got in run(x, others).items():
        read, other = x[places(*LAYOUTS[name])], others[name]
        assert_same(got, (read, read.real.astype(np.float32), other - read, read + other[..., :1]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "complex128"])
def test_every_path_adds_gradients_to_the_right_elements(device, rng, x64, dtype):
    small = lambda shape: rng.integers(-3, 4, shape).astype(dtype)  # noqa: E731
    x, operands = small(30_000), {name: (small(layout[0][-1]), small(layout[0])) for name, layout in LAYOUTS.items()}

    def gradients(x, y, g, layout):
        return jax.vjp(lambda x, y: jo.multiply(jo.view(x).as_strided(*layout), y), x, y)[1](g)

    results = jax.jit(lambda x, operands: {name: gradients(x, *operands[name], LAYOUTS[name]) for name in LAYOUTS})(
        x, operands
    )
    for name, got in results.items():
        where, (y, g) = places(*LAYOUTS[name]), (z.astype(complex) for z in operands[name])
        for_x, for_y = np.zeros(x.shape, complex), (g * x[where]).reshape(-1, len(y)).sum(0)
        np.add.at(for_x, where, g * y)
        assert_same(got, tuple((z if x.dtype.kind == "c" else z.real).astype(dtype) for z in (for_x, for_y)))


@pytest.mark.parametrize("dtype", SIZES[:4], ids=str)
def test_unaligned_operands_and_results(device, rng, x64, dtype):
    """XLA may pass a slice in place, and may have a result written straight into a larger array."""
    x, y = sample(rng, (96, 128), dtype), sample(rng, (96, 128), dtype)
    buffer, slice_of = unaligned(x)

    @jax.jit
    def run(buffer, y):
        results = jo.add(slice_of(buffer), y), jo.view(slice_of(buffer)).T.copy(), jo.fold(y, 95 * 8 + 128, 8)
        return [jax.lax.dynamic_update_slice(jnp.zeros(z.size + 1, dtype), z.ravel(), (1,))[1:] for z in results]

    assert_same(run(buffer, y), [(x + y).ravel(), x.T.ravel(), jo.fold(y, 95 * 8 + 128, 8)])


def test_past_2_to_the_31_elements(device):
    """Element (i, j) is (i + j) % 256. The CPU has one path for every size, so it checks less."""
    n = 46_344  # n * n = 2^31 + 282,688
    ramp = np.arange(2 * n).astype(np.uint8)
    table = jo.view(ramp).unfold(n)[:n].copy()
    corner = ramp[places((3, 3), (1, 1), 2 * n - 6)]
    assert_same(jo.view(table)[-3:, -3:].copy(), corner)
    if device.platform == "cpu":
        return

    def check(got, expected):
        assert bool((got.reshape(n, n) == expected).all())

    check(table, ramp[:n, None] + jnp.asarray(ramp[:n]))
    check(jo.view(table).T.copy(), table)
    check(jo.add(table, 1), table + 1)
    check(jo.cast(table, jnp.int16), table)
    check(jo.as_strided_add(table, table, (n, 1)), table * 2)
    rounded = jo.cast(jo.view(jnp.full(1, 0.5)).broadcast_to(n * n), jnp.uint8, rounding="stochastic", key=KEY)
    assert_same(jo.view(rounded)[-64:].copy(), (draws(KEY, np.arange(n * n - 64, n * n)) < 2**31).astype(np.uint8))
    del rounded
    wide = jo.cast(table, jnp.bfloat16)
    total = jax.vjp(lambda y: jo.multiply(wide, y), jnp.ones((), jnp.bfloat16))[1](wide)[0]
    assert float(total) == pytest.approx(n * n * np.mean(np.arange(256.0) ** 2), rel=0.01)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"x_layout": [1, 1]}, "x_layout leaves its buffer"),
        ({"x_layout": [0, -1]}, "x_layout leaves its buffer"),
        ({"x_layout": [0, 2**62]}, "x_layout leaves its buffer"),
        ({"x_layout": [0]}, "x_layout does not match the shape"),
        ({"shape": [3]}, "a buffer does not match the shape"),
        ({"shape": [-5]}, "a shape is out of range"),
    ],
)
@pytest.mark.parametrize("kernel", ["as_strided", "as_strided_add"])
def test_a_malformed_layout_is_an_error_not_a_crash(device, kernel, attributes, message):
    call = jax.ffi.ffi_call(f"jax_ops_{kernel}", jax.ShapeDtypeStruct((5,), np.float32))
    attributes = {name: np.array(v, np.int64) for name, v in ({"shape": [5], "x_layout": [0, 1]} | attributes).items()}
    with pytest.raises(Exception, match=f"jax_ops.{kernel}: {message}"):
        call(np.zeros(5, np.float32), batch_rank=0, absent=2, **attributes).block_until_ready()
