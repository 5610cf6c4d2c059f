"""The size limits of docs/ops.md: the largest size is taken, and the next is refused while tracing."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.gradients import with_gradients
from tests.inputs import assert_close
from tests.specs import CASES, SPECS

KERNEL_CASES = [case for case in CASES if case.kernels]
LIMITS = [limit for spec in SPECS.values() for limit in spec.limits]


@pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: limit.message)
def test_the_limit_is_taken_and_one_more_is_refused(limit):
    jax.eval_shape(lambda: limit.call(limit.most))
    with pytest.raises(ValueError, match=f"^{limit.message}.* must (be at most|have from 1 to) "):
        jax.eval_shape(lambda: limit.call(limit.most + 1))


@pytest.mark.parametrize("case", KERNEL_CASES, ids=lambda case: case.name)
def test_limits_count_the_axes_of_vmap(case, rng):
    size, what = (2**40, "the number of elements") if SPECS[case.op].uses_shared_loop else (2**31, "the batch size")
    shapes = [jax.ShapeDtypeStruct((2**16, size >> 16, *x.shape), x.dtype) for x in case.batch(rng)]
    name = "as_strided" if case.op == "view" else case.op  # it is what copies a View
    with pytest.raises(ValueError, match=f"^{name}: {what} must be at most"):
        jax.eval_shape(jax.vmap(jax.vmap(case.call)), *shapes)


def in_turn(function, depth):
    """Nested `vmap`s that map the first argument, then the second, and so on."""
    for axes in itertools.islice(itertools.cycle([(0, None), (None, 0)]), depth):
        function = jax.vmap(function, axes)
    return function


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jo.row_conv, [(3, 1), (2, 1)]),
        (lambda x, rois: jo.roi_align(x, rois, 1), [(2, 2, 1), (1, 4)]),
        (lambda x, updates: jo.as_strided_add(x, updates, (1, 1)), [(3,), (2, 2)]),
    ],
    ids=["row_conv", "roi_align", "as_strided_add"],
)
def test_eight_axes_may_be_mapped_and_shared_in_turn(function, shapes, device, rng):
    def broadcast_first(x, y):
        x, y = x[None, :, None, :, None, :, None, :], y[:, None, :, None, :, None, :, None]
        flat = (jnp.broadcast_to(a, (2,) * 8 + a.shape[8:]).reshape(256, *a.shape[8:]) for a in (x, y))
        result = jax.vmap(function)(*flat)
        return result.reshape((2,) * 8 + result.shape[1:])

    x, y = (rng.random((2,) * 4 + shape, np.float32) for shape in shapes)
    assert_close(*(jax.jit(with_gradients(run))(x, y) for run in (in_turn(function, 8), broadcast_first)))
    with pytest.raises(ValueError, match="in turn mapped and shared must be at most 8, got 9"):
        jax.eval_shape(in_turn(function, 9), np.stack([x, x]), y)
