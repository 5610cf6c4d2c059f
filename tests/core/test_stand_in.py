"""Results whose derivatives come from a formula keep them in loops, where JAX drops a `custom_jvp`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops as jo
from tests.inputs import assert_close

STEPS = np.array([1.0, 1.5], np.float32)
BOXES = np.array([[1.0, 2, 8, 9], [20, 22, 31, 35]], np.float32)
SCORES = np.array([[0.4], [0.3]], np.float32)

OPS = {
    "multiclass_nms": (lambda x, step: jo.multiclass_nms(x, SCORES * step, 0.5, max_output=3).boxes, BOXES),
    "scores": (lambda x, step: jo.multiclass_nms(BOXES, x * step, 0.5, max_output=3, from_logits=True).scores, SCORES),
    "retinanet": (
        lambda x, step: jo.retinanet_detection_output(x, SCORES * step, BOXES, (99, 99), max_output=3).boxes,
        BOXES / 200,
    ),
    "matrix": (
        lambda x, step: jo.roi_perspective_transform(jnp.ones((9, 9, 1)) * step, x, 3).matrix,
        np.array([[[1, 2], [6, 1], [7, 6], [2, 7]]], np.float32),
    ),
}

LOOPS = {
    "scan": lambda term: jax.lax.scan(lambda total, step: (total + term(step), None), 0.0, STEPS)[0],
    "fori_loop": lambda term: jax.lax.fori_loop(0, 2, lambda i, total: total + term(jnp.asarray(STEPS)[i]), 0.0),
}


@pytest.mark.parametrize("name", OPS)
def test_a_hessian_through_a_loop_is_that_of_the_unrolled_loop(device, name):
    op, x = OPS[name]

    def hessian(loop):
        return jax.jit(jax.hessian(lambda x: loop(lambda step: (op(x, step) ** 2).sum())))(x)

    expected = hessian(lambda term: sum(map(term, STEPS)))
    assert expected.any()
    for loop in LOOPS.values():
        assert_close(hessian(loop), expected)


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_the_value_of_an_inner_gradient_keeps_its_own(device, loop):
    def loss(weight, scores):
        return loop(lambda step: weight * jo.multiclass_nms(BOXES, scores * step, 0.5, max_output=3).scores.sum())

    gradient = jax.grad(lambda scores: jax.value_and_grad(loss)(2.0, scores)[0])(SCORES)
    assert_close(gradient, np.full((2, 1), 2 * STEPS.sum()))
