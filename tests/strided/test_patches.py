"""Windows along several axes, and padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.inputs import assert_close, assert_same, normal
from tests.strided import oracle


def patches(x, sizes, steps, axes, padding):
    widths = dict(zip(axes, padding, strict=True))
    x = np.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)])
    for size, step, axis in zip(sizes, steps, axes, strict=True):
        x = oracle.unfold(x, size, step, axis)
    return x


@pytest.mark.parametrize("seed", range(16))
def test_random_windows_match_index_arrays(device, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(3, 9, rng.integers(2, 5)).tolist())
    axes = tuple(rng.permutation(len(shape))[: rng.integers(1, 4)].tolist())
    sizes, steps = (tuple(rng.integers(1, 4, len(axes)).tolist()) for _ in range(2))
    padding = [tuple(pair) for pair in (rng.integers(3, size=(len(axes), 2)) * (seed % 2)).tolist()]
    x, options = normal(rng, *shape), {"axis": axes, "padding": padding}
    windows, pull = jax.vjp(lambda x: jo.unfold(x, sizes, steps, **options), x)
    assert_same(windows, patches(x, sizes, steps, axes, padding))
    if seed % 2 == 0:
        assert_same(jo.view(x).unfold(sizes, steps, axis=axes).copy(), windows)

    updates, where = (
        normal(rng, *windows.shape),
        patches(np.arange(x.size).reshape(shape) + 1, sizes, steps, axes, padding),
    )
    expected = oracle.add_at(np.zeros(x.size + 1), where, updates)[1:].reshape(shape)
    assert_close(jo.fold(updates, [shape[axis] for axis in axes], steps, **options), expected)
    assert_close(pull(updates)[0], expected)


def test_one_number_serves_every_axis_and_the_last_axes_are_the_default(rng):
    x = normal(rng, 2, 6, 8)
    expected = patches(x, (3, 3), (2, 2), (1, 2), [(1, 1)] * 2)
    assert_same(jo.unfold(x, (3, 3), 2, padding=1), expected)
    assert_same(jo.unfold(jo.view(x.mT).transpose(0, 2, 1), 3, 2, axis=(-2, -1), padding=1), expected)


def test_overlapping_tiles_blend_back_to_the_image(device, rng):
    image = normal(rng, 20, 28, 3)
    tiles = jo.unfold(image, 8, 4, axis=(0, 1))
    total, cover = (jo.fold(x, (20, 28), 4, axis=(0, 1)) for x in (tiles, jnp.ones_like(tiles)))
    assert_close(total / cover, image)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jo.unfold(x, (2, 2), (1, 1, 1)), "unfold: step must be one number, or 2 for"),
        (lambda x: jo.unfold(x, (), 1), "unfold: size must be one number"),
        (lambda x: jo.unfold(x, 2, axis=(0, -3)), "unfold: axis must name 2 different axes"),
        (lambda x: jo.unfold(x, 2, padding=(1, 2)), "unfold: padding must be one number, or 1 for"),
        (lambda x: jo.unfold(x, 2, padding=[(1, 2, 3)]), "unfold: padding must have a number or a pair"),
        (lambda x: jo.unfold(x, 2, padding=-1), "unfold: padding must be at least 0"),
        (lambda x: jo.unfold(x, (2, 7), padding=1), "unfold: size must be at most the length of axis 2"),
        (lambda x: jo.fold(x, (4, 4)), "fold: windows must have shape"),
        (lambda x: jo.fold(x, 7, padding=1), "fold: length must be from 5 to 5"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        call(jnp.ones((4, 4, 4)))
